"""Which fused operations run as Triton kernels, and with which tile sizes. Importing this does not import Triton."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

if TYPE_CHECKING:
    from satjax.ops.compute_config import Compute


class KernelConfig(NamedTuple):
    """The tile sizes and launch options of an operation's two kernels."""

    forward: dict[str, Any]
    backward: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class FusedOperation:
    """An operation with an XLA form and a kernel.

    Attributes:
      name: of the module in `satjax.ops.kernels`. Its `list_configs(*shapes, **options)` returns the candidate
        configs, or none for unsupported shapes, and `apply_kernel(config, compute, *arrays, **options)` runs one.
      apply_xla_form: called as `(compute, *arrays, **options)`.
      batched_count: the number of leading arrays whose first axis is the batch.
      constrain_inputs: maps random arrays to valid inputs, for the check on the device.
    """

    name: str
    apply_xla_form: Callable[..., Any]
    batched_count: int
    constrain_inputs: Callable[..., tuple[Any, ...]] = lambda *arrays: arrays
    is_differentiable: bool = True

    def import_kernel(self) -> ModuleType:
        return importlib.import_module(f"satjax.ops.kernels.{self.name}")

    def __call__(self, compute: "Compute", *arrays: Any, **options: Any) -> Any:
        """Runs the kernel if `compute.kernels` has selected it for these shapes. An array may be None."""
        request = self._create_request(compute, arrays, options) if compute.kernels else None
        config = compute.kernels.get_config(request) if compute.kernels and request else None
        if config is None:
            return self.apply_xla_form(compute, *arrays, **options)
        return self.import_kernel().apply_kernel(config, compute, *arrays, **options)

    def _create_request(self, compute: "Compute", arrays: Any, options: dict[str, Any]) -> "KernelRequest | None":
        device_count = compute.mesh.size if compute.mesh else 1
        batched, shared = arrays[: self.batched_count], arrays[self.batched_count :]
        if any(len(x) % device_count for x in jax.tree.leaves(batched)):
            return None
        shapes = (
            *jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(x) // device_count, *x.shape[1:]), x.dtype), batched),
            *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shared),
        )
        return KernelRequest(self, shapes, options, dataclasses.replace(compute, mesh=None))


class KernelRequest(NamedTuple):
    """One call of an operation, with the shapes that one device sees."""

    operation: FusedOperation
    shapes: tuple[jax.ShapeDtypeStruct | None, ...]
    options: dict[str, Any]
    compute: "Compute"

    @property
    def key(self) -> str:
        shapes = " ".join("None" if x is None else f"{x.dtype}{list(x.shape)}".replace(" ", "") for x in self.shapes)
        return f"{self.operation.name} {shapes} -> {jax.numpy.dtype(self.compute.dtype)} {self.options}"

    def list_configs(self) -> list[KernelConfig]:
        return self.operation.import_kernel().list_configs(*self.shapes, **self.options)


@dataclasses.dataclass(eq=False)
class KernelSelection:
    """The configs that `kernel_tuning.tune_kernels` has accepted. Every other call takes the XLA form.

    Attributes:
      compute_capability: 90 for an H100.
      core_count: the GPU's streaming multiprocessors.
      use_defaults: take each operation's first config without a check, for estimates and tests.
      is_for_training: whether the check included gradients.
      configs: by request key; None where the XLA form stays.
      pending_requests: those that were traced and have no entry in `configs`.
    """

    compute_capability: int
    core_count: int = 132
    use_defaults: bool = False
    is_for_training: bool = False
    configs: dict[str, KernelConfig | None] = dataclasses.field(default_factory=dict)
    pending_requests: dict[str, KernelRequest] = dataclasses.field(default_factory=dict)

    def get_config(self, request: KernelRequest) -> KernelConfig | None:
        if request.key in self.configs:
            return self.configs[request.key]
        self.pending_requests[request.key] = request
        return next(iter(request.list_configs()), None) if self.use_defaults else None

    def is_rejected(self, operation: FusedOperation) -> bool:
        """Returns whether `operation` was decided against its kernel for any shape."""
        return any(config is None and key.split()[0] == operation.name for key, config in self.configs.items())


def is_triton_available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("triton", "jax_triton"))
