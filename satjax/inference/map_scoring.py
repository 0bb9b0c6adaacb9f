"""Compares the maps that `predict` writes with labels. Only the blocks of a map that contain labels are computed."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from satjax.errors import UserError
from satjax.geo.cog import Block
from satjax.geo.legend import Legend
from satjax.geo.masks import CELL, Masks
from satjax.inference import scores
from satjax.inference.mapping import MapJob
from satjax.messages import progress
from satjax.pixels import IGNORED

EXAMPLE_COUNT = 6
_BlockIndex = tuple[int, int]  # The row and column of a block in a map.
_RasterIndices = dict[_BlockIndex, set[int]]  # For each block, the rasters of the mosaic that have labels in it.


class Example(NamedTuple):
    """A window for a report. `labels` and `predictions` hold class indices, or IGNORED."""

    path: str
    pixels: np.ndarray  # [height, width, bands], in the model's band order.
    valid: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray


class _Overlap(NamedTuple):
    """The part of a block that lies in one raster, whose pixel (`top`, `left`) it starts at."""

    raster_index: int
    top: int
    left: int
    labels: np.ndarray
    predictions: np.ndarray


@dataclasses.dataclass(frozen=True)
class MapEvaluation:
    legend: Legend
    band_names: tuple[str, ...]
    confusion: np.ndarray  # [true class, predicted class]
    examples: list[Example]

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        return scores.compute_legend_scores(self.confusion, self.legend)


def score_maps(jobs: Sequence[MapJob], masks: Masks, path: str) -> MapEvaluation:
    """Scores the maps of `jobs`, whose `finish` must return class indices. `path` names the images in errors."""
    class_count = len(masks.legend.classes)
    confusion = np.zeros((class_count, class_count), np.int64)
    labeled_blocks = [_find_labeled_blocks(job, masks) for job in jobs]
    block_count = sum(map(len, labeled_blocks))
    example_indices = select_example_indices(block_count).tolist()
    examples = []
    blocks = (
        (job, raster_indices, block)
        for job, raster_indices in zip(jobs, labeled_blocks, strict=True)
        for block in _predict_blocks(job, raster_indices)
    )
    blocks_with_progress = progress(blocks, total=block_count, desc="Scoring", unit=" blocks", delay=2)
    for block_index, (job, raster_indices, block) in enumerate(blocks_with_progress):
        for raster_index in sorted(raster_indices[block.top // job.sliding.block, block.left // job.sliding.block]):
            overlap = _read_overlap(job, masks, block, raster_index)
            is_scored = (overlap.labels != IGNORED) & (overlap.predictions != IGNORED)
            pairs = overlap.labels[is_scored].astype(np.int32) * class_count + overlap.predictions[is_scored]
            confusion += np.bincount(pairs, minlength=class_count**2).reshape(confusion.shape)
            if example_indices and block_index >= example_indices[0] and pairs.size:
                example_indices.pop(0)
                examples.append(_create_example(job, overlap, is_scored))
    if not confusion.any():
        raise UserError(f"No labelled pixel of {path} is valid in its image. See satjax inspect.")
    return MapEvaluation(masks.legend, jobs[0].network.bands, confusion, examples)


def select_example_indices(count: int) -> np.ndarray:
    """Returns up to EXAMPLE_COUNT evenly spaced indices below `count`, starting with 0."""
    return np.unique(np.arange(EXAMPLE_COUNT) * count // EXAMPLE_COUNT)


def _find_labeled_blocks(job: MapJob, masks: Masks) -> _RasterIndices:
    raster_indices: _RasterIndices = collections.defaultdict(set)
    block_size = job.sliding.block
    for raster_index, cell_corners in enumerate(masks.labelled_cells(job.mosaic.rasters)):
        box = job.mosaic.boxes[raster_index]
        for corner in cell_corners:
            start = box[:2] + corner
            last = np.minimum(start + CELL, box[2:]) - 1
            rows, columns = map(range, start // block_size, last // block_size + 1)
            for block_index in itertools.product(rows, columns):
                raster_indices[block_index].add(raster_index)
    return raster_indices


def _predict_blocks(job: MapJob, raster_indices: _RasterIndices) -> Iterator[Block]:
    if raster_indices:
        slider = job.create_slider()
        for _, blocks in slider.blocks(slider.create_sparse_strips(raster_indices)):
            yield from blocks


def _read_overlap(job: MapJob, masks: Masks, block: Block, raster_index: int) -> _Overlap:
    predictions = block[2][0][0]
    box = job.mosaic.boxes[raster_index]
    block_corner = np.array([block.top, block.left])
    start = np.maximum(box[:2], block_corner)
    height, width = (np.minimum(box[2:], block_corner + predictions.shape) - start).tolist()
    top, left = (start - box[:2]).tolist()
    row, column = (start - block_corner).tolist()
    labels = masks.read(job.mosaic.rasters[raster_index], top, left, height, width)
    return _Overlap(raster_index, top, left, labels, predictions[row : row + height, column : column + width])


def _create_example(job: MapJob, overlap: _Overlap, is_scored: np.ndarray) -> Example:
    """Crops `overlap` to one window of the model around a scored pixel."""
    scored_pixels = np.argwhere(is_scored)
    size = np.minimum(is_scored.shape, job.sliding.window)
    row, column = np.clip(scored_pixels[len(scored_pixels) // 2] - size // 2, 0, is_scored.shape - size).tolist()
    height, width = size.tolist()
    raster = job.mosaic.rasters[overlap.raster_index]
    pixels, valid = raster.read(overlap.top + row, overlap.left + column, height, width)
    window = np.s_[row : row + height, column : column + width]
    labels = np.where(valid, overlap.labels[window], IGNORED)
    return Example(raster.header.path, job.mosaic.select(raster, pixels), valid, labels, overlap.predictions[window])
