"""Reads DeepSat's SAT-4 and SAT-6 as rasters, from the .mat file or from the X_ and y_ CSV files."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from satjax import storage
from satjax.csv_files import read_csv
from satjax.errors import UserError
from satjax.geo.dataset_paths import get_file_version
from satjax.geo.header import Header, memory_layout
from satjax.geo.label_cells import name_key
from satjax.geo.raster import Stored
from satjax.messages import first_line, progress

_SHAPE = 28, 28, 4
_VALUES = 28 * 28 * 4
_BANDS = "red", "green", "blue", "nir"
_GSD = 1.0, 1.0
_USUAL_CLASSES = {
    4: ("barren_land", "trees", "grassland", "none"),
    6: ("building", "barren_land", "trees", "grassland", "road", "water"),
}
_MOST_LINES_ABOVE_A_TABLE = 20
_CSV_BLOCK_BYTES = 2**26
_NUMBER = re.compile(r"(?i)\d+(\.\d*)?(e[-+]\d+)?")


def names_deepsat(source: str) -> bool:
    path = _located(source)[0]
    if re.fullmatch(r"(?i)x_.*\.csv", path.name) and path.is_file():
        return bool(_table_start(path))
    return path.suffix.lower() == ".mat" and path.is_file()


def open_chips(source: str) -> tuple[list[Header], Callable[[Header], Stored]]:
    """One header a chip, and the function that reads one. `source` is "FILE.mat[@test]" or "X_NAME.csv"."""
    chips, layout = _chips(source), memory_layout("uint8", [{"name": name} for name in _BANDS], has_mask=False)
    headers = [
        Header(path, (_VALUES, 0), zlib.crc32(chip), *_SHAPE[:2], _GSD, layout)  # type: ignore[arg-type]
        for path, chip in zip(_paths(source, len(chips)), chips, strict=True)
    ]
    return headers, lambda header: (chips[int(header.path.rpartition("/")[2]) - 1], None)


def read_classes(source: str) -> dict[str, list[str]]:
    """Each chip's class, by its header's path."""
    (path, split), count = _located(source), len(_chips(source))
    where, ticks, names = _mat_labels(path, split) if split else _csv_labels(path)
    if len(ticks) != count:
        raise UserError(f"{where} labels {len(ticks):,} chips, but {source} has {count:,}. Give each chip a row.")
    if (odd := np.flatnonzero((ticks.sum(1) != 1) | ((ticks != 0).sum(1) != 1))).size:
        raise UserError(f"In {where}, chip {odd[0] + 1} has the labels {ticks[odd[0]].tolist()}. Give it a single 1.")
    classes = [[name] for name in names or _USUAL_CLASSES.get(ticks.shape[1]) or map(str, range(ticks.shape[1]))]
    return dict(zip(_paths(source, count), (classes[number] for number in ticks.argmax(1).tolist()), strict=True))


def _located(source: str) -> tuple[Path, str | None]:
    """The file, and for a .mat file its split."""
    mat = re.fullmatch(r"(?is)(.*\.mat)(?:@([^@/]*))?", source)
    return Path(mat[1] if mat else source).expanduser().resolve(), mat and (mat[2] or "train").lower()


def _paths(source: str, count: int) -> list[str]:
    path, split = _located(source)
    start = f"{path}@{split}" if split else path
    return [f"{start}/{number:07}" for number in range(1, count + 1)]


def _chips(source: str) -> np.ndarray:
    """[chips, 28, 28, 4], mapped from a plain copy in the cache folder. Parsing takes long, and twice the memory."""
    path, split = _located(source)
    version = storage.digest(get_file_version(str(path)))
    cache = storage.cache_folder("chips") / f"{storage.digest(str(path), split)}.{version}"
    if not cache.exists():
        for outdated in set(cache.parent.glob(f"{cache.stem}.*")) - {cache}:  # Another process may just have made it.
            outdated.unlink(missing_ok=True)
        with storage.atomic(cache) as partial, partial.open("wb") as file:
            for part in _mat_chips(path, split) if split else _csv_chips(path):
                file.write(np.ascontiguousarray(part).data)
    return np.asarray(np.memmap(cache, np.uint8, "r")).reshape(-1, *_SHAPE)


def _mat_variable(path: Path, name: str) -> np.ndarray | None:
    import scipy.io

    try:
        return scipy.io.loadmat(path, variable_names=[name]).get(name)
    except (scipy.io.matlab.MatReadError, NotImplementedError, OSError, ValueError, TypeError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Copy it again, or save it with -v7.") from error


def _mat_chips(path: Path, split: str) -> Iterator[np.ndarray]:
    stored = _mat_variable(path, f"{split}_x")
    if stored is None or stored.shape[:-1] != _SHAPE or stored.dtype != np.uint8 or not stored.size:
        raise UserError(f"{path} has no {split}_x of uint8 [28, 28, 4, chips], as DeepSat has for @train and @test.")
    yield from np.array_split(np.moveaxis(stored, -1, 0), -(-stored.shape[-1] // 4096))


def _mat_labels(path: Path, split: str) -> tuple[Path, np.ndarray, list[str]]:
    ticks, notes = (_mat_variable(path, name) for name in (f"{split}_y", "annotations"))
    if ticks is None:
        raise UserError(f"{path} has no labels, {split}_y.")
    rows = [] if notes is None else [[" ".join(map(str, np.ravel(cell))) for cell in np.ravel(row)] for row in notes]
    return path, ticks.T, _annotated(rows, len(ticks))


def _annotated(rows: list[list[str]], count: int) -> list[str]:
    """The classes in column order, from rows that each hold a name and its one-hot code. Empty if they do not."""
    names = {}
    for row in rows:
        words = [cell.strip() for cell in row if re.search(r"[^\W\d]", cell)]
        code = re.sub(r"\D", "", re.sub(r"\.0+", "", " ".join(cell for cell in row if cell.strip() not in words)))
        if len(words) == 1 and sorted(code) == [*"0" * (count - 1), "1"]:
            names[code.index("1")] = words[0]
    return [names[column] for column in range(count)] if len(names) == count else []


def _table_start(path: Path) -> tuple[int, str, list[str]] | None:
    """The number of lines above the first chip, the separator, and the cells of that chip's line."""
    delimiter, rows = read_csv(path, _count_pixel_values, _MOST_LINES_ABOVE_A_TABLE)
    for line_number, cells in rows:
        if _count_pixel_values(cells) > _VALUES / 2:  # A header has names, or numbers the columns.
            return line_number - 1, delimiter, cells
    return None


def _count_pixel_values(cells: list[str]) -> int:
    return sum(float(cell) < 256 for cell in cells if _NUMBER.fullmatch(cell))


def _csv_chips(path: Path) -> Iterator[np.ndarray]:
    """Yield blocks of chips. `read_csv` finds the table, and pyarrow converts its billion numbers."""
    import pyarrow as pa
    from pyarrow import csv

    above, delimiter, cells = _table_start(path) or (0, ",", [])
    filled, names = np.flatnonzero(cells), list(map(str, range(len(cells))))
    if filled[-1] - filled[0] + 1 not in (_VALUES, _VALUES + 1):  # One more is a column of row numbers.
        raise UserError(f"{path}, line {above + 1}, has {len(filled):,} values, and a chip has {_VALUES:,}.")
    own, spare = names[: filled[-1] + 1][-_VALUES:], names[filled[-1] + 1 :]
    kind = pa.uint8() if "".join(cells).isdecimal() else pa.float32()
    kinds = dict.fromkeys(own, kind) | dict.fromkeys(spare, pa.null())
    converting = csv.ConvertOptions(column_types=kinds, include_columns=own + spare)
    reading = csv.ReadOptions(block_size=_CSV_BLOCK_BYTES, skip_rows=above, column_names=names)
    parsing = csv.ParseOptions(
        delimiter=delimiter, invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"
    )
    remedy = f"A row has {_VALUES:,} whole numbers from 0 to 255."
    try:
        blocks = csv.open_csv(path, reading, parsing, converting)
        for block in progress((each.select(own) for each in blocks), desc="Reading chips", unit=" blocks", delay=2):
            values = block.to_tensor(null_to_nan=any(column.null_count for column in block.columns)).to_numpy()
            if values.dtype.kind == "f":
                values = values[~np.isnan(values).all(1)]
                if (odd := values[values != values.clip(0, 255).round()]).size:
                    raise UserError(f"{path} has a cell that reads as {odd[0]:g}. {remedy}")
            yield values.astype(np.uint8)
    except pa.ArrowInvalid as error:
        raise UserError(f"Cannot read {path}: {first_line(error)[:120]}. {remedy}") from error


def _csv_labels(chips: Path) -> tuple[Path, np.ndarray, list[str]]:
    beside = {each.name.lower(): each for each in chips.parent.iterdir()}
    if not (path := beside.get(f"y{chips.name[1:].lower()}")):
        raise UserError(f"The labels of {chips} belong in y{chips.name[1:]}, beside it.")
    rows, key = _rows(path), functools.cache(name_key)
    are_ticks = (len(own) > 1 and set(map(key, own[1:])) <= {"0", "1"} for _, own in rows)
    first = next((number for number, is_ticks in enumerate(are_ticks) if is_ticks), len(rows))
    rows_above = [cells for _, cells in rows[:first]]
    rows = [(line_number, list(map(key, cells))) for line_number, cells in rows[first:]]
    for line, own in rows:
        if len(own) != len(rows[0][1]) or not all(map(str.isdecimal, own)):
            raise UserError(f"{path}, line {line}, is not a 0 or a 1 for each class.")
    ticks = np.array([cells for _, cells in rows] or np.zeros((0, 1)), np.int64)
    is_numbered = len(ticks) > 2 and (np.diff(ticks[:, 0]) == 1).all()
    ticks = ticks[:, int(is_numbered) :]
    for titles in (cells[-ticks.shape[1] :] for cells in reversed(rows_above)):  # A row of units may follow the header.
        if len(set(titles)) == ticks.shape[1] and all(title and not title.isdecimal() for title in titles):
            return path, ticks, titles
    notes = beside.get(f"sat{ticks.shape[1]}annotations.csv")
    return path, ticks, _annotated([cells for _, cells in _rows(notes)], ticks.shape[1]) if notes else []


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The lines that hold anything, with their numbers. Columns that hold nothing are left out."""
    rows = read_csv(
        path, lambda cells: len(cells) > 1 and all(name_key(cell).isdecimal() for cell in cells if cell)
    ).rows
    used_indexes = {index for row in rows for index, cell in enumerate(row.cells) if cell}
    return [(number, [cell for index, cell in enumerate(cells) if index in used_indexes]) for number, cells in rows]
