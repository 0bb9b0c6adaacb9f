"""A transformer block's fused operations. Each runs as a Triton kernel where one was selected, or else in XLA."""

from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
from jax import Array

from satjax.ops import primitives
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import FusedOperation
from satjax.ops.linear import apply_linear
from satjax.ops.windows import WindowLayout

Weights = tuple[Array, Array]  # A layer's weight and bias.


class Residual(NamedTuple):
    """The float32 residual stream `stream + (branch + bias) * scale`, whose addition is left to the next LayerNorm.

    `stream` and `branch` are [batch, ..., width], `bias` is [width], and `scale` [batch] is the drop-path factor.
    """

    stream: Array
    branch: Array | None = None
    scale: Array | None = None
    bias: Array | None = None

    def compute_sum(self) -> Array:
        if self.branch is None:
            return self.stream
        branch = self.branch if self.bias is None else self.branch + self.bias
        if self.scale is not None:
            branch *= jax.lax.stop_gradient(self.scale).reshape(-1, *[1] * (branch.ndim - 1))
        return self.stream + branch


def split_bias(bias: Array, compute: Compute) -> tuple[Array | None, Array | None]:
    """Returns the bias for a branch's last product and that for its `Residual`, one of which is None.

    The LayerNorm kernel computes the bias's gradient without another pass over the branch.
    """
    return (None, bias) if compute.kernels else (bias, None)


def materialize_stream(x: Array, compute: Compute) -> Array:
    """Marks the end of a block. A CPU would otherwise recompute the stream's gradient from all later blocks."""
    return compute.add_cpu_barrier(x)


def add_layer_norm(x: Residual, weights: Weights, epsilon: float, compute: Compute) -> tuple[Array, Array]:
    """Returns the sum `x`, and its LayerNorm in the compute type."""
    if x.branch is None:
        return _layer_norm(compute, None, x.stream, None, None, *weights, epsilon=epsilon, returns_sum=True)
    return _layer_norm(compute, *x, *weights, epsilon=epsilon, returns_sum=True)


def apply_layer_norm(x: Array, weights: Weights, epsilon: float, compute: Compute) -> Array:
    return _layer_norm(compute, None, x, None, None, *weights, epsilon=epsilon, returns_sum=False)[1]


def _apply_layer_norm(
    compute: Compute, stream: Array | None, x: Array, *arrays: Array, epsilon: float, returns_sum: bool
) -> tuple:
    scale, x_bias, weight, bias = arrays
    total = x if stream is None else Residual(stream, x, scale, x_bias).compute_sum()
    return total if returns_sum else None, primitives.layer_norm(total, weight, bias, epsilon, compute)


def apply_mlp(x: Array, first: Weights, second: tuple[Array, Array | None], compute: Compute) -> Array:
    """Applies the linear layer `first`, GELU and the linear layer `second` to `x` [batch, ..., width]."""
    return _mlp(compute, x.astype(compute.dtype), *first, *second)


def _apply_mlp(compute: Compute, x: Array, w1: Array, b1: Array, w2: Array, b2: Array | None) -> Array:
    return apply_linear(primitives.gelu(apply_linear(x, w1, b1, compute), compute), w2, b2, compute)


def apply_self_attention(
    x: Array,
    qkv_weights: tuple[Array, Array | None],
    head_count: int,
    compute: Compute,
    bias: Array | None = None,
    windows: WindowLayout | None = None,
) -> Array:
    """Projects `x` to queries, keys and values, and returns the heads' outputs side by side.

    Args:
      x: [batch, tokens, width], or with `windows` a map [batch, rows, columns, width].
      bias: [windows or 1, heads, tokens, tokens], added to the scaled logits.
    """
    return _attention(compute, x.astype(compute.dtype), *qkv_weights, bias, head_count=head_count, windows=windows)


def project_heads(x: Array, weights: tuple[Array, Array | None], head_count: int, compute: Compute) -> list[Array]:
    """Returns the query, key and value [batch, tokens, heads, head size] of `x` [batch, tokens, width]."""
    parts = jnp.split(apply_linear(x, *weights, compute), 3, axis=-1)
    return [einops.rearrange(part, "b n (h d) -> b n h d", h=head_count) for part in parts]


def _apply_attention(
    compute: Compute, x: Array, weight: Array, *biases: Array | None, head_count: int, windows: WindowLayout | None
) -> Array:
    x = windows.partition_map(x) if windows else x
    query, key, value = project_heads(x, (weight, biases[0]), head_count, compute)
    y = primitives.attention(query, key, value, compute, biases[1]).reshape(*x.shape[:2], -1)
    return windows.merge_windows(y) if windows else y


_layer_norm = FusedOperation("layer_norm", _apply_layer_norm, batched_count=3)
_mlp = FusedOperation("mlp", _apply_mlp, batched_count=1)
_attention = FusedOperation("attention", _apply_attention, batched_count=1)
