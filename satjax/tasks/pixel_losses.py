"""Losses on logits [batch, classes, height, width], for labels [batch, height, width] that may be IGNORED.

Hard-pixel mining and Dice look at the whole batch, on all devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from satjax.pixels import IGNORED


class PixelLoss(NamedTuple):
    class_weights: tuple[float, ...] | None = None
    auxiliary_weight: float = 0.0
    hard_threshold: float = 1.0  # A pixel whose true class is less likely than this is hard.
    hard_share: float = 0.0  # At least this share of all pixels counts as hard.
    dice_weight: float = 0.0


def one_hot(labels: Array, classes: int) -> Array:
    return labels[:, None] == jnp.arange(classes, dtype=labels.dtype)[:, None, None]


def surprise(logits: Array, labels: Array) -> Array:
    """Each pixel's cross-entropy, and 0 where it is ignored."""
    true = jnp.where(one_hot(labels, logits.shape[1]), logits, 0).sum(1)
    return jnp.where(labels == IGNORED, 0, jax.nn.logsumexp(logits, 1) - true)


def pixel_weights(labels: Array, class_weights: tuple[float, ...] | None) -> Array:
    if class_weights is None:
        return (labels != IGNORED).astype(jnp.float32)
    return jnp.zeros(IGNORED + 1).at[: len(class_weights)].set(jnp.array(class_weights))[labels]


def hard_pixels(likelihood: Array, counted: Array, threshold: float, least: Array) -> Array:
    """Those whose `likelihood` is below `threshold`, or below the one at ascending rank `least` if that is higher."""
    # Bisection on the bits, which rise with a positive float. A sort would gather every pixel onto each device.
    bits, (low, high) = likelihood.view(jnp.int32), np.array([threshold, 1], np.float32).view(np.int32).tolist()
    rank = jnp.minimum(least, counted.sum() - 1)

    def reaches_rank(limit: Array) -> Array:
        return (counted & (bits <= limit)).sum() > rank

    def halved(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = bounds[0] + (bounds[1] - bounds[0]) // 2
        enough = reaches_rank(middle)
        return jnp.where(enough, bounds[0], middle + 1), jnp.where(enough, middle, bounds[1])

    # A fixed trip count, since a GPU would wait for the host at each test of a condition.
    _, limit = lax.fori_loop(0, (high - low).bit_length(), halved, (low, high))
    return counted & (bits < limit)


def dice(logits: Array, labels: Array, class_weights: tuple[float, ...] | None) -> Array:
    """One less the soft Dice score, averaged over the classes that the batch has."""
    truth = one_hot(labels, logits.shape[1])
    shares = jnp.where((labels != IGNORED)[:, None], jax.nn.softmax(logits, 1), 0)
    hits, claimed, present = (x.sum((0, 2, 3), jnp.float32) for x in (shares * truth, shares, truth))
    weights = (present > 0) * jnp.array(class_weights or 1.0)
    return (weights * (1 - 2 * hits / (claimed + present).clip(1))).sum() / weights.sum().clip(1e-9)
