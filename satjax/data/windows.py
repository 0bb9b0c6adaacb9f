"""Windows of labelled ground: at random for training, and in order for scoring."""

import functools
import itertools
from typing import NamedTuple

import grain
import numpy as np

from satjax.data.sampling import Crop, CropRequest, Sampler, SlotSampler
from satjax.geo.masks import CELL, Masks
from satjax.geo.raster import Raster
from satjax.pixels import IGNORED

_TRIES_FOR_A_MIX = 10
_TRIES_FOR_VALID_GROUND = 20


class Jitter(NamedTuple):
    min_scale: float = 1.0
    max_scale: float = 1.0
    max_class_share: float = 1.0


class JitterSampler(SlotSampler):
    """An epoch has a crop for each `window` of ground near labels, and at least one for each raster that has any."""

    def __init__(self, rasters: list[Raster], masks: Masks, window: int, jitter: Jitter):
        self.rasters, self.window, self._masks, self._jitter = rasters, window, masks, jitter
        self.zooms = 1 / jitter.max_scale, 1 / jitter.min_scale
        self._cells = masks.labelled_cells(rasters)
        extents = np.array([(raster.header.height, raster.header.width) for raster in rasters])
        pairs = zip(extents, self._cells, strict=True)
        self._areas = [np.minimum(extent - np.reshape(cells, (-1, 2)), CELL).prod(1) for extent, cells in pairs]
        self.slots = np.array(
            [max(areas.sum() // window**2, 1) if len(areas) else 0 for areas in self._areas], np.int64
        )
        self.sides = np.full(len(rasters), window)
        self.largest_side = int(min(round(window / jitter.min_scale), extents.max()))

    def _create_request(self, slot: int, seed: int, number: int) -> CropRequest:
        return functools.partial(self._crop, slot, seed, number)

    def _crop(self, slot: int, seed: int, number: int) -> Crop:
        rng = np.random.default_rng([seed, number])
        span = max(round(self.window / rng.uniform(*self._jitter[:2])), 1)
        for _ in range(_TRIES_FOR_VALID_GROUND):
            index = int(np.searchsorted(self._ends, slot, side="right"))
            raster, areas = self.rasters[index], self._areas[index]
            corner, labels = self._placed(
                raster, self._cells[index][rng.choice(len(areas), p=areas / areas.sum())], span, rng
            )
            crop = _read(raster, corner, labels, span, number)
            if np.any(crop.mask != IGNORED):
                break
            slot = int(rng.integers(len(self)))
        return crop

    def _placed(
        self, raster: Raster, cell: tuple[int, int], span: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corner and the labels of a crop centred in `cell`, if possible one that no class fills."""
        extent = np.array([raster.header.height, raster.header.width])
        size = np.minimum(extent, span)
        first, last = (np.clip(np.add(cell, reach) - size // 2, 0, extent - size) for reach in (0, CELL))
        around = self._masks.read(raster, *first.tolist(), *(last + size - first).tolist())
        step = max(span // 64, 1)
        for _ in range(_TRIES_FOR_A_MIX):
            top, left = rng.integers(last - first + 1)
            labels = around[top : top + size[0], left : left + size[1]]
            if labels.min() == IGNORED and (places := np.flatnonzero(around != IGNORED)).size:
                label = np.unravel_index(rng.choice(places), around.shape)
                top, left = np.clip(label - rng.integers(size), 0, last - first)
                labels = around[top : top + size[0], left : left + size[1]]
            counts = np.bincount(labels[::step, ::step].ravel(), minlength=IGNORED)[:IGNORED]
            if counts.max() < self._jitter.max_class_share * counts.sum() or self._jitter.max_class_share == 1:
                break
        return np.add(first, (top, left)), labels


class WindowSampler(Sampler):
    """Windows that overlap by a third. Each labelled pixel is scored once, by the window that it lies deepest in."""

    def __init__(self, rasters: list[Raster], masks: Masks, window: int):
        self.rasters, self.window, self.largest_side, self._masks = rasters, window, window, masks
        self._windows: list[tuple[int, _Span, _Span]] = []
        for index, (raster, cells) in enumerate(zip(rasters, map(set, masks.labelled_cells(rasters)), strict=True)):
            for rows, columns in itertools.product(
                _spans(raster.header.height, window), _spans(raster.header.width, window)
            ):
                if not cells.isdisjoint(itertools.product(rows.cells, columns.cells)):
                    self._windows.append((index, rows, columns))
        self.slots = np.bincount([index for index, *_ in self._windows], minlength=len(rasters))
        self.sides = np.full(len(rasters), window)

    def __len__(self) -> int:
        return len(self._windows)

    def create_requests(self, seed: int | None) -> grain.MapDataset[CropRequest]:
        slots = grain.MapDataset.range(len(self))
        ordered_slots = (slots if seed is None else slots.shuffle(seed)).repeat()
        return ordered_slots.map_with_index(lambda number, slot: functools.partial(self.crop, slot, number))

    def raster_of(self, slot: int) -> Raster:
        return self.rasters[self._windows[slot][0]]

    def crop(self, slot: int, number: int = 0, whole: bool = False) -> Crop:
        """With `whole`, it also has the labels that other windows are scored on."""
        index, rows, columns = self._windows[slot]
        labels = self._masks.read(self.rasters[index], rows.start, columns.start, rows.length, columns.length)
        if not whole:
            own, labels = labels[rows.own, columns.own], np.full_like(labels, IGNORED)
            labels[rows.own, columns.own] = own
        return _read(self.rasters[index], np.array([rows.start, columns.start]), labels, self.window, number)


class _Span(NamedTuple):
    start: int
    length: int
    own: slice  # Within the window.

    @property
    def cells(self) -> range:
        return range((self.start + self.own.start) // CELL * CELL, self.start + self.own.stop, CELL)


def window_starts(extent: int, window: int, stride: int) -> list[int]:
    """The last window is moved back to the edge."""
    return [*range(0, extent - window, stride), max(extent - window, 0)]


def _spans(extent: int, window: int) -> list[_Span]:
    length, starts = min(extent, window), window_starts(extent, window, max(2 * window // 3, 1))
    bounds = [0, *((one + other + length) // 2 for one, other in itertools.pairwise(starts)), extent]
    return [_Span(start, length, slice(bounds[n] - start, bounds[n + 1] - start)) for n, start in enumerate(starts)]


def _read(raster: Raster, corner: np.ndarray, labels: np.ndarray, span: int, number: int) -> Crop:
    pixels, valid = raster.read(*corner.tolist(), *labels.shape)
    return Crop(raster, pixels, valid, number, mask=np.where(valid, labels, IGNORED), span=span)
