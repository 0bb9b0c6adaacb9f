"""The conversion of stored pixels to a model's input. Training, prediction and the exports all call it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax import resize
from satjax.data.types import Band
from satjax.ops import resampling
from satjax.ops.compute_config import Compute


class ResamplingPlan(NamedTuple):
    """Which input pixels make each output pixel. A pair is for the rows and the columns.

    Attributes:
      weights: a pair of `resize.Taps`, or of matrices [batch, outputs, inputs].
      nearest_indices: a pair of arrays [batch, outputs], for values that must not be interpolated.
      is_transposed: [batch], the samples whose output has its rows and columns swapped.
      propagate_invalid: with taps, an output that reads an invalid pixel is invalid. Otherwise that pixel counts as 0.
    """

    weights: Sequence[Any]
    nearest_indices: Sequence[Array]
    is_transposed: Array | None = None
    propagate_invalid: bool = False


def get_statistics(bands: Sequence[Band]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each band's mean and standard deviation."""
    return np.array([band.mean for band in bands], np.float32), np.array([band.std for band in bands], np.float32)


def preprocess_pixels(
    pixels: Array,
    valid: Array,
    bands: Sequence[Band],
    plan: ResamplingPlan | None,
    compute: Compute,
    augment_values: Callable[[Array], Array] | None = None,
) -> tuple[Array, Any]:
    """Normalizes `pixels` [batch, height, width, bands], sets those that are not `valid` to 0, and resamples them.

    `augment_values` changes the normalized values before the resampling. Categorical bands take the nearest pixel,
    unchanged. Returns the images, and with `plan.propagate_invalid` their validity [batch, height, width, 1].
    """
    statistics = get_statistics(bands)
    normalized = resampling.normalize_pixels(pixels, valid, *statistics)
    images = augment_values(normalized) if augment_values else normalized
    if plan is None:
        return merge_categorical_bands(images, normalized, bands, lambda channel: channel), None
    rows, columns = plan.weights
    is_valid = None
    if isinstance(rows, resize.Taps):
        if augment_values:  # Otherwise the fused operation normalizes, and reads the narrow stored type.
            pixels, statistics = images, (np.zeros_like(statistics[0]), np.ones_like(statistics[1]))
        images, is_valid = resampling.resample_pixels(
            pixels, valid, (rows, columns), statistics, compute, plan.is_transposed, plan.propagate_invalid
        )
    else:
        images = resampling.transpose_samples(_apply_matrices(images, rows, columns), plan.is_transposed)

    def resample_nearest(channel: Array) -> Array:
        # One-hot products are exact, and unlike a gather they export to ONNX.
        matrices = map(jax.nn.one_hot, plan.nearest_indices, channel.shape[1:3])
        channel = resampling.transpose_samples(_apply_matrices(channel, *matrices), plan.is_transposed)
        return channel if is_valid is None else channel * is_valid

    return merge_categorical_bands(images, normalized, bands, resample_nearest), is_valid


def merge_categorical_bands(
    interpolated: Array, original: Array, bands: Sequence[Band], resample_nearest: Callable[[Array], Array]
) -> Array:
    """Replaces each categorical band of `interpolated` with `resample_nearest` of that channel of `original`."""
    if not any(band.categorical for band in bands):
        return interpolated
    channels = [
        resample_nearest(original[..., index : index + 1]) if band.categorical else interpolated[..., index : index + 1]
        for index, band in enumerate(bands)
    ]
    return jnp.concatenate(channels, -1)


def create_box_plan(
    starts: Array,
    lengths: Array,
    output_size: int,
    input_size: int,
    use_taps: bool = False,
    is_reversed: Sequence[Array] | None = None,
    is_transposed: Array | None = None,
) -> ResamplingPlan:
    """Returns the plan that shrinks a box of each sample by area, or enlarges it bilinearly.

    `starts`, `lengths` and `is_reversed` are [2, batch], for the rows and the columns. With `use_taps`, no length may
    exceed `input_size`.
    """

    def build_axes(build: Callable[[Array, Array], Any], output_axis: int) -> list[Any]:
        axes = [build(start, length) for start, length in zip(starts, lengths, strict=True)]
        if is_reversed is None:
            return axes
        return [
            jax.tree.map(functools.partial(_reverse_samples, flags, output_axis), axis)
            for flags, axis in zip(is_reversed, axes, strict=True)
        ]

    def compute_nearest_indices(start: Array, length: Array) -> Array:
        return (start[:, None] + (jnp.arange(output_size) + 0.5) * length[:, None] / output_size).astype(jnp.int32)

    build_weights = resize.compute_box_taps if use_taps else resize.box_matrices
    weights = build_axes(functools.partial(build_weights, outputs=output_size, inputs=input_size), 2 if use_taps else 1)
    return ResamplingPlan(weights, build_axes(compute_nearest_indices, 1), is_transposed)


def create_cubic_plan(rows: resize.Taps, columns: resize.Taps) -> ResamplingPlan:
    """Returns the plan for `resize.cubic_taps`, whose second and third taps enclose each output's position."""
    nearest_indices = [
        jnp.where(taps.weight[:, 1] >= taps.weight[:, 2], taps.source[:, 1], taps.source[:, 2])
        for taps in (rows, columns)
    ]
    return ResamplingPlan((rows, columns), nearest_indices, propagate_invalid=True)


def append_coordinates(images: Array, coordinates: Array | None) -> Array:
    """Appends the latitude and longitude in `coordinates` [batch, 2] to `images` as two constant channels."""
    if coordinates is None:
        return images
    return jnp.concatenate([images, jnp.broadcast_to(coordinates[:, None, None], (*images.shape[:3], 2))], -1)


def select_samples(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Computes `jnp.where` for a `condition` [batch]."""
    return jnp.where(condition.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def _reverse_samples(is_reversed: Array, axis: int, array: Array) -> Array:
    return select_samples(is_reversed, jnp.flip(array, axis), array)


def _apply_matrices(images: Array, rows: Array, columns: Array) -> Array:
    images = jnp.einsum("bih,bhwc->biwc", rows, images, precision="highest")
    return jnp.einsum("bjw,biwc->bijc", columns, images, precision="highest")
