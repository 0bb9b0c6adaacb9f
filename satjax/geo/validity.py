"""The rule that tells valid pixels from nodata. It runs on NumPy arrays, and on JAX arrays inside an export."""

import collections
import functools
import math
import operator
from collections.abc import Container, Sequence
from typing import Any

# Values this far from zero are fill values, never measurements, so one band that holds it invalidates the pixel.
MIN_SENTINEL_MAGNITUDE = 999
MIN_TYPE_LIMIT_MAGNITUDE = 1e30  # Tools write a float type's limit with few digits.
HALF_FLOAT_PRECISION = 2**-10


def compute_valid_mask(
    pixels: Any,
    nodata: Sequence[float | None],
    used_bands: Sequence[int] | None = None,
    alpha_band: int | None = None,
    categorical_bands: Container[int] = (),
    relative_tolerance: float = 0.0,
) -> Any:
    """Returns the boolean mask [...] of the valid `pixels` [..., bands], or True if no value could be invalid.

    Args:
      pixels: stored values.
      nodata: each band's nodata value; None or NaN for a band without one.
      used_bands: the bands in which a sentinel or a non-finite value invalidates the pixel; by default all.
      alpha_band: the transparency band.
      categorical_bands: bands of codes, which mark missing data by a code of their own.
      relative_tolerance: the rounding error of the stored values.
    """
    data_bands = [band for band in range(pixels.shape[-1]) if band != alpha_band]
    used_bands = data_bands if used_bands is None else used_bands
    conditions = [] if alpha_band is None else [pixels[..., alpha_band] > 0]
    bands_by_nodata = collections.defaultdict(list)
    for band in data_bands:
        if (value := nodata[band]) is not None and not math.isnan(value):
            bands_by_nodata[value].append(band)
    for value, bands in bands_by_nodata.items():
        differs = {band: _compute_difference_mask(pixels[..., band], value, relative_tolerance) for band in bands}
        if abs(value) >= MIN_SENTINEL_MAGNITUDE:
            conditions += [differs[band] for band in bands if band in used_bands]
        elif any(band in used_bands for band in bands):  # A dark pixel is 0 in one or two bands, and is real.
            measured_bands = select_measured_bands(bands, categorical_bands)
            conditions.append(functools.reduce(operator.or_, map(differs.__getitem__, measured_bands)))
    if pixels.dtype.kind in "fc":
        conditions += [abs(pixels[..., band]) < math.inf for band in used_bands]  # NaN fails the comparison too.
    return functools.reduce(operator.and_, conditions) if conditions else True


def select_measured_bands(bands: Sequence[int], categorical_bands: Container[int]) -> Sequence[int]:
    """Returns those of `bands` that must all hold a small nodata value, such as 0, to make a pixel invalid."""
    return [band for band in bands if band not in categorical_bands] or bands


def _compute_difference_mask(values: Any, nodata: float, relative_tolerance: float) -> Any:
    if values.dtype.kind == "f" and abs(nodata) > MIN_TYPE_LIMIT_MAGNITUDE:
        return values * math.copysign(1, nodata) < MIN_TYPE_LIMIT_MAGNITUDE
    if relative_tolerance and math.isfinite(nodata):
        return abs(values - nodata) > relative_tolerance * abs(nodata)
    return values != nodata
