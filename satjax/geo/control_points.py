"""Locates the pixels of rasters that have ground control points (GCPs) or RPCs in place of a transform."""

import math

import numpy as np
import rasterio
import rasterio.transform
import rasterio.warp

# Longitude and latitude of the nodes of a square lattice over the whole file: [rows, columns, 2], flattened.
ControlGrid = tuple[float, ...]

_PIXELS_PER_CELL = 128
_MAX_CELLS_PER_SIDE = 16
_MAX_FITTED_POINTS = 1000  # The spline's time is cubic in their count.
_EARTH_RADIUS = 6_371_000


def read_control_grid(dataset: rasterio.DatasetReader, south_up: bool) -> ControlGrid | None:
    """Returns None if `dataset` has a CRS and a transform, or if it has neither usable GCPs nor RPCs."""
    if dataset.crs and not dataset.transform.is_identity:
        return None
    points, points_crs = dataset.gcps
    rpcs = dataset.rpcs
    if not (points_crs or rpcs):
        return None
    node_count = 1 + min(math.ceil(max(dataset.shape) / _PIXELS_PER_CELL), _MAX_CELLS_PER_SIDE)
    rows, columns = np.indices((node_count, node_count)).reshape(2, -1) / (node_count - 1)
    rows = (1 - rows if south_up else rows) * dataset.height
    columns = columns * dataset.width
    if points and points_crs:
        table = np.array([(point.col, point.row, point.x, point.y) for point in points])
        coordinates = _fit_spline(table, points_crs, np.stack([columns, rows], 1))
    elif rpcs:
        heights = np.full(len(rows), rpcs.height_off)
        coordinates = np.transpose(rasterio.transform.xy(rpcs, rows, columns, heights, offset="ul"))
    else:
        return None
    if coordinates is None or not np.isfinite(coordinates).all():
        return None
    return tuple(coordinates.round(9).ravel().tolist())


def interpolate_control_grid(grid: ControlGrid, x_fractions: np.ndarray, y_fractions: np.ndarray) -> np.ndarray:
    """Returns longitudes and latitudes [points, 2] at the given fractions of the file's width and height."""
    node_count = math.isqrt(len(grid) // 2)
    nodes = _convert_to_vectors(np.reshape(grid, (node_count, node_count, 2)))
    row_weights, column_weights = (
        (1 - np.abs(fractions[:, None] * (node_count - 1) - np.arange(node_count))).clip(0)
        for fractions in (y_fractions, x_fractions)
    )
    return _convert_to_degrees(np.einsum("pr,pc,rcv->pv", row_weights, column_weights, nodes))


def measure_grid_distance(grid: ControlGrid, other_grid: ControlGrid) -> float:
    """Returns the largest distance in metres between corresponding nodes of the grids of two files of one size."""
    vectors, other_vectors = (_convert_to_vectors(np.reshape(nodes, (-1, 2))) for nodes in (grid, other_grid))
    return _EARTH_RADIUS * float(np.linalg.norm(vectors - other_vectors, axis=1).max())


def _fit_spline(table: np.ndarray, crs: rasterio.CRS, positions: np.ndarray) -> np.ndarray | None:
    """Returns degrees at the pixel `positions`, or None if the GCPs in `table` (column, row, x, y) define no surface.

    The thin-plate spline is fitted to unit vectors, which are continuous at the antimeridian and the poles.
    """
    from scipy.interpolate import RBFInterpolator  # Slow to import, and rarely needed.

    table = table[np.unique(table[:, :2], axis=0, return_index=True)[1]]
    table = table[np.random.default_rng(0).permutation(len(table))[:_MAX_FITTED_POINTS]]
    if np.linalg.matrix_rank(table[:, :2] - table[0, :2]) < 2:
        return None
    try:
        degrees = np.transpose(rasterio.warp.transform(crs, "EPSG:4326", table[:, 2], table[:, 3]))
    except rasterio._err.CPLE_BaseError:  # A local CRS, or coordinates outside of their CRS.
        return None
    if np.abs(degrees[:, 1]).max() > 90 or not np.ptp(degrees, axis=0).any():
        return None
    return _convert_to_degrees(RBFInterpolator(table[:, :2], _convert_to_vectors(degrees))(positions))


def _convert_to_vectors(degrees: np.ndarray) -> np.ndarray:
    longitudes, latitudes = np.moveaxis(np.radians(degrees), -1, 0)
    cosines = np.cos(latitudes)
    return np.stack([cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)], -1)


def _convert_to_degrees(vectors: np.ndarray) -> np.ndarray:
    xs, ys, zs = vectors.T
    return np.degrees(np.stack([np.arctan2(ys, xs), np.arctan2(zs, np.hypot(xs, ys))], 1))
