"""Transformer layers.

Weights carry timm's names and PyTorch's axis order, so a checkpoint's keys are the parameter tree's paths.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import einops
import flax.linen as nn
import jax
from jax import Array

from satjax.ops import fused, linear
from satjax.ops.compute_config import Compute
from satjax.ops.fused import Residual
from satjax.ops.windows import WindowLayout

ATTENTION = "intermediates"  # Where it is mutable, each block leaves its attention there, averaged over the heads.
token_init = nn.initializers.normal(0.02)
kaiming = nn.initializers.variance_scaling(2, "fan_out", "normal", in_axis=1, out_axis=0)


def uniform(bound: float) -> Callable[[Array, tuple[int, ...]], Array]:
    return lambda key, shape: jax.random.uniform(key, shape, minval=-bound, maxval=bound)


def xavier(key: Array, shape: tuple[int, ...]) -> Array:
    """Xavier-uniform on the [out, everything else] view."""
    return uniform(math.sqrt(6 / (shape[0] + math.prod(shape[1:]))))(key, shape)


def gained(branch: Array, gains: Array | None, index: int) -> Array:
    return branch if gains is None else branch * gains[:, index].reshape(-1, *[1] * (branch.ndim - 1))


def as_residual(x: Array | Residual) -> Residual:
    return x if isinstance(x, Residual) else Residual(x)


class NormWeights(nn.Module):
    width: int

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        shape = (self.width,)
        return self.param("weight", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)


class LayerNorm(nn.Module):
    """The result is in the type of `compute`, which a norm that only feeds products should be given."""

    epsilon: float = 1e-6
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, x: Array | Residual) -> Array:
        x = as_residual(x)
        weights = NormWeights(x.stream.shape[-1])
        nn.share_scope(self, weights)
        if x.branch is None:
            return fused.apply_layer_norm(x.stream, weights(), self.epsilon, self.compute)
        return fused.add_layer_norm(x, weights(), self.epsilon, self.compute)[1]


class LinearWeights(nn.Module):
    features: int
    weight_init: Callable[..., Array] = xavier
    has_bias: bool = True

    @nn.compact
    def __call__(self, input_width: int) -> tuple[Array, Any]:
        """Returns the weight [features, input_width], and the bias or None."""
        weight = self.param("weight", self.weight_init, (self.features, input_width))
        return weight, self.param("bias", nn.initializers.zeros, (self.features,)) if self.has_bias else None


class Linear(nn.Module):
    features: int
    compute: Compute
    weight_init: Callable[..., Array] = xavier
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weights = LinearWeights(self.features, self.weight_init, self.has_bias)
        nn.share_scope(self, weights)
        return linear.apply_linear(x, *weights(x.shape[-1]), self.compute)


class PatchEmbedding(nn.Module):
    width: int
    compute: Compute

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        """[batch, n, size, size, bands] to [batch, n, width]."""
        *_, size, _, bands = patches.shape
        weight = self.param("weight", xavier, (self.width, bands, size, size))
        bias = self.param("bias", uniform(1 / math.sqrt(bands * size * size)), (self.width,))
        pixels = einops.rearrange(patches, "b n i j c -> b n (c i j)")
        return linear.apply_linear(pixels, weight.reshape(self.width, -1), bias, self.compute)


class Block(nn.Module):
    """A pre-norm transformer block. The residual stream [batch, ..., width] stays float32."""

    heads: int
    compute: Compute
    epsilon: float = 1e-6
    mlp_ratio: int = dataclasses.field(default=4, kw_only=True)
    has_qkv_bias: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(self, x: Array | Residual, gains: Array | None = None) -> Residual:
        """`gains` [batch, 2] multiply each sample's two branches, for drop-path."""
        x, compute = as_residual(x), self.compute
        width, scales = x.stream.shape[-1], (None, None) if gains is None else gains.T
        stream, normed = fused.add_layer_norm(x, NormWeights(width, name="norm1")(), self.epsilon, compute)
        mixed = self.mix(normed)

        weight, bias = LinearWeights(width, name="attn.proj")(width)
        bias, deferred_bias = fused.split_bias(bias, compute)
        branch = linear.apply_linear(mixed, weight, bias, compute)
        x = Residual(stream[:, : mixed.shape[1]], branch, scales[0], deferred_bias)
        stream, normed = fused.add_layer_norm(x, NormWeights(width, name="norm2")(), self.epsilon, compute)

        first = LinearWeights(self.mlp_ratio * width, name="mlp.fc1")(width)
        weight, bias = LinearWeights(width, name="mlp.fc2")(self.mlp_ratio * width)
        bias, deferred_bias = fused.split_bias(bias, compute)
        x = Residual(stream, fused.apply_mlp(normed, first, (weight, bias), compute), scales[1], deferred_bias)
        if compute.kernels and not compute.remat:  # With remat, the next block would keep both terms.
            return x
        return Residual(fused.materialize_stream(x.compute_sum(), compute))

    def mix(self, x: Array) -> Array:
        return self.attend(x)

    def attend(
        self,
        x: Array,
        bias: Array | None = None,
        windows: WindowLayout | None = None,
        width: int = 0,
    ) -> Array:
        """Applies `fused.apply_self_attention`. `width` is that of all heads together, if it is not the input's."""
        return fused.apply_self_attention(x, self.get_qkv_weights(x, width), self.heads, self.compute, bias, windows)

    def get_qkv_weights(self, x: Array, width: int = 0) -> tuple[Array, Array | None]:
        """Declares the projection of the tokens `x`, and records their attention if the caller collects it."""
        weights = LinearWeights(3 * (width or x.shape[-1]), has_bias=self.has_qkv_bias, name="attn.qkv")(x.shape[-1])
        if self.is_mutable_collection(ATTENTION):
            query, key, _ = fused.project_heads(x, weights, self.heads, self.compute)
            self.sow(ATTENTION, "shares", nn.dot_product_attention_weights(query, key).mean(1))
        return weights


def rematerialised(block: type[nn.Module], compute: Compute) -> Any:
    return nn.remat(block) if compute.remat else block
