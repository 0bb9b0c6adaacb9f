"""Writes a traced function as an ONNX graph. Whatever depends on the weights alone becomes a constant."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from satjax.tracing import Step, Trace

_OPSET, _IR_VERSION = 17, 8  # Old enough for the ONNX Runtime in most installations of QGIS.
_INPUT = "pixels"
_ELEMENTWISE = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "max", "min", "exp", "erf", "abs")},
    **{name: name.capitalize() for name in ("and", "or", "round")},
    **{"gt": "Greater", "lt": "Less"},
    **dict.fromkeys(("stop_gradient", "copy"), "Identity"),
}


def to_onnx(trace: Trace, weights: Any) -> onnx.ModelProto:
    """`trace` has one input, of which only the first axis may be symbolic, and a dictionary of outputs."""
    graph = _Graph(trace, trace.constants | jax.device_get(jax.jit(trace.prepare)(weights)))
    for step in trace.late:
        graph.names.update(zip(step.outputs, graph.lowered(step), strict=True))
    outputs = jax.tree.unflatten(trace.structure, trace.outputs)
    graph.nodes += [helper.make_node("Identity", [graph.name(number)], [name]) for name, number in outputs.items()]

    def described(name: str, number: int) -> onnx.ValueInfoProto:
        shape = [side if isinstance(side, int) else str(side) for side in trace.shapes[number].shape]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    ends = [described(_INPUT, trace.inputs[0])], list(itertools.starmap(described, outputs.items()))
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "satjax", *ends), opset_imports=opsets, ir_version=_IR_VERSION
    )
    for name, value in graph.constants.items():  # One by one, since a whole graph of over 2 GB cannot be copied.
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(value, name))
    return model


class _Graph:
    def __init__(self, trace: Trace, known: dict[int, Any]):
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.names, self._shapes, self._known = {trace.inputs[0]: _INPUT}, trace.shapes, known

    def name(self, number: int) -> str:
        if number not in self.names:
            self.names[number] = self.constant(np.asarray(self._known[number], self._shapes[number].dtype))
        return self.names[number]

    def constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def whole(self, numbers: Sequence[int]) -> str:
        return self.constant(np.array(numbers, np.int64))

    def reshaped(self, x: str, shape: Sequence[Any]) -> str:
        return self.node("Reshape", x, self.whole([side if isinstance(side, int) else -1 for side in shape]))

    def transposed(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.node("Transpose", x, perm=list(order))

    def lowered(self, step: Step) -> list[str]:
        kind = step.primitive.name
        if kind == "dot_general":
            return [self._product(step)]
        inputs, shape = list(map(self.name, step.inputs)), self._shapes[step.outputs[0]].shape
        if kind in _ELEMENTWISE:
            return [self.node(_ELEMENTWISE[kind], *inputs)]
        if kind == "split":
            (x,), ends = inputs, list(itertools.pairwise(np.cumsum([0, *step.params["sizes"]])))
            return [self.node("Slice", x, *(self.whole([n]) for n in (*span, step.params["axis"]))) for span in ends]
        return [self._forms(step, inputs, shape)[kind]()]

    def _forms(self, step: Step, inputs: list[str], shape: Sequence[Any]) -> dict[str, Callable[[], str]]:
        x, params, node = inputs[0], step.params, self.node
        dtype = self._shapes[step.outputs[0]].dtype

        def sliced() -> str:
            limits = [end if isinstance(end, int) else 2**62 for end in params["limit_indices"]]
            spans = params["start_indices"], limits, range(len(shape)), params["strides"] or [1] * len(shape)
            return node("Slice", x, *map(self.whole, spans))

        def padded() -> str:
            low, high, between = zip(*params["padding_config"], strict=True)
            assert not any(between)
            return node("Pad", x, self.whole(low + high), inputs[1])

        def convolved() -> str:
            images, kernel, outputs = params["dimension_numbers"]
            pads = [side for sides in zip(*params["padding"], strict=True) for side in sides]
            operands = self.transposed(x, images), self.transposed(inputs[1], kernel)
            options = {"strides": params["window_strides"], "group": params["feature_group_count"], "pads": pads}
            return self.transposed(node("Conv", *operands, **options), np.argsort(outputs).tolist())

        def broadcast() -> str:
            own = dict(zip(params["broadcast_dimensions"], self._shapes[step.inputs[0]].shape, strict=True))
            flat = [own.get(axis, 1) for axis in range(len(shape))]
            if flat == list(shape):
                return self.reshaped(x, flat)
            sides = (self.whole([side]) if isinstance(side, int) else node("Shape", _INPUT, end=1) for side in shape)
            return node("Expand", self.reshaped(x, flat), node("Concat", *sides, axis=0))

        return {
            "broadcast_in_dim": broadcast,
            "concatenate": lambda: node("Concat", *inputs, axis=params["dimension"]),
            "conv_general_dilated": convolved,
            "convert_element_type": lambda: node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
            "ne": lambda: node("Not", node("Equal", *inputs)),
            "pad": padded,
            "reduce_max": lambda: node("ReduceMax", x, axes=params["axes"], keepdims=0),
            "reduce_sum": lambda: node("ReduceSum", x, self.whole(params["axes"]), keepdims=0),
            "reshape": lambda: self.reshaped(self.transposed(x, params["dimensions"] or ()), shape),
            "rsqrt": lambda: node("Reciprocal", node("Sqrt", x)),
            "select_n": lambda: node("Where", x, inputs[2], inputs[1]),
            "slice": sliced,
            "square": lambda: node("Mul", x, x),
            "squeeze": lambda: self.reshaped(x, shape),
            "transpose": lambda: self.transposed(x, params["permutation"]),
        }

    def _product(self, step: Step) -> str:
        """As MatMul, the product that runtimes make fast."""
        operands = []
        for side, (number, summed, batch) in enumerate(
            zip(step.inputs, *step.params["dimension_numbers"], strict=True)
        ):
            shape = self._shapes[number].shape
            free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
            groups = [list(batch), *((free, summed) if side == 0 else (summed, free))][0 if batch else 1 :]
            order, sizes = (
                [axis for own in groups for axis in own],
                [math.prod(shape[axis] for axis in own) for own in groups],
            )
            if number in self._known:
                operands.append(
                    self.constant(np.transpose(self._known[number], order).reshape(sizes).astype(np.float32))
                )
            else:
                operands.append(self.reshaped(self.transposed(self.name(number), order), sizes))
        return self.reshaped(self.node("MatMul", *operands), self._shapes[step.outputs[0]].shape)
