"""Normalizes, resamples and transposes stored pixels in one pass, with no intermediate image."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops import resampling
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import launch

_MAX_TAP_COUNT = 5
_MAX_INVALID_WEIGHT = tl.constexpr(resampling.MAX_INVALID_WEIGHT)


@triton.jit
def _resample(
    pixels_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    row_offsets_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    column_offsets_ptr: tl.tensor,
    column_weights_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    std_ptr: tl.tensor,
    images_ptr: tl.tensor,
    is_valid_ptr: tl.tensor,
    PIXELS: tl.constexpr,
    BANDS: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """An input pixel's index is the sum of a row offset and a column offset. BLOCK_W counts values, not pixels."""
    sample = tl.program_id(2).to(tl.int64)
    elements = tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W)
    mask = elements < SIZE * BANDS
    columns, bands = tl.minimum(elements // BANDS, SIZE - 1), elements % BANDS
    mean, inverse_std = tl.load(mean_ptr + bands), 1 / tl.load(std_ptr + bands)
    pixel_ptrs, valid_ptrs, weights = (), (), ()
    for tap in tl.static_range(TAPS):
        offsets = sample * PIXELS + tl.load(column_offsets_ptr + (sample * TAPS + tap) * SIZE + columns)
        pixel_ptrs += (pixels_ptr + offsets * BANDS + bands,)
        valid_ptrs += (valid_ptr + offsets,)
        weights += (tl.load(column_weights_ptr + (sample * TAPS + tap) * SIZE + columns),)
    first_row = tl.program_id(1) * BLOCK_H
    for row in range(first_row, tl.minimum(first_row + BLOCK_H, SIZE)):
        total = tl.zeros((BLOCK_W,), tl.float32)
        invalid_weight = total
        for row_tap in tl.static_range(TAPS):
            offset = tl.load(row_offsets_ptr + (sample * TAPS + row_tap) * SIZE + row)
            row_weight = tl.load(row_weights_ptr + (sample * TAPS + row_tap) * SIZE + row)
            for tap in tl.static_range(TAPS):
                valid = tl.load(valid_ptrs[tap] + offset) != 0
                value = tl.load(pixel_ptrs[tap] + offset * BANDS).to(tl.float32) - mean
                weight = row_weight * weights[tap]
                total = tl.where(valid, total + weight * value, total)
                invalid_weight = tl.where(valid, invalid_weight, invalid_weight + tl.abs(weight))
        first_pixel = (sample * SIZE + row) * SIZE
        if is_valid_ptr is not None:
            is_valid = invalid_weight < _MAX_INVALID_WEIGHT
            total = tl.where(is_valid, total, 0.0)
            tl.store(is_valid_ptr + first_pixel + columns, is_valid.to(tl.float32), mask & (bands == 0))
        tl.store(images_ptr + first_pixel * BANDS + elements, total * inverse_std, mask)


def list_configs(pixels: Any, valid: Any, rows: Any, _: Any, columns: Any, *others: Any, **options: Any) -> list:
    if rows.shape != columns.shape or rows.shape[1] > _MAX_TAP_COUNT or pixels.size // pixels.shape[0] >= 2**31:
        return []
    return [KernelConfig({"BLOCK_H": 16, "BLOCK_W": 128, "num_warps": 4, "num_stages": 1}, {})]


def apply_kernel(config: KernelConfig, compute: Compute, pixels: Array, *arrays: Any, propagate_invalid: bool) -> Any:
    """Computes `resampling.resample_pixels`."""
    valid, row_indices, row_weights, column_indices, column_weights, is_transposed, *statistics = arrays
    _, height, width, band_count = pixels.shape
    _, tap_count, size = row_indices.shape
    rows, columns = (row_indices * width, row_weights), (column_indices, column_weights)
    if is_transposed is not None:
        swap = functools.partial(jnp.where, is_transposed[:, None, None])
        rows, columns = jax.tree.map(swap, (columns, rows), (rows, columns))

    def launch_forward(*inputs: Array) -> Any:
        tiles, batch_size = config.forward, len(inputs[0])
        images, is_valid = (jax.ShapeDtypeStruct((batch_size, size, size, n), jnp.float32) for n in (band_count, 1))
        grid = triton.cdiv(size * band_count, tiles["BLOCK_W"]), triton.cdiv(size, tiles["BLOCK_H"]), batch_size
        constants = dict(tiles, PIXELS=height * width, BANDS=band_count, TAPS=tap_count, SIZE=size)
        outputs = images, is_valid if propagate_invalid else None
        return launch.launch_kernel(_resample, inputs, outputs, grid, compute, **constants)

    return compute.map_shards(launch_forward, (pixels, valid, *rows, *columns), statistics)
