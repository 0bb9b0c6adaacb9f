"""MAE: mean squared error on hidden patches, each normalised by its own mean and variance."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from satjax.data.types import Batch
from satjax.tasks.masked import MaskedTask, Views, band_sums
from satjax.tasks.task import Mean, Outcome, Tree, Variables


@dataclasses.dataclass(frozen=True)
class MAETask(MaskedTask):
    enlargement = 1

    def objective(self, params: Tree, views: Views) -> Outcome:
        target, valid = self.patches(views.target, views.hidden), self.patches(views.valid, views.hidden)
        mean, std = self.patch_statistics(target, valid)
        errors = band_sums(jnp.square(self._hidden_pixels(params, views) - (target - mean) / std), valid)
        count = valid.sum() * len(self.bands)
        return Outcome(Mean(errors.sum(), count), self.by_band("band_loss", errors, count), {})

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        views = self.views(batch, keys)
        mean, std = self.patch_statistics(*(self.patches(x, views.hidden) for x in (views.target, views.valid)))
        restored = self.paste(self._hidden_pixels(variables.params, views) * std + mean, views.hidden, views.image)
        name = "predicted, with true patch means" if self.normalise_patches else "predicted"
        return self.pictures(views, **{name: restored})

    def _hidden_pixels(self, params: Tree, views: Views) -> Array:
        return self.model.apply({"params": params}, views.image, views.scale, views.visible, views.hidden)  # type: ignore[return-value]
