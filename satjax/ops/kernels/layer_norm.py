"""A residual addition and LayerNorm in one pass, with the gradients of all biases in the backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import launch

_MAX_WIDTH = 8192


@triton.jit
def _layer_norm_forward(
    stream_ptr: tl.tensor,
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    x_bias_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    ROWS: tl.constexpr,
    SAMPLE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    is_row, is_column = rows < ROWS, columns < WIDTH
    offsets, mask = rows.to(tl.int64) * WIDTH + columns, is_row & is_column
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    if x_bias_ptr is not None:
        x += tl.load(x_bias_ptr + columns, is_column, 0.0)
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + rows // SAMPLE_ROWS, is_row, 0.0)
    if stream_ptr is not None:
        x += tl.load(stream_ptr + offsets, mask, 0.0)
        tl.store(sum_ptr + offsets, x, mask)
    mean = tl.sum(x, 1, keep_dims=True) * (1 / WIDTH)
    centered = tl.where(is_column, x - mean, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) * (1 / WIDTH) + EPSILON)
    y = centered * inverse_std * tl.load(weight_ptr + columns, is_column, 0.0)
    tl.store(y_ptr + offsets, y + tl.load(bias_ptr + columns, is_column, 0.0), mask)
    tl.store(statistics_ptr + 2 * rows, mean, is_row)
    tl.store(statistics_ptr + 2 * rows + 1, inverse_std, is_row)


@triton.jit
def _layer_norm_backward(
    sum_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    d_sum_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    d_stream_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    ROWS: tl.constexpr,
    SAMPLE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_N)[None, :]
    is_column = columns < WIDTH
    weight = tl.load(weight_ptr + columns, is_column, 0.0)
    d_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    d_bias, d_x_bias = d_weight, d_weight
    for first_row in tl.range(tl.program_id(0) * BLOCK_M, ROWS, tl.num_programs(0) * BLOCK_M, num_stages=STAGES):
        rows = first_row + tl.arange(0, BLOCK_M)[:, None]
        is_row = rows < ROWS
        offsets, mask = rows.to(tl.int64) * WIDTH + columns, is_row & is_column
        x = tl.load(sum_ptr + offsets, mask, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, mask, 0.0).to(tl.float32)
        dx = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if d_sum_ptr is not None:
            dx = tl.load(d_sum_ptr + offsets, mask, 0.0)
        inverse_std = tl.load(statistics_ptr + 2 * rows + 1, is_row, 0.0)
        normalized = (x - tl.load(statistics_ptr + 2 * rows, is_row, 0.0)) * inverse_std
        d_weight += dy * normalized
        d_bias += dy
        dy *= weight
        projection = tl.sum(dy, 1, keep_dims=True) + normalized * tl.sum(dy * normalized, 1, keep_dims=True)
        dx += (dy - projection * (1 / WIDTH)) * inverse_std
        if d_stream_ptr is not None:
            tl.store(d_stream_ptr + offsets, dx, mask)
            if scale_ptr is not None:
                dx *= tl.load(scale_ptr + rows // SAMPLE_ROWS, is_row, 0.0)
            d_x_bias += dx
        tl.store(dx_ptr + offsets, dx, mask)
    partial_sums_ptr += tl.program_id(0) * 3 * WIDTH + columns
    tl.store(partial_sums_ptr, tl.sum(d_x_bias, 0, keep_dims=True), is_column)
    tl.store(partial_sums_ptr + WIDTH, tl.sum(d_weight, 0, keep_dims=True), is_column)
    tl.store(partial_sums_ptr + 2 * WIDTH, tl.sum(d_bias, 0, keep_dims=True), is_column)


def list_configs(stream: Any, x: Any, *_: Any, **options: Any) -> list[KernelConfig]:
    if x.shape[-1] > _MAX_WIDTH:
        return []
    backward = {"tile_size": 2048, "num_warps": 4, "STAGES": 1, "programs_per_core": 3}
    pipelined = {"tile_size": 1024, "num_warps": 4, "STAGES": 3, "programs_per_core": 4}
    return [
        KernelConfig({"tile_size": 2048, "num_warps": 4}, backward),
        KernelConfig({"tile_size": 1024, "num_warps": 2}, pipelined),
    ]


def apply_kernel(
    config: KernelConfig, compute: Compute, *arrays: Any, epsilon: float, returns_sum: bool
) -> tuple[Array | None, Array]:
    """Computes `fused.add_layer_norm`."""
    has_stream, x_dtype, has_x_bias = arrays[0] is not None, arrays[1].dtype, arrays[3] is not None

    def get_constants(x: Array, tile_size: int, **constants: Any) -> dict[str, Any]:
        width, block_width = x.shape[-1], triton.next_power_of_2(x.shape[-1])
        shape = {"ROWS": x.size // width, "SAMPLE_ROWS": math.prod(x.shape[1:-1]), "WIDTH": width}
        return shape | constants | {"BLOCK_M": max(tile_size // block_width, 1), "BLOCK_N": block_width}

    def launch_forward(stream: Array | None, x: Array, *others: Array | None) -> tuple[Array, ...]:
        constants = get_constants(x, EPSILON=epsilon, **config.forward)
        statistics = jax.ShapeDtypeStruct((constants["ROWS"], 2), jnp.float32)
        outputs = stream, jax.ShapeDtypeStruct(x.shape, compute.dtype), statistics
        grid = (triton.cdiv(constants["ROWS"], constants["BLOCK_M"]),)
        return launch.launch_kernel(_layer_norm_forward, (stream, x, *others), outputs, grid, compute, **constants)

    def launch_backward(*inputs: Any) -> tuple[Array, ...]:
        x, d_sum = inputs[0], inputs[3]
        constants = get_constants(x, **config.backward)
        tile_count = triton.cdiv(constants["ROWS"], constants["BLOCK_M"])
        grid = (launch.get_program_count(constants.pop("programs_per_core"), tile_count, compute),)
        partial_sums = jax.ShapeDtypeStruct((*grid, 3, x.shape[-1]), jnp.float32)
        outputs = d_sum if has_stream else None, jax.ShapeDtypeStruct(x.shape, x_dtype), partial_sums
        return launch.launch_kernel(_layer_norm_backward, inputs, outputs, grid, compute, **constants)

    def run_forward(_: bool, stream: Any, x: Array, scale: Any, *weights: Any) -> tuple[Any, Any]:
        total, y, statistics = compute.map_shards(launch_forward, (stream, x, scale), weights)
        total = total if has_stream else x
        return (total if returns_sum else None, y), (total, statistics, scale, weights[1])

    def run_backward(residuals: Any, cotangents: Any) -> tuple[Any, ...]:
        *batched, weight = residuals
        d_stream, dx, partial_sums = compute.map_shards(launch_backward, (*batched, *cotangents), (weight,))
        d_x_bias, d_weight, d_bias = partial_sums.sum(0)
        return d_stream, dx, None, d_x_bias if has_x_bias else None, d_weight, d_bias

    return launch.define_vjp(run_forward, run_backward)(*arrays)
