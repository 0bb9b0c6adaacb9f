"""Names a file's bands: from the user, else its descriptions, else its colour tags, else a default."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, parse_declaration
from satjax.geo.common_names import match_names
from satjax.geo.header import Header, Layout
from satjax.messages import counted

_SYNONYMS = {"r": "red", "g": "green", "b": "blue", "near_infrared": "nir", "nearinfrared": "nir"}
_MEANINGLESS = r"((band|layer|channel)_?\d*|gr[ae]y|undefined|palette|)"


class Naming(NamedTuple):
    """How to read the files of one layout."""

    indexes: tuple[int, ...]  # The data bands, counted from 0.
    names: tuple[str | None, ...]  # One for each of those; None where nobody says.
    alpha: int | None  # The transparency band.

    def __str__(self) -> str:
        return ",".join(name or "?" for name in self.names)


def canonical(name: str) -> str:
    name = name.strip().lower()
    name = name if name == "-" else re.sub(r"[\s-]+", "_", name)
    return _SYNONYMS.get(name, name)


def band_in_name(path: str) -> str | None:
    """Of a file that holds one band of a product, such as ..._B8A_20m.jp2 or s1a-iw-grd-vv-....tiff."""
    words = re.split(r"[\W_]+", path.rpartition("/")[2].lower())
    return next((word for word in reversed(words) if re.fullmatch(r"b\d\d?|b8a|[hv]{2}", word)), None)


def parse_bands(text: str | Sequence[str] | None, key: str) -> tuple[BandInfo, ...] | None:
    """Parses bands as typed, such as "Red, Green, Blue, ndsm@0.2m". `key` is the option that they came from."""
    if text is None:
        return None
    bands = []
    for item in re.split("[,;]", text.strip("()[] ")) if isinstance(text, str) else text:
        name, separator, declaration = item.strip(" '\"").partition("@")
        band = parse_declaration(canonical(name), declaration) if separator else BandInfo(canonical(name))
        if not band:
            raise UserError(
                f"{key} has {item!r}. After the @, give a scale, unit and offset, or the word categorical, "
                "as in ndsm@0.2m, red@0.0001-0.1 or scl@categorical."
            )
        bands.append(band)
    kept = [band.name for band in bands if band.name != "-"]
    if not kept or "" in kept or len(set(kept)) < len(kept):
        raise UserError(f"{key} is {text!r}. Give distinct names with commas between, such as red,green,blue,nir.")
    return tuple(bands)


def parse_names(text: str | Sequence[str] | None, key: str) -> tuple[str, ...] | None:
    """Like `parse_bands`, for an option that takes names alone."""
    bands = parse_bands(text, key)
    if bands and any(band != BandInfo(band.name) for band in bands):
        raise UserError(f"{key} is {text!r}, but takes band names without an @.")
    return tuple(band.name for band in bands) if bands else None


def declared_naming(layout: Layout) -> Naming:
    """What the file itself says."""
    described = [canonical(band.name) for band in layout.bands]
    dropped = {band for band, name in enumerate(described) if name == "-"}
    described = ["" if described.count(name) > 1 or re.fullmatch(_MEANINGLESS, name) else name for name in described]
    alpha = layout.alpha if layout.alpha is not None and not described[layout.alpha] else None
    if "alpha" in described:
        alpha = described.index("alpha")

    def name(band: int) -> str | None:
        colour = layout.colours[band]
        meaningless = re.fullmatch(_MEANINGLESS, colour) or colour == "alpha"
        usable = not meaningless and colour not in described and layout.colours.count(colour) == 1
        return described[band] or (colour if usable else None)

    indexes = tuple(band for band in range(len(described)) if band != alpha and band not in dropped)
    return Naming(indexes, tuple(map(name, indexes)), alpha)


def given_naming(header: Header, names: tuple[str, ...], key: str) -> Naming:
    """The user's names, in file order. "-" drops a band, and a true transparency band may be left out."""
    declared, count = declared_naming(header.layout), len(header.layout.colours)
    if len(names) not in (count, len(declared.indexes)):
        raise UserError(
            f"{header.path} has {counted(len(declared.indexes), 'band')}, but {key} names {len(names)} "
            f"({','.join(names)}). Name every band, in file order; - drops one."
        )
    given = dict(zip(range(count) if len(names) == count else declared.indexes, names, strict=True))
    alpha = next((band for band, name in given.items() if name == "alpha"), None)
    if alpha is None and declared.alpha is not None and given.get(declared.alpha, "-") == "-":
        alpha = declared.alpha
    kept = {band: name for band, name in given.items() if name != "-" and band != alpha}
    return Naming(tuple(kept), tuple(kept.values()), alpha)


def overrules(naming: Naming, declared: Naming) -> bool:
    """Returns whether `naming` gives any band another name than the file does, other than its common name."""
    declared_names = match_names([name or "" for name in declared.names], [name or "" for name in naming.names])
    by_index = dict(zip(declared.indexes, declared_names, strict=True))
    return any(
        by_index.get(band, "") not in ("", name) for band, name in zip(naming.indexes, naming.names, strict=True)
    )


def with_default(naming: Naming, default: tuple[str, ...]) -> Naming:
    """Fills in missing names, if the default has as many bands and contradicts nothing in the file."""
    fits = len(default) == len(naming.names) and all(
        name in (None, expected) for name, expected in zip(naming.names, default, strict=True)
    )
    return naming._replace(names=default) if fits else naming
