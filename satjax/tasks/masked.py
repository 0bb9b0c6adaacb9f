"""What the masked-image tasks share: a zoomed view of each crop, with most of its patches hidden."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax import resize
from satjax.data import augment, preprocessing
from satjax.data.types import Band, Batch
from satjax.models.patches import from_patches, random_mask, to_patches
from satjax.ops import primitives
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Group, Mean, Outcome, Task, Tree, Variables, is_position_table


class Views(NamedTuple):
    image: Array  # [batch, size, size, bands], the model's input.
    target: Array  # The same ground, `enlargement` times as many pixels a side.
    valid: Array  # The target's, [batch, ..., 1].
    scale: Array  # [batch], the position scale g.
    visible: Array  # [batch, n] patch numbers.
    hidden: Array  # The other patch numbers.


@dataclasses.dataclass(frozen=True)
class MaskedTask(Task):
    enlargement: ClassVar[int]

    model: nn.Module
    bands: tuple[Band, ...]
    input_size: int
    mask_ratio: float
    min_area: float
    flip: bool
    gsd_encoding: bool
    normalise_patches: bool = dataclasses.field(default=False, kw_only=True)
    speckle: float = dataclasses.field(default=0.0, kw_only=True)  # Of the input alone, and not of the target.

    @abc.abstractmethod
    def objective(self, params: Tree, views: Views) -> Outcome: ...

    @property
    def compute(self) -> Compute:
        return self.model.encoder.compute

    @property
    def grid(self) -> int:
        return self.input_size // self.model.cell

    def initialise(self, key: Array, batch: Batch) -> Variables:
        # One sample, since the weights' values must not depend on the batch's size or placement.
        views = self.views(jax.tree.map(lambda x: x[:1], batch), key[None])
        return Variables(self.model.init(key, views.image, views.scale, views.visible)["params"], {}, {})

    def group(self, path: str, shape: tuple[int, ...]) -> Group:
        return Group(decay=len(shape) > 1 and not is_position_table(path))

    def loss(self, variables: Variables, batch: Batch, keys: Array) -> Outcome:
        return self.objective(variables.params, self.views(batch, keys))

    def views(self, batch: Batch, keys: Array) -> Views:
        zoom_keys, mask_keys = jax.vmap(jax.random.split)(keys).T
        size = self.input_size
        target, valid, extent = augment.random_zoom(
            batch, zoom_keys, self.bands, self.enlargement * size, self.min_area, self.flip, self.compute
        )
        scale = extent / (size - 1) if self.gsd_encoding else jnp.ones_like(extent)  # The decoder reads it too.
        mask = random_mask(mask_keys, self.grid**2, visible_count(self.grid, self.mask_ratio))
        seen = augment.speckled(target, valid > 0, self.bands, keys, self.speckle) if self.speckle else target
        return Views(self.model_input(seen), target, valid, scale, *mask)

    def model_input(self, target: Array) -> Array:
        if self.enlargement == 1:
            return target
        size = self.input_size
        nearest_indices = np.linspace(0, target.shape[1] - 1, size).round().astype(np.int32)
        return preprocessing.merge_categorical_bands(
            resize.bilinear(target, size, size, align_corners=True),
            target,
            self.bands,
            lambda channel: channel[:, nearest_indices][:, :, nearest_indices],
        )

    def patches(self, images: Array, numbers: Array) -> Array:
        """The cells of the patch grid `numbers`, from images of any resolution."""
        return primitives.take_rows(to_patches(images, images.shape[1] // self.grid), numbers, self.compute)

    def paste(self, patches: Array, numbers: Array, onto: Array) -> Array:
        """The inverse of `patches`, with the other cells from `onto`."""
        rest = to_patches(onto, patches.shape[2])
        return from_patches(primitives.place_rows(patches, numbers, self.grid**2, rest), self.grid)

    def patch_statistics(self, patches: Array, valid: Array) -> tuple[Array, Array]:
        """What a target is normalised by: each patch's mean and spread over its valid pixels and all bands."""
        if not self.normalise_patches:
            return jnp.zeros(()), jnp.ones(())

        def total(x: Array) -> Array:
            return jnp.broadcast_to(x * valid, patches.shape).sum((2, 3, 4), keepdims=True)

        count = total(jnp.ones(()))
        mean = total(patches) / jnp.maximum(count, 1)
        return mean, jnp.sqrt(total(jnp.square(patches - mean)) / jnp.maximum(count - 1, 1) + 1e-6)

    def pictures(self, views: Views, **images: Array) -> dict[str, Array]:
        """The input, the masked input and `images`, in stored units. NaN marks where there is nothing to show."""
        mean, std = preprocessing.get_statistics(self.bands)
        blank = jnp.full_like(views.image, jnp.nan)
        masked = self.paste(self.patches(views.image, views.visible), views.visible, blank)
        named = {"input": views.image, "masked": masked, **images}
        return {
            name: jnp.where(resize.area(views.valid, *image.shape[1:3]) > 0, image * std + mean, jnp.nan)
            for name, image in named.items()
        }

    def by_band(self, name: str, sums: Array, count: Array) -> dict[str, Mean]:
        return {f"{name}/{band.name}": Mean(sums[index], count) for index, band in enumerate(self.bands)}


def visible_count(grid: int, mask_ratio: float) -> int:
    return int(grid**2 * (1 - mask_ratio))


def band_sums(errors: Array, weights: Array) -> Array:
    """Weighted errors [..., bands], summed for each band."""
    return (errors * weights).reshape(-1, errors.shape[-1]).sum(0)
