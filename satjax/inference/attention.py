"""Where in an image a classifier looks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.data.augment import whole_view
from satjax.data.source import Source
from satjax.data.types import Band, Batch, Ground
from satjax.inference.network import Network
from satjax.inference.passes import Named, Runner
from satjax.models import layers
from satjax.models.resnet import ResNet
from satjax.models.training import STATE
from satjax.models.vit import Transformer, ViT
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Variables
from satjax.training import sharding

_IMAGES_AT_ONCE = 4


class Looker(NamedTuple):
    """A classifier, with how it reads a set of images."""

    network: Network
    bands: tuple[Band, ...]
    ground: Ground

    @property
    def has_global_attention(self) -> bool:
        return isinstance(self.network.encoder(Compute()), Transformer)

    def maps(self, source: Source) -> np.ndarray:
        """[images, rows, columns], over the model's whole input. It is NaN where the model leaves pixels out.

        With global attention this is its rollout through all blocks (Abnar and Zuidema 2020). A Swin or a ResNet has
        none, and gets what each place adds to the logit of the likeliest class.
        """
        runner = Runner(Compute.for_mesh(sharding.make_mesh(jax.local_devices()[:1])), _IMAGES_AT_ONCE)
        function = runner.jit(functools.partial(self._maps, self.network.module(runner.compute)))
        found = runner.over(source, self.ground, function, runner.place(self.network.variables())).stacked("map")
        encoder, size = self.network.encoder(Compute()), self.network.input_size
        if isinstance(encoder, ResNet):  # Its padding centres each cell on the first pixel that the cell stands for.
            places = np.arange(size) / encoder.strides[-1]
            matrix = np.array([np.interp(places, np.arange(len(row)), row) for row in np.eye(found.shape[1])])
            return matrix.T @ found @ matrix
        if rest := size % encoder.patch:
            by_pixel = found.repeat(encoder.patch, 1).repeat(encoder.patch, 2)
            return np.pad(by_pixel, ((0, 0), (0, rest), (0, rest)), constant_values=np.nan)
        return found

    def _maps(self, module: Any, variables: Variables, batch: Batch) -> Named:
        collections = {"params": variables.params, STATE: variables.state}
        view, model = (
            whole_view(batch, self.bands, self.network.input_size, module.encoder.compute),
            module.bind(collections),
        )
        images, place = model.inputs(view.images)
        if self.has_global_attention:
            return {"map": _rollout(module.encoder, variables.params["encoder"], images, view.scale)}
        last = model.encoder.features(images, view.scale).pyramid[-1]
        slope = jax.grad(lambda x: module.apply(collections, x, place, method="logits").max(-1).sum())(last)
        return {"map": (slope * last).sum(-1).clip(0)}


def _rollout(encoder: Transformer, params: Any, images: Array, scale: Array) -> Array:
    _, sown = encoder.apply({"params": params}, images, scale, method="features", mutable=[layers.ATTENTION])
    blocks = [sown[layers.ATTENTION][f"blocks.{index}"]["shares"][0] for index in range(encoder.depth)]
    rows, columns = encoder.grid(images)
    is_patch = jnp.arange(blocks[0].shape[1]) >= blocks[0].shape[1] - rows * columns
    read = ~is_patch if isinstance(encoder, ViT) and encoder.pooling == "cls" else is_patch

    def before(reach: Array, shares: Array) -> Array:
        """Half of what a token holds came along the residual."""
        return (reach + jnp.einsum("bq,bqk->bk", reach, shares.astype(jnp.float32))) / 2

    reach = functools.reduce(before, reversed(blocks), jnp.broadcast_to(read / read.sum(), blocks[0].shape[:2]))
    return reach[:, -rows * columns :].reshape(-1, rows, columns)
