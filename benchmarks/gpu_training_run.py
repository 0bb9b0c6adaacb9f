"""The `train` case of `benchmarks.gpu`: a whole `satjax train` run of Scale-MAE from GeoTIFF tiles."""

import dataclasses
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from benchmarks.gpu_context import BenchmarkContext, Record, wait_for_result
from benchmarks.gpu_measurements import MEMORY_ESTIMATES, require_modules
from benchmarks.gpu_scheduler import Job, query_device_memory
from benchmarks.pretrain_step import summarize_values
from benchmarks.worker import SATJAX, Command, WorkerError, WorkerTimeoutError
from satjax.config import DEFAULT_BANDS

_COMPILED_MESSAGE = "Compiled the step"
_POLL_SECONDS = 0.02
_MAX_DEVICE_BYTES = 52e9  # JAX's pool grows by doubling, and other jobs resume while the run saves.
_LOG_INTERVAL_COUNT = 7


def write_tiles(tile_directory: Path, tile_count: int, tile_size: int) -> None:
    """Writes five-band DEFLATE tiles of blocks with noise, so that they compress a little, as photos do."""
    import rasterio

    band_names = DEFAULT_BANDS.split(",")
    generator = np.random.default_rng(0)
    tile_directory.mkdir(exist_ok=True)
    for tile_index in range(tile_count):
        blocks = generator.integers(1, 224, (len(band_names), tile_size // 16, tile_size // 16), np.uint8)
        pixels = blocks.repeat(16, 1).repeat(16, 2)
        pixels += generator.integers(0, 32, pixels.shape, np.uint8)
        transform = rasterio.Affine(0.2, 0, 500_000 + 0.2 * tile_size * tile_index, 0, -0.2, 10_000)
        profile = {"crs": "EPSG:32631", "transform": transform, "dtype": "uint8", "photometric": "minisblack"}
        profile |= {"width": tile_size, "height": tile_size, "count": len(band_names), "compress": "deflate"}
        with rasterio.open(tile_directory / f"tile{tile_index}.tif", "w", "GTiff", zlevel=1, **profile) as file:
            file.descriptions = band_names
            file.write(pixels)


def time_training_run(
    context: BenchmarkContext, job: Job, record: Record, tile_directory: Path | None, kernels_selected: "Future[None]"
) -> None:
    """Starts and compiles beside the other jobs, trains with them paused, and saves after they have resumed."""
    require_modules("rasterio", "grain", "orbax")
    record["tiles"] = str(tile_directory or "generated")
    if tile_directory is None:
        job.set_phase("writing tiles")
        tile_directory = context.temporary_directory / "tiles"
        write_tiles(tile_directory, *((8, 128) if context.rehearse else (256, 512)))
    wait_for_result(job, kernels_selected, "waiting for the kernel selection")

    log_every = 2 if context.rehearse else 20
    step_count = _LOG_INTERVAL_COUNT * log_every
    run_directory = Path(tempfile.mkdtemp(dir=context.temporary_directory))
    output_path = run_directory / "output.txt"
    metrics_path = run_directory / "workdir" / "metrics.jsonl"
    config_name = "scalemae_5band:tiny" if context.rehearse else "scalemae_5band"
    keys = {"data.path": tile_directory, "steps": step_count, "log_every": log_every, "checkpoint_every": step_count}
    keys |= {"batch_size": 4} if context.rehearse else {}
    arguments = [*SATJAX, "train", f"--config={config_name}", f"--workdir={metrics_path.parent}"]
    arguments += [f"--config.{key}={value}" for key, value in keys.items()]
    options = context.get_process_options(job)
    if math.isfinite(total_bytes := query_device_memory().total_bytes):
        memory_limit = {"XLA_CLIENT_MEM_FRACTION": f"{min(_MAX_DEVICE_BYTES / total_bytes, 0.92):.2f}"}
        options = dataclasses.replace(options, environment={**options.environment, **memory_limit})
    command = job.start_process(lambda: Command(arguments, dataclasses.replace(options, log_path=output_path)))

    def read_metrics() -> list[Record]:
        text = metrics_path.read_text(encoding="utf-8") if metrics_path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def read_output() -> str:
        return output_path.read_text(encoding="utf-8", errors="replace")

    def wait_until(predicate: Callable[[], object]) -> float:
        """Returns the seconds waited, excluding pauses."""
        start_time = job.get_active_time()
        while True:
            exit_code = command.process.poll()
            if predicate():
                return job.get_active_time() - start_time
            if exit_code is not None:
                raise WorkerError(f"satjax train exited with code {exit_code}: {read_output()[-1200:]}")
            if not job.timeout:
                raise WorkerTimeoutError("The time limit expired.")
            time.sleep(_POLL_SECONDS)

    try:
        job.set_phase("starting and compiling")
        startup_seconds = wait_until(lambda: _COMPILED_MESSAGE in read_output() or read_metrics())
        command.pause()
        with job.reserve_memory(context.get_memory_bytes(MEMORY_ESTIMATES["scalemae"].satjax), "training"):
            with job.run_exclusively(0, "training"):
                command.resume()
                record["first_step_seconds"] = startup_seconds + wait_until(read_metrics)
                wait_until(lambda: any(line["step"] >= step_count - log_every for line in read_metrics()))
            # The first interval includes the start of the readers, and the last one runs beside other jobs.
            steady_lines = [line for line in read_metrics() if log_every < line["step"] < step_count]
            record.update(summarize_values([line["images_per_second"] for line in steady_lines]))
            record["input_wait"] = statistics.mean(line["input_wait"] for line in steady_lines)
            record["timed_steps"] = len(steady_lines) * log_every
            job.set_phase("saving the checkpoint and the report")
            record["saving_seconds"] = wait_until(lambda: command.process.returncode == 0)
    finally:
        record["metrics"] = read_metrics()
        with context.log_path.open("a", encoding="utf-8") as log_file:
            log_file.write(f"Output of satjax train:\n{read_output()}\n")
