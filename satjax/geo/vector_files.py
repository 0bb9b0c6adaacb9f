"""Reads the features of a vector file: their geometries, and the column that holds their classes."""

import codecs
import contextlib
import dataclasses
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyogrio
import pyogrio.raw
import shapely

from satjax.errors import UserError
from satjax.geo.label_lists import LABEL_TITLE, name_key
from satjax.messages import first_line, some

_CODE_TITLE = r"code|dn|gridcode"
# These name a class only where no other column does.
_FALLBACK_TITLE = r"(cover|crop|species|habitat|lulc|value|kind|type|nature|klasse|clase)(type|name|code|id)?"
_SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn")
_RECODING_WARNING = "One or several characters couldn't be converted"


class Features(NamedTuple):
    ids: np.ndarray
    geometries: np.ndarray
    column: str | None  # The title of the column of classes, or None if all features are of one class.
    cells: list[object]  # Each feature's value in that column.


@dataclasses.dataclass(frozen=True)
class VectorLayer:
    path: str
    name: str
    crs: str  # Empty if the file declares none.
    bounds: np.ndarray | None  # None without any geometry.
    fields: dict[str, str]  # pyogrio's name of each column, by its title.
    read_encoding: str  # In which pyogrio decodes the text.
    text_encoding: str  # In which the text is stored, where GDAL does not convert it.

    @classmethod
    def open(cls, path: str, requested_layer: str) -> "VectorLayer":
        """Opens the layer `requested_layer` of the file at `path`, or its only layer if that name is empty."""
        with _translate_read_errors(path):
            names = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
            matches = [name for name in names if not requested_layer or name.lower() == requested_layer.lower()]
            if len(matches) != 1:
                raise UserError(f"{path} has the layers {some(names) or 'none'}. Name one, as in {path}:LAYER.")
            info = pyogrio.read_info(path, layer=matches[0], force_total_bounds=True)
        read_encoding = text_encoding = info["encoding"]
        # pyogrio reads a Shapefile as Latin-1 if GDAL knows no encoding for it, which preserves the bytes.
        if info["driver"] == "ESRI Shapefile" and read_encoding != "UTF-8":
            text_encoding = _read_code_page(path, matches[0])
        fields = {field.encode(read_encoding).decode(text_encoding, "replace"): field for field in info["fields"]}
        has_bounds = info["total_bounds"] is not None and info["features"] != 0
        bounds = np.array(info["total_bounds"]) if has_bounds else None
        return cls(path, matches[0], info["crs"] or "", bounds, fields, read_encoding, text_encoding)

    def read_features(self, boxes: Sequence[np.ndarray], column: str | None, prefix: str) -> Features:
        """Reads the features that intersect any of `boxes`, each once. `column` is the user's label column option."""
        has_one_class = (column or "").lower() == "none"
        titles = [] if has_one_class else _find_class_titles(list(self.fields), column)
        field_names = [self.fields[title] for title in titles]
        with _translate_read_errors(self.path):
            results = [
                pyogrio.raw.read(
                    self.path, layer=self.name, columns=field_names, bbox=tuple(box), force_2d=True, return_fids=True
                )
                for box in boxes
            ]
            tables = [[ids, geometries, *columns] for _, ids, geometries, columns in results]
            ids, geometries, *columns = (np.concatenate(parts) for parts in zip(*tables, strict=True))
            # The file's order decides which of two equal features is drawn last.
            ids, indices = np.unique(ids, return_index=True)
            geometries = shapely.from_wkb(geometries[indices], on_invalid="fix")
            if has_one_class or not len(ids):
                return Features(ids, geometries, None, [])
            cells_by_field = dict(zip(results[0][0]["fields"], columns, strict=True))
            cells_by_title = {title: cells_by_field[self.fields[title]][indices] for title in titles}
            title = self._select_class_title(cells_by_title, prefix)
            cells = cells_by_title[title].tolist()
            decoded_text = {
                cell: cell.encode(self.read_encoding).decode(self.text_encoding)
                for cell in cells
                if isinstance(cell, str) and not cell.isascii()
            }
        return Features(ids, geometries, title, [decoded_text.get(c, c) if isinstance(c, str) else c for c in cells])

    def _select_class_title(self, cells_by_title: dict[str, np.ndarray], prefix: str) -> str:
        columns = [list(map(str, cells)) for cells in cells_by_title.values()]
        combination_count = len(set(zip(*columns, strict=True)))
        # A code and a name for the same classes go together.
        if not columns or any(len(set(cells)) < combination_count for cells in columns):
            key = f"{prefix}label{'_' if prefix == 'data.' else '-'}column"
            raise UserError(
                f"Which column of {self.path} holds the classes? It has {some(list(self.fields)) or 'none'}. Name it "
                f"with {key}, or say {key}=none if all features are of one class."
            )
        return min(cells_by_title, key=lambda title: cells_by_title[title].dtype != object)


def parse_vector_source(source: str) -> tuple[str, str]:
    """Returns the path and the layer name, which may be empty, of `source`: FILE or FILE:LAYER."""
    path, _, layer_name = (source, "", "") if Path(source).exists() else source.rpartition(":")
    if not Path(path).is_file():
        raise UserError(f"{path or source} does not exist.")
    return path, layer_name


def list_vector_files(path: str) -> list[str]:
    """Returns the absolute paths of the vector file at `path` and of the sidecars that GDAL reads with it."""
    main_file = Path(path).absolute()
    # SQLite keeps recent edits in this file, and leaves it empty while a GeoPackage is only open.
    sidecars = [Path(f"{main_file}-wal")]
    if main_file.suffix.lower() == ".shp":  # GDAL tries each extension in lower case and in upper case.
        suffixes = [*_SHAPEFILE_SIDECARS, *map(str.upper, _SHAPEFILE_SIDECARS)]
        sidecars = [main_file.with_suffix(suffix) for suffix in suffixes]
    return [str(main_file), *(str(sidecar) for sidecar in sidecars if sidecar.is_file() and sidecar.stat().st_size)]


def _find_class_titles(titles: list[str], column: str | None) -> list[str]:
    def normalize_title(title: str) -> str:
        return name_key(title).replace(" ", "")

    patterns = [re.escape(normalize_title(column))] if column else [LABEL_TITLE, _CODE_TITLE, _FALLBACK_TITLE]
    matches = ([title for title in titles if re.fullmatch(pattern, normalize_title(title))] for pattern in patterns)
    return next(filter(None, matches), [])


def _read_code_page(path: str, layer_name: str) -> str:
    """Returns the codec that a Shapefile's .cpg names in a notation that GDAL lacks ("ANSI 1252"), or else UTF-8."""
    is_archive = path.lower().endswith(".zip")
    files = zipfile.Path(path).iterdir() if is_archive else map(Path, list_vector_files(path))
    for file in files:
        if file.name.lower() == f"{layer_name}.cpg".lower() and (number := re.search(rb"\d+", file.read_bytes())):
            with contextlib.suppress(LookupError):
                return codecs.lookup(f"cp{int(number[0])}").name
    return "utf-8"


@contextlib.contextmanager
def _translate_read_errors(path: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.filterwarnings("always", _RECODING_WARNING)
            yield
        if any(_RECODING_WARNING in str(warning.message) for warning in caught_warnings):
            raise UnicodeError  # GDAL drops the characters that are invalid in the declared encoding.
    except UnicodeError as error:
        remedy = "Save the file as UTF-8."
        if path.lower().endswith((".shp", ".zip")):
            remedy = (
                f"Write the name of its encoding, such as CP1252 or UTF-8, into {Path(path).stem}.cpg beside the .shp."
            )
        raise UserError(
            f"The text in {path} is not in its declared encoding, or not in UTF-8 if none is declared. {remedy}"
        ) from error
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.errors.ShapelyError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
