"""The masked autoencoder (He et al. 2022), and the transformer decoder that Scale-MAE shares with it."""

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax.models import layers
from satjax.models.encoder import Encoder
from satjax.models.patches import gsd_encoding, shown_cells
from satjax.ops import primitives
from satjax.ops.compute_config import Compute


class MaskDecoder(nn.Module):
    """Gives each cell of the mask's grid a token, and runs a few blocks over them all."""

    width: int
    depth: int
    heads: int
    keep_cls: bool
    compute: Compute = Compute()
    epsilon: float = 1e-6

    @nn.compact
    def __call__(
        self, encoded: Array, scale: Array, visible: Array, grid: tuple[int, int], wanted: Array | None = None
    ) -> Array:
        """[batch, cells, self.width], from a ViT's [batch, 1 + visible, width] or from a whole, coarser map.

        With `wanted` [batch, n], it gives those cells alone.
        """
        count = grid[0] * grid[1]
        positions = gsd_encoding(jnp.arange(count)[None], grid[1], self.width, scale)
        if encoded.ndim == 4:
            factor = -(-grid[0] // encoded.shape[1])
            x = layers.Linear(factor**2 * self.width, self.compute, name="decoder_embed")(encoded)
            x = einops.rearrange(x, "b h w (i j c) -> b (h i) (w j) c", i=factor, j=factor)
            x = x[:, : grid[0], : grid[1]].reshape(len(x), count, -1) + positions
        else:
            embedded = layers.Linear(self.width, self.compute, name="decoder_embed")(encoded)
            mask_token = self.param("mask_token", layers.token_init, (1, 1, self.width))
            x = primitives.place_rows(embedded[:, 1:], visible, count, mask_token) + positions
            x = jnp.concatenate([embedded[:, :1], x], axis=1) if self.keep_cls else x
        block = layers.rematerialised(layers.Block, self.compute)
        for index in range(self.depth):
            x = block(self.heads, self.compute, self.epsilon, name=f"decoder_blocks.{index}")(x)
        x = layers.as_residual(x).compute_sum()
        x = x[:, -count:] if wanted is None else primitives.take_rows(x[:, -count:], wanted, self.compute)
        return layers.LayerNorm(self.epsilon, self.compute.in_float32, name="decoder_norm")(x)


class MaskedAutoencoder(nn.Module):
    """`cell` is the side, in pixels, of the squares that are hidden. For a ViT it is the patch."""

    encoder: Encoder
    decoder: MaskDecoder
    cell: int

    def decode(self, images: Array, scale: Array, visible: Array, wanted: Array | None = None) -> Array:
        """Tokens [batch, cells, decoder width] of all cells, or of the hidden ones that are `wanted`."""
        grid = images.shape[1] // self.cell, images.shape[2] // self.cell
        if self.encoder.has_separate_patches:
            encoded = self.encoder(images, scale, visible)
        else:
            encoded = self.encoder.features(images, scale, shown=shown_cells(visible, grid)).pyramid[-1]
        return self.decoder(encoded, scale, visible, grid, wanted)

    def pixels(self, tokens: Array, name: str, side: int, bands: int) -> Array:
        """A linear layer from each token to a square of pixels."""
        pixels = layers.Linear(side * side * bands, self.encoder.compute, name=name)(tokens)
        return pixels.reshape(*tokens.shape[:2], side, side, bands).astype(jnp.float32)


class MAE(MaskedAutoencoder):
    @nn.compact
    def __call__(self, images: Array, scale: Array, visible: Array, wanted: Array | None = None) -> Array:
        """Pixels [batch, n, cell, cell, bands] of the cells `wanted` [batch, n], or of all."""
        return self.pixels(self.decode(images, scale, visible, wanted), "decoder_pred", self.cell, images.shape[-1])
