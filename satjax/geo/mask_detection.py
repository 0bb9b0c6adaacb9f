"""Decides whether files that are named like label masks are masks, or images of a class such as cloud_mask."""

import collections
import enum
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import rasterio.coords
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from satjax.errors import UserError
from satjax.geo.file_kinds import IMAGE_WORDS, names_labels, split_words
from satjax.geo.header import reading

_SAMPLE_FILE_COUNT = 5
_SAMPLE_WINDOW_SIZE = 256
_MAX_MASK_VALUE_COUNT = 32
_MIN_EQUAL_NEIGHBOR_FRACTION = 0.75


class Role(enum.Enum):
    IMAGE = enum.auto()
    MASK = enum.auto()
    AMBIGUOUS = enum.auto()


class _FileSummary(NamedTuple):
    band_count: int
    code_type: str | None  # Of a single band: its dtype, or "palette".
    crs: rasterio.CRS | None
    bounds: rasterio.coords.BoundingBox


def detect_role(root: Path, candidates: Sequence[str], images: Sequence[str]) -> Role:
    """Return the role of all `candidates`, by the majority of a sample. They lie below `root`, beside `images`."""
    sample = _sample_paths(candidates)
    try:
        image_layouts = {_summarize_file(image)[:2] for image in _sample_paths(images)}
        if 2 * sum(_summarize_file(path)[:2] not in image_layouts for path in sample) > len(sample):
            return Role.MASK  # One model could not read them together with the images.
        images_by_key = collections.defaultdict(list)
        for image in images:
            key = _get_pairing_key(image)
            images_by_key[key].append(image)
            if len(key) > 1:  # Its last word may stand where the mask has its own, as S1Hand does for LabelHand.
                images_by_key[key[:-1]].append(image)
        roles = [_detect_file_role(root, path, images_by_key[_get_pairing_key(path)], images[0]) for path in sample]
    except UserError:
        return Role.MASK  # Only the name is known. Whatever reads the damaged file reports it.
    return collections.Counter(roles).most_common(1)[0][0]


def _detect_file_role(root: Path, path: str, namesakes: list[str], default_image: str) -> Role:
    """Return the role of `path`, which has the band layout of some images. `namesakes` are the images with its name."""
    summary = _summarize_file(path)
    prefix_lengths = [len(os.path.commonpath([path, image])) for image in namesakes]
    max_prefix_length = max(prefix_lengths, default=0)
    nearest = [image for image, length in zip(namesakes, prefix_lengths, strict=True) if length == max_prefix_length]
    partners = [image for image in _sample_paths(nearest) if not _are_disjoint(summary, _summarize_file(image))]
    image = partners[0] if partners else default_image
    is_named_as_image = not IMAGE_WORDS.isdisjoint(split_words(str(Path(image).relative_to(root).parent)))
    if len(partners) == 1 and (is_named_as_image or summary[:2] != _summarize_file(image)[:2]):
        return Role.MASK
    is_uniform = _has_uniform_regions(path)
    if is_uniform and (is_named_as_image or not _has_uniform_regions(image)):
        return Role.MASK if partners or is_named_as_image else Role.AMBIGUOUS
    if len(partners) == 1 and (is_uniform or summary.band_count == 1):
        return Role.MASK if summary.crs else Role.AMBIGUOUS
    return Role.IMAGE


def _sample_paths(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: max(len(paths) // _SAMPLE_FILE_COUNT, 1)][:_SAMPLE_FILE_COUNT]


def _get_pairing_key(path: str) -> tuple[str, ...]:
    """Return the words of the file's stem, without those that tell an image from its mask."""
    words = re.findall(r"[^\W_]+", path.rpartition(os.sep)[2].rpartition(".")[0])
    return tuple(word.lower() for word in words if word.lower() not in IMAGE_WORDS and not names_labels(word))


def _summarize_file(path: str) -> _FileSummary:
    with reading(path), rasterio.open(path) as dataset:
        if dataset.count != 1:  # An alpha channel does not make a picture another kind of data.
            is_rgba = dataset.colorinterp[3:] == (ColorInterp.alpha,) and dataset.driver != "GTiff"
            return _FileSummary(dataset.count - is_rgba, None, dataset.crs, dataset.bounds)
        code_type = "palette" if dataset.colorinterp[0] == ColorInterp.palette else dataset.dtypes[0]
        return _FileSummary(1, code_type, dataset.crs, dataset.bounds)


def _are_disjoint(first: _FileSummary, second: _FileSummary) -> bool:
    """Return whether the georeferencing proves that two files show different ground."""
    if not first.crs or first.crs != second.crs:
        return False
    x_ranges = [sorted(summary.bounds[0::2]) for summary in (first, second)]
    y_ranges = [sorted(summary.bounds[1::2]) for summary in (first, second)]
    return any(max(one[0], other[0]) >= min(one[1], other[1]) for one, other in (x_ranges, y_ranges))


def _has_uniform_regions(path: str) -> bool:
    """Return whether the center of `path` has few values or long runs of one, as masks have even after JPEG."""
    with reading(path), rasterio.open(path) as dataset:
        if not dataset.count:
            return False
        height = min(dataset.height, _SAMPLE_WINDOW_SIZE)
        width = min(dataset.width, _SAMPLE_WINDOW_SIZE)
        pixels = dataset.read(
            window=Window((dataset.width - width) // 2, (dataset.height - height) // 2, width, height)
        )
    pixels = pixels.reshape(len(pixels), -1)
    starts_run = np.r_[True, (pixels[:, 1:] != pixels[:, :-1]).any(0)]
    value_count = np.unique(pixels[:, starts_run], axis=1).shape[1]
    return bool(value_count <= _MAX_MASK_VALUE_COUNT or 1 - starts_run.mean() >= _MIN_EQUAL_NEIGHBOR_FRACTION)
