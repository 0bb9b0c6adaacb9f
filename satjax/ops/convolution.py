"""Convolutions and resizing of feature maps [batch, rows, columns, width], in the compute type.

Weights are [out, in, 3, 3] or [out, in, 1, 1]. Borders are zeros, and resizing is bilinear with half-pixel centres.
"""

import functools
import math
from collections.abc import Sequence

import einops
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from satjax import resize
from satjax.ops import linear, primitives, winograd
from satjax.ops.compute_config import Compute

Size = tuple[int, ...]
_WINOGRAD_FROM_WIDTH = 128  # Below it, the sums around the products cost more than they save.


def convolve(maps: Sequence[Array], weight: Array, size: Size, compute: Compute) -> Array:
    """Resizes the maps to `size`, joins their channels and convolves them.

    Mixing channels commutes with resizing and shifting. So a map that would be enlarged is mixed while it is small,
    once for each of the nine taps, which takes a sixteenth of the arithmetic at four times the side.
    """
    if compute.plain or weight.shape[-1] == 1:
        joined = jnp.concatenate([resized(x, size, compute) for x in maps], -1)
        if weight.shape[-1] == 1:
            return _mixed(joined, weight[..., 0, 0], compute)
        return _library_convolution(joined, weight, compute)
    parts, lifts, rows = [], [], []
    for x, map_weight in zip(maps, jnp.split(weight, np.cumsum([x.shape[-1] for x in maps])[:-1], 1), strict=True):
        if x.shape[1] * x.shape[2] >= size[0] * size[1]:
            direct = _products_convolution if compute.platform == "cpu" else _library_convolution
            parts.append(direct(resized(x, size, compute), map_weight, compute))
            continue
        batch, height, width, _ = x.shape
        down, across = _shifted_resizes(size[0], height), _shifted_resizes(size[1], width)
        # On a GPU these products are bound by memory. Three rows of taps at once cost no time, and save a join.
        row_count = 1 if compute.platform == "cpu" else 3
        across = np.einsum("ywj,ik->iywkj", across, np.eye(row_count)).reshape(row_count * size[1], -1)
        for index, taps in enumerate(
            _by_tap(map_weight, "(i j o) c", compute).reshape(3 // row_count, -1, x.shape[-1])
        ):
            mixed = _mixed(x, taps, compute).reshape(batch * height, across.shape[1], -1)
            rows.append(_along(across, mixed, compute).reshape(batch, height * row_count, -1))
            lifts.append(down[..., index : index + row_count].reshape(size[0], -1))
    if rows and compute.platform == "cpu":
        lifts, rows = [np.concatenate(lifts, 1)], [jnp.concatenate(rows, 1)]
    if rows:
        lifted = functools.reduce(jnp.add, (_along(*pair, compute) for pair in zip(lifts, rows, strict=True)))
        parts.append(lifted.reshape(len(lifted), *size, -1))
    return functools.reduce(jnp.add, parts)


def strided(x: Array, weight: Array, stride: int, compute: Compute) -> Array:
    """With a kernel of any odd side."""
    x, side = x.astype(compute.dtype), weight.shape[-1]
    # Where the patches take no more memory than the weight, rearranging them beats rearranging it.
    if side == 1 or (not compute.plain and math.prod(x.shape[:3]) <= 2 * stride**2 * len(weight)):
        matrix = primitives.reshaped(weight, (len(weight), -1), compute)
        return _mixed(soft_split(x, side, stride, side // 2), matrix, compute)
    if stride == 1:
        return convolve([x], weight, x.shape[1:3], compute)
    return _library_convolution(x, weight, compute, stride)


def soft_split(x: Array, side: int, stride: int, padding: int) -> Array:
    """Overlapping patches of a map, as a map whose channels are ordered (channel, row, column), like `unfold`'s."""
    padded = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    beside = jnp.concatenate(taps_along(padded, 2, side, stride), -1)
    patches = jnp.concatenate(taps_along(beside, 1, side, stride), -1)
    return einops.rearrange(patches, "b h w (taps c) -> b h w (c taps)", c=x.shape[-1])


def taps_along(x: Array, axis: int, side: int, stride: int) -> list[Array]:
    """What each tap of a kernel reads, as it moves along one axis."""
    return [lax.slice_in_dim(x, tap, x.shape[axis] - side + tap + 1, stride, axis) for tap in range(side)]


def resized(x: Array, size: Size, compute: Compute) -> Array:
    batch, height, width, _ = x.shape
    x = x.astype(compute.dtype)
    if (height, width) == size:
        return x
    x = _along(resize.linear_matrix(size[1], width), x.reshape(batch * height, width, -1), compute)
    return _along(resize.linear_matrix(size[0], height), x.reshape(batch, height, -1), compute).reshape(
        batch, *size, -1
    )


def composed(second: Array, first: Array, compute: Compute) -> Array:
    """The weight that does what the 3x3 `first` and then the 1x1 `second` do."""
    product = _mixed(second[..., 0, 0], first.reshape(len(first), -1).T, compute)
    return product.astype(jnp.float32).reshape(len(second), *first.shape[1:])


def _mixed(x: Array, weight: Array, compute: Compute) -> Array:
    return linear.apply_linear(x, weight, None, compute)


def _by_tap(weight: Array, order: str, compute: Compute) -> Array:
    return primitives.in_order(einops.rearrange(weight, f"o c i j -> {order}"), compute)


def _shifted_resizes(outputs: int, inputs: int) -> np.ndarray:
    """[outputs, inputs, 3]: what each of a kernel's three taps reads of an axis that is resized."""
    padded = np.pad(resize.linear_matrix(outputs, inputs), ((1, 1), (0, 0)))
    return np.stack([padded[tap : tap + outputs] for tap in range(3)], -1)


def _along(matrix: np.ndarray, x: Array, compute: Compute) -> Array:
    """[outputs, inputs] times x [n, inputs, m]. A product, since the derivative of a gather is a slow scatter."""
    # With a copy of the matrix for each of n, neither x nor the result is transposed.
    copies = jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (len(x), *matrix.shape))
    output_type = jnp.float32 if compute.platform == "cpu" else x.dtype  # A GPU accumulates in float32 anyway.
    product = jnp.einsum("noi,nim->nom", copies, x, precision=compute.precision, preferred_element_type=output_type)
    return product.astype(x.dtype)


def _library_convolution(x: Array, weight: Array, compute: Compute, stride: int = 1) -> Array:
    layout, padding = ("NHWC", "OIHW", "NHWC"), [(weight.shape[-1] // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x,
        linear.cast_weight(weight, compute),
        (stride, stride),
        padding,
        dimension_numbers=layout,
        precision=compute.precision,
    )


def _products_convolution(x: Array, weight: Array, compute: Compute) -> Array:
    """XLA's own convolution is many times slower on a CPU."""
    batch, height, width, channels = x.shape
    if channels >= _WINOGRAD_FROM_WIDTH and batch * height * width >= 4 * channels:
        return winograd.convolve(x, _by_tap(weight, "i j o c", compute), compute)
    padded = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)))
    beside = jnp.concatenate([padded[:, :, j : j + width] for j in range(3)], -1)
    mixed = jnp.pad(_mixed(beside, _by_tap(weight, "(i o) (j c)", compute), compute), ((0, 0), (1, 1), (0, 0), (0, 0)))
    rows = [part[:, i : i + height].astype(jnp.float32) for i, part in enumerate(jnp.split(mixed, 3, -1))]
    return (rows[0] + rows[1] + rows[2]).astype(x.dtype)
