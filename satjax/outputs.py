"""What a run produces at each checkpoint: validation scores, the model and the report."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from satjax import __version__, storage
from satjax.config import get_min_area, samples_at_once
from satjax.data.dataset import Dataset
from satjax.data.source import Source
from satjax.data.windows import JitterSampler
from satjax.geo.files import is_list, located
from satjax.inference.attention import Looker
from satjax.inference.evaluation import Evaluation, ImageEvaluation, evaluation_kind
from satjax.inference.network import Network
from satjax.inference.passes import Pass, Runner
from satjax.inference.periodic import PeriodicProbe
from satjax.tasks.task import Tree
from satjax.training import processes
from satjax.training.logs import Log
from satjax.training.loop import averages
from satjax.training.step import Program, State
from satjax.weights import model_folder
from satjax.weights.pretrained import open_pretrained

_PICTURED_CROPS = 4


@dataclasses.dataclass
class Outputs:
    """Every process calls each method, and the first one writes."""

    folder: Path
    config: ConfigDict
    dataset: Dataset
    program: Program
    log: Log
    probe: PeriodicProbe | None
    _validated: Evaluation | None = None  # From `validate`, until `save_if_best` has used it.

    def validate(self, state: State) -> dict[str, float]:
        probed, val = self.probe.scores(state) if self.probe else {}, self.dataset.val
        if not val:
            return probed
        if val.is_labelled:
            self._validated = self._evaluate(state, val)
            scores = self._validated.summary
        else:
            scores = averages(self._pass(self.program.metrics, state).batches(self.config.data.val_crops))  # type: ignore[arg-type]
        return {f"val_{name}": value for name, value in scores.items()} | probed

    def publish(self, step: int, state: State, scores: dict[str, float]) -> None:
        self.save_if_best(step, state, scores)
        pictures = {}
        if not self.dataset.train.is_labelled:
            (pictures,) = self._pass(self.program.predict, state, _PICTURED_CROPS).batches(_PICTURED_CROPS)
        shown = {name: np.asarray(x)[:_PICTURED_CROPS] for name, x in pictures.items()}
        self._write(lambda: self._report(shown, is_last=step == self.config.steps))

    def save_if_best(self, step: int, state: State, scores: dict[str, float]) -> None:
        """Keeps the model with the best validation score, or without validation the latest."""
        scores = {name: value for name, value in scores.items() if name.startswith("val_")}
        val, evaluation, self._validated = self.dataset.val, self._validated, None
        if not processes.by_first(lambda: self._is_best(scores)):
            return
        evaluation = evaluation or (self._evaluate(state, val) if val and val.is_labelled else None)
        weights: Tree = processes.to_host(state.variables.saved)
        origin = {"step": step, "best_by": self._criterion if scores else None, "val_loss": None, **scores}

        def write() -> None:
            """Replace the weights, their description and their predictions together, so all are of one step."""
            paths = [self.folder / "model" / name for name in (model_folder.DESCRIPTION, model_folder.WEIGHTS)]
            paths += [self.folder / evaluation.FILE] if evaluation else []
            with storage.publish_outputs(paths, True, "--workdir", self.folder) as staging_directory:
                tensors = model_folder.to_tensors(weights)
                model_folder.save_model(staging_directory / "model", tensors, self._description() | origin)
                if evaluation:
                    evaluation.save(staging_directory / evaluation.FILE)

        self._write(write)

    def _evaluate(self, state: State, val: Source) -> Evaluation:
        return evaluation_kind(val).of(self._pass(self.program.predict, state))

    def _pass(self, function: Callable[..., Any], state: State, size: int | None = None) -> Pass:
        config, dataset = self.config, self.dataset
        runner = Runner(self.program.task.compute, size or samples_at_once(config), config.data.threads)
        return runner.over(dataset.val or dataset.train, dataset.ground, function, state)

    @property
    def _criterion(self) -> str:
        source = self.dataset.train
        if not source.is_labelled or self.config.keep_lowest_loss:
            return "loss"
        return "miou" if not source.labels else "f1" if source.labels.multi_label else "accuracy"

    def _write(self, write: Callable[[], None]) -> None:
        processes.by_first(storage.needing_space(self.folder)(write))

    def _is_best(self, scores: dict[str, float]) -> bool:
        def rank(scores: dict[str, Any]) -> tuple[float, float]:
            """The loss settles a tie."""
            return 0 if self._criterion == "loss" else scores.get(f"val_{self._criterion}", 0), -scores["val_loss"]

        if not self.dataset.val or not (self.folder / "model" / model_folder.DESCRIPTION).exists():
            return True
        best = model_folder.read_description(self.folder / "model")
        return best["val_loss"] is None or ("val_loss" in scores and rank(scores) > rank(best))

    def _report(self, pictures: dict[str, np.ndarray], is_last: bool) -> None:
        """Attention maps wait for the last step, since they take a program of their own."""
        from satjax.report import maps, page  # Matplotlib would add half a second to every start.

        description, val, parts = model_folder.read_description(self.folder / "model"), self.dataset.val, []
        if pictures:
            parts = page.reconstructions(pictures, description, bool(val))
        elif val and (kept := self.folder / evaluation_kind(val).FILE).exists():
            evaluation = evaluation_kind(val).load(val, kept)
            if is_last and isinstance(evaluation, ImageEvaluation):
                network = Network(open_pretrained(str(self.folder / "model")))
                looker = Looker(network, tuple(self.dataset.bands), self.dataset.ground)
                evaluation = dataclasses.replace(evaluation, looker=looker)
            parts = maps.sections(evaluation, "The saved model on the validation images, which chose it")
        page.write_report(self.folder / "report.html", description, self.log.lines, parts)

    def _description(self) -> dict[str, Any]:
        config, dataset, source = self.config, self.dataset, self.dataset.train
        min_area = get_min_area(config, bool(source.labels and source.labels.multi_label))
        scales = source.scales(dataset.ground, config.model.input_size, min_area)
        return {
            "satjax_version": __version__,
            "task": config.task,
            "synthetic": dataset.synthetic,
            "model": {key: value for key, value in config.model.items() if key != "reference_gsd"},
            "loss": config.loss.to_dict(),
            **_classes(source, config),
            "bands": [dataclasses.asdict(band) for band in dataset.bands],
            "dtype": source.dtype,
            "nodata": None if config.data.nodata is None else str(config.data.nodata),
            **source.reading(),
            "gsd": {
                "convention": "input_gsd / reference" if config.model.gsd_encoding else "fixed",
                "reference": dataset.ground.reference,
                "unknown": dataset.ground.relative(source.median_gsd()),
                "scale_range": [float(scales.min()), float(scales.max())],
            },
            "initial_weights": dataset.initial_weights,
            "teacher": dataset.teacher and dataset.teacher["origin"],
        }


def _classes(source: Source, config: ConfigDict) -> dict[str, Any]:
    if source.masks and isinstance(source.sampler, JitterSampler):
        labelling = {"label_column": config.data.label_column, "background": config.data.background}
        return source.masks.legend.description() | labelling | {"crop_size": source.sampler.window}
    if not source.labels:
        return {}
    return {
        "classes": [{"code": code, "name": name} for code, name in enumerate(source.labels.classes)],
        "multi_label": source.labels.multi_label,
        "label_column": config.data.label_column if is_list(located(source.path)) else None,
        "crop_size": config.data.crop_size,
    }
