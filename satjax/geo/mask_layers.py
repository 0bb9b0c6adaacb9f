"""Reads a mask on the grid of an image, whatever grid the mask itself has."""

import dataclasses
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
import rasterio
from rasterio.windows import Window

from satjax.errors import UserError
from satjax.geo.bands import Naming
from satjax.geo.control_points import measure_grid_distance
from satjax.geo.dataset_paths import get_file_version, list_dataset_files, split_subdataset
from satjax.geo.header import Header, reading
from satjax.geo.orientation import UPRIGHT
from satjax.geo.places import locate_outline, locate_pixels, ring
from satjax.geo.raster import Raster

_ABSENT = -(2**40)
_LATTICE_STEP = 32  # Between points this close, a change of CRS is linear to well within a pixel.
_MAX_LATTICE_ERROR = 0.02  # Pixels of the image.


class Value(NamedTuple):
    """What a label file holds at a pixel. An entry of a palette has both a code and a colour."""

    code: int | None = None
    colour: str | None = None
    name: str | None = None
    is_nodata: bool = False
    loose_code: bool = False  # Picture editors renumber palettes as they please.


class Patch(NamedTuple):
    """A window of labels as runs in reading order, which are few. None stands where there is no label."""

    shape: tuple[int, ...]
    values: list[Value | None]
    runs: np.ndarray  # Each run's place in `values`.
    lengths: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> tuple["Patch", list[int]]:
        """The patch without its values, and the distinct numbers that they are to stand for."""
        flat = numbers.ravel()
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        distinct, runs = np.unique(flat[starts], return_inverse=True)
        return cls(numbers.shape, [], runs, np.diff(starts, append=flat.size)), distinct.tolist()

    def counts(self, valid: np.ndarray | None) -> dict[Value, int]:
        """Of the `valid` pixels. A value that lies only on others is listed with 0."""
        lengths = (
            self.lengths
            if valid is None
            else np.add.reduceat(valid.ravel(), np.cumsum(self.lengths) - self.lengths, dtype=int)
        )
        pairs = zip(self.values, np.bincount(self.runs, lengths).tolist(), strict=True)
        return {value: int(count) for value, count in pairs if value}

    def painted(self, numbers: list[int]) -> np.ndarray:
        """With one of `numbers` for each of `values`."""
        return np.repeat(np.array(numbers, np.uint8)[self.runs], self.lengths).reshape(self.shape)


class Layer(Protocol):
    """One source of labels for an image."""

    @property
    def path(self) -> str: ...

    @property
    def identity(self) -> object:
        """Its `repr` changes whenever the labels may have."""

    @property
    def files(self) -> list[str]:
        """Every file that the labels are read from."""

    def read(self, image: Header, window: Window) -> Patch: ...


def mask_patch(
    path: str, stored: np.ndarray, present: np.ndarray, palette: np.ndarray | None, nodata: float | None, loose: bool
) -> Patch:
    """Of a mask's values [height, width, 1 or 3 bands, and perhaps alpha]. `palette` is [entries, 4]."""
    bands = stored.shape[-1]
    if bands > 4 or (bands > 2 and stored[present].max(initial=0) > 255):
        raise _not_a_mask(path, bands)
    present = present & (stored[..., -1] != 0) if bands in (2, 4) else present
    codes = whole_numbers(path, stored, present).astype(np.int64)
    numbers = codes[..., 0] if bands < 3 else codes[..., 0] << 16 | codes[..., 1] << 8 | codes[..., 2]
    patch, distinct = Patch.of(np.where(present, numbers, _ABSENT))

    def value(number: int) -> Value:
        if bands > 2:
            return Value(colour=f"#{number:06x}", is_nodata=nodata is not None and number == nodata * 0x010101)
        colour = None if palette is None or not 0 <= number < len(palette) else f"#{bytes(palette[number, :3]).hex()}"
        return Value(number, colour, None, number == nodata, loose and bool(colour))

    return patch._replace(values=[None if number == _ABSENT else value(number) for number in distinct])


def _not_a_mask(path: str, bands: int) -> UserError:
    return UserError(f"{path} has {bands} bands that are not 8-bit colours. A mask has those, or one band of codes.")


def whole_numbers(path: str, stored: np.ndarray, present: np.ndarray) -> np.ndarray:
    if np.can_cast(stored.dtype, np.int32):
        return stored
    codes = np.where(np.isfinite(stored) & (np.abs(stored) < 2**31), stored, 0).astype(np.int32)
    if (codes != stored)[present].any():
        raise UserError(f"{path} holds values that are not class codes, which are whole 32-bit numbers.")
    return codes


@dataclasses.dataclass(frozen=True)
class MaskFile:
    header: Header

    @property
    def path(self) -> str:
        return self.header.path

    @functools.cached_property
    def identity(self) -> object:
        # The index of a large data set may hold an outdated header, and a cached count never reads the file.
        return self.header, get_file_version(self.path, self.header.dependencies)

    @property
    def files(self) -> list[str]:
        return list_dataset_files(self.path, self.header.dependencies)

    @property
    def _root_files(self) -> list[str]:
        """The mask's file and, for a VRT, its sources."""
        return [split_subdataset(self.path)[1], *self.header.dependencies]

    @property
    def nodata(self) -> float | None:
        return self.header.layout.nodata[0]

    @functools.cached_property
    def palette(self) -> np.ndarray | None:
        if self.header.layout.colours[0] != "palette":
            return None
        with reading(self.path), rasterio.open(self.header.gdal_name) as dataset:
            return np.array(list(dataset.colormap(1).values()), np.uint8)

    @functools.cached_property
    def _raster(self) -> Raster:
        return Raster(self.header, Naming((), (), None), None, None)

    def read(self, image: Header, window: Window) -> Patch:
        if len(colours := self.header.layout.colours) in (2, 4) and colours[-1] != "alpha":
            raise _not_a_mask(self.path, len(colours))
        loose = any(file.lower().endswith((".png", ".gif", ".bmp")) for file in self._root_files)
        return mask_patch(self.path, *self.stored(image, window), self.palette, self.nodata, loose)

    def box(self, image: Header) -> list[float]:
        """Top, left, bottom and right, in the pixels of `image`, with a margin."""
        if not (self.header.place and image.place):
            return [0, 0, image.height, image.width]
        outline = ring(0, 0, self.header.height, self.header.width, count=16)
        matches = locate_outline(outline, self.header.place, image.place, (image.height, image.width))
        if not matches:
            return [0, 0, 0, 0]
        columns, rows = np.hstack([positions for _, positions in matches])
        margin = 1 + (np.ptp(rows) + np.ptp(columns)) / 100
        return [rows.min() - margin, columns.min() - margin, rows.max() + margin, columns.max() + margin]

    def check_fits(self, image: Header) -> None:
        """Raises `UserError` unless transforms relate the mask to `image`, or the two agree pixel by pixel."""
        mask = self.header
        if mask.place and image.place:
            return
        if (mask.height, mask.width) != (image.height, image.width):
            is_rotated = {mask.layout.exif_orientation, image.layout.exif_orientation} != {UPRIGHT}
            raise UserError(
                f"{mask.path} is {mask.width} x {mask.height} pixels, and {image.path} is {image.width} x "
                f"{image.height}{', as viewers show them by their EXIF orientation' if is_rotated else ''}. "
                "Give the mask its image's size, or give both a transform."
            )
        if mask.layout.exif_orientation != UPRIGHT and (image.place or image.control_grid):
            raise UserError(
                f"{mask.path} has an EXIF orientation, but {image.path} is georeferenced and so is read as stored. "
                "Save the mask without that tag, in the orientation of the image's stored pixels."
            )
        if not _has_compatible_control_grids(mask, image):
            raise UserError(
                f"{mask.path} and {image.path} are georeferenced differently, and control points or RPCs do not "
                "locate each pixel. Rectify with gdalwarp or, if the two agree pixel by pixel, remove the mask's "
                "georeferencing."
            )

    def stored(self, image: Header, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Every band at a window of `image`, from the nearest pixel, and where the mask has anything."""
        self.check_fits(image)
        top, left, height, width = window.row_off, window.col_off, window.height, window.width
        if not (self.header.place and image.place):  # Then the two files agree row by row, as they are stored.
            if image.layout.south_up == self.header.layout.south_up:
                return self._clipped(top, left, height, width)
            stored, present = self._clipped(image.height - top - height, left, height, width)
            return stored[::-1], present[::-1]
        steps = [np.linspace(0, side, 3 + side // _LATTICE_STEP) for side in (height, width)]
        ys, xs = np.meshgrid(top + steps[0], left + steps[1], indexing="ij")
        mask_shape = self.header.height, self.header.width
        columns, rows = locate_pixels(xs, ys, image.place, self.header.place, mask_shape)
        down, across = round(rows[0, 0] - top), round(columns[0, 0] - left)
        if max(np.abs(rows - ys - down).max(), np.abs(columns - xs - across).max()) < 0.25:
            return self._clipped(top + down, left + across, height, width)
        if _is_linear(columns, steps) and _is_linear(rows, steps):
            by_row, by_column = (_interpolation(axis_steps) for axis_steps in steps)
            return self._sample_pixels(by_row @ rows @ by_column.T, by_row @ columns @ by_column.T)
        # The window contains a pole, or the seam of a global mask. Its two ends are read separately.
        ys, xs = np.mgrid[top : top + height, left : left + width] + 0.5
        columns, rows = locate_pixels(xs, ys, image.place, self.header.place, mask_shape)
        stored = np.zeros((height, width, len(self.header.layout.colours)), self.header.layout.dtype)
        present = np.zeros((height, width), bool)
        is_left = columns < self.header.width / 2
        for selection in filter(np.any, (is_left, ~is_left)):
            stored[selection], present[selection] = self._sample_pixels(rows[selection], columns[selection])
        return stored, present

    def _sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns every band at the fractional `rows` and `columns` of the mask, and where the mask has anything."""
        # One pixel past the mask's edge stands for all that lies beyond it.
        rows = np.floor(rows + 1e-6).clip(-1, self.header.height).astype(int)
        columns = np.floor(columns + 1e-6).clip(-1, self.header.width).astype(int)
        top, left = int(rows.min()), int(columns.min())
        stored, present = self._clipped(top, left, int(rows.max()) + 1 - top, int(columns.max()) + 1 - left)
        return stored[rows - top, columns - left], present[rows - top, columns - left]

    def _clipped(self, top: int, left: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        header = self.header
        stored = np.zeros((height, width, len(header.layout.colours)), header.layout.dtype)
        present = np.zeros((height, width), bool)
        first, last = (
            np.maximum([top, left], 0),
            np.minimum([top + height, left + width], [header.height, header.width]),
        )
        if (last > first).all():
            inside = np.s_[first[0] - top : last[0] - top, first[1] - left : last[1] - left]
            stored[inside], present[inside] = self._raster.read_stored(*first.tolist(), *(last - first).tolist())
        if stored.dtype.kind == "f":  # A float type's limit is a fill value, and no code.
            present &= np.abs(stored[..., 0]) < 1e30
        return stored, present


def _has_compatible_control_grids(mask: Header, image: Header) -> bool:
    """Returns False if control points or RPCs suggest that two files of one size cover different ground."""
    if mask.control_grid and image.control_grid:
        return measure_grid_distance(mask.control_grid, image.control_grid) <= math.sqrt(math.prod(image.gsd or (1, 1)))
    gridless = image if mask.control_grid else mask
    return not ((mask.control_grid or image.control_grid) and gridless.place and gridless.place.crs)


def _is_linear(positions: np.ndarray, steps: list[np.ndarray]) -> bool:
    """Returns whether `positions` in the mask can be interpolated between the lattice nodes `steps` of the image."""
    slope = np.median(np.hypot(*np.gradient(positions, *steps)))
    # Linear interpolation errs by an eighth of the second difference.
    error = max(np.abs(np.diff(positions, 2, axis)).max() for axis in (0, 1)) / 8
    return bool(error <= _MAX_LATTICE_ERROR * slope)


def _interpolation(steps: np.ndarray) -> np.ndarray:
    """[pixels, steps] weights that give each pixel's centre."""
    centres = np.arange(round(steps[-1])) + 0.5
    return (1 - np.abs(centres[:, None] - steps) / steps[1]).clip(0)
