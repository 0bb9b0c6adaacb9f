"""Where a large raster holds data, so that crops are drawn by valid area without reading it all each time."""

from typing import NamedTuple

import numpy as np

from satjax import storage
from satjax.geo.raster import Raster

_PROBES_A_SIDE = 16
_STRIP_PIXELS = 2**22


class Coverage(NamedTuple):
    """A lattice of `shape` points over the raster, and the flat positions of the valid ones."""

    shape: tuple[int, int]
    points: np.ndarray

    @property
    def share(self) -> float:
        return len(self.points) / (self.shape[0] * self.shape[1])

    @property
    def sparse(self) -> bool:
        """Whether most crops placed at random would be thrown away."""
        return self.share < 0.5


def survey(raster: Raster, crop: int) -> Coverage | None:
    """None for rasters that cannot have invalid pixels. Cached."""
    header = raster.header
    if not raster.may_have_gaps:
        return None
    key = storage.digest(header, raster.naming, raster.given_nodata, crop)
    cache = storage.cache_folder("coverage") / f"{key}.npy"
    if cache.exists():
        return _coverage(np.load(cache))
    lattice = _lattice(raster, _PROBES_A_SIDE, _PROBES_A_SIDE)
    if _coverage(lattice).sparse:  # Look closely enough to miss no island that could fill a crop.
        lattice = _lattice(raster, -(-4 * header.height // crop), -(-4 * header.width // crop))
    storage.write_array(cache, lattice)
    return _coverage(lattice)


def _coverage(lattice: np.ndarray) -> Coverage:
    return Coverage(lattice.shape, np.flatnonzero(lattice))


def _lattice(raster: Raster, rows: int, columns: int) -> np.ndarray:
    height, width = raster.header.height, raster.header.width
    rows, columns = min(rows, height), min(columns, width)
    step = max(_STRIP_PIXELS // columns, 1)
    strips = []
    for first in range(0, rows, step):
        last = min(first + step, rows)
        top, bottom = first * height // rows, last * height // rows
        strips.append(raster.read(top, 0, bottom - top, width, (last - first, columns))[1])
    return np.concatenate(strips)
