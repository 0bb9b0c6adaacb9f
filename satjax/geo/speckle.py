"""Multilooking and speckle filters, on power [height, width] that is NaN where invalid. Gaps stay out of every mean.

Each sum is taken in one fixed order, so a window with a margin gives exactly the values of the whole image.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

REFINED_SIZE = 7


def multilook(power: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The mean of each block. Those on the last edges may be smaller."""
    if rows == columns == 1:
        return power
    padded = np.pad(power, ((0, -len(power) % rows), (0, -power.shape[1] % columns)), constant_values=np.nan)
    count, total, _ = _powers(padded, 0)
    offsets = list(itertools.product(range(rows), range(columns)))
    return _ratio(*(_sum(each[i::rows, j::columns] for i, j in offsets) for each in (total, count)))


def lee(power: np.ndarray, looks: float, size: int) -> np.ndarray:
    """Lee (1980): the window's mean where it varies only as speckle would, and the pixel itself where far more."""
    return _weighed(power, *_moments([_boxes(each, size) for each in _powers(power, size // 2)]), 1 / looks)


def refined_lee(power: np.ndarray, looks: float | None) -> np.ndarray:
    """Lee (1981): the same, in the half of a 7x7 window that lies on the pixel's own side of the strongest edge.

    Without `looks`, the speckle's strength is taken from the window's five smoothest parts.
    """
    (height, width), powers = power.shape, _powers(power, REFINED_SIZE // 2)
    means, variances = _moments([_boxes(each, 3) for each in powers])
    places = list(itertools.product((0, 2, 4), repeat=2))
    nine = {(i, j): means[i : i + height, j : j + width] for i, j in places}
    # Pairs of opposite neighbours, in the order of `_halves`.
    pairs = [(nine[i, j], nine[4 - i, 4 - j]) for i, j in ((0, 2), (2, 0), (0, 0), (0, 4))]
    strongest, half = np.full(power.shape, -1, np.float32), np.zeros(power.shape, np.uint8)
    for number, (one, other) in enumerate(pairs):
        step = np.abs(one - other)
        is_stronger = step > strongest
        side = np.abs(other - nine[2, 2]) < np.abs(one - nine[2, 2])
        strongest, half = np.fmax(step, strongest), np.where(is_stronger, side + np.uint8(2 * number), half)
    chosen = half.astype(np.intp)[None]
    sums = [np.take_along_axis(_halves(each), chosen, 0)[0] for each in powers]
    if looks:
        return _weighed(power, *_moments(sums), 1 / looks)
    roughness = _ratio(variances, means * means)
    smoothest = np.sort(np.stack([roughness[i : i + height, j : j + width] for i, j in places], -1))[..., :5]
    known = np.isfinite(smoothest)
    noise = _sum(np.moveaxis(np.where(known, smoothest, 0), -1, 0)) / known.sum(-1, np.float32).clip(1)
    return _weighed(power, *_moments(sums), noise)


def _powers(power: np.ndarray, margin: int) -> list[np.ndarray]:
    """1, the value and its square where it is valid, and 0 elsewhere and in the margin."""
    valid = np.pad(~np.isnan(power), margin)
    values = np.where(valid, np.pad(power, margin), 0)
    return [valid.astype(np.float32), values, values * values]


def _sum(parts: Iterable[np.ndarray]) -> np.ndarray:
    first, *rest = parts
    return functools.reduce(lambda total, part: np.add(total, part, out=total), rest, first.copy())


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return top / bottom


def _boxes(x: np.ndarray, size: int) -> np.ndarray:
    tall = _sum(x[i : len(x) - size + 1 + i] for i in range(size))
    return _sum(tall[:, j : x.shape[1] - size + 1 + j] for j in range(size))


def _halves(x: np.ndarray) -> np.ndarray:
    """Sums over 28 pixels: above, below, left, right, top left, bottom right, top right and bottom left."""
    last, (height, width) = REFINED_SIZE - 1, np.subtract(x.shape, REFINED_SIZE - 1)
    columns = [x[:, j : j + width] for j in range(REFINED_SIZE)]
    lefts, rights = (list(itertools.accumulate(own)) for own in (columns, columns[::-1]))
    every, middle = range(REFINED_SIZE), last // 2
    halves = [
        [(lefts[last], i) for i in every[: middle + 1]],
        [(lefts[last], i) for i in every[middle:]],
        [(lefts[middle], i) for i in every],
        [(rights[middle], i) for i in every],
        [(lefts[last - i], i) for i in every],
        [(rights[i], i) for i in every],
        [(rights[last - i], i) for i in every],
        [(lefts[i], i) for i in every],
    ]
    return np.stack([_sum(runs[i : i + height] for runs, i in half) for half in halves])


def _moments(sums: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    mean = _ratio(sums[1], sums[0])
    return mean, np.maximum(_ratio(sums[2], sums[0]) - mean * mean, 0)


def _weighed(power: np.ndarray, mean: np.ndarray, variance: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    share = np.fmax(_ratio(variance - mean * mean * noise, (1 + noise) * variance), 0)
    return mean + share * (power - mean)
