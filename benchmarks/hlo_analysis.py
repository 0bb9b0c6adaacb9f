"""Parses optimized HLO text, estimates each kernel's time on an H100, and finds host synchronizations.

A kernel costs one launch plus the larger of its memory time and its matrix time.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

BYTES_PER_SECOND = 2.4e12
FLOPS_PER_SECOND = 6.0e14
LAUNCH_SECONDS = 2.5e-6
TRITON_CALL_TARGET = "triton_kernel_call_ffi"

_ITEM_SIZES = {"pred": 1, "s8": 1, "u8": 1, "f8e4m3fn": 1, "f8e5m2": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2}
_FREE_OPCODES = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier", "after-all"}
_HOST_TRANSFER_OPCODES = {"infeed", "outfeed"}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_OPAQUE_ATTRIBUTE = re.compile(r'\bopaque = "([^"]*)"')


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str
    opaque: str  # A Triton call's compressed descriptor, as an escaped MLIR string. Not repeated in `attributes`.

    @property
    def call_target(self) -> str:
        match = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return match[1] if match else ""

    @property
    def trip_count(self) -> int | None:
        match = re.search(r'known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(match[1]) if match else None

    def format_label(self, name: str = "") -> str:
        """Returns the name, shape and source path without indices, so that repeated layers share one label."""
        origin = re.search(r'op_name="([^"]*)"', self.attributes)
        path = re.sub(r"[.][0-9]+", "", origin[1])[-70:] if origin else ""
        shape = re.sub(r"\{.*?\}", "", self.shape)[:80]
        return f"{name or self.name.rstrip('0123456789.')} {shape} {path}".rstrip()


Computation = dict[str, Instruction]
Module = dict[str, Computation]


class Kernel(NamedTuple):
    """`byte_count` and `flop_count` are those of one call."""

    instruction: Instruction
    call_count: int
    byte_count: float
    flop_count: float

    @property
    def seconds(self) -> float:
        busy_seconds = max(self.byte_count / BYTES_PER_SECOND, self.flop_count / FLOPS_PER_SECOND)
        return self.call_count * (LAUNCH_SECONDS + busy_seconds)

    @property
    def category(self) -> str:
        if self.instruction.call_target == TRITON_CALL_TARGET:
            return "triton"
        if "fmha" in self.instruction.call_target:
            return "cudnn_attention"
        return "matmul_and_convolution" if self.flop_count else "other"


def parse_module(text: str) -> Module:
    """Returns the computations of `text` by name. The entry computation is named "ENTRY"."""
    module: Module = {}
    computation: Computation = {}
    for full_line in text.splitlines():
        # The compressed bytes may contain comment delimiters, so they are removed before the comments.
        opaque = _OPAQUE_ATTRIBUTE.search(full_line)
        line = re.sub(r"/\*.*?\*/", "", full_line.replace(opaque[0], "") if opaque else full_line)
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            computation = module["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operand_text, attributes = match.groups("")
            operands = re.findall(r"%([\w.-]+)", operand_text)
            computation[name] = Instruction(name, shape, opcode, operands, attributes, opaque[1] if opaque else "")
    return module


def parse_arrays(shape: str) -> list[tuple[str, list[int]]]:
    """Returns the dtype and dimensions of each array in `shape`."""
    return [(dtype, json.loads(sizes)) for dtype, sizes in re.findall(r"(\w+)(\[[\d,]*\])", shape)]


def unescape_string(text: str) -> bytes:
    """Decodes the contents of an MLIR string literal."""
    return re.sub(
        rb"\\(\\|[0-9A-F]{2})",
        lambda match: b"\\" if match[1] == b"\\" else bytes([int(match[1], 16)]),
        text.encode(),
    )


def list_instructions(module: Module) -> Iterator[Instruction]:
    for computation in module.values():
        yield from computation.values()


def list_kernels(module: Module, computation: Computation | None = None, call_count: int = 1) -> Iterator[Kernel]:
    """Yields the kernels of `computation` (default: the entry). A loop without a known trip count counts once."""
    computation = module["ENTRY"] if computation is None else computation
    for instruction in computation.values():
        if instruction.opcode in ("while", "call"):
            trip_count = 1 if instruction.trip_count is None else instruction.trip_count
            yield from list_kernels(module, _get_callee(module, instruction), call_count * trip_count)
        elif instruction.opcode not in _FREE_OPCODES:
            arguments = module, computation, instruction
            yield Kernel(instruction, call_count, _count_traffic(*arguments), _count_flops(*arguments))


def find_host_synchronizations(module: Module) -> list[str]:
    """Describes each instruction at which the host waits for the device."""
    descriptions = []
    for instruction in list_instructions(module):
        is_host_transfer = "is_host_transfer=true" in instruction.attributes
        if instruction.opcode == "while" and instruction.trip_count is None:
            reason = "loop without a known trip count"
        elif instruction.opcode == "conditional":
            reason = "conditional"
        elif "callback" in instruction.call_target or instruction.opcode in _HOST_TRANSFER_OPCODES or is_host_transfer:
            reason = "host callback or transfer"
        else:
            continue
        descriptions.append(f"{reason}: {instruction.format_label()}")
    return descriptions


def _get_callee(module: Module, instruction: Instruction) -> Computation:
    match = re.search(r"(?:calls|body|to_apply)=%([\w.-]+)", instruction.attributes)
    return module[match[1]] if match else {}


def _count_bytes(shape: str) -> int:
    """Counts all arrays in `shape`, except a library call's one-dimensional 8-bit workspace."""
    return sum(
        _ITEM_SIZES.get(dtype, 4) * math.prod(sizes)
        for dtype, sizes in parse_arrays(shape)
        if not (dtype in ("s8", "u8") and len(sizes) == 1)
    )


def _count_flops(module: Module, computation: Computation, instruction: Instruction) -> float:
    attributes = instruction.attributes
    if instruction.opcode == "fusion":
        callee = _get_callee(module, instruction)
        return sum(_count_flops(module, callee, inner) for inner in callee.values())
    if instruction.call_target == TRITON_CALL_TARGET:
        estimate = re.search(r'cost_estimate_json = "([^"]*)"', attributes)
        return json.loads(unescape_string(estimate[1])).get("flops", 0) if estimate else 0
    # The dimensions of the result, then those of the first two operands.
    shapes = [instruction.shape, *(computation[name].shape for name in instruction.operands[:2])]
    dimensions = [sizes for shape in shapes for _, sizes in parse_arrays(shape)[:1]]
    if contracting := re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([\d,"]+)', attributes):
        if "fmha" in attributes:
            # Twice the nominal count, which prices cuDNN attention at half of FLOPS_PER_SECOND.
            batch_size, token_count, head_count, head_size = dimensions[1]
            return (20 if "Backward" in attributes else 8) * batch_size * head_count * token_count**2 * head_size
        depth = math.prod(dimensions[1][int(axis)] for axis in re.findall(r"\d+", contracting[1]))
        return 2 * math.prod(dimensions[0]) * depth
    if output_labels := re.search(r"dim_labels=\S*?->(\w+)", attributes):
        roles = {"BackwardInput": (2, 1), "BackwardFilter": (0, 2)}
        filter_index, output_index = next((role for name, role in roles.items() if name in attributes), (2, 0))
        output_size = dimensions[output_index]
        position_count = math.prod(output_size) / output_size[output_labels[1].index("f")]
        return 2 * math.prod(dimensions[filter_index]) * position_count
    return 0


def _count_traffic(module: Module, computation: Computation, instruction: Instruction) -> float:
    """Counts bytes read and written. An operand that a fusion only slices, gathers or updates counts in part."""
    callee = _get_callee(module, instruction) if instruction.opcode == "fusion" else {}
    operand_bytes = sum(_count_bytes(computation[name].shape) for name in set(instruction.operands))
    total = _count_bytes(instruction.shape) + operand_bytes
    for parameter in (inner for inner in callee.values() if inner.opcode == "parameter"):
        users = [inner for inner in callee.values() if parameter.name in inner.operands]
        size = _count_bytes(parameter.shape)
        if users and all(user.opcode in ("slice", "dynamic-slice", "gather") for user in users):
            total -= max(size - sum(_count_bytes(user.shape) for user in users), 0)
        elif len(users) == 1 and users[0].opcode == "dynamic-update-slice" and users[0].operands[0] == parameter.name:
            total -= 2 * size - _count_bytes(callee[users[0].operands[1]].shape)
    return total
