"""What a run takes from its teacher: the architecture, the way to read the data, and the weights."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from satjax import initial
from satjax.data.dataset import Dataset, refuse_shared_ground
from satjax.data.opening import open_rasters
from satjax.data.source import Source
from satjax.errors import UserError
from satjax.geo.raster import Options
from satjax.inference.network import Network
from satjax.messages import say
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Variables
from satjax.training.step import State
from satjax.training.workdir import read_record
from satjax.weights import adapt, meaning
from satjax.weights.pretrained import Pretrained, open_pretrained


@dataclasses.dataclass(frozen=True)
class Teacher:
    """That of a run which starts. One that resumes has the description in its record, and the weights in its state."""

    config: ConfigDict
    weights: Pretrained | None

    @classmethod
    def open(cls, config: ConfigDict) -> "Teacher | None":
        if not (keys := config.get("teacher")):
            return None
        bands = keys.get("init_bands")
        weights = open_pretrained(keys.init, bands, "teacher.init_bands") if keys.init else None
        if not (weights or keys.frozen or keys.name):
            raise UserError("The teacher needs teacher.init, or to learn from scratch, teacher.name.")
        if weights and keys.get("name") and keys.name.lower() != weights.model["name"]:
            raise UserError(
                f"teacher.name is {keys.name}, but teacher.init is a {weights.model['name']}. Set one of them to none."
            )
        if keys.frozen and not (weights and Network(weights).task == config.task):
            raise UserError(
                f"A frozen teacher must have been trained to {config.task}, and teacher.init is {keys.init}. "
                "Set it to the workdir or the model folder of such a run."
            )
        if keys.frozen and weights and Network(weights).takes_coordinates:
            raise UserError(f"{keys.init} takes coordinates, and a teacher sees only the image. Choose another.")
        return cls(config, weights)

    def describe(self) -> dict[str, Any]:
        """All that is known without the data. The student takes the classes of a frozen teacher."""
        keys, weights = self.config.teacher, self.weights
        if weights and keys.frozen:
            model = weights.model
        else:
            size = keys.input_size or (Network(weights).input_size if weights else self.config.model.input_size)
            model = initial.encoder_keys(weights) if weights else {"name": keys.name}
            model |= {"head": "linear", "coordinates": "none", "input_size": size}
        return {
            "origin": weights and weights.origin,
            "model": model,
            "input_size": model["input_size"],
            "description": weights.description if weights and keys.frozen else None,
            "bands": [],
            "new_bands": [],
            "gsd_factor": 1.0,
        }

    def reading(self, dataset: Dataset) -> Dataset:
        """The data, with how the teacher reads it."""
        weights, source, teacher_record, is_frozen = (
            self.weights,
            dataset.train,
            self.describe(),
            self.config.teacher.frozen,
        )
        if not weights:
            return dataclasses.replace(
                dataset, teacher=teacher_record | {"bands": list(map(dataclasses.asdict, dataset.measured))}
            )
        weights = meaning.rename_matching_bands(weights, source.names)
        network, measured, gsd = Network(weights), {band.name: band for band in dataset.measured}, source.median_gsd()
        if is_frozen and (lacking := [name for name in network.bands if name not in measured]):
            raise UserError(f"The teacher reads {','.join(lacking)}, which the data lacks. Check data.use_bands.")
        if is_frozen and dataset.val and not self.config.data.allow_overlap:
            self._refuse_seen_ground(dataset.val)
        meaning.check_band_names(weights, source.names, "teacher.init_bands")
        names, ground = network.bands if is_frozen else source.names, meaning.inherited_ground(weights, gsd)
        bands = meaning.model_bands(
            weights,
            [measured[name] for name in names],
            source.dtype,
            "Choose another teacher.",
            is_trained_further=not is_frozen,
        )
        if source.masks:  # It sees the student's window at a GSD that it knows.
            patch = network.encoder(Compute()).patch
            size = source.sampler.sides[0] * network.input_size / network.window(gsd, source.path)
            teacher_record["input_size"] = max(round(size / patch), 1) * patch
        elif is_frozen:
            network.note_other_ground(source.median_scale(ground, teacher_record["input_size"]))
        elif weights.scale_range:
            ground = meaning.moved_ground(
                ground, source.median_scale(ground, teacher_record["input_size"]), weights.scale_range
            )
        teacher_record["bands"] = list(
            map(dataclasses.asdict, network.inherit_categorical_flags(bands) if is_frozen else bands)
        )
        teacher_record["new_bands"] = [name for name in names if name not in network.bands]
        teacher_record["gsd_factor"] = ground.relative(gsd) / dataset.ground.relative(gsd)
        return dataclasses.replace(dataset, teacher=teacher_record)

    def load(self, state: State, dataset: Dataset) -> State:
        """The freshly drawn `state`, with the teacher's tensors."""
        if not (weights := self.weights):
            return state
        assert dataset.teacher
        names, teacher = [band["name"] for band in dataset.teacher["bands"]], state.variables.teacher
        weights = meaning.rename_matching_bands(weights, dataset.train.names)
        fitted = adapt.fit(weights, teacher.saved, names, also=".*" if self.config.teacher.frozen else "")
        licence = weights.origin["licence"] or "not stated"
        say(f"Teacher's weights: {len(fitted.tensors)} tensors of {weights.origin['source']} (licence: {licence}).")
        for line in fitted.report():
            say(line)
        return state._replace(variables=state.variables.taught_by(Variables(*map(fitted.over, teacher))))

    def _refuse_seen_ground(self, val: Source) -> None:
        """A teacher would pass on the labels of any validation images that it trained on."""
        folder = Path(self.config.teacher.init).expanduser()
        record = read_record(folder) or read_record(folder.parent)
        if record and (record["dataset"]["val_fingerprint"] == val.fingerprint or record["dataset"]["synthetic"]):
            return
        try:
            seen = open_rasters(record["data"]["path"], Options()) if record else []
        except UserError:
            seen = []
        if not seen:
            say("The teacher's training data is not at hand. If it held validation images, scores are too high.")
            return
        refuse_shared_ground(seen, val.rasters, "the validation data", "the teacher's data.path")
