"""Scores a classifier or a segmenter on labelled images."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from satjax import storage
from satjax.data.labelling import Labelling
from satjax.data.source import Source
from satjax.data.windows import WindowSampler
from satjax.errors import UserError
from satjax.geo.classes import Labels
from satjax.geo.legend import Legend
from satjax.geo.raster import Options
from satjax.inference import scores
from satjax.inference.attention import Looker
from satjax.inference.inputs import Input, open_input
from satjax.inference.map_scoring import Example, MapEvaluation, score_maps, select_example_indices
from satjax.inference.mapping import Classes
from satjax.inference.passes import Pass
from satjax.inference.programs import Recipe
from satjax.messages import counted, say
from satjax.model import Model, resolve_model
from satjax.pixels import IGNORED
from satjax.storage import PathLike


@dataclasses.dataclass(frozen=True)
class ImageEvaluation:
    FILE: ClassVar = "validation_logits.npy"

    source: Source
    logits: np.ndarray  # [images, classes], in the order of the source's rasters.
    looker: Looker | None = None  # For a report's attention maps.

    @classmethod
    def of(cls, results: Pass) -> "ImageEvaluation":
        return cls(results.source, results.stacked("logits"))

    @classmethod
    def load(cls, source: Source, path: Path) -> "ImageEvaluation":
        return cls(source, np.load(path))

    def save(self, path: Path) -> None:
        storage.write_array(path, self.logits)

    @property
    def labels(self) -> Labels:
        assert self.source.labels
        return self.source.labels

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return scores.probabilities(self.logits, self.labels.multi_label)

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        return scores.classification_scores(self.probabilities, self.source.truth(), *self.labels[:2])

    @property
    def summary(self) -> dict[str, float]:
        loss = scores.log_loss(self.logits, self.source.truth(), self.labels.multi_label)
        f1 = {"f1": self.scores["micro_f1"]} if self.labels.multi_label else {}
        return {"loss": loss, "accuracy": self.scores["accuracy"], **f1}


@dataclasses.dataclass(frozen=True)
class PixelEvaluation:
    """A segmenter's validation during training, which takes each pixel from one window and blends none."""

    FILE: ClassVar = "validation_maps.npz"

    source: Source
    confusion: np.ndarray
    loss: np.ndarray  # Summed over the pixels.
    slots: np.ndarray  # A few of the source's windows, evenly spread,
    maps: np.ndarray  # and the classes predicted in them.

    @classmethod
    def of(cls, results: Pass) -> "PixelEvaluation":
        slots = select_example_indices(len(results.source.sampler))
        confusion, loss, maps = np.zeros((), np.int64), np.zeros(()), []
        for slot, own in enumerate(results.samples()):
            confusion, loss = confusion + own["confusion"], loss + own["loss"]
            maps += [own["classes"].copy()] if slot in slots else []
        if not confusion.any():
            raise UserError(f"No labelled pixel of {results.source.path} is valid in its image. See satjax inspect.")
        return cls(results.source, confusion, loss, slots, np.stack(maps))

    @classmethod
    def load(cls, source: Source, path: Path) -> "PixelEvaluation":
        with np.load(path) as stored:
            return cls(source, **stored)

    def save(self, path: Path) -> None:
        np.savez_compressed(path, confusion=self.confusion, loss=self.loss, slots=self.slots, maps=self.maps)

    @property
    def legend(self) -> Legend:
        assert self.source.masks
        return self.source.masks.legend

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        return scores.compute_legend_scores(self.confusion, self.legend)

    @property
    def band_names(self) -> tuple[str, ...]:
        return self.source.names

    @property
    def examples(self) -> list[Example]:
        assert isinstance(self.source.sampler, WindowSampler)
        examples = []
        for slot, class_indices in zip(self.slots.tolist(), self.maps, strict=True):
            crop = self.source.sampler.crop(slot, whole=True)
            assert crop.mask is not None
            height, width = crop.valid.shape
            predictions = np.where(crop.valid, class_indices[:height, :width], IGNORED)
            pixels = self.source.select(crop.raster, crop.pixels)
            examples.append(Example(crop.raster.header.path, pixels, crop.valid, crop.mask, predictions))
        return examples

    @property
    def summary(self) -> dict[str, float]:
        own = self.scores
        return {"loss": float(self.loss / own["pixels"]), "accuracy": own["accuracy"], "miou": own["miou"] or 0.0}


Evaluation = ImageEvaluation | PixelEvaluation


def evaluation_kind(source: Source) -> type[Evaluation]:
    return PixelEvaluation if source.masks else ImageEvaluation


def evaluate(model: PathLike | Model, path: PathLike, **options: Any) -> dict[str, Any]:
    """Returns the scores on `path` of a workdir, a model directory or a loaded model. `run_model` has the options."""
    return run_model(model, path, **options).scores


def run_model(
    model: PathLike | Model,
    path: PathLike,
    *,
    labels: PathLike | None = None,
    label_column: str | None = None,
    ignore: object = None,
    background: str | None = None,
    overlap: float | None = None,
    augment: str = "none",
    mosaic: bool = False,
    bands: object = None,
    gsd: float | None = None,
    nodata: object = None,
    any_range: bool = False,
    model_bands: object = None,
    batch_size: int | None = None,
    precision: str | None = None,
    kernels: str | None = None,
) -> ImageEvaluation | MapEvaluation:
    """Runs the code of `Model.predict` on `path`, and compares its result with the labels.

    A segmenter is scored on a map of each file, or with `mosaic` on one map of all files. `batch_size`, `precision`
    and `kernels` default to those of a loaded `model`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Cannot find labels for a {type(path).__name__}. Give the path of labelled images.")
    model = resolve_model(model, model_bands, batch_size=batch_size, precision=precision, kernels=kernels)
    network = model.network
    network.require_head("satjax probe scores an encoder.")
    if network.task == "classify" and (labels or ignore or background or mosaic or overlap is not None):
        raise UserError(
            "--labels, --ignore, --background, --overlap and --mosaic are for segmenters, "
            "and this model is a classifier."
        )
    data = open_input(network, path, Options.parse(bands, gsd, nodata, "--"), any_range, None)
    recipe = model.create_logits_recipe(data, augment)
    label_column = label_column or network.description["label_column"]
    if network.task == "classify":
        return _evaluate_classifier(model, data, recipe, label_column)
    background = background or network.description["background"]
    labelling = Labelling(
        None, ignore, None, label_column, None if background in ("none", "None") else background, "--"
    )
    source = data.source
    layers = labelling.layers(source.path, source.rasters, os.fspath(labels) if labels else None)
    masks = labelling.masks([(source.path, source.rasters, layers)], Legend.from_description(network.description))
    labeled_rasters = masks.labelled(source.rasters, source.path)
    # In a mosaic, unlabeled files still determine the window grid and fill the windows of their neighbors.
    groups = [source.rasters] if mosaic else [[raster] for raster in labeled_rasters]
    class_indices = Classes(tuple(range(len(network.classes))), multi_label=False, probabilities=False)
    return score_maps(list(model.create_map_jobs(data, groups, recipe, class_indices, overlap)), masks, source.path)


def _evaluate_classifier(model: Model, data: Input, recipe: Recipe, label_column: str | None) -> ImageEvaluation:
    """Leaves out the images without a valid pixel, which `predict` gives no label."""
    network = model.network
    source = data.source.labelled(label_column, network.description["multi_label"], network.classes)
    source = source.located(network.weights.model)
    results = list(model.classify_images(data._replace(source=source), recipe))
    empty_paths = [raster.header.path for raster, logits in results if np.isnan(logits).any()]
    if empty_paths:
        say(f"Not scoring {counted(len(empty_paths), 'image')} without a valid pixel, such as {empty_paths[0]}.")
    results = [(raster, logits) for raster, logits in results if not np.isnan(logits).any()]
    source = source.among([raster for raster, _ in results], network.description["crop_size"])
    looker = Looker(network, data.bands, data.ground)
    return ImageEvaluation(source, np.stack([logits for _, logits in results]), looker)
