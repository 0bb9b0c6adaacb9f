"""How arithmetic is carried out on the hardware at hand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from satjax.errors import UserError
from satjax.ops.kernel_selection import KernelSelection

_FEWEST_SPLIT_ELEMENTS = 512


@dataclasses.dataclass(frozen=True)
class Compute:
    """Choices that change speed and rounding, never the function. Weights stay float32 throughout.

    Attributes:
      dtype: of matrix products and of the activations between them.
      platform: "cpu", "gpu" or "tpu".
      cudnn: whether attention may use cuDNN's fused kernel.
      plain: use textbook operations only, without barriers or custom derivatives.
      remat: keep only each block's input, and compute the block again in the backward pass.
      mesh: the devices. The batch is split over all of its axes, and weights over its "fsdp" axis.
      chunk_elements: the largest activation in chunked work. Cache-sized on a CPU; enough to fill a GPU.
      kernels: the Triton kernels that may replace XLA forms; None for none.
    """

    dtype: Any = jnp.float32
    platform: str = "cpu"
    cudnn: bool = False
    plain: bool = False
    remat: bool = False
    mesh: Mesh | None = None
    chunk_elements: int = 2**21
    kernels: KernelSelection | None = None

    @classmethod
    def for_device(cls, device: jax.Device, precision: str = "auto", remat: bool = False) -> "Compute":
        """The fastest choices for this kind of device. `precision` is "auto", "bfloat16" or "float32"."""
        return cls.for_platform(device.platform, has_bfloat16(device), precision, remat)

    @classmethod
    def for_platform(cls, platform: str, bfloat16: bool, precision: str, remat: bool) -> "Compute":
        if precision not in ("auto", "bfloat16", "float32"):
            raise UserError(f"precision is {precision!r}. Use auto, bfloat16 or float32.")
        if precision == "auto":
            precision = "bfloat16" if bfloat16 else "float32"
        cudnn = platform == "gpu" and bfloat16 and precision == "bfloat16"
        chunk_elements = cls.chunk_elements if platform == "cpu" else 2**28
        return cls(jnp.dtype(precision), platform, cudnn, remat=remat, chunk_elements=chunk_elements)

    @classmethod
    def for_mesh(cls, mesh: Mesh, precision: str = "auto", remat: bool = False) -> "Compute":
        return dataclasses.replace(cls.for_device(mesh.local_devices[0], precision, remat), mesh=mesh)

    @property
    def narrow_on_cpu(self) -> bool:
        """Whether to use the forms that were tuned for a CPU's bfloat16 products."""
        return self.platform == "cpu" and self.dtype == jnp.bfloat16 and not self.plain

    @property
    def in_float32(self) -> "Compute":
        return dataclasses.replace(self, dtype=jnp.dtype("float32"))

    def add_cpu_barrier(self, arrays: Any) -> Any:
        """Stops XLA from fusing across `arrays` on a CPU. On a GPU, fusion is what makes a step fast."""
        return jax.lax.optimization_barrier(arrays) if self.platform == "cpu" and not self.plain else arrays

    def map_shards(self, function: Callable[..., Any], batched: Sequence[Any], shared: Sequence[Any] = ()) -> Any:
        """Calls `function(*batched, *shared)` on each device, for a custom call whose operands XLA would gather.

        `batched` is split along its first axis, and every output is concatenated along its first axis. So a weight's
        gradient is returned as partial sums [programs, ...], and the caller's sum over them covers all devices.
        """
        mesh = self.mesh
        if mesh is None or mesh.size == 1 or len(jax.tree.leaves(batched)[0]) % mesh.size:
            return function(*batched, *shared)
        by_sample = PartitionSpec(mesh.axis_names)
        in_specs = (by_sample,) * len(batched) + (PartitionSpec(),) * len(shared)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=by_sample, check_vma=False)
        return mapped(*batched, *shared)

    @property
    def splits_weights(self) -> bool:
        return self.mesh is not None and self.mesh.shape["fsdp"] > 1

    def stored(self, shape: tuple[int, ...]) -> NamedSharding:
        """Where a weight of this shape lies, and with it its gradient and its optimiser state."""
        assert self.mesh is not None
        axis = split_axis(shape, self.mesh.shape["fsdp"]) if self.splits_weights else None
        return NamedSharding(self.mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "fsdp"))

    @property
    def precision(self) -> jax.lax.Precision | None:
        """Without "highest", GPUs and TPUs round float32 operands to 10 bits or fewer."""
        return jax.lax.Precision.HIGHEST if self.dtype == jnp.float32 else None

    @property
    def compiler_options(self) -> dict[str, int]:
        """XLA refuses a retired option, hence the bound on the version."""
        if jax.__version_info__ >= (0, 13):
            return {}
        if self.platform == "gpu":
            return {
                # XLA's own matrix products are slow to autotune, and displace cuBLASLt's, which add the bias.
                "xla_gpu_enable_triton_gemm": False,
                # Inside a scan it would wrap a Triton call, and can then fetch the loop's index to the host.
                "xla_gpu_enable_dynamic_slice_fusion": False,
            }
        # XLA leaves half of an AVX-512 register idle unless asked.
        return {"xla_cpu_prefer_vector_width": 512} if self.platform == "cpu" else {}


def split_axis(shape: tuple[int, ...], group: int) -> int | None:
    """The axis that FSDP cuts into `group` parts. Vectors and small tensors are not worth a message between devices."""
    if sum(size > 1 for size in shape) < 2 or math.prod(shape) < _FEWEST_SPLIT_ELEMENTS:
        return None
    return next((axis for axis, size in enumerate(shape) if size % group == 0), None)


def has_bfloat16(device: jax.Device) -> bool:
    """Whether the device multiplies bfloat16 natively. Emulating it is slower than float32."""
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())
    is_cuda = "cuda" in device.client.platform_version.lower()
    return device.platform == "tpu" or (is_cuda and float(device.compute_capability) >= 8)  # Ampere or later.
