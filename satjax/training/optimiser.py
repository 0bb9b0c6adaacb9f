"""AdamW with a linear warm-up, and a cosine or linear decay."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from satjax.tasks.distill import DistillTask
from satjax.tasks.task import TEACHER, Task, Tree


def learning_rate(config: ConfigDict, step: Array | int) -> Array:
    """The rate of the update after `step` finished ones: up from 0 over the warm-up, then down to 0."""
    warmup = min(int(config.warmup * config.steps), config.steps - 1)
    if config.schedule == "linear":
        return jnp.interp(
            step, jnp.array([0, warmup, config.steps]), jnp.array([not warmup, 1, 0]) * config.learning_rate
        )
    return jnp.asarray(optax.warmup_cosine_decay_schedule(0, config.learning_rate, warmup, config.steps)(step))


def adamw(config: ConfigDict, task: Task) -> optax.GradientTransformation:
    def each(params: Tree, field: str) -> Tree:
        def of(path: jax.tree_util.KeyPath, leaf: Array) -> bool | float:
            return getattr(task.group(jax.tree_util.keystr(path, simple=True, separator="."), leaf.shape), field)

        return jax.tree.map_with_path(of, params)

    return optax.chain(
        *([optax.clip_by_global_norm(config.clip_norm)] if config.clip_norm else []),
        optax.adamw(
            functools.partial(learning_rate, config),
            config.beta1,
            config.beta2,
            weight_decay=config.weight_decay,
            mask=functools.partial(each, field="decay"),
        ),
        optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, each(updates, "rate"))),
        *([_fading_teacher(task, config.batch_size)] if isinstance(task, DistillTask) else []),
    )


def _fading_teacher(task: DistillTask, batch_size: int) -> optax.GradientTransformation:
    fade = optax.scale_by_schedule(lambda step: task.teacher_share(step * float(batch_size)))
    return optax.masked(fade, lambda params: {name: name == TEACHER for name in params})
