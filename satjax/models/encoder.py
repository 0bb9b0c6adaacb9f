"""What every encoder offers, so that every head fits every encoder."""

import abc
from typing import ClassVar, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.models import layers
from satjax.models.patches import to_patches
from satjax.models.training import Training
from satjax.ops.compute_config import Compute


class Features(NamedTuple):
    pooled: Array  # [batch, width], after the final norm.
    # Four maps [batch, rows, columns, width], shallow to deep. Only the last has the final norm.
    pyramid: tuple[Array, ...]


class Encoder(nn.Module, kw_only=True):
    first_layer: ClassVar[str] = "patch_embed.proj.weight"  # The tensor that reads the bands.
    has_separate_patches: ClassVar[bool] = False  # Whether it can leave some out altogether.

    width: int
    patch: int
    epsilon: float = 1e-6
    compute: Compute = Compute()

    @property
    @abc.abstractmethod
    def strides(self) -> tuple[int, ...]:
        """Pixels between neighbours in each map of the pyramid."""

    @property
    def feature_width(self) -> int:
        """Of the pooled features and of the last map. It doubles with the stride."""
        return self.width * self.strides[-1] // self.strides[0]

    @property
    @abc.abstractmethod
    def block_count(self) -> int: ...

    @abc.abstractmethod
    def blocks_after(self, name: str) -> int:
        """A tensor's distance from the head, for layer-wise rate decay: 0 for the final norm, 1 for the last block."""

    @abc.abstractmethod
    def features(
        self, images: Array, scale: Array, training: Training | None = None, shown: Array | None = None
    ) -> Features:
        """Encodes images.

        Args:
          images: [batch, height, width, bands], normalised.
          scale: [batch], the GSD of these pixels over the model's reference GSD.
          training: None for a prediction.
          shown: [batch, rows, columns] of equal cells. In the others, a learned token replaces the pixels.
        """

    def pooled(self, images: Array, scale: Array, training: Training | None = None) -> Array:
        """The pooled features alone, which may take less work."""
        return self.features(images, scale, training).pooled

    @nn.nowrap
    def drop_path(self, keys: Array, rate: float) -> Array | None:
        """Gains [batch, blocks, 2] that drop each branch, at a rate that rises with depth from 0 to `rate`."""
        if not rate:
            return None
        kept = 1 - np.linspace(0, rate, self.block_count, dtype=np.float32)[:, None]
        return (jax.vmap(lambda key: jax.random.uniform(key, (self.block_count, 2)))(keys) < kept) / kept

    def grid(self, images: Array) -> tuple[int, int]:
        """Rows and columns of patches. Pixels past the last whole patch are left out."""
        return images.shape[1] // self.patch, images.shape[2] // self.patch

    def patches(self, images: Array) -> Array:
        rows, columns = self.grid(images)
        return to_patches(images[:, : rows * self.patch, : columns * self.patch], self.patch)

    def hide(self, tokens: Array, grid: tuple[int, int], shown: Array | None) -> Array:
        """Tokens [batch, patches, width], with the mask token in the cells that are not `shown`."""
        if shown is None:
            return tokens
        each = einops.repeat(shown, "b h w -> b (h i w j) 1", i=grid[0] // shown.shape[1], j=grid[1] // shown.shape[2])
        return jnp.where(each, tokens, self.param("patch_embed.mask_token", layers.token_init, (1, 1, self.width)))
