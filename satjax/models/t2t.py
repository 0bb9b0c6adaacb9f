"""T2T-ViT (Yuan et al. 2021), with token transformers: a ViT whose tokens come from overlapping patches, in steps."""

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.models import layers
from satjax.models.vit import ViT
from satjax.ops import primitives
from satjax.ops.compute_config import Compute
from satjax.ops.convolution import soft_split

# Width, depth, heads and the MLP's ratio. Pico is ours, for tests.
SIZES = {"pico": (32, 2, 4, 2), "7": (256, 7, 4, 2), "14": (384, 14, 6, 3)}
_TOKEN_WIDTH = 64


class _TokenTransformer(nn.Module):
    """One head over a whole map. The width changes, so the values stand in for the residual."""

    compute: Compute
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def linear(name: str, x: Array) -> Array:
            return layers.Linear(_TOKEN_WIDTH, self.compute, name=name)(x)

        tokens = layers.LayerNorm(self.epsilon, name="norm1")(x).reshape(len(x), -1, 1, x.shape[-1])
        qkv = layers.Linear(3 * _TOKEN_WIDTH, self.compute, has_bias=False, name="attn.qkv")(tokens)
        query, key, value = jnp.split(qkv, 3, -1)
        query *= (_TOKEN_WIDTH / x.shape[-1]) ** 0.5  # The logits are scaled by the input's width.
        y = value.astype(jnp.float32) + linear("attn.proj", primitives.attention(query, key, value, self.compute))
        hidden = linear("mlp.fc1", layers.LayerNorm(self.epsilon, name="norm2")(y))
        return (y + linear("mlp.fc2", primitives.gelu(hidden, self.compute))).reshape(*x.shape[:3], -1)


class T2T(ViT, kw_only=True):
    """Without `gsd_positions` it has the published sines and cosines of each token's number."""

    first_layer = "tokens_to_token.attention1.attn.qkv.weight"
    has_separate_patches = False
    has_qkv_bias = False

    def embedded(self, images: Array, visible: Array | None, shown: Array | None) -> Array:
        rows, columns = self.grid(images)
        x = images[:, : rows * self.patch, : columns * self.patch]
        if shown is not None:  # Patches overlap, so hiding tokens alone would leak their pixels to the neighbours.
            x *= einops.repeat(shown, "b h w -> b (h i) (w j) 1", **dict.fromkeys("ij", x.shape[1] // shown.shape[1]))
        for number, split in enumerate(((7, 4, 2), (3, 2, 1)), 1):
            layer = layers.rematerialised(_TokenTransformer, self.compute)
            x = layer(self.compute, self.epsilon, name=f"tokens_to_token.attention{number}")(soft_split(x, *split))
        x = layers.Linear(self.width, self.compute, name="tokens_to_token.project")(soft_split(x, 3, 2, 1))
        return self.hide(x.reshape(len(x), rows * columns, -1), (rows, columns), shown)

    def placed(self, cls: Array, x: Array, grid: tuple[int, int], scale: Array, visible: Array | None) -> list[Array]:
        if self.gsd_positions or self.table:
            return super().placed(cls, x, grid, scale, visible)
        angles = np.arange(1 + x.shape[1])[:, None] / 10_000 ** (np.arange(0, self.width, 2) / self.width)
        waves = np.stack([np.sin(angles), np.cos(angles)], -1, dtype=np.float32).reshape(-1, self.width)
        return [cls + waves[:1], x + waves[1:]]
