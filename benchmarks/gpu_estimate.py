"""Compiles the training steps of `benchmarks.gpu` for a GPU without one, and estimates their time and memory.

    python -m benchmarks.gpu_estimate [--json] [--hlo-directory DIR] [--cases scalemae swin ...]

Needs the `cuda` extra, and 1 to 3 minutes for each case. Times are estimates: each kernel costs a launch plus the
larger of its memory time and its matrix time at an H100's rates, also for code compiled with --gpu=a100.
"""

import argparse
import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from benchmarks import hlo_analysis
from benchmarks.compile_target import GPUS, CompileTarget, is_cuda_compiler_installed
from benchmarks.gpu_cases import BAND_COUNT, StepCase, get_step_cases
from benchmarks.hlo_analysis import Kernel
from benchmarks.satjax_step import SatjaxStep
from benchmarks.triton_resources import measure_register_usage, parse_triton_call


def compile_step(case: StepCase, target: CompileTarget, kernels: Literal["auto", "off"]) -> jax.stages.Compiled:
    compute = target.create_compute(case.config.precision, case.config.remat, kernels)
    with target.patch_device_queries():
        return SatjaxStep(case.config, BAND_COUNT, compute).lower(case.batch_size).compile()


def get_memory_usage(compiled: jax.stages.Compiled) -> dict[str, float]:
    """Returns sizes in GB. The state includes the batch, and each donated buffer counts once."""
    usage: Any = compiled.memory_analysis()
    state_bytes = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return {
        "memory_gb": (state_bytes + usage.temp_size_in_bytes) / 1e9,
        "state_gb": state_bytes / 1e9,
        "temporary_gb": usage.temp_size_in_bytes / 1e9,
    }


def sum_costs(kernels: Sequence[Kernel]) -> dict[str, Any]:
    return {
        "estimated_ms": sum(kernel.seconds for kernel in kernels) * 1e3,
        "call_count": sum(kernel.call_count for kernel in kernels),
        "traffic_gb": sum(kernel.call_count * kernel.byte_count for kernel in kernels) / 1e9,
        "tflop": sum(kernel.call_count * kernel.flop_count for kernel in kernels) / 1e12,
    }


def estimate_module(hlo_text: str, row_count: int) -> dict[str, Any]:
    """Returns the total costs of `hlo_text`, its `row_count` largest kernel groups and all of its Triton kernels."""
    module = hlo_analysis.parse_module(hlo_text)
    kernels = list(hlo_analysis.list_kernels(module))
    by_label, by_category, by_triton_call = (collections.defaultdict[Any, list[Kernel]](list) for _ in range(3))
    for kernel in kernels:
        name = ""
        if kernel.category == "triton":
            call = parse_triton_call(kernel.instruction.opaque)
            by_triton_call[call].append(kernel)
            name = call.name
        by_label[kernel.instruction.format_label(name)].append(kernel)
        by_category[kernel.category].append(kernel)
    triton_rows = [
        {"name": call.name, **sum_costs(group), **measure_register_usage(call.ptx)._asdict()}
        | {"warp_count": call.warp_count, "shared_memory_bytes": call.shared_memory_bytes}
        for call, group in by_triton_call.items()
    ]
    kernel_rows = [{"name": label, **sum_costs(group)} for label, group in by_label.items()]
    return {
        **sum_costs(kernels),
        "categories": _sort_by_time([{"name": name, **sum_costs(group)} for name, group in by_category.items()]),
        "largest_kernels": _sort_by_time(kernel_rows)[:row_count],
        "triton_kernels": _sort_by_time(triton_rows),
        "host_synchronizations": hlo_analysis.find_host_synchronizations(module),
    }


def format_estimate(estimate: dict[str, Any]) -> str:
    row_format = "{estimated_ms:9.3f} ms {call_count:5} x {traffic_gb:7.2f} GB {tflop:6.2f} TFLOP  {name}"
    resource_format = (
        ": {register_count} registers, {spill_store_bytes}/{spill_load_bytes} bytes of spill stores/loads, "
        "{warp_count} warps, {shared_memory_bytes} bytes of shared memory"
    )
    header_format = (
        "{case}, batch {batch_size}, compiled for {gpu}: estimated {estimated_ms:.1f} ms, "
        "{estimated_images_per_second:,.0f} images/s\n"
        "Memory: {memory_gb:.1f} GB ({state_gb:.1f} of state and batch, {temporary_gb:.1f} of temporaries)\n"
        "Work: {call_count} kernels, {traffic_gb:.1f} GB of traffic, {tflop:.2f} TFLOP"
    )
    sections = {
        "By category": [row_format.format(**row) for row in estimate["categories"]],
        "Largest kernels": [row_format.format(**row) for row in estimate["largest_kernels"]],
        "Triton kernels": [(row_format + resource_format).format(**row) for row in estimate["triton_kernels"]],
        "Host synchronizations": [f"  {description}" for description in estimate["host_synchronizations"]],
    }
    lines = [header_format.format(**estimate)]
    for title, rows in sections.items():
        lines += [f"{title}:", *rows] if rows else [f"{title}: none"]
    return "\n".join(lines)


def _sort_by_time(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: row["estimated_ms"], reverse=True)


def main(argv: Sequence[str] | None = None) -> None:
    case_names = list(get_step_cases())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by case")
    parser.add_argument("--hlo-directory", type=Path, metavar="DIR", help="write the optimized HLO to DIR/CASE.hlo")
    parser.add_argument("--cases", nargs="+", choices=case_names, default=case_names)
    parser.add_argument("--kernels", choices=("auto", "off"), default="auto", help="auto: Triton's, if installed")
    parser.add_argument("--gpu", choices=list(GPUS), default="h100")
    parser.add_argument("--row-count", type=int, default=20, help="number of largest kernels to list")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to test this command")
    args = parser.parse_args(argv)
    if not is_cuda_compiler_installed():
        parser.error("JAX's CUDA plugin is not installed. Install satjax[cuda]; no GPU is needed.")
    jax.config.update("jax_platforms", "cpu")  # Initializing the CUDA backend would need a GPU.
    if args.hlo_directory:
        args.hlo_directory.mkdir(parents=True, exist_ok=True)

    cases = get_step_cases(args.tiny)
    estimates = {}
    for name in args.cases:
        batch_size = cases[name].batch_size
        compiled = compile_step(cases[name], CompileTarget(args.gpu), args.kernels)
        hlo_text = compiled.as_text() or ""
        if args.hlo_directory:
            (args.hlo_directory / f"{name}.hlo").write_text(hlo_text, encoding="utf-8")
        costs = estimate_module(hlo_text, args.row_count)
        estimates[name] = {
            "case": name,
            "gpu": args.gpu,
            "batch_size": batch_size,
            "estimated_images_per_second": batch_size * 1e3 / costs["estimated_ms"],
            **get_memory_usage(compiled),
            **costs,
        }
        if not args.json:
            print(format_estimate(estimates[name]), end="\n\n", flush=True)
    if args.json:
        print(json.dumps(estimates, indent=2))


if __name__ == "__main__":
    main()
