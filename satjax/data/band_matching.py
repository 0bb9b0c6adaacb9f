"""Names the bands of a set of rasters, and checks that one model can read them all."""

import dataclasses
import functools
from typing import Any

import numpy as np

from satjax.config import DEFAULT_BANDS
from satjax.data.as_trained import apply_reading
from satjax.data.opening import open_rasters
from satjax.errors import UserError
from satjax.geo.bands import with_default
from satjax.geo.common_names import match_names
from satjax.geo.conversion import harmonize_rasters
from satjax.geo.raster import Options, Raster
from satjax.messages import counted, say

MAX_CHIP_PIXELS = 128**2
_BYTES_BESIDE_A_CHIP = 2048
_MOST_BYTES_KEPT = 2**29


def open_alike(
    path: str,
    options: Options,
    use_bands: tuple[str, ...] | None = None,
    default_bands: tuple[str, ...] = (),
    reading: dict[str, Any] | None = None,
) -> tuple[list[Raster], tuple[str, ...]]:
    """The rasters at `path` and the bands to use. Refuses files that one model could not read alike.

    `reading` is how a model's training files were read.
    """
    return alike(open_rasters(path, options), options, use_bands, default_bands, reading)


def alike(
    rasters: list[Raster],
    options: Options,
    use_bands: tuple[str, ...] | None,
    default_bands: tuple[str, ...] = (),
    reading: dict[str, Any] | None = None,
) -> tuple[list[Raster], tuple[str, ...]]:
    if reading and options.bands is None:
        apply_reading(rasters, reading, f"{options.prefix}bands")
    _fill_names(rasters, default_bands)
    names = use_bands or tuple(map(str, rasters[0].naming.names))
    _rename_matching_bands(rasters, names)
    kinds = select_one_per_layout(rasters)
    for raster in kinds:
        _check_imagery(raster, options.prefix)
        _check_names(raster, names, None if use_bands else rasters[0], options.prefix)
    _check_declarations(kinds, options)
    harmonize_rasters(rasters, names)
    _keep_small_chips(rasters)
    return rasters, names


def _check_declarations(rasters: list[Raster], options: Options) -> None:
    """Refuses an encoding that applies to none of `rasters`, if it adds to what they declare: it would be ignored."""
    for declaration in options.declarations:
        bands = [(raster, band) for raster in rasters for band in raster.stored_bands if band.name == declaration.name]
        if not all(band.contradicts(declaration) for _, band in bands):
            continue
        for raster, band in bands:
            adds_scale = band.scale == 1 != declaration.scale and not raster.header.layout.dtype.startswith("float")
            adds_offset = band.scale == declaration.scale and band.offset == 0 != declaration.offset
            if adds_scale or adds_offset:
                raise UserError(
                    f"{options.bands_key or options.prefix + 'bands'} has {declaration.format_declaration()}, but "
                    f"{raster.header.path} declares {band.format_declaration()}. Give that band's name alone, or "
                    "correct the file with gdal_edit -scale and -offset."
                )
        for raster, band in bands[:1]:
            say(f"{raster.header.path} declares {band.format_declaration()}, which overrules the given encoding.")


def _rename_matching_bands(rasters: list[Raster], names: tuple[str, ...]) -> None:
    """Gives bands such as b04 and red, which are the same, the name that `names` has for them."""
    renamed = {}
    for raster in select_one_per_layout(rasters):
        old_names = raster.naming.names
        if None not in old_names and (new_names := match_names(tuple(map(str, old_names)), names)) != old_names:
            mapping = dict(zip(old_names, new_names, strict=True))
            declarations = (dataclasses.replace(x, name=mapping.get(x.name, x.name)) for x in raster.declarations)
            renamed[id(raster.header.layout)] = raster.naming._replace(names=new_names), tuple(declarations)
    for raster in rasters if renamed else ():
        raster.naming, raster.declarations = renamed.get(id(raster.header.layout), (raster.naming, raster.declarations))


def select_one_per_layout(rasters: list[Raster]) -> list[Raster]:
    """The first raster of each layout, which also fixes its naming. Rasters of one layout share the object."""
    return list({id(raster.header.layout): raster for raster in reversed(rasters)}.values())


def _keep_small_chips(rasters: list[Raster]) -> None:
    """Opening a small chip costs far more than its pixels, and can take as long as a small model's step on it."""
    total, itemsize = 0, np.dtype(rasters[0].header.layout.dtype).itemsize
    for raster in rasters:
        pixels = raster.header.height * raster.header.width
        total += pixels * (len(raster.header.layout.colours) * itemsize + 1) + _BYTES_BESIDE_A_CHIP
        if pixels > MAX_CHIP_PIXELS or total > _MOST_BYTES_KEPT:
            return
    for raster in rasters:
        raster.keep_in_memory = True


def _fill_names(rasters: list[Raster], default: tuple[str, ...]) -> None:
    filled, named = 0, functools.cache(lambda naming: with_default(naming, default))
    needs_bytes = ",".join(default) == DEFAULT_BANDS  # They describe FLAIR's files. A drone's five bands are others.
    for raster in rasters:
        if None in raster.naming.names and (raster.header.layout.dtype == "uint8" or not needs_bytes):
            raster.naming = named(raster.naming)
            filled += None not in raster.naming.names
    if filled:
        say(f"Reading {counted(filled, 'file')} without band names as {','.join(default)}. If not, set data.bands.")


def _check_imagery(raster: Raster, prefix: str) -> None:
    path, layout = raster.header.path, raster.header.layout
    if "palette" in layout.colours:
        raise UserError(
            f"{path} holds palette indices, not imagery. Leave it out, or convert it with gdal_translate -expand rgb."
        )
    if layout.dtype.startswith("complex"):
        raise UserError(f"{path} holds complex samples. Convert them to amplitude or decibels first.")
    if None in raster.naming.names:
        raise UserError(
            f"{path} has {counted(len(raster.naming.names), 'band')} ({raster.naming}) of {layout.dtype}, which the "
            f"default names do not fit. Set {prefix}bands to their names in file order, such as red,green,blue,nir."
        )


def _check_names(raster: Raster, names: tuple[str, ...], first: Raster | None, prefix: str) -> None:
    file_names, in_config = tuple(map(str, raster.naming.names)), prefix == "data."
    description = f"{raster.header.path} has {counted(len(file_names), 'band')} ({raster.naming})"
    if first and set(file_names) != set(names):
        raise UserError(
            f"{description}, but {first.header.path} has {len(names)} ({','.join(names)}). "
            + ("Remove one kind, or set data.use_bands to the bands that they share." if in_config else "Remove one.")
        )
    if missing := [name for name in names if name not in file_names]:
        keys = "data.use_bands and data.bands" if in_config else "--bands"
        raise UserError(f"{description}, and lacks {','.join(missing)}. Check {keys}.")
