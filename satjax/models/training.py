"""What models do otherwise in training: BatchNorm and dropout."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from satjax.models import layers
from satjax.ops import primitives
from satjax.ops.compute_config import Compute

STATE = "batch_stats"
_MOMENTUM, _EPSILON = 0.1, 1e-5


class Training(NamedTuple):
    """Models take None in its place when they predict."""

    weight: Array  # [batch], 0 for the rows that BatchNorm must not count.
    keys: Array | None = None  # [batch], for dropout.
    gains: Array | None = None  # From the encoder's `drop_path`.
    dropout: float = 0.0
    freezes_encoder: bool = False

    @property
    def of_encoder(self) -> "Training | None":
        return None if self.freezes_encoder else self

    def apart(self, number: int) -> "Training":
        """With other keys, for a part of the model whose dropout must be its own."""
        if self.keys is None:
            return self
        return self._replace(keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, number))


def block_gains(training: Training | None, index: int) -> Array | None:
    return None if training is None or training.gains is None else training.gains[:, index]


def batch_norm(owner: nn.Module, name: str, x: Array, training: Training | None, compute: Compute) -> Array:
    """Of maps, in float32. Under `jax.jit` the statistics are of the batch on all devices."""
    width = x.shape[-1]
    gain, bias = layers.NormWeights(width, name=name)()
    starts = {"mean": jnp.zeros, "var": jnp.ones}
    kept = [owner.variable(STATE, f"{name}.running_{kind}", start, width) for kind, start in starts.items()]
    mean, variance = (each.value for each in kept)
    if training:
        count = training.weight.sum() * x.shape[1] * x.shape[2]
        mean, variance = primitives.compute_moments(x, training.weight / count.clip(1), compute)
        for each, value in zip(kept, (mean, variance * count / (count - 1).clip(1)), strict=True):
            each.value += _MOMENTUM * (count > 1) * (value - each.value)
    return (x - mean) * (gain * jax.lax.rsqrt(variance + _EPSILON)) + bias


def dropout_gains(training: Training | None, compute: Compute, *shape: int) -> Array:
    """[batch or 1, *shape]: what dropout multiplies by. The rate is rounded to 256ths, so one draw serves four."""
    if training is None or training.keys is None or not training.dropout:
        return jnp.ones((1, *shape))
    count, dropped = math.prod(shape), min(round(256 * training.dropout), 255)
    words = jax.vmap(lambda key: jax.random.bits(key, (-(-count // 4),)))(training.keys)
    draws = jax.lax.bitcast_convert_type(compute.add_cpu_barrier(words), jnp.uint8).reshape(len(words), -1)
    return (draws[:, :count].reshape(-1, *shape) >= dropped) * (256 / (256 - dropped))
