"""Tells transparency from data in a band tagged alpha. GDAL gives that tag to any fourth 8-bit band, NIR included."""

from collections.abc import Collection
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp

# What one file's values suggest.
DATA = "data"
TRANSPARENCY = "transparency"  # Opaque pixels beside transparent ones.
OPAQUE = "opaque"  # Also what saturated NIR over snow looks like.
ZERO = "zero"  # 0 or 1 throughout, while the other bands vary where it is 0, as NIR is over water.
EMPTY = "empty"  # 0 or 1 throughout, and the other bands are constant where it is 0.

_THUMBNAIL_SIZE, _DETAILED_SIZE = 64, 2048
_MIN_OPAQUE_FRACTION = 0.8  # Of the non-zero values. Resampling leaves partly transparent edges.
_OPAQUE_VALUES = {1, *(2**bit_count - 1 for bit_count in range(7, 33))}  # Int16 has 32767, and NBITS=11 has 2047.


def classify_alpha_band(dataset: Any) -> str | None:
    """Returns what the values of the band tagged alpha in the open rasterio `dataset` suggest; None without one."""
    if ColorInterp.alpha not in dataset.colorinterp:
        return None
    band_index = dataset.colorinterp.index(ColorInterp.alpha)
    values = _read_thumbnail(dataset, _THUMBNAIL_SIZE, band_index + 1)
    if not values.any():  # A thin strip of image may lie between the samples.
        values = _read_thumbnail(dataset, _DETAILED_SIZE, band_index + 1)
    visible = values[values != 0]
    maximum = visible.max(initial=0).item()
    if maximum and (maximum not in _OPAQUE_VALUES or np.mean(visible == maximum) < _MIN_OPAQUE_FRACTION):
        return DATA
    if visible.size == values.size:
        return OPAQUE
    if maximum > 1:
        return TRANSPARENCY
    pixels = _read_thumbnail(dataset, _THUMBNAIL_SIZE)
    hidden_pixels = pixels[:, pixels[band_index] == 0]
    is_constant = (hidden_pixels == hidden_pixels[:, :1]).all()
    return EMPTY if is_constant or dataset.driver in ("PNG", "WEBP") else ZERO


def _read_thumbnail(dataset: Any, size: int, band_number: int | None = None) -> np.ndarray:
    return dataset.read(band_number, out_shape=(min(dataset.height, size), min(dataset.width, size)))


def is_transparency(file_class: str, dataset_classes: Collection[str]) -> bool:
    """Decides for a file of `file_class`, among files with the same bands whose classes are `dataset_classes`."""
    if file_class in (DATA, TRANSPARENCY):
        return file_class == TRANSPARENCY
    if DATA in dataset_classes:
        return False
    return ZERO not in dataset_classes or TRANSPARENCY in dataset_classes or OPAQUE in dataset_classes
