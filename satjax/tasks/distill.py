"""A student that learns from labels and from a teacher, which is frozen or, as in ET-GSNet, learns beside it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax import resize
from satjax.data.types import Batch
from satjax.ops.compute_config import Compute
from satjax.pixels import IGNORED
from satjax.tasks.classify import ClassifyTask
from satjax.tasks.finetune import FinetuneTask, Response
from satjax.tasks.task import TEACHER, Group, Mean, Outcome, Task, Variables


class Teaching(NamedTuple):
    temperature: float
    weight: float
    gsd_factor: float  # The student's reference GSD over the teacher's.
    rate: float = 0.0  # The teacher's peak learning rate over the student's.
    fading_samples: float = 1.0  # Over these, that rate falls to 0 and the weight doubles.

    @property
    def frozen(self) -> bool:
        return not self.rate


@dataclasses.dataclass(frozen=True)
class DistillTask(Task):
    """Both models see the same zoom, flip and colours of an image, each at its own size and in its own statistics."""

    student: FinetuneTask
    teacher: FinetuneTask
    teaching: Teaching

    @property
    def compute(self) -> Compute:
        return self.student.compute

    @property
    def differentiated(self) -> Task | None:
        return self.student.differentiated if self.teaching.frozen else self

    def initialise(self, key: Array, batch: Batch) -> Variables:
        teacher = self.teacher.initialise(jax.random.fold_in(key, 1), self._for_teacher(batch))
        teacher = Variables({}, teacher.state, teacher.weights) if self.teaching.frozen else teacher
        return self.student.initialise(key, batch).taught_by(teacher)

    def group(self, path: str, shape: tuple[int, ...]) -> Group:
        part, _, name = path.partition(".")
        if part != TEACHER:
            return self.student.group(path, shape)
        group = self.teacher.group(name, shape)
        return group._replace(rate=group.rate * self.teaching.rate)

    def teacher_share(self, samples: Array) -> Array:
        """What is left of the teacher's learning rate after this many samples."""
        return jnp.maximum(1 - samples / self.teaching.fading_samples, 0)

    def loss(self, variables: Variables, batch: Batch, keys: Array) -> Outcome:
        teaching, shown = self.teaching, self._for_teacher(batch)
        own = self.student.respond(variables.student, batch, keys)
        theirs = self.teacher.respond(variables.teacher, shown, keys, is_learning=not teaching.frozen)
        scores = self.student.scores(own, batch)
        total = (student_loss := scores.pop("loss")).sum
        differences, counts = self._differences(own, jax.lax.stop_gradient(theirs), batch)
        scores |= {"student_loss": student_loss, "distillation_loss": Mean(differences.sum(), counts.sum())}
        if not teaching.frozen:
            scores |= {f"teacher_{name}": mean for name, mean in self.teacher.scores(theirs, shown).items()}
            total += scores["teacher_loss"].sum
            differences *= 2 - self.teacher_share(batch.number)
        state = own.state | ({TEACHER: theirs.state} if theirs.state else {})
        return Outcome(Mean(total + teaching.weight * differences.sum(), counts.sum()), scores, state)

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        return self.student.predict(variables.student, batch, keys)

    def _for_teacher(self, batch: Batch) -> Batch:
        names = [band.name for band in self.student.bands]
        places = np.array([names.index(band.name) for band in self.teacher.bands])
        batch = batch._replace(pixels=batch.pixels[..., places], gsd=batch.gsd * self.teaching.gsd_factor, place=None)
        if batch.mask is not None:  # A segmenter's teacher needs no labels, so its view can tell what is valid.
            return batch._replace(mask=jnp.where(batch.valid, 0, IGNORED).astype(jnp.uint8))
        return batch

    def _differences(self, own: Response, theirs: Response, batch: Batch) -> tuple[Array, Array]:
        """For each sample: the divergence summed over its valid pixels, and their count. An image counts as one."""
        temperature = self.teaching.temperature
        if isinstance(self.student, ClassifyTask):
            each = divergence(own.output, theirs.output, temperature, self.student.multi_label)
            return each * batch.weight, batch.weight
        coarse = own.output[0].shape[1:3]
        valid = (theirs.view.labels != IGNORED)[..., None].astype(jnp.float32)
        pixels = resize.area(valid, *coarse)[..., 0] * (self.student.input_size**2 / np.prod(coarse))
        each = divergence(own.output[0], resize.bilinear(theirs.output[0], *coarse), temperature)
        return (each * pixels).sum((1, 2)), pixels.sum((1, 2))


def divergence(logits: Array, teacher_logits: Array, temperature: float, multi_label: bool = False) -> Array:
    """Hinton's: T² KL(teacher ‖ student) at the temperature T. With several labels it is the mean over classes."""
    both = jnp.stack([logits, teacher_logits]) / temperature
    own, theirs = jax.nn.log_softmax(jnp.stack([both, 0 * both], -1) if multi_label else both)
    each = temperature**2 * (jnp.exp(theirs) * (theirs - own)).sum(-1)
    return each.mean(-1) if multi_label else each
