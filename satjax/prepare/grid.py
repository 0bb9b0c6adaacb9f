"""The grid of a stack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyproj
import rasterio
import shapely

from satjax.errors import UserError
from satjax.geo.clouds import Cloud
from satjax.geo.gsd import grid_gsd
from satjax.geo.longitudes import get_compact_offsets, get_x_period
from satjax.geo.mosaic import LARGEST_SIDE
from satjax.geo.places import Place, differ, moved, projected, ring
from satjax.geo.raster import Raster
from satjax.geo.vertical_crs import get_horizontal_crs


class Grid(NamedTuple):
    place: Place
    height: int
    width: int

    @property
    def gsd(self) -> float:
        return _gsd(self.place, self.height, self.width)

    @classmethod
    def around(cls, place: Place, outlines: np.ndarray) -> "Grid":
        """On the pixels of `place`, in which the outlines are given."""
        left, top, right, bottom = shapely.total_bounds(outlines)
        if not max(right - left, bottom - top) <= LARGEST_SIDE:
            raise UserError(
                f"The stack would be {max(right - left, bottom - top):,.0f} pixels across, and the most is "
                f"{LARGEST_SIDE:,}. Stack it in parts, or check the files' CRSs."
            )
        top, left = math.floor(top + 0.02), math.floor(left + 0.02)
        return cls(
            place.shifted(top, left), max(math.ceil(bottom - 0.02) - top, 1), max(math.ceil(right - 0.02) - left, 1)
        )


def create_raster_grid(georeference: Place, rasters: Sequence[Raster]) -> tuple[Grid, float]:
    """Returns the grid on the pixels of `georeference` that holds `rasters`, and the fraction of it that they cover."""
    sources = [
        (header.place._replace(crs=get_horizontal_crs(header.place.crs)), header.height, header.width)
        for header in (raster.header for raster in rasters)
        if header.place
    ]
    if period := get_x_period(georeference.crs):
        # `moved` takes the longitudes nearest to the origin, so the origin has to be amid the rasters.
        centers = [
            s.grid @ (width / 2, height / 2) for s, height, width in sources if not differ(s.crs, georeference.crs)
        ]
        xs = np.array(centers)[:, 0]
        xs += get_compact_offsets(xs, period)
        column, row = ~georeference.grid @ ((xs.min() + xs.max()) / 2, georeference.y)
        georeference = georeference.shifted(round(row), round(column))
    rings = []
    for source, height, width in sources:
        columns, rows = ring(0, 0, height, width)
        rings.append(moved(columns, rows, source, georeference))
    outlines = shapely.polygons(np.transpose(rings, (0, 2, 1)))
    grid = Grid.around(georeference, outlines)
    return grid, float(shapely.area(outlines).sum()) / (grid.height * grid.width)


def at_resolution(place: Place, metres: float) -> Place:
    """In a CRS whose unit is a true length on the ground, the step is the round number that was asked for."""
    crs, step = pyproj.CRS.from_wkt(place.crs), abs(place.grid.determinant) ** 0.5
    nominal, true = step * crs.axis_info[0].unit_conversion_factor, _gsd(place, 0, 0)
    factor = metres / (nominal if crs.is_projected and abs(nominal / true - 1) < 0.01 else true)
    return Place.of(place.crs, place.grid @ rasterio.Affine.scale(factor))


def place_for_points(clouds: Sequence[Cloud], metres: float) -> Place:
    """North up in the first file's CRS, or for degrees in its UTM zone, with corners on multiples of the step."""
    crs, (x, y) = pyproj.CRS.from_wkt(clouds[0].crs), np.array(clouds[0].bounds[:2])[:, None]
    if crs.is_geographic:
        crs = pyproj.CRS.from_epsg((32601 if y[0] >= 0 else 32701) + int((x[0] + 180) // 6) % 60)
        x, y = projected(x, y, clouds[0].crs, crs.to_wkt())
    step = at_resolution(Place(crs.to_wkt(), (1, 0, 0, -1), x[0], y[0]), metres).steps[0]
    return Place(crs.to_wkt(), (step, 0, 0, -step), round(x[0] / step) * step, round(y[0] / step) * step)


def _gsd(place: Place, height: int, width: int) -> float:
    if not (steps := grid_gsd(rasterio.CRS.from_wkt(place.crs), place.grid, height, width)):
        raise UserError(
            f"The coordinates {place.x:.8g}, {place.y:.8g} lie outside their CRS. Give --image-crs or --lidar-crs."
        )
    return math.sqrt(steps[0] * steps[1])
