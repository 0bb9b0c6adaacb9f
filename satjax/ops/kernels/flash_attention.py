"""Tiled attention (Dao et al. 2022) over any length, on the packed qkv projection: no split, padding or join."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops.compute_config import Compute
from satjax.ops.kernels import launch
from satjax.ops.kernels.short_attention import LOG2_E


@triton.jit
def _load_tokens(
    pointer: tl.tensor, tokens: tl.tensor, LENGTH: tl.constexpr, STRIDE: tl.constexpr, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(pointer + (tokens[:, None] * STRIDE + tl.arange(0, HEAD_SIZE)), tokens[:, None] < LENGTH, 0.0)


@triton.jit
def _store_tokens(
    pointer: tl.tensor, tokens: tl.tensor, values: tl.tensor, LENGTH: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    tl.store(pointer + (tokens[:, None] * STRIDE + tl.arange(0, values.shape[1])), values, tokens[:, None] < LENGTH)


@triton.jit
def _flash_attention_forward(
    qkv_ptr: tl.tensor,
    y_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    start, first_channel = tl.program_id(2).to(tl.int64) * (LENGTH * WIDTH), tl.program_id(1) * HEAD_SIZE
    qkv_ptr += 3 * start + first_channel
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    query = _load_tokens(qkv_ptr, tokens, LENGTH, 3 * WIDTH, HEAD_SIZE)
    maximum = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    y = tl.zeros((BLOCK_M, HEAD_SIZE), tl.float32)
    for first_key in range(0, LENGTH, BLOCK_N):
        keys = first_key + tl.arange(0, BLOCK_N)
        key = _load_tokens(qkv_ptr + WIDTH, keys, LENGTH, 3 * WIDTH, HEAD_SIZE)
        value = _load_tokens(qkv_ptr + 2 * WIDTH, keys, LENGTH, 3 * WIDTH, HEAD_SIZE)
        logits = tl.dot(query, key.T) * (SCALE * LOG2_E) + tl.where(keys < LENGTH, 0.0, float("-inf"))[None, :]
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
        total = total * decay + tl.sum(weights, 1)
        y = tl.dot(weights.to(value.dtype), value, y * decay[:, None])
        maximum = new_maximum
    _store_tokens(y_ptr + start + first_channel, tokens, y * (1 / total)[:, None], LENGTH, WIDTH)
    log_sum_ptr += (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * LENGTH
    tl.store(log_sum_ptr + tokens, maximum + tl.log2(total), tokens < LENGTH)


@triton.jit
def _flash_attention_backward(
    qkv_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    d_qkv_ptr: tl.tensor,
    column_sums_ptr: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program treats its tokens first as keys and then as queries, so that no atomic addition is needed."""
    start, first_channel = tl.program_id(2).to(tl.int64) * (LENGTH * WIDTH), tl.program_id(1) * HEAD_SIZE
    qkv_ptr += 3 * start + first_channel
    d_qkv_ptr += 3 * start + first_channel
    dy_ptr += start + first_channel
    first_statistic = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * LENGTH
    log_sum_ptr += first_statistic
    delta_ptr += first_statistic
    column_sums_ptr += (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * (2 * WIDTH) + first_channel
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)

    key = _load_tokens(qkv_ptr + WIDTH, tokens, LENGTH, 3 * WIDTH, HEAD_SIZE)
    value = _load_tokens(qkv_ptr + 2 * WIDTH, tokens, LENGTH, 3 * WIDTH, HEAD_SIZE)
    d_key = tl.zeros((BLOCK_M, HEAD_SIZE), tl.float32)
    d_value = tl.zeros((BLOCK_M, HEAD_SIZE), tl.float32)
    for first_query in range(0, LENGTH, BLOCK_N):
        queries = first_query + tl.arange(0, BLOCK_N)
        query = _load_tokens(qkv_ptr, queries, LENGTH, 3 * WIDTH, HEAD_SIZE)
        dy = _load_tokens(dy_ptr, queries, LENGTH, WIDTH, HEAD_SIZE)
        log_sum = tl.load(log_sum_ptr + queries, queries < LENGTH, 0.0)
        delta = tl.load(delta_ptr + queries, queries < LENGTH, 0.0)
        probabilities = tl.exp2(tl.dot(key, query.T) * (SCALE * LOG2_E) - log_sum[None, :])
        d_value = tl.dot(probabilities.to(dy.dtype), dy, d_value)
        d_logits = probabilities * (tl.dot(value, dy.T) - delta[None, :])
        d_key = tl.dot(d_logits.to(dy.dtype), query, d_key)
    _store_tokens(d_qkv_ptr + WIDTH, tokens, d_key * SCALE, LENGTH, 3 * WIDTH)
    _store_tokens(d_qkv_ptr + 2 * WIDTH, tokens, d_value, LENGTH, 3 * WIDTH)
    value_sum = tl.sum(tl.where(tokens[:, None] < LENGTH, d_value, 0.0), 0)
    tl.store(column_sums_ptr + WIDTH + tl.arange(0, HEAD_SIZE), value_sum)

    block_query = _load_tokens(qkv_ptr, tokens, LENGTH, 3 * WIDTH, HEAD_SIZE)
    block_dy = _load_tokens(dy_ptr, tokens, LENGTH, WIDTH, HEAD_SIZE)
    block_log_sum = tl.load(log_sum_ptr + tokens, tokens < LENGTH, 0.0)[:, None]
    block_delta = tl.load(delta_ptr + tokens, tokens < LENGTH, 0.0)[:, None]
    d_query = tl.zeros((BLOCK_M, HEAD_SIZE), tl.float32)
    for first_key in range(0, LENGTH, BLOCK_N):
        keys = first_key + tl.arange(0, BLOCK_N)
        key_tile = _load_tokens(qkv_ptr + WIDTH, keys, LENGTH, 3 * WIDTH, HEAD_SIZE)
        value_tile = _load_tokens(qkv_ptr + 2 * WIDTH, keys, LENGTH, 3 * WIDTH, HEAD_SIZE)
        # A key past the end is 0 and adds nothing, provided that its exponential stays finite.
        exponents = tl.minimum(tl.dot(block_query, key_tile.T) * (SCALE * LOG2_E) - block_log_sum, 1.0)
        gradients = tl.exp2(exponents) * (tl.dot(block_dy, value_tile.T) - block_delta)
        d_query = tl.dot(gradients.to(key_tile.dtype), key_tile, d_query)
    _store_tokens(d_qkv_ptr, tokens, d_query * SCALE, LENGTH, 3 * WIDTH)
    tl.store(column_sums_ptr + tl.arange(0, HEAD_SIZE), tl.sum(d_query, 0) * SCALE)


def _get_launch_options(qkv: Array, head_count: int, tiles: dict[str, int]) -> tuple[Any, int, dict[str, Any]]:
    """Returns the grid, the FLOPs of one matrix product, and the constants."""
    batch_size, length, width = len(qkv), qkv.shape[1], qkv.shape[2] // 3
    head_size = width // head_count
    constants = dict(tiles, LENGTH=length, WIDTH=width, HEAD_SIZE=head_size, SCALE=head_size**-0.5)
    grid = triton.cdiv(length, tiles["BLOCK_M"]), head_count, batch_size
    return grid, 2 * batch_size * length**2 * width, constants


def launch_forward(
    qkv: Array, *_: None, head_count: int, tiles: dict[str, int], compute: Compute
) -> tuple[Array, tuple[Array, ...]]:
    """As `short_attention.launch_forward`, without windows or a bias."""
    grid, flop_count, constants = _get_launch_options(qkv, head_count, tiles)
    outputs = (
        jax.ShapeDtypeStruct((*qkv.shape[:2], constants["WIDTH"]), qkv.dtype),
        jax.ShapeDtypeStruct((len(qkv), head_count, qkv.shape[1]), jnp.float32),
    )
    y, log_sum = launch.launch_kernel(
        _flash_attention_forward, (qkv,), outputs, grid, compute, 2 * flop_count, **constants
    )
    return y, (y, log_sum)


def launch_backward(
    qkv: Array, dy: Array, y: Array, log_sum: Array, *_: None, head_count: int, tiles: dict[str, int], compute: Compute
) -> tuple[Any, ...]:
    """As `short_attention.launch_backward`."""
    grid, flop_count, constants = _get_launch_options(qkv, head_count, tiles)
    delta = (y.astype(jnp.float32) * dy).reshape(*y.shape[:2], head_count, -1).sum(-1).swapaxes(1, 2)
    inputs = qkv, dy, log_sum, delta
    outputs = qkv, jax.ShapeDtypeStruct((grid[0] * grid[2], 2, constants["WIDTH"]), jnp.float32)
    results = launch.launch_kernel(
        _flash_attention_backward, inputs, outputs, grid, compute, 7 * flop_count, **constants
    )
    return *results, None
