"""Gives each input its nodata value, and refuses undeclared fill values, which an output's mask would mark as valid."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from satjax.geo.band_info import BandInfo
from satjax.geo.fill_values import check_corners, check_fill_counts, create_fill_error, read_lattice
from satjax.geo.moments import FillCounter
from satjax.geo.raster import Options, Raster
from satjax.geo.validity import HALF_FLOAT_PRECISION, MIN_SENTINEL_MAGNITUDE, MIN_TYPE_LIMIT_MAGNITUDE
from satjax.messages import say

_MAX_SAMPLED_FILES = 32
_MAX_SENTINEL = -9992  # The truncation of -9999 to a half float.
_HEIGHT_NAMES = ("ndsm", "height", "chm", "dsm", "dem", "dtm", "elevation")


class InputNodata(NamedTuple):
    """The nodata value that the user gave for one input. NaN states that there is none."""

    value: float | None
    option: str  # The input's: --image, --dsm or --dtm.
    prefix: str  # It precedes "nodata=" in the argument that sets the value for this input alone.
    is_explicit: bool = False  # The value follows the input's path.
    is_shared: bool = False  # The value is that of --nodata, and may be meant for another input.
    has_images: bool = False  # Of the stack. Without any, a shared value is meant for heights.

    def is_ordinary_in(self, bands: Sequence[BandInfo]) -> bool:
        """Returns whether `value` is likely a real code or height in `bands`."""
        if self.value is None:
            return False
        return all(
            self.value == 0 if band.categorical else band.name in _HEIGHT_NAMES and self.value > -MIN_SENTINEL_MAGNITUDE
            for band in bands
        )


def parse_input(option: str, spec: str, default: object, image_count: int, has_models: bool) -> tuple[str, InputNodata]:
    """Splits :nodata=VALUE off `spec`, the value of `option`. `default` is the value of --nodata."""
    source, separator, text = spec.partition(":nodata=")
    is_one_of_many = image_count > 1 or has_models
    prefix = f"{option} {source}:" if separator or is_one_of_many else "--"
    value = Options.parse(None, None, text if separator else default, prefix if separator else "--").nodata
    is_shared = is_one_of_many and not separator and value is not None and not math.isnan(value)
    return source, InputNodata(value, option, prefix, bool(separator), is_shared, image_count > 0)


def apply_nodata(
    rasters: Sequence[Raster], bands: Sequence[BandInfo], nodata: InputNodata, location: str
) -> list[Raster]:
    """Returns `rasters` with `nodata`, if it applies to `bands`. Raises `UserError` for other likely fill values."""
    value = nodata.value
    unmasked_rasters = [dataclasses.replace(raster, given_nodata=None) for raster in rasters]
    if nodata.is_shared and nodata.has_images and nodata.is_ordinary_in(bands):
        if not all(raster.says_what_is_invalid for raster in unmasked_rasters):
            say(f"--nodata={value:g} does not apply to {location}. If it should, give {nodata.prefix}nodata={value:g}.")
        value = None
    masked_rasters = [dataclasses.replace(raster, given_nodata=value) for raster in rasters]
    # In a categorical band, 0 is an ordinary code.
    if all(band.categorical for band in bands) or not (value is None or nodata.is_shared):
        return masked_rasters
    pairs = [pair for pair in zip(unmasked_rasters, masked_rasters, strict=True) if not pair[0].says_what_is_invalid]
    counter = FillCounter()
    for raster in sample_rasters([unmasked for unmasked, _ in pairs]):
        counter.add(*read_lattice(raster))
    if not ((suspect := counter.suspect()) and _is_same_fill(suspect[0], value)):
        check_fill_counts(counter, location, nodata.prefix)
        unexplained_rasters = [unmasked for unmasked, masked in pairs if not _has_nodata_corner(masked)]
        check_corners(unexplained_rasters, nodata.prefix)
    return masked_rasters


def sample_rasters(rasters: Sequence[Raster]) -> Sequence[Raster]:
    return rasters[:: len(rasters) // _MAX_SAMPLED_FILES + 1]


def check_sentinels(raster: Raster, pixels: np.ndarray, prefix: str) -> None:
    """Raises `UserError` if `pixels` hold a value such as -9999, of which one is too many and escapes any sample."""
    value = raster.given_nodata
    if (
        pixels.dtype.kind not in "if"
        or math.isnan(value or 0)
        or dataclasses.replace(raster, given_nodata=None).says_what_is_invalid
        or not (pixels <= _MAX_SENTINEL).any()
    ):
        return
    counter = FillCounter()
    counter.add(pixels, np.isfinite(pixels).all(-1))
    if (suspect := counter.suspect()) and suspect[0] < 0 and not _is_same_fill(suspect[0], value):
        raise create_fill_error(f"Some pixels in {raster.header.path} are", suspect[0], prefix)


def _is_same_fill(stored_value: float, nodata: float | None) -> bool:
    """Allows for half floats, and for a float type's limit that is written with few digits."""
    if nodata is None:
        return False
    is_type_limit = max(stored_value, nodata) < -MIN_TYPE_LIMIT_MAGNITUDE
    return is_type_limit or math.isclose(stored_value, nodata, rel_tol=HALF_FLOAT_PRECISION)


def _has_nodata_corner(raster: Raster) -> bool:
    if raster.given_nodata is None:
        return False
    corners = itertools.product((0, raster.header.height - 1), (0, raster.header.width - 1))
    return not all(raster.read(row, column, 1, 1)[1].all() for row, column in corners)
