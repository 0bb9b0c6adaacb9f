"""Preprocessing as one fused operation: stored pixels to normalized, resampled float32 images."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import FusedOperation

MAX_INVALID_WEIGHT = 1e-6


def normalize_pixels(pixels: Array, valid: Array, mean: Any, std: Any) -> Array:
    """Fills invalid pixels with 0. This precedes any resize, since one NaN spreads."""
    return jnp.where(valid[..., None], (pixels.astype(jnp.float32) - mean) / std, 0)


def transpose_samples(x: Array, is_transposed: Array | None) -> Array:
    """Swaps the rows and columns of the square samples for which `is_transposed` [batch] is true."""
    if is_transposed is None:
        return x
    return jnp.where(is_transposed.reshape(-1, *[1] * (x.ndim - 1)), x.swapaxes(1, 2), x)


def resample_pixels(
    pixels: Array,
    valid: Array,
    taps: tuple[resize.Taps, resize.Taps],
    statistics: tuple[Any, Any],
    compute: Compute,
    is_transposed: Array | None = None,
    propagate_invalid: bool = False,
) -> tuple[Array, Any]:
    """Returns normalized and resampled images, and with `propagate_invalid` their validity [batch, h, w, 1].

    Args:
      pixels: [batch, height, width, bands], in any type. `valid` is [batch, height, width].
      taps: of the rows and of the columns.
      statistics: each band's mean and standard deviation.
      propagate_invalid: an output that reads an invalid pixel is 0 and invalid. Otherwise that pixel counts as 0.
    """
    arrays = pixels, valid, *taps[0], *taps[1], is_transposed, *map(jnp.asarray, statistics)
    return _resample(compute, *arrays, propagate_invalid=propagate_invalid)


def _apply_resample(compute: Compute, pixels: Array, valid: Array, *arrays: Any, propagate_invalid: bool) -> tuple:
    rows, columns, (is_transposed, mean, std) = resize.Taps(*arrays[:2]), resize.Taps(*arrays[2:4]), arrays[4:]
    resample = resize.resample if compute.platform == "cpu" else _resample_without_transposes
    images = transpose_samples(resample(normalize_pixels(pixels, valid, mean, std), rows, columns), is_transposed)
    if not propagate_invalid:
        return images, None
    magnitudes = (taps._replace(weight=jnp.abs(taps.weight)) for taps in (rows, columns))
    is_valid = resample((~valid[..., None]).astype(jnp.float32), *magnitudes) < MAX_INVALID_WEIGHT
    is_valid = transpose_samples(is_valid, is_transposed)
    return jnp.where(is_valid, images, 0), is_valid.astype(jnp.float32)


@jax.vmap
def _resample_without_transposes(image: Array, rows: resize.Taps, columns: resize.Taps) -> Array:
    """Computes `resize.resample` without its transposes, which only a CPU gains from."""
    for axis, taps in enumerate((rows, columns)):
        terms = [
            image.take(indices, axis, mode="clip") * weights.reshape(-1, *[1] * (2 - axis))
            for indices, weights in zip(*taps, strict=True)
        ]
        image = functools.reduce(jnp.add, terms)
    return image


def _constrain_inputs(pixels: Array, valid: Array, *arrays: Any) -> tuple[Any, ...]:
    """Makes the taps adjacent and in bounds, most pixels valid, and the standard deviation positive."""
    row_indices, row_weights, column_indices, column_weights, is_transposed, mean, std = arrays

    def create_indices(offsets: Array, size: int) -> Array:
        _, tap_count, output_count = offsets.shape
        starts = jnp.arange(output_count) * size // output_count + offsets[:, :1, :1] % 3
        return (starts + jnp.arange(tap_count)[:, None]) % size

    rows, columns = create_indices(row_indices, valid.shape[1]), create_indices(column_indices, valid.shape[2])
    valid |= jnp.arange(valid.shape[2]) % 7 > 0
    return pixels, valid, rows, row_weights, columns, column_weights, is_transposed, mean, 1 + jnp.abs(std)


_resample = FusedOperation("resample", _apply_resample, 7, _constrain_inputs, is_differentiable=False)
