"""Converts between class names and the text of a list's label cell.

A plain cell is read tolerantly, since people type it. A JSON list of strings is read exactly, and can hold any name.
"""

import collections
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from satjax.geo.file_kinds import is_raster, is_vector

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_MISSING_MARKER = re.compile(r"nan|<?na>?|#?n/a|null|-1|#\S+[!?]")


def name_key(name: str) -> str:
    """What is the same in all spellings of a name. Spreadsheets turn 3 into 3.0, and 03 into 3."""
    name = unicodedata.normalize("NFKC", name)  # A Mac spells the accents in folder names differently.
    number = re.fullmatch(r"0*(\d+)(?:[.,]0*)?(?:[eE]\+0+)?", name.strip())
    return number[1] if number else " ".join(name.replace("_", " ").split()).casefold().removesuffix(".")


def is_missing_marker(text: str) -> bool:
    """Return whether tools write `text` for a missing value, as R writes NA."""
    return bool(_MISSING_MARKER.fullmatch(name_key(text)))


def parse_exact_names(cell: str) -> list[str] | None:
    """Return the names in `cell`, or None if it is not a JSON list of strings."""
    try:
        names = json.loads(cell) if cell[:1] == "[" else None
    except (ValueError, RecursionError):
        return None
    return names if isinstance(names, list) and all(isinstance(name, str) and name for name in names) else None


def parse_plain_names(cell: str) -> list[str]:
    """Return the names in `cell`, separated by ; or |, or listed as Python, NumPy or SQL print them."""
    names = re.split("[;|]", cell)
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        quoted_names = [match[1] for match in re.findall(r"""(['"])(.+?)\1""", cell)]
        names = quoted_names or re.split(r",|(?<=[\d.])\s+(?=\d)", cell[1:-1])
    return [name.strip() for name in names if name_key(name)]


def choose_spellings(names: Iterable[str], exact_names: Collection[str] = ()) -> dict[str, str]:
    """Map each of `names` to the most frequent one with its `name_key`. A number such as 3.0 becomes 3.

    Each of `exact_names` maps to itself, and is the choice for its other spellings.
    """
    counts = collections.Counter(names)
    key_counts = collections.Counter(map(name_key, exact_names))
    exact_names_by_key = {name_key(name): name for name in exact_names if key_counts[name_key(name)] == 1}
    spellings_by_key = collections.defaultdict(list)
    for name in sorted(counts, key=lambda name: (counts[name], name.swapcase())):
        spellings_by_key[name_key(name)].append(name)
    chosen_spellings: dict[str, str] = {}
    for key, spellings in spellings_by_key.items():
        is_reformatted_number = key.isdecimal() and (len(spellings) > 1 or not spellings[0].isdecimal())
        spelling = exact_names_by_key.get(key, key if is_reformatted_number else spellings[-1])
        chosen_spellings |= dict.fromkeys(spellings, spelling)
    return chosen_spellings | {name: name for name in exact_names}


def find_exact_directory_names(images: Iterable[str]) -> set[str]:
    """Return the names of the directories of `images` that differ from a sibling's only in spelling."""
    names_by_key = collections.defaultdict(set)
    for directory in map(Path, {image.rpartition("/")[0] for image in images}):
        names_by_key[directory.parent, name_key(directory.name)].add(directory.name)
    return {name for names in names_by_key.values() if len(names) > 1 for name in names}


def find_compound_names(names: Collection[str]) -> list[str]:
    """Return those `names` that may be several labels. CORINE's class names hold commas, slashes and spaces too."""
    normalized_names = {name: " ".join(name.split()).casefold() for name in sorted(names)}
    distinct_names = set(normalized_names.values())
    part_counts = collections.Counter(key for name in distinct_names for key in set(map(name_key, name.split(","))))
    # Labels in combination make more names than words, which real names seldom do.
    are_combined = len(distinct_names) > len({word for name in distinct_names for word in name.split()})
    return [
        original_name
        for original_name, name in normalized_names.items()
        if ("," in name and any(part_counts[name_key(part)] > 1 for part in name.split(",")))
        or (" " in name and are_combined)
        or ("/" in name and not distinct_names.isdisjoint(name.split("/")))
    ]


def format_label_cells(label_sets: Sequence[Sequence[str]], classes: Sequence[str]) -> list[str]:
    """Return a cell for each of `label_sets` that reads back equal: plain if possible, and otherwise JSON."""
    key_counts = collections.Counter(map(name_key, classes))
    used_names = {name for names in label_sets for name in names}
    plain_names = {name for name in used_names if key_counts[name_key(name)] <= 1 and _is_plain_name(name)}
    while compound_names := find_compound_names(plain_names):
        plain_names -= set(compound_names)

    def format_cell(names: Sequence[str]) -> str:
        # A spreadsheet that splits at ; would evaluate a later name that starts like a formula.
        is_plain = plain_names.issuperset(names) and not any(name[0] in "=+-@" for name in names[1:])
        cell = ";".join(names)
        return cell if is_plain and parse_plain_names(cell) == list(names) else json.dumps(names, ensure_ascii=False)

    cells = {names: format_cell(names) for names in set(map(tuple, label_sets))}
    return [cells[tuple(names)] for names in label_sets]


def _is_plain_name(name: str) -> bool:
    is_reserved = is_missing_marker(name) or name.lower() in SPLITS or is_raster(name) or is_vector(name)
    return not is_reserved and parse_plain_names(name) == [name] and choose_spellings([name])[name] == name
