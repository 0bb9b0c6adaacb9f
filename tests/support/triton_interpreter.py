"""Runs satjax's kernels in Triton's interpreter, as host callbacks, so that they work inside `jax.jit` on a CPU."""

import functools
import threading

import jax
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from satjax.ops.kernels import launch

_LOCK = threading.Lock()  # The interpreter patches `triton.language` while it runs.
_GUARD_SIZE = 4096
_interpret = functools.cache(interpreter.InterpretedFunction)


def install_interpreter(monkeypatch):
    """Replaces `launch_kernel`. Returns a list that receives the name of each kernel that runs."""
    names = []

    def launch_kernel(kernel, inputs, outputs, grid, compute, flop_count=0, **constants):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tuple(outputs))

        def run(arrays):
            results = jax.tree.map(lambda x: _add_guards(np.full(x.shape, np.nan, x.dtype)), shapes)
            buffers = [*jax.tree.map(_add_guards, arrays), *results]
            with _LOCK:
                names.append(kernel.__name__)
                scope = interpreter._patch_lang(tl.sum.fn)  # Once for Triton's own functions, not at each call.
                try:
                    _interpret(kernel.fn)[grid](*map(_get_pointer, buffers), **constants)
                finally:
                    scope.restore()
            for result in jax.tree.leaves(results):
                assert np.isnan(result.base[:_GUARD_SIZE]).all() and np.isnan(result.base[-_GUARD_SIZE:]).all()
            return results

        return jax.pure_callback(run, shapes, tuple(inputs))

    def compute_tanh(builder, assembly, constraints, values, *_):
        assert assembly.startswith("tanh.approx.f32")
        result = interpreter.TensorHandle(np.tanh(values[0].data), tl.float32)
        return type("Call", (), {"get_result": staticmethod(lambda index: result)})

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int(array).

    monkeypatch.setattr(launch, "launch_kernel", launch_kernel)
    monkeypatch.setattr(
        triton.JITFunction, "__call__", lambda self, *args, **options: _interpret(self.fn).rewrite()(*args, **options)
    )
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", compute_tanh)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    return names


def _add_guards(array):
    """Copies `array` between two runs of NaN, which expose a read or a write past its ends."""
    fill = np.nan if np.issubdtype(array.dtype, np.floating) else 255
    return np.pad(np.asarray(array).ravel(), _GUARD_SIZE, constant_values=fill)[_GUARD_SIZE:-_GUARD_SIZE].reshape(
        array.shape
    )


def _get_pointer(array):
    if array is None:
        return None
    pointer_type = tl.pointer_type(tl.int8 if array.dtype == bool else getattr(tl, array.dtype.name))
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)
