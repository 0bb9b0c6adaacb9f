"""Attention within sequences or windows that fit one tile, on the packed qkv projection.

A table of token indices defines the windows, so that Swin's roll and partition move no data.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops.compute_config import Compute
from satjax.ops.kernels import launch

MAX_TOKEN_COUNT = 64
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _load_window(
    indices_ptr: tl.tensor, bias_ptr: tl.tensor, TOKENS: tl.constexpr, BIAS_WINDOWS: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """Returns the token indices of this program's window, their mask, and the bias of the logits in base 2."""
    rows, columns = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    tokens = rows
    if indices_ptr is not None:
        tokens = tl.load(indices_ptr + tl.program_id(1) * TOKENS + rows, rows < TOKENS, 0)
    if bias_ptr is not None:
        bias_ptr += (tl.program_id(1) % BIAS_WINDOWS * tl.num_programs(0) + tl.program_id(0)) * TOKENS * TOKENS
        bias = tl.load(bias_ptr + rows * TOKENS + columns, (rows < TOKENS) & (columns < TOKENS), 0.0) * LOG2_E
    else:
        bias = tl.zeros((1, BLOCK_T), tl.float32)
    return tokens, rows < TOKENS, tl.where(columns < TOKENS, bias, float("-inf"))


@triton.jit
def _compute_probabilities(query: tl.tensor, key: tl.tensor, bias: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    logits = tl.dot(query, key.T) * (SCALE * LOG2_E) + bias
    weights = tl.exp2(logits - tl.max(logits, 1, keep_dims=True))
    return weights * (1 / tl.sum(weights, 1, keep_dims=True))


@triton.jit
def _short_attention_forward(
    qkv_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    BATCH: tl.constexpr,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS_WINDOWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    tokens, mask, bias = _load_window(indices_ptr, bias_ptr, TOKENS, BIAS_WINDOWS, BLOCK_T)
    channels = tl.program_id(0) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    for sample in range(tl.program_id(2), BATCH, tl.num_programs(2)):
        start = tl.cast(sample, tl.int64) * (LENGTH * WIDTH)
        source = qkv_ptr + 3 * start + (tokens * (3 * WIDTH) + channels)
        query, key = tl.load(source, mask, 0.0), tl.load(source + WIDTH, mask, 0.0)
        value = tl.load(source + 2 * WIDTH, mask, 0.0)
        y = tl.dot(_compute_probabilities(query, key, bias, SCALE).to(value.dtype), value)
        tl.store(y_ptr + start + (tokens * WIDTH + channels), y, mask)


@triton.jit
def _short_attention_backward(
    qkv_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    d_qkv_ptr: tl.tensor,
    column_sums_ptr: tl.tensor,
    d_bias_ptr: tl.tensor,
    BATCH: tl.constexpr,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS_WINDOWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    tokens, mask, bias = _load_window(indices_ptr, bias_ptr, TOKENS, BIAS_WINDOWS, BLOCK_T)
    channels = tl.program_id(0) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    d_bias = tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    query_sum = tl.zeros((BLOCK_T, HEAD_SIZE), tl.float32)
    value_sum = query_sum
    for sample in range(tl.program_id(2), BATCH, tl.num_programs(2)):
        start = tl.cast(sample, tl.int64) * (LENGTH * WIDTH)
        offsets = tokens * (3 * WIDTH) + channels
        source, target = qkv_ptr + 3 * start + offsets, d_qkv_ptr + 3 * start + offsets
        query, key = tl.load(source, mask, 0.0), tl.load(source + WIDTH, mask, 0.0)
        value = tl.load(source + 2 * WIDTH, mask, 0.0)
        dy = tl.load(dy_ptr + start + (tokens * WIDTH + channels), mask, 0.0)
        probabilities = _compute_probabilities(query, key, bias, SCALE)
        d_value = tl.dot(probabilities.to(dy.dtype).T, dy)
        value_sum += d_value
        tl.store(target + 2 * WIDTH, d_value, mask)
        d_logits = tl.dot(dy, value.T)
        d_logits = probabilities * (d_logits - tl.sum(d_logits * probabilities, 1, keep_dims=True))
        if bias_ptr is not None:
            d_bias += d_logits
        d_logits = (d_logits * SCALE).to(dy.dtype)
        d_query = tl.dot(d_logits, key)
        query_sum += d_query
        tl.store(target, d_query, mask)
        tl.store(target + WIDTH, tl.dot(d_logits.T, query), mask)
    program = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    tl.store(column_sums_ptr + 2 * program * WIDTH + channels, tl.sum(query_sum, 0, keep_dims=True))
    tl.store(column_sums_ptr + (2 * program + 1) * WIDTH + channels, tl.sum(value_sum, 0, keep_dims=True))
    if bias_ptr is not None:
        rows, columns = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
        d_bias_ptr += (program * tl.num_programs(0) + tl.program_id(0)) * TOKENS * TOKENS
        tl.store(d_bias_ptr + rows * TOKENS + columns, d_bias, mask & (columns < TOKENS))


def _get_launch_options(
    qkv: Array, indices: Array | None, bias: Array | None, head_count: int, tiles: dict[str, int], compute: Compute
) -> tuple[tuple[int, int, int], int, dict[str, Any]]:
    """Returns the grid, the FLOPs of one matrix product over all windows, and the constants."""
    batch_size, length, width = len(qkv), qkv.shape[1], qkv.shape[2] // 3
    window_count, token_count = (1, length) if indices is None else indices.shape
    constants: dict[str, Any] = dict(tiles, BATCH=batch_size, LENGTH=length, TOKENS=token_count, WIDTH=width)
    constants |= {"HEAD_SIZE": width // head_count, "SCALE": (width // head_count) ** -0.5}
    constants |= {"BIAS_WINDOWS": 1 if bias is None else len(bias)}
    constants |= {"BLOCK_T": max(triton.next_power_of_2(token_count), 16)}
    tile_count = head_count * window_count
    program_count = launch.get_program_count(constants.pop("programs_per_core"), tile_count * batch_size, compute)
    grid = head_count, window_count, max(program_count // tile_count, 1)
    return grid, 2 * batch_size * length * token_count * width, constants


def launch_forward(
    qkv: Array, indices: Array | None, bias: Array | None, *, head_count: int, tiles: dict[str, int], compute: Compute
) -> tuple[Array, tuple[Array, ...]]:
    """Returns the output [batch, length, width], and what `launch_backward` needs besides `qkv`: nothing.

    Args:
      qkv: [batch, length, 3 * width].
      indices: [windows, tokens], a permutation of the length axis; None for a single window.
      bias: [windows or 1, heads, tokens, tokens] or None, added to the scaled logits.
    """
    grid, flop_count, constants = _get_launch_options(qkv, indices, bias, head_count, tiles, compute)
    outputs = (jax.ShapeDtypeStruct((*qkv.shape[:2], constants["WIDTH"]), qkv.dtype),)
    inputs = qkv, indices, bias
    (y,) = launch.launch_kernel(_short_attention_forward, inputs, outputs, grid, compute, 2 * flop_count, **constants)
    return y, ()


def launch_backward(*inputs: Any, head_count: int, tiles: dict[str, int], compute: Compute) -> tuple[Any, ...]:
    """Maps (qkv, dy, indices, bias) to the gradient of qkv and two arrays of partial sums.

    These are the column sums [n, 2, width] of the query's and the value's gradients, and the bias's gradient.
    """
    qkv, _, indices, bias = inputs
    grid, flop_count, constants = _get_launch_options(qkv, indices, bias, head_count, tiles, compute)
    program_count = grid[1] * grid[2]
    outputs = (
        qkv,
        jax.ShapeDtypeStruct((program_count, 2, constants["WIDTH"]), jnp.float32),
        None if bias is None else jax.ShapeDtypeStruct((program_count // len(bias), *bias.shape), jnp.float32),
    )
    return launch.launch_kernel(_short_attention_backward, inputs, outputs, grid, compute, 5 * flop_count, **constants)
