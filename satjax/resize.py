"""Resizing with PyTorch's conventions: no antialiasing, clamped edges and a cubic constant of -0.75.

`jax.image.resize` differs on each point, and published weights depend on them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Taps(NamedTuple):
    """Along one axis, the inputs that each output mixes. Both are [batch, taps, outputs]."""

    source: Array
    weight: Array


def cubic_taps(start: Array, length: Array, outputs: int) -> Taps:
    """Bicubic, corners aligned, of the span that begins at `start` [batch] and is `length` [batch] long."""
    # Integer arithmetic keeps the fraction exact, however far along the axis it lies.
    whole, part = jnp.divmod(jnp.arange(outputs) * (length[:, None, None] - 1), outputs - 1)
    offsets = jnp.arange(-1, 3)[:, None]
    index = start[:, None, None] + jnp.clip(whole + offsets, 0, length[:, None, None] - 1)
    return Taps(index, _cubic(jnp.abs(part / (outputs - 1) - offsets), jnp.where))


def _cubic(distance: Any, where: Callable[..., Any]) -> Any:
    a = -0.75
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def cubic_matrix(positions: np.ndarray, inputs: int) -> np.ndarray:
    """[outputs, inputs] weights that sample an axis at `positions`, counted from the first input's centre."""
    taps = np.floor(positions)[:, None] + np.arange(-1, 3)
    chosen = taps.clip(0, inputs - 1)[..., None] == np.arange(inputs)
    return (_cubic(np.abs(positions[:, None] - taps), np.where)[..., None] * chosen).sum(1).astype(np.float32)


def bicubic(images: Array, height: int, width: int) -> Array:
    """Bicubic resizing of small images [batch, height, width, bands], with half-pixel centres."""
    if images.shape[1:3] == (height, width):
        return images
    rows, columns = (
        cubic_matrix((np.arange(outputs) + 0.5) * inputs / outputs - 0.5, inputs)
        for outputs, inputs in zip((height, width), images.shape[1:3], strict=True)
    )
    return jnp.einsum("ih,bhwc,jw->bijc", rows, images, columns, precision="highest")


def linear_matrix(outputs: int, inputs: int) -> np.ndarray:
    """[outputs, inputs] weights that resize an axis bilinearly, with half-pixel centres."""
    return (1 - np.abs(_centres(outputs, inputs)[:, None] - np.arange(inputs))).clip(0).astype(np.float32)


def _centres(outputs: int, inputs: int) -> np.ndarray:
    return np.clip((np.arange(outputs) + 0.5) * inputs / outputs - 0.5, 0, inputs - 1)


def box_matrices(start: Array, length: Array, outputs: int, inputs: int) -> Array:
    """[batch, outputs, inputs] weights that resize each sample's span: by area to shrink it, bilinear to enlarge it."""
    return _compute_box_weights(start, length, outputs, inputs, jnp.arange(inputs))


def compute_box_taps(start: Array, length: Array, outputs: int, inputs: int) -> Taps:
    """Returns the nonzero entries of `box_matrices`, for spans that are no longer than `inputs`."""
    centres, radius = _get_boxes(start, length, outputs)
    cells = jnp.floor(centres - radius).astype(jnp.int32) + jnp.arange(math.ceil(inputs / outputs) + 1)
    weights = _compute_box_weights(start, length, outputs, inputs, cells)
    return Taps(cells.clip(0, inputs - 1).swapaxes(1, 2), weights.swapaxes(1, 2))


def _get_boxes(start: Array, length: Array, outputs: int) -> tuple[Array, Array]:
    """Returns the center [batch, outputs, 1] and the radius of the interval that each output averages."""
    step = length[:, None, None] / outputs
    return start[:, None, None] + (jnp.arange(outputs)[:, None] + 0.5) * step, jnp.maximum(step, 1) / 2


def _compute_box_weights(start: Array, length: Array, outputs: int, inputs: int, cells: Array) -> Array:
    centres, radius = _get_boxes(start, length, outputs)
    overlap = (jnp.minimum(centres + radius, cells + 1) - jnp.maximum(centres - radius, cells)).clip(0)
    end = jnp.minimum(start + length, inputs)  # A span may run past the inputs.
    overlap = jnp.where((cells >= start[:, None, None]) & (cells < end[:, None, None]), overlap, 0)
    return overlap / overlap.sum(-1, keepdims=True).clip(1e-9)


def resample(images: Array, rows: Taps, columns: Taps) -> Array:
    """Applies each sample's own taps to images [batch, height, width, bands]."""

    def along_rows(x: Array, taps: Taps) -> Array:
        # Computed once. Fused with the taps, what made x would be computed again for each.
        x, pairs = jax.lax.optimization_barrier(x), zip(taps.source, taps.weight, strict=True)
        parts = [x.at[index].get(mode="promise_in_bounds") * weight[:, None, None] for index, weight in pairs]
        return sum(parts[1:], parts[0]).swapaxes(0, 1)

    return jax.lax.optimization_barrier(jax.vmap(along_rows)(jax.vmap(along_rows)(images, rows), columns))


def bilinear(images: Array, height: int, width: int, align_corners: bool = False) -> Array:
    """Bilinear resizing of images [batch, height, width, bands]."""
    for axis, outputs in ((1, height), (2, width)):
        inputs = images.shape[axis]
        position = np.linspace(0, inputs - 1, outputs) if align_corners else _centres(outputs, inputs)
        before = position.astype(np.int32)
        share = (position - before).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        first, second = (jnp.take(images, index, axis, mode="clip") for index in (before, before + 1))
        images = first + share * (second - first)
    return images


def area(images: Array, height: int, width: int) -> Array:
    """Adaptive mean pooling. Bins overlap where the sizes do not divide."""
    for axis, outputs in ((1, height), (2, width)):
        inputs = images.shape[axis]
        if inputs % outputs == 0:
            images = images.reshape(*images.shape[:axis], outputs, -1, *images.shape[axis + 1 :]).mean(axis + 1)
        else:
            bins, cells = np.arange(outputs)[:, None], np.arange(inputs)
            inside = (cells >= bins * inputs // outputs) & (cells < -(-(bins + 1) * inputs // outputs))
            matrix = (inside / inside.sum(1, keepdims=True)).astype(np.float32)
            images = jnp.moveaxis(jnp.tensordot(matrix, images, (1, axis), precision="highest"), 0, axis)
    return images
