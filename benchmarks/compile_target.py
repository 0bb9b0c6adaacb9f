"""Compile-only GPU devices: XLA compiles for them on a machine that has the CUDA wheels but no GPU."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Literal, NamedTuple
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelSelection, is_triton_available
from satjax.training.sharding import make_mesh

_CUDNN_VERSION = 9, 19
_TARGET_CONFIG = """
gpu_device_info {{
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_core: {gpu.shared_memory_per_core}
  shared_memory_per_block_optin: {gpu.shared_memory_per_block}
  threads_per_core_limit: 2048
  core_count: {gpu.core_count}
  fpus_per_core: {gpu.fpus_per_core}
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: {gpu.memory_bytes_per_second}
  l2_cache_size: {gpu.l2_cache_bytes}
  clock_rate_ghz: {gpu.clock_rate_ghz}
  device_memory_size: {gpu.memory_bytes}
  cuda_compute_capability {{ major: {capability[0]} minor: {capability[1]} }}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
}}
platform_name: "CUDA"
dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }}
device_description_str: "{gpu.device_kind}"
"""


class GpuSpec(NamedTuple):
    device_kind: str
    compute_capability: int  # 90 is 9.0.
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    shared_memory_per_core: int
    shared_memory_per_block: int
    l2_cache_bytes: int
    memory_bytes: int
    memory_bytes_per_second: int


GPUS = {
    "h100": GpuSpec(
        device_kind="NVIDIA H100 80GB HBM3",
        compute_capability=90,
        core_count=132,
        fpus_per_core=128,
        clock_rate_ghz=1.98,
        shared_memory_per_core=233_472,
        shared_memory_per_block=232_448,
        l2_cache_bytes=52_428_800,
        memory_bytes=84_978_434_048,
        memory_bytes_per_second=3_352_320_000_000,
    ),
    "a100": GpuSpec(
        device_kind="NVIDIA A100-SXM4-80GB",
        compute_capability=80,
        core_count=108,
        fpus_per_core=64,
        clock_rate_ghz=1.41,
        shared_memory_per_core=167_936,
        shared_memory_per_block=166_912,
        l2_cache_bytes=41_943_040,
        memory_bytes=85_056_290_816,
        memory_bytes_per_second=2_039_040_000_000,
    ),
}


def is_cuda_compiler_installed() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


@dataclasses.dataclass(frozen=True)
class CompileTarget:
    """`device_count` GPUs of the type `GPUS[gpu_name]` in one host, in FSDP groups of `fsdp_group_size`."""

    gpu_name: str = "h100"
    device_count: int = 1
    fsdp_group_size: int = 1

    @property
    def gpu(self) -> GpuSpec:
        return GPUS[self.gpu_name]

    def create_devices(self) -> list[jax.Device]:
        capability = divmod(self.gpu.compute_capability, 10)
        target_config = _TARGET_CONFIG.format(gpu=self.gpu, capability=capability, cudnn=_CUDNN_VERSION)
        topology = f"1x1x{self.device_count}"
        return topologies.get_topology_desc("", "cuda", target_config=target_config, topology=topology).devices

    def create_compute(
        self, precision: str = "auto", remat: bool = False, kernels: Literal["auto", "off"] = "off"
    ) -> Compute:
        """Returns the settings of a run on these GPUs.

        With `kernels="auto"` and Triton installed, each supported operation uses its first tile configuration.
        """
        mesh = make_mesh(self.create_devices(), self.fsdp_group_size)
        compute = dataclasses.replace(Compute.for_platform("gpu", True, precision, remat), mesh=mesh)
        if kernels == "off" or not is_triton_available():
            return compute
        selection = KernelSelection(self.gpu.compute_capability, core_count=self.gpu.core_count, use_defaults=True)
        return dataclasses.replace(compute, kernels=selection)

    @contextlib.contextmanager
    def patch_device_queries(self) -> Iterator[None]:
        """Makes JAX's cuDNN attention see this GPU while tracing. Its checks of shapes and lengths still run."""
        capability = self.gpu.compute_capability
        with mock.patch.multiple(
            fused_attention_stablehlo,
            check_cudnn_version=lambda: _CUDNN_VERSION[0] * 10_000 + _CUDNN_VERSION[1] * 100,
            check_compute_capability=lambda minimum: capability >= int(minimum.replace(".", "")),
            is_cuda_compute_capability_equal=lambda expected: capability == int(expected.replace(".", "")),
        ):
            yield
