"""Each image's labelled pixels: where they are, how many of each class, and reading them."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from satjax import storage
from satjax.errors import UserError
from satjax.geo.legend import Legend
from satjax.geo.mask_layers import Layer, MaskFile, Patch, Value
from satjax.geo.raster import Raster
from satjax.messages import counted, progress, say
from satjax.pixels import IGNORED

CELL = 512
_VERSION = 3
_MOST_VALUES_IN_A_CELL = 1000


class Cell(NamedTuple):
    """A square of a raster that holds labels."""

    top: int
    left: int
    counts: dict[Value, int]


class Survey:
    """Reads all labels once, cell by cell, and keeps what it found in the cache. `name` tells the data set."""

    def __init__(self, layers: Mapping[str, Sequence[Layer]], name: object):
        self.layers = layers  # By the image's path.
        self._cache = storage.cache_folder("labels") / f"{storage.digest(_VERSION, name)}.json"
        stored = (
            json.loads(self._cache.read_text(encoding="utf-8")) if self._cache.exists() else {"values": [], "cells": {}}
        )
        values = [Value(*value) for value in stored["values"]]
        self._cached = {
            key: [Cell(top, left, {values[number]: count for number, count in counts}) for top, left, counts in cells]
            for key, cells in stored["cells"].items()
        }
        self._keys: dict[tuple[object, ...], str] = {}
        self._boxes: dict[str, np.ndarray] = {}

    def patches(self, raster: Raster, top: int, left: int, height: int, width: int) -> Iterator[tuple[Layer, Patch]]:
        """Of the layers that reach a window of the raster."""
        image, layers = raster.file.header, self.layers.get(raster.header.path, ())
        top, left = top + raster.corner[0], left + raster.corner[1]
        if len(layers) > 1:
            if image.path not in self._boxes:
                self._boxes[image.path] = np.array(
                    [layer.box(image) for layer in layers if isinstance(layer, MaskFile)]
                )
            boxes = self._boxes[image.path]
            reach = ((boxes[:, :2] < (top + height, left + width)) & (boxes[:, 2:] > (top, left))).all(1)
            layers = [layers[index] for index in np.flatnonzero(reach).tolist()]
        return ((layer, layer.read(image, Window(left, top, width, height))) for layer in layers)

    def cells(self, rasters: Sequence[Raster]) -> list[list[Cell]]:
        keys = list(map(self._key, rasters))
        fresh = {key: raster for key, raster in zip(keys, rasters, strict=True) if key not in self._cached}
        if fresh:
            strips = [(key, top) for key, raster in fresh.items() for top in range(0, raster.header.height, CELL)]
            found: dict[str, list[Cell]] = collections.defaultdict(list)
            pool = ThreadPoolExecutor(8)
            try:
                read = pool.map(lambda strip: self._strip(fresh[strip[0]], strip[1]), strips)
                shown = progress(read, total=len(strips), desc="Reading labels", unit=" strips", delay=2)
                for (key, _), cells in zip(strips, shown, strict=True):
                    found[key] += cells
            finally:
                pool.shutdown(cancel_futures=True)
            self._cached |= found
            self._save()
        return [self._cached[key] for key in keys]

    def seen(self, rasters: Sequence[Raster]) -> dict[Value, str]:
        """Each value, with a file that holds it."""
        pairs = zip(rasters, self.cells(rasters), strict=True)
        return {
            value: self.layers[r.header.path][0].path for r, cells in pairs for cell in cells for value in cell.counts
        }

    def _key(self, raster: Raster) -> str:
        header = raster.header
        part = header.path, raster.corner, header.height, header.width
        if part not in self._keys:
            identities = [layer.identity for layer in self.layers.get(header.path, ())]
            image = (header, raster.naming, raster.given_nodata) if raster.may_have_gaps else header.layout.south_up
            self._keys[part] = storage.digest(part, header.place, image, identities)
        return self._keys[part]

    def _strip(self, raster: Raster, top: int) -> list[Cell]:
        cells, header = [], raster.header
        for left in range(0, header.width, CELL):
            window = top, left, min(CELL, header.height - top), min(CELL, header.width - left)
            patches = [pair for pair in self.patches(raster, *window) if any(pair[1].values)]
            valid = raster.read(*window)[1] if patches and raster.may_have_gaps else None
            counts: collections.Counter[Value] = collections.Counter()
            for layer, patch in patches:
                counts.update(patch.counts(valid))
                if len(counts) > _MOST_VALUES_IN_A_CELL:
                    raise UserError(
                        f"{layer.path} holds over {_MOST_VALUES_IN_A_CELL:,} different values, so it is no mask of "
                        "classes. If it was blended by resizing or by JPEG, save it again without loss."
                    )
            cells += [Cell(top, left, dict(counts))] if counts else []
        return cells

    def _save(self) -> None:
        """Entries of other versions of the files go, once they outnumber those in use."""
        used = set(self._keys.values())
        numbers: dict[Value, int] = {}
        cells = {
            key: [(c.top, c.left, [(numbers.setdefault(v, len(numbers)), n) for v, n in c.counts.items()]) for c in own]
            for key, own in self._cached.items()
            if key in used or len(self._cached) < 2 * len(used) + 1000
        }
        storage.write_text(self._cache, json.dumps({"values": list(numbers), "cells": cells}))


@dataclasses.dataclass(frozen=True)
class Masks:
    survey: Survey
    legend: Legend
    numbers: Mapping[Value, int]  # Each value's class, or IGNORED.

    def read(self, raster: Raster, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Class numbers. Where two masks disagree, the pixel is ignored."""
        labels, clash = np.full((height, width), IGNORED, np.uint8), np.zeros((height, width), bool)
        for layer, patch in self.survey.patches(raster, top, left, height, width):
            if not self.numbers.keys() >= set(filter(None, patch.values)):
                raise UserError(f"{layer.path} changed after it was first read. Run the command again.")
            own = patch.painted([self.numbers[value] if value else IGNORED for value in patch.values])
            clash |= (own != labels) & (np.maximum(own, labels) != IGNORED)
            np.minimum(labels, own, out=labels)
        labels[clash] = IGNORED
        return labels

    def get_label_files(self, rasters: Sequence[Raster]) -> list[str]:
        """Returns the sorted paths of all files, sidecars included, that the labels of `rasters` are read from."""
        layers = (layer for raster in rasters for layer in self.survey.layers.get(raster.header.path, ()))
        return sorted({file for layer in layers for file in layer.files})

    def tally(self, rasters: Sequence[Raster]) -> np.ndarray:
        """[rasters, classes], in pixels."""
        counts = np.zeros((len(rasters), len(self.legend.classes)), np.int64)
        for row, cells in zip(counts, self.survey.cells(rasters), strict=True):
            for value, count in (pair for cell in cells for pair in cell.counts.items()):
                if self.numbers[value] != IGNORED:
                    row[self.numbers[value]] += count
        return counts

    def labelled(self, rasters: Sequence[Raster], source: str) -> list[Raster]:
        """Those that hold some class. `source` is where they are from."""
        if not (kept := [raster for raster, cells in zip(rasters, self.labelled_cells(rasters), strict=True) if cells]):
            raise UserError(f"Every pixel of {source} is unlabelled or ignored. Check the labels, and what is ignored.")
        if emptied := sum(raster.header.path in self.survey.layers for raster in rasters) - len(kept):
            say(f"In {counted(emptied, 'image')} of {source}, every pixel is unlabelled, ignored or invalid.")
        return kept

    def labelled_cells(self, rasters: Sequence[Raster]) -> list[list[tuple[int, int]]]:
        """The corners of each raster's cells that hold some class."""
        return [
            [
                cell[:2]
                for cell in cells
                if any(n and self.numbers[value] != IGNORED for value, n in cell.counts.items())
            ]
            for cells in self.survey.cells(rasters)
        ]
