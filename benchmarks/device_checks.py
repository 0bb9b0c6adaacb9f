"""The GPU command's short cases: parity with the official values, and rival forms of two primitives."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import parity
from satjax.ops import primitives
from satjax.ops.compute_config import Compute
from satjax.training import sharding


class DeviceChecks:
    def __init__(self) -> None:
        self._mesh = sharding.make_mesh(jax.devices()[:1])

    def platform(self) -> str:
        return jax.default_backend()

    def parity(self, precision: str) -> dict[str, Any]:
        """With the paths that training takes on this device, and with the heads in several chunks."""
        compute = dataclasses.replace(Compute.for_mesh(self._mesh, precision), chunk_elements=2**16)
        errors, _ = parity.run(compute, copies=2)
        bound, worst = parity.BOUNDS[precision], max(errors, key=lambda key: np.nan_to_num(errors[key], nan=np.inf))
        return {
            "cudnn": compute.cudnn,
            "worst": worst,
            "error": errors[worst],
            "bound": bound,
            "passed": errors[worst] < bound,
        }

    def time_primitives(self) -> dict[str, float]:
        """Milliseconds of a forward and backward pass."""
        return {name: _time(work) for name, work in self._primitives.items()}

    def compile_primitives(self, batch: int, side: int) -> None:
        """At ViT-L's widths."""
        compute, rng = Compute.for_mesh(self._mesh), np.random.default_rng(0)

        def random(*shape: int) -> Array:
            return jnp.asarray(rng.standard_normal(shape, np.float32), compute.dtype)

        def library_conv(x: Array, weight: Array) -> Array:
            layout = ("NHWC", "OIHW", "NHWC")
            return jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, layout, len(weight))

        weight, half = random(128, 2, 3, 3), random(batch, side, side, 128)
        times = {
            "grouped conv, satjax": _compiled(
                functools.partial(primitives.paired_conv, compute=compute), half, half + 1, weight.astype(jnp.float32)
            ),
            "grouped conv, lax.conv": _compiled(library_conv, random(batch, side, side, 256), weight),
        }
        for part, tokens, size in (("encoder", 50, 64), ("decoder", 196, 32)):
            qkv = [random(4 * batch, tokens, 16, size) for _ in range(3)]
            for cudnn in {compute.cudnn, False}:
                form = dataclasses.replace(compute, cudnn=cudnn)
                name = f"{part} attention, {'cuDNN' if cudnn else 'XLA'}"
                times[name] = _compiled(functools.partial(primitives.attention, compute=form), *qkv)
        self._primitives = times


def _compiled(function: Callable[..., Array], *args: Array) -> Callable[[], Any]:
    both = jax.jit(jax.grad(lambda args: jnp.square(function(*args)).sum(dtype=jnp.float32)))
    return functools.partial(both.lower(args).compile(), args)


def _time(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[2:])
