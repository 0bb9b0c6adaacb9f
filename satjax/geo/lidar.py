"""Heights on a grid from any number of point clouds.

Each file is decoded once, when a window first needs it, into squares on the disk. They go when no window is left that
needs them. A window takes the points of all files around it, so where one file ends makes no difference.
"""

import dataclasses
import functools
import itertools
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyproj
import rasterio.features
import shapely

from satjax.errors import UserError
from satjax.geo.clouds import READ_ERRORS, Cloud
from satjax.geo.height_offsets import SEAM_WIDTH_METRES, find_seam_offset
from satjax.geo.longitudes import get_x_period, wrap_x
from satjax.geo.ndsm import Scales, select_points_in_voids, top_heights
from satjax.geo.places import Box, Place, ring
from satjax.geo.point_classes import DROPPED, GROUND, KIND_BY_CLASS, OBJECT, WATER
from satjax.geo.voids import find_water_surface
from satjax.messages import first_line

# In metres: the most ground computed at once, the margin around it, and the reach and spacing of ground beyond that.
_LARGEST_PART, _MARGIN, _FAR, _FAR_SPACING = 256, 12, 250, 8
_SAMPLED_POINTS = 1_000_000
_RECORD = np.dtype([("place", np.float32, 3), ("kind", np.uint8)])


class Heights(NamedTuple):
    metres: np.ndarray  # NaN where they are not known.
    gaps: np.ndarray  # Where they are known without a point nearby: on water, and in small voids.
    skipped: dict[str, str]  # Files, with the reason.


class _Decoded(NamedTuple):
    outline: shapely.Geometry  # The convex hull of its points.
    far_ground: np.ndarray
    far_water: np.ndarray
    spacing: float  # In metres.
    remark: str | None


@dataclasses.dataclass
class _File:
    cloud: Cloud
    folder: Path
    box: shapely.Geometry
    uses: int = 0
    decoded: _Decoded | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class Lidar:
    """`pixel` is in metres. Points of `fallback_kinds` count only in voids. Safe to share between threads."""

    def __init__(
        self,
        clouds: Sequence[Cloud],
        place: Place,
        pixel: float,
        object_kinds: Sequence[int] = (OBJECT,),
        fallback_kinds: Sequence[int] = (),
    ):
        self._clouds, self._place, self._pixel = clouds, place, pixel
        self._object_kinds, self._fallback_kinds = object_kinds, fallback_kinds
        corners = np.array([self._to_pixels(cloud)(*_around(cloud.bounds)) for cloud in clouds])
        if not (is_finite := np.isfinite(corners).all((1, 2))).all():
            raise UserError(
                f"{clouds[is_finite.argmin()].path} lies outside the stack's CRS. Check its own, or --lidar-crs."
            )
        self.boxes = shapely.box(*corners.min(2).T, *corners.max(2).T)
        self._tree, self._margin, self._far = shapely.STRtree(self.boxes), _MARGIN / pixel, (_FAR + _MARGIN) / pixel
        self._part = int(np.clip(_LARGEST_PART / pixel, 1, 1024))
        self._square = max(self._part // 2, 8)
        self._files: list[_File] = []

    def reaches(self, box: Box) -> bool:
        return bool(self._tree.query(_grown(box, self._margin)).size)

    def list_needed_clouds(self, shape: tuple[int, ...]) -> list[Cloud]:
        """Returns the clouds that heights on a grid of `shape` depend on; none unless one overlaps the grid."""
        box = 0, 0, shape[0], shape[1]
        if not self._tree.query(_grown(box, 0)).size:
            return []
        return [self._clouds[index] for index in sorted(self._tree.query(_grown(box, self._far)))]

    def plan(self, windows: Iterable[Box], scratch: Path) -> None:
        """Tells it which windows will be read, each once."""
        self._files = [
            _File(cloud, scratch / str(n), box)
            for n, (cloud, box) in enumerate(zip(self._clouds, self.boxes, strict=True))
        ]
        for file in (file for box in windows for file in self._near(box, self._far)):
            file.uses += 1

    def read(self, box: Box) -> Heights:
        top, left, height, width = box
        files, metres, gaps = self._near(box, self._far), np.full(box[2:], np.nan, np.float32), np.zeros(box[2:], bool)
        decoded = list(map(self._decoded, files))
        outlines = [own.outline for own in decoded if not own.outline.is_empty]
        gap_radius = max(Scales.of(max(content.spacing for content in decoded), self._pixel).gap, 1)
        # The hull keeps a lake between two files, and the boxes leave out a file that is missing.
        boxes = shapely.union_all(shapely.buffer(shapely.envelope(outlines), gap_radius, join_style="mitre"))
        covered = shapely.convex_hull(shapely.union_all(outlines)).buffer(gap_radius / 2).intersection(boxes)
        for row, column in itertools.product(range(0, height, self._part), range(0, width, self._part)):
            part = top + row, left + column, min(self._part, height - row), min(self._part, width - column)
            if covered.intersects(_grown(part, 0)):
                grid, inside = (
                    rasterio.Affine.translation(part[1], part[0]),
                    np.s_[row : row + part[2], column : column + part[3]],
                )
                known = rasterio.features.geometry_mask([covered], part[2:], grid, invert=True)
                heights, empty = self._heights(part)
                if (known & empty).any() and not (water := self._find_water(part)).is_empty:
                    heights[empty & rasterio.features.geometry_mask([water], part[2:], grid, invert=True)] = 0
                metres[inside] = np.where(known, heights, np.nan)
                gaps[inside] = empty & np.isfinite(metres[inside])
        for file in files:
            with file.lock:
                file.uses -= 1
                if not file.uses:
                    shutil.rmtree(file.folder)
                    file.decoded = None
        return Heights(
            metres, gaps, {f.cloud.path: own.remark for f, own in zip(files, decoded, strict=True) if own.remark}
        )

    def _near(self, box: Box, reach: float) -> list[_File]:
        return [self._files[number] for number in sorted(self._tree.query(_grown(box, reach)))]

    def _find_water(self, box: Box) -> shapely.Geometry:
        contents = list(map(self._decoded, self._near(box, self._far)))
        spacing = _FAR_SPACING / self._pixel

        def select_points(point_sets: list[np.ndarray]) -> np.ndarray:
            points = np.hstack(point_sets)
            return _lowest(points[:, shapely.contains_xy(_grown(box, self._far), *points[:2])], spacing, np.zeros(2))

        water = select_points([content.far_water for content in contents])
        land = select_points([content.far_ground for content in contents])
        return find_water_surface(water, land, spacing, _FAR / self._pixel / 2)

    def _check_seams(self, ground_by_file: list[tuple[_File, np.ndarray]], origin: np.ndarray) -> None:
        """Raises `UserError` at a step in the ground between two files that do not both declare a vertical datum."""
        for (first_file, first_ground), (second_file, second_ground) in itertools.combinations(ground_by_file, 2):
            if first_file.cloud.vertical_crs and second_file.cloud.vertical_crs:
                continue
            bounds = shapely.bounds([first_file.box, second_file.box]) - np.tile(origin, 2)
            left, top = bounds[:, :2].max(0) - SEAM_WIDTH_METRES / self._pixel
            right, bottom = bounds[:, 2:].min(0) + SEAM_WIDTH_METRES / self._pixel
            first_seam, second_seam = (
                points[:, (points[0] > left) & (points[0] < right) & (points[1] > top) & (points[1] < bottom)]
                * [[self._pixel], [self._pixel], [1]]
                for points in (first_ground, second_ground)
            )
            if offset := find_seam_offset(first_seam, second_seam):
                raise UserError(
                    f"The ground in {second_file.cloud.path} is offset by {offset:+.1f} m from that in "
                    f"{first_file.cloud.path} where they meet, so their vertical datums or units differ. Convert them "
                    "to one datum. If the step is real, declare the datum, as in --lidar-crs EPSG:2154+5720."
                )

    def _heights(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        files = self._near(box, self._far)
        decoded = list(map(self._decoded, files))
        spacings = [own.spacing for own in decoded if own.outline.intersects(_grown(box, 0))]
        scales = Scales.of(max(spacings or [own.spacing for own in decoded], default=0), self._pixel)
        margin = int(max(self._margin, 2 * scales.gap + scales.pit, scales.max_void_size + scales.gap + 1))
        # The ground's cells keep to the grid, so that neighbouring windows average the same points.
        first = (np.array(box[1::-1]) - margin) // scales.ground * scales.ground
        size = np.add(box[1::-1], box[:1:-1]) + margin - first
        ground_by_file, object_sets, fallback_sets = [], [np.zeros((3, 0))], [np.zeros((3, 0))]
        for file, content in zip(files, decoded, strict=True):
            ground_sets = []
            for points, kinds in self._stored(file, first, size) if not content.outline.is_empty else ():
                ground_sets.append(points[:, kinds <= WATER])
                object_sets.append(points[:, np.isin(kinds, self._object_kinds, kind="sort")])
                fallback_sets.append(points[:, np.isin(kinds, self._fallback_kinds, kind="sort")])
            if ground_sets:
                ground_by_file.append((file, np.hstack(ground_sets)))
        self._check_seams(ground_by_file, first)
        ground = np.hstack([np.zeros((3, 0)), *(points for _, points in ground_by_file)])
        far = np.hstack([np.zeros((3, 0)), *(own.far_ground for own in decoded)]) - np.append(first, 0)[:, None]
        beyond = np.maximum(-far[:2], far[:2] - size[:, None]).max(0)
        far = _lowest(far[:, (beyond > 0) & (beyond < self._far - margin)], _FAR_SPACING / self._pixel, first)
        shape = int(size[1]), int(size[0])
        object_sets.append(select_points_in_voids(np.hstack(fallback_sets), [ground, *object_sets], shape, scales))
        both = top_heights(ground, np.hstack(object_sets), far, shape, scales)
        left, top = box[1::-1] - first
        heights, gaps = (each[top : top + box[2], left : left + box[3]] for each in both)
        return heights, gaps

    def _stored(self, file: _File, first: np.ndarray, size: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A file's points [3, n] in a window, counted from its corner, and their kinds."""
        spans = (
            range(start // self._square, (start + side) // self._square + 1)
            for start, side in zip(first, size, strict=True)
        )
        for square in itertools.product(*spans):
            if (path := file.folder / "{}_{}".format(*square)).exists():
                records, shift = np.fromfile(path, _RECORD), np.multiply(square, self._square) - first
                columns, rows = (records["place"][:, axis] + np.float64(shift[axis]) for axis in (0, 1))
                kept = np.flatnonzero((columns >= 0) & (columns < size[0]) & (rows >= 0) & (rows < size[1]))
                yield np.stack([columns[kept], rows[kept], records["place"][kept, 2]]), records["kind"][kept]

    def _decoded(self, file: _File) -> _Decoded:
        with file.lock:
            if not file.decoded:
                shutil.rmtree(file.folder, ignore_errors=True)
                file.folder.mkdir(parents=True)
                file.decoded = self._decode(file)
            return file.decoded

    def _decode(self, file: _File) -> _Decoded:
        to_pixels, counts, chunks = self._to_pixels(file.cloud), np.zeros(256, int), file.cloud.chunks()
        hulls, far, (left, top, right, bottom) = [], [np.zeros((3, 0))], file.box.buffer(self._margin).bounds
        far_water = [np.zeros((3, 0))]
        cells, thinning = [], max(file.cloud.count // _SAMPLED_POINTS, 1)
        while True:
            try:
                points = next(chunks, None)
            except READ_ERRORS as error:  # Of this file alone. A full disk must stop the run.
                return _unusable(f"It cannot be read ({first_line(error)}). Copy it again.")
            if points is None:
                break
            counts += np.bincount(points.classes, minlength=256)
            kinds = KIND_BY_CLASS[points.classes]
            places = np.stack([*to_pixels(points.x, points.y), points.z]).compress(kinds != DROPPED, 1)
            if places.size:
                if (places[:2].min(1) < (left, top)).any() or not (places[:2].max(1) <= (right, bottom)).all():
                    return _unusable("Its points lie outside the bounds in its header. Repair the header.")
                kinds = kinds[kinds != DROPPED]
                self._store(file.folder, places, kinds)
                cells.append(np.floor(places[:2, ::thinning] * self._pixel / _FAR_SPACING).T @ [1, 2**24])
                hulls.append(_hull(places))
                for point_sets, is_selected in ((far, kinds <= WATER), (far_water, kinds == WATER)):
                    point_sets.append(_lowest(places.compress(is_selected, 1), _FAR_SPACING / self._pixel, np.zeros(2)))
        kind_counts = np.bincount(KIND_BY_CLASS, counts)
        if not kind_counts[[GROUND, WATER, OBJECT]].any():
            return _unusable("It has no ground points (class 2), so its pixels are masked. Classify it first.")
        outline = shapely.convex_hull(shapely.union_all(hulls))
        remark = None
        if not kind_counts[GROUND]:
            remark = "It has no ground points (class 2). Heights are from water or its neighbours' ground."
        # Where there are points, so that water and the file's shape do not count as sparseness.
        usual = np.median(np.unique(np.concatenate(cells), return_counts=True)[1])
        area, count = (
            (_FAR_SPACING**2, usual * thinning) if usual > 3 else (outline.area * self._pixel**2, counts.sum())
        )
        return _Decoded(outline, np.hstack(far), np.hstack(far_water), float(area / count) ** 0.5, remark)

    def _store(self, folder: Path, places: np.ndarray, kinds: np.ndarray) -> None:
        """Positions count from their square's corner, which float32 holds to a ten-thousandth of a pixel."""
        squares = np.floor(places[:2] / self._square)
        records = np.empty(len(kinds), _RECORD)
        records["kind"] = kinds
        for axis, values in enumerate([*(places[:2] - squares * self._square), places[2]]):
            records["place"][:, axis] = values
        columns, rows = (squares - squares.min(1, keepdims=True)).astype(int)
        numbers = rows * (columns.max() + 1) + columns
        order = np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            with (folder / "{}_{}".format(*squares[:, own[0]].astype(int))).open("ab") as file:
                file.write(records.view(f"V{_RECORD.itemsize}")[own].tobytes())

    def _to_pixels(self, cloud: Cloud) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
        inverse, points = ~self._place.grid, _around(cloud.bounds)
        convert = _transformer(cloud.crs, self._place.crs).transform
        # Two spellings of one CRS need no conversion.
        is_same_crs = np.abs(np.subtract(inverse @ convert(*points), inverse @ points)).max() < 0.01
        period = get_x_period(self._place.crs)

        def convert_to_pixels(xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            xs, ys = (xs, ys) if is_same_crs else convert(xs, ys)
            return inverse @ (wrap_x(xs, self._place.x, period), ys)

        return convert_to_pixels


@functools.cache
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def _unusable(reason: str) -> _Decoded:
    return _Decoded(shapely.Polygon(), np.zeros((3, 0)), np.zeros((3, 0)), 0, reason)


def _around(bounds: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    west, south, east, north = bounds
    xs, ys = ring(south, west, north - south, east - west)
    return xs, ys


def _grown(box: Box, reach: float) -> shapely.Geometry:
    top, left, height, width = box
    return shapely.box(left - reach, top - reach, left + width + reach, top + height + reach)


def _hull(places: np.ndarray) -> shapely.Geometry:
    """Of the pixels that hold points, from each row's first and last."""
    rows = np.floor(places[1]).astype(int)
    top, rows = rows.min(), rows - rows.min()
    firsts, lasts = np.full((2, rows.max() + 1), [[np.inf], [-np.inf]])
    np.minimum.at(firsts, rows, places[0])
    np.maximum.at(lasts, rows, places[0])
    used = np.flatnonzero(np.isfinite(firsts))
    ends = np.stack([np.floor(np.concatenate([firsts[used], lasts[used]])), np.tile(used + top, 2)], 1) + 0.5
    return shapely.convex_hull(shapely.multipoints(ends))


def _lowest(points: np.ndarray, side: float, origin: np.ndarray) -> np.ndarray:
    """The lowest point of each square of the grid, whatever the order that the points come in."""
    if not points.size:
        return points
    squares = np.floor((points[:2] + origin[:, None]) / side).astype(int)
    squares -= squares.min(1, keepdims=True)
    numbers = squares[1] * (squares[0].max() + 1) + squares[0]
    numbers = numbers if numbers.max() < 4 * len(numbers) else np.unique(numbers, return_inverse=True)[1]
    lowest = np.full(numbers.max() + 1, np.inf)
    np.minimum.at(lowest, numbers, points[2])
    tied = np.flatnonzero(points[2] == lowest[numbers])
    tied = tied[np.lexsort((points[0, tied], points[1, tied], numbers[tied]))]
    return points[:, tied[np.diff(numbers[tied], prepend=-1) > 0]]
