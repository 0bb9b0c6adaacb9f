"""Reads a CSV list of images: finds its header and its image column, and resolves its paths."""

import collections
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from satjax.csv_files import DELIMITERS, CsvRow, read_csv
from satjax.errors import UserError
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.directory_scan import rasters_below
from satjax.geo.file_kinds import check_local_path, is_raster, is_zarr_store, names_labels

FORESTNET_COMPOSITE = "images/visible/composite.png"  # The image in each directory of ForestNet's example_path.
_FORESTNET_TITLE = re.compile(r"(?i)example[ _]?path")
_COMMON_TITLE = re.compile(r"(?i)(image|img|file|path|label|class)[ _]?(s|name|path|id)?")
_MAX_HEADER_ROW_INDEX = 100


class ImageList(NamedTuple):
    header: list[str]  # Empty if there is none.
    image_column_index: int
    rows: list[CsvRow]
    images: list[str]  # The absolute path of each row's image.


class PathResolver:
    """Finds the files that the cells of the list at `list_path` name."""

    def __init__(self, list_path: Path):
        self._list_path = list_path
        self._list_directory = str(list_path.parent)

    def resolve_cell(self, cell: str, line_number: int, column_index: int) -> str:
        """Return the absolute path of the file that `cell` names, or raise `UserError`."""
        matches = self.find_matches(cell)
        if len(matches) == 1:
            return matches[0]
        check_local_path(cell, f"{self._list_path}, line {line_number}: ")
        cause = f"could be {matches[0]} or {matches[1]}" if matches else "is not a file"
        raise UserError(
            f"{self._list_path}, line {line_number}: {cell!r} in column {column_index + 1} {cause}. Paths are "
            "absolute, relative to the list or to the current directory, or bare names that occur once below the list."
        )

    def find_matches(self, cell: str) -> list[str]:
        """Return the file at the path in `cell`, or else the rasters below the list that have it as their name."""
        if path := self.find_file(cell):
            return [path]
        return self._paths_by_name.get(cell, []) if is_raster(cell) and "/" not in cell else []

    def find_file(self, cell: str) -> str | None:
        """Return the absolute form of the path in `cell`, if it exists. pathlib takes seconds for 400,000 rows."""
        expanded = os.path.expanduser(cell)  # noqa: PTH111
        for path in (os.path.join(self._list_directory, expanded), expanded):  # noqa: PTH118
            if os.path.isfile(path) or (cell and os.path.isdir(path) and is_zarr_store(Path(path))):  # noqa: PTH112, PTH113
                return os.path.abspath(path)  # noqa: PTH100
        if "\\" in cell:
            return self.find_file(cell.replace("\\", "/"))
        prefix, file, suffix = split_subdataset(cell)
        container = self.find_file(file) if prefix else None
        return container and f"{prefix}{container}{suffix}"

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        paths_by_name = collections.defaultdict(list)
        for path in rasters_below(self._list_path.parent):
            paths_by_name[path.rpartition(os.sep)[2]].append(path)
        return paths_by_name


def read_list(list_path: Path) -> ImageList:
    """Read the list at `list_path`. Rows above the first image are titles or the header."""
    resolver = PathResolver(list_path)

    def score_cell(cell: str) -> int:
        if resolver.find_file(cell) or _FORESTNET_TITLE.fullmatch(cell):
            return 2
        return is_raster(cell) and set(DELIMITERS).isdisjoint(cell)

    rows = read_csv(list_path, lambda cells: sum(map(score_cell, cells))).rows
    _expand_forestnet_paths(rows)
    image_row_indexes = (
        index
        for index, row in enumerate(rows)
        if any(is_raster(cell) and not _is_comment(row, cell, resolver) for cell in row.cells)
    )
    if (first_index := next(image_row_indexes, None)) is None:
        return ImageList([], 0, [], [])
    header_row = _find_header(rows[:first_index])
    header = [header_row.cells[0].removeprefix("#").strip(), *header_row.cells[1:]] if header_row else []
    column_index = _find_image_column(rows[first_index].cells, header)
    data_rows = [
        row
        for row in rows[first_index:]
        if not (header_row and row.cells == header_row.cells)
        and not _is_comment(row, row.get_cell(column_index), resolver)
    ]
    data_rows[:0] = [row for row in rows[:first_index] if _is_data_row(row, column_index, data_rows, resolver)]
    images = [resolver.resolve_cell(row.get_cell(column_index), row.line_number, column_index) for row in data_rows]
    return ImageList([] if header_row is data_rows[0] else header, column_index, data_rows, images)


def _is_comment(row: CsvRow, image_cell: str, resolver: PathResolver) -> bool:
    """Return whether `row` starts with # and is not data. #7.tif is a missing file unless it disables 7.tif."""
    if not row.cells[0].startswith("#") or resolver.find_matches(image_cell):
        return False
    if not is_raster(image_cell) or re.match(r"#+\s", row.cells[0]):
        return True
    return bool(resolver.find_matches(image_cell.lstrip("#")))


def _is_data_row(row: CsvRow, column_index: int, data_rows: list[CsvRow], resolver: PathResolver) -> bool:
    """Return whether `row`, above `data_rows`, is one of them although its image cell has no raster suffix."""
    if resolver.find_file(row.get_cell(column_index)):
        return True
    # A header's title is a word, unlike a mistyped file name.
    is_title = row.line_number == 1 and re.fullmatch(r"[^\d./]+", row.get_cell(column_index))
    if is_title or row.cells[0].startswith("#") or any(map(_COMMON_TITLE.fullmatch, row.cells)):
        return False
    # A word that recurs in its column, such as a class name, is a value and not a title.
    return any(
        data_row.get_cell(index) == cell
        for index, cell in enumerate(row.cells)
        if index != column_index and any(map(str.isalpha, cell)) and len(row.cells) > 1
        for data_row in data_rows[:_MAX_HEADER_ROW_INDEX]
    )


def _find_header(rows: list[CsvRow]) -> CsvRow | None:
    """Return the last of `rows` that has a common title, or else the last that is not a comment."""
    titled_rows = [
        row for row in rows if len(row.cells) > 1 and any(_COMMON_TITLE.fullmatch(c.lstrip("# ")) for c in row.cells)
    ]
    uncommented_rows = [row for row in rows if not re.match(r"#+\s", row.cells[0])]
    return next(reversed(titled_rows or uncommented_rows or rows), None)


def _find_image_column(first_cells: list[str], header: list[str]) -> int:
    """Return the first column of rasters that neither its title nor its directory marks as labels."""
    titles = dict(enumerate(header))
    indexes = [index for index, cell in enumerate(first_cells) if is_raster(cell)]
    return min(indexes, key=lambda index: (names_labels(titles.get(index, "")), names_labels(first_cells[index])))


def _expand_forestnet_paths(rows: list[CsvRow]) -> None:
    """Replace each example's directory by its image, in place, if `rows` are one of ForestNet's lists."""
    for header_index, header_row in enumerate(rows[:_MAX_HEADER_ROW_INDEX]):
        for column_index, title in enumerate(header_row.cells):
            if _FORESTNET_TITLE.fullmatch(title):
                for row in rows[header_index + 1 :]:
                    if (cell := row.get_cell(column_index)) not in ("", title) and not is_raster(cell):
                        row.cells[column_index] = f"{cell}/{FORESTNET_COMPOSITE}"
                return
