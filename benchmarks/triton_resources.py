"""Reads the PTX of a jax-triton call from HLO, and assembles it to get its registers and spills."""

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.hlo_analysis import unescape_string

# XLA assembles the PTX with the CUDA wheels' ptxas, so that one comes before Triton's own.
_PTXAS_PATHS = (
    ("nvidia", "cu13/bin/ptxas"),
    ("nvidia", "cuda_nvcc/bin/ptxas"),
    ("triton", "backends/nvidia/bin/ptxas"),
)
_VARINT_WIRE_TYPE = 0
_BYTES_WIRE_TYPE = 2


class TritonCall(NamedTuple):
    name: str
    warp_count: int
    shared_memory_bytes: int
    ptx: str


class RegisterUsage(NamedTuple):
    """The values are per thread."""

    register_count: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int


def parse_triton_call(opaque: str) -> TritonCall:
    """Decodes `opaque`, a compressed `TritonAnyKernelCall` message of jaxlib's triton.proto."""
    any_call = _parse_message(zlib.decompress(unescape_string(opaque)))
    kernel = _parse_message(_parse_message(any_call[1])[1])
    name = any_call.get(4) or kernel[1]
    return TritonCall(name.decode(), kernel[2], kernel.get(3, 0), kernel[4].decode())


def find_ptxas() -> str:
    for package, relative_path in _PTXAS_PATHS:
        spec = importlib.util.find_spec(package)
        for directory in (spec and spec.submodule_search_locations) or ():
            if (path := Path(directory, relative_path)).exists():
                return str(path)
    if executable := shutil.which("ptxas"):
        return executable
    raise FileNotFoundError("ptxas is not in the CUDA wheels, in Triton or on PATH. Install satjax[cuda].")


@functools.cache
def measure_register_usage(ptx: str) -> RegisterUsage:
    """Assembles `ptx` for the architecture in its `.target` directive."""
    architecture = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [find_ptxas(), "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[0]} exited with status {result.returncode}:\n{result.stderr}")
    patterns = (
        r"Used (\d+) registers",
        r"(\d+) bytes stack frame",
        r"(\d+) bytes spill stores",
        r"(\d+) bytes spill loads",
    )
    return RegisterUsage(*(max(map(int, re.findall(pattern, result.stderr))) for pattern in patterns))


def _parse_message(data: bytes) -> dict[int, Any]:
    """Returns the last value of each field of a protobuf message, by field number."""
    fields: dict[int, Any] = {}
    offset = 0
    while offset < len(data):
        tag, offset = _parse_varint(data, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type not in (_VARINT_WIRE_TYPE, _BYTES_WIRE_TYPE):
            raise ValueError(f"Field {field_number} of the Triton call has the unsupported wire type {wire_type}.")
        value, offset = _parse_varint(data, offset)
        if wire_type == _VARINT_WIRE_TYPE:
            fields[field_number] = value
        else:
            fields[field_number] = data[offset : offset + value]
            offset += value
    return fields


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Returns the integer at `offset` and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"The Triton call has a truncated integer at offset {offset}.")
