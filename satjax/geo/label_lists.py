"""Reads the labels in a list of images: a label column, or a column of 0 and 1 for each class."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from satjax.csv_files import CsvRow
from satjax.errors import UserError
from satjax.geo.file_kinds import is_raster, is_vector
from satjax.geo.image_lists import read_list
from satjax.geo.label_cells import (
    SPLITS,
    choose_spellings,
    find_compound_names,
    find_exact_directory_names,
    is_missing_marker,
    name_key,
    parse_exact_names,
    parse_plain_names,
)
from satjax.messages import say, some

LABEL_TITLE = r"(label|class|classe|category|categorie|tag|target|landcover|landuse)s?(names?|id|idx|index|code)?\d*"
_TICKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False, "": False}


def listed_labels(path: Path, column: str | None, may_repeat: bool, classes: Sequence[str]) -> dict[str, list[str]]:
    """Each image's labels; nothing if the list has none. `classes` are those that a model knows, if there is one."""
    table = _Table.read(path)
    chosen = table.label_column(column)
    label_sets = table.ticked(classes) if chosen is None else table.parse_names(chosen, classes)
    names_by_image: dict[str, list[str]] = {}
    for row, image, names in zip(table.rows, table.images, label_sets, strict=False):
        earlier_names = names_by_image.get(image)
        if earlier_names is not None and not may_repeat and set(names) != set(earlier_names):
            raise UserError(
                f"{path}, line {row.line_number}: {image} is listed before with other labels. Remove one row, "
                "or if an image has a row for each label, set data.multi_label=true or pass --multi-label."
            )
        names_by_image[image] = (earlier_names or []) + names
    return names_by_image


def has_label_column(path: Path) -> bool:
    """Return whether the list at `path` has a column of class names with a title such as label."""
    header, _, rows, _ = read_list(path)
    columns = ([row.get_cell(index) for row in rows] for index, title in enumerate(header) if _is_label_title(title))
    return any(any(cells) and not any(map(_names_file, cells)) for cells in columns)


def _is_label_title(title: str) -> bool:
    return bool(re.fullmatch(LABEL_TITLE, name_key(title).replace(" ", "")))


def _names_file(cell: str) -> bool:
    return is_raster(cell) or is_vector(cell)


@dataclasses.dataclass(frozen=True)
class _Table:
    path: Path
    rows: list[CsvRow]
    images: list[str]
    titles: dict[int, str]  # Empty without a header.
    columns: dict[int, list[str]]  # Those that may hold labels.

    @classmethod
    def read(cls, path: Path) -> "_Table":
        header, image_column_index, rows, images = read_list(path)
        titles = {index: title for index, title in enumerate(header) if title}
        titles = {} if list(titles) == [0] and image_column_index == 0 else titles  # A title above the table.
        width = max(*titles, image_column_index) + 1 if titles else max(len(row.cells) for row in rows)
        if long := next((row for row in rows if any(row.cells[width:])), None):
            raise UserError(
                f"{path}, line {long.line_number}, has more cells than the header. Quote a cell of several labels."
            )
        columns = {}
        for index in titles or range(width):  # A spreadsheet's row numbers have no title.
            cells = [row.get_cell(index) for row in rows]
            values = {cell.lower() for cell in cells}
            if len(splits := sorted(values & SPLITS)) > 1:
                raise UserError(f"{path} mixes the splits {some(splits)}. Give each split a list of its own.")
            has_paths = index == image_column_index or any(map(_names_file, values))
            if not has_paths and not values <= SPLITS and (titles or any(values)):
                columns[index] = cells
        return cls(path, rows, images, titles, columns)

    def label_column(self, wanted: str | None) -> int | None:
        if wanted and self.columns:
            label_columns = [
                index for index in self.columns if name_key(self.titles.get(index, "")) == name_key(wanted)
            ]
            if not label_columns:
                header = ", ".join(self.titles.values()) or "missing"
                raise UserError(
                    f"{self.path} has no column {wanted!r}. Its header is {header}. "
                    "Choose with data.label_column or --label-column."
                )
            return label_columns[0]
        if not self.titles:
            return self._only_column()
        label_columns = [index for index in self.columns if _is_label_title(self.titles[index])]
        label_columns = [index for index in label_columns if any(self.columns[index])] or label_columns
        # A code and a name for the same classes go together.
        keys = [list(map(name_key, self.columns[index])) for index in label_columns]
        pairs = set(zip(*keys, strict=True))
        if any(len(set(own)) < len(pairs) for own in keys):
            raise self._which(label_columns)
        return min(label_columns, key=lambda index: name_key(self.columns[index][0]).isdecimal(), default=None)

    def parse_names(self, column_index: int, classes: Sequence[str]) -> list[list[str]]:
        """Return each row's class names. The spellings of one name in plain cells are unified."""
        cells = self.columns[column_index]
        exact_cells = {cell: names for cell in set(cells) if (names := parse_exact_names(cell)) is not None}
        plain_cells = {cell: parse_plain_names(cell) for cell in set(cells) - exact_cells.keys()}
        if not exact_cells and all(
            cell[:1] == "[" and len(names) > 1 and set(map(name_key, names)) <= {"0", "1"}
            for cell, names in plain_cells.items()
        ):
            raise UserError(f"{self.path} has labels such as {cells[0]}. Give each class a column, under its name.")
        exact_names = {name for names in exact_cells.values() for name in names}
        exact_names |= {*classes, *find_exact_directory_names(self.images)}
        plain_names = {name for names in plain_cells.values() for name in names}
        for name in sorted(filter(is_missing_marker, plain_names - exact_names)):
            self._check_marker_is_class(name, [name in plain_cells.get(cell, ()) for cell in cells])
        if compound_names := [name for name in find_compound_names(plain_names) if name not in exact_names]:
            raise UserError(
                f"In {self.path}, is {compound_names[0]!r} one class or several? "
                "Put ; between labels, or _ within a name."
            )
        spellings = choose_spellings((name for cell in cells for name in plain_cells.get(cell, ())), exact_names)
        names_by_cell = exact_cells | {cell: [spellings[name] for name in names] for cell, names in plain_cells.items()}
        return [names_by_cell[cell] for cell in cells]

    def _check_marker_is_class(self, marker: str, is_in_row: list[bool]) -> None:
        """Refuse a label such as NA or -1, unless each image that has it lies in a directory of that name."""
        for row, image, has_marker in zip(self.rows, self.images, is_in_row, strict=True):
            if has_marker and Path(image).parent.name != marker:
                raise UserError(
                    f"{self.path}, line {row.line_number}: is {marker!r} a class or a missing label? For a class, "
                    f'write the cell as ["{marker}"], in any one row. Otherwise empty the cell, or remove the row.'
                )

    def ticked(self, classes: Sequence[str]) -> list[list[str]]:
        ticks, others = {}, []
        for index, cells in self.columns.items():
            values = {cell: _TICKS.get(name_key(cell)) for cell in set(cells)}
            slips = [number for number, cell in enumerate(cells) if values[cell] is None]
            if 0 < len(slips) <= len(cells) / 2:  # A class with a slip in it, which must not vanish.
                line, cell = self.rows[slips[0]].line_number, cells[slips[0]]
                raise UserError(f"{self.path}, line {line}: {self.titles[index]} is {cell!r}. Use 0 or 1.")
            if slips:
                others.append(index)
            elif self.titles[index] in ticks:
                raise UserError(f"{self.path} has two columns titled {self.titles[index]!r}. Rename or remove one.")
            else:
                ticks[self.titles[index]] = [values[cell] for cell in cells]
        if not others and not any(map(any, ticks.values())):
            return []
        if len(ticks) < 2 or any(len(set(self.columns[index])) <= len(self.rows) / 2 for index in others):
            raise self._which(list(self.columns))
        if lacking := [name for name in classes if name_key(name) not in set(map(name_key, ticks))]:
            raise UserError(f"{self.path} has no column for {some(lacking)}. Add one for each of the model's classes.")
        if others:
            say(f"Not read as classes in {self.path}: {some([self.titles[index] for index in others])}.")
        return [[title for title, own in ticks.items() if own[number]] for number in range(len(self.rows))]

    def _only_column(self) -> int | None:
        """Measurements and serial numbers are no classes."""
        for index, cells in self.columns.items():
            is_serial = len(set(cells)) == len(cells) > 20
            if len(self.columns) > 1 or is_serial or any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in cells):
                raise self._which(list(self.columns))
            return index
        return None

    def _which(self, columns: list[int]) -> UserError:
        names = some([self.titles.get(index, f"column {index + 1}") for index in columns])
        return UserError(
            f"Which column of {self.path} holds the labels ({names})? Title it, and no other, label; or name it "
            "with data.label_column or --label-column. If none does, remove those that are not classes."
        )
