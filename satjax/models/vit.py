"""The vision transformer encoder, with GSD positions or a learned table."""

import re
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.models import layers
from satjax.models.encoder import Encoder, Features
from satjax.models.patches import gsd_encoding
from satjax.models.training import Training, block_gains
from satjax.ops import fused, primitives

# Width, depth and heads. Pico, nano and micro are ours, for tests and for learning on a CPU.
SIZES = {
    "pico": (32, 2, 4),
    "nano": (128, 4, 4),
    "micro": (192, 6, 3),
    "ti": (192, 12, 3),
    "s": (384, 12, 6),
    "b": (768, 12, 12),
    "l": (1024, 24, 16),
    "h": (1280, 32, 16),
}


class _ClsBlock(layers.Block):
    """Gives the cls token alone, which saves most of a block where nothing reads the others."""

    def mix(self, x: Array) -> Array:
        query, key, value = fused.project_heads(x, self.get_qkv_weights(x), self.heads, self.compute)
        return primitives.attention(query[:, :1], key, value, self.compute).reshape(len(x), 1, -1)


class Transformer(Encoder, kw_only=True):
    """Blocks of global attention, on one grid of tokens."""

    depth: int
    heads: int

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.patch,) * 4

    @property
    def block_count(self) -> int:
        return self.depth

    def blocks_after(self, name: str) -> int:
        block = re.match(r"blocks\.(\d+)", name)
        return self.depth - int(block[1]) if block else 0 if name.startswith("norm") else self.depth + 1


class ViT(Transformer, kw_only=True):
    """`table` is the side, in patches, of a learned position table. Without one, positions are sines and cosines.

    With neither `table` nor `gsd_positions` they are those of g = 1, whatever the GSD.
    With the `pooling` "mean_then_norm" (timm's fc_norm), `features` normalizes the pooled vector and not the last map.
    """

    has_separate_patches = True
    has_qkv_bias: ClassVar[bool] = True

    mlp_ratio: int = 4
    table: int | None = None
    pooling: str = "cls"
    gsd_positions: bool = True
    final_norm: bool = True

    @property
    def taps(self) -> tuple[int, ...]:
        """The blocks whose outputs make the pyramid."""
        return tuple(max(self.depth * sixths // 6, 1) - 1 for sixths in (2, 3, 4, 6))

    def features(
        self, images: Array, scale: Array, training: Training | None = None, shown: Array | None = None
    ) -> Features:
        pools_first = self.pooling == "mean_then_norm"
        *inner, tokens = self._outputs(images, scale, None, training, shown, pools_first=pools_first)
        taps = [*(inner[block] for block in self.taps[:-1]), inner[-1] if pools_first else tokens]
        maps = (x[:, 1:].reshape(len(x), *self.grid(images), -1) for x in taps)
        return Features(tokens[:, 1:].mean(1) if self.pooling == "mean" else tokens[:, 0], tuple(maps))

    def pooled(self, images: Array, scale: Array, training: Training | None = None) -> Array:
        if self.pooling != "cls":
            return super().pooled(images, scale, training)
        return self._outputs(images, scale, None, training, None, last=_ClsBlock)[-1][:, 0]

    def __call__(self, images: Array, scale: Array, visible: Array | None = None) -> Array:
        """Tokens [batch, 1 + patches, width] after the final norm: cls, then the patches in order.

        With `visible`, [batch, n] patch numbers, no other patch is read.
        """
        return self._outputs(images, scale, visible, None, None)[-1]

    @nn.compact
    def _outputs(
        self,
        images: Array,
        scale: Array,
        visible: Array | None,
        training: Training | None,
        shown: Array | None,
        last: type[layers.Block] = layers.Block,
        pools_first: bool = False,
    ) -> list[Array]:
        """Returns each block's tokens, then the final norm's. With `pools_first`, its one token is the patch mean."""
        x = self.embedded(images, visible, shown)
        cls = self.param("cls_token", layers.token_init, (1, 1, self.width))
        cls, x = self.placed(cls, x, self.grid(images), scale, visible)
        outputs = [fused.Residual(jnp.concatenate([jnp.broadcast_to(cls, (len(x), 1, self.width)), x], axis=1))]
        options = {"mlp_ratio": self.mlp_ratio, "has_qkv_bias": self.has_qkv_bias}
        for index in range(self.depth):
            block = layers.rematerialised(last if index == self.depth - 1 else layers.Block, self.compute)
            block = block(self.heads, self.compute, self.epsilon, **options, name=f"blocks.{index}")
            outputs.append(block(outputs[-1], block_gains(training, index)))
        sums = [output.compute_sum() for output in outputs[1:]]
        tokens = fused.Residual(sums[-1][:, 1:].mean(1, keepdims=True)) if pools_first else outputs[-1]
        if not self.final_norm:
            return [*sums, tokens.compute_sum() if pools_first else sums[-1]]
        return [*sums, layers.LayerNorm(self.epsilon, self.compute.in_float32, name="norm")(tokens)]

    def embedded(self, images: Array, visible: Array | None, shown: Array | None) -> Array:
        patches = self.patches(images)
        if visible is not None:
            patches = primitives.take_rows(patches, visible, self.compute)
        x = layers.PatchEmbedding(self.width, self.compute, name="patch_embed.proj")(patches)
        return self.hide(x, self.grid(images), shown)

    def placed(self, cls: Array, x: Array, grid: tuple[int, int], scale: Array, visible: Array | None) -> list[Array]:
        """The cls token and the others, with their positions added."""
        if not self.table:
            numbers = jnp.arange(grid[0] * grid[1])[None] if visible is None else visible
            return [cls, x + gsd_encoding(numbers, grid[1], self.width, scale if self.gsd_positions else jnp.ones(1))]
        table = self.param("pos_embed", layers.token_init, (1, 1 + self.table**2, self.width))
        places = resize.bicubic(table[:, 1:].reshape(1, self.table, self.table, -1), *grid).reshape(-1, self.width)
        return [cls + table[:, :1], x + (places if visible is None else places[visible])]
