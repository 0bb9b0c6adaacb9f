"""Draws crops by valid area, or whole images. Sample n of a run depends on the seed and n alone."""

import abc
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grain
import numpy as np
from PIL import Image

from satjax.data.coverage import survey
from satjax.errors import UserError
from satjax.geo.places import Box
from satjax.geo.raster import Raster
from satjax.messages import progress

_MOST_DRAWS = 2000
_DRAWS_IN_ONE_RASTER = 20
_LARGE_FROM_CROPS = 16
# Among very many files, a survey of each would slow every start. Their empty crops are drawn again instead.
_MOST_SURVEYS_OF_TILES = 1000
_LARGEST_TILE_PIXELS = 2048**2
_LARGEST_WHOLE_SIDE = 8192


class Crop(NamedTuple):
    raster: Raster
    pixels: np.ndarray  # [height, width, the raster's data bands]
    valid: np.ndarray  # [height, width]
    number: int
    shrink: float = 1.0  # These pixels' GSD over the raster's.
    mask: np.ndarray | None = None  # [height, width], each pixel's class.
    span: int = 0  # With a mask, the side of the square that the model sees. The pixels may fill only its corner.
    unlabelled: bool = False


# Reads one crop. Samplers draw the random numbers when they create it, and do all I/O when it is called.
CropRequest = Callable[[], Crop]


class Sampler(abc.ABC):
    def stream(self, seed: int | None) -> grain.MapDataset[Crop]:
        """Returns the crops of `create_requests(seed)`."""
        return self.create_requests(seed).map(lambda request: request())

    @abc.abstractmethod
    def create_requests(self, seed: int | None) -> grain.MapDataset[CropRequest]: ...


class SlotSampler(Sampler):
    """Random crops, with `slots` of them from each raster in an epoch."""

    slots: np.ndarray

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.slots)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def create_requests(self, seed: int | None) -> grain.MapDataset[CropRequest]:
        """Endless crops, with the slots shuffled anew in each epoch. They have no order of their own: None is 0."""
        seed = seed or 0
        slots = grain.MapDataset.range(len(self)).shuffle(seed).repeat()
        return slots.map_with_index(lambda number, slot: self._create_request(slot, seed, number))

    @abc.abstractmethod
    def _create_request(self, slot: int, seed: int, number: int) -> CropRequest: ...


class CropSampler(SlotSampler):
    """An epoch has one slot for each tile, and for a larger raster one for each crop's worth of valid area."""

    def __init__(self, rasters: list[Raster], size: int, min_valid: float, source: str):
        self.rasters, self._min_valid, self._source = rasters, min_valid, source
        extents = _extents(rasters)
        self.sides, areas = extents.min(1).clip(max=size), extents.prod(1).astype(float)
        self.largest_side = int(self.sides.max())
        if self.sides.min() < 2:
            raise UserError(f"{rasters[self.sides.argmin()].header.path} is one pixel across. Remove it.")
        large = np.flatnonzero(areas >= _LARGE_FROM_CROPS * size**2)
        if len(large) > _MOST_SURVEYS_OF_TILES:
            large = np.flatnonzero(areas >= max(_LARGE_FROM_CROPS * size**2, _LARGEST_TILE_PIXELS))
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda index: survey(rasters[index], size), large)
            surveys = progress(found, total=len(large), desc="Finding valid ground", unit=" files", delay=2)
            self._coverage = {int(index): cover for index, cover in zip(large, surveys, strict=True) if cover}
        areas[list(self._coverage)] *= [cover.share for cover in self._coverage.values()]
        self.slots = np.where(areas > 0, np.maximum(areas // size**2, 1), 0).astype(np.int64)
        if not self._ends[-1]:
            raise self._nothing_valid()

    def _create_request(self, slot: int, seed: int, number: int) -> CropRequest:
        rng = np.random.default_rng([seed, number])
        return functools.partial(self._read_crop, slot, number, rng, *self._draw_box(slot, rng))

    def _draw_box(self, slot: int, rng: np.random.Generator) -> tuple[int, Box]:
        """Returns the index of the raster that `slot` belongs to, and a random window in it."""
        index = int(self._ends.searchsorted(slot, side="right"))
        side = int(self.sides[index])
        return index, (*self._corner(index, rng), side, side)

    def _read_crop(self, slot: int, number: int, rng: np.random.Generator, index: int, box: Box) -> Crop:
        """Reads `box` of raster `index`. Draws other windows from `rng` while too few pixels are valid."""
        for draw in range(1, _MOST_DRAWS + 1):
            raster = self.rasters[index]
            pixels, valid = raster.read(*box)
            if np.count_nonzero(valid) >= max(self._min_valid * valid.size, 1):
                return Crop(raster, pixels, valid, number)
            # A surveyed raster's slots already allow for its gaps. A tile passes its turn on.
            if index not in self._coverage or draw % _DRAWS_IN_ONE_RASTER == 0:
                slot = int(rng.integers(len(self)))
            index, box = self._draw_box(slot, rng)
        raise self._nothing_valid()

    def _corner(self, index: int, rng: np.random.Generator) -> tuple[int, int]:
        header, side, cover = self.rasters[index].header, self.sides[index], self._coverage.get(index)
        if cover and cover.sparse:
            extent = np.array([header.height, header.width])
            centre = (np.unravel_index(rng.choice(cover.points), cover.shape) + rng.random(2)) * extent / cover.shape
            top, left = np.clip(centre - side / 2, 0, extent - side)
        else:
            top = rng.integers(header.height - side + 1)
            left = rng.integers(header.width - side + 1)
        return int(top), int(left)

    def _nothing_valid(self) -> UserError:
        if not self._min_valid:
            return UserError(f"Found no valid pixel in {self._source}. See satjax inspect.")
        return UserError(
            f"Found no crop of {self._source} with {self._min_valid:.0%} of its pixels valid. "
            "See satjax inspect; then correct data.nodata, or lower data.min_valid."
        )


class ImageSampler(Sampler):
    """Whole images, once an epoch, for labels that describe a whole image. None travels larger than `size`.

    Attributes:
      groups: lists of the images' numbers. The groups take turns, so that each is drawn equally often.
      scenes: for each image, other pictures of its ground. One of them all is drawn in its place.
    """

    def __init__(
        self,
        rasters: list[Raster],
        size: int,
        groups: Sequence[Sequence[int]] = (),
        scenes: Sequence[list[Raster]] = (),
    ):
        self.rasters, self._size, extents = rasters, size, _extents(rasters)
        self._groups, self.scenes = groups, scenes
        if extents.max() > _LARGEST_WHOLE_SIDE:
            raise UserError(
                f"{rasters[extents.max(1).argmax()].header.path} is {extents.max():,} pixels across. An image that "
                f"is read whole may have up to {_LARGEST_WHOLE_SIDE:,}. Cut it into chips."
            )
        self.sides, self.slots = np.sqrt(extents.prod(1)), np.ones(len(rasters), np.int64)
        self.largest_side = min(int(extents.max()), size)

    def __len__(self) -> int:
        return len(self.rasters)

    def create_requests(self, seed: int | None) -> grain.MapDataset[CropRequest]:
        """Endless images, shuffled anew in each epoch or, without a seed, in order."""
        if seed is None:
            slots = grain.MapDataset.range(len(self)).repeat()
            return slots.map_with_index(lambda number, slot: functools.partial(self._image, number, slot))
        groups = self._groups or [range(len(self))]
        turns = [
            grain.MapDataset.source(group).shuffle((seed + 7919 * number) % 2**32).repeat()
            for number, group in enumerate(groups)
        ]

        def create_request(number: int) -> CropRequest:
            slot: Any = turns[number % len(turns)][number // len(turns)]
            if not self.scenes:
                return functools.partial(self._image, number, slot)
            choices = [self.rasters[slot], *self.scenes[slot]]
            scene = choices[np.random.default_rng([seed, number]).integers(len(choices))]
            return functools.partial(self._image, number, slot, scene)

        return grain.MapDataset.range(sys.maxsize).map(create_request)

    def _image(self, number: int, slot: int, scene: Raster | None = None) -> Crop:
        raster = self.rasters[slot]
        pixels, valid = (scene or raster).read(0, 0, raster.header.height, raster.header.width)
        if max(valid.shape) <= self._size:
            return Crop(raster, pixels, valid, number)
        height, width = (min(side, self._size) for side in valid.shape)

        def mean(image: np.ndarray) -> np.ndarray:
            return np.asarray(Image.fromarray(image.astype(np.float32)).resize((width, height), Image.Resampling.BOX))

        share = mean(valid)
        bands = [mean(np.where(valid, band, 0)) / share.clip(1e-9) for band in np.moveaxis(pixels, -1, 0)]
        for band_index in raster.categorical_indexes:
            codes = Image.fromarray(pixels[..., band_index].astype(np.float32))
            bands[band_index] = np.nan_to_num(np.asarray(codes.resize((width, height), Image.Resampling.NEAREST)))
        small = np.stack(bands, -1)
        small = small if pixels.dtype.kind == "f" else small.round().astype(pixels.dtype)
        return Crop(raster, small, share >= 0.5, number, (valid.size / share.size) ** 0.5)


def _extents(rasters: list[Raster]) -> np.ndarray:
    return np.array([[r.header.height for r in rasters], [r.header.width for r in rasters]]).T
