"""The dtype of a stack, and how its band of heights is stored."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from satjax.errors import UserError
from satjax.geo.band_info import BandInfo
from satjax.geo.units import HEIGHT_STEP
from satjax.prepare.inputs import Imagery

NOISE_METRES = 1  # Elevation models of the same ground differ by up to this much.
_WIDER_DTYPES = ("uint16", "int16", "int32")


class StackEncoding(NamedTuple):
    image_bands: tuple[BandInfo, ...]  # `value_type` is set on all, to the dtype that they are read in.
    min_dtype: str  # It holds the imagery, and heights up to 51 m if they are in steps.
    height_format: str | None  # "steps", "clipped_steps" or "metres"; None without heights.

    @classmethod
    def create(cls, imagery: Sequence[Imagery], has_heights: bool, heights: str) -> "StackEncoding":
        """`heights` is the value of --heights."""
        bands = tuple(
            dataclasses.replace(band, value_type=band.value_type or source.rasters[0].dtype)
            for source in imagery
            for band in source.bands
        )
        names = [band.name for band in bands] + ["ndsm"] * has_heights
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two inputs have the band {duplicate}. Drop one with -, as in --image PATH:nir,-,-.")
        dtypes = [source.rasters[0].dtype for source in imagery]
        if not has_heights:
            return cls(bands, np.result_type(*dtypes).name, None)
        if heights == "metres" or (heights == "auto" and set(dtypes) != {"uint8"}):
            return cls(bands, np.result_type(*dtypes, "float32").name, "metres")
        return cls(bands, np.result_type(*dtypes, "uint8").name, "steps" if heights == "auto" else "clipped_steps")

    def encode_heights(self, metres: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the stored values of `metres`, as floats, and how many were clipped."""
        if self.height_format == "metres":
            return metres, 0
        steps = np.floor(np.where(metres < -NOISE_METRES, metres, metres.clip(0)) / HEIGHT_STEP + 1e-3)
        if self.height_format == "steps":
            return steps, 0
        clipped_steps = steps.clip(0, 255)
        return clipped_steps, int(np.count_nonzero(clipped_steps != steps))

    def select_dtype(self, min_value: float, max_value: float) -> str:
        """Returns the narrowest dtype for the imagery and for stored heights from `min_value` to `max_value`."""
        if self.height_format != "steps":
            return self.min_dtype
        dtypes = (self.min_dtype, *_WIDER_DTYPES)
        return next((d for d in dtypes if np.iinfo(d).min <= min_value and max_value <= np.iinfo(d).max), "float32")

    def get_bands(self, dtype: str) -> list[BandInfo]:
        """Returns the bands of an output of `dtype`, with a `value_type` on those that it widens."""
        bands = [
            dataclasses.replace(band, value_type=None) if band.value_type == dtype else band
            for band in self.image_bands
        ]
        if self.height_format:
            bands.append(BandInfo("ndsm", unit="m", scale=1.0 if self.height_format == "metres" else HEIGHT_STEP))
        return bands
