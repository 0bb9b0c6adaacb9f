"""The neck, UperNet (Xiao et al. 2018) and the auxiliary head, with mmsegmentation's names for their tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.models import layers
from satjax.models.training import Training, batch_norm
from satjax.ops import convolution, linear
from satjax.ops.compute_config import Compute
from satjax.ops.convolution import Size

_NECK_FACTORS = (4, 2, 1, 0.5)
_POOLS = (1, 2, 3, 6)
_DROPOUT = 0.1


class Level(NamedTuple):
    """A map of `size`, not yet computed: `x`, resized and then convolved with `weight` and `bias` if there are any."""

    x: Array
    size: Size
    weight: Array | None = None
    bias: Any = None

    def computed(self, compute: Compute) -> Array:
        if self.weight is None:
            return self.x
        return (convolution.convolve([self.x], self.weight, self.size, compute) + self.bias).astype(compute.dtype)

    def mixed(self, weight: Array, compute: Compute) -> Array:
        """This map after a 1x1 convolution. If the map is larger than its 3x3 weight, that is mixed instead."""
        pixels = len(self.x) * math.prod(self.size) // (compute.mesh.size if compute.mesh else 1)
        if self.weight is None or compute.plain or pixels <= self.weight[0].size:
            return convolution.convolve([self.computed(compute)], weight, self.size, compute)
        bias = jnp.matmul(weight[..., 0, 0], self.bias, precision="highest")
        return self._replace(weight=convolution.composed(weight, self.weight, compute), bias=bias).computed(compute)


class Neck(nn.Module):
    """Makes a pyramid of a ViT's four equal maps. It is linear, as mmsegmentation's MultiLevelNeck is."""

    width: int
    compute: Compute

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Level]:
        def weights(name: str, inputs: int, side: int) -> tuple[Array, Array]:
            bound = math.sqrt(6 / ((inputs + self.width) * side**2))
            weight = self.param(f"{name}.conv.weight", layers.uniform(bound), (self.width, inputs, side, side))
            return weight, self.param(f"{name}.conv.bias", nn.initializers.zeros, (self.width,))

        levels = []
        for index, (x, factor) in enumerate(zip(maps, _NECK_FACTORS, strict=True)):
            size = tuple(max(int(side * factor), 1) for side in x.shape[1:3])
            x = x[:, : int(size[0] / factor), : int(size[1] / factor)]  # Halving drops an odd last row or column.
            x = Level(x, x.shape[1:3], *weights(f"lateral_convs.{index}", x.shape[-1], 1)).computed(self.compute)
            levels.append(Level(x, size, *weights(f"convs.{index}", self.width, 3)))
        return levels


class Norms(nn.Module):
    """The neck of an encoder that has a pyramid of its own, whose last map is normalised already."""

    epsilon: float
    compute: Compute

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Level]:
        normed = [
            layers.LayerNorm(self.epsilon, self.compute.in_float32, name=f"norms.{index}")(x)
            for index, x in enumerate(maps[:-1])
        ]
        return [Level(x, x.shape[1:3]) for x in (*normed, maps[-1])]


class _ConvBlock(nn.Module):
    """A convolution, BatchNorm and a ReLU."""

    width: int
    side: int
    compute: Compute

    @nn.compact
    def __call__(self, inputs: Sequence[Array] | Level, training: Training | None) -> Array:
        """Several maps are resized to the first, and joined."""
        widths = [inputs.x.shape[-1]] if isinstance(inputs, Level) else [x.shape[-1] for x in inputs]
        weight = self.param("conv.weight", layers.kaiming, (self.width, sum(widths), self.side, self.side))
        if isinstance(inputs, Level):
            x = inputs.mixed(weight, self.compute)
        else:
            x = convolution.convolve(inputs, weight, inputs[0].shape[1:3], self.compute)
        return jax.nn.relu(batch_norm(self, "bn", x, training, self.compute)).astype(x.dtype)


class LinearHead(nn.Module):
    """Drops whole channels in training, and gives float32 logits [batch, rows, columns, classes]."""

    classes: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        width = x.shape[-1]
        weight = self.param("weight", nn.initializers.normal(0.01), (self.classes, width, 1, 1))
        bias = self.param("bias", nn.initializers.zeros, (self.classes,))
        if training and training.keys is not None:
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - _DROPOUT, (1, 1, width)))(training.keys)
            x = x * (kept / (1 - _DROPOUT))
        return linear.compute_logits(x, weight[..., 0, 0], bias, self.compute)


class UperNet(nn.Module):
    width: int
    classes: int
    compute: Compute

    @nn.compact
    def __call__(self, levels: Sequence[Level], training: Training | None) -> Array:
        """Logits at the size of the first, finest level."""

        def block(name: str, side: int, inputs: Sequence[Array] | Level) -> Array:
            return _ConvBlock(self.width, side, self.compute, name=name)(inputs, training)

        *finer, top = levels
        x = top.computed(self.compute)
        pools = (resize.area(x.astype(jnp.float32), side, side) for side in _POOLS)
        x = block("bottleneck", 3, [x, *(block(f"psp_modules.{n}.1", 1, [pool]) for n, pool in enumerate(pools))])
        outputs = [x]
        for index, level in reversed(list(enumerate(finer))):
            x = block(f"lateral_convs.{index}", 1, level) + convolution.resized(x, level.size, self.compute)
            outputs.insert(0, block(f"fpn_convs.{index}", 3, [x]))
        return LinearHead(self.classes, self.compute, name="conv_seg")(block("fpn_bottleneck", 3, outputs), training)


class AuxiliaryHead(nn.Module):
    width: int
    classes: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        x = _ConvBlock(self.width, 3, self.compute, name="convs.0")([x], training)
        return LinearHead(self.classes, self.compute, name="conv_seg")(x, training)
