"""Semantic segmentation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from satjax.data.types import Batch
from satjax.models.segmenter import enlarged
from satjax.pixels import IGNORED
from satjax.tasks import pixel_losses
from satjax.tasks.finetune import FinetuneTask, Response
from satjax.tasks.pixel_losses import PixelLoss
from satjax.tasks.task import Mean, Variables


@dataclasses.dataclass(frozen=True)
class SegmentTask(FinetuneTask):
    enlargement = 1

    objective: PixelLoss = dataclasses.field(default_factory=PixelLoss)

    def scores(self, response: Response, batch: Batch) -> dict[str, Mean]:
        labels, objective = response.view.labels, self.objective
        logits, *auxiliary = (enlarged(each, *labels.shape[1:]) for each in response.output)
        weights = pixel_losses.pixel_weights(labels, objective.class_weights)
        each, count = pixel_losses.surprise(logits, labels), weights.sum()
        if objective.hard_threshold < 1:
            least = (objective.hard_share * labels[0].size * batch.weight.sum()).round().astype(jnp.int32)
            likelihood = jnp.exp(-jax.lax.stop_gradient(each))
            each *= pixel_losses.hard_pixels(likelihood, weights > 0, objective.hard_threshold, least)
        total = (weights * each).sum()
        for extra in auxiliary:
            total += objective.auxiliary_weight * (weights * pixel_losses.surprise(extra, labels)).sum()
        if objective.dice_weight:
            total += objective.dice_weight * count * pixel_losses.dice(logits, labels, objective.class_weights)
        accuracy = Mean((logits.argmax(1) == labels).sum(dtype=jnp.float32), (labels != IGNORED).sum(dtype=jnp.float32))
        return {"loss": Mean(total, count), "accuracy": accuracy}

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        """On the pixels of the batch itself, each of whose windows must fill it."""
        (coarse,) = self.unvaried(variables, batch)
        logits, count = enlarged(coarse, *batch.mask.shape[1:]), coarse.shape[-1]
        classes = logits.argmax(1)
        pairs = jnp.where(batch.mask == IGNORED, count**2, batch.mask.astype(jnp.int32) * count + classes)
        confusion = jax.vmap(lambda own: jnp.bincount(own.ravel(), length=count**2 + 1))(pairs)
        return {
            "classes": classes.astype(jnp.uint8),
            "confusion": confusion[:, :-1].reshape(-1, count, count),
            "loss": pixel_losses.surprise(logits, batch.mask).sum((1, 2)),
        }
