"""The compiled functions of a run: initialise, step, score and predict."""

import functools
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import optax
from jax import Array

from satjax.data.types import Batch
from satjax.ops.compute_config import Compute
from satjax.ops.primitives import reshaped
from satjax.tasks.task import Mean, Outcome, Task, Tree, Variables
from satjax.training import sharding


class State(NamedTuple):
    variables: Variables
    optimiser: Tree
    key: Array  # Constant. Each sample's key is folded from it, so a run resumes exactly on any devices.


def initial_state(task: Task, optimiser: optax.GradientTransformation, example: Batch, seed: int) -> State:
    key = jax.random.key(seed, impl="threefry2x32")
    blank = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), example)
    variables = task.initialise(key, blank)
    return State(variables, optimiser.init(variables.params), key)


def state_shapes(task: Task, optimiser: optax.GradientTransformation, example: Batch) -> State:
    return jax.eval_shape(functools.partial(initial_state, task, optimiser, example), 0)


class Program:
    """A task and an optimiser, jitted over the task's mesh. A step takes the batch in `micro_batches` parts."""

    def __init__(
        self,
        task: Task,
        optimiser: optax.GradientTransformation,
        example: Batch,
        micro_batches: int = 1,
        shapes: State | None = None,
    ):
        compute = task.compute
        assert compute.mesh is not None
        self.task, self.mesh, self._optimiser, self._micro_batches = task, compute.mesh, optimiser, micro_batches
        self.shapes: State = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=compute.stored(x.shape)),
            shapes or state_shapes(task, optimiser, example),
        )
        stored, whole = jax.tree.map(lambda x: x.sharding, self.shapes), sharding.replicated(self.mesh)
        self.initialise = jax.jit(functools.partial(initial_state, task, optimiser, example), out_shardings=stored)
        placed = stored, sharding.by_sample(self.mesh)
        jit = functools.partial(jax.jit, in_shardings=placed, compiler_options=compute.compiler_options)
        self.step = jit(self._step, out_shardings=(stored, whole), donate_argnums=0)
        self.metrics = jit(self._metrics, out_shardings=whole)
        self.predict = jit(self._predict, out_shardings=whole)

    def trace_loss(self, example: Batch, row_count: int) -> None:
        """Traces the loss on a global micro-batch of `row_count` rows like those of `example`."""

        def compute_loss(state: State, batch: Batch) -> Outcome:
            return self.task.loss(state.variables, batch, _sample_keys(state.key, batch))

        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype), example)
        jax.eval_shape(compute_loss, self.shapes, batch)

    def place(self, rows: Batch) -> Batch:
        return sharding.place(rows, self.mesh)

    def _gradient(self, variables: Variables, batch: Batch, key: Array) -> tuple[Tree, Outcome]:
        """The gradient of the loss's sum."""

        def summed(params: Tree) -> tuple[Array, Outcome]:
            outcome = self.task.loss(variables._replace(params=params), batch, _sample_keys(key, batch))
            return outcome.loss.sum, outcome

        gradient, outcome = jax.grad(summed, has_aux=True)(variables.params)
        stored = jax.tree.map(lambda x: x.sharding, self.shapes.variables.params)
        return jax.lax.with_sharding_constraint(gradient, stored), outcome

    def _accumulated(self, variables: Variables, batch: Batch, key: Array) -> tuple[Tree, Outcome]:
        if self._micro_batches == 1:
            return self._gradient(variables, batch, key)

        def body(carry: tuple[Tree, Tree], part: Batch) -> tuple[tuple[Tree, Tree], Tree]:
            part = jax.lax.with_sharding_constraint(part, sharding.by_sample(self.mesh))
            gradient, outcome = self._gradient(variables._replace(state=carry[1]), part, key)
            return (optax.tree.add(carry[0], gradient), outcome.state), (outcome.loss, outcome.metrics)

        # The order of `sharding.Rows`.
        pattern, sizes = "(device part row) ... -> part (device row) ...", (self.mesh.size, self._micro_batches)
        parts = jax.tree.map(lambda x: einops.rearrange(x, pattern, device=sizes[0], part=sizes[1]), batch)
        (gradient, state), means = jax.lax.scan(body, (optax.tree.zeros_like(variables.params), variables.state), parts)
        loss, metrics = jax.tree.map(lambda x: x.sum(0), means)
        return gradient, Outcome(loss, metrics, state)

    def _step(self, state: State, batch: Batch) -> tuple[State, dict[str, Mean]]:
        variables = state.variables
        gradient, outcome = self._accumulated(variables, batch, state.key)
        gradient, params, optimiser = jax.tree.map(self._as_matrix, (gradient, variables.params, state.optimiser))
        share = 1 / jnp.where(outcome.loss.count > 0, outcome.loss.count, 1)
        norm = share * _compute_norm(gradient, self.task.compute)
        finite = jnp.isfinite(norm + outcome.loss.sum + optax.tree.norm(outcome.state))
        # To the optimiser a skipped step is a zero gradient, so its schedule stays a function of the step.
        gradient = jax.tree.map(lambda x: jnp.where(finite, share * x, 0), gradient)
        updates, optimiser = self._optimiser.update(gradient, optimiser, params)
        params, model_state = jax.tree.map(
            functools.partial(jnp.where, finite),
            (optax.apply_updates(params, updates), outcome.state),
            (params, variables.state),
        )
        params, optimiser = jax.tree.map(
            lambda new, old: reshaped(new, old.shape, self.task.compute),
            (params, optimiser),
            (variables.params, state.optimiser),
        )
        metrics = {"loss": outcome.loss, **outcome.metrics, "gradient_norm": Mean(norm, jnp.ones(()))}
        return (
            State(Variables(params, model_state, variables.frozen), optimiser, state.key),
            jax.tree.map(lambda x: jnp.where(finite, x, 0), metrics),
        )

    def _as_matrix(self, x: Array) -> Array:
        compute = self.task.compute
        return reshaped(x, (len(x), -1), compute) if x.ndim == 4 and not compute.splits_weights else x

    # Held-out samples get the same zoom and mask at every step and under every seed, so scores compare.
    def _metrics(self, state: State, batch: Batch) -> dict[str, Mean]:
        return self.task.metrics(state.variables, batch, _sample_keys(jax.random.key(0), batch))

    def _predict(self, state: State, batch: Batch) -> dict[str, Array]:
        return self.task.predict(state.variables, batch, _sample_keys(jax.random.key(0), batch))


def was_skipped(metrics: dict[str, Mean]) -> bool:
    """Whether a step was not finite. It then changed no weight, and all its sums and counts are 0."""
    return not metrics["gradient_norm"].count


def _compute_norm(gradient: Tree, compute: Compute) -> Array:
    # Without the barrier XLA shares the squares with Adam, and so writes them all to memory.
    leaves, add_barrier = jax.tree.leaves(gradient), jax.lax.optimization_barrier
    if compute.platform != "gpu":
        return optax.tree.norm(list(map(add_barrier, leaves)))
    # Vectors and the matrices' row sums are reduced together. XLA would launch a kernel for each.
    parts = [
        jnp.square(add_barrier(x)).reshape(len(x), -1).sum(1) if x.ndim > 1 else jnp.square(x).ravel() for x in leaves
    ]
    return jnp.sqrt(add_barrier(jnp.concatenate(parts)).sum())


def _sample_keys(key: Array, batch: Batch) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, batch.number)
