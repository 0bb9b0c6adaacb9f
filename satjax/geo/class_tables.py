"""Reads the user's table of classes: a CSV or JSON file, a line of text, or rows in a config."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from satjax.csv_files import read_csv, read_text_lines
from satjax.errors import UserError
from satjax.geo.file_kinds import check_local_path
from satjax.geo.label_cells import name_key
from satjax.messages import say, some

Key = int | str  # A code, a colour as "#rrggbb", or the `name_key` of a name.
# Patterns for a column's title, without its spaces. Of two that fit, the one with the earlier pattern is meant.
_TITLES = {
    "codes": (r"(class|pixel|mask|label)?(code|value|valeur)s?|dn|gridcode", r"(class|label|category)?(id|idx|index)"),
    "name": (r"(class|label|category)?(name|title|nom)", r"classe?|label|category", r"description"),
    "colour": (r"(hex|rgb)?(colou?r|couleur)(hex|code|rgb)?|hex(code)?|rgb",),
    "into": (r"(merged?|map)(into|to|class|name)?|group",),
    **{channel: (f"{channel[0]}|{channel}",) for channel in ("red", "green", "blue")},
}
_CODES = r"(-?\d+)(?:\.0*)?(?:\s*[-\u2013]\s*(\d+))?"
_MOST_CODES_IN_A_RANGE = 2**16


class Entry(NamedTuple):
    codes: tuple[int, ...]
    name: str
    colour: str | None
    into: str = ""  # The name of the class that it is merged into.


def parse_key(text: str) -> Key:
    text = text.strip()
    if whole := re.fullmatch(r"(-?\d+)(?:\.0*)?", text):
        return int(whole[1])
    return text.lower() if re.fullmatch(r"#[0-9a-fA-F]{6}", text) else name_key(text)


def listed(items: object) -> list[str]:
    """The items of an option, typed with commas between or given as a sequence."""
    parts = (
        items
        if isinstance(items, list | tuple)
        else []
        if items is None
        else re.split("[,;]", str(items).strip("()[] "))
    )
    return [text for part in parts if (text := str(part).strip(" '\""))]


def read_table(table: object, key: str) -> list[Entry]:
    """`key` is the option that gave it."""
    if isinstance(table, list | tuple):
        return [_unlabelled_row([str(cell) for cell in ([row] if isinstance(row, str) else row)], key) for row in table]
    text = str(table)
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".json") or "=" in path.name:
        return [_unlabelled_row(item.split("="), key) for item in listed(text)]
    check_local_path(text, f"{key}: ")
    if not path.is_file():
        raise UserError(f"{key} is {text}, which does not exist.")
    entries = list(_json_entries(path) if path.suffix.lower() == ".json" else _csv_entries(path))
    if not entries:
        raise UserError(f"{path} lists no classes. Give it the header code,name,colour and a row for each.")
    return entries


def _json_entries(path: Path) -> Iterator[Entry]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"a key comes twice among {some([name for name, _ in pairs])}")
        return dict(pairs)

    try:
        content = json.loads("".join(read_text_lines(path)), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise UserError(f"Cannot read {path} as JSON: {error}.") from error
    if isinstance(content, dict):
        content = next((each for name, each in content.items() if name.lower() in ("classes", "categories")), content)
    rows = (
        content.items()
        if isinstance(content, dict)
        else [(None, row) for row in content]
        if isinstance(content, list)
        else []
    )
    for number, (own, row) in enumerate(rows, 1):
        where = f"{path}, entry {number}"
        if isinstance(row, dict):
            cells = {title: _as_text(cell) for title, cell in row.items() if not isinstance(cell, dict)}
            cells = cells if own is None else {"id" if _codes(own) else "class": own} | cells
            yield _titled_row(_columns(list(cells), [list(cells.values())], where), list(cells.values()), where)
        else:
            yield _unlabelled_row(
                list(map(_as_text, [own, row] if own else row if isinstance(row, list) else [row])), where
            )


def _as_text(cell: object) -> str:
    return " ".join(map(str, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)


def _csv_entries(path: Path) -> Iterator[Entry]:
    delimiter, csv_rows = read_csv(path, lambda cells: len(cells) > 1 and all(map(_role, cells[:2])))
    rows = [(f"{path}, line {number}", cells) for number, cells in csv_rows if not re.match(r"#\s", cells[0])]
    widest = max((sum(map(bool, cells)) for _, cells in rows), default=0)
    while widest > 1 and sum(map(bool, rows[0][1])) == 1:  # A title above the table.
        del rows[0]
    # A class may have a name such as green or group, so no row from the first code or colour on is the header.
    leading_rows = itertools.takewhile(lambda cells: not any(map(_is_code_or_colour, cells)), (row[1] for row in rows))
    titled = [index for index, cells in enumerate(leading_rows) if _is_header(cells, widest)]
    if not titled:
        yield from (_unlabelled_row(cells, where) for where, cells in rows)
        return
    header = rows[titled[0]][1]
    rows = [row for row in rows[titled[0] :] if row[1] != header]
    columns = _columns(header, [cells for _, cells in rows], str(path))
    if unread := [title for index, title in enumerate(header) if title and index not in columns.values()]:
        say(f"Not read in {path}: {some(unread)}.")
    for where, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(f"{where}, has more cells than the header. Quote a cell that holds {delimiter!r}.")
        yield _titled_row(columns, cells, where)


def _is_code_or_colour(cell: str) -> bool:
    return bool(_codes(cell) or (cell[:1] == "#" and _colour(cell)))


def _is_header(cells: list[str], column_count: int) -> bool:
    roles = [role[0] for role in map(_role, cells) if role]
    return len(roles) >= 2 if column_count > 1 else roles in (["name"], ["codes"], ["colour"])


def _role(title: str) -> tuple[str, int] | None:
    bare = re.sub(r"\(.*\)|\W", "", name_key(title))
    found = (
        (role, rank)
        for role, patterns in _TITLES.items()
        for rank, each in enumerate(patterns)
        if re.fullmatch(each, bare)
    )
    return next(found, None)


def _columns(header: Sequence[str], rows: list[list[str]], where: str) -> dict[str, int]:
    ranked: dict[tuple[str, int], list[int]] = {}
    for index, title in enumerate(header):
        if role := _role(title):
            is_numeric = all(re.fullmatch(_CODES, cell) for cells in rows for cell in cells[index : index + 1])
            ranked.setdefault(("codes", 1) if role == ("name", 1) and is_numeric else role, []).append(index)
    columns: dict[str, int] = {}
    for (name, _), indexes in sorted(ranked.items()):
        if name not in columns and len(indexes) > 1:
            raise UserError(f"In {where}, which of {some([header[index] for index in indexes])} is meant? Keep one.")
        columns.setdefault(name, indexes[0])
    return columns


def _titled_row(columns: dict[str, int], cells: list[str], where: str) -> Entry:
    own = {role: cells[index].strip() if index < len(cells) else "" for role, index in columns.items()}
    colour = own.get("colour") or " ".join(own.get(channel, "") for channel in ("red", "green", "blue")).strip()
    codes, parsed = _codes(own.get("codes", "")), _colour(colour)
    if colour and not parsed:
        raise UserError(f"{where}: {colour!r} is not a colour. Write #rrggbb.")
    if not codes and ("codes" in own and (own["codes"] or not parsed)):
        raise UserError(f"{where}: {own['codes']!r} is not a code. Write a whole number, several as 3+4, or 13-19.")
    if not own.get("name", codes or parsed):
        raise UserError(f"{where} has no class name.")
    return Entry(codes, own.get("name") or str(codes[0] if codes else parsed), parsed, own.get("into", ""))


def _unlabelled_row(cells: list[str], where: str) -> Entry:
    """Each cell tells by its form what it is."""
    cells = [cell.strip() for cell in cells if cell.strip()]
    codes, colours = (
        [cell for cell in cells if _codes(cell)],
        [cell for cell in cells if cell[0] == "#" and _colour(cell)],
    )
    names = [cell for cell in cells if cell not in codes and cell not in colours]
    if not cells or max(map(len, (codes, colours, names))) > 1:
        raise UserError(
            f"{where}: cannot tell the code, name and colour in {', '.join(cells)!r}. "
            "Write 1=building,2=road, or give a file with the header code,name,colour."
        )
    return Entry(_codes(codes[0]) if codes else (), (names or cells)[0], _colour(colours[0]) if colours else None)


def _codes(text: str) -> tuple[int, ...]:
    """Empty unless all of the text is codes."""
    if not re.fullmatch(rf"{_CODES}([\s+;,|]+{_CODES})*", text):
        return ()
    spans = [range(int(first), int(last or first) + 1) for first, last in re.findall(_CODES, text)]
    return (
        tuple(code for span in spans for code in span)
        if all(0 < len(span) <= _MOST_CODES_IN_A_RANGE for span in spans)
        else ()
    )


def _colour(text: str) -> str | None:
    if digits := re.fullmatch(r"(?:#|0x)?([0-9a-f]{6})(?:ff)?", text.lower()):
        return f"#{digits[1]}"
    channels = re.fullmatch(r"(?:rgb)?[(\[]?(\d+)[\s,;]+(\d+)[\s,;]+(\d+)(?:[\s,;]+255)?[)\]]?", text.lower())
    return (
        f"#{bytes(map(int, channels.groups())).hex()}" if channels and max(map(int, channels.groups())) < 256 else None
    )
