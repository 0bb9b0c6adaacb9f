"""Linear layers: float32 weights, products in the compute type, and float32 weight gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from satjax.ops.compute_config import Compute


def apply_linear(x: Array, weight: Array, bias: Array | None, compute: Compute) -> Array:
    """Returns `x` [..., in] times `weight` [out, in], plus `bias`, in the compute type."""
    rows = x.astype(compute.dtype).reshape(-1, x.shape[-1])
    if compute.plain:
        result = add_bias(jnp.matmul(rows, weight.astype(rows.dtype).T, precision=compute.precision), bias)
    else:
        result = _apply_linear(rows, weight, bias, compute, bias is not None)
    return result.reshape(*x.shape[:-1], -1)


def compute_logits(x: Array, weight: Array, bias: Array, compute: Compute) -> Array:
    """Applies a linear layer with a float32 result, since bfloat16 logits would tie.

    On a GPU the operands stay in the compute type, which saves a float32 copy of `x` and of its gradient.
    """
    if compute.platform != "gpu" or compute.plain:
        return apply_linear(x, weight, bias, compute.in_float32)
    rows = x.astype(compute.dtype).reshape(-1, x.shape[-1])
    return (_multiply_to_float32(rows, weight, compute) + bias).reshape(*x.shape[:-1], -1)


def apply_linear_pair(inputs: Sequence[Array], layers: Sequence[tuple[Array, Array]], compute: Compute) -> Array:
    """Returns the sum of two linear layers' outputs. On two axes, a GPU accumulates the second product in place."""
    (first_weight, first_bias), (second_weight, second_bias) = layers
    first, second = (x.reshape(-1, x.shape[-1]) for x in inputs)
    y = apply_linear(first, first_weight, first_bias + second_bias, compute)
    return (y + apply_linear(second, second_weight, None, compute)).reshape(*inputs[0].shape[:-1], -1)


def add_bias(x: Array, bias: Array | None) -> Array:
    """Adds in float32: the gradient of `bias` is a sum over every pixel, which bfloat16 cannot hold."""
    return x if bias is None else (x + bias).astype(x.dtype)


def cast_weight(weight: Array, compute: Compute) -> Array:
    """Returns the whole of `weight` on each device, in the compute type."""
    weight = weight.astype(compute.dtype)
    if compute.splits_weights:  # Gathered after the cast, at half the bytes. Left alone, XLA may gather x instead.
        weight = lax.with_sharding_constraint(weight, compute.stored(weight.shape))
        weight = lax.with_sharding_constraint(weight, compute.stored(()))
    return weight


def run_forward(x: Array, weight: Array, bias: Array | None, compute: Compute) -> tuple[Array, tuple[Array, Array]]:
    """Returns the output for `x` [rows, in], and the operands for `compute_gradients`."""
    x, weight = _keep_bfloat16((x, cast_weight(weight, compute)), compute)
    y = multiply_matrices("ni,oi->no", x, weight, compute)
    if bias is not None:  # On a GPU, a bias in the type of the product becomes its cuBLASLt epilogue.
        y += bias.astype(y.dtype)
    return y.astype(x.dtype), (x, weight)


def compute_gradients(x: Array, weight: Array, dy: Array, compute: Compute) -> tuple[Array, Array]:
    """Returns the gradients of `x` and of `weight`. The second is float32, since it is yet to be summed."""
    d_weight = jnp.einsum("no,ni->oi", dy, x, precision=compute.precision, preferred_element_type=jnp.float32)
    if compute.splits_weights:
        d_weight = lax.with_sharding_constraint(d_weight, compute.stored(weight.shape))
    return multiply_matrices("no,oi->ni", dy, weight, compute).astype(x.dtype), d_weight


def multiply_matrices(subscripts: str, a: Array, b: Array, compute: Compute) -> Array:
    """Returns the einsum in float32 on a CPU, and in the type of the operands elsewhere."""
    # On a CPU, float32 results are faster while they fit the cache, and always on older JAX.
    if compute.platform == "cpu" and (len(a) <= 512 or jax.__version_info__ < (0, 11)):
        return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)
    result = _keep_bfloat16(jnp.einsum(subscripts, a, b, precision=compute.precision), compute)
    return result.astype(jnp.float32) if compute.platform == "cpu" else result


def _keep_bfloat16(arrays: Any, compute: Compute) -> Any:
    """On a CPU, XLA would merge the casts into a bfloat16 product, and select a kernel half as fast."""
    return compute.add_cpu_barrier(arrays) if compute.dtype == jnp.bfloat16 else arrays


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _apply_linear(x: Array, weight: Array, bias: Array | None, compute: Compute, has_bias: bool) -> Array:
    return run_forward(x, weight, bias, compute)[0]


def _run_backward(compute: Compute, has_bias: bool, operands: tuple[Array, Array], dy: Array) -> tuple[Any, ...]:
    x, weight = operands
    dy = _keep_bfloat16(dy, compute)
    return *compute_gradients(x, weight, dy, compute), dy.sum(0, jnp.float32) if has_bias else None


_apply_linear.defvjp(lambda *args: run_forward(*args[:4]), _run_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _multiply_to_float32(x: Array, weight: Array, compute: Compute) -> Array:
    return _run_float32_forward(x, weight, compute)[0]


def _run_float32_forward(x: Array, weight: Array, compute: Compute) -> tuple[Array, tuple[Array, Array]]:
    weight = cast_weight(weight, compute)
    y = jnp.einsum("ni,oi->no", x, weight, precision=compute.precision, preferred_element_type=jnp.float32)
    return y, (x, weight)


def _run_float32_backward(compute: Compute, operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = operands
    return compute_gradients(x, weight, dy.astype(compute.dtype), compute)


_multiply_to_float32.defvjp(_run_float32_forward, _run_float32_backward)
