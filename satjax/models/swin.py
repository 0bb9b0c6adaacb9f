"""The Swin transformer (Liu et al. 2021), for any bands and any input size."""

import re

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.models import layers
from satjax.models.encoder import Encoder, Features
from satjax.models.patches import gsd_encoding
from satjax.models.training import Training, block_gains
from satjax.ops.windows import WindowLayout

# The first stage's width and heads, which double with each stage, and the depths. Pico and nano are ours.
SIZES = {
    "pico": (8, 1, (2, 1, 1, 1)),
    "nano": (32, 1, (2, 2, 2, 2)),
    "t": (96, 3, (2, 2, 6, 2)),
    "s": (96, 3, (2, 2, 18, 2)),
    "b": (128, 4, (2, 2, 18, 2)),
    "l": (192, 6, (2, 2, 18, 2)),
}
_APART = -100.0  # The published logit between tokens that only the roll brought together.


class WindowBlock(layers.Block):
    """Attention within windows of a map [batch, rows, columns, width].

    Where windows do not divide the map, Hugging Face and the original code pad before the roll, and timm after it.
    """

    window: int = 7
    shifted: bool = False
    pad_first: bool = True

    def mix(self, x: Array) -> Array:
        grid = x.shape[1:3]
        window = tuple(min(size, self.window) for size in grid)
        shift = tuple(self.window // 2 if self.shifted and size > self.window else 0 for size in grid)
        windows = WindowLayout(grid, window, shift, self.pad_first)
        bias = self._position_bias(np.array(window))[None]
        if any(shift):
            bias = bias + jnp.where(windows.get_adjacency_mask(), 0, _APART)[:, None]
        return self.attend(x, bias, windows)

    def _position_bias(self, window: np.ndarray) -> Array:
        """[heads, tokens, tokens]. It is picked by products, since a gather's derivative is a slow scatter."""
        side = 2 * self.window - 1
        table = self.param("attn.relative_position_bias_table", layers.token_init, (side**2, self.heads))
        picks = np.eye(side, dtype=np.float32)
        rows, columns = (picks[np.subtract.outer(range(size), range(size)) + self.window - 1] for size in window)
        bias = jnp.einsum("ikr,rch,jlc->hijkl", rows, table.reshape(side, side, -1), columns, precision="highest")
        return bias.reshape(self.heads, window.prod(), -1)


class Swin(Encoder, kw_only=True):
    """With `gsd_positions`, the GSD encoding is added after the patch norm. The published model has none."""

    heads: int
    depths: tuple[int, ...]
    window: int = 7
    pad_first: bool = True
    gsd_positions: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.patch * 2**stage for stage in range(len(self.depths)))

    @property
    def block_count(self) -> int:
        return sum(self.depths)

    def blocks_after(self, name: str) -> int:
        if place := re.match(r"layers\.(\d+)\.(?:blocks\.(\d+))?", name):  # A merge counts with the block before it.
            return sum(self.depths[int(place[1]) :]) - int(place[2] or -1)
        return 0 if name.startswith("norm") else self.block_count + 1

    @nn.compact
    def features(
        self, images: Array, scale: Array, training: Training | None = None, shown: Array | None = None
    ) -> Features:
        grid, compute = self.grid(images), self.compute
        x = layers.PatchEmbedding(self.width, compute, name="patch_embed.proj")(self.patches(images))
        x = self.hide(layers.LayerNorm(self.epsilon, compute.in_float32, name="patch_embed.norm")(x), grid, shown)
        if self.gsd_positions:
            x = x + gsd_encoding(jnp.arange(x.shape[1])[None], grid[1], self.width, scale)
        x, pyramid = x.reshape(len(x), *grid, -1), []
        for stage, depth in enumerate(self.depths):
            x = self._merge(x, f"layers.{stage}.downsample") if stage else x
            for index in range(depth):
                options = self.heads * 2**stage, compute, self.epsilon, self.window, index % 2 == 1, self.pad_first
                block = layers.rematerialised(WindowBlock, compute)(*options, name=f"layers.{stage}.blocks.{index}")
                x = block(x, block_gains(training, sum(self.depths[:stage]) + index))
            x = layers.as_residual(x).compute_sum()
            pyramid.append(x)
        x = layers.LayerNorm(self.epsilon, compute.in_float32, name="norm")(x)
        return Features(x.mean((1, 2)), (*pyramid[:-1], x))

    def _merge(self, x: Array, name: str) -> Array:
        x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))
        x = einops.rearrange(x, "b (h i) (w j) c -> b h w (j i c)", i=2, j=2)
        x = layers.LayerNorm(self.epsilon, self.compute, name=f"{name}.norm")(x)
        reduction = layers.Linear(x.shape[-1] // 2, self.compute, has_bias=False, name=f"{name}.reduction")
        return reduction(x).astype(jnp.float32)
