"""SimMIM (Xie et al. 2022): mask tokens in place, and one linear layer from the last map to pixels."""

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax.models import layers
from satjax.models.encoder import Encoder
from satjax.models.patches import shown_cells


class SimMIM(nn.Module):
    encoder: Encoder
    cell: int

    @nn.compact
    def __call__(self, images: Array, scale: Array, visible: Array) -> Array:
        """Images like `images`, from the cells that `visible` [batch, n] numbers."""
        _, height, width, bands = images.shape
        shown, stride = shown_cells(visible, (height // self.cell, width // self.cell)), self.encoder.strides[-1]
        x = self.encoder.features(images, scale, shown=shown).pyramid[-1]
        x = layers.Linear(bands * stride**2, self.encoder.compute, layers.token_init, name="pixel_head")(x)
        x = einops.rearrange(x, "b h w (c i j) -> b (h i) (w j) c", i=stride, j=stride)
        return x[:, :height, :width].astype(jnp.float32)
