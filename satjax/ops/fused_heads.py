"""The fused operations of Scale-MAE's Laplacian heads, on maps in the nested layout of `subpixels`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from satjax.ops import primitives, subpixels
from satjax.ops.compute_config import Compute
from satjax.ops.fused import Weights
from satjax.ops.kernel_selection import FusedOperation
from satjax.ops.linear import add_bias, apply_linear


def get_chunk_elements(compute: Compute) -> int:
    """Returns the size limit of a chunk's largest activation. The kernels store fewer activations than XLA."""
    kernels = compute.kernels
    has_kernels = kernels and not kernels.is_rejected(_paired_conv) and not kernels.is_rejected(_pixel_mlp)
    return compute.chunk_elements * (4 if has_kernels else 1)


def upsample_map(x: Array, weights: Weights, factor: int, compute: Compute) -> Array:
    """Applies a transposed convolution whose outputs are ordered (row, column, channel).

    The kernels read the nested layout. Without them, the subpixels are merged at once.
    """
    y = apply_linear(x, *weights, compute).reshape(*x.shape[:-1], factor, factor, -1)
    return y if compute.kernels else subpixels.merge_subpixels(y)


def apply_gelu_conv(x: Array, weights: Weights, compute: Compute, upsampling: Sequence[Weights] = ()) -> Array:
    """Applies GELU and a zero-padded 3x3 convolution in groups of two inputs and one output.

    Args:
      x: a map whose first half of the channels holds the first input of each group.
      weights: [groups, 2, 3, 3] and [groups].
      upsampling: a transposed convolution to apply first, as two layers that give each group's first and second
        input: [factor * factor * groups, channels] and [groups].
    """
    return _paired_conv(compute, x, *weights, *(array for layer in upsampling for array in layer))


def _apply_gelu_conv(compute: Compute, x: Array, weight: Array, bias: Array, *upsampling: Array) -> Array:
    if upsampling:
        tap_count = len(upsampling[0]) // len(weight)
        group_inputs = [
            upsample_map(x, (matrix, jnp.tile(offset, tap_count)), math.isqrt(tap_count), compute)
            for matrix, offset in (upsampling[:2], upsampling[2:])
        ]
    else:
        group_inputs = jnp.split(x, 2, -1)
    first, second = (primitives.gelu(subpixels.merge_subpixels(values), compute) for values in group_inputs)
    y = add_bias(primitives.paired_conv(first, second, weight, compute), bias)
    return subpixels.split_subpixels(y, subpixels.get_factors(group_inputs[0].shape))


def apply_pixel_mlp(x: Array, indices: Array, first: Weights, second: Weights, compute: Compute) -> Array:
    """Applies GELU, `first`, GELU and `second` to some patches of `x` [batch, patches, ..., channels].

    `indices` [batch, n] are distinct within a sample.
    """
    return _pixel_mlp(compute, x, indices, *first, *second)


def _apply_pixel_mlp(compute: Compute, x: Array, indices: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    x = primitives.gelu(primitives.take_rows(x, indices, compute), compute)
    return apply_linear(primitives.gelu(apply_linear(x, w1, b1, compute), compute), w2, b2, compute)


def _make_indices_distinct(x: Array, indices: Array, *weights: Array) -> tuple[Array, ...]:
    permutation = x.reshape(*x.shape[:2], -1)[..., 0].argsort()
    return x, permutation[:, : indices.shape[1]], *weights


_paired_conv = FusedOperation("paired_conv", _apply_gelu_conv, batched_count=1)
_pixel_mlp = FusedOperation("pixel_mlp", _apply_pixel_mlp, 2, _make_indices_distinct)
