"""LAS, LAZ and COPC files: where their points lie, and in what units."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import lazrs
import numpy as np
import pyproj

from satjax.errors import UserError
from satjax.geo.dataset_paths import get_file_version
from satjax.geo.units import metres_in
from satjax.geo.vertical_crs import create_height_converter, get_vertical_crs
from satjax.messages import first_line

SUFFIXES = (".las", ".laz")
READ_ERRORS = (laspy.LaspyException, lazrs.LazrsError, OSError, ValueError)
_POINTS_AT_A_TIME = 1_000_000
_LAZ_CHUNK_POINTS, _MIN_SAMPLED_CHUNKS, _SAMPLED_FRACTION = 50_000, 5, 0.02
_DECODED_FIELDS = laspy.DecompressionSelection.base().decompress_classification().decompress_flags()
_LINEAR_UNIT_KEY, _VERTICAL_CRS_KEY, _VERTICAL_UNIT_KEY = 3076, 4096, 4099
_UNIT_CODES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}
_DEGREES_PAST_A_CRS = 2  # Countries do use a zone somewhat beyond its edges.


class Given(NamedTuple):
    """What the user says, which overrules the files. `fallback` is the images' CRS, for files that have none."""

    crs: str | None = None
    unit: str | None = None
    z_unit: str | None = None
    fallback: str = ""


class Points(NamedTuple):
    x: np.ndarray  # In the cloud's CRS.
    y: np.ndarray
    z: np.ndarray  # In metres.
    classes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Cloud:
    path: str
    stamp: tuple[int, int]
    count: int
    crs: str  # Horizontal, as WKT.
    bounds: tuple[float, ...]  # West, south, east and north, in that CRS.
    xy_factor: float  # From the stored coordinates to the CRS's own unit.
    z_factor: float  # To metres.
    notes: tuple[str, ...]
    declares_z_unit: bool = False
    vertical_crs: str = ""  # As `get_vertical_crs` returns it.
    target_vertical_crs: str = ""  # The datum that `chunks` converts heights to.

    @classmethod
    def open(cls, path: str, given: Given) -> "Cloud":
        with laspy.open(path) as file:
            header = file.header
        if not header.point_count:
            return cls(path, get_file_version(path), 0, "", (), 1, 1, ())
        keys = {key.id: key.value_offset for vlr in header.vlrs.get("GeoKeyDirectoryVlr") for key in vlr.geo_keys}
        declared, notes = _declared_crs(header), []
        if not (given.crs or declared or given.fallback):
            raise UserError(f"{path} has no CRS. Give it with --lidar-crs, such as EPSG:2154.")
        if not (given.crs or declared):
            notes.append("have no CRS, and are taken to have the images'")
        crs = parse_crs(given.crs, "--lidar-crs") if given.crs else declared or parse_crs(given.fallback, "")
        flat = crs.to_2d()
        own = None if flat.is_geographic else flat.axis_info[0].unit_conversion_factor
        # Unit keys overrule a CRS code: many surveys in feet name the metric form of their zone.
        keyed = None if given.crs else _UNIT_CODES.get(keys.get(_LINEAR_UNIT_KEY, 0))
        unit = own and (metres_in(given.unit, "--lidar-unit") if given.unit else keyed or own)
        vertical = _vertical_unit(crs, declared, keys)
        if not (vertical or given.z_unit) and unit != 1:
            notes.append(f"declare no unit of height, which is taken to be {unit or 1:.6g} m. If not, give --z-unit")
        factor = unit / own if unit and own else 1.0
        bounds = tuple((factor * np.concatenate([header.mins[:2], header.maxs[:2]])).tolist())
        if flat.is_geographic and max(map(abs, bounds)) > 360:
            raise UserError(
                f"The coordinates in {path} are not degrees, as {flat.name} has them. Give the right --lidar-crs."
            )
        if flat.is_geographic and bounds[2] - bounds[0] > 180:
            bounds = _measure_bounds_across_antimeridian(path, bounds)
        if not (given.crs or given.unit):
            _check_area(path, flat, bounds)
        z_factor = vertical or unit or 1.0
        candidate_crss = (crs, declared, _parse_vertical_key(keys))
        vertical_crss = (get_vertical_crs(candidate.to_wkt()) for candidate in candidate_crss if candidate)
        vertical_crs = next(filter(None, vertical_crss), "")
        version = get_file_version(path)
        extent = header.point_count, flat.to_wkt(), bounds
        return cls(path, version, *extent, factor, z_factor, tuple(notes), bool(vertical), vertical_crs)

    def sample_class_counts(self) -> np.ndarray:
        """Returns the point count of each class in evenly spaced chunks, which cover all of a small file."""
        chunk_count = -(-self.count // _LAZ_CHUNK_POINTS)
        sample_count = max(_MIN_SAMPLED_CHUNKS, round(_SAMPLED_FRACTION * chunk_count))
        class_counts = np.zeros(256, int)
        with laspy.open(self.path, decompression_selection=_DECODED_FIELDS) as file:
            for chunk_index in np.unique(np.linspace(0, chunk_count - 1, sample_count).round()):
                file.seek(int(chunk_index) * _LAZ_CHUNK_POINTS)
                chunk = file.read_points(_LAZ_CHUNK_POINTS)
                classes = np.asarray(chunk.classification)[~np.asarray(chunk.withheld, bool)]
                class_counts += np.bincount(classes, minlength=256)
        return class_counts

    def chunks(self) -> Iterator[Points]:
        """Without the withheld points."""
        convert_heights = create_height_converter(self.crs, self.vertical_crs, self.target_vertical_crs)
        count = 0
        with laspy.open(self.path, decompression_selection=_DECODED_FIELDS.decompress_z()) as file:
            for chunk in file.chunk_iterator(_POINTS_AT_A_TIME):
                kept, count = ~np.asarray(chunk.withheld, bool), count + len(chunk)
                x, y, z, classes = (
                    np.asarray(each)[kept] for each in (chunk.x, chunk.y, chunk.z, chunk.classification)
                )
                points = Points(x * self.xy_factor, y * self.xy_factor, z * self.z_factor, classes)
                if convert_heights:
                    points = points._replace(z=convert_heights(points.x, points.y, points.z))
                    if not np.isfinite(points.z).all():
                        raise ValueError("it extends beyond the grid that converts its vertical datum")
                yield points
        if count < self.count:
            raise ValueError(f"it ends after {count:,} of its {self.count:,} points")


def find_clouds(source: str) -> list[str]:
    path = Path(source).expanduser().absolute()
    found = (
        path.rglob("[!.]*") if path.is_dir() else [path] if path.is_file() else Path(path.anchor).glob(str(path)[1:])
    )
    if not (paths := sorted({str(each.resolve()) for each in found if each.suffix.lower() in SUFFIXES})):
        raise UserError(f"No .las or .laz files at {source}. Give a file, a folder or a glob.")
    return paths


def parse_crs(text: str, key: str) -> pyproj.CRS:
    try:
        crs = pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError as error:
        raise UserError(
            f"{key} is {text!r}, which is no CRS ({first_line(error)}). Give one such as EPSG:2154."
        ) from error
    if not (crs.is_projected or crs.is_geographic):
        raise UserError(f"{key} is {text!r}, which is no horizontal CRS. Give one such as EPSG:2154.")
    return crs


def _declared_crs(header: Any) -> pyproj.CRS | None:
    try:
        crs = header.parse_crs()
    except pyproj.exceptions.CRSError:
        return None
    return crs if crs and (crs.is_projected or crs.is_geographic) else None


def apply_z_unit(clouds: list[Cloud], z_unit: str) -> list[Cloud]:
    """Returns `clouds` with `z_unit` in those that declare no unit of height, or in all if all declare one."""
    z_factor = metres_in(z_unit, "--z-unit")
    is_override = all(cloud.declares_z_unit for cloud in clouds)
    return [
        dataclasses.replace(cloud, z_factor=z_factor) if is_override or not cloud.declares_z_unit else cloud
        for cloud in clouds
    ]


def _vertical_unit(crs: pyproj.CRS, declared: pyproj.CRS | None, keys: dict[int, int]) -> float | None:
    axes = [axis for each in (crs, declared) if each for axis in each.axis_info if axis.direction == "up"]
    if axes or _VERTICAL_UNIT_KEY in keys:
        return axes[0].unit_conversion_factor if axes else _UNIT_CODES.get(keys[_VERTICAL_UNIT_KEY])
    vertical_crs = _parse_vertical_key(keys)
    return vertical_crs.axis_info[-1].unit_conversion_factor if vertical_crs else None


def _parse_vertical_key(keys: dict[int, int]) -> pyproj.CRS | None:
    try:
        return pyproj.CRS.from_epsg(keys.get(_VERTICAL_CRS_KEY, 0))
    except pyproj.exceptions.CRSError:
        return None


def _measure_bounds_across_antimeridian(path: str, bounds: tuple[float, ...]) -> tuple[float, ...]:
    """Returns `bounds` with longitudes from 0 to 360, since the header's range spans the globe."""
    west, east = 360.0, 0.0
    with laspy.open(path, decompression_selection=laspy.DecompressionSelection.base()) as file:
        for chunk in file.chunk_iterator(_POINTS_AT_A_TIME):
            longitudes = np.asarray(chunk.x) % 360
            west = min(west, float(longitudes.min()))
            east = max(east, float(longitudes.max()))
    return west, bounds[1], east, bounds[3]


def _check_area(path: str, crs: pyproj.CRS, bounds: tuple[float, ...]) -> None:
    code = crs.to_epsg()
    if not (area := pyproj.CRS.from_epsg(code).area_of_use if code else None):
        return
    longitude, latitude = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(bounds[0], bounds[1])
    span, margin = (area.east - area.west) % 360 or 360, _DEGREES_PAST_A_CRS
    # Degrees of longitude shrink towards the poles, and zones are stretched further east and west than north.
    if not (
        area.south - margin <= latitude <= area.north + margin
        and (longitude - area.west + 10 * margin) % 360 <= span + 20 * margin
    ):
        raise UserError(
            f"The points of {path} would lie outside the area of their CRS, {crs.name}, so its unit or the CRS "
            "itself is wrong. Give --lidar-unit, such as ft, or --lidar-crs."
        )
