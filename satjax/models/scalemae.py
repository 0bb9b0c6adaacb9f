"""Scale-MAE (Reed et al. 2023): a masked autoencoder with GSD positions and two Laplacian heads."""

from typing import NamedTuple

import flax.linen as nn
from jax import Array

from satjax.models.laplacian import Head, HeadWeights
from satjax.models.mae import MaskedAutoencoder


class Decoded(NamedTuple):
    """What `laplacian.predict` needs to draw either branch."""

    tokens: Array  # [batch, rows, columns, decoder width]
    low: Head
    high: Head


class ScaleMAE(MaskedAutoencoder):
    head_width: int
    head_depth: int

    @nn.compact
    def __call__(self, images: Array, scale: Array, visible: Array) -> Decoded:
        sizes = self.decoder.width, self.head_width, self.head_depth, self.cell, images.shape[-1]
        compute = self.encoder.compute
        return Decoded(
            self.decode(images, scale, visible).reshape(len(images), -1, images.shape[2] // self.cell, sizes[0]),
            HeadWeights(False, *sizes, compute, name="low")(),
            HeadWeights(True, *sizes, compute, name="high")(),
        )


class LightScaleMAE(MaskedAutoencoder):
    """Ours: a linear layer in place of each head."""

    @nn.compact
    def __call__(self, images: Array, scale: Array, visible: Array, wanted: Array | None = None) -> dict[str, Array]:
        """Each branch's pixels [batch, n, side, side, bands] in the cells `wanted` [batch, n], or in all."""
        tokens, sides = self.decode(images, scale, visible, wanted), {"low": self.cell, "high": 2 * self.cell}
        return {name: self.pixels(tokens, f"{name}_pred", side, images.shape[-1]) for name, side in sides.items()}
