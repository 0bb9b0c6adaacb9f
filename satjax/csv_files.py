"""Reads and writes CSV files. Every table that satjax reads or writes as text goes through here."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from satjax import storage
from satjax.errors import UserError

DELIMITERS = ",;\t|"
_SAMPLE_LINE_COUNT = 100
_DELIMITER_DECLARATION = re.compile(r'(?i)"?sep=(.)"?\W*')  # Excel's optional first line.
# A cell that a spreadsheet may evaluate, behind any apostrophes. Escaping adds one apostrophe, and reading removes it.
_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?([eE][-+]?\d+)?\Z)[-=+@\s]")
_FOREIGN_DELIMITER = re.compile(r"[;\t|\r]")

RowScorer = Callable[[list[str]], float]


class CsvRow(NamedTuple):
    line_number: int  # Of its first line, from 1.
    cells: list[str]

    def get_cell(self, column_index: int) -> str:
        """Return the cell at `column_index`, which is empty if the row is shorter."""
        return self.cells[column_index] if column_index < len(self.cells) else ""


class CsvTable(NamedTuple):
    delimiter: str
    rows: list[CsvRow]


def read_text_lines(path: Path, max_line_count: int | None = None) -> list[str]:
    """Return the lines of the UTF-8 file at `path`, with their terminators."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(itertools.islice(file, max_line_count))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_csv(path: Path, score_row: RowScorer, max_line_count: int | None = None) -> CsvTable:
    """Return the non-empty rows of `path`, with whitespace stripped from each cell.

    Unless a `sep=` line declares it, the delimiter is the one whose rows get the highest total from `score_row`,
    and then the one that splits the most rows.
    """
    lines = read_text_lines(path, max_line_count)
    if any("\0" in line for line in lines):  # As UTF-16 has, which may decode as UTF-8.
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
    if lines and (declaration := _DELIMITER_DECLARATION.fullmatch(lines[0])) and declaration[1] in DELIMITERS:
        delimiter = declaration[1]
        lines[0] = "\n"
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _score_delimiter(lines, candidate, score_row))
    return CsvTable(delimiter, list(_parse_rows(path, lines, delimiter)))


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write `rows` atomically. No cell runs as a formula, and `read_csv` returns each but for trailing whitespace."""
    with storage.atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        plain_writer = csv.writer(file, lineterminator="\n")
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            # Quotes keep a reader that expects another delimiter from splitting the cell.
            writer = quoting_writer if any(map(_FOREIGN_DELIMITER.search, row)) else plain_writer
            writer.writerow([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row])


def _score_delimiter(lines: list[str], delimiter: str, score_row: RowScorer) -> tuple[float, int]:
    sample_lines = itertools.islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT)
    try:
        rows = [_decode_cells(cells) for cells in csv.reader(sample_lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error:  # A whole line is longer than the limit for one cell.
        return -1, 0
    return sum(map(score_row, rows)), sum(len(cells) > 1 for cells in rows)


def _parse_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[CsvRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line_index = 0
    try:
        for raw_cells in reader:
            if reader.line_num > line_index + 1:
                # A quote that is never closed would consume the rows below it. Only strict parsing reports that,
                # and it is not the default because it also rejects a space after a closing quote.
                row_lines = lines[line_index : reader.line_num]
                next(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(cells := _decode_cells(raw_cells)):
                yield CsvRow(line_index + 1, cells)
            line_index = reader.line_num
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line_index + 1}, is not valid CSV ({error}). Close each quote, and write "" for a quote '
            "inside a quoted cell."
        ) from error


def _decode_cells(raw_cells: list[str]) -> list[str]:
    return [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in map(str.strip, raw_cells)]
