import importlib.util
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from benchmarks import hlo_analysis, triton_resources
from benchmarks.compile_target import is_cuda_compiler_installed
from benchmarks.gpu_estimate import estimate_module

requires_ptxas = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton's ptxas is not installed")

STEP_HLO = """HloModule step

%slice_computation (table: f32[1000,1000]) -> f32[10,1000] {
  %table = f32[1000,1000]{1,0} parameter(0)
  ROOT %rows = f32[10,1000]{1,0} slice(%table), slice={[0:10], [0:1000]}
}

%body (carry: f32[1000,1000]) -> f32[1000,1000] {
  %carry = f32[1000,1000]{1,0} parameter(0)
  ROOT %square = f32[1000,1000]{1,0} multiply(%carry, %carry)
}

ENTRY %main (x: bf16[4096,2048]) -> f32[1000,1000] {
  %x = bf16[4096,2048]{1,0} parameter(0)
  %weight = bf16[8192,2048]{1,0} parameter(1)
  %values = f32[1000,1000]{1,0} parameter(2)
  %images = bf16[8,32,32,16]{3,2,1,0} parameter(3)
  %filters = bf16[64,3,3,16]{3,2,1,0} parameter(4)
  %matmul = (bf16[4096,8192]{1,0}, s8[4194304]{0}) custom-call(%x, /*index=1*/%weight), \
custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}
  %convolution = (bf16[8,32,32,64]{3,2,1,0}, u8[0]{0}) custom-call(%images, %filters), \
dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convForward"
  %slice_fusion = f32[10,1000]{1,0} fusion(%values), kind=kLoop, calls=%slice_computation
  ROOT %loop = f32[1000,1000]{1,0} while(%values), condition=%condition, body=%body, \
backend_config={"known_trip_count":{"n":"5"}}
}
"""


def create_ptx(value_count: int, max_register_count: int) -> str:
    """Returns a kernel that keeps `value_count` values live at once."""
    loads = (f"ld.volatile.global.f32 %f{index}, [%address+{4 * index}];" for index in range(value_count))
    stores = (f"st.volatile.global.f32 [%address+{4 * index}], %f{index};" for index in range(value_count))
    header = f".version 8.0\n.target sm_90\n.address_size 64\n.entry copy(.param .u64 x) .maxnreg {max_register_count}"
    declarations = f".reg .u64 %address; .reg .f32 %f<{value_count}>; ld.param.u64 %address, [x];"
    return "\n".join([header, "{", declarations, *loads, *stores, "ret;", "}"])


def encode_field(field_number: int, value: int | bytes) -> bytes:
    def encode_varint(integer: int) -> bytes:
        return bytes([integer]) if integer < 128 else bytes([integer % 128 + 128]) + encode_varint(integer // 128)

    if isinstance(value, int):
        return encode_varint(8 * field_number) + encode_varint(value)
    return encode_varint(8 * field_number + 2) + encode_varint(len(value)) + value


def create_triton_hlo(ptx: str) -> str:
    kernel = encode_field(1, b"_copy") + encode_field(2, 4) + encode_field(3, 4096) + encode_field(4, ptx.encode())
    # Level 0 stores the name as it is, so the attribute contains comment delimiters and an escaped backslash.
    message = zlib.compress(encode_field(1, encode_field(1, kernel)) + encode_field(4, b"copy/*\\*/"), level=0)
    printable = {byte: chr(byte) for byte in range(32, 127) if byte != ord('"')} | {ord("\\"): "\\\\"}
    opaque = "".join(printable.get(byte, f"\\{byte:02X}") for byte in message)
    return f"""ENTRY %main (x: f32[100]) -> f32[100] {{
  %x = f32[100]{{0}} parameter(0)
  ROOT %call = f32[100]{{0}} custom-call(%x), custom_call_target="triton_kernel_call_ffi", \
backend_config={{cost_estimate_json = "{{\\22flops\\22: 6e11, \\22bytes_accessed\\22: 1}}", opaque = "{opaque}"}}
}}"""


def test_list_kernels_counts_calls_bytes_and_flops():
    kernels = hlo_analysis.list_kernels(hlo_analysis.parse_module(STEP_HLO))
    assert {kernel.instruction.name: kernel[1:] for kernel in kernels} == {
        "matmul": (1, 2 * (4096 * 2048 + 8192 * 2048 + 4096 * 8192), 2 * 4096 * 2048 * 8192),
        "convolution": (1, 2 * (8 * 32 * 32 * (16 + 64) + 64 * 9 * 16), 2 * 8 * 32 * 32 * 64 * 9 * 16),
        "slice_fusion": (1, 2 * 4 * 10 * 1000, 0),
        "square": (5, 2 * 4 * 1000 * 1000, 0),
    }


def test_estimate_takes_the_larger_of_memory_time_and_matrix_time():
    estimate = estimate_module(STEP_HLO, row_count=2)
    matmul, square = estimate["largest_kernels"]
    assert matmul["estimated_ms"] == pytest.approx(1e3 * (2.5e-6 + 2 * 4096 * 2048 * 8192 / 6e14))
    assert square["estimated_ms"] == pytest.approx(1e3 * 5 * (2.5e-6 + 8e6 / 2.4e12))
    assert estimate["call_count"] == 8
    assert estimate["host_synchronizations"] == []


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("while(%x), condition=%condition, body=%body", "loop without a known trip count"),
        ("conditional(%x, %x, %x), branch_computations={%first, %second}", "conditional"),
        ('custom-call(%x), custom_call_target="xla_ffi_python_gpu_callback"', "host callback or transfer"),
    ],
)
def test_find_host_synchronizations(instruction, expected):
    module = hlo_analysis.parse_module(
        f"ENTRY %main (x: f32[]) -> f32[] {{\n  ROOT %result.1 = f32[] {instruction}\n}}"
    )
    assert hlo_analysis.find_host_synchronizations(module) == [f"{expected}: result f32[]"]


@requires_ptxas
def test_estimate_includes_triton_flops_and_registers():
    estimate = estimate_module(create_triton_hlo(create_ptx(64, max_register_count=128)), row_count=1)
    (kernel,) = estimate["triton_kernels"]
    assert estimate["estimated_ms"] == pytest.approx(1.0025)
    assert estimate["traffic_gb"] == pytest.approx(800e-9)
    assert (kernel["name"], kernel["warp_count"], kernel["shared_memory_bytes"]) == ("copy/*\\*/", 4, 4096)
    assert kernel["register_count"] >= 64
    assert kernel["spill_store_bytes"] == kernel["spill_load_bytes"] == 0


@requires_ptxas
def test_measure_register_usage_reports_spills():
    usage = triton_resources.measure_register_usage(create_ptx(64, max_register_count=32))
    assert usage.register_count <= 32
    assert min(usage.stack_bytes, usage.spill_store_bytes, usage.spill_load_bytes) >= 4 * 32


@pytest.mark.slow
@pytest.mark.skipif(not is_cuda_compiler_installed(), reason="JAX's CUDA plugin is not installed")
def test_command_prints_json_and_writes_hlo(tmp_path):
    arguments = ["--tiny", "--cases", "vit", "--json", "--hlo-directory", str(tmp_path / "hlo")]
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu_estimate", *arguments],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
    )
    estimate = json.loads(output)["vit"]
    assert estimate["memory_gb"] > estimate["state_gb"] > 0
    assert estimate["estimated_ms"] == estimate_module((tmp_path / "hlo/vit.hlo").read_text(), 1)["estimated_ms"]
