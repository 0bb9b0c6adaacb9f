"""Compiles a PyTorch baseline with Inductor, optionally without running it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import list_mode_options

# max-autotune without its search over the block sizes of elementwise kernels, which compiles them one at a time.
_GEMM_AUTOTUNE_OPTIONS = {"max_autotune_gemm": True, "triton.cudagraphs": True}
_CACHE_RELEASE_SECONDS = 1.0


class _ExecutionSkippedError(Exception):
    pass


class CompiledFunction:
    """`function` as one graph. `mode` is one of torch.compile's, or "gemm-autotune".

    With `fallback`, graph breaks are allowed and CUDA graphs are off. That is for a second attempt after a failure.
    """

    def __init__(self, function: Callable[..., Any], mode: str = "default", fallback: bool = False):
        self._options = dict(_GEMM_AUTOTUNE_OPTIONS if mode == "gemm-autotune" else list_mode_options(mode))
        if fallback or not torch.cuda.is_available():
            self._options.pop("triton.cudagraphs", None)
        self._skip_execution = False
        self._function = torch.compile(function, dynamic=False, fullgraph=not fallback, backend=self._compile_graph)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return self._function(*inputs)

    def compile(self, *inputs: torch.Tensor) -> None:
        """Compiles the forward and the backward pass for `inputs`, without allocating their activations."""
        self._skip_execution = True
        try:
            with (
                contextlib.suppress(_ExecutionSkippedError),
                functorch_config.patch(force_non_lazy_backward_lowering=True),
                _release_cached_memory(),
            ):
                self._function(*inputs)
        finally:
            self._skip_execution = False

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        """Does what torch.compile's own Inductor backend does with a mode."""
        from torch._inductor.compile_fx import compile_fx

        compiled_graph: Any = compile_fx(graph, inputs, config_patches=self._options)

        def run_graph(*args: Any) -> Any:
            if self._skip_execution:
                raise _ExecutionSkippedError
            return compiled_graph(*args)

        return run_graph


@contextlib.contextmanager
def _release_cached_memory() -> Iterator[None]:
    """Periodically returns the autotuner's freed buffers to the driver, since other processes share the GPU."""
    finished = threading.Event()

    def release_until_finished() -> None:
        while not finished.wait(_CACHE_RELEASE_SECONDS):
            torch.cuda.empty_cache()

    thread = threading.Thread(target=release_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        torch.cuda.empty_cache()
