"""The qkv projection and self-attention, by the short or the flash kernel."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from satjax.ops import linear
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import flash_attention, launch, short_attention
from satjax.ops.windows import WindowLayout

_HEAD_SIZES = (16, 32, 64, 128)
_MAX_GRID_SIZE = 65_535  # CUDA's limit on a grid's second and third axes.


def _is_short(x: Any, windows: WindowLayout | None) -> bool:
    return (math.prod(windows.window) if windows else x.shape[1]) <= short_attention.MAX_TOKEN_COUNT


def list_configs(
    x: Any, weight: Any, qkv_bias: Any, bias: Any, *, head_count: int, windows: WindowLayout | None
) -> list[KernelConfig]:
    grid_size = windows.window_count if windows else x.shape[0]
    if weight.shape[0] // (3 * head_count) not in _HEAD_SIZES or grid_size > _MAX_GRID_SIZE:
        return []
    if _is_short(x, windows):
        return [
            KernelConfig(*({"programs_per_core": count, "num_warps": 4, "num_stages": stage_count} for count in counts))
            for stage_count, counts in ((2, (4, 2)), (1, (12, 4)))
        ]
    if windows or bias is not None:
        return []
    candidates = (
        {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 3},
        {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2},
        {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 8, "num_stages": 3},
    )
    return [KernelConfig(tiles, tiles) for tiles in candidates]


def apply_kernel(
    config: KernelConfig, compute: Compute, x: Array, *weights: Any, head_count: int, windows: WindowLayout | None
) -> Array:
    """Computes `fused.apply_self_attention`."""
    kernels = short_attention if _is_short(x, windows) else flash_attention
    options: dict[str, Any] = {"head_count": head_count, "compute": compute}
    indices = windows.get_token_indices() if windows else None
    has_qkv_bias = weights[1] is not None

    def run_forward(_: bool, tokens: Array, weight: Array, qkv_bias: Any, bias: Any) -> tuple[Array, Any]:
        qkv, operands = linear.run_forward(tokens.reshape(-1, tokens.shape[-1]), weight, qkv_bias, compute)
        qkv = qkv.reshape(*tokens.shape[:2], -1)
        forward = functools.partial(kernels.launch_forward, tiles=config.forward, **options)
        y, saved = compute.map_shards(forward, (qkv,), (get_indices(), bias))
        return y, (operands, qkv, saved, bias)

    def run_backward(residuals: Any, dy: Array) -> tuple[Any, ...]:
        (rows, weight), qkv, saved, bias = residuals
        backward = functools.partial(kernels.launch_backward, tiles=config.backward, **options)
        d_qkv, column_sums, d_bias = compute.map_shards(backward, (qkv, dy, *saved), (get_indices(), bias))
        dx, d_weight = linear.compute_gradients(rows, weight, d_qkv.reshape(-1, qkv.shape[-1]), compute)
        d_query_bias, d_value_bias = column_sums.sum(0)
        # The key's bias shifts all logits of a query alike, so its gradient is 0.
        d_qkv_bias = jnp.concatenate([d_query_bias, jnp.zeros_like(d_query_bias), d_value_bias])
        return (
            dx.reshape(*qkv.shape[:2], -1),
            d_weight,
            d_qkv_bias if has_qkv_bias else None,
            None if bias is None else d_bias.sum(0),
        )

    def get_indices() -> Array | None:
        return None if indices is None else jnp.asarray(indices)

    tokens = x.reshape(len(x), -1, x.shape[-1])
    length = tokens.shape[1]
    if indices is not None:
        tokens = jnp.pad(tokens, ((0, 0), (0, indices.size - length), (0, 0)))
    y = launch.define_vjp(run_forward, run_backward)(tokens, *weights)
    return y[:, :length].reshape(*x.shape[:-1], -1)
