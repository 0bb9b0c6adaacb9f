"""Every shipped config compiles for an H100 and an A100, without gathered activations or host synchronization.

No GPU is needed. The default tests are a small covering subset; `-m slow` runs the whole matrix.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from benchmarks import hlo_analysis
from benchmarks.compile_target import GPUS, CompileTarget, is_cuda_compiler_installed
from benchmarks.triton_resources import parse_triton_call
from benchmarks.worker import Worker
from satjax.ops.kernel_selection import is_triton_available
from satjax.shipped import shipped_configs
from tests.gpu.compiler import SAMPLES_PER_DEVICE, CompiledProgram, CompileRequest, Stage

TIMEOUT_SECONDS = 1800
ALL_PROGRAMS = ("step", "metrics", "predict", "inference")
# The device count and the size of an FSDP group.
LAYOUTS = {"single": (1, 1), "replicated": (8, 1), "fsdp": (8, 8)}
PARITIES = ("odd", "even")
# Each config, and each variant that changes its programs, with the family of its transformer.
CONFIG_FAMILIES = {
    "classify:tiny": "vit",
    "distill_etgsnet:tiny": "teacher",
    "distill_etgsnet:frozen,tiny": "teacher",
    "distill_etgsnet:segment,tiny": "teacher",
    "mae:tiny": "mae",
    "sar_swin:tiny": "swin",
    "sar_swin:classify,tiny": "swin",
    "sar_swin:pretrain,tiny": "swin",
    "sat6_vit:tiny": "sat_vit",
    "scalemae_5band:tiny": "scalemae",
    "scalemae_5band:fast,tiny": "scalemae",
    "segment_flair:tiny": "vit",
    "segment_upernet:tiny": "vit",
    "simmim_swin:tiny": "swin",
    "treeformer:augmented,tiny": "vit",
}
COLLECTIVE_OPCODE = re.compile(r"(all-gather|all-to-all|all-reduce|reduce-scatter|collective-\w+)(-done)?")

requires_triton = pytest.mark.skipif(not is_triton_available(), reason="Triton or jax-triton is not installed")
with_each_kernel_mode = pytest.mark.parametrize("kernels", ["off", pytest.param("auto", marks=requires_triton)])


def get_overrides(config_spec: str, parity: str, kernels: str) -> dict[str, Any]:
    """Returns settings that give attention lengths of `parity`, and widths that cuDNN or the kernels support."""
    is_odd = parity == "odd"
    model_size = "pico" if kernels == "off" else "nano"  # Head sizes of 8 and 32.
    # With the class token, 14 x 14 patches are 197 tokens and 13 x 13 are 170.
    vit = {"name": f"vit-{model_size}/8", "input_size": 112 if is_odd else 104}
    decoder = {"decoder_width": 32, "decoder_heads": 1}
    window_size = 3 if is_odd else 4
    overrides = {
        "vit": vit,
        "teacher": vit,
        # The encoder sees a quarter of the patches, so its length has the other parity.
        "mae": vit | decoder,
        # The decoder has no class token: the lengths are 43 and 169, or 50 and 196.
        "scalemae": vit | decoder | {"input_size": 104 if is_odd else 112, "head_width": 128},
        "sat_vit": {"input_size": 78 if is_odd else 84},
        "swin": {"name": f"swin-{model_size}", "window": window_size, "input_size": 32 * window_size},
    }[CONFIG_FAMILIES[config_spec]]
    section = "teacher" if CONFIG_FAMILIES[config_spec] == "teacher" else "model"
    return {f"{section}.{key}": value for key, value in overrides.items()}


def find_gathered_activations(module: hlo_analysis.Module, output_sizes: list[int]) -> list[str]:
    """Describes each collective over an array with a batch axis. One all-gather is allowed for each output."""
    unmatched_outputs = collections.Counter(output_sizes)
    descriptions = []
    for instruction in hlo_analysis.list_instructions(module):
        if not (match := COLLECTIVE_OPCODE.fullmatch(instruction.opcode)):
            continue
        for _, dimensions in hlo_analysis.parse_arrays(instruction.shape):
            size = math.prod(dimensions)
            # After partitioning, XLA joins all gradients into one flat buffer, whose size can have any factor.
            if instruction.opcode == "all-reduce-done" and len(dimensions) == 1:
                continue
            if match[1] == "all-gather" and unmatched_outputs[size]:
                unmatched_outputs[size] -= 1
            elif size % SAMPLES_PER_DEVICE == 0:
                descriptions.append(f"{match[1]} of {dimensions}: {instruction.format_label()}")
    return descriptions


def find_unpartitioned_attention(module: hlo_analysis.Module) -> list[str]:
    """Describes each cuDNN attention call whose operands, such as the sequence lengths, differ in batch size."""
    descriptions = []
    for computation in module.values():
        for call in (instruction for instruction in computation.values() if "fmha" in instruction.call_target):
            shapes = [computation[name].shape for name in call.operands]
            if len({dimensions[0] for _, dimensions in hlo_analysis.parse_arrays(" ".join(shapes))}) > 1:
                descriptions.append(f"cuDNN operands {shapes} differ in batch size: {call.format_label()}")
    return descriptions


def find_oversized_kernels(module: hlo_analysis.Module, max_shared_memory_bytes: int) -> list[str]:
    """Describes each Triton kernel that compiles but cannot be launched."""
    descriptors = {instruction.opaque for instruction in hlo_analysis.list_instructions(module) if instruction.opaque}
    return [
        f"{call.name} needs {call.shared_memory_bytes} bytes of shared memory, of {max_shared_memory_bytes}"
        for call in map(parse_triton_call, descriptors)
        if call.shared_memory_bytes > max_shared_memory_bytes
    ]


def find_faults(name: str, program: CompiledProgram, request: CompileRequest) -> Iterator[str]:
    family = CONFIG_FAMILIES[request.config_spec]
    # A ResNet student has neither attention nor a kernel, and its teacher runs only for the loss.
    has_transformer = family != "teacher" or name == "step"
    call_targets = " ".join(re.findall(r'(?:custom_call_target=|custom_call @)"?([\w$]+)', program.text))
    if has_transformer and request.kernels == "auto" and hlo_analysis.TRITON_CALL_TARGET not in call_targets:
        yield "no Triton kernel"
    if has_transformer and request.kernels == "off" and family != "swin" and "fmha" not in call_targets:
        yield "no cuDNN attention"
    if request.stage is Stage.LOWERING:
        return
    module = hlo_analysis.parse_module(program.text)
    assert module["ENTRY"]
    # The outputs of these two programs have no batch axis.
    output_sizes = [] if name in ("step", "metrics") else program.output_sizes
    yield from find_gathered_activations(module, output_sizes)
    yield from find_unpartitioned_attention(module)
    yield from find_oversized_kernels(module, request.target.gpu.shared_memory_per_block)
    yield from hlo_analysis.find_host_synchronizations(module)


@pytest.fixture(scope="module")
def compiler() -> Iterator[Worker]:
    if not is_cuda_compiler_installed():
        pytest.skip("JAX's CUDA plugin is not installed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # An interpreted kernel cannot be compiled.
        worker = Worker("tests.gpu.compiler:Compiler")
    with worker:
        yield worker


@pytest.fixture
def check_compilation(compiler: Worker) -> Callable[..., None]:
    def check(
        config_spec: str,
        gpu_name: str,
        layout: str,
        parity: str,
        kernels: Any,
        stage: Stage,
        program_names: tuple[str, ...] = ALL_PROGRAMS,
        micro_batch_count: int = 1,
        remat: bool = False,
    ) -> None:
        overrides = get_overrides(config_spec, parity, kernels) | {"remat": remat}
        target = CompileTarget(gpu_name, *LAYOUTS[layout])
        request = CompileRequest(config_spec, overrides, target, stage, program_names, micro_batch_count, kernels)
        programs = compiler.call("compile_programs", request, timeout=TIMEOUT_SECONDS)
        faults = [f"{name}: {fault}" for name in program_names for fault in find_faults(name, programs[name], request)]
        assert not faults, "\n".join(faults)

    return check


def test_matrix_includes_every_shipped_config():
    assert {config_spec.partition(":")[0] for config_spec in CONFIG_FAMILIES} == set(shipped_configs())


def test_find_gathered_activations_allows_only_weights_and_outputs():
    hlo = """ENTRY %main (x: f32[23,4]) -> f32[184,3] {
  %weight = f32[32,32]{1,0} all-gather(%weight_shard), dimensions={0}
  %tokens = f32[184,4]{1,0} all-gather(%x), dimensions={0}
  %exchanged = f32[8,23,1]{2,1,0} all-to-all(%x), dimensions={0}
  %start = (f32[23,3]{1,0}, f32[184,3]{1,0}) all-gather-start(%logits), dimensions={0}
  ROOT %output = f32[184,3]{1,0} all-gather-done(%start)
}"""
    module = hlo_analysis.parse_module(hlo)
    expected = ["all-gather of [184, 4]: tokens f32[184,4]", "all-to-all of [8, 23, 1]: exchanged f32[8,23,1]"]
    assert find_gathered_activations(module, [184 * 3]) == expected
    assert find_gathered_activations(module, []) == [*expected, "all-gather of [184, 3]: output f32[184,3]"]


@with_each_kernel_mode
@pytest.mark.parametrize(
    ("config_spec", "gpu_name", "layout", "parity", "stage", "program_names"),
    [
        ("segment_upernet:tiny", "a100", "replicated", "odd", Stage.PARTITIONING, ("step", "predict", "inference")),
        ("simmim_swin:tiny", "h100", "fsdp", "odd", Stage.PARTITIONING, ("step",)),
        ("distill_etgsnet:tiny", "h100", "fsdp", "even", Stage.PARTITIONING, ("step",)),
        ("mae:tiny", "a100", "single", "odd", Stage.LOWERING, ("step", "metrics", "predict")),
        ("classify:tiny", "h100", "single", "odd", Stage.CODE_GENERATION, ("inference",)),
    ],
)
def test_subset_compiles(check_compilation, config_spec, gpu_name, layout, parity, stage, program_names, kernels):
    check_compilation(config_spec, gpu_name, layout, parity, kernels, stage, program_names)


@with_each_kernel_mode
def test_scalemae_partitions_with_fsdp_micro_batches_and_remat(check_compilation, kernels):
    options = {"program_names": ("step", "metrics"), "micro_batch_count": 2, "remat": True}
    check_compilation("scalemae_5band:tiny", "h100", "fsdp", "odd", kernels, Stage.PARTITIONING, **options)


@pytest.mark.slow
@with_each_kernel_mode
@pytest.mark.parametrize("parity", PARITIES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gpu_name", GPUS)
@pytest.mark.parametrize("config_spec", CONFIG_FAMILIES)
def test_matrix_partitions(check_compilation, config_spec, gpu_name, layout, parity, kernels):
    check_compilation(config_spec, gpu_name, layout, parity, kernels, Stage.PARTITIONING)


@pytest.mark.slow
@with_each_kernel_mode
@pytest.mark.parametrize("config_spec", CONFIG_FAMILIES)
def test_step_partitions_with_micro_batches_and_remat(check_compilation, config_spec, kernels):
    options = {"program_names": ("step",), "micro_batch_count": 2, "remat": True}
    check_compilation(config_spec, "h100", "fsdp", "odd", kernels, Stage.PARTITIONING, **options)


# Code generation takes minutes for each config, so the configs rotate through the GPUs and layouts.
@pytest.mark.slow
@with_each_kernel_mode
@pytest.mark.parametrize(
    ("config_spec", "layout", "gpu_name"),
    [
        (config_spec, *target)
        for config_spec, target in zip(CONFIG_FAMILIES, itertools.cycle(itertools.product(LAYOUTS, GPUS)))
    ],
)
def test_config_compiles_to_machine_code(check_compilation, config_spec, layout, gpu_name, kernels):
    check_compilation(config_spec, gpu_name, layout, "odd", kernels, Stage.CODE_GENERATION)
