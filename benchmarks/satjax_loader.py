"""satjax's side of the input benchmark: the loader that `satjax train` uses."""

import contextlib
import dataclasses
import itertools
import time

from benchmarks.gil_sampler import GilSampler
from satjax.data.batches import Loader
from satjax.data.opening import open_rasters
from satjax.data.source import Source
from satjax.data.types import Ground
from satjax.geo.raster import Options

BATCH, CROP = 32, 448
_GPU_BATCH_SIZE = 128
_WARMUP_BATCHES = 6  # Enough to allocate every buffer.


class SatjaxLoader:
    def __init__(self, path: str, crop_size: int = CROP):
        count = len(open_rasters(path, Options())[0].naming.names)
        source = Source.open(path, Options(tuple(f"b{band}" for band in range(count))), crop_size, 0.25)
        self._loader = Loader(source, BATCH, tuple(range(BATCH)), Ground(source.median_gsd()), seed=0, threads=1)
        self._taken = 0

    def rate(self, batches: int) -> float:
        """Crops a second. Each turn starts a new iterator, so nothing was read ahead of the clock."""
        start, self._taken = self._taken, self._taken + batches * BATCH
        began = time.perf_counter()
        crops = sum(batch.weight.sum() for batch in self._loader.batches(start, self._taken))
        return float(crops) / (time.perf_counter() - began)

    def measure_serial_time(self, seconds: float) -> dict[str, float]:
        """Returns the milliseconds per crop with one reader thread, over at least `seconds`.

        `cpu_ms` is the CPU time of all threads. `serial_ms` is the part of it that holds the GIL, and so cannot overlap
        other threads. `consumer_ms` is the CPU time of the thread that iterates the loader.
        """
        with contextlib.closing(self._loader.batches(0, 2**32)) as batches:
            for _ in range(_WARMUP_BATCHES):
                next(batches)
            deadline = time.perf_counter() + seconds
            process_start_time = time.process_time()
            thread_start_time = time.thread_time()
            crop_count = 0
            with GilSampler() as sampler:
                while time.perf_counter() < deadline:
                    crop_count += len(next(batches).weight)
            cpu_ms = 1000 * (time.process_time() - process_start_time - sampler.cpu_seconds) / crop_count
            consumer_ms = 1000 * (time.thread_time() - thread_start_time) / crop_count
        return {"cpu_ms": cpu_ms, "serial_ms": cpu_ms * sampler.held_fraction, "consumer_ms": consumer_ms}

    def measure_throughput(self, thread_count: int, seconds: float, transfer: bool) -> float:
        """Returns the steady-state crops per second of `thread_count` readers, over at least `seconds`.

        With `transfer`, each batch also goes to JAX's devices, as in training.
        """
        rows = tuple(range(_GPU_BATCH_SIZE))
        loader = dataclasses.replace(self._loader, batch_size=len(rows), rows=rows, threads=thread_count)
        batches = loader.batches(0, 2**32)
        if transfer:
            from satjax.training import sharding

            batches = sharding.prefetch_to_devices(batches, sharding.make_mesh())
        with contextlib.closing(batches):
            end_times: list[float] = []
            for batch in itertools.islice(batches, _WARMUP_BATCHES - 1, None):
                if transfer:
                    batch.pixels.block_until_ready()
                end_times.append(time.perf_counter())
                if end_times[-1] - end_times[0] >= seconds:
                    break
        return (len(end_times) - 1) * len(rows) / (end_times[-1] - end_times[0])
