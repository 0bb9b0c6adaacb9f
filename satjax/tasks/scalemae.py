"""Scale-MAE: a low- and a high-frequency error on hidden patches, each summed over bands."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.data.types import Batch
from satjax.models import laplacian
from satjax.models.scalemae import Decoded
from satjax.ops.fused_heads import get_chunk_elements
from satjax.tasks.chunks import map_chunks, sum_chunks
from satjax.tasks.masked import MaskedTask, Views, band_sums
from satjax.tasks.task import Mean, Outcome, Tree, Variables


class Goal(NamedTuple):
    """One branch's target on the hidden patches, [batch, n, side, side, ...]."""

    pixels: Array
    weight: Array  # In valid target pixels, so that both branches have one count.


@dataclasses.dataclass(frozen=True)
class ScaleMAETask(MaskedTask):
    """The blurs are the sizes that the target is pooled to; a `low_blur` of 0 leaves that target sharp."""

    enlargement = 2

    high_blur: int
    low_blur: int
    high_norm: str
    high_weight: float

    def objective(self, params: Tree, views: Views) -> Outcome:
        goals = self._goals(views)
        (low, low_bands), (high, high_bands) = self._branch_errors(params, views, goals)
        count = goals["high"].weight.sum()
        metrics = {"low_loss": Mean(low, count), "high_loss": Mean(high, count)}
        return Outcome(Mean(low + high, count), metrics | self.by_band("band_loss", low_bands + high_bands, count), {})

    def metrics(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Mean]:
        """The loss, and squared errors on hidden pixels: of the summed picture, and of the visible pixels' mean."""
        views = self.views(batch, keys)
        goals, predicted = self._goals(views), self._hidden_pixels(variables.params, views)
        loss = sum(self._errors(name, predicted[name], goals[name]) for name in goals).sum()  # type: ignore[union-attr]
        scores = {"loss": Mean(loss, goals["high"].weight.sum())}
        if self.normalise_patches:  # A picture would need the hidden patches' true means.
            return scores

        shown, shown_valid = (
            self.patches(views.target, views.visible),
            self.patches(views.valid, views.visible),
        )
        visible_mean = shown.sum((1, 2, 3), keepdims=True) / shown_valid.sum((1, 2, 3), keepdims=True).clip(1)
        truth, weight = self.patches(views.target, views.hidden), goals["high"].weight
        guesses = {"error": self._assemble(views, predicted)[1], "visible_mean_error": visible_mean}
        for name, guess in guesses.items():
            scores |= self.by_band(name, band_sums(jnp.square(guess - truth), weight), weight.sum())
        return scores

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        views = self.views(batch, keys)
        predicted = self._hidden_pixels(variables.params, views)
        for name, goal in self._goals(views).items():
            mean, std = self.patch_statistics(*goal)
            predicted[name] = predicted[name] * std + mean
        low, summed = self._assemble(views, predicted)
        high = self.paste(predicted["high"], views.hidden, jnp.full_like(views.target, jnp.nan))
        return self.pictures(views, low=low, high=high, sum=self.paste(summed, views.hidden, views.target))

    def decode(self, params: Tree, views: Views) -> Decoded:
        return self.model.apply({"params": params}, views.image, views.scale, views.visible)  # type: ignore[return-value]

    def draw(self, decoded: Decoded, wanted: Array) -> dict[str, Array]:
        """Both branches' pixels for the patches `wanted`."""

        def pixels(head: laplacian.Head, rows: tuple[Array, Array]) -> Array:
            return laplacian.predict(head, *rows, self.compute)

        rows = decoded.tokens, wanted
        return {
            name: map_chunks(pixels, getattr(decoded, name), rows, self._chunk_size(name), self.compute)
            for name in ("low", "high")
        }

    def _hidden_pixels(self, params: Tree, views: Views) -> dict[str, Array]:
        return self.draw(self.decode(params, views), views.hidden)

    def _branch_errors(self, params: Tree, views: Views, goals: dict[str, Goal]) -> list[tuple[Array, Array]]:
        """For each branch, its summed error and that of each band."""
        decoded = self.decode(params, views)

        def branch(name: str) -> tuple[Array, Array]:
            def errors(head: laplacian.Head, tokens: Array, targets: tuple[Array, Goal]) -> tuple[Array, Array]:
                sums = self._errors(name, laplacian.predict(head, tokens, targets[0], self.compute), targets[1])
                return sums.sum(), sums

            head, size = getattr(decoded, name), self._chunk_size(name)
            return sum_chunks(errors, head, decoded.tokens, (views.hidden, goals[name]), size, self.compute)

        return list(map(branch, goals))

    def _goals(self, views: Views) -> dict[str, Goal]:
        size = self.input_size
        share = resize.area(views.valid, size, size)
        if self.low_blur:
            low = _blur(views.target, views.valid, self.low_blur, size)
        else:
            low = resize.area(views.target, size, size) / share.clip(1e-9)
        high = views.target - _blur(views.target, views.valid, self.high_blur, 2 * size)
        images = {"low": (low, 4 * share), "high": (high, views.valid)}
        return {name: Goal(*(self.patches(x, views.hidden) for x in pair)) for name, pair in images.items()}

    def _errors(self, branch: str, predicted: Array, goal: Goal) -> Array:
        mean, std = self.patch_statistics(*goal)
        difference = predicted - (goal.pixels - mean) / std
        errors = jnp.abs(difference) if branch == "high" and self.high_norm == "l1" else jnp.square(difference)
        return band_sums(errors, goal.weight) * (self.high_weight if branch == "high" else 1)

    def _assemble(self, views: Views, predicted: dict[str, Array]) -> tuple[Array, Array]:
        """The low image, and blurred low plus high on the hidden patches.

        The heads are not trained on visible patches, so the blur takes those from the input.
        """
        size = self.input_size
        low, share = (
            self.paste(predicted["low"], views.hidden, views.image),
            resize.area(views.valid, size, size),
        )
        return low, self.patches(_blur(low * share, share, self.high_blur, 2 * size), views.hidden) + predicted["high"]

    def _chunk_size(self, branch: str) -> int:
        side = self.input_size if branch == "high" else self.input_size // 2
        return get_chunk_elements(self.compute) // (side**2 * self.model.head_width // 2)


@dataclasses.dataclass(frozen=True)
class LightScaleMAETask(ScaleMAETask):
    """The same targets and loss for a `LightScaleMAE`."""

    def _hidden_pixels(self, params: Tree, views: Views) -> dict[str, Array]:
        return self.model.apply({"params": params}, views.image, views.scale, views.visible, views.hidden)  # type: ignore[return-value]

    def _branch_errors(self, params: Tree, views: Views, goals: dict[str, Goal]) -> list[tuple[Array, Array]]:
        predicted = self._hidden_pixels(params, views)
        return [(sums.sum(), sums) for sums in (self._errors(name, predicted[name], goals[name]) for name in goals)]


def _blur(weighted: Array, weights: Array, coarse: int, size: int) -> Array:
    """Pools to `coarse` and enlarges to `size`, from valid pixels alone. `weighted` is 0 where they are not."""
    total, count = (resize.bilinear(resize.area(x, coarse, coarse), size, size) for x in (weighted, weights))
    return total / count.clip(1e-9)
