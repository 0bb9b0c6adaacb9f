"""Selects kernels on the user's device: one is used only if it agrees with the XLA form there, and is faster."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from satjax import storage
from satjax.config import check_kernel_mode
from satjax.errors import RunError
from satjax.messages import first_line, say
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig, KernelRequest, KernelSelection, is_triton_available
from satjax.threads import usable_cores

Gather = Callable[[Any], list[Any]]
# Two bfloat16 forms differ by up to about 0.01 on either measure of `compute_error`, through rounding alone.
MAX_ERROR = 0.03
_MIN_SAMPLE_SECONDS = 0.005
_SAMPLE_COUNT = 5
# Other failures, such as a full GPU or a missing compiler, may be gone at the next start, and are not cached.
_PERMANENT_FAILURE = "(?i)relative error|shared memory|TMEM"


class TuningResult(NamedTuple):
    """The outcome of one request. Times are of the forward pass, and of the backward pass if it was requested.

    Attributes:
      accepted: the indices of the configs that agreed with the XLA form and were faster, fastest first.
      kernel_ms, error: of the fastest config that agreed.
      failures: a message for each config that did not run or did not agree.
    """

    accepted: list[int]
    xla_ms: float | None = None
    kernel_ms: float | None = None
    error: float | None = None
    failures: Sequence[str] = ()


def enable_kernels(compute: Compute, mode: str, gather: Gather = lambda value: [value]) -> Compute:
    """Adds an empty selection if `mode` is "auto" and kernels can run: in bfloat16, on Ampere or later, with Triton.

    `gather` returns every process's value, so that all processes compile the same program.
    """
    check_kernel_mode(mode)
    if mode == "off" or not all(gather(compute.cudnn and is_triton_available() and _import_triton())):
        return compute
    device = jax.local_devices()[0]
    selection = KernelSelection(round(10 * float(device.compute_capability)), device.core_count)
    return dataclasses.replace(compute, kernels=selection)


def _import_triton() -> bool:
    """Returns whether the installed packages import. Other versions than the `cuda` extra's can raise anything."""
    try:
        importlib.import_module("satjax.ops.kernels.launch").import_jax_triton()
    except Exception as error:
        say(f"Kernels: XLA for all fused operations, since Triton does not import ({first_line(error)}).")
        return False
    return True


def tune_kernels(
    selection: KernelSelection | None,
    trace: Callable[[], object],
    differentiate: bool,
    gather: Gather = lambda value: [value],
) -> dict[str, TuningResult]:
    """Decides every fused operation that `trace` calls and `selection` lacks, and logs one line.

    Args:
      trace: traces the computation with `selection`, for example through `jax.eval_shape`.
      differentiate: whether to check and time the backward pass too.
      gather: returns every process's value. A config is selected only if all processes have accepted it.
    """
    if selection is None:
        return {}
    start_time = time.perf_counter()
    selection.is_for_training = differentiate
    results: dict[str, TuningResult] = {}
    measured_count = 0
    while requests := _collect_requests(selection, trace):
        supported = [request for request in requests if request.list_configs()]
        cached = {request.key: result for request in supported if (result := _read_result(request, differentiate))}
        measured = _measure_requests([request for request in supported if request.key not in cached], differentiate)
        results |= cached | measured
        measured_count += len(measured)
        by_process = gather({key: result.accepted for key, result in results.items()})
        for request in requests:
            first, *others = (accepted.get(request.key, []) for accepted in by_process)
            common = [index for index in first if all(index in other for other in others)]
            selection.configs[request.key] = request.list_configs()[common[0]] if common else None
        if all(selection.configs.values()):  # A rejection can shrink the chunks, and so lead to new shapes.
            break
    if results:
        selected_count = sum(selection.configs[key] is not None for key in results)
        failures = [result.failures[0] for result in results.values() if result.failures and result.kernel_ms is None]
        say(
            f"Kernels: Triton for {selected_count} of {len(results)} fused operations, XLA for the others"
            + (f"; {len(failures)} failed the check ({failures[0]})" if failures else "")
            + (f". Checked in {time.perf_counter() - start_time:.0f} s." if measured_count else " (cached).")
        )
    return results


def _collect_requests(selection: KernelSelection, trace: Callable[[], object]) -> list[KernelRequest]:
    selection.pending_requests.clear()
    trace()
    return list(selection.pending_requests.values())


def _measure_requests(requests: Sequence[KernelRequest], differentiate: bool) -> dict[str, TuningResult]:
    """Compiles all programs in parallel, and only then times them, one at a time."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        programs = [_submit_compilations(pool, request, differentiate) for request in requests]
    results = {}
    for request, futures in zip(requests, programs, strict=True):
        result = results[request.key] = _measure_request(*futures)
        if all(re.search(_PERMANENT_FAILURE, failure) for failure in result.failures):
            with contextlib.suppress(OSError, RunError):
                storage.write_text(_get_cache_path(request, differentiate), json.dumps(result._asdict()))
        else:
            _check_device(request, result.failures[0])
    return results


def _check_device(request: KernelRequest, failure: str) -> None:
    """Raises if the device no longer runs anything, as after an illegal memory access."""
    try:
        jnp.arange(2).sum().block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        raise RunError(f"The GPU failed in the check of {request.key}: {failure}. Set kernels to off.") from error


def create_inputs(request: KernelRequest, differentiate: bool, seed: Array | int) -> tuple[Any, Any]:
    """Returns random arrays for `request`, and with `differentiate` a random cotangent of its result."""
    key = jax.random.key(seed, impl="rbg")

    def create_array(index: int, shape: jax.ShapeDtypeStruct) -> Array:
        values = jax.random.uniform(jax.random.fold_in(key, index), shape.shape)
        if not jnp.issubdtype(shape.dtype, jnp.floating):
            return values < 0.5 if shape.dtype == bool else (127 * values).astype(shape.dtype)
        scale = shape.shape[1] ** -0.5 if shape.ndim == 2 else 1  # A matrix keeps the variance of its input.
        return (scale * math.sqrt(12) * (values - 0.5)).astype(shape.dtype)

    operation = request.operation
    xla_form = functools.partial(operation.apply_xla_form, request.compute, **request.options)
    result = jax.eval_shape(xla_form, *request.shapes) if differentiate and operation.is_differentiable else None
    shapes, tree = jax.tree.flatten((request.shapes, result))
    arrays, cotangent = jax.tree.unflatten(tree, [create_array(*item) for item in enumerate(shapes)])
    return operation.constrain_inputs(*arrays), cotangent


def run_request(request: KernelRequest, config: KernelConfig | None, arrays: Any, cotangent: Any) -> Any:
    """Returns the result of the kernel with `config`, or of the XLA form, and the gradients for any `cotangent`."""
    operation = request.operation
    form = functools.partial(operation.import_kernel().apply_kernel, config) if config else operation.apply_xla_form
    function = functools.partial(form, request.compute, **request.options)
    if cotangent is None:
        return function(*arrays)
    result, backward = jax.vjp(function, *arrays)
    return result, [None if x is None or x.dtype == jax.dtypes.float0 else x for x in backward(cotangent)]


def compute_error(actual: Any, expected: Any) -> Array:
    """Returns the largest relative error of any array, in the L2 and in the maximum norm; NaN if one is not finite."""
    errors = []
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        difference, magnitude = jnp.abs(x.astype(jnp.float32) - y), jnp.abs(y.astype(jnp.float32))
        errors += [
            jnp.sqrt(jnp.square(difference).sum() / jnp.square(magnitude).sum().clip(1e-30)),
            difference.max() / magnitude.max().clip(1e-30),
        ]
    return jnp.stack(errors).max()


def _submit_compilations(pool: ThreadPoolExecutor, request: KernelRequest, differentiate: bool) -> list[Future]:
    """Compiles the inputs' generator, the comparison, the XLA form and then each config."""

    def compile_function(function: Callable[..., Any], *shapes: Any) -> Any:
        return jax.jit(function, compiler_options=request.compute.compiler_options).lower(*shapes).compile()

    generate = functools.partial(create_inputs, request, differentiate)
    inputs = jax.eval_shape(generate, 0)
    forms = [functools.partial(run_request, request, config) for config in (None, *request.list_configs())]
    outputs = jax.eval_shape(forms[0], *inputs)
    jobs: Any = (generate, 0), (compute_error, outputs, outputs), *((form, *inputs) for form in forms)
    return [pool.submit(compile_function, *job) for job in jobs]


def _measure_request(generator: Future, comparison: Future, xla_form: Future, *kernels: Future) -> TuningResult:
    # Whatever Triton, its compiler or the device raises, the XLA form remains.
    try:
        xla_ms = _time_program(xla_form.result(), generator.result()(0))
    except Exception as error:
        return TuningResult([], failures=[first_line(error)])
    measurements, failures = [], []
    for index, kernel in enumerate(kernels):
        try:
            # New inputs, and the kernel first: otherwise an unwritten output could hold the right values by reuse.
            inputs = generator.result()(index + 1)
            relative_error = float(comparison.result()(kernel.result()(*inputs), xla_form.result()(*inputs)))
            if relative_error < MAX_ERROR:
                measurements.append((_time_program(kernel.result(), inputs), relative_error, index))
            else:
                failures.append(f"relative error {relative_error:.2g} against the XLA form")
        except Exception as error:
            failures.append(first_line(error))
    measurements.sort()
    accepted = [index for milliseconds, _, index in measurements if milliseconds < xla_ms]
    kernel_ms, kernel_error = measurements[0][:2] if measurements else (None, None)
    return TuningResult(accepted, xla_ms, kernel_ms, kernel_error, failures)


def _time_program(program: Callable[..., Any], inputs: Any) -> float:
    """Returns the least milliseconds a call. Short calls are queued back to back, to hide the host's latency."""

    def time_calls(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count - 1):
            program(*inputs)
        jax.block_until_ready(program(*inputs))
        return (time.perf_counter() - start_time) / call_count

    call_count = math.ceil(_MIN_SAMPLE_SECONDS / min(time_calls(1), time_calls(1)))
    return 1000 * min(time_calls(call_count) for _ in range(_SAMPLE_COUNT))


def _read_result(request: KernelRequest, differentiate: bool) -> TuningResult | None:
    try:
        return TuningResult(**json.loads(_get_cache_path(request, differentiate).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _get_cache_path(request: KernelRequest, differentiate: bool) -> Path:
    device = jax.local_devices()[0]
    name = storage.digest(
        request.key, differentiate, device.device_kind, device.client.platform_version, _get_version()
    )
    return storage.cache_folder("kernels") / f"{name}.json"


@functools.cache
def _get_version() -> tuple[str, ...]:
    """Identifies the code of both forms, and their compilers."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(source).hexdigest(), jax.__version__, importlib.import_module("triton").__version__
