"""How much an encoder's features say about labels, without training it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from satjax.data.augment import whole_view
from satjax.data.preprocessing import get_statistics
from satjax.data.ranges import check_range
from satjax.data.source import Source, refuse_shared_files
from satjax.data.types import Band, Batch, Ground
from satjax.errors import UserError
from satjax.geo.conversion import harmonize_rasters
from satjax.geo.raster import Options
from satjax.inference import neighbours, scores
from satjax.inference.network import Network
from satjax.inference.passes import Named, Runner, open_images
from satjax.messages import say
from satjax.model import MODEL_BANDS_OPTION, Model, resolve_model
from satjax.models.encoder import Encoder
from satjax.models.named import named_encoder
from satjax.storage import PathLike
from satjax.tasks.task import Tree
from satjax.threads import usable_cores
from satjax.weights import adapt, meaning

SCALES = (1.0, 0.5, 0.25)
_DEFAULT_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Probe:
    """An encoder, and two sets of labelled images. The first teaches, and the second is scored."""

    runner: Runner
    encoder: Encoder
    bands: Sequence[Band]
    ground: Ground
    train: Source
    test: Source

    def pooled(self, size: int) -> Any:
        """The jitted function from the encoder's collections and a batch to its features, at `size` pixels."""

        def features(params: Tree, batch: Batch) -> Named:
            view = whole_view(batch, self.bands, size, self.runner.compute)
            return {"features": self.encoder.bind(params).pooled(view.images, view.scale)}

        return self.runner.jit(features)

    def features(self, jitted: Any, params: Tree) -> tuple[np.ndarray, np.ndarray]:
        train, test = (
            self.runner.over(each, self.ground, jitted, params).stacked("features") for each in (self.train, self.test)
        )
        return train, test

    def knn(self, bank: np.ndarray, queries: np.ndarray) -> float:
        return self._score(neighbours.knn_shares(bank, self.train.truth(), queries))

    def both(self, bank: np.ndarray, queries: np.ndarray) -> dict[str, float]:
        logits = neighbours.linear_logits(bank, self.train.truth(), queries, self.multi_label)
        return {"knn": self.knn(bank, queries), "linear": self._score(scores.probabilities(logits, self.multi_label))}

    @property
    def multi_label(self) -> bool:
        return bool(self.train.labels and self.train.labels.multi_label)

    def _score(self, shares: np.ndarray) -> float:
        return scores.micro_f1(scores.decisions(shares, self.multi_label), self.test.truth())


def labelled_pair(
    train: Source, test: Source, names: str, column: str | None = None, multi_label: bool | None = None
) -> tuple[Source, Source]:
    """Both with their labels, numbered alike."""
    refuse_shared_files(train, test, names)
    harmonize_rasters([*train.rasters, *test.rasters], train.names)
    train = train.labelled(column, multi_label)
    assert train.labels
    return train, test.labelled(column, train.labels.multi_label, train.labels.classes)


def probe(
    model: PathLike | Model,
    train: PathLike,
    test: PathLike,
    bands: object = None,
    gsd: float | None = None,
    nodata: object = None,
    batch_size: int | None = None,
    precision: str | None = None,
    size: int | None = None,
    scales: Sequence[float] = SCALES,
    model_bands: object = None,
    data_statistics: bool = False,
    label_column: str | None = None,
    multi_label: bool = False,
    kernels: str | None = None,
) -> dict[str, Any]:
    """kNN at several scales and a linear probe, beside pixel statistics and the untrained encoder.

    `model` is a loaded model, or anything that `init` takes. Full scale is `size` pixels: by default, the model's own
    input size. `batch_size`, `precision` and `kernels` default to those of a loaded model.
    """
    model = resolve_model(model, model_bands, batch_size=batch_size, precision=precision, kernels=kernels)
    weights = model.network.weights
    runner = dataclasses.replace(model.programs.runner, batch_size=model.options.batch_size or _DEFAULT_BATCH_SIZE)
    size = size or model.network.input_size
    keys: dict[str, Any] = weights.model | {"input_size": size}
    encoder = named_encoder(compute=runner.compute, **keys)
    if not encoder.patch <= size <= 4096 or not all(0 < scale <= 1 for scale in scales):
        raise UserError(f"--size must be from {encoder.patch} to 4096, and each of --scales above 0 and at most 1.")
    given = Options.parse(bands, gsd, nodata, "--")
    first = open_images(str(train), weights, given, 2 * size)
    weights = meaning.rename_matching_bands(weights, first.names)
    meaning.check_band_names(weights, first.names, MODEL_BANDS_OPTION)
    first = dataclasses.replace(first, names=tuple(band.name for band in weights.bands if band.name in first.names))
    if not first.names:
        raise UserError(f"{train} has none of the model's bands.")
    first, second = labelled_pair(
        first,
        open_images(str(test), weights, given, 2 * size, first.names),
        "TRAIN and TEST",
        label_column,
        multi_label or None,
    )
    read_as, measured = (each.measure_bands(usable_cores(), "--") for each in (first, second))
    if not data_statistics:
        remedy = "To normalise by the data's own statistics, pass --data-statistics."
        read_as = meaning.model_bands(weights, read_as, first.dtype, remedy)
    check_range(read_as, measured, f"It is in {test}.")
    ground = meaning.inherited_ground(weights, first.median_gsd())
    if weights.scale_range:
        ground = meaning.moved_ground(ground, first.median_scale(ground, size), weights.scale_range)
    setup = Probe(runner, encoder, Network(weights).inherit_categorical_flags(read_as), ground, first, second)

    example = jnp.zeros((1, size, size, len(read_as))), jnp.ones(1)
    untrained = jax.jit(lambda key: encoder.init(key, *example, method="features"))(jax.random.key(0))
    fitted = adapt.fit_encoder(weights, untrained, first.names)
    origin = f"{weights.origin['source']} ({weights.origin['kind']})"
    say("\n".join([f"Weights: {len(fitted.tensors)} tensors of {origin}.", *fitted.report()]))
    params, full = runner.place(fitted.over(untrained)), setup.pooled(size)
    results = setup.both(*setup.features(full, params))
    sizes = {f"{scale:g}": round(scale * size) for scale in sorted(scales, reverse=True)}
    by_scale = {
        scale: results["knn"] if side == size else setup.knn(*setup.features(setup.pooled(side), params))
        for scale, side in sizes.items()
        if side >= encoder.patch
    }
    pixels = runner.jit(lambda _, batch: {"features": _pixel_statistics(batch, read_as)})
    return {
        **results,
        "knn_by_scale": by_scale,
        "pixel_statistics": setup.both(*neighbours.standardised(*setup.features(pixels, None))),
        "untrained": setup.both(*setup.features(full, runner.place(untrained))),
        "metric": "micro_f1" if setup.multi_label else "accuracy",
        "size": size,
        "bands": list(first.names),
        "train_images": len(first.rasters),
        "test_images": len(second.rasters),
    }


def _pixel_statistics(batch: Batch, bands: Sequence[Band]) -> jax.Array:
    """Each band's mean and spread over an image's valid pixels."""
    centre, unit = get_statistics(bands)
    valid = batch.valid[..., None]
    values, count = jnp.where(valid, (batch.pixels - centre) / unit, 0), valid.sum((1, 2)).clip(1)
    mean = values.sum((1, 2)) / count
    spread = jnp.sqrt(jnp.where(valid, jnp.square(values - mean[:, None, None]), 0).sum((1, 2)) / count)
    return jnp.concatenate([mean, spread], axis=1)
