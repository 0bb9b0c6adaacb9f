"""The latitude and longitude of whole images."""

import math
import re
from collections.abc import Sequence

import numpy as np

from satjax.csv_files import CsvRow
from satjax.errors import UserError
from satjax.geo.file_kinds import is_list, located
from satjax.geo.footprints import get_center_coordinates
from satjax.geo.image_lists import read_list
from satjax.geo.label_cells import is_missing_marker, name_key
from satjax.geo.raster import Raster

Coordinates = dict[str, tuple[float, float]]  # In degrees, by the image's path.
_LATITUDE_TITLES = ("latitude", "lat")
_LONGITUDE_TITLES = ("longitude", "lon", "long", "lng")


def find_coordinates(source: str, rasters: Sequence[Raster]) -> Coordinates:
    """Those that a list gives, or else those of each image's centre."""
    if listed := listed_coordinates(source):
        return listed
    coordinates: Coordinates = {}
    for raster, (longitude, latitude) in zip(rasters, get_center_coordinates(rasters).tolist(), strict=True):
        if math.isnan(latitude):
            raise UserError(
                f"The model takes each image's coordinates, and {raster.header.path} is not georeferenced. "
                "Give a CSV list with the columns latitude and longitude, or train with model.coordinates=none."
            )
        coordinates[raster.header.path] = latitude, longitude
    return coordinates


def listed_coordinates(source: str, allow_missing: bool = False) -> Coordinates:
    """Empty unless `source` is a list with both columns. With `allow_missing`, an empty cell gives NaN."""
    if not is_list(path := located(source)):
        return {}
    header, _, rows, images = read_list(path)
    title_keys = [name_key(re.sub(r"[(\[].*", "", title)) for title in header]  # Without a unit in brackets.
    latitude_indexes = [index for index, key in enumerate(title_keys) if key in _LATITUDE_TITLES]
    longitude_indexes = [index for index, key in enumerate(title_keys) if key in _LONGITUDE_TITLES]
    if not (latitude_indexes and longitude_indexes):
        return {}

    def parse_degrees(row: CsvRow, column_indexes: list[int], min_value: int, max_value: int) -> float:
        cell = row.get_cell(column_indexes[-1])
        try:
            value = float(name_key(cell).replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("°"))
        except ValueError:
            value = math.nan
        is_missing = math.isnan(value) and (not cell or is_missing_marker(cell))
        if not (min_value <= value <= max_value or (allow_missing and is_missing)):
            raise UserError(
                f"{path}, line {row.line_number}: the {header[column_indexes[-1]]} is {cell!r}. "
                f"Give decimal degrees, from {min_value} to {max_value}."
            )
        return value - 360 if value > 180 else value

    coordinates: Coordinates = {}
    for row, image in zip(rows, images, strict=True):
        point = parse_degrees(row, latitude_indexes, -90, 90), parse_degrees(row, longitude_indexes, -180, 360)
        if image in coordinates and not np.array_equal(coordinates[image], point, equal_nan=True):
            raise UserError(
                f"{path}, line {row.line_number}: {image} is listed before with other coordinates. Correct one row."
            )
        coordinates[image] = point
    return coordinates
