"""What the training loop asks of a task. Every method is pure, and is called under `jax.jit`."""

import abc
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from jax import Array

from satjax.data.types import Batch
from satjax.ops.compute_config import Compute

Tree = Any
TEACHER = "teacher"  # In each tree of `Variables`, beside the model's own parts.


class Variables(NamedTuple):
    params: Tree  # Trained.
    state: Tree  # Updated by the loss, like BatchNorm's averages.
    frozen: Tree  # Only read, like a frozen encoder.

    @property
    def student(self) -> "Variables":
        """Those of the model itself."""
        return Variables(*({name: part for name, part in tree.items() if name != TEACHER} for tree in self))

    @property
    def teacher(self) -> "Variables":
        return Variables(*(tree.get(TEACHER, {}) for tree in self))

    def taught_by(self, teacher: "Variables") -> "Variables":
        return Variables(*(own | ({TEACHER: tree} if tree else {}) for own, tree in zip(self, teacher, strict=True)))

    @property
    def weights(self) -> Tree:
        """Those of the whole model, trained or not."""
        return self.student.params | self.student.frozen

    @property
    def saved(self) -> Tree:
        """All that a model folder holds, as one tree."""
        return unflatten_dict(flatten_dict(self.weights) | flatten_dict(self.student.state))

    def filled(self, saved: Tree) -> "Variables":
        """The inverse of `saved`, for variables shaped like these."""
        flat = flatten_dict(saved)
        return Variables(*(path_aware_map(lambda path, _: flat[path], part) for part in self))


class Mean(NamedTuple):
    """A sum and its count. They are divided last, since the parts of a batch differ in valid pixels."""

    sum: Array
    count: Array  # type: ignore[assignment]


class Outcome(NamedTuple):
    loss: Mean  # The loop differentiates the sum, and divides once a global batch.
    metrics: dict[str, Mean]
    state: Tree


class Group(NamedTuple):
    """How the optimiser treats one tensor."""

    decay: bool
    rate: Any = 1.0  # A share of the learning rate, which broadcasts over the tensor.


class Task(abc.ABC):
    """`keys` holds one random key a sample."""

    @property
    def differentiated(self) -> "Task | None":
        """The task whose loss takes as much arithmetic as the part of this one that has a backward pass."""
        return self

    @property
    @abc.abstractmethod
    def compute(self) -> Compute: ...

    @abc.abstractmethod
    def initialise(self, key: Array, batch: Batch) -> Variables: ...

    @abc.abstractmethod
    def group(self, path: str, shape: tuple[int, ...]) -> Group: ...

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, keys: Array) -> Outcome: ...

    def metrics(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Mean]:
        """Of held-out samples that have no labels."""
        outcome = self.loss(variables, batch, keys)
        return {"loss": outcome.loss, **outcome.metrics}

    @abc.abstractmethod
    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        """Named outputs, one row a sample."""


def is_position_table(path: str) -> bool:
    """Weight decay would erase the positions."""
    return path.endswith(("pos_embed", "relative_position_bias_table"))
