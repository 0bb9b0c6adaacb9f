"""The ground that rasters cover, in one frame, and which of them share any."""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from satjax.errors import UserError
from satjax.geo.control_points import interpolate_control_grid
from satjax.geo.dataset_paths import hash_file, list_files, split_subdataset
from satjax.geo.longitudes import (
    clip_with_wrap,
    get_compact_offsets,
    get_x_period,
    list_wrap_offsets,
    translate_x,
    unwrap_ring,
    wrap_x,
)
from satjax.geo.places import Place, differ, is_geographic, projected, ring
from satjax.geo.raster import Raster
from satjax.messages import counted

_INSET = 0.25  # Pixels. Tiles that only adjoin then do not touch.
_EARTH_RADIUS = 6_378_137
_MERCATOR_PERIOD = 2 * np.pi * _EARTH_RADIUS
_STRAIGHT_UP_TO_METRES = 2000
_CURVED_EDGE_POINT_COUNT = 16
_POLAR_LATITUDE = 85  # Beyond it, Mercator's scale changes too fast.
_MAX_OPPOSITE_LATITUDE = 60  # How far a polar stereographic frame may extend into the other hemisphere.


class Footprints(NamedTuple):
    """A file without georeferencing lies far from all else, and shares that spot only with its own copies."""

    shapes: np.ndarray  # Polygons.
    corners: np.ndarray  # [rasters, 3, 2]: top left, top right and bottom left.
    pixel: np.ndarray  # A pixel's side, in the frame's units.
    metre: np.ndarray  # A metre in those units. Without a GSD it is a pixel.
    placed: np.ndarray  # Whether each is georeferenced.
    period: float  # Of x in the frame, or 0.
    is_quadrilateral: np.ndarray  # False where the frame cuts a footprint open, as Mercator does around a pole.

    @classmethod
    def of(cls, rasters: Sequence[Raster]) -> "Footprints":
        crs_list = sorted({raster.header.place.crs for raster in rasters if raster.header.place} - {""})
        has_one_crs = not any(differ(crs_list[0], crs) for crs in crs_list)
        has_control_grid = any(raster.header.control_grid for raster in rasters)
        is_planar = has_one_crs and not has_control_grid and not any(map(is_geographic, crs_list))
        default_crs = crs_list[0] if crs_list and has_one_crs else ""
        placed = np.array(
            [
                bool(header.control_grid or (header.place and (header.place.crs or default_crs or is_planar)))
                for header in (raster.header for raster in rasters)
            ]
        )
        placed_rasters = [raster for raster, is_placed in zip(rasters, placed, strict=True) if is_placed]
        unplaced_rasters = [raster for raster, is_placed in zip(rasters, placed, strict=True) if not is_placed]
        sizes = np.array([(raster.header.width, raster.header.height) for raster in rasters], float)
        gsds = np.array([raster.mean_gsd or np.nan for raster in rasters])
        is_curved = not is_planar and (sizes.max(1) * gsds > _STRAIGHT_UP_TO_METRES).any()
        count = _CURVED_EDGE_POINT_COUNT if is_curved else 1
        points = _INSET + ring(0, 0, 1, 1, count).T * (sizes[:, None] - 2 * _INSET)
        points[~placed] = _apply_transforms(_spots(unplaced_rasters), points[~placed])
        if is_planar:
            points[placed] = _apply_transforms([raster.header.place for raster in placed_rasters], points[placed])
            period = get_x_period(default_crs)
        else:
            degrees = _get_degrees(placed_rasters, points[placed], default_crs)
            points[placed], period = _project_conformally(placed_rasters, degrees)
        if period:
            points[placed, :, 0] += get_compact_offsets(points[placed, :, 0].mean(1), period)[:, None]
        shapes = shapely.polygons(points)
        encloses_pole = placed & (not is_planar and period > 0) & _encloses_pole(points[..., 0], _MERCATOR_PERIOD)
        for index in np.flatnonzero(encloses_pole):
            shapes[index] = shapely.Polygon(unwrap_ring(shapely.get_coordinates(shapes[index]), period))
        pixel = np.sqrt(shapely.area(shapes) / (sizes - 2 * _INSET).prod(1))
        corners = points[:, [0, count, 3 * count]]
        return cls(shapes, corners, pixel, pixel / np.nan_to_num(gsds, nan=1), placed, period, ~encloses_pole)

    def near(self, these: np.ndarray, others: np.ndarray, metres: float = 0) -> np.ndarray:
        """[2, pairs]: the numbers, among `these` and `others`, of rasters that overlap or lie within `metres`."""
        tree = shapely.STRtree(self.shapes[others])

        def find_pairs(indices: np.ndarray, offset: float) -> np.ndarray:
            shapes = translate_x(self.shapes[indices], offset)
            matches = tree.query(shapes, "dwithin", distance=metres * self.metre[indices])
            return np.stack([indices[matches[0]], others[matches[1]]])

        pairs = find_pairs(these, 0)
        placed_indices = these[self.placed[these]]
        offsets = self._list_offsets(placed_indices, others[self.placed[others]], metres)
        wrapped_pairs = [find_pairs(placed_indices, offset) for offset in offsets if offset]
        return np.unique(np.hstack([pairs, *wrapped_pairs]), axis=1) if wrapped_pairs else pairs

    def get_neighbor_shapes(self, index: int, neighbors: list[int], metres: float) -> np.ndarray:
        """Returns the shapes of `neighbors` at each multiple of the period within `metres` of raster `index`."""
        offsets = self._list_offsets(np.array([index]), np.array(neighbors), metres) if self.placed[index] else []
        return np.concatenate([translate_x(self.shapes[neighbors], -offset) for offset in sorted({0, *offsets})])

    def _list_offsets(self, indices: np.ndarray, other_indices: np.ndarray, metres: float) -> list[float]:
        if not (self.period and indices.size and other_indices.size):
            return []
        margin = metres * self.metre[indices].max()
        xs = shapely.total_bounds(self.shapes[indices])[::2] + np.array([-margin, margin])
        return list_wrap_offsets(xs, shapely.total_bounds(self.shapes[other_indices])[::2], self.period)


def shared_ground(these: Sequence[Raster], others: Sequence[Raster]) -> np.ndarray:
    """[2, pairs]: places in the two lists."""
    ground, first = Footprints.of([*these, *others]), len(these)
    return ground.near(np.arange(first), first + np.arange(len(others))) - [[0], [first]]


def check_located(rasters: Sequence[Raster]) -> None:
    """Raises `UserError` unless an audit can compare the positions of all `rasters`.

    Files that all have a transform but no CRS are on one local grid.
    """
    unlocated_headers = [raster.header for raster in rasters if not _is_on_earth(raster)]
    if len(unlocated_headers) == len(rasters):
        unlocated_headers = [header for header in unlocated_headers if not header.place]
    if unlocated_headers:
        header = unlocated_headers[0]
        raise UserError(
            f"The audit cannot locate {len(unlocated_headers):,} of {counted(len(rasters), 'file')}, so it cannot rule "
            f"out shared ground: {header.path} has no {'CRS' if header.place else 'georeferencing'}. Georeference such "
            "files, or pass --allow-unlocated to check them for exact copies only."
        )


def get_center_coordinates(rasters: Sequence[Raster]) -> np.ndarray:
    """Returns the longitude (-180 to 180) and latitude [rasters, 2] of each center, or NaN where it is unknown."""
    centers = np.array([[(raster.header.width / 2, raster.header.height / 2)] for raster in rasters])
    longitudes, latitudes = _get_degrees(rasters, centers, "")[:, 0].T
    return np.stack([wrap_x(longitudes, 0, 360), latitudes], 1)


def get_geographic_footprint(raster: Raster) -> shapely.Geometry | None:
    """Returns the outline of `raster` in longitudes from -180 to 180, split at the antimeridian. None if unknown."""
    if not _is_on_earth(raster):
        return None
    height, width = raster.header.height, raster.header.width
    is_curved = max(height, width) * (raster.mean_gsd or 0) > _STRAIGHT_UP_TO_METRES
    outline = ring(0, 0, height, width, _CURVED_EDGE_POINT_COUNT if is_curved else 1).T
    (degrees,) = _get_degrees([raster], outline[None], "")
    degrees[:, 0] = np.unwrap(degrees[:, 0], period=360)
    footprint = shapely.Polygon(unwrap_ring(np.concatenate([degrees, degrees[:1]]), 360))
    if np.abs(footprint.bounds).max() > 180:
        footprint = shapely.union_all(clip_with_wrap(np.array([footprint]), np.array([-180, -90, 180, 90]), 360)[0])
    return shapely.orient_polygons(footprint)


def _is_on_earth(raster: Raster) -> bool:
    header = raster.header
    return bool(header.control_grid or (header.place and header.place.crs))


def _apply_transforms(georeferences: Sequence[Any], positions: np.ndarray) -> np.ndarray:
    """Converts the pixel `positions` [rasters, points, 2] with the `Place` of each raster in `georeferences`."""
    steps = np.reshape([georeference.steps for georeference in georeferences], (-1, 2, 2))
    origins = np.reshape([georeference[2:] for georeference in georeferences], (-1, 1, 2))
    return positions @ steps.swapaxes(1, 2) + origins


def _get_degrees(rasters: Sequence[Raster], positions: np.ndarray, default_crs: str) -> np.ndarray:
    """Converts the pixel `positions` [rasters, points, 2] to longitudes and latitudes, or to NaN without a CRS."""
    degrees = np.full(positions.shape, np.nan)
    indices_by_crs = collections.defaultdict(list)
    for index, raster in enumerate(rasters):
        header = raster.header
        if header.control_grid:
            file_size = raster.file.header.width, raster.file.header.height
            fractions = (positions[index] + raster.corner[::-1]) / file_size
            degrees[index] = interpolate_control_grid(header.control_grid, *fractions.T)
        elif header.place and (crs := header.place.crs or default_crs):
            indices_by_crs[crs].append(index)
    for crs, indices in indices_by_crs.items():
        points = _apply_transforms([rasters[index].header.place for index in indices], positions[indices])
        degrees[indices] = np.stack(projected(points[..., 0], points[..., 1], crs, "EPSG:4326"), -1)
    return degrees


def _project_conformally(rasters: Sequence[Raster], degrees: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the rings `degrees` in a frame in which a buffer stays round, and the period of its x.

    The frame is Mercator, in which each ring is continuous, or polar stereographic for data near one pole.
    """
    longitudes = np.unwrap(np.radians(degrees[..., 0]))
    latitudes = degrees[..., 1]
    is_near_pole = (np.abs(latitudes) > _POLAR_LATITUDE).any(1) | _encloses_pole(longitudes, 2 * np.pi)
    for index in np.flatnonzero(is_near_pole).tolist():
        georeference = rasters[index].header.place
        if georeference and is_geographic(georeference.crs):
            continue  # Its edges are straight in Mercator.
        hemisphere = np.sign(latitudes[index].mean())
        if (hemisphere * latitudes).min() > -_MAX_OPPOSITE_LATITUDE:
            radii = 2 * _EARTH_RADIUS * np.tan(np.radians(90 - hemisphere * latitudes) / 2)
            return np.stack([radii * np.sin(longitudes), -hemisphere * radii * np.cos(longitudes)], -1), 0
    ys = np.arcsinh(np.tan(np.radians(latitudes).clip(-1.57, 1.57)))
    return _EARTH_RADIUS * np.stack([longitudes, ys], -1), _MERCATOR_PERIOD


def _encloses_pole(xs: np.ndarray, period: float) -> np.ndarray:
    """Returns whether each open ring of continuous `xs` [rings, points] goes around the globe."""
    return np.abs(xs[:, -1] - xs[:, 0]) > period / 2


def _spots(rasters: list[Raster]) -> list[Place]:
    files = {raster.header.path: raster for raster in rasters}
    alike = collections.Counter((raster.header.stamp[0], raster.header.checksum) for raster in files.values())

    def content(path: str, raster: Raster) -> str:
        header = raster.header
        if alike[header.stamp[0], header.checksum] == 1 or (
            raster.reader and not (header.stamp[0] and header.checksum)
        ):
            return path
        if raster.reader:
            return hashlib.sha256(raster.reader(header)[0].tobytes()).hexdigest()
        _, main_file, subdataset = split_subdataset(path)
        return subdataset + "".join(map(hash_file, list_files(main_file)))

    numbers: dict[str, int] = {}
    spots = {
        path: divmod(numbers.setdefault(content(path, raster), len(numbers)), 1000) for path, raster in files.items()
    }
    return [
        Place(
            "",
            (1, 0, 0, -1),
            1e9 + 1e6 * spots[r.header.path][1] + r.corner[1],
            1e6 * spots[r.header.path][0] - r.corner[0],
        )
        for r in rasters
    ]
