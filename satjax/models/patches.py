"""Images as grids of patches: cutting, positions and masking. Patches are numbered in reading order."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def to_patches(images: Array, size: int) -> Array:
    """[batch, height, width, bands] as [batch, patches, size, size, bands]."""
    return einops.rearrange(images, "b (h i) (w j) c -> b (h w) i j c", i=size, j=size)


def from_patches(patches: Array, rows: int) -> Array:
    """The inverse of `to_patches`, for a grid of `rows` rows."""
    return einops.rearrange(patches, "b (h w) i j c -> b (h i) (w j) c", h=rows)


def gsd_encoding(patches: Array, columns: int, width: int, scale: Array) -> Array:
    """Sine-cosine ground positions [batch, n, width] of the patch numbers `patches` [batch or 1, n].

    `scale` [batch] is the input's GSD over the reference GSD; 1 gives MAE's ordinary table. The order is
    sine and cosine of the column, then of the row. Always float32: bfloat16 loses the phase.
    """
    cells = jnp.stack([patches % columns, patches // columns], axis=-1)
    rates = (10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)).astype(np.float32)
    angles = (scale.astype(jnp.float32)[:, None, None] * cells)[..., None] * rates
    return einops.rearrange([jnp.sin(angles), jnp.cos(angles)], "s b n a f -> b n (a s f)")


def random_mask(keys: Array, patches: int, visible: int) -> tuple[Array, Array]:
    """The numbers of the visible patches, and of the hidden ones, from one key a sample."""
    order = jnp.argsort(jax.vmap(lambda key: jax.random.bits(key, (patches,)))(keys))
    return jnp.sort(order[:, :visible]), jnp.sort(order[:, visible:])


def shown_cells(visible: Array, grid: tuple[int, int]) -> Array:
    """The numbers `visible` [batch, n] as a mask [batch, rows, columns]."""
    return (visible[:, None, :] == jnp.arange(grid[0] * grid[1])[:, None]).any(-1).reshape(-1, *grid)
