"""Encodes the pixel labels of a tile as features of a packed record."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from rasterio.windows import Window

from satjax.data.labelling import Labelling, Layers
from satjax.data.records import MaskEncoding
from satjax.geo.class_tables import listed
from satjax.geo.file_kinds import located
from satjax.geo.mask_layers import Layer, MaskFile, Patch, Value, whole_numbers
from satjax.geo.masks import Masks, Survey
from satjax.geo.places import Box
from satjax.geo.raster import Raster
from satjax.pixels import IGNORED

_NO_VALUE = -1


@dataclasses.dataclass(frozen=True)
class MaskEncoder:
    """A mask file keeps its own values. Polygons, and several masks on one image, become indexes into `values`."""

    layers: Layers
    values: list[Value]
    masks: Masks | None  # Present if the labels' classes had to be determined.
    labelling: Labelling

    @classmethod
    def create(cls, path: str, rasters: Sequence[Raster], layers: Layers, labelling: Labelling) -> "MaskEncoder":
        """Check the options in `labelling` against the `layers` of `rasters`, which are the data at `path`."""
        has_options = any(option is not None for option in (labelling.classes, labelling.ignore, labelling.background))
        has_several_masks = any(len(image_layers) > 1 for image_layers in layers.values())
        masks = labelling.masks([(path, rasters, layers)]) if has_options or has_several_masks else None
        indexed_rasters = [raster for raster in rasters if _needs_value_indexes(layers.get(raster.header.path, []))]
        survey = masks.survey if masks else Survey(layers, ("pack", str(located(path))))
        return cls(layers, list(survey.seen(indexed_rasters)), masks, labelling)

    def describe_labels(self) -> dict[str, Any]:
        """Return the keys of the data set's description that `records` reads the masks by."""
        return {
            "mask_values": self.values,
            "legend": self.masks.legend.description() if self.masks and self.labelling.classes is not None else None,
            "ignore": listed(self.labelling.ignore),
            "background": self.labelling.background,
        }

    def encode_tile(self, raster: Raster, box: Box) -> dict[str, Any]:
        """Return the mask features for the tile at `box` of `raster`."""
        top, left, height, width = box
        window = Window(left, top, width, height)
        layers = self.layers.get(raster.header.path, [])
        palette = np.zeros((256, 4), np.uint8)
        is_nodata = np.zeros((height, width), bool)
        if layers and isinstance(mask := layers[0], MaskFile) and not _needs_value_indexes(layers):
            stored, valid = mask.stored(raster.header, window)
            codes = whole_numbers(mask.path, stored, valid).astype(np.int32)
            is_nodata = valid & (stored == mask.nodata).all(-1)
            encoding = MaskEncoding.CODES
            if mask.palette is not None:
                palette[: len(mask.palette)] = mask.palette[:256]
                if any(value and value.loose_code for value in mask.read(raster.header, window).values):
                    encoding = MaskEncoding.PICTURE_PALETTE
        else:
            indexes = self._read_value_indexes(raster, layers, window)
            valid = indexes != _NO_VALUE
            codes = np.maximum(indexes, 0)[..., None]
            encoding = MaskEncoding.VALUE_INDEXES
        # A last tile overlaps the one before it, whose labels must not count twice.
        valid[: -top % height] = valid[:, : -left % width] = False
        return {
            "mask": codes,
            "mask_valid": valid & ~is_nodata,
            "mask_nodata": valid & is_nodata,
            "mask_palette": palette,
            "mask_encoding": encoding.value,
        }

    @functools.cached_property
    def _value_indexes(self) -> dict[Value, int]:
        return {value: index for index, value in enumerate(self.values)}

    def _read_value_indexes(self, raster: Raster, layers: list[Layer], window: Window) -> np.ndarray:
        box = window.row_off, window.col_off, window.height, window.width
        indexes = np.full(box[2:], _NO_VALUE, np.int32)
        if len(layers) == 1:
            return self._expand_patch(layers[0].read(raster.header, window))
        if self.masks and layers:
            # Each pixel takes a value of the class that training reads, which is none where the masks disagree.
            classes = self.masks.read(raster, *box)
            for _, patch in self.masks.survey.patches(raster, *box):
                patch_classes = patch.painted(
                    [self.masks.numbers[value] if value else IGNORED for value in patch.values]
                )
                patch_indexes = self._expand_patch(patch)
                np.copyto(indexes, patch_indexes, where=(patch_classes == classes) & (patch_indexes != _NO_VALUE))
        return indexes

    def _expand_patch(self, patch: Patch) -> np.ndarray:
        indexes = np.array([self._value_indexes[value] if value else _NO_VALUE for value in patch.values], np.int32)
        return np.repeat(indexes[patch.runs], patch.lengths).reshape(patch.shape)


def _needs_value_indexes(layers: Sequence[Layer]) -> bool:
    return len(layers) > 1 or any(not isinstance(layer, MaskFile) for layer in layers)
