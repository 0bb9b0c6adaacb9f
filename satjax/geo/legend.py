"""The classes of pixels, and which value in the user's labels means which class."""

import collections
import colorsys
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from satjax.errors import UserError
from satjax.geo.class_tables import Entry, Key, listed, parse_key
from satjax.geo.label_cells import name_key
from satjax.geo.mask_layers import Value
from satjax.messages import say, some
from satjax.pixels import IGNORED

_USUAL_IGNORES = (255, 65535)
_GREY_LEVELS_FROM = 101  # Beside codes as high as this, 255 may be the brightest class.


class PixelClass(NamedTuple):
    code: int  # What a map holds.
    name: str
    colour: str
    keys: tuple[Key, ...]  # The codes, colours and names that mean it in labels.


@dataclasses.dataclass(frozen=True)
class Legend:
    classes: tuple[PixelClass, ...]
    ignored: tuple[Key, ...] = ()
    unscored: tuple[str, ...] = ()  # Learned, and counted against the others, but left out of the mean IoU.

    @classmethod
    def of(cls, entries: Sequence[Entry], key: str) -> "Legend":
        """Entries of one name are merged. Those named ignore are ignored."""
        groups: dict[str, list[Entry]] = {}
        for entry in entries:
            groups.setdefault(name_key(entry.into or entry.name), []).append(entry)
        owners: dict[int, str] = {}
        for name, code in ((name, code) for name, own in groups.items() for entry in own for code in entry.codes):
            if owners.setdefault(code, name) != name:
                raise UserError(f"{key} gives the code {code} to both {owners[code]} and {name}.")
        ignored = _keys(groups.pop("ignore", []))
        if not 2 <= len(groups) <= IGNORED:
            raise UserError(f"{key} has {len(groups):,} classes. Give 2 to {IGNORED}.")
        free, classes = (code for code in itertools.count(1) if code not in owners), []
        for number, own in enumerate(groups.values()):
            codes = [code for entry in own for code in entry.codes] or [next(free)]
            colour = next((entry.colour for entry in own if entry.colour), None) or distinct_colour(number)
            classes.append(PixelClass(codes[0], own[0].into or own[0].name, colour, _keys(own)))
        return cls(tuple(classes), ignored)

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Legend":
        classes = (PixelClass(**each | {"keys": tuple(each["keys"])}) for each in description["classes"])
        return cls(tuple(classes), tuple(description["ignored"]), tuple(description["unscored"]))

    def description(self) -> dict[str, Any]:
        classes = [each._asdict() | {"keys": list(each.keys)} for each in self.classes]
        return {"classes": classes, "ignored": list(self.ignored), "unscored": list(self.unscored)}

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.classes]

    def number(self, name: str, key: str) -> int:
        """Of the class with this name or code, which the option `key` gave."""
        if (number := self.numbers().get(parse_key(name), IGNORED)) == IGNORED:
            raise UserError(f"{key} names {name!r}, which is none of the classes: {some(self.names)}.")
        return number

    def numbers(self) -> dict[Key, int]:
        """A colour that several classes are shown in means none of them."""
        owners = collections.Counter(key for each in self.classes for key in each.keys)
        found = {key: number for number, each in enumerate(self.classes) for key in each.keys if owners[key] == 1}
        return found | dict.fromkeys(self.ignored, IGNORED)

    def without(self, keys: Sequence[Key], fixed: bool) -> "Legend":
        """Ignores these too. A class goes if its name or all of its codes are among them. A model's stays, unscored."""

        def goes(each: PixelClass) -> bool:
            codes = {key for key in each.keys if isinstance(key, int)}
            by_colour = each.colour in keys and each.colour in each.keys and len(codes) < 2
            return bool(codes and codes <= set(keys)) or name_key(each.name) in keys or by_colour

        gone = list(filter(goes, self.classes))
        ignored = tuple(dict.fromkeys([*self.ignored, *keys, *(key for each in gone for key in each.keys)]))
        if fixed:
            return Legend(self.classes, ignored, (*self.unscored, *(each.name for each in gone)))
        return Legend(tuple(each for each in self.classes if each not in gone), ignored, self.unscored)


def interpret(
    seen: Mapping[Value, str], table: Legend | None, ignore: object, prefix: str, fixed: bool = False
) -> tuple[Legend, dict[Value, int]]:
    """The legend, and each value's class in it. `seen` has a file for each value. A `fixed` table is a model's."""
    given = [parse_key(text) for text in listed(ignore)]
    guesses, given = "none" not in given, [key for key in given if key != "none"]
    table = table and table.without(given, fixed)
    known = table.numbers() if table else dict.fromkeys(given, IGNORED)
    keys = _value_keys(seen, known, bool(table))
    unknown = {key for key in keys.values() if key not in known}
    if guesses:
        guessed = _guessed_ignores(keys, unknown, seen, prefix)
        if guessed:
            say(f"Ignoring the label {some(list(map(str, guessed)))}. {prefix}ignore=none would keep it as a class.")
        given, unknown = [*given, *guessed], unknown - set(guessed)
    if table and unknown:
        example = next(seen[value] for value, key in keys.items() if key in unknown)
        remedy = "" if fixed else f"Add them to {prefix}classes, or "
        raise UserError(
            f"The labels hold {some([str(key) for key in sorted(unknown, key=_order)])}, as in {example}, but the "
            f"classes are {some([_shown(each) for each in table.classes])}. {remedy}{'list' if remedy else 'List'} "
            f"them in {prefix}ignore."
        )
    legend = table or _found({value: key for value, key in keys.items() if key in unknown}, given, seen, prefix)
    legend = dataclasses.replace(legend, ignored=tuple(dict.fromkeys([*legend.ignored, *given])))
    numbers = legend.numbers()
    return legend, {value: numbers[key] for value, key in keys.items()}


def _value_keys(seen: Iterable[Value], known: Mapping[Key, int], has_table: bool) -> dict[Value, Key]:
    """Settles, for all files at once, whether palettes and grey pictures hold codes or colours."""
    values = list(seen)
    pictured = [value.colour for value in values if value.code is None and value.colour]
    are_grey = all(colour[1:3] * 3 == colour[1:] for colour in pictured) and not all(each in known for each in pictured)
    loose: set[Any] = {(value.code, value.colour) for value in values if value.loose_code and not value.is_nodata}
    by_colour = len(loose) > len({code for code, _ in loose})  # One entry has several colours.
    if has_table:
        by_colour |= not any(isinstance(key, int) and number != IGNORED for key, number in known.items())
        by_colour |= any(known[colour] != known.get(code) for code, colour in loose if colour in known)
    by_colour |= not are_grey and bool(pictured)

    def key(value: Value) -> Key:
        if value.name is not None:
            return name_key(value.name)
        if value.code is None:
            return int(str(value.colour)[1:3], 16) if are_grey and not by_colour else str(value.colour)
        is_ignored = not has_table and value.colour in known
        return value.colour if value.colour and (by_colour or is_ignored) else value.code

    return {value: key(value) for value in values}


def _guessed_ignores(keys: Mapping[Value, Key], unknown: set[Key], seen: Mapping[Value, str], prefix: str) -> list[Key]:
    """Declared nodata, and the codes that usually mean no label, where nothing suggests that they are classes."""
    nodata = {key for value, key in keys.items() if value.is_nodata and key in unknown}
    usual = {key for key in unknown if isinstance(key, int) and (key < 0 or key in _USUAL_IGNORES)}
    others = sorted(set(keys.values()) - usual - nodata, key=_order)
    high = any(isinstance(key, int) and key >= _GREY_LEVELS_FROM for key in others) and max(
        others, key=_order
    ) in range(255)
    for value, key in keys.items():
        is_doubtful = key in nodata - usual or (key in usual - nodata and (len(others) < 2 or (key == 255 and high)))
        if is_doubtful and not value.is_nodata:
            beside = (
                "other masks declare it as nodata"
                if key in nodata
                else f"beside it there is only {some(list(map(str, others)) or ['nothing'])}"
            )
            raise UserError(
                f"Is {key} a class in {seen[value]}, or does it mean no label? It often does, but {beside}. "
                f"Say {prefix}ignore={key}, or {prefix}ignore=none; or name the classes with data.classes."
            )
    return sorted(usual | nodata, key=_order)


def _found(keys: Mapping[Value, Key], ignored: Sequence[Key], seen: Mapping[Value, str], prefix: str) -> Legend:
    by_key = {key: value for value, key in sorted(keys.items(), key=lambda pair: repr(pair[0]), reverse=True)}
    example = next(iter(seen.values()), "the images")
    if len(by_key) < 2:
        also = f", beside the ignored {some(list(map(str, ignored)))}" if ignored else ""
        raise UserError(
            f"The labels, such as {example}, hold only {some(list(map(str, by_key))) or 'nothing'}{also}. Two "
            f"classes are needed. Name them with data.classes, or set {prefix}ignore=none, or for polygons "
            f"{prefix}background."
        )
    kinds = {"codes" if isinstance(key, int) else "names" if value.name else "colours" for key, value in by_key.items()}
    if "colours" in kinds and len(kinds) > 1:
        raise UserError("Some masks hold codes, and others colours. Give both for each class, in data.classes.")
    if len(by_key) > (64 if "colours" in kinds else IGNORED):
        raise UserError(
            f"The labels, such as {example}, hold {len(by_key):,} different values. If resizing or JPEG "
            "blended them, save them again without loss. Otherwise name the classes with data.classes."
        )
    entries = [
        Entry((key,) if isinstance(key, int) else (), by_key[key].name or str(key), by_key[key].colour)
        for key in sorted(by_key, key=_order)
    ]
    return Legend.of(entries, "The labels")


def _keys(entries: Sequence[Entry]) -> tuple[Key, ...]:
    names = (parse_key(name) for entry in entries for name in (entry.name, entry.into) if name)
    stored = (key for entry in entries for key in (*entry.codes, entry.colour) if key is not None)
    return tuple(dict.fromkeys([*stored, *(name for name in names if isinstance(name, str))]))


def _shown(each: PixelClass) -> str:
    stored = [str(key) for key in each.keys if key != name_key(each.name) and str(key) != each.name]
    return f"{each.name} ({' '.join(stored[:3])})" if stored else each.name


def _order(key: Key) -> tuple[bool, Key]:
    return isinstance(key, str), key


def distinct_colour(number: int) -> str:
    shade = colorsys.hsv_to_rgb((0.6 + number * 0.382) % 1, (0.75, 0.5)[number // 3 % 2], (0.9, 0.65)[number % 2])
    return f"#{bytes(round(255 * channel) for channel in shade).hex()}"
