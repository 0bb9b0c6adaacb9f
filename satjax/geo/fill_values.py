"""Refuses rasters with fill values that they do not declare. Only the user can tell those from real black or white.

In each function, `prefix` precedes the option's name in the message: "data." in a config, "--" in a command.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from satjax.errors import UserError
from satjax.geo.moments import FillCounter
from satjax.geo.raster import Raster
from satjax.messages import progress
from satjax.threads import ahead, usable_cores

_CORNER_SIZE, _LATTICE_SIZE = 8, 64
_MIN_SCENE_PIXELS = 1024**2  # A saturated roof can fill much of a smaller tile.


def read_lattice(raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unconverted pixels and their validity at up to 64 x 64 points over the whole of `raster`."""
    height, width = raster.header.height, raster.header.width
    shape = min(height, _LATTICE_SIZE), min(width, _LATTICE_SIZE)
    return dataclasses.replace(raster, conversion=None).read(0, 0, height, width, shape)


def check_fill_counts(counter: FillCounter, location: str, prefix: str) -> None:
    """Raises `UserError` if `counter` has found a common fill value in the files that `location` names."""
    if suspect := counter.suspect():
        raise create_fill_error(f"About {suspect[1]:.1%} of the pixels in {location} are", suspect[0], prefix)


def check_corners(rasters: Sequence[Raster], prefix: str) -> None:
    """Raises `UserError` if a fill value covers a corner of any raster, as a collar or swath edge of any area does."""
    undeclared_rasters = [raster for raster in rasters if not raster.says_what_is_invalid]
    checks = ahead(functools.partial(_check_raster_corners, prefix=prefix), undeclared_rasters, usable_cores())
    for _ in progress(checks, total=len(undeclared_rasters), desc="Checking for fill values", unit=" files", delay=2):
        pass


def _check_raster_corners(raster: Raster, prefix: str) -> None:
    path, height, width = raster.header.path, raster.header.height, raster.header.width
    if min(height, width) < _CORNER_SIZE:
        return
    stored_raster, corner_values = dataclasses.replace(raster, conversion=None), set()
    for top, left in itertools.product((0, height - _CORNER_SIZE), (0, width - _CORNER_SIZE)):
        counter = FillCounter()
        counter.add(*stored_raster.read(top, left, _CORNER_SIZE, _CORNER_SIZE))
        if (suspect := counter.suspect()) and suspect[1] == 1:
            corner_values.add(suspect[0])
    if corner_values and min(corner_values) <= 0:
        raise create_fill_error(f"The pixels in a corner of {path} are", min(corner_values), prefix)
    if corner_values and height * width >= _MIN_SCENE_PIXELS:
        counter = FillCounter()
        counter.add(*read_lattice(raster))
        check_fill_counts(counter, path, prefix)


def create_fill_error(subject: str, value: float, prefix: str) -> UserError:
    """`subject` starts a sentence that `value` completes."""
    return UserError(
        f"{subject} {value:.9g}, and no nodata value is declared. "
        f"Set {prefix}nodata={value:.9g} if those are fill values, or {prefix}nodata=none if they are real."
    )
