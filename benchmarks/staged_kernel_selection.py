"""satjax's kernel selection in two stages, so that only the one that times kernels needs an idle GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from ml_collections import ConfigDict

from benchmarks.satjax_step import SatjaxStep
from satjax.ops import kernel_tuning


class StagedKernelSelection:
    """Runs `SatjaxStep.select_kernels` in a thread, which blocks before its first measurement."""

    def __init__(self, config: ConfigDict, band_count: int):
        self._step = SatjaxStep(config, band_count)
        self._compiled = threading.Event()
        self._may_measure = threading.Event()

    def compile_candidates(self, batch_size: int) -> bool:
        """Returns whether anything remains to be measured. Nothing does if all outcomes were cached."""
        self._future = ThreadPoolExecutor(1).submit(self._select_kernels, batch_size)
        self._future.add_done_callback(lambda _: self._compiled.set())
        self._compiled.wait()
        return not self._future.done()

    def measure_candidates(self) -> list[dict[str, Any]]:
        """Returns the records of `SatjaxStep.select_kernels`."""
        self._may_measure.set()
        return self._future.result()

    def _select_kernels(self, batch_size: int) -> list[dict[str, Any]]:
        measure_request = kernel_tuning._measure_request

        def wait_and_measure_request(*args: Any, **kwargs: Any) -> Any:
            self._compiled.set()
            self._may_measure.wait()
            return measure_request(*args, **kwargs)

        with mock.patch.object(kernel_tuning, "_measure_request", wait_and_measure_request):
            return self._step.select_kernels(batch_size)
