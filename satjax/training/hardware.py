"""What the devices are: their hosts, memory and arithmetic rate."""

import collections
import math
import mmap
import os
import socket
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from satjax import storage
from satjax.ops.compute_config import Compute
from satjax.threads import own_cores
from satjax.training import processes
from satjax.training.sharding import Hardware

# NVIDIA's dense bfloat16 ratings. The first name that a device's own contains applies.
_RATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def keep_compiled_programs(folder: Path | None = None) -> None:
    """In `folder`, or else in satjax's cache, unless the user has given JAX a place."""
    # cuDNN attention would otherwise put an address into the key, which then never matches.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        # A CPU program is cut up for the cores that it was compiled on, and JAX's key leaves their number out.
        own = f"{own_cores()}_cores" if jax.default_backend() == "cpu" else ""
        jax.config.update("jax_compilation_cache_dir", str((folder or storage.cache_folder("compiled")) / own))


def survey() -> tuple[list[jax.Device], Hardware]:
    """All processes' devices with each host's side by side, and the least that any host offers."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    hosts, limits, host_bytes = zip(
        *processes.gather([socket.gethostname(), limit, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]), strict=True
    )
    devices = sorted(jax.devices(), key=lambda d: (hosts.index(hosts[d.process_index]), d.process_index, d.id))
    counts = collections.Counter(hosts[device.process_index] for device in devices).values()
    memory = min(limits) if all(limits) else min(host_bytes) / max(counts)  # CPU devices share their host's.
    return devices, Hardware(len(devices), math.gcd(*counts), memory)


def peak_flops(compute: Compute) -> float:
    """Of all devices together, a second: the maker's rating where it is known, or else a timed matrix product."""
    device = jax.local_devices()[0]
    rating = next((rate for name, rate in _RATED_TFLOPS.items() if name in device.device_kind), None)
    rate = rating * 1e12 if rating and compute.dtype == jnp.bfloat16 else _timed_flops(device, compute)
    rates = processes.gather([socket.gethostname(), rate, jax.local_device_count()])
    if device.platform == "cpu":  # One product already uses all of a host's cores.
        return sum({host: rate for host, rate, _ in rates}.values())
    return sum(rate * count for _, rate, count in rates)


def _timed_flops(device: jax.Device, compute: Compute) -> float:
    side = 1024 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((side, side), compute.dtype), device)
    product = jax.jit(lambda x: jnp.matmul(x, x, precision=compute.precision, preferred_element_type=jnp.float32))

    def seconds() -> float:
        began = time.perf_counter()
        product(matrix).block_until_ready()
        return time.perf_counter() - began

    return 2 * side**3 / min(seconds() for _ in range(6))
