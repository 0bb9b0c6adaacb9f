"""A task's arithmetic and memory, read from its traced program. Nothing is compiled or run."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from satjax.data.types import Batch
from satjax.tasks.task import Task, Variables


def training_flops(task: Task, variables: Variables, example: Batch) -> int:
    """Of one sample's matrix products, forward and backward. Recomputation is left out, as in model FLOP counts."""

    def forward(task: Task) -> int:
        return _flops(jax.make_jaxpr(task.loss)(variables, *_inputs(example, 1)).jaxpr)

    whole, learned = forward(task), task.differentiated
    return whole + 2 * (whole if learned is task else forward(learned) if learned else 0)


def working_bytes(task: Task, variables: Variables, example: Batch, rows: int) -> int:
    """An estimate of the most that a device holds beside the state while it takes the gradient of `rows` samples."""

    def loss(params: Any, rest: Variables, batch: Batch, keys: jax.Array) -> jax.Array:
        return task.loss(rest._replace(params=params), batch, keys).loss.sum

    traced = jax.make_jaxpr(jax.grad(loss))(variables.params, variables, *_inputs(example, rows))
    return _peak_bytes(traced.jaxpr)


def _inputs(example: Batch, rows: int) -> tuple[Batch, Any]:
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
    return batch, jax.eval_shape(lambda: jax.random.split(jax.random.key(0), rows))


def _inner(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            yield getattr(value, "jaxpr", value)


def _flops(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            left, result = equation.invars[0].aval, equation.outvars[0].aval
            total += 2 * result.size * math.prod(left.shape[axis] for axis in contracted)  # type: ignore[attr-defined]
        if equation.primitive.name == "conv_general_dilated":
            weight, result = equation.invars[1].aval, equation.outvars[0].aval
            total += 2 * result.size * math.prod(weight.shape[1:])  # type: ignore[attr-defined]
        total += equation.params.get("length", 1) * sum(map(_flops, _inner(equation)))
    return total


def _peak_bytes(jaxpr: core.Jaxpr) -> int:
    """The most bytes alive at once, if each operation ran in turn and kept its result until its last use."""

    def size(variable: Any) -> int:
        return variable.aval.size * variable.aval.dtype.itemsize

    last_use = {id(variable): index for index, equation in enumerate(jaxpr.eqns) for variable in equation.invars}
    last_use |= {id(variable): len(jaxpr.eqns) for variable in jaxpr.outvars}
    freed, alive, peak = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for index, equation in enumerate(jaxpr.eqns):
        made = sum(map(size, equation.outvars))
        peak = max(peak, alive + max([made, *map(_peak_bytes, _inner(equation))]))
        for variable in equation.outvars:
            freed[last_use.get(id(variable), index)] += size(variable)
        alive += made - freed[index]
    return peak
