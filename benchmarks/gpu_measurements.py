"""The measurements of `benchmarks.gpu`, except the whole training run. Each is one job, and fills in one record."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from ml_collections import ConfigDict

from benchmarks.gpu_cases import BAND_COUNT, StepCase
from benchmarks.gpu_context import BenchmarkContext, Record, SkippedError, wait_for_result
from benchmarks.gpu_scheduler import Job
from benchmarks.predict import write_image
from benchmarks.pretrain_step import BASELINE_VARIANTS, MIN_GPU_TIMED_STEPS, PEERS, summarize_values
from benchmarks.segment_step import segmenter
from benchmarks.worker import Worker, WorkerError

_DEVICE_CHECKS = "benchmarks.device_checks:DeviceChecks"
_SATJAX_STEP = "benchmarks.satjax_step:SatjaxStep"
_KERNEL_SELECTION = "benchmarks.staged_kernel_selection:StagedKernelSelection"
_SATJAX_MAP = "benchmarks.predict:SatjaxMap"
_BASELINE_MAP = "benchmarks.torch_map:TorchMap"
_WARM_UP_STEPS = 3  # CUDA graphs are recorded in the second step.
_TIMING_ROUNDS = 5
_MIN_ROUND_SECONDS = 0.3
_MAP_GIGABYTES = 12
_MAP_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """Device memory in GB at full size. It only orders the work: an underestimate costs a second attempt."""

    kernel_selection: float
    satjax: float
    baseline: float


MEMORY_ESTIMATES = {
    "scalemae": MemoryEstimate(28, 40, 52),
    "upernet": MemoryEstimate(7, 38, 40),
    "vit": MemoryEstimate(7, 26, 24),
    "swin": MemoryEstimate(7, 26, 26),
    "resnet": MemoryEstimate(2, 10, 10),
}


def require_modules(*module_names: str) -> None:
    if missing_names := [name for name in module_names if not importlib.util.find_spec(name)]:
        raise SkippedError(f"Not installed: {', '.join(missing_names)}.")


def check_parity(context: BenchmarkContext, job: Job, record: Record) -> None:
    worker = context.start_worker(job, _DEVICE_CHECKS)
    for precision in ("bfloat16", "float32"):
        job.set_phase(f"checking {precision}")
        record[precision] = job.call(worker, "parity", precision)
    if failed_precisions := [name for name in ("bfloat16", "float32") if not record[name]["passed"]]:
        raise WorkerError(f"The error exceeds its bound in {' and '.join(failed_precisions)}.")


def time_primitives(context: BenchmarkContext, job: Job, record: Record) -> None:
    worker = context.start_worker(job, _DEVICE_CHECKS)
    job.set_phase("compiling")
    job.call(worker, "compile_primitives", *((1, 8) if context.rehearse else (16, 224)))
    with job.run_exclusively(context.get_memory_bytes(6), "timing"):
        record["milliseconds"] = job.call(worker, "time_primitives")
        job.close_processes()


@dataclasses.dataclass
class StepMeasurements:
    """The measurements of one training step. `setup` is `SatjaxStep.describe()`, which the baselines wait for."""

    context: BenchmarkContext
    case_name: str
    case: StepCase
    memory: MemoryEstimate
    setup: "Future[Record]" = dataclasses.field(default_factory=Future)
    kernels_selected: "Future[None]" = dataclasses.field(default_factory=Future)

    def select_kernels(self, job: Job, record: Record) -> None:
        """Fills the selection's cache in a process of its own, since JAX would keep the temporary memory."""
        worker = self.context.start_worker(job, _KERNEL_SELECTION, self.case.config, BAND_COUNT)
        job.set_phase("compiling")
        needs_device = job.call(worker, "compile_candidates", self.case.batch_size)
        memory_bytes = self.context.get_memory_bytes(self.memory.kernel_selection)
        with job.run_exclusively(memory_bytes, "timing") if needs_device else contextlib.nullcontext():
            record["operations"] = job.call(worker, "measure_candidates")
            job.close_processes()
        failures = [
            f"{operation['operation']} {operation['shapes']}: {operation['failures'][0]}"
            for operation in record["operations"]
            if operation["config"] is None and operation["failures"]
        ]
        if failures:
            record.update(status="failed", reason="; ".join(failures)[:1500])

    def time_satjax(self, job: Job, record: Record, use_kernels: bool) -> None:
        config = self.case.config if use_kernels else _disable_kernels(self.case.config)
        batch_size = self.case.batch_size
        worker = self.context.start_worker(job, _SATJAX_STEP, config, BAND_COUNT)
        record["setup"] = job.call(worker, "describe")
        if use_kernels:
            if not self.setup.done():
                self.setup.set_result(record["setup"])
            wait_for_result(job, self.kernels_selected, "waiting for the kernel selection")
        job.set_phase("reading the kernel selection")
        record["kernels"] = job.call(worker, "select_kernels", batch_size)
        job.set_phase("compiling")
        start_time = job.get_active_time()
        job.call(worker, "compile", batch_size)
        record["compile_seconds"] = job.get_active_time() - start_time
        with job.run_exclusively(self.context.get_memory_bytes(self.memory.satjax), "timing"):
            job.call(worker, "prepare", batch_size)
            job.call(worker, "time", _WARM_UP_STEPS - 1)
            self._time_steps(job, worker, record)
            job.set_phase("profiling")
            try:
                self._write_profile(job.call(worker, "profile"), config)
            except WorkerError as error:  # The timing stands.
                record["profile_failure"] = str(error)
            job.close_processes()

    def time_baseline(self, job: Job, record: Record, variant: str, predecessors: Sequence[Future]) -> None:
        """A first step pauses the other jobs or, with max-autotune, holds its memory for minutes.

        Therefore it begins after `predecessors` are done, or after half of the remaining time.
        """
        job.long_running = variant == "max-autotune"
        batch_size = self.case.batch_size
        memory_bytes = self.context.get_memory_bytes(self.memory.baseline)
        target = PEERS[self.case.config.task]
        worker = _start_baseline(self.context, job, record, target, self.case.config, self.setup, variant)
        job.call(worker, "create_inputs", batch_size)
        _select_forms(job, worker, record, variant)
        job.set_phase("compiling")
        start_time = job.get_active_time()
        job.call(worker, "compile")
        record["compile_seconds"] = job.get_active_time() - start_time
        record.update(job.call(worker, "count_flops") if variant == "eager" else {})

        def warm_up() -> None:
            start_time = job.get_active_time()
            job.call(worker, "prepare", batch_size)
            record["first_step_seconds"] = job.get_active_time() - start_time
            job.call(worker, "time", _WARM_UP_STEPS - 1)

        def time_steps() -> None:
            job.set_phase("timing")
            self._time_steps(job, worker, record)
            record.update(job.call(worker, "measure_matmul_rate"))
            job.close_processes()

        with job.mark_blocked("waiting for measurements of higher priority"):
            concurrent.futures.wait(predecessors, job.timeout / 2)
        if variant == "max-autotune":
            with job.reserve_memory(memory_bytes, "the first step"):
                warm_up()
                with job.run_exclusively(0, "timing"):
                    time_steps()
        else:
            # cuDNN and Inductor choose algorithms by timing in the first step, so it too has the device to itself.
            with job.run_exclusively(memory_bytes, "the first step"):
                warm_up()
                time_steps()

    def _time_steps(self, job: Job, worker: Worker, record: Record) -> None:
        step_seconds = job.call(worker, "time", 1)
        min_step_count = math.ceil(MIN_GPU_TIMED_STEPS / _TIMING_ROUNDS)
        step_count = 1 if self.context.rehearse else max(min_step_count, round(_MIN_ROUND_SECONDS / step_seconds))
        rates = [self.case.batch_size / job.call(worker, "time", step_count) for _ in range(_TIMING_ROUNDS)]
        record.update(summarize_values(rates), timed_steps=step_count * _TIMING_ROUNDS, status="ok")
        record["peak_bytes"] = job.call(worker, "peak_bytes")

    def _write_profile(self, operations: list[Record], config: ConfigDict) -> None:
        lines = [
            f"{operation['ms']:9.3f} ms {operation['calls']:5} x  {operation['operation']}\n"
            for operation in operations
        ]
        with (self.context.output_directory / f"profile_{self.case_name}.txt").open("a") as file:
            file.writelines([f"kernels={config.get('kernels')}\n", *lines, "\n"])


@dataclasses.dataclass
class MapMeasurements:
    """The measurements of the class map of one raster. `setup` is set once that raster exists."""

    context: BenchmarkContext
    setup: "Future[Record]" = dataclasses.field(default_factory=Future)

    @property
    def config(self) -> ConfigDict:
        return segmenter("vit-micro/16", 64) if self.context.rehearse else segmenter("vit-l/16", 512)

    @property
    def image_size(self) -> int:
        return 200 if self.context.rehearse else 8356

    @property
    def _image_path(self) -> Path:
        return self.context.temporary_directory / "image.tif"

    def time_satjax(self, job: Job, record: Record) -> None:
        require_modules("rasterio")
        model_directory = self.context.temporary_directory / f"map{len(job.timeline)}"  # New for each attempt.
        model_directory.mkdir()
        worker = self.context.start_worker(job, _SATJAX_MAP, self.config, model_directory, configure_malloc=True)
        if not self.setup.done():
            write_image(self._image_path, self.image_size)
            self.setup.set_result(job.call(worker, "describe"))
        self._time_maps(job, worker, record)

    def time_baseline(self, job: Job, record: Record, variant: str) -> None:
        require_modules("rasterio")
        worker = _start_baseline(self.context, job, record, _BASELINE_MAP, self.config, self.setup, variant)
        _select_forms(job, worker, record, variant)
        self._time_maps(job, worker, record)

    def _time_maps(self, job: Job, worker: Worker, record: Record) -> None:
        with job.reserve_memory(self.context.get_memory_bytes(_MAP_GIGABYTES), "the first map"):
            job.call(worker, "time", self._image_path)
            with job.run_exclusively(0, "timing"):
                seconds = [job.call(worker, "time", self._image_path) for _ in range(_MAP_ROUNDS)]
                record.update(summarize_values([self.image_size**2 / 1e6 / duration for duration in seconds]))
                job.close_processes()


def _disable_kernels(config: ConfigDict) -> ConfigDict:
    config = config.copy_and_resolve_references()
    with config.unlocked():
        config.kernels = "off"
    return config


def _start_baseline(
    context: BenchmarkContext,
    job: Job,
    record: Record,
    target: str,
    config: ConfigDict,
    setup: "Future[Record]",
    variant: str,
) -> Worker:
    """Imports PyTorch while satjax's side produces `setup`. A second attempt uses `CompiledFunction`'s fallback."""
    worker = context.start_worker(job, target.partition(":")[0], configure_malloc=target == _BASELINE_MAP)
    arguments = config, BAND_COUNT, wait_for_result(job, setup, "waiting for satjax's model description")
    record["fallback"] = variant != "eager" and "earlier_failures" in record
    job.set_phase("creating the model")
    worker.create_object(target, *arguments, *BASELINE_VARIANTS[variant], record["fallback"], timeout=job.timeout)
    return worker


def _select_forms(job: Job, worker: Worker, record: Record, variant: str) -> None:
    for compiled in (False,) if variant == "eager" else (False, True):
        if not job.call(worker, "get_forms"):
            return
        job.set_phase(f"warming up the {'compiled' if compiled else 'eager'} forms")
        job.call(worker, "form_selector.warm_up", compiled)
        with job.run_exclusively(0, "selecting forms"):
            job.call(worker, "form_selector.select")
        record["forms"] = job.call(worker, "get_forms")
