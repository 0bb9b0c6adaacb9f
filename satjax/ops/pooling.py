"""ResNet's max pooling."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from satjax.ops.compute_config import Compute
from satjax.ops.convolution import taps_along


def apply_max_pool(x: Array, compute: Compute) -> Array:
    """Pools a non-negative map [batch, height, width, channels] over 3x3 pixels at a stride of 2."""
    if compute.platform == "gpu" and not compute.plain:
        return _apply_indexed_pool(x, x.shape[1:3])
    x = _pad_map(x)
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, taps_along(x, axis, 3, 2))
    return x


def _pad_map(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


def _run_forward(x: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns each window's maximum, and the index of the first of its nine taps to have that value."""
    taps = [tap for row in taps_along(_pad_map(x), 1, 3, 2) for tap in taps_along(row, 2, 3, 2)]
    maximum, argmax = taps[0], jnp.zeros(taps[0].shape, jnp.int8)
    for index, tap in enumerate(taps[1:], 1):
        argmax = jnp.where(tap > maximum, index, argmax)
        maximum = jnp.maximum(maximum, tap)
    return maximum, argmax


def _run_backward(size: tuple[int, ...], argmax: Array, dy: Array) -> tuple[Array]:
    """Each pixel reads the up to four windows that contain it. XLA's select-and-scatter would add atomically."""
    batch_size, height, width, channel_count = dy.shape
    shape = batch_size, height, 2, width, 2, channel_count
    row_parity, column_parity = (lax.broadcasted_iota(jnp.int8, shape, axis) for axis in (2, 4))
    argmax, dy = (jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))) for x in (argmax, dy))
    dx = jnp.zeros(shape, jnp.float32)
    for down, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
        tap_row, tap_column = row_parity + (1 - 2 * down), column_parity + (1 - 2 * right)
        window_argmax, window_dy = (x[:, down : down + height, None, right : right + width, None] for x in (argmax, dy))
        dx += jnp.where((tap_row >= 0) & (tap_column >= 0) & (window_argmax == 3 * tap_row + tap_column), window_dy, 0)
    return (dx.astype(dy.dtype).reshape(batch_size, 2 * height, 2 * width, -1)[:, : size[0], : size[1]],)


_apply_indexed_pool = jax.custom_vjp(lambda x, size: _run_forward(x, size)[0], (1,))
_apply_indexed_pool.defvjp(_run_forward, _run_backward)
