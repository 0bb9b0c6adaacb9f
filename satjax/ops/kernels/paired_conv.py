"""GELU and the Laplacian heads' grouped 3x3 convolution in one pass, and all their gradients in another.

Maps are in the nested layout of `satjax.ops.subpixels`, so that no pixel shuffle precedes the convolution. A program
moves down a strip of STRIP columns. Its threads span the channels, so each holds all neighbors in its registers,
and GELU is evaluated once for each pixel of the strip and of its two border columns.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import Array

from satjax.ops import linear, subpixels
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import launch
from satjax.ops.kernels.gelu import compute_gelu, compute_gelu_and_derivative

_LEVEL_COUNT = 3


@triton.jit
def _get_offset(
    index: tl.tensor,
    CELL_STRIDE: tl.constexpr,
    F1: tl.constexpr,
    F2: tl.constexpr,
    F3: tl.constexpr,
    IS_ROW: tl.constexpr,
) -> tl.tensor:
    """Returns the pixel offset of a row or column, in a map whose cells were upsampled by F1, F2 and then F3."""
    return (
        index // (F1 * F2 * F3) * CELL_STRIDE
        + index // (F2 * F3) % F1 * (F2 * F2 * F3 * F3 * (F1 if IS_ROW else 1))
        + index // F3 % F2 * (F3 * F3 * (F2 if IS_ROW else 1))
        + index % F3 * (F3 if IS_ROW else 1)
    )


@triton.jit
def _get_strip(
    strip_index: tl.tensor,
    WIDTH: tl.constexpr,
    F1: tl.constexpr,
    F2: tl.constexpr,
    F3: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """Returns the pixel offset of a strip's first column, and the offsets from it and masks of STRIP + 2 columns."""
    CELL: tl.constexpr = (F1 * F2 * F3) ** 2
    first_column = strip_index * STRIP
    start = _get_offset(first_column, CELL, F1, F2, F3, False)
    offsets = (_get_offset(first_column - 1, CELL, F1, F2, F3, False) - start,)
    masks = (first_column > 0,)
    for column in tl.static_range(STRIP):
        offsets += (_get_offset(column, CELL, F1, F2, F3, False),)
        masks += (first_column < WIDTH,)
    offsets += (_get_offset(first_column + STRIP, CELL, F1, F2, F3, False) - start,)
    masks += (first_column + STRIP < WIDTH,)
    return start, offsets, masks


@triton.jit
def _load_row(
    pointer: tl.tensor, offsets: tl.tuple, masks: tl.tuple, is_row: tl.tensor, STRIDE: tl.constexpr, STRIP: tl.constexpr
) -> tl.tuple:
    values = ()
    for column in tl.static_range(STRIP + 2):
        mask = is_row & masks[column] if column == 0 or column == STRIP + 1 else is_row
        values += (tl.load(pointer + offsets[column] * STRIDE, mask, 0.0).to(tl.float32),)
    return values


@triton.jit
def _load_taps(pointer: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(pointer + tap * STRIDE),)
    return taps


@triton.jit
def _paired_conv_forward(
    x_ptr: tl.tensor,
    x_bias_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    y_bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    F1: tl.constexpr,
    F2: tl.constexpr,
    F3: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    ROW_STRIDE: tl.constexpr = WIDTH * F1 * F2 * F3
    channels = tl.program_id(0) % (GROUPS // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    start, offsets, masks = _get_strip(tl.program_id(0) // (GROUPS // BLOCK_C), WIDTH, F1, F2, F3, STRIP)
    start = (tl.program_id(2).to(tl.int64) * (HEIGHT * WIDTH) + start) * GROUPS
    x_ptr += 2 * start + channels
    y_ptr += start + channels
    taps = _load_taps(taps_ptr + channels, 2 * GROUPS), _load_taps(taps_ptr + GROUPS + channels, 2 * GROUPS)
    x_bias = tl.load(x_bias_ptr + channels), tl.load(x_bias_ptr + GROUPS + channels)
    y_bias = tl.load(y_bias_ptr + channels)
    previous = ()
    for _ in tl.static_range(STRIP):
        previous += (y_bias,)
    current = previous
    first_row = tl.program_id(1) * BLOCK_H
    for row in tl.range(first_row - 1, tl.minimum(first_row + BLOCK_H, HEIGHT) + 1, num_stages=STAGES):
        is_row = (row >= 0) & (row < HEIGHT)
        source = x_ptr + _get_offset(row, ROW_STRIDE, F1, F2, F3, True) * (2 * GROUPS)
        activations = ()
        for group_input in tl.static_range(2):
            x = _load_row(source + group_input * GROUPS, offsets, masks, is_row, 2 * GROUPS, STRIP)
            bias = tl.where(is_row, x_bias[group_input], 0.0)  # The zero padding applies after GELU, and GELU(0) is 0.
            for column in tl.static_range(STRIP + 2):
                is_border = column == 0 or column == STRIP + 1
                activations += (compute_gelu(x[column] + tl.where(masks[column] | (not is_border), bias, 0.0)),)
        target = y_ptr + _get_offset(row - 1, ROW_STRIDE, F1, F2, F3, True) * GROUPS
        next_previous, next_current = (), ()
        for column in tl.static_range(STRIP):
            above, center, below = previous[column], current[column], y_bias
            for group_input in tl.static_range(2):
                for j in tl.static_range(3):
                    activation = activations[group_input * (STRIP + 2) + column + j]
                    below += activation * taps[group_input][j]
                    center += activation * taps[group_input][3 + j]
                    above += activation * taps[group_input][6 + j]
            tl.store(target + offsets[column + 1] * GROUPS, above, row > first_row)
            next_previous += (center,)
            next_current += (below,)
        previous, current = next_previous, next_current


@triton.jit
def _paired_conv_backward(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    x_bias_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    F1: tl.constexpr,
    F2: tl.constexpr,
    F3: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The partial sums are the gradients of the 9 taps, of the input's bias and of the output's bias."""
    ROW_STRIDE: tl.constexpr = WIDTH * F1 * F2 * F3
    channels = tl.program_id(0) % (2 * GROUPS // BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    strip_index = tl.program_id(0) // (2 * GROUPS // BLOCK_C)
    start, offsets, masks = _get_strip(strip_index, WIDTH, F1, F2, F3, STRIP)
    start = (tl.program_id(2).to(tl.int64) * (HEIGHT * WIDTH) + start) * GROUPS
    x_ptr += 2 * start + channels
    dx_ptr += 2 * start + channels
    dy_ptr += start + channels % GROUPS
    taps = _load_taps(taps_ptr + channels, 2 * GROUPS)
    x_bias = tl.load(x_bias_ptr + channels)
    zero = tl.zeros((BLOCK_C,), tl.float32)
    tap_sums, dx_sum, dy_sum = (zero, zero, zero, zero, zero, zero, zero, zero, zero), zero, zero
    first_row = tl.program_id(1) * BLOCK_H
    source = dy_ptr + _get_offset(first_row - 1, ROW_STRIDE, F1, F2, F3, True) * GROUPS
    above = _load_row(source, offsets, masks, first_row > 0, GROUPS, STRIP)
    source = dy_ptr + _get_offset(first_row, ROW_STRIDE, F1, F2, F3, True) * GROUPS
    center = _load_row(source, offsets, masks, first_row < HEIGHT, GROUPS, STRIP)
    for row in tl.range(first_row, tl.minimum(first_row + BLOCK_H, HEIGHT), num_stages=STAGES):
        source = dy_ptr + _get_offset(row + 1, ROW_STRIDE, F1, F2, F3, True) * GROUPS
        below = _load_row(source, offsets, masks, row + 1 < HEIGHT, GROUPS, STRIP)
        window = below + center + above
        row_offset = _get_offset(row, ROW_STRIDE, F1, F2, F3, True) * (2 * GROUPS)
        x = ()
        for column in tl.static_range(STRIP):  # All loads precede the first store, which they could alias.
            x += (tl.load(x_ptr + row_offset + offsets[column + 1] * (2 * GROUPS)),)
        for column in tl.static_range(STRIP):
            activation, derivative = compute_gelu_and_derivative(x[column].to(tl.float32) + x_bias)
            dx, next_sums = zero, ()
            for tap in tl.static_range(9):
                dy = window[tap // 3 * (STRIP + 2) + column + 2 - tap % 3]
                dx += dy * taps[tap]
                next_sums += (tap_sums[tap] + dy * activation,)
            tap_sums = next_sums
            dx *= derivative
            dx_sum += dx
            dy_sum += center[column + 1]
            tl.store(dx_ptr + row_offset + offsets[column + 1] * (2 * GROUPS), dx)
        above, center = center, below
    tile = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * (WIDTH // STRIP) + strip_index
    sums = tap_sums + (dx_sum, dy_sum)  # noqa: RUF005, since Triton has no unpacking.
    for index in tl.static_range(11):
        tl.store(partial_sums_ptr + (tile * 11 + index) * (2 * GROUPS) + channels, sums[index])


def _get_constants(shape: tuple[int, ...], channel_count: int, tiles: dict[str, int]) -> dict[str, int]:
    """Returns the constants for an input of `shape`. The strip and the block of `channel_count` shrink to fit it."""
    factors = (*[1] * _LEVEL_COUNT, *subpixels.get_factors(shape))[-_LEVEL_COUNT:]
    height, width = (size * math.prod(factors) for size in shape[1:3])
    offsets = subpixels.merge_subpixels(np.arange(math.prod(shape[2:-1])).reshape(1, 1, *shape[2:-1], 1))[0, 0, :, 0]

    def has_equal_strips(size: int) -> bool:
        return width % size == 0 and not np.ptp(np.diff(offsets.reshape(-1, size)), axis=0).any()

    strip = max(filter(has_equal_strips, range(1, tiles["STRIP"] + 1)))
    block_channels = math.gcd(channel_count, tiles["BLOCK_C"])
    return tiles | {
        **{f"F{level}": factor for level, factor in enumerate(factors, 1)},
        **{"HEIGHT": height, "WIDTH": width, "GROUPS": shape[-1] // 2, "STRIP": strip, "BLOCK_C": block_channels},
        "num_warps": max(tiles["num_warps"] * block_channels // tiles["BLOCK_C"], 1),
    }


def _get_grid(batch_size: int, channel_count: int, constants: dict[str, int]) -> tuple[int, int, int]:
    strip_count = constants["WIDTH"] // constants["STRIP"]
    row_block_count = triton.cdiv(constants["HEIGHT"], constants["BLOCK_H"])
    return channel_count // constants["BLOCK_C"] * strip_count, row_block_count, batch_size


def list_configs(x: Any, weight: Any, bias: Any, *upsampling: Any) -> list[KernelConfig]:
    factors = subpixels.get_factors(x.shape)
    if len(factors) + bool(upsampling) > _LEVEL_COUNT:
        return []
    forward = {"BLOCK_H": 56, "BLOCK_C": 128, "STAGES": 1, "num_warps": 2}
    backward = forward | {"BLOCK_C": 256, "num_warps": 4}
    return [KernelConfig(forward | {"STRIP": strip}, backward | {"STRIP": strip}) for strip in (8, 4)]


def apply_kernel(config: KernelConfig, compute: Compute, x: Array, *weights: Array) -> Array:
    """Computes `fused_heads.apply_gelu_conv`."""
    weight, bias, *upsampling = weights
    group_count = len(weight)

    def launch_forward(x: Array, *weights: Array) -> Array:
        constants = _get_constants(x.shape, group_count, config.forward)
        outputs = (jax.ShapeDtypeStruct((*x.shape[:-1], group_count), x.dtype),)
        grid = _get_grid(len(x), group_count, constants)
        return launch.launch_kernel(_paired_conv_forward, (x, *weights), outputs, grid, compute, **constants)[0]

    def launch_backward(x: Array, *others: Array) -> tuple[Array, ...]:
        constants = _get_constants(x.shape, 2 * group_count, config.backward)
        grid = _get_grid(len(x), 2 * group_count, constants)
        tile_count = constants["WIDTH"] // constants["STRIP"] * grid[1] * grid[2]
        outputs = x, jax.ShapeDtypeStruct((tile_count, 11, 2 * group_count), jnp.float32)
        return launch.launch_kernel(_paired_conv_backward, (x, *others), outputs, grid, compute, **constants)

    def run_forward(_: bool, x: Array, *weights: Array) -> tuple[Array, Any]:
        return compute.map_shards(launch_forward, (x,), weights), (x, weights[:2])

    def run_backward(residuals: Any, dy: Array) -> tuple[Array, ...]:
        dx, partial_sums = compute.map_shards(launch_backward, (residuals[0], dy), residuals[1])
        sums = partial_sums.sum(0)
        return dx, sums[9], sums[:9], sums[10, :group_count]

    x_bias = jnp.zeros(2 * group_count)
    if upsampling:
        factor = math.isqrt(len(upsampling[0]) // group_count)
        matrix = jnp.stack([group_input.reshape(factor**2, group_count, -1) for group_input in upsampling[::2]], 1)
        x = linear.apply_linear(x, matrix.reshape(-1, x.shape[-1]), None, compute)
        x = x.reshape(*x.shape[:-1], factor, factor, -1)
        x_bias = jnp.concatenate(upsampling[1::2])
    taps = weight.reshape(group_count, 2, 9).T.reshape(9, -1)
    return launch.define_vjp(run_forward, run_backward)(x, x_bias, taps, bias)
