"""Scale-MAE's Laplacian heads: tokens to a low- or high-frequency image.

The heads are half of the arithmetic and most of the memory, so they run on a few images at a time. To keep
work on weights out of that loop, `HeadWeights` rearranges the published tensors into matrices once a step,
and `predict` is a plain function of the result.
"""

import dataclasses
import math
from typing import NamedTuple

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax.models import layers
from satjax.ops import fused, fused_heads, linear, primitives, subpixels
from satjax.ops.compute_config import Compute

Layer = tuple[Array, Array]  # Weight and bias.


class Head(NamedTuple):
    """One branch's weights. An enlarging layer's outputs are ordered (row, column, channel).

    What goes into a block has its even channels first, since taking every other one of a map would be slow.
    """

    first: tuple[Layer, Layer] | None  # The high branch's extra doubling, and its norm.
    entry: Layer  # The last `fpn` doubling, times `proj`.
    blocks: list[tuple[Layer, Layer, Layer]]  # Grouped 3x3, pointwise and residual layers.
    norm: Layer
    enlarge: tuple[Layer, Layer]  # `pred.1`, as its even and its odd channels. The biases are not tiled.
    grouped: Layer
    pointwise: Layer
    pixels: Layer


class ConvWeights(nn.Module):
    """A convolution's tensors, drawn as PyTorch draws them."""

    shape: tuple[int, int, int, int]
    transposed: bool = False

    @nn.compact
    def __call__(self) -> Layer:
        init = layers.uniform(1 / math.sqrt(math.prod(self.shape[1:])))
        outputs = self.shape[1 if self.transposed else 0]
        return self.param("weight", init, self.shape), self.param("bias", init, (outputs,))


def _enlarging(weight: Array, bias: Array, compute: Compute) -> Layer:
    """A transposed convolution whose kernel equals its stride is one matrix product."""
    rows = primitives.in_order(weight.reshape(len(weight), -1).T, compute)  # Then whole rows move.
    taps = weight.shape[2] ** 2
    return einops.rearrange(rows, "(o taps) c -> (taps o) c", taps=taps), jnp.tile(bias, taps)


def _evens_first(x: Array) -> Array:
    return einops.rearrange(x, "(n two) ... -> (two n) ...", two=2)


class HeadWeights(nn.Module):
    """Declares one branch under its published names. The high one predicts at twice the input's size."""

    high: bool
    token_width: int
    width: int
    depth: int
    patch: int
    bands: int
    compute: Compute

    @nn.compact
    def __call__(self) -> Head:
        tokens, width, half, quarter = self.token_width, self.width, self.width // 2, self.width // 4
        branch = "fcn_high" if self.high else "fcn_low"

        def transposed(name: str, inputs: int, outputs: int, size: int) -> Layer:
            return ConvWeights((inputs, outputs, size, size), transposed=True, name=name)()

        def pointwise(name: str, inputs: int, outputs: int, into_block: bool = False) -> Layer:
            weight, bias = ConvWeights((outputs, inputs, 1, 1), name=f"{branch}.{name}")()
            return (_evens_first(weight[:, :, 0, 0]), _evens_first(bias)) if into_block else (weight[:, :, 0, 0], bias)

        def grouped(name: str, groups: int) -> Layer:
            return ConvWeights((groups, 2, 3, 3), name=f"{branch}.{name}")()

        first = None
        if self.high:
            doubling = _enlarging(*transposed("fpn.fpn1.0", tokens, tokens, 2), self.compute)
            first = doubling, layers.NormWeights(tokens, name="fpn.fpn1.1.ln")()
        fpn_weight, fpn_bias = transposed("fpn.fpn1.3" if self.high else "fpn.fpn2.0", tokens, tokens, 2)
        proj_weight, proj_bias = pointwise("proj", tokens, width, self.depth > 0)
        entry = _enlarging(
            jnp.einsum("cmij,om->coij", fpn_weight, proj_weight, precision="highest"),
            jnp.matmul(proj_weight, fpn_bias, precision="highest") + proj_bias,
            self.compute,
        )
        blocks = []
        for index in range(self.depth):
            name, into_block = f"conv_blocks.{index}", index + 1 < self.depth
            layer_pair = grouped(f"{name}.convs.1", half), pointwise(f"{name}.convs.3", half, width, into_block)
            weight, bias = pointwise(f"{name}.residual", width, width, into_block)
            blocks.append((*layer_pair, (_evens_first(weight.T).T, bias)))
        weight, bias = transposed(f"{branch}.pred.1", width, half, self.patch // 4)
        weight = _enlarging(weight, bias, self.compute)[0]
        even, odd = zip(*(jnp.split(_evens_first(x), 2) for x in (weight, bias)), strict=True)
        return Head(
            first,
            entry,
            blocks,
            layers.NormWeights(width, name=f"{branch}.pred.0.ln")(),
            (even, odd),
            grouped("pred.3", quarter),
            pointwise("pred.5", quarter, half),
            _enlarging(*transposed(f"{branch}.pred.7", half, self.bands, 2), self.compute),
        )


def predict(head: Head, tokens: Array, wanted: Array, compute: Compute) -> Array:
    """Float32 pixels [batch, n, side, side, bands] of the patches `wanted` [batch, n].

    `tokens` is [batch, rows, columns, width]. The side is the patch size, or twice that for the high branch.
    """
    compute = dataclasses.replace(compute, mesh=None)  # This runs within one device, on whole weights.

    def normalize_map(x: Array, layer: Layer) -> Array:
        return fused.apply_layer_norm(x, layer, 1e-6, compute)

    x = tokens
    if head.first:
        x = primitives.gelu(
            normalize_map(fused_heads.upsample_map(x, head.first[0], 2, compute), head.first[1]), compute
        )
    x = fused_heads.upsample_map(x, head.entry, 2, compute)
    for spatial, pointwise, residual in head.blocks:
        mixed = primitives.gelu(fused_heads.apply_gelu_conv(x, spatial, compute), compute)
        x = linear.apply_linear_pair((mixed, x), (pointwise, residual), compute)
    x = fused_heads.apply_gelu_conv(normalize_map(x, head.norm), head.grouped, compute, head.enlarge)
    # From here on pixels do not mix, so the patches that nobody asked for can go.
    if not subpixels.get_factors(x.shape):
        x = subpixels.split_subpixels(x, (x.shape[1] // tokens.shape[1],))
    y = fused_heads.apply_pixel_mlp(x.reshape(len(x), -1, *x.shape[3:]), wanted, head.pointwise, head.pixels, compute)
    y = subpixels.merge_subpixels(y.reshape(-1, 1, 1, *y.shape[2:-1], 2, 2, y.shape[-1] // 4))
    return y.reshape(*wanted.shape, *y.shape[1:]).astype(jnp.float32)
