"""A function as a flat list of primitives, divided into what depends on the weights alone and the rest."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend import core

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")


class Step(NamedTuple):
    """Values are known by their numbers."""

    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[int]
    outputs: list[int]


@dataclasses.dataclass
class Trace:
    """Of `function(weights, example)`. Casts, transposes and products of weights are `early`, and run only once."""

    shapes: list[Any] = dataclasses.field(default_factory=list)
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    early: list[Step] = dataclasses.field(default_factory=list)
    late: list[Step] = dataclasses.field(default_factory=list)
    weights: list[int] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    outputs: list[int] = dataclasses.field(default_factory=list)
    structure: Any = None

    @classmethod
    def of(cls, function: Callable[[Any, Any], Any], weights: Any, example: Any) -> "Trace":
        closed, results = jax.make_jaxpr(function, return_shape=True)(weights, example)
        trace, count = cls(structure=jax.tree.structure(results)), len(jax.tree.leaves(weights))
        given = [trace._new(variable.aval) for variable in closed.jaxpr.invars]
        trace.weights, trace.inputs = given[:count], given[count:]
        steps: list[Step] = []
        trace.outputs = trace._inline(closed, given, steps)
        varying = set(trace.inputs)
        for step in _needed(steps, trace.outputs):
            is_symbolic = any(not isinstance(side, int) for n in step.outputs for side in trace.shapes[n].shape)
            is_late = is_symbolic or not varying.isdisjoint(step.inputs)
            varying.update(step.outputs if is_late else ())
            (trace.late if is_late else trace.early).append(step)
        # What is only repeated is cheaper to repeat each time than to keep.
        repeats = [step for step in trace.early if step.primitive.name == "broadcast_in_dim"]
        grown = [step for step in repeats if trace.shapes[step.outputs[0]].size > trace.shapes[step.inputs[0]].size]
        trace.late = _needed(grown + trace.late, trace.outputs)
        return trace

    def prepare(self, weights: Any) -> dict[int, Any]:
        """All that the late steps take from the early ones."""
        values = _run(self.early, self.constants | dict(zip(self.weights, jax.tree.leaves(weights), strict=True)))
        own = {number for step in self.late for number in step.outputs} | self.constants.keys()
        wanted = {*(number for step in self.late for number in step.inputs), *self.outputs}
        return {number: values[number] for number in sorted(wanted - own - set(self.inputs))}

    def finish(self, prepared: dict[int, Any], inputs: Any) -> Any:
        given = dict(zip(self.inputs, jax.tree.leaves(inputs), strict=True))
        values = _run(self.late, self.constants | prepared | given)
        return jax.tree.unflatten(self.structure, [values[number] for number in self.outputs])

    def _new(self, shape: Any, constant: Any = None) -> int:
        if constant is not None:
            self.constants[len(self.shapes)] = constant
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _inline(self, closed: Any, given: list[int], steps: list[Step]) -> list[int]:
        jaxpr = closed.jaxpr
        numbers = dict(zip(jaxpr.invars, given, strict=True))
        numbers |= {name: self._new(name.aval, x) for name, x in zip(jaxpr.constvars, closed.consts, strict=True)}

        def number(atom: Any) -> int:
            return self._new(atom.aval, atom.val) if isinstance(atom, core.Literal) else numbers[atom]

        for equation in jaxpr.eqns:
            primitive, params, inputs = equation.primitive, equation.params, list(map(number, equation.invars))
            if primitive.name in _CALLS:
                outputs = self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs, steps)
            else:
                outputs = [self._new(variable.aval) for variable in equation.outvars]
                is_barrier = primitive.name == "optimization_barrier"  # It would tie a weight to an activation.
                groups = (
                    [([a], [b]) for a, b in zip(inputs, outputs, strict=True)] if is_barrier else [(inputs, outputs)]
                )
                steps += [Step(primitive, params, *group) for group in groups]
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return list(map(number, jaxpr.outvars))


def _needed(steps: list[Step], outputs: Iterable[int]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _run(steps: list[Step], values: dict[int, Any]) -> dict[int, Any]:
    for primitive, params, inputs, outputs in steps:
        results = primitive.bind(*(values[number] for number in inputs), **primitive.get_bind_params(params))
        values.update(zip(outputs, results if primitive.multiple_results else [results], strict=True))
    return values
