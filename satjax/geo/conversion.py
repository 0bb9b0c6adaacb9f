"""Converts between the encodings that bands declare, so that one data set can hold several."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from satjax.errors import UserError
from satjax.geo.band_info import BandInfo
from satjax.geo.raster import Conversion, Raster
from satjax.geo.units import METRES


class LinearMap(NamedTuple):
    """A stored value times `gain`, plus `bias`, is the same quantity in the other encoding."""

    gain: float = 1.0
    bias: float = 0.0


def has_same_range(source: BandInfo, source_dtype: str, target: BandInfo, target_dtype: str) -> bool:
    """Reflectance may be int16 as well as uint16. Another bit depth, or floats for integers, may mean anything."""
    dtypes = np.dtype(source.value_type or source_dtype), np.dtype(target.value_type or target_dtype)
    return len({"float" if dtype.kind == "f" else dtype.itemsize for dtype in dtypes}) == 1


def compute_linear_map(source: BandInfo, target: BandInfo) -> LinearMap | None:
    """Returns the map between two encodings, counting a missing scale as 1. None if their units do not convert."""
    units = source.normalized_unit, target.normalized_unit
    if units[0] == units[1]:
        factor = 1.0
    elif units[0] in METRES and units[1] in METRES:
        factor = METRES[units[0]] / METRES[units[1]]
    elif not all(units) and (source.scale, source.offset) == (target.scale, target.offset) != (1, 0):
        return LinearMap()  # The same steps, whose unit one side leaves out.
    else:
        return None
    return LinearMap(factor * source.scale / target.scale, (factor * source.offset - target.offset) / target.scale)


def find_linear_map(source: BandInfo, source_dtype: str, target: BandInfo, target_dtype: str) -> LinearMap | None:
    """Returns the map from `source` to `target`, or None unless both declare an encoding or both are alike."""
    if source.is_declared and target.is_declared:
        return compute_linear_map(source, target)
    if source.is_declared or target.is_declared:
        return None
    are_codes = source.categorical and target.categorical
    return LinearMap() if are_codes or has_same_range(source, source_dtype, target, target_dtype) else None


def harmonize_rasters(rasters: Sequence[Raster], names: Sequence[str]) -> None:
    """Makes all `rasters` return the bands `names` in one dtype, and in the encodings of the first raster.

    The dtype holds every file's values: it is float32 if any scale, offset or unit differs.
    """
    representatives = {_get_band_key(raster): raster for raster in reversed(rasters)}
    reference, reference_dtype = rasters[0], rasters[0].header.layout.dtype
    targets = {band.name: band for band in reference.stored_bands if band.name in names}
    maps = {key: _find_band_maps(raster, reference, targets) for key, raster in representatives.items()}
    dtypes = {raster.header.layout.dtype for raster in representatives.values()}
    is_rescaled = any(band_map != LinearMap() for band_maps in maps.values() for band_map in band_maps)
    dtype = np.result_type(*dtypes).name
    dtype = "float32" if is_rescaled and not dtype.startswith("complex") else dtype
    for name, target in targets.items():
        value_type = target.value_type or reference_dtype
        if value_type != dtype and (is_rescaled or not target.is_declared):
            targets[name] = dataclasses.replace(target, value_type=value_type)
    conversions: dict[object, Conversion | None] = {}
    for key, raster in representatives.items():
        bands = tuple(targets.get(band.name, band) for band in raster.stored_bands)
        gains, biases = zip(*maps[key], strict=True)
        is_needed = is_rescaled or dtype != raster.header.layout.dtype or bands != raster.stored_bands
        conversions[key] = Conversion(dtype, bands, gains, biases) if is_needed else None
    for raster in rasters:
        raster.conversion = conversions[_get_band_key(raster)]


def _get_band_key(raster: Raster) -> object:
    """Returns a key that is equal for rasters with the same bands. Hashing each one's layout would be slow."""
    return id(raster.header.layout), raster.naming, id(raster.declarations)


def _find_band_maps(raster: Raster, reference: Raster, targets: dict[str, BandInfo]) -> list[LinearMap]:
    dtype, reference_dtype, band_maps = raster.header.layout.dtype, reference.header.layout.dtype, []
    for band in raster.stored_bands:
        target = targets.get(band.name)
        band_map = find_linear_map(band, dtype, target, reference_dtype) if target else LinearMap()
        if target and band_map is None:
            remedy = (
                "These units do not convert. Store the band in one unit."
                if band.is_declared and target.is_declared
                else "Declare the scale of the files that have none: in the files, or after the band's name in "
                "--bands or data.bands, as in ndsm@0.2m or red@0.0001."
            )
            raise UserError(
                f"Band {band.name} is {band.format_encoding(dtype)} in {raster.header.path}, but "
                f"{target.format_encoding(reference_dtype)} in {reference.header.path}. {remedy}"
            )
        band_maps.append(band_map or LinearMap())
    return band_maps
