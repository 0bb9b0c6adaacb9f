"""Reuses the memory of large NumPy arrays once nothing references them."""

import collections
import math

import numpy as np

# XLA's CPU client uses an array without a copy only if it has this alignment.
_ALIGNMENT_BYTES = 64


class BufferPool:
    """Allocates uninitialized arrays of one `shape` and `dtype`. Thread-safe.

    There is no release method. A buffer returns to the pool when its array and all views of it are garbage-collected,
    so a live array is never overwritten. `jax.device_put` holds such a reference for as long as it reads the memory:
    until the copy ends on a GPU, and for the lifetime of a zero-copy `jax.Array` on the CPU.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype):
        self._shape = shape
        self._dtype = dtype
        self._free_buffers: collections.deque[np.ndarray] = collections.deque()

    def acquire_array(self) -> np.ndarray:
        """Returns an array with undefined contents. Allocates a buffer if none is free, and never blocks."""
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = self._allocate_buffer()
        return np.asarray(_BufferLease(buffer, self._free_buffers))

    def _allocate_buffer(self) -> np.ndarray:
        byte_count = math.prod(self._shape) * self._dtype.itemsize
        memory = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
        offset = -memory.ctypes.data % _ALIGNMENT_BYTES
        return memory[offset : offset + byte_count].view(self._dtype).reshape(self._shape)


class _BufferLease:
    """The `base` object of an acquired array. NumPy keeps it alive for as long as any view of that array."""

    def __init__(self, buffer: np.ndarray, free_buffers: collections.deque[np.ndarray]):
        self.__array_interface__ = buffer.__array_interface__
        self._buffer = buffer
        self._free_buffers = free_buffers

    def __del__(self) -> None:
        # The garbage collector can run this on any thread at any time, so it must not take a lock.
        self._free_buffers.append(self._buffer)
