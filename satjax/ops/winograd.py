"""A zero-padded 3x3 convolution, each 2x2 square of it from 16 products and not 36 (Lavin and Gray 2016).

cuDNN has such kernels for a GPU. XLA has none for a CPU.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from satjax.ops import linear
from satjax.ops.compute_config import Compute

Grid = Sequence[Sequence[Array]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, taps: Array, compute: Compute) -> Array:
    """x [batch, rows, columns, in] with taps [3, 3, out, in]."""
    return _forward(x, taps, compute)[0]


def _forward(x: Array, taps: Array, compute: Compute) -> tuple[Array, tuple[Grid, Grid]]:
    inputs = _tiles(x)
    kernels = _both_ways(lambda a, b, c: [a, (a + b + c) / 2, (a - b + c) / 2, c], list(map(list, taps)), x.dtype)
    return _squares(inputs, kernels, "ni,oi->no", x.shape, compute), (inputs, kernels)


def _backward(compute: Compute, saved: tuple[Grid, Grid], dy: Array) -> tuple[Array, Array]:
    """JAX's own derivative would add up padded copies, which takes as long as the products that are saved."""
    inputs, kernels = saved
    turned = [[kernels[i][j] for j in (3, 1, 2, 0)] for i in (3, 1, 2, 0)]  # Those of the taps, turned by half.
    dx = _squares(_tiles(dy), turned, "no,oi->ni", dy.shape, compute)
    spread = _both_ways(lambda a, b: [a, a + b, a - b, -b], _phases(dy, 0, 2), dy.dtype)
    summed = functools.partial(jnp.einsum, "no,ni->oi", preferred_element_type=jnp.float32)
    d_kernels = [list(map(summed, *rows)) for rows in zip(spread, inputs, strict=True)]
    return dx, jnp.array(
        _both_ways(lambda a, b, c, d: [a + (b + c) / 2, (b - c) / 2, (b + c) / 2 + d], d_kernels, jnp.float32)
    )


convolve.defvjp(_forward, _backward)


def _both_ways(transform: Callable[..., list[Array]], grid: Grid, dtype: jnp.dtype) -> Grid:
    """Along rows and then along columns, in float32. Without the barriers XLA computes the grid again for each use."""
    rows = [transform(*(x.astype(jnp.float32) for x in row)) for row in lax.optimization_barrier(grid)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return lax.optimization_barrier([[x.astype(dtype) for x in row] for row in zip(*columns, strict=True)])


def _phases(x: Array, margin: int, side: int) -> Grid:
    """For each pixel of a tile of `side`, its values [tiles, channels] in all tiles. They lie 2 apart."""
    batch, height, width, channels = x.shape
    rows, columns = -(-height // 2), -(-width // 2)
    padded = jnp.pad(x, ((0, 0), (margin, margin + height % 2), (margin, margin + width % 2), (0, 0)))
    pairs = lax.optimization_barrier(padded).reshape(batch, rows + margin, 2, columns + margin, 2, channels)
    return [
        [
            pairs[:, i // 2 : rows + i // 2, i % 2, j // 2 : columns + j // 2, j % 2].reshape(-1, channels)
            for j in range(side)
        ]
        for i in range(side)
    ]


def _tiles(x: Array) -> Grid:
    return _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], _phases(x, 1, 4), x.dtype)


def _squares(inputs: Grid, kernels: Grid, spec: str, shape: tuple[int, ...], compute: Compute) -> Array:
    (batch, height, width, _), dtype = shape, inputs[0][0].dtype
    products = [
        [linear.multiply_matrices(spec, *pair, compute).astype(dtype) for pair in zip(*rows, strict=True)]
        for rows in zip(inputs, kernels, strict=True)
    ]
    squares = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], products, dtype)
    rows = [jnp.concatenate(row, -1).reshape(batch, -(-height // 2), -1) for row in squares]
    return jnp.concatenate(rows, -1).reshape(batch, height + height % 2, width + width % 2, -1)[:, :height, :width]
