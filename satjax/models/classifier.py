"""Classes for a whole image, from any encoder."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.errors import UserError
from satjax.models import layers
from satjax.models.encoder import Encoder
from satjax.models.named import named_encoder
from satjax.models.training import STATE, Training, dropout_gains
from satjax.ops import primitives
from satjax.ops.compute_config import Compute

_HEADS = {"linear": (), "mlp": (2048, 1024)}
_COORDINATES = ("none", "head", "bars")
_BARS_ACROSS_AN_IMAGE = 14
Spread = tuple[tuple[float, float], ...]  # The means of latitude and longitude, and their standard deviations.


class Classifier(nn.Module):
    """A linear layer on the pooled features or, with `hidden` widths, an MLP on the whole last map.

    With `coordinates`, images have two more bands, which hold their latitude and longitude throughout.
    """

    encoder: Encoder
    classes: int
    hidden: tuple[int, ...] = ()
    coordinates: str = "none"
    spread: Spread = ((0, 0), (1, 1))  # Only to initialise with.

    def __call__(self, images: Array, scale: Array, training: Training | None = None) -> Array:
        """Float32 logits [batch, classes]."""
        images, place = self.inputs(images)
        inputs = images, scale, training and training.of_encoder
        x = self.encoder.features(*inputs).pyramid[-1] if self.hidden else self.encoder.pooled(*inputs)
        return self.logits(x, place, training)

    @nn.compact
    def inputs(self, images: Array) -> tuple[Array, Array | None]:
        """What the encoder sees, and the standardised coordinates [batch, 2] if the head is to have them."""
        if self.coordinates == "none":
            return images, None
        mean, std = self.variable(STATE, "coordinates", jnp.array, self.spread, jnp.float32).value
        images, place = images[..., :-2], (images[:, :1, :1, -2:] - mean) / std
        if self.coordinates == "head":
            return images, place[:, 0, 0]
        is_bar = np.arange(images.shape[1]) < max(images.shape[1] // _BARS_ACROSS_AN_IMAGE, 1)
        return jnp.where(
            is_bar[:, None, None], place[..., :1], jnp.where(is_bar[:, None], place[..., 1:], images)
        ), None

    @nn.compact
    def logits(self, x: Array, place: Array | None, training: Training | None = None) -> Array:
        """From the last map, or without hidden layers from its mean or any other pooled features."""
        compute = self.encoder.compute
        x = x.reshape(len(x), -1) if self.hidden or x.ndim == 2 else x.mean((1, 2))
        widths = x.shape[-1], *self.hidden
        dropout_mask = dropout_gains(training and training.apart(1), compute, sum(widths))
        gains = jnp.split(dropout_mask, np.cumsum(widths)[:-1], -1)
        x = x * gains[0] if place is None else jnp.concatenate([x * gains[0], place], -1)
        for number, width in enumerate(self.hidden, 1):
            x = (
                primitives.gelu(layers.Linear(width, compute, name=f"pre_logits.fc{number}")(x), compute)
                * gains[number]
            )
        # bfloat16 logits would tie. A layer of zeros sends no noise into pretrained weights.
        return layers.Linear(self.classes, compute.in_float32, nn.initializers.zeros, name="head")(x)


def named_classifier(classes: int, compute: Compute, *, head: str, coordinates: str, **keys: Any) -> Classifier:
    """From a config's or a saved model's `model` keys."""
    if head not in _HEADS:
        raise UserError(f"model.head is {head!r}. Use {' or '.join(_HEADS)}.")
    if coordinates not in _COORDINATES:
        raise UserError(f"model.coordinates is {coordinates!r}. Use one of {', '.join(_COORDINATES)}.")
    return Classifier(named_encoder(compute=compute, **keys), classes, _HEADS[head], coordinates)
