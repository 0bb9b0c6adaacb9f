"""Where the state and the batch lie. The batch is split over all devices, and the state over each FSDP group."""

import collections
import math
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from satjax.errors import UserError
from satjax.messages import counted
from satjax.ops.compute_config import split_axis

MODES = ("auto", "replicate", "fsdp")
_MOST_MEMORY_FOR_STATE = 0.4  # The rest is for activations.
_MOST_LEFT_WHOLE = 0.05  # Of the state's bytes, for a group's size to count as dividing the weights.
_PREFETCH_BATCHES = 2


class Hardware(NamedTuple):
    devices: int
    per_host: int
    memory: float  # Bytes of one device.


def make_mesh(devices: Sequence[jax.Device] | None = None, group: int = 1) -> Mesh:
    grid = np.array(devices or jax.devices()).reshape(-1, group)
    return Mesh(grid, ("replica", "fsdp"), axis_types=(AxisType.Auto,) * 2)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_sample(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def place(rows: Any, mesh: Mesh) -> Any:
    """A global batch, from this process's rows."""
    return jax.make_array_from_process_local_data(by_sample(mesh), rows)


def prefetch_to_devices(batches: Iterable[Any], mesh: Mesh) -> Generator[Any, None, None]:
    """Yields `place(batch, mesh)` for each of `batches`, which a background thread reads and transfers in advance.

    The copy to a GPU, which XLA stages through pinned memory, then overlaps earlier steps. `place` runs no collective,
    and iterating `batches` must run none either: all processes must issue collectives in the same order.

    An exception from `batches` is raised after the batches before it. Closing this generator joins the thread and, if
    `batches` is a generator, closes it.
    """
    iterator = iter(batches)

    def transfer_next_batch() -> Any:
        batch = next(iterator, None)
        return None if batch is None else place(batch, mesh)

    executor = ThreadPoolExecutor(1, "satjax-transfer")
    try:
        futures = collections.deque(executor.submit(transfer_next_batch) for _ in range(_PREFETCH_BATCHES))
        while (device_batch := futures.popleft().result()) is not None:
            futures.append(executor.submit(transfer_next_batch))
            yield device_batch
    finally:
        executor.shutdown(cancel_futures=True)
        if isinstance(iterator, Generator):
            iterator.close()


def device_bytes(shapes: Any, group: int) -> int:
    """What each device holds of these arrays, in FSDP groups of `group`."""
    return sum(
        leaf.size * leaf.dtype.itemsize // (1 if split_axis(leaf.shape, group) is None else group)
        for leaf in jax.tree.leaves(shapes)
    )


def choose_group(config: ConfigDict, shapes: Any, hardware: Hardware) -> tuple[int, str]:
    """How many devices share one copy of `shapes` (the state and its gradient), and a sentence that says so."""
    whole, wanted = device_bytes(shapes, 1), config.fsdp_group
    if config.sharding not in MODES:
        raise UserError(f"sharding is {config.sharding!r}. Use one of {', '.join(MODES)}.")
    if wanted and config.sharding == "replicate":
        raise UserError("fsdp_group is set, but sharding is replicate. Leave one of them out.")
    fits = whole <= _MOST_MEMORY_FOR_STATE * hardware.memory
    if config.sharding == "replicate" or (config.sharding == "auto" and fits and not wanted) or wanted == 1:
        return 1, "Data-parallel: each device holds the whole state."

    def divides(group: int) -> bool:
        left_whole = [leaf for leaf in jax.tree.leaves(shapes) if split_axis(leaf.shape, group) is None]
        large = [leaf for leaf in left_whole if split_axis(leaf.shape, 1) is not None]
        return device_bytes(large, 1) <= _MOST_LEFT_WHOLE * whole

    pool = hardware.devices if wanted else hardware.per_host
    groups = [group for group in range(1, pool + 1) if pool % group == 0 and divides(group)]
    if wanted and wanted not in groups:
        raise UserError(
            f"fsdp_group is {wanted}, but it must divide both the {counted(pool, 'device')} and the model's widths. "
            f"Use one of {', '.join(map(str, groups))}."
        )
    group = wanted or groups[-1]
    text = f"FSDP: {counted(hardware.devices // group, 'group')} of {counted(group, 'device')}, a state in each."
    if not wanted and group < pool:
        text += f" No larger group divides both a host's {pool} devices and the model's widths."
    return group, text


class Rows(NamedTuple):
    """How a global batch is cut into micro-batches, and those among the devices."""

    batch_size: int
    micro_batch_size: int
    devices: int

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch_size)

    @property
    def per_device(self) -> int:
        """In one micro-batch."""
        return math.ceil(self.micro_batch_size / self.devices)

    def samples(self) -> np.ndarray:
        """[devices, rows]: each row's sample within the batch, or -1 for padding.

        A device's rows hold its share of each micro-batch in turn, so that taking one moves nothing between devices.
        """
        device, micro_batch, row = np.indices((self.devices, self.micro_batches, self.per_device))
        within = device * self.per_device + row
        sample = micro_batch * self.micro_batch_size + within
        return np.where((within < self.micro_batch_size) & (sample < self.batch_size), sample, -1).reshape(
            self.devices, -1
        )

    def local_samples(self, mesh: Mesh) -> tuple[int, ...]:
        """`samples` for this process's devices."""
        own = [device.process_index == jax.process_index() for device in mesh.devices.flat]
        return tuple(self.samples()[own].ravel().tolist())
