"""A transformer's MLP, with GELU and its derivative in the epilogues of the neighboring matrix products."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops import linear
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import launch
from satjax.ops.kernels.gelu import compute_gelu_and_derivative


@triton.jit
def _multiply_tile(
    total: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    indices = tl.arange(0, BLOCK_K)
    x_ptr += rows.to(tl.int64) * K + indices[None, :]
    weight_ptr += indices[:, None] * K_STRIDE + columns * N_STRIDE
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            total = tl.dot(tl.load(x_ptr), tl.load(weight_ptr), total)
        else:
            mask = indices < K - start
            total = tl.dot(tl.load(x_ptr, mask[None, :], 0.0), tl.load(weight_ptr, mask[:, None], 0.0), total)
        x_ptr += BLOCK_K
        weight_ptr += BLOCK_K * K_STRIDE
    return total


@triton.jit
def _get_tile(HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    row_block = tl.program_id(0) // tl.cdiv(HIDDEN, BLOCK_N)
    rows = row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    return row_block, rows, tl.program_id(0) % tl.cdiv(HIDDEN, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def _mlp_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    derivative_ptr: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    _, rows, columns = _get_tile(HIDDEN, BLOCK_M, BLOCK_N)
    # Indices wrap around, so that the loop's loads need no mask.
    total = tl.broadcast_to(tl.load(bias_ptr + columns % HIDDEN), (BLOCK_M, BLOCK_N))
    total = _multiply_tile(total, x_ptr, weight_ptr, rows % ROWS, columns % HIDDEN, WIDTH, 1, WIDTH, BLOCK_K)
    hidden, derivative = compute_gelu_and_derivative(total)
    offsets, mask = rows.to(tl.int64) * HIDDEN + columns, (rows < ROWS) & (columns < HIDDEN)
    tl.store(hidden_ptr + offsets, hidden, mask)
    if derivative_ptr is not None:
        tl.store(derivative_ptr + offsets, derivative, mask)


@triton.jit
def _mlp_backward(
    dy_ptr: tl.tensor,
    derivative_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_block, rows, columns = _get_tile(HIDDEN, BLOCK_M, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    total = _multiply_tile(total, dy_ptr, weight_ptr, rows % ROWS, columns % HIDDEN, WIDTH, HIDDEN, 1, BLOCK_K)
    offsets, mask = rows.to(tl.int64) * HIDDEN + columns, (rows < ROWS) & (columns < HIDDEN)
    dz = total.to(dz_ptr.dtype.element_ty).to(tl.float32) * tl.load(derivative_ptr + offsets, mask, 0.0)
    tl.store(dz_ptr + offsets, dz, mask)
    tl.store(partial_sums_ptr + row_block * HIDDEN + columns, tl.sum(dz, 0, keep_dims=True), columns < HIDDEN)


def list_configs(x: Any, *_: Any) -> list[KernelConfig]:
    block_k = 64 if x.shape[-1] % 64 == 0 else 32
    shared = {"BLOCK_K": block_k, "num_stages": 3}
    candidates = (
        {"BLOCK_M": 64, "BLOCK_N": 128, "num_warps": 4},
        # With at most 128 registers two programs share a core, and one's epilogue overlaps the other's products.
        {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "maxnreg": 128},
        {"BLOCK_M": 128, "BLOCK_N": 256, "num_warps": 8},
    )
    return [KernelConfig(tiles | shared, tiles | shared) for tiles in candidates]


def apply_kernel(config: KernelConfig, compute: Compute, *arrays: Any) -> Array:
    """Computes `fused.apply_mlp`."""
    hidden_width, has_output_bias = len(arrays[1]), arrays[4] is not None

    def launch_product(kernel: Any, inputs: tuple[Array, ...], extra_output: Any, tiles: dict[str, int]) -> Any:
        row_count, width = inputs[0].shape
        outputs = jax.ShapeDtypeStruct((row_count, hidden_width), compute.dtype), extra_output
        grid = (triton.cdiv(row_count, tiles["BLOCK_M"]) * triton.cdiv(hidden_width, tiles["BLOCK_N"]),)
        shape = {"ROWS": row_count, "WIDTH": width, "HIDDEN": hidden_width}
        flop_count = 2 * row_count * width * hidden_width
        return launch.launch_kernel(kernel, inputs, outputs, grid, compute, flop_count, **shape, **tiles)

    def run_forward(is_differentiated: bool, x: Array, *weights: Any) -> tuple[Array, Any]:
        def launch_forward(*inputs: Array) -> Any:
            derivative = jax.ShapeDtypeStruct((len(inputs[0]), hidden_width), compute.dtype)
            # Without the derivative it is another binary, which a training run has not checked.
            stores_derivative = is_differentiated or (compute.kernels and compute.kernels.is_for_training)
            return launch_product(_mlp_forward, inputs, derivative if stores_derivative else None, config.forward)

        weight = linear.cast_weight(weights[0], compute)
        hidden, derivative = compute.map_shards(launch_forward, (x,), (weight, weights[1]))
        y, (_, output_weight) = linear.run_forward(hidden, weights[2], weights[3], compute)
        return y, (x, weight, hidden, derivative, output_weight)

    def launch_backward(*inputs: Array) -> Any:
        shape = triton.cdiv(len(inputs[0]), config.backward["BLOCK_M"]), hidden_width
        return launch_product(_mlp_backward, inputs, jax.ShapeDtypeStruct(shape, jnp.float32), config.backward)

    def run_backward(residuals: Any, dy: Array) -> tuple[Any, ...]:
        x, weight, hidden, derivative, output_weight = residuals
        dz, partial_sums = compute.map_shards(launch_backward, (dy, derivative), (output_weight,))
        return (
            *linear.compute_gradients(x, weight, dz, compute),
            partial_sums.sum(0),
            linear.compute_gradients(hidden, output_weight, dy, compute)[1],
            dy.sum(0, jnp.float32) if has_output_bias else None,
        )

    x, *weights = arrays
    y = launch.define_vjp(run_forward, run_backward)(x.reshape(-1, x.shape[-1]), *weights)
    return y.reshape(*x.shape[:-1], -1)
