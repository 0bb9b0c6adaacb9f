"""The kNN probe that a pretraining run takes at each checkpoint."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from satjax.config import samples_at_once
from satjax.data.configured import Reader
from satjax.data.dataset import Dataset
from satjax.data.ranges import check_range
from satjax.errors import UserError
from satjax.geo.conversion import harmonize_rasters
from satjax.inference.passes import Runner
from satjax.inference.probing import Probe, labelled_pair
from satjax.messages import say
from satjax.training.step import Program, State
from satjax.weights import meaning


@dataclasses.dataclass(frozen=True)
class PeriodicProbe:
    probe: Probe
    pooled: Any

    @classmethod
    def open(cls, config: ConfigDict, dataset: Dataset, program: Program, is_resumed: bool) -> "PeriodicProbe | None":
        """None if the config asks for none. The images are read by the same keys as the training data."""
        paths = [config.probe.train_path, config.probe.test_path] if "probe" in config else []
        if not any(paths):
            return None
        if not all(paths):
            raise UserError("A probe needs both probe.train_path and probe.test_path.")
        data, size, names = config.data, config.model.input_size, dataset.train.names
        train, test = (Reader(config, dataset.train.reading()).source(path, 2 * size, None, names) for path in paths)
        train, test = labelled_pair(train, test, "probe.train_path and probe.test_path")
        # The encoding of the first raster applies. It is a copy, so that the training data is read as before.
        harmonize_rasters([dataclasses.replace(dataset.train.rasters[0]), *train.rasters, *test.rasters], names)
        for source in (train, test):
            source.set_categorical_bands(dataset.bands)
            measured = source.measure_bands(
                data.threads, checks_nodata=not is_resumed
            )  # data.nodata cannot change then.
            check_range(dataset.measured, measured, f"It is in {source.path}.")
        ground, trained = dataset.ground, dataset.train.scales(dataset.ground, size, data.min_area)
        if config.model.gsd_encoding:
            ground = meaning.moved_ground(ground, train.median_scale(ground, size), (trained.min(), trained.max()))
        runner = Runner(program.task.compute, samples_at_once(config), data.threads)
        encoder = program.task.model.encoder  # type: ignore[attr-defined]
        probe = Probe(runner, encoder, dataset.bands, ground, train, test)
        return cls(probe, probe.pooled(size))

    def scores(self, state: State) -> dict[str, float]:
        knn = self.probe.knn(*self.probe.features(self.pooled, {"params": state.variables.params["encoder"]}))
        say(f"kNN probe: {knn:.2%}.")
        return {"knn": knn}
