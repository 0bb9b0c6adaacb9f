"""ResNets of basic blocks (He et al. 2016), with timm's names for their tensors."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from satjax.models import layers
from satjax.models.encoder import Encoder, Features
from satjax.models.training import Training, batch_norm, block_gains
from satjax.ops import convolution, pooling
from satjax.ops.compute_config import Compute

# The first stage's width, which doubles with each stage, and the depths. Pico is ours, for tests.
SIZES = {"resnet-pico": (8, (1, 1, 1, 1)), "resnet18": (64, (2, 2, 2, 2)), "resnet34": (64, (3, 4, 6, 3))}
_STEM_WIDTH = 64


class _BasicBlock(nn.Module):
    width: int
    stride: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, batch_weight: Array | None, gains: Array | None) -> Array:
        training = None if batch_weight is None else Training(batch_weight)

        def layer(x: Array, conv: str, norm: str, side: int, stride: int) -> Array:
            weight = self.param(f"{conv}.weight", layers.kaiming, (self.width, x.shape[-1], side, side))
            return batch_norm(self, norm, convolution.strided(x, weight, stride, self.compute), training, self.compute)

        branch = layer(jax.nn.relu(layer(x, "conv1", "bn1", 3, self.stride)), "conv2", "bn2", 3, 1)
        shortcut = x if x.shape == branch.shape else layer(x, "downsample.0", "downsample.1", 1, self.stride)
        return jax.nn.relu(shortcut + layers.gained(branch, gains, 0)).astype(self.compute.dtype)


class ResNet(Encoder, kw_only=True):
    """It has no positions, and so cannot be told the GSD."""

    first_layer = "conv1.weight"

    depths: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        return 4, 8, 16, 32

    @property
    def block_count(self) -> int:
        return sum(self.depths)

    def blocks_after(self, name: str) -> int:
        place = re.match(r"layer(\d)\.(\d+)", name)
        return sum(self.depths[int(place[1]) - 1 :]) - int(place[2]) if place else self.block_count + 1

    @nn.compact
    def features(
        self, images: Array, scale: Array, training: Training | None = None, shown: Array | None = None
    ) -> Features:
        compute, pyramid = self.compute, []
        weight = self.param(self.first_layer, layers.kaiming, (_STEM_WIDTH, images.shape[-1], 7, 7))
        x = batch_norm(self, "bn1", convolution.strided(images, weight, 2, compute), training, compute)
        x = pooling.apply_max_pool(jax.nn.relu(x).astype(compute.dtype), compute)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                options = self.width << stage, 2 if stage and not index else 1, compute
                block = layers.rematerialised(_BasicBlock, compute)(*options, name=f"layer{stage + 1}.{index}")
                x = block(x, training and training.weight, block_gains(training, sum(self.depths[:stage]) + index))
            pyramid.append(x)
        x = x.astype(jnp.float32)
        return Features(x.mean((1, 2)), (*pyramid[:-1], x))
