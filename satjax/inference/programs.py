"""A saved model's compiled functions of stored pixels. Each is made once, however often it is asked for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax.numpy as jnp
from jax import Array

from satjax.data.augment import whole_view
from satjax.data.types import Band, Batch
from satjax.inference.network import Network
from satjax.inference.passes import Named, Runner
from satjax.tasks.task import Tree

# Each view is a number of quarter turns, and whether it is mirrored first.
VIEWS = {
    "none": ((0, False),),
    "flips": ((0, False), (0, True), (2, False), (2, True)),
    "turns": tuple((turns, mirrored) for turns in range(4) for mirrored in (False, True)),
}


class Recipe(NamedTuple):
    """`output` is "logits", "pooled" or "patches". Each gives "map", [batch, rows, columns, channels]."""

    output: str
    bands: tuple[Band, ...]
    size: int
    augment: str = "none"


@dataclasses.dataclass
class Programs:
    network: Network
    runner: Runner
    _made: dict[Recipe, Callable[[Batch], Named]] = dataclasses.field(default_factory=dict)

    def __getitem__(self, recipe: Recipe) -> Callable[[Batch], Named]:
        if recipe not in self._made:
            weights = self.network.variables() if recipe.output == "logits" else self.network.encoder_weights()
            self._made[recipe] = self.runner.bound(functools.partial(self._results, recipe), weights)
        return self._made[recipe]

    def _results(self, recipe: Recipe, weights: Tree, batch: Batch) -> Named:
        view, views = whole_view(batch, recipe.bands, recipe.size, self.runner.compute), VIEWS[recipe.augment]
        images = [
            jnp.rot90(view.images[:, :, ::-1] if mirrored else view.images, turns, (1, 2)) for turns, mirrored in views
        ]
        stacked = einops.rearrange(images, "v b ... -> (b v) ...")
        maps = self._maps(recipe.output, weights, stacked, view.scale.repeat(len(views)))
        upright = []
        for own, (turns, mirrored) in zip(
            einops.rearrange(maps, "(b v) ... -> v b ...", v=len(views)), views, strict=True
        ):
            own = jnp.rot90(own, -turns, (1, 2))
            upright.append(own[:, :, ::-1] if mirrored else own)
        return {"map": sum(upright[1:], upright[0]) / len(views), "has_pixels": batch.valid.any((1, 2))}

    def _maps(self, output: str, weights: Tree, images: Array, scale: Array) -> Array:
        compute = self.runner.compute
        if output == "logits":
            found = self.network.logits(compute)(weights, images, scale)
        else:
            encoder = self.network.encoder(compute).bind(weights)
            found = encoder.pooled(images, scale) if output == "pooled" else encoder.features(images, scale).pyramid[-1]
        return found if found.ndim == 4 else found[:, None, None]
