"""The small ViT that Slimani et al. (2024) trained on SAT-4 and SAT-6. It has no cls token."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.models import layers
from satjax.models.encoder import Features
from satjax.models.training import Training, block_gains, dropout_gains
from satjax.models.vit import Transformer
from satjax.ops import fused, primitives


class _Block(layers.Block):
    """Each head is as wide as the tokens, and a GELU and dropout follow both layers of the MLP."""

    @nn.compact
    def __call__(self, x: Array, gains: Array | None, dropout: Array) -> Array:  # type: ignore[override]
        """`dropout` is [batch, tokens, 3 * width]."""
        width, compute = x.shape[-1], self.compute
        mixed = self.attend(layers.LayerNorm(self.epsilon, compute, name="norm1")(x), width=self.heads * width)
        x = x + layers.gained(layers.Linear(width, compute, name="attn.proj")(mixed), gains, 0)
        hidden = layers.LayerNorm(self.epsilon, compute, name="norm2")(x)
        for number, own in enumerate(jnp.split(dropout, [2 * width], -1), 1):
            hidden = own * primitives.gelu(
                layers.Linear(own.shape[-1], compute, name=f"mlp.fc{number}")(hidden), compute
            )
        x = x + layers.gained(hidden, gains, 1)
        return fused.materialize_stream(x, compute)


class SatViT(Transformer, kw_only=True):
    table: int  # The side, in patches, of the learned positions.

    @nn.compact
    def features(
        self, images: Array, scale: Array, training: Training | None = None, shown: Array | None = None
    ) -> Features:
        grid = self.grid(images)
        x = layers.PatchEmbedding(self.width, self.compute, name="patch_embed.proj")(self.patches(images))
        table = self.param("pos_embed", layers.token_init, (1, self.table**2, self.width))
        places = resize.bicubic(table.reshape(1, self.table, self.table, -1), *grid)
        x = self.hide(x, grid, shown) + places.reshape(1, -1, self.width)
        dropout = dropout_gains(training, self.compute, self.depth, x.shape[1], 3 * self.width)
        for index in range(self.depth):
            block = layers.rematerialised(_Block, self.compute)(
                self.heads, self.compute, self.epsilon, name=f"blocks.{index}"
            )
            x = block(x, block_gains(training, index), dropout[:, index])
        x = layers.LayerNorm(self.epsilon, name="norm")(x)
        return Features(x.mean(1), (x.reshape(len(x), *grid, -1),) * 4)
