"""What the input pipeline hands to the device, and what it knows of the pixels' meaning."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from satjax.geo.band_info import BandInfo
from satjax.pixels import IGNORED


class Batch(NamedTuple):
    """Square crops, or whole images, in their stored type. Arrays are NumPy's on the host and JAX's in the step."""

    pixels: Any  # [batch, size, size, bands]; a smaller tile fills the top left corner.
    valid: Any  # [batch, size, size], bool.
    side: Any  # [batch], the height of the part that holds the crop.
    gsd: Any  # [batch], the file's GSD over the model's reference GSD.
    number: Any  # [batch], the sample's place in the whole run, which keys its randomness.
    weight: Any  # [batch], 0 for the rows that pad a batch to a multiple of the device count.
    width: Any = None  # [batch], that part's width.
    label: Any = None  # [batch, classes], bool.
    mask: Any = None  # [batch, size, size], each pixel's class or IGNORED. The part may then run past the array.
    place: Any = None  # [batch, 2], the latitude and longitude, for a model that takes them.
    unlabelled: Any = None  # [batch], bool: the rows whose `label` says nothing.


def blank_batch(
    rows: int, size: int, bands: int, dtype: str, classes: int = 0, masks: bool = False, placed: bool = False
) -> Batch:
    """Padding alone. With `classes` it is for whole, labelled images, and with `masks` for labelled pixels."""
    return Batch(
        # JAX would wrap 64-bit integers around.
        pixels=np.zeros((rows, size, size, bands), dtype if np.dtype(dtype).itemsize < 8 else np.float32),
        valid=np.zeros((rows, size, size), bool),
        side=np.full(rows, size, np.int32),
        gsd=np.ones(rows, np.float32),
        number=np.zeros(rows, np.uint32),
        weight=np.zeros(rows, np.float32),
        width=np.full(rows, size, np.int32),
        label=np.zeros((rows, classes), bool) if classes else None,
        mask=np.full((rows, size, size), IGNORED, np.uint8) if masks else None,
        place=np.zeros((rows, 2), np.float32) if placed else None,
    )


def takes_coordinates(model: Mapping[str, Any]) -> bool:
    """From a config's or a saved model's `model` keys."""
    return model.get("coordinates", "none") != "none"


@dataclasses.dataclass(frozen=True)
class Band(BandInfo):
    """A band with the statistics of its stored values."""

    mean: float
    std: float

    @property
    def is_radar(self) -> bool:
        return bool(re.fullmatch(r"(.*_)?[hv]{2}(_.*)?", self.name))

    @property
    def is_in_decibels(self) -> bool:
        """A power or an amplitude is never negative."""
        return self.unit.lower() == "db" if self.unit else self.is_radar and self.mean < 0


class Ground(NamedTuple):
    """How a file's GSD becomes a multiple of the model's reference GSD."""

    reference: float | None  # Metres; None if no file had a GSD.
    unknown: float = 1.0  # The multiple that a file without a GSD counts as.

    def relative(self, gsd: float | None) -> float:
        return gsd / self.reference if gsd and self.reference else self.unknown
