"""Names and declares a file's bands as the user did for a model's own training files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from satjax.errors import UserError
from satjax.geo.band_info import BandInfo
from satjax.geo.bands import Naming, declared_naming, given_naming, overrules, with_default
from satjax.geo.raster import Raster
from satjax.messages import counted, say

READING_KEYS = ("training_files", "overruled_names", "declared_bands")


def describe_reading(rasters: Sequence[Raster], names: Sequence[str]) -> dict[str, Any]:
    """Returns what a model stores of how `rasters`, one of each layout, were read for the bands `names`."""
    training_files, overruled_names, declared_bands = set(), set(), {}
    for raster in rasters:
        layout, naming = raster.header.layout, raster.naming
        named = {naming.alpha: "alpha"} | dict(zip(naming.indexes, naming.names, strict=True))
        training_files.add((layout.dtype, tuple(named.get(index) or "-" for index in range(len(layout.bands)))))
        if overrules(naming, declared_naming(layout)):
            overruled_names.add(str(declared_naming(layout)))
        undeclared_bands = dataclasses.replace(raster, declarations=()).stored_bands
        for band, undeclared in zip(raster.stored_bands, undeclared_bands, strict=True):
            if band != undeclared:
                declared_bands[layout.dtype, band.name] = {"dtype": layout.dtype, **dataclasses.asdict(band)}
    return {
        "training_files": [{"dtype": dtype, "bands": list(order)} for dtype, order in sorted(training_files)],
        "overruled_names": sorted(overruled_names),  # What files said of their bands, where the user knew better.
        "declared_bands": [declared_bands[key] for key in sorted(declared_bands)],  # What the user gave after an @.
        "declared_nodata": find_common_nodata(rasters, names),
    }


def find_common_nodata(rasters: Sequence[Raster], names: Sequence[str]) -> float | None:
    """Returns the nodata value that `rasters` all declare for the bands `names`, if there is one.

    Bands that are rescaled do not count, since a model's input is in the encoding that they are converted to.
    """
    values = set()
    for raster in rasters:
        conversion = raster.conversion
        for position, (index, name) in enumerate(zip(raster.naming.indexes, raster.naming.names, strict=True)):
            if name in names and (
                not conversion or (conversion.gains[position], conversion.biases[position]) == (1, 0)
            ):
                values.add(raster.header.layout.nodata[index])
    return values.pop() if len(values) == 1 else None


def apply_reading(rasters: list[Raster], reading: dict[str, Any], key: str) -> None:
    """`reading` has `READING_KEYS`, and `key` is the option by which the user names bands."""
    results: dict[int, tuple[Naming, tuple[BandInfo, ...]]] = {}  # Rasters of one layout share the object.
    for raster in rasters:
        if id(raster.header.layout) not in results:
            raster.naming = _get_naming(raster, reading, key)
            results[id(raster.header.layout)] = raster.naming, _get_declarations(raster, reading, key)
        raster.naming, raster.declarations = results[id(raster.header.layout)]


def _get_naming(raster: Raster, reading: dict[str, Any], key: str) -> Naming:
    header, naming = raster.header, raster.naming
    if str(naming) in reading["overruled_names"]:
        raise UserError(
            f"{header.path} names its bands {naming}. So did the model's training files, and data.bands overruled "
            f"them. Say with {key} what these files hold."
        )
    kind = header.layout.dtype, len(header.layout.colours)
    orders = [file["bands"] for file in reading["training_files"] if (file["dtype"], len(file["bands"])) == kind]
    if None not in naming.names or len(orders) != 1:
        return naming
    if None in with_default(naming, tuple(orders[0][band] for band in naming.indexes)).names:
        return naming
    say(f"Reading {counted(kind[1], 'band')} without names as in training: {','.join(orders[0])}. If not, set {key}.")
    return given_naming(header, tuple(orders[0]), key)


def _get_declarations(raster: Raster, reading: dict[str, Any], key: str) -> tuple[BandInfo, ...]:
    dtype = raster.header.layout.dtype
    declarations = tuple(BandInfo.from_dict(band) for band in reading["declared_bands"] if band["dtype"] == dtype)
    declared_bands = dataclasses.replace(raster, declarations=declarations).stored_bands
    for band, declared in zip(raster.stored_bands, declared_bands, strict=True):
        if declared.is_declared and not band.is_declared:
            say(f"Reading band {band.name} as in training: {declared.format_encoding(dtype)}. If not, set {key}.")
    return declarations
