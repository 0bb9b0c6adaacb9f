"""Checks and times satjax on one GPU, within a time limit. It needs no network or data.

    python -m benchmarks.gpu --out gpu_results [--cases parity kernels step train vit swin resnet segment ...]
    python -m benchmarks.gpu --out gpu_results --cases step vit --variants none --kernels-off     # satjax alone
    python -m benchmarks.gpu --out gpu_results --rehearse                                         # tiny models

All measurements compile concurrently, and each is timed with the others paused. Scale-MAE (`step`) has priority, and
what does not finish in time is recorded as such. `train` and `predict` are skipped without rasterio. It writes
results.json as it goes, a profile of each step, and workers.log. It exits with 1 if a case failed or did not finish.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_cases import get_step_cases
from benchmarks.gpu_context import BenchmarkContext, Record, run_job
from benchmarks.gpu_measurements import (
    MEMORY_ESTIMATES,
    MapMeasurements,
    StepMeasurements,
    check_parity,
    time_primitives,
)
from benchmarks.gpu_results import KERNELS_OFF, format_results, summarize_cases
from benchmarks.gpu_scheduler import Job, Scheduler
from benchmarks.gpu_training_run import time_training_run
from benchmarks.pretrain_step import BASELINE_VARIANTS, title
from benchmarks.worker import WorkerError
from satjax.messages import say

# Each step's case name and its key in `get_step_cases`, in descending order of priority.
_STEP_KEYS = {"step": "scalemae", "vit": "vit", "swin": "swin", "resnet": "resnet", "segment": "upernet"}
_CASES = ["parity", "kernels", "primitives", *_STEP_KEYS, "train", "predict"]
_DEFAULT_VARIANTS = ["eager", "compiled", "max-autotune"]
_SHUTDOWN_SECONDS = 8
_MIN_EXCLUSIVE_SECONDS = 100
_WRITE_INTERVAL_SECONDS = 2


@dataclasses.dataclass
class JobQueue:
    """Starts jobs in the order in which they are added, which is also their priority."""

    context: BenchmarkContext
    scheduler: Scheduler
    executor: ThreadPoolExecutor
    records: dict[str, dict[str, Record]]
    titles: dict[str, str] = dataclasses.field(default_factory=dict)
    futures: dict[Future[None], tuple[str, Record]] = dataclasses.field(default_factory=dict)

    def add_job(
        self, case_name: str, job_name: str, measure: Callable[[Job, Record], None], evictable: bool = False
    ) -> Future[None]:
        """The job's record is part of the results if `case_name` was requested."""
        record: Record = {}
        self.records.get(case_name, {})[job_name] = record
        job = self.scheduler.create_job(evictable)
        future = self.executor.submit(run_job, job, measure, record, retry_any_error=job_name in BASELINE_VARIANTS)
        self.futures[future] = f"{case_name}, {job_name}", record
        return future

    def add_kernel_selection(self, step: StepMeasurements) -> None:
        future = self.add_job("kernels", step.case_name, step.select_kernels)
        future.add_done_callback(lambda _: step.kernels_selected.set_result(None))

    def add_satjax_job(
        self, case_name: str, measure: Callable[[Job, Record], None], setup: Future[Record], evictable: bool = False
    ) -> Future[None]:
        """If the job ends without producing `setup`, the baselines that wait for it fail at once."""

        def release_baselines(_: Future[None]) -> None:
            if not setup.done():
                setup.set_exception(WorkerError("satjax's side did not describe the model."))

        future = self.add_job(case_name, "satjax", measure, evictable)
        future.add_done_callback(release_baselines)
        return future


def add_jobs(queue: JobQueue, args: argparse.Namespace) -> None:
    """Adds the jobs of `args.cases`, in descending order of priority."""
    context = queue.context
    step_cases = get_step_cases(tiny=context.rehearse)
    steps = {
        name: StepMeasurements(context, name, step_cases[key], MEMORY_ESTIMATES[key])
        for name, key in _STEP_KEYS.items()
    }
    timed_names = [name for name in steps if name in args.cases]
    selection_names = {*timed_names, *(["step"] if "train" in args.cases else [])}
    if "kernels" in args.cases and not timed_names:
        selection_names = set(steps)
    variants = [variant for variant in BASELINE_VARIANTS if variant in args.variants]
    predecessors: list[Future[None]] = []  # The jobs that go before the first step of a baseline of lower priority.

    def add_satjax_step(name: str) -> None:
        step = steps[name]
        queue.titles[name] = f"{title(step.case.config)}, batch {step.case.batch_size}: step"
        if name in selection_names:
            queue.add_kernel_selection(step)
        if name in timed_names:
            measure = functools.partial(step.time_satjax, use_kernels=True)
            predecessors.append(queue.add_satjax_job(name, measure, step.setup))

    def add_baseline(name: str, variant: str) -> None:
        is_predecessor = name == "step" and variant != "max-autotune"
        awaited_jobs = [] if is_predecessor else predecessors
        measure = functools.partial(steps[name].time_baseline, variant=variant, predecessors=awaited_jobs)
        future = queue.add_job(name, variant, measure, evictable=name != "step")
        if is_predecessor:
            predecessors.append(future)

    add_satjax_step("step")
    for variant in variants if "step" in timed_names else ():
        add_baseline("step", variant)
    if "parity" in args.cases:
        queue.add_job("parity", "satjax", functools.partial(check_parity, context))
    other_names = [name for name in steps if name != "step"]
    for name in other_names:
        add_satjax_step(name)
    if "train" in args.cases:
        queue.titles["train"] = f"{title(steps['step'].case.config)}: satjax train, against its bare step"
        kernels_selected = steps["step"].kernels_selected
        measure = functools.partial(
            time_training_run, context, tile_directory=args.tiles, kernels_selected=kernels_selected
        )
        predecessors.append(queue.add_job("train", "satjax", measure))
    for name in timed_names if args.kernels_off else ():
        measure = functools.partial(steps[name].time_satjax, use_kernels=False)
        predecessors.append(queue.add_job(name, KERNELS_OFF, measure))

    maps = MapMeasurements(context)
    quick_variants = [variant for variant in ("compiled", "eager") if variant in variants]
    slow_variants = [variant for variant in variants if variant not in quick_variants]
    baseline_names = [name for name in other_names if name in timed_names]
    for variant in quick_variants:
        for name in baseline_names:
            add_baseline(name, variant)
    if "primitives" in args.cases:
        queue.add_job("primitives", "satjax", functools.partial(time_primitives, context), evictable=True)
    if "predict" in args.cases:
        queue.titles["predict"] = f"{title(maps.config)}, {maps.image_size} x {maps.image_size} pixels: class map"
        queue.add_satjax_job("predict", maps.time_satjax, maps.setup, evictable=True)
        for variant in variants:
            queue.add_job("predict", variant, functools.partial(maps.time_baseline, variant=variant), evictable=True)
    for variant in slow_variants:
        for name in baseline_names:
            add_baseline(name, variant)


def write_results(queue: JobQueue) -> dict[str, Record]:
    """Replaces results.json atomically, and returns the cases' results."""
    results = summarize_cases(queue.records, queue.titles)
    seconds = round(time.monotonic() - queue.scheduler.start_time)
    setups = (records.get("satjax", {}).get("setup") for records in queue.records.values())
    platform = next((setup["platform"] for setup in setups if setup), None)
    document = {"platform": platform, "rehearsal": queue.context.rehearse, "seconds": seconds, **results}
    partial_path = queue.context.output_directory / "results.json.partial"
    partial_path.write_text(json.dumps(document, indent=2, default=str))
    partial_path.replace(partial_path.with_suffix(""))
    return results


def wait_for_jobs(queue: JobQueue) -> None:
    """Reports each job as it ends, until all have ended or the time limit has expired."""
    pending = set(queue.futures)
    while pending and (remaining_seconds := queue.scheduler.remaining_seconds):
        done, pending = concurrent.futures.wait(pending, min(_WRITE_INTERVAL_SECONDS, remaining_seconds))
        for job_name, record in map(queue.futures.__getitem__, done):
            rate = f", {record['median']:.5g} a second" if "median" in record else ""
            say(f"{time.monotonic() - queue.scheduler.start_time:4.0f} s  {job_name}: {record['status']}{rate}")
        write_results(queue)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu_results"))
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=_CASES,
        default=_CASES,
        help="kernels covers the selected steps, or all steps if none is selected",
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=[*BASELINE_VARIANTS, "none"],
        default=_DEFAULT_VARIANTS,
        help="of the PyTorch baselines; gemm-autotune is max-autotune for matrix products only, and is ready sooner",
    )
    parser.add_argument("--kernels-off", action="store_true", help="also time each satjax step with kernels=off")
    parser.add_argument("--tiles", type=Path, help="five-band tiles of at least 448 pixels, for the train case")
    parser.add_argument("--seconds", type=float, default=525, help="the time limit")
    parser.add_argument("--jobs", type=int, default=(os.cpu_count() or 1) + 2, help="the most concurrent measurements")
    parser.add_argument("--rehearse", action="store_true", help="use tiny models, on a GPU or a CPU")
    args = parser.parse_args(arguments)
    if not args.rehearse and not shutil.which("nvidia-smi"):
        parser.error("nvidia-smi was not found. Run this on a machine with an NVIDIA GPU, or pass --rehearse.")
    if args.tiles and not args.tiles.exists():
        parser.error(f"--tiles={args.tiles} does not exist.")
    if args.jobs < 2:
        parser.error(f"--jobs={args.jobs} must be at least 2.")
    return args


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse_arguments(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline = time.monotonic() + args.seconds - _SHUTDOWN_SECONDS
    args.out.mkdir(parents=True, exist_ok=True)
    for name in ("workers.log", *(f"profile_{case_name}.txt" for case_name in args.cases)):
        (args.out / name).unlink(missing_ok=True)  # They are appended to.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory,
        ThreadPoolExecutor(args.jobs) as executor,
        Scheduler(deadline, max(_MIN_EXCLUSIVE_SECONDS, args.seconds / 5)) as scheduler,
    ):
        context = BenchmarkContext(args.out.absolute(), Path(temporary_directory), args.rehearse)
        queue = JobQueue(context, scheduler, executor, {name: {} for name in _CASES if name in args.cases})
        add_jobs(queue, args)
        wait_for_jobs(queue)
    results = write_results(queue)
    print(format_results(results))
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
