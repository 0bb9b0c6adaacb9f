"""Deals rasters out to splits, in blocks, so that no ground is in two of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from satjax.geo.footprints import Footprints
from satjax.geo.raster import Raster

BY_GROUND, BY_FOLDER, AT_RANDOM = "by spatial blocks", "by scene folder", "at random"
Tally = Callable[[Sequence[Raster]], np.ndarray]  # [rasters, classes]: how much of each class each one has.
_MOST_TRIALS, _ROWS_IN_ALL_TRIALS = 300, 3_000_000
_ROUNDS_OF_CUTS = 3


class Rules(NamedTuple):
    """Lengths are ground metres, or pixels for files without a GSD.

    Attributes:
      fractions: each split's share of the tally. The first split is for training.
      tile: a raster of twice this many pixels may be cut or trimmed. None keeps all whole.
      block, buffer: a block's side, and the least gap between splits. None chooses them.
      folders_are_scenes: false where folders are classes.
    """

    fractions: tuple[float, ...]
    tile: int | None = None
    block: float | None = None
    buffer: float | None = None
    folders_are_scenes: bool = True
    seed: int = 0


class Splits(NamedTuple):
    parts: list[list[Raster]]
    method: str
    blocks: int
    buffer: float
    in_metres: bool

    def __str__(self) -> str:
        gap = f", with a buffer of {self.buffer:.3g} {'m' if self.in_metres else 'pixels'}"
        return self.method + (gap if self.method == BY_GROUND else ", since the files are not all georeferenced")


def divide(rasters: Sequence[Raster], tally: Tally, rules: Rules) -> Splits | None:
    """The best of many seeded deals: near the fractions and the class shares, and losing little to the buffer.

    None if some split would be empty.
    """
    method = BY_GROUND if Footprints.of(rasters).placed.all() else AT_RANDOM
    folders = [raster.header.path.rpartition("/")[0] for raster in rasters]
    if method == AT_RANDOM and rules.folders_are_scenes and len(set(folders)) >= len(rules.fractions):
        method = BY_FOLDER
    heaviest = min(rules.fractions) / 2
    pieces = list(rasters) if method == BY_FOLDER else _cut(list(rasters), tally, heaviest, rules.tile)
    counts, ground, everything = tally(pieces).astype(float), Footprints.of(pieces), np.arange(len(pieces))
    centres, metre = ground.corners[:, 1:].mean(1), float(np.median(ground.metre))
    sides = np.array([min(piece.header.height, piece.header.width, rules.tile or np.inf) for piece in pieces])
    side = float(np.median(sides * ground.pixel))
    buffer = side / metre / 4 if rules.buffer is None else rules.buffer
    if method == BY_GROUND:
        block = rules.block * metre if rules.block else _block_side(centres, counts.sum(1), heaviest, side)
        blocks = _cells(centres, block)
    else:
        blocks = np.unique(folders, return_inverse=True)[1] if method == BY_FOLDER else everything
    pairs = ground.near(everything, everything, buffer)
    pairs = pairs[:, blocks[pairs[0]] != blocks[pairs[1]]]
    may_trim = np.array([bool(rules.tile) and _is_large(piece.file, rules.tile or 0) for piece in pieces])
    may_trim &= ground.is_quadrilateral
    deal = _Deal(np.array(rules.fractions), counts, blocks, pairs, np.where(may_trim, 0.9, 0))
    orders = _orders(deal, centres if method == BY_GROUND else None, np.random.default_rng(rules.seed))
    if not (best := min((each for order in orders for each in deal.along(order)), key=lambda x: x[0], default=None)):
        return None
    split = best[1]
    parts = _apart(pieces, split, deal.yielding(split), ground, may_trim, buffer)
    if not all(part and tally(part).any() for part in parts):
        return None
    return Splits(parts, method, int(blocks.max()) + 1, buffer, pieces[0].gsd is not None)


class _Deal(NamedTuple):
    fractions: np.ndarray
    counts: np.ndarray
    blocks: np.ndarray
    pairs: np.ndarray  # Of pieces in different blocks that are too close for different splits.
    left_by_buffer: np.ndarray  # About how much of each piece stays if it must give way.

    def yielding(self, split: np.ndarray) -> np.ndarray:
        """The pairs whose first piece must give way to the second. The larger split does."""
        rank = np.argsort(np.argsort(-self.fractions, kind="stable"))[split]
        return self.pairs[:, rank[self.pairs[0]] < rank[self.pairs[1]]]

    def along(self, order: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Cuts the blocks in `order` into runs, and again with allowance for the buffer. Gives costs and splits."""
        wanted, count = self.fractions, len(self.fractions)
        weights = np.bincount(self.blocks, self.counts.sum(1))[order]
        used = np.flatnonzero(weights)
        middles = (np.cumsum(weights) - weights / 2)[used] / weights.sum()
        for _ in range(2 if len(used) >= count else 0):
            ends = np.searchsorted(middles, np.cumsum(wanted)[:-1] / wanted.sum()) - np.arange(1, count)
            ends = np.maximum.accumulate(ends.clip(0, len(used) - count)) + np.arange(1, count)  # None is empty.
            split = np.searchsorted(used[ends], np.argsort(order), side="right")[self.blocks]
            kept, losers = np.ones(len(split)), self.yielding(split)[0]
            kept[losers] = self.left_by_buffer[losers]
            totals = ((split == np.arange(count)[:, None]) * kept) @ self.counts
            if not totals.sum(1).all():
                return
            yield self._cost(totals), split
            wanted = wanted * self.fractions * totals.sum() / totals.sum(1)

    def _cost(self, totals: np.ndarray) -> float:
        whole = self.counts.sum(0)
        off_size = np.abs(totals.sum(1) / totals.sum() - self.fractions).sum()
        off_shares = np.abs(totals / totals.sum(1, keepdims=True) - whole / whole.sum()).sum(1).mean()
        lacking = (totals[:, whole > 0] == 0).mean(1)
        lost = 1 - totals.sum() / whole.sum()
        return 3 * off_size + off_shares / 4 + 4 * lacking[0] + lacking[1:].mean() / 2 + lost


def _orders(deal: _Deal, centres: np.ndarray | None, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Orders of the blocks: shuffled with the classes spread evenly, or across the map, which costs less buffer."""
    firsts = np.unique(deal.blocks, return_index=True)[1]
    classes = deal.counts[firsts].argmax(1)
    sizes = np.bincount(classes)
    for trial in range(int(np.clip(_ROWS_IN_ALL_TRIALS // deal.counts.size, 6, _MOST_TRIALS))):
        keys = rng.random(len(firsts))
        if trial % 3 == 2 and centres is not None:
            angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 1e-3)
            keys = centres[firsts] @ [np.cos(angle), np.sin(angle)]
        elif trial % 3 == 0:
            ranks = np.argsort(np.lexsort((keys, classes))) - (np.cumsum(sizes) - sizes)[classes]
            keys = (ranks + rng.random(len(sizes))[classes]) / sizes[classes]
        yield np.argsort(keys)


def _cells(centres: np.ndarray, side: float) -> np.ndarray:
    cells = ((centres - centres.min(0)) / side + 1e-6).astype(np.int64)
    return np.unique(cells[:, 0] * (cells[:, 1].max() + 1) + cells[:, 1], return_inverse=True)[1]


def _block_side(centres: np.ndarray, weights: np.ndarray, heaviest: float, smallest: float) -> float:
    """The largest that leaves every block light enough to deal."""
    side = float(np.ptp(centres, axis=0).max()) + smallest
    while side > smallest / 2 and np.bincount(_cells(centres, side), weights).max() > heaviest * weights.sum():
        side /= 2**0.5
    return side


def _is_large(raster: Raster, tile: int) -> bool:
    return max(raster.header.height, raster.header.width) >= 2 * tile


def _cut(pieces: list[Raster], tally: Tally, heaviest: float, tile: int | None) -> list[Raster]:
    """Labels may crowd in one corner, so pieces that are still heavy are cut again."""

    def cut(raster: Raster, share: float) -> Iterator[Raster]:
        if not tile or share <= heaviest or not _is_large(raster, tile):
            yield raster
            return
        extent = np.array([raster.header.height, raster.header.width])
        side = np.sqrt(extent.prod() * heaviest / share / 1.5)
        numbers = np.minimum(np.ceil(extent / side), extent // tile).clip(1).astype(int)
        spans = (
            itertools.pairwise(np.linspace(0, *each).astype(int).tolist())
            for each in zip(extent, numbers + 1, strict=True)
        )
        for (top, bottom), (left, right) in itertools.product(*spans):
            yield raster.part(top, left, bottom - top, right - left)

    for _ in range(_ROUNDS_OF_CUTS if tile else 0):
        weights = tally(pieces).sum(1)
        pieces = [
            part for piece, weight in zip(pieces, weights, strict=True) for part in cut(piece, weight / weights.sum())
        ]
    return pieces


def _apart(
    pieces: list[Raster], split: np.ndarray, pairs: np.ndarray, ground: Footprints, may_trim: np.ndarray, buffer: float
) -> list[list[Raster]]:
    """Each split's pieces, after the first of each pair is trimmed or dropped."""
    kept: list[Raster | None] = list(pieces)
    for number, own in itertools.groupby(sorted(pairs.T.tolist()), key=lambda pair: pair[0]):
        others = [other for _, other in own]
        kept[number] = _trimmed(pieces[number], number, others, ground, buffer) if may_trim[number] else None
    return [[p for p, own in zip(kept, split, strict=True) if p and own == each] for each in range(split.max() + 1)]


def _trimmed(raster: Raster, number: int, others: list[int], ground: Footprints, buffer: float) -> Raster | None:
    """The largest rectangle found that keeps clear of `others`, unless that is a sliver."""
    (origin, *ends), size = ground.corners[number], np.array([raster.header.width, raster.header.height])
    to_pixels = np.linalg.inv((np.array(ends) - origin) / (size[:, None] - 0.5))

    def in_pixels(shape: shapely.Geometry) -> shapely.Geometry:
        return shapely.transform(shape, lambda points: (points - origin) @ to_pixels + 0.25)

    # Across projections a long edge is a curve. The margin allows for how far it strays.
    outline, box = in_pixels(ground.shapes[number]), shapely.box(0, 0, *size)
    margin = buffer * ground.metre[number] + shapely.hausdorff_distance(outline, box) * ground.pixel[number]
    neighbor_shapes = ground.get_neighbor_shapes(number, others, margin / ground.metre[number])
    zones = [in_pixels(shape.buffer(margin, join_style="mitre")) for shape in neighbor_shapes]
    for zone in sorted(zones, key=lambda zone: -zone.intersection(box).area):
        if (inside := zone.intersection(box)).area:
            (left, top, right, bottom), (x0, y0, x1, y1) = box.bounds, inside.bounds
            sides = [(left, top, x0 // 1, bottom), (-(-x1 // 1), top, right, bottom)]
            sides += [(left, top, right, y0 // 1), (left, -(-y1 // 1), right, bottom)]
            box = max((shapely.box(*side) for side in sides), key=shapely.area)
    left, top, right, bottom = map(int, box.bounds)
    return raster.part(top, left, bottom - top, right - left) if box.area >= size.prod() / 4 else None
