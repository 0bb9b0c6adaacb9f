"""The true ground size of a raster's pixels."""

import numpy as np
import rasterio
import rasterio.transform
import rasterio.warp
from rasterio.crs import CRS

_EARTH_CENTRED = CRS.from_epsg(4978)
_WGS84 = CRS.from_epsg(4326)
# Enough for the terrain's displacement of single points to average out, yet local in a scene's dense grid.
_CONTROL_POINTS = 50


def ground_gsd(dataset: rasterio.DatasetReader) -> tuple[float, float] | None:
    """Metres on the WGS 84 ellipsoid of one column step and one row step, at the image's centre.

    Measuring on the globe handles feet, degrees, rotation and Web Mercator's stretch alike. None if the file
    does not say: a world file alone gives a step, but no unit.
    """
    cells = _central_cells(dataset.height, dataset.width)
    points, points_crs = dataset.gcps
    if dataset.crs and not dataset.transform.is_identity:
        return grid_gsd(dataset.crs, dataset.transform, dataset.height, dataset.width)
    if points and points_crs:
        table = np.array([(point.col, point.row, point.x, point.y) for point in points])
        table = table[np.argsort(np.linalg.norm(table[:, :2] - cells[0], axis=1))[:_CONTROL_POINTS]]
        crs, cells, xs, ys = points_crs, table[:, :2], table[:, 2], table[:, 3]
    elif dataset.rpcs:
        heights = [dataset.rpcs.height_off] * 3
        crs, (xs, ys) = _WGS84, rasterio.transform.xy(dataset.rpcs, cells[:, 1], cells[:, 0], heights)
    else:
        return None
    return _steps(crs, cells, xs, ys)


def grid_gsd(crs: CRS, grid: rasterio.Affine, height: int, width: int) -> tuple[float, float] | None:
    cells = _central_cells(height, width)
    xs, ys = rasterio.transform.xy(grid, cells[:, 1], cells[:, 0])
    return _steps(crs, cells, xs, ys)


def _central_cells(height: int, width: int) -> np.ndarray:
    return np.array([width, height]) / 2 + np.array([[0, 0], [1, 0], [0, 1]])


def _steps(crs: CRS, cells: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> tuple[float, float] | None:
    places = _metres(crs, xs, ys)
    if not np.isfinite(places).all():
        return None
    slopes, _, rank, _ = np.linalg.lstsq(cells - cells.mean(0), places - places.mean(0))
    column_step, row_step = (float(f"{step:.6g}") for step in np.linalg.norm(slopes, axis=1))
    return (column_step, row_step) if rank == 2 and column_step and row_step else None


def _metres(crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Cartesian positions, one row a point. NaN if the coordinates lie outside their own CRS."""
    if not (crs.is_geographic or crs.is_projected):  # A local grid is flat, and has only a unit.
        return np.transpose([xs, ys]) * crs.units_factor[1]
    try:
        return np.transpose(rasterio.warp.transform(crs, _EARTH_CENTRED, xs, ys, np.zeros(len(xs))))
    except rasterio._err.CPLE_BaseError:
        return np.array(np.nan)
