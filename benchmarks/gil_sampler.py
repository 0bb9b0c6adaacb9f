"""Estimates the fraction of time for which other threads hold Python's global interpreter lock (GIL). Linux only."""

import random
import resource
import threading
import time

_MEAN_INTERVAL_SECONDS = 0.002


class GilSampler:
    """A context manager that samples on a thread of its own.

    A sleep is one voluntary context switch. If the GIL is held when the sleep ends, waiting for it is a second one.
    The estimate needs an otherwise idle machine: under load, the scheduler delays the wake-ups and biases it.
    """

    def __init__(self) -> None:
        self.sample_count = 0
        self.held_count = 0
        self.cpu_seconds = 0.0  # Of the sampling thread.
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._collect_samples)

    def __enter__(self) -> "GilSampler":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    @property
    def held_fraction(self) -> float:
        return self.held_count / max(self.sample_count, 1)

    def _collect_samples(self) -> None:
        while not self._stopped.is_set():
            switch_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            time.sleep(random.uniform(0.5, 1.5) * _MEAN_INTERVAL_SECONDS)
            self.held_count += resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - switch_count > 1
            self.sample_count += 1
        self.cpu_seconds = time.thread_time()
