"""Classification of whole images, with one label each or any number."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from satjax.data.types import Batch
from satjax.tasks.finetune import FinetuneTask, Response
from satjax.tasks.task import Mean, Variables


@dataclasses.dataclass(frozen=True)
class ClassifyTask(FinetuneTask):
    enlargement = 2  # Images travel at up to twice the input's size, so that a zoom finds real detail.

    multi_label: bool
    label_smoothing: float = 0.0

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        return {"logits": self.unvaried(variables, batch)}

    def scores(self, response: Response, batch: Batch) -> dict[str, Mean]:
        logits, weight = response.output, batch.weight if batch.unlabelled is None else batch.weight * ~batch.unlabelled

        def total(each: Array) -> Array:
            return (each * weight).sum()

        count = weight.sum()
        loss = Mean(total(cross_entropy(logits, batch.label, self.multi_label, self.label_smoothing)), count)
        if not self.multi_label:
            return {"loss": loss, "accuracy": Mean(total(logits.argmax(-1) == batch.label.argmax(-1)), count)}
        chosen = logits > 0
        f1 = Mean(2 * total((chosen & batch.label).sum(-1)), total(chosen.sum(-1) + batch.label.sum(-1)))
        return {"loss": loss, "accuracy": Mean(total((chosen == batch.label).all(-1)), count), "f1": f1}


def cross_entropy(logits: Array, truth: Array, multi_label: bool, smoothing: float = 0.0) -> Array:
    """Of each image. With several labels it is the mean over classes, unsmoothed: that would drown rare ones."""
    truth = truth.astype(jnp.float32)
    if multi_label:
        return optax.sigmoid_binary_cross_entropy(logits, truth).mean(-1)
    return optax.softmax_cross_entropy(logits, optax.smooth_labels(truth, smoothing))
