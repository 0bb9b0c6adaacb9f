import os
import platform
import subprocess
import sys

import pytest

from satjax.training import allocator

# Each step uses a block in a new place, between two that stay. In a process of its own, since the settings last.
STEPS = """
import numpy as np
from satjax.training import allocator

allocator.keep_freed_memory()
blocks, sweeper, sizes = [np.empty(50_000_000, np.uint8) for _ in range(40)], allocator.Sweeper(id), []
for index in range(0, 40, 2):
    blocks[index][:] = 1
    blocks[index] = None
    sizes.append(allocator.resident_bytes())
    sweeper.sweep_after(None)
print(*sizes)
"""


def measure_resident_sizes(jax_platforms):
    output = subprocess.check_output([sys.executable, "-c", STEPS], env=os.environ | {"JAX_PLATFORMS": jax_platforms})
    return list(map(int, output.split()))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_freed_blocks_are_kept_but_do_not_pile_up():
    first, second, *later = measure_resident_sizes("cpu")
    assert second - first > 45e6
    assert max(later) < 1.5 * first + 100e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_malloc_keeps_its_defaults_with_an_accelerator():
    sizes = measure_resident_sizes("cuda,cpu")
    assert max(sizes) - min(sizes) < 10e6


@pytest.mark.parametrize(
    ("has_plugin", "has_device", "visible_devices", "expected"),
    [(True, True, "0", False), (True, True, "", True), (True, False, "0", True), (False, True, "0", True)],
)
def test_cpu_backend_is_expected_without_a_plugin_or_a_device(
    tmp_path, monkeypatch, has_plugin, has_device, visible_devices, expected
):
    monkeypatch.delitem(sys.modules, "jax")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(allocator, "_ACCELERATOR_PACKAGES", ("json" if has_plugin else "missing_package",))
    monkeypatch.setattr(allocator, "_ACCELERATOR_DEVICE_FILES", (tmp_path if has_device else tmp_path / "missing",))
    assert allocator.is_cpu_backend_expected() == expected
