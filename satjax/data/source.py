"""A set of rasters that agree on their bands and type, ready to train on."""

import dataclasses
import functools
import hashlib
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

from satjax.data import deepsat, records
from satjax.data.as_trained import describe_reading
from satjax.data.band_matching import MAX_CHIP_PIXELS, open_alike, select_one_per_layout
from satjax.data.sampling import CropRequest, CropSampler, ImageSampler
from satjax.data.types import Band, Ground, takes_coordinates
from satjax.data.windows import JitterSampler, WindowSampler
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo
from satjax.geo.classes import Labels, read_classes
from satjax.geo.coordinates import Coordinates, find_coordinates
from satjax.geo.fill_values import check_corners, check_fill_counts, read_lattice
from satjax.geo.masks import Masks
from satjax.geo.moments import FillCounter, Moments
from satjax.geo.raster import Options, Raster
from satjax.messages import progress, say

_STATISTICS_CROPS = 256
_STATISTICS_PIXELS_A_SIDE = 112
_MAX_CORNER_CHECKS = 64


@dataclasses.dataclass(frozen=True)
class Source:
    path: str
    names: tuple[str, ...]
    sampler: CropSampler | ImageSampler | JitterSampler | WindowSampler
    labels: Labels | None = None
    masks: Masks | None = None
    coordinates: Coordinates | None = None
    unlabelled: "Source | None" = None  # Further images, which only a teacher can say anything of.
    unlabelled_share: float | None = None  # Of the samples. By default, an epoch holds each image once.

    @classmethod
    def open(
        cls,
        path: str,
        options: Options,
        crop: int,
        min_valid: float | None,
        use_bands: tuple[str, ...] | None = None,
        default_bands: tuple[str, ...] = (),
        reading: dict[str, Any] | None = None,
    ) -> "Source":
        """Without `min_valid`, images are read whole. The other options are those of `open_alike`."""
        rasters, names = open_alike(path, options, use_bands, default_bands, reading)
        sampler = ImageSampler(rasters, crop) if min_valid is None else CropSampler(rasters, crop, min_valid, path)
        return cls(path, names, sampler)

    def labelled(self, column: str | None, multi_label: bool | None, classes: Sequence[str] = ()) -> "Source":
        """With each image's classes. If `classes` are given, the labels must be among them."""
        images = [raster.header.path for raster in self.rasters]
        if records.names_records(self.path):
            named = records.read_classes(self.path)
        elif deepsat.names_deepsat(self.path):
            named = deepsat.read_classes(self.path)
        else:
            named = read_classes(self.path, images, column, bool(multi_label), classes)
        return dataclasses.replace(self, labels=Labels.number(self.path, named, multi_label, classes))

    def located(self, model: Mapping[str, Any]) -> "Source":
        """With each image's coordinates, if the model with these keys takes them."""
        if not takes_coordinates(model):
            return self
        packed = records.names_records(self.path) and records.read_coordinates(self.path)
        return dataclasses.replace(self, coordinates=packed or find_coordinates(self.path, self.rasters))

    def among(self, rasters: list[Raster], size: int) -> "Source":
        """Some of its images, whole."""
        labels = self.labels and self.labels.among(rasters)
        return dataclasses.replace(self, sampler=ImageSampler(rasters, size), labels=labels, unlabelled=None)

    @property
    def epoch(self) -> int:
        """In samples."""
        if self.unlabelled and self.unlabelled_share:
            return math.ceil(len(self.sampler) / (1 - self.unlabelled_share))
        return len(self.sampler) + (len(self.unlabelled.sampler) if self.unlabelled else 0)

    def create_requests(self, seed: int | None) -> grain.MapDataset[CropRequest]:
        """The sampler's crops, with the unlabelled ones evenly spread among them."""
        labelled_requests = self.sampler.create_requests(seed)
        if not self.unlabelled:
            return labelled_requests
        others, count, epoch = self.unlabelled.sampler.create_requests(seed), len(self.sampler), self.epoch
        span = self.sampler.window if isinstance(self.sampler, JitterSampler) else 0

        def create_request(number: int) -> CropRequest:
            labelled = number * count // epoch
            is_labelled = (number + 1) * count // epoch > labelled
            request: Any = labelled_requests[labelled] if is_labelled else others[number - labelled]
            overrides = {} if is_labelled else {"unlabelled": True, "span": span}
            return lambda: request()._replace(number=number, **overrides)

        return grain.MapDataset.range(sys.maxsize).map(create_request)

    def truth(self) -> np.ndarray:
        assert self.labels
        return self.labels.truth(self.rasters)

    @functools.cached_property
    def class_pixels(self) -> np.ndarray:
        assert self.masks
        return self.masks.tally(self.rasters).sum(0)

    @property
    def is_labelled(self) -> bool:
        return bool(self.labels or self.masks)

    @property
    def rasters(self) -> list[Raster]:
        return self.sampler.rasters

    @property
    def scenes(self) -> list[Raster]:
        """The other images of the rasters' ground that the sampler may draw."""
        return [scene for image_scenes in getattr(self.sampler, "scenes", ()) for scene in image_scenes]

    @property
    def dtype(self) -> str:
        return self.rasters[0].dtype

    @property
    def bands(self) -> tuple[BandInfo, ...]:
        """The bands in the order of `names`, which is the order that `select` gives."""
        bands = {band.name: band for band in self.rasters[0].bands}
        return tuple(bands[name] for name in self.names)

    def set_categorical_bands(self, bands: Sequence[BandInfo]) -> None:
        """Makes the host resample each band as the model or run with these `bands` has always done."""
        names = frozenset(band.name for band in bands if band.categorical)
        for raster in self.rasters:
            raster.categorical_names = names

    def select(self, raster: Raster, pixels: np.ndarray) -> np.ndarray:
        """A raster's pixels with the bands in the model's order, whatever their order in the file."""
        own = raster.naming.names
        return pixels if own == self.names else pixels[..., [own.index(name) for name in self.names]]

    @functools.cached_property
    def gsds(self) -> np.ndarray:
        """Each raster's `mean_gsd`, or 0 if it has none."""
        return np.array([raster.mean_gsd or 0 for raster in self.rasters])

    def median_gsd(self) -> float | None:
        """The median over an epoch's crops, among the files that have a GSD."""
        weights = self.sampler.slots * (self.gsds > 0)
        return float(np.quantile(self.gsds, 0.5, weights=weights, method="inverted_cdf")) if weights.any() else None

    def scales(self, ground: Ground, input_size: int, min_area: float = 1.0) -> np.ndarray:
        """[2, files]: the position scale g of each file's closest and widest view, in a model's input."""
        closest, widest = self.sampler.zooms if isinstance(self.sampler, JitterSampler) else (min_area**0.5, 1)
        sides = np.stack([np.round(self.sampler.sides * closest).clip(2), self.sampler.sides * widest])
        aligned = int(isinstance(self.sampler, CropSampler))  # Crops are resized with their corners aligned.
        relative = np.array([ground.relative(gsd) for gsd in self.gsds.tolist()])
        return (relative * (sides - aligned) / (input_size - aligned))[:, self.sampler.slots > 0]

    def median_scale(self, ground: Ground, input_size: int) -> float:
        return float(np.median(np.sqrt(self.scales(ground, input_size).prod(0))))

    def measure_bands(
        self,
        threads: int,
        prefix: str = "data.",
        count: int | None = None,
        checks_nodata: bool = True,
        checks_every_file: bool = False,
    ) -> list[Band]:
        """Statistics of the valid pixels in a seeded sample of `count` crops.

        With `checks_nodata`, it refuses fill values in those crops, and in the corners of some files or of every file.
        """
        count = count or _STATISTICS_CROPS
        crops = self.sampler.stream(seed=0)[:count].to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
        moments, fill, converted_paths = Moments(len(self.names)), FillCounter(), set()
        for crop in progress(crops, total=count, desc="Measuring bands", unit=" crops", delay=2):
            step = -(-len(crop.valid) // _STATISTICS_PIXELS_A_SIDE)
            thinned = crop._replace(pixels=crop.pixels[::step, ::step], valid=crop.valid[::step, ::step])
            moments.add(self.select(crop.raster, thinned.pixels), thinned.valid)
            if crop.raster.says_what_is_invalid or not checks_nodata:
                continue
            if not crop.raster.conversion:
                fill.add(thinned.pixels, thinned.valid)
            elif crop.raster.header.path not in converted_paths:  # Fill values show only before the conversion.
                converted_paths.add(crop.raster.header.path)
                fill.add(*read_lattice(crop.raster))
        if checks_nodata:
            check_fill_counts(fill, self.path, prefix)
            # Random crops rarely fall on a corner, unless the raster is a chip.
            large_rasters = [r for r in self.rasters if r.header.height * r.header.width > MAX_CHIP_PIXELS]
            check_corners(
                large_rasters[:: 1 if checks_every_file else len(large_rasters) // _MAX_CORNER_CHECKS + 1], prefix
            )
        bands = []
        for band, mean, std in zip(self.bands, moments.mean, moments.std, strict=True):
            if std <= 1e-7 * abs(mean):
                say(f"Band {band.name} is {mean:g} throughout the sample. If it is empty, drop it with data.use_bands.")
                std = 1.0
            bands.append(Band(**dataclasses.asdict(band), mean=float(mean), std=float(std)))
        return bands

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the files' names, sizes, checksums, GSDs or labels, but not when they are moved or copied."""
        headers = [raster.header for raster in self.rasters]
        root = len(os.path.commonpath([headers[0].path, headers[-1].path]))  # They are sorted.
        names = os.fsencode("\n".join([header.path[root:] for header in headers]))
        checksums = np.array([header.stamp[0] ^ header.checksum << 31 for header in headers])
        parts = names, checksums.tobytes(), self.gsds.astype(np.float16).tobytes()
        labels = [self.labels.of[header.path] for header in headers] if self.labels else None
        classes = repr((self.labels.classes, labels)).encode() if self.labels else b""
        if self.masks:
            extents = [(*raster.corner, raster.header.height, raster.header.width) for raster in self.rasters]
            classes = np.hstack([extents, self.masks.tally(self.rasters)]).tobytes()
        extras = (
            self.coordinates and np.array([self.coordinates[header.path] for header in headers], np.float32).tolist(),
            self.unlabelled and self.unlabelled.fingerprint,
            [[each.header.checksum for each in own] for own in getattr(self.sampler, "scenes", ())],
        )
        classes += repr(extras).encode() if any(extras) else b""
        return hashlib.sha256(b"".join(parts) + classes).hexdigest()[:32]

    def reading(self) -> dict[str, Any]:
        """How each kind of file was read, so that a model can read files of that kind alike."""
        return describe_reading(select_one_per_layout(self.rasters), self.names)


def refuse_shared_files(one: Source, other: Source, names: str) -> None:
    stamps = {raster.header.stamp for raster in other.rasters}
    held_out = {os.path.realpath(raster.header.path) for raster in other.rasters}
    for raster in one.rasters:
        if raster.header.stamp in stamps and os.path.realpath(raster.header.path) in held_out:
            raise UserError(f"{raster.header.path} is in both {names}. Keep the two apart.")
