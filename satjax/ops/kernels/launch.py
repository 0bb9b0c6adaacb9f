"""Launches Triton kernels from JAX, on one device or on each device of a mesh."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax import Array
from triton.backends.nvidia import driver

from satjax.ops.compute_config import Compute

BACKEND_OPTIONS = ("num_warps", "num_stages", "maxnreg")


def import_jax_triton() -> ModuleType:
    # jax-triton imports this name, which Triton 3.6 (pinned by PyTorch 2.11) lacks. Only host descriptors use it.
    vars(driver).setdefault("TMA_TF32", 11)
    import jax_triton

    return jax_triton


def launch_kernel(
    kernel: Any,
    inputs: Sequence[Array | None],
    outputs: Sequence[Any],
    grid: tuple[int, ...],
    compute: Compute,
    flop_count: int = 0,
    **constants: Any,
) -> tuple[Any, ...]:
    """Runs `kernel`, whose parameters are pointers to `inputs`, pointers to `outputs`, and `constants`.

    Args:
      outputs: objects with a shape and a dtype. An input or output that is None reaches the kernel as None.
      flop_count: of the kernel's matrix products, for profiles and estimates.
    """
    assert compute.kernels
    names = kernel.arg_names[len(inputs) :]
    backend_options = {name: constants.pop(name) for name in BACKEND_OPTIONS if name in constants}
    return import_jax_triton().triton_call(
        *inputs,
        **{name: None for name, output in zip(names, outputs, strict=False) if output is None},
        kernel=kernel,
        out_type=tuple(outputs),
        grid=grid,
        name=kernel.__name__.strip("_"),
        compute_capability=compute.kernels.compute_capability,
        backend_options=backend_options,
        cost_estimate={"flops": flop_count},
        **constants,
    )


def define_vjp(forward: Callable[..., tuple[Any, Any]], backward: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Joins `forward(is_differentiated, *arrays) -> (output, residuals)` and `backward(residuals, cotangent)`."""
    function = jax.custom_vjp(lambda *arrays: forward(False, *arrays)[0])
    function.defvjp(functools.partial(forward, True), backward)
    return function


def get_program_count(programs_per_core: int, tile_count: int, compute: Compute) -> int:
    """Returns the grid size of a persistent kernel, whose programs loop over `tile_count` tiles."""
    assert compute.kernels
    return max(min(programs_per_core * compute.kernels.core_count, tile_count), 1)
