"""What all tasks share that put a head on an encoder: layer-wise rates, drop-path and freezing."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.data.augment import Variation, View, whole_view
from satjax.data.types import Band, Batch
from satjax.models.training import STATE, Training
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Group, Mean, Outcome, Task, Tree, Variables, is_position_table


class Tuning(NamedTuple):
    layer_decay: float = 1.0
    drop_path: float = 0.0
    freeze_encoder: bool = False
    new_bands: tuple[str, ...] = ()  # They have nothing to protect, and learn at the head's rate.
    dropout: float = 0.0


class Response(NamedTuple):
    """A model's answer to varied images."""

    view: View
    output: Any
    state: Tree


@dataclasses.dataclass(frozen=True)
class FinetuneTask(Task):
    """`model` has an `encoder`. Frozen, its weights have neither a gradient nor optimiser state."""

    enlargement: ClassVar[int]

    model: nn.Module
    bands: tuple[Band, ...]
    input_size: int
    variation: Variation
    tuning: Tuning

    @property
    def compute(self) -> Compute:
        return self.model.encoder.compute

    @property
    def differentiated(self) -> Task | None:
        return None if self.tuning.freeze_encoder else self

    @abc.abstractmethod
    def scores(self, response: Response, batch: Batch) -> dict[str, Mean]:
        """Against the labels. One of them is "loss"."""

    def initialise(self, key: Array, batch: Batch) -> Variables:
        view = whole_view(batch, self.bands, self.input_size, self.compute)
        made = self.model.init(key, view.images, view.scale, Training(jnp.zeros(len(view.images))))
        params = dict(made["params"])
        frozen = {"encoder": params.pop("encoder")} if self.tuning.freeze_encoder else {}
        return Variables(params, made.get(STATE, {}), frozen)

    def loss(self, variables: Variables, batch: Batch, keys: Array) -> Outcome:
        response = self.respond(variables, batch, keys)
        scores = self.scores(response, batch)
        return Outcome(scores.pop("loss"), scores, response.state)

    def respond(self, variables: Variables, batch: Batch, keys: Array, is_learning: bool = True) -> Response:
        """Any two tasks vary an image alike, if they have the same keys and the same `variation`."""
        view_keys, drop_keys, head_keys = jax.vmap(lambda key: jax.random.split(key, 3))(keys).T
        view, tuning = (
            whole_view(batch, self.bands, self.input_size, self.compute, view_keys, self.variation),
            self.tuning,
        )
        gains = self.model.encoder.drop_path(drop_keys, tuning.drop_path)
        training = Training(batch.weight, head_keys, gains, tuning.dropout, tuning.freeze_encoder)
        return self._apply(variables, view, training if is_learning else None)

    def unvaried(self, variables: Variables, batch: Batch) -> Any:
        return self._apply(variables, whole_view(batch, self.bands, self.input_size, self.compute), None).output

    def group(self, path: str, shape: tuple[int, ...]) -> Group:
        decay = len(shape) > 1 and not is_position_table(path) and not path.endswith("cls_token")
        part, _, name = path.partition(".")
        rate = self.tuning.layer_decay ** self.model.encoder.blocks_after(name) if part == "encoder" else 1
        if name == self.model.encoder.first_layer and self.tuning.new_bands:
            by_band = np.array([1 if band.name in self.tuning.new_bands else rate for band in self.bands], np.float32)
            return Group(decay, by_band.repeat(shape[1] // len(by_band)).reshape(-1, *[1] * (len(shape) - 2)))
        return Group(decay, rate)

    def _apply(self, variables: Variables, view: View, training: Training | None) -> Response:
        collections = {"params": variables.weights, STATE: variables.state}
        output, changed = self.model.apply(collections, view.images, view.scale, training, mutable=[STATE])
        return Response(view, output, changed.get(STATE, {}))
