"""How much each class counts in the loss."""

import math

import numpy as np

from satjax.errors import UserError
from satjax.geo.class_tables import listed
from satjax.geo.legend import Legend

_KEY = "loss.class_weights"
_MOST_TIMES_THE_LIGHTEST = 50  # A few stray pixels would otherwise outweigh whole batches.


def class_weights(option: object, legend: Legend, pixels: np.ndarray) -> tuple[float, ...] | None:
    """From "balanced", one number a class, or items such as "water=2", beside which the others weigh 1."""
    items = listed(option)
    if not items or items[0].lower() == "none":
        return None
    if items[0].lower() == "balanced":
        weights = 1 / pixels.clip(pixels.max() / _MOST_TIMES_THE_LIGHTEST)
        return tuple((weights * pixels.sum() / (weights @ pixels)).tolist())
    names, _, numbers = zip(*(item.rpartition("=") for item in items), strict=True)
    try:
        values = list(map(float, numbers))
    except ValueError:
        values = [math.nan]
    if not all(0 <= value < math.inf for value in values) or not (
        all(names) or (not any(names) and len(names) == len(pixels))
    ):
        raise UserError(f"{_KEY} is {option!r}. Use balanced, or water=2,road=0.5, or {len(pixels)} numbers.")
    weights = np.ones(len(pixels))
    weights[[legend.number(name, _KEY) for name in names] if all(names) else slice(None)] = values
    if not weights @ pixels:
        raise UserError(f"{_KEY} is 0 for every class in the training data. Raise one.")
    return tuple(weights.tolist())
