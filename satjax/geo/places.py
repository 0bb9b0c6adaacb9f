"""Where a raster's pixels lie."""

import functools
import sys
from typing import NamedTuple

import numpy as np
import rasterio
import rasterio.warp
from rasterio.crs import CRS

from satjax.errors import UserError
from satjax.geo.longitudes import get_x_period, list_wrap_offsets, wrap_x
from satjax.messages import first_line

Box = tuple[int, int, int, int]  # Top, left, height and width, in pixels.


class Place(NamedTuple):
    """The transform is that of the pixels as they are read, north up."""

    crs: str  # As WKT. Empty for a grid that is not tied to the Earth, as that of FLAIR's masks reads.
    steps: tuple[float, float, float, float]
    x: float
    y: float

    @classmethod
    def of(cls, crs: str, grid: rasterio.Affine) -> "Place":
        return cls(crs, (grid.a, grid.b, grid.d, grid.e), grid.c, grid.f)

    @property
    def grid(self) -> rasterio.Affine:
        return rasterio.Affine(*self.steps[:2], self.x, *self.steps[2:], self.y)

    def shifted(self, top: int, left: int) -> "Place":
        return self.of(self.crs, self.grid @ rasterio.Affine.translation(left, top))


def read_place(dataset: rasterio.DatasetReader, south_up: bool) -> Place | None:
    """None without a transform, or with one that tools write for plain pictures: no CRS, and starting at 0."""
    crs, grid = dataset.crs, dataset.transform
    if grid.is_identity or grid.is_degenerate or (not crs and abs(grid.c) <= abs(grid.a)):
        return None
    upright = rasterio.Affine(1, 0, 0, 0, -1, dataset.height) if south_up else rasterio.Affine.identity()
    return Place.of(sys.intern(crs.to_wkt()) if crs and (crs.is_geographic or crs.is_projected) else "", grid @ upright)


@functools.cache
def differ(one: str, other: str) -> bool:
    """A missing CRS is taken to be the other one."""
    return bool(one and other) and one != other and _parsed(one) != _parsed(other)


_parsed = functools.cache(CRS.from_user_input)


def is_geographic(crs: str) -> bool:
    """Returns whether `crs`, which may be empty, has longitude and latitude as its coordinates."""
    return bool(crs and _parsed(crs).is_geographic)


def projected(xs: np.ndarray, ys: np.ndarray, source: str, target: str) -> tuple[np.ndarray, np.ndarray]:
    if not differ(source, target) or not xs.size:
        return xs, ys
    try:
        moved = rasterio.warp.transform(_parsed(source), _parsed(target), xs.ravel(), ys.ravel())
    except rasterio._err.CPLE_BaseError as error:
        raise UserError(
            f"Cannot convert coordinates such as {xs.flat[0]:.8g}, {ys.flat[0]:.8g} from {_parsed(source)} to "
            f"{_parsed(target)} ({first_line(error)}). Correct the CRS that the file declares."
        ) from error
    return np.reshape(moved[0], xs.shape), np.reshape(moved[1], xs.shape)


def ring(top: float, left: float, height: float, width: float, count: int = 4) -> np.ndarray:
    """[2, points]: columns and rows around a box, `count` to a side, since a straight edge bends in another CRS."""
    along, ones = np.arange(count) / count, np.ones(count)
    across, down = np.r_[along, ones, 1 - along, 0 * ones], np.r_[0 * ones, along, ones, 1 - along]
    return np.stack([left + width * across, top + height * down])


def moved(columns: np.ndarray, rows: np.ndarray, source: Place, target: Place) -> tuple[np.ndarray, np.ndarray]:
    """Converts a path or ring in the pixels of `source` to those of `target`.

    The result is continuous across the antimeridian, at the longitudes that are nearest to the origin of `target`.
    """
    xs, ys, period = _project_path(columns, rows, source, target)
    center_x = (xs.min() + xs.max()) / 2
    return ~target.grid @ (xs + (wrap_x(center_x, target.x, period) - center_x), ys)


def locate_outline(
    outline: np.ndarray, source: Place, target: Place, target_shape: tuple[int, int]
) -> list[tuple[Place, np.ndarray]]:
    """Converts `outline` [2, points] from the pixels of `source` to those of a raster of `target_shape` at `target`.

    Returns one item for each multiple of 360 degrees at which the outline reaches the raster's longitudes: `target`
    translated to the outline's longitudes, and the converted outline. The seam of a global raster gives two.
    """
    xs, ys, period = _project_path(outline[0], outline[1], source, target)
    target_xs, _ = target.grid @ tuple(ring(0, 0, *target_shape, count=1))
    aliases = [target._replace(x=target.x - offset) for offset in list_wrap_offsets(xs, target_xs, period)]
    return [(alias, np.array(~alias.grid @ (xs, ys))) for alias in aliases]


def locate_pixels(
    columns: np.ndarray, rows: np.ndarray, source: Place, target: Place, target_shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Converts single positions from the pixels of `source` to those of a raster of `target_shape` at `target`.

    Each position takes the longitude that is nearest to the raster's center, so neighbors may end far apart.
    """
    xs, ys = source.grid @ (columns, rows)
    xs, ys = projected(xs, ys, source.crs, target.crs)
    center_x, _ = target.grid @ (target_shape[1] / 2, target_shape[0] / 2)
    return ~target.grid @ (wrap_x(xs, center_x, get_x_period(target.crs or source.crs)), ys)


def _project_path(
    columns: np.ndarray, rows: np.ndarray, source: Place, target: Place
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns continuous x and y in the CRS of `target`, and the period of x."""
    xs, ys = source.grid @ (columns, rows)
    xs, ys = projected(xs, ys, source.crs, target.crs)
    period = get_x_period(target.crs or source.crs)
    if period and differ(source.crs, target.crs):
        xs = np.unwrap(xs.ravel(), period=period).reshape(xs.shape)
    return xs, ys, period
