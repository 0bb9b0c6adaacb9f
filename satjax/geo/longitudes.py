"""Longitude wraparound. In a geographic or cylindrical CRS, x and x + period are the same location.

Coordinates are first made continuous, which may take them past 180 degrees. They are then compared with others at
each multiple of the period at which the two overlap.
"""

import functools
import math

import numpy as np
import shapely

# An edge this long, as a fraction of the period, crosses the antimeridian. A shorter one is straight, as in RFC 7946.
MIN_CROSSING_FRACTION = 0.75


@functools.cache
def get_x_period(crs: str) -> float:
    """Returns the length of 360 degrees of longitude in the x unit of `crs`, or 0 if x is not periodic."""
    if not crs:
        return 0.0
    import pyproj  # Most commands never need it.

    parsed_crs = pyproj.CRS.from_user_input(crs).to_2d()
    geographic_crs = parsed_crs.geodetic_crs
    if geographic_crs is None or not geographic_crs.is_geographic:
        return 0.0
    full_turn = round(math.tau / geographic_crs.axis_info[0].unit_conversion_factor, 6)
    if parsed_crs.is_geographic:
        return full_turn
    longitudes, latitudes = np.meshgrid(np.arange(-3, 4, 2) * full_turn / 8 + 1, [0, full_turn / 8])
    try:
        xs, ys = pyproj.Transformer.from_crs(geographic_crs, parsed_crs, always_xy=True).transform(
            longitudes, latitudes, errcheck=True
        )
    except pyproj.exceptions.ProjError:  # The projection does not cover the globe.
        return 0.0
    period = 4 * float(np.median(np.diff(xs)))
    is_cylindrical = period > 0 and np.allclose(ys, ys[:, :1]) and np.allclose(np.diff(xs) % period, period / 4)
    return period if is_cylindrical else 0.0


def wrap_x(xs: np.ndarray, center_x: float | np.ndarray, period: float) -> np.ndarray:
    """Returns the equivalents of `xs` that are nearest to `center_x`."""
    return xs - period * np.round((xs - center_x) / period) if period else xs


def list_wrap_offsets(xs: np.ndarray, target_xs: np.ndarray, period: float) -> list[float]:
    """Returns the multiples of `period` that, added to `xs`, make their range overlap that of `target_xs`.

    Returns [0] if `period` is 0.
    """
    if not period:
        return [0.0]
    first = math.ceil((np.min(target_xs) - np.max(xs)) / period)
    last = math.floor((np.max(target_xs) - np.min(xs)) / period)
    return [period * turn for turn in range(first, last + 1)]


def get_compact_offsets(xs: np.ndarray, period: float) -> np.ndarray:
    """Returns a multiple of `period` for each of `xs` that brings all together, east of the westernmost one.

    The offsets are 0 if the values span half of the globe or more, since no cut is then better than the present one.
    """
    offsets = period * np.round((xs[0] - xs) / period) if period else np.zeros(len(xs))
    compact_xs = xs + offsets
    return offsets - offsets[compact_xs.argmin()] if np.ptp(compact_xs) < period / 2 else np.zeros(len(xs))


def translate_x(geometries: np.ndarray, offset: float) -> np.ndarray:
    """Returns `geometries` with `offset` added to x."""
    return shapely.transform(geometries, lambda points: points + np.array([offset, 0])) if offset else geometries


def unwrap_ring(points: np.ndarray, period: float) -> np.ndarray:
    """Returns the closed ring `points` [count, 2] with continuous x. A ring around a pole is closed past that pole."""
    xs = np.unwrap(points[:, 0], period=period, discont=MIN_CROSSING_FRACTION * period)
    unwrapped_points = np.stack([xs, points[:, 1]], 1)
    if abs(xs[-1] - xs[0]) < period / 2:
        unwrapped_points[-1] = unwrapped_points[0]
        return unwrapped_points
    pole_y = math.copysign(max(period, np.abs(points[:, 1]).max()), points[:, 1].mean())
    return np.concatenate([unwrapped_points, [[xs[-1], pole_y], [xs[0], pole_y]], unwrapped_points[:1]])


def unwrap_geometries(geometries: np.ndarray, period: float) -> np.ndarray:
    """Returns `geometries` with continuous x in those that cross the antimeridian without being split there."""
    if not period:
        return geometries
    bounds = shapely.bounds(geometries)
    unwrapped = geometries.copy()
    for index in np.flatnonzero(bounds[:, 2] - bounds[:, 0] >= MIN_CROSSING_FRACTION * period):
        unwrapped[index] = _unwrap_geometry(geometries[index], period)
    return unwrapped


def clip_with_wrap(geometries: np.ndarray, bounds: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the parts of the valid `geometries` that lie within `bounds` at any multiple of `period`.

    Also returns the index in `geometries` of each part, in ascending order.
    """
    geometry_xs = shapely.bounds(geometries)[:, ::2]
    geometry_xs = geometry_xs[np.isfinite(geometry_xs)]
    offsets = list_wrap_offsets(geometry_xs, bounds[::2], period) if geometry_xs.size else []
    parts = np.empty((len(geometries), len(offsets)), object)
    for column, offset in enumerate(offsets):
        parts[:, column] = shapely.clip_by_rect(translate_x(geometries, offset), *bounds)
    indices, columns = np.nonzero(shapely.get_num_coordinates(parts))
    return parts[indices, columns], indices


def _unwrap_geometry(geometry: shapely.Geometry, period: float) -> shapely.Geometry:
    if hasattr(geometry, "geoms"):
        parts = [_unwrap_geometry(part, period) for part in geometry.geoms]
        return shapely.union_all(shapely.make_valid(parts, method="structure", keep_collapsed=False))
    if isinstance(geometry, shapely.Polygon) and not geometry.is_empty:
        shell, *holes = (_unwrap_area(shapely.get_coordinates(ring), period) for ring in shapely.get_rings(geometry))
        copies = [translate_x(hole, offset) for hole in holes for offset in (-period, 0, period)]
        return shell.difference(shapely.union_all(copies)) if copies else shell
    points = shapely.get_coordinates(geometry)
    if not _has_crossing(points, period):
        return geometry
    xs = np.unwrap(points[:, 0], period=period, discont=MIN_CROSSING_FRACTION * period)
    return shapely.linestrings(xs, points[:, 1])


def _unwrap_area(points: np.ndarray, period: float) -> shapely.Geometry:
    polygon = shapely.Polygon(unwrap_ring(points, period) if _has_crossing(points, period) else points)
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def _has_crossing(points: np.ndarray, period: float) -> bool:
    """Returns whether an edge crosses the antimeridian. One from -180 to 180 degrees spans the globe instead."""
    edge_fractions = np.abs(np.diff(points[:, 0])) / period
    return bool(((edge_fractions >= MIN_CROSSING_FRACTION) & (edge_fractions < 1 - 1e-9)).any())
