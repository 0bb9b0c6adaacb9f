"""The C allocator's settings for JAX's CPU backend. They hold for the whole process, so only commands set them."""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_MOST_BYTES_IN_HUGE_PAGES = 2**35
_MOST_GROWTH = 1.5  # Less would sweep more often, and each sweep costs a step's page faults.
# NVIDIA, NVIDIA under WSL, AMD, and TPUs of two generations.
_ACCELERATOR_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/accel0", "/dev/vfio/0")
_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")


def is_cpu_backend_expected() -> bool:
    """Predicts whether JAX's default backend is the CPU. Asking JAX would start the backend's threads."""
    jax = sys.modules.get("jax")
    if platforms := jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    has_plugin = any(importlib.util.find_spec(package) for package in _ACCELERATOR_PACKAGES)
    has_device = any(Path(path).exists() for path in _ACCELERATOR_DEVICE_FILES)
    return not (has_plugin and has_device) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


@functools.cache
def _load_tunable_libc() -> ctypes.CDLL | None:
    """Returns glibc, or None with another C library or with an accelerator.

    An accelerator keeps a step's temporaries in its own memory, and one arena would serialize the reader threads.
    """
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and is_cpu_backend_expected() else None


@functools.cache
def keep_freed_memory() -> None:
    """Stops glibc from handing a step's temporaries back, only to fault them in again on the next step.

    It works best before JAX's first computation: threads that already run keep their own arenas.
    It does nothing if JAX will use an accelerator.
    """
    if not (libc := _load_tunable_libc()):
        return
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    # glibc's own switch for huge pages works only at the process's start. So grow the heap now, and mark it.
    # This takes addresses, not memory, and does nothing where the system refuses either call.
    size = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 3 // 4, _MOST_BYTES_IN_HUGE_PAGES)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.malloc(ctypes.c_size_t(2**28))  # Kept but never touched, so that a sweep leaves the marked part in place.
        libc.free(ctypes.c_void_p(block))


class Sweeper:
    """Hands back the gaps that steps leave in the heap. It must see each step end, once.

    XLA takes a step's temporaries as one aligned block. Once freed, that is often a few bytes too short for the next
    step's, which then goes elsewhere. Left alone, the heap comes to hold ten of them, or more.
    With an accelerator it only waits.
    """

    def __init__(self, wait: Callable[[Any], object]):
        self._wait = wait
        self._needed: int | None = None

    def sweep_after(self, *results: Any) -> None:
        """Waits for each step's result in turn."""
        for result in results:
            self._wait(result)
            self._sweep()

    def _sweep(self) -> None:
        if not (libc := _load_tunable_libc()):
            return
        resident = resident_bytes()
        if self._needed is None:  # A step later than the sweep, which may have taken pages that each step needs.
            self._needed = resident
        elif resident > _MOST_GROWTH * self._needed:
            libc.malloc_trim(ctypes.c_size_t(0))
            self._needed = None


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
