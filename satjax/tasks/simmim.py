"""SimMIM: mean absolute error on the hidden cells."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from satjax.data.types import Batch
from satjax.tasks.masked import MaskedTask, Views, band_sums
from satjax.tasks.task import Mean, Outcome, Tree, Variables


@dataclasses.dataclass(frozen=True)
class SimMIMTask(MaskedTask):
    enlargement = 1

    def objective(self, params: Tree, views: Views) -> Outcome:
        target, valid = self.patches(views.target, views.hidden), self.patches(views.valid, views.hidden)
        errors = band_sums(jnp.abs(self._hidden_pixels(params, views) - target), valid)
        count = valid.sum() * len(self.bands)
        return Outcome(Mean(errors.sum(), count), self.by_band("band_loss", errors, count), {})

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        views = self.views(batch, keys)
        predicted = self.paste(self._hidden_pixels(variables.params, views), views.hidden, views.image)
        return self.pictures(views, predicted=predicted)

    def _hidden_pixels(self, params: Tree, views: Views) -> Array:
        images = self.model.apply({"params": params}, views.image, views.scale, views.visible)
        return self.patches(images, views.hidden)  # type: ignore[arg-type]
