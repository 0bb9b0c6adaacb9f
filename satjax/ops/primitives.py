"""The few operations whose best form depends on the back end. Each has a plain form beside its fast one."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import layout

from satjax.ops.compute_config import Compute


def attention(query: Array, key: Array, value: Array, compute: Compute, bias: Array | None = None) -> Array:
    """Softmax attention over [batch, tokens, heads, head size], with the softmax in float32.

    `bias` [n, heads, tokens, tokens] is added to the scaled logits, and repeats along the batch.
    """
    size = query.shape[-1]
    is_usual = bias is None and query.shape == key.shape and size % 8 == 0 and size <= 128
    if compute.cudnn and not compute.plain and is_usual:
        return _apply_cudnn_attention(query, key, value, compute)
    if compute.dtype == jnp.bfloat16 and not compute.plain and compute.platform != "tpu":
        return _narrow_attention(query, key, value, bias, compute)
    product = functools.partial(_wide_product, precision=compute.precision)
    shares = _shares(product("bqhd,bkhd->bhqk", query, key) * size**-0.5, bias)
    return product("bhqk,bkhd->bqhd", shares.astype(value.dtype), value).astype(value.dtype)


def _apply_cudnn_attention(query: Array, key: Array, value: Array, compute: Compute) -> Array:
    """JAX refuses to differentiate cuDNN's attention at an odd length, so one token is added and masked."""
    token_count = query.shape[1]
    if token_count % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    padded = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (query, key, value))
    lengths = jnp.full(len(query), token_count, jnp.int32)

    def apply_masked_attention(query: Array, key: Array, value: Array, lengths: Array) -> Array:
        # The added query is an ordinary row, whose cotangent is 0.
        return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=lengths, implementation="cudnn")

    # cuDNN's own partitioning rule does not split the lengths with the batch.
    return compute.map_shards(apply_masked_attention, (*padded, lengths))[:, :token_count]


_wide_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _shares(logits: Array, bias: Array | None) -> Array:
    return jax.nn.softmax(logits if bias is None else (logits.reshape(-1, *bias.shape) + bias).reshape(logits.shape))


def _by_head(x: Array, compute: Compute) -> Array:
    """[batch, heads, tokens, head size], in that order in memory. Fused with what made x, a CPU's copy is slow."""
    return in_order(compute.add_cpu_barrier(x).swapaxes(1, 2), compute)


def _get_einsum(compute: Compute) -> Callable[..., Array]:
    """A CPU is faster with float32 results. A GPU accumulates in float32, and then stores half the bytes."""
    return _wide_product if compute.platform == "cpu" else jnp.einsum


def _attention_forward(query: Array, key: Array, value: Array, bias: Array | None, compute: Compute) -> tuple:
    query, key, value = (_by_head(x, compute) for x in (query, key, value))
    logits = _wide_product("bhqd,bhkd->bhqk", query, key) * query.shape[-1] ** -0.5
    shares = compute.add_cpu_barrier(_shares(logits, bias).astype(value.dtype))
    mixed = in_order(_get_einsum(compute)("bhqk,bhkd->bhqd", shares, value), compute)
    return mixed.astype(value.dtype).swapaxes(1, 2), (query, key, value, bias, shares, mixed)


def _attention_backward(compute: Compute, saved: Any, dy: Array) -> tuple[Array | None, ...]:
    """JAX's own derivative would keep the shares in float32, and transpose each operand anew."""
    (query, key, value, bias, shares, mixed), dy, einsum = saved, _by_head(dy, compute), _get_einsum(compute)
    row_sums = (dy.astype(jnp.float32) * mixed).sum(-1, keepdims=True)
    d_logits = shares * (einsum("bhqd,bhkd->bhqk", dy, value) - row_sums)
    d_bias = None if bias is None else d_logits.reshape(-1, *bias.shape).sum(0)
    d_logits = compute.add_cpu_barrier((d_logits * query.shape[-1] ** -0.5).astype(dy.dtype))
    gradients = (
        einsum("bhqk,bhkd->bhqd", d_logits, key),
        einsum("bhqk,bhqd->bhkd", d_logits, query),
        einsum("bhqk,bhqd->bhkd", shares, dy),
    )
    return *(x.astype(dy.dtype).swapaxes(1, 2) for x in gradients), d_bias


_narrow_attention = jax.custom_vjp(lambda *args: _attention_forward(*args)[0], (4,))
_narrow_attention.defvjp(_attention_forward, _attention_backward)


def layer_norm(x: Array, weight: Array, bias: Array, epsilon: float, compute: Compute) -> Array:
    """Normalises the last axis in float32, and returns the compute type."""
    if compute.narrow_on_cpu:
        return _narrow_norm(x.reshape(-1, x.shape[-1]), weight, bias, epsilon).reshape(x.shape)
    if compute.platform == "gpu" and not compute.plain:
        # A sum over the batch, such as a position table's gradient, makes XLA transpose the whole residual stream.
        row_major = layout.Layout(tuple(range(x.ndim)))
        x = compute.map_shards(lambda shard: layout.with_layout_constraint(shard, row_major), (x,))
        return _apply_row_norm(x.reshape(-1, x.shape[-1]), weight, bias, epsilon, compute).reshape(x.shape)
    return _norm_forward(x, weight, bias, epsilon)[0].astype(compute.dtype)


def _norm_forward(x: Array, weight: Array, bias: Array, epsilon: float) -> tuple[Array, tuple[Array, ...]]:
    mean = x.mean(-1, jnp.float32, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(-1, keepdims=True) + epsilon)
    return (x - mean) * scale * weight + bias, (x, mean, scale, weight)


def _narrow_norm_forward(*args: Any) -> tuple[Array, tuple[Array, ...]]:
    y, saved = _norm_forward(*args)
    return y.astype(jnp.bfloat16), saved


def _narrow_norm_backward(epsilon: float, saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
    """Rows are summed by products. XLA's reductions would write each shared term out in float32, at thrice the time."""
    (x, mean, scale, weight), dy = saved, lax.optimization_barrier(dy)
    aligned = lax.optimization_barrier(((x - mean) * scale * dy).astype(dy.dtype))
    twice = jnp.stack([weight, weight], 1).astype(dy.dtype)  # With one column, it would be a reduction again.
    shift, stretch = lax.optimization_barrier([_wide_product("nw,wk->nk", z, twice)[:, :1] for z in (dy, aligned)])
    dx = (dy * weight - (shift + (x - mean) * (scale * stretch)) / len(weight)) * scale
    return dx.astype(x.dtype), aligned.sum(0, jnp.float32), dy.sum(0, jnp.float32)


_narrow_norm = jax.custom_vjp(lambda *args: _narrow_norm_forward(*args)[0], (3,))
_narrow_norm.defvjp(_narrow_norm_forward, _narrow_norm_backward)


def _run_row_norm_forward(x: Array, weight: Array, bias: Array, epsilon: float, compute: Compute) -> tuple[Array, Any]:
    y, residuals = _norm_forward(x, weight, bias, epsilon)
    return y.astype(compute.dtype), residuals


def _run_row_norm_backward(epsilon: float, compute: Compute, residuals: Any, dy: Array) -> tuple[Array, ...]:
    """The closed form reads its inputs in three kernels. JAX's own derivative stores three float32 temporaries."""
    x, mean, inverse_std, weight = residuals
    normalized, d_normalized = (x - mean) * inverse_std, dy * weight
    projection = d_normalized.mean(1, keepdims=True) + normalized * (d_normalized * normalized).mean(1, keepdims=True)
    return ((d_normalized - projection) * inverse_std).astype(x.dtype), (dy * normalized).sum(0), dy.sum(0, jnp.float32)


_apply_row_norm = jax.custom_vjp(lambda *args: _run_row_norm_forward(*args)[0], (3, 4))
_apply_row_norm.defvjp(_run_row_norm_forward, _run_row_norm_backward)


def compute_moments(x: Array, weights: Array, compute: Compute) -> tuple[Array, Array]:
    """Returns each channel's float32 mean and variance in `x` [batch, height, width, channels].

    `weights` [batch] is the weight of each pixel of a sample. They sum to 1 over all pixels.
    """

    def compute_mean(values: Array) -> Array:
        if compute.platform == "gpu":  # One reduction, and so one kernel.
            return (values * weights[:, None, None, None]).sum((0, 1, 2))
        return (weights[:, None] * values.sum((1, 2), jnp.float32)).sum(0)

    mean = compute_mean(x)
    if compute.platform == "gpu" and x.dtype == jnp.bfloat16:
        # One pass. The cancellation costs float32 less precision than rounding to bfloat16 has already cost x.
        return mean, jnp.maximum(compute_mean(jnp.square(x.astype(jnp.float32))) - jnp.square(mean), 0)
    return mean, compute_mean(jnp.square(x - mean))


def gelu(x: Array, compute: Compute) -> Array:
    """The exact (erf) GELU, evaluated in float32 and returned in the compute type."""
    return (_gelu(x) if compute.plain else _recomputed_gelu(x, compute)).astype(compute.dtype)


def _gelu(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))


def _gelu_backward(compute: Compute, saved: Array, dy: Array) -> tuple[Array]:
    x = saved.astype(jnp.float32)
    if saved.dtype == jnp.bfloat16 and compute.platform == "cpu":
        x = x.clip(-_GELU_REACH, _GELU_REACH)
        slope = 0.5 + x * functools.reduce(lambda total, term: total * (x * x) + term, _GELU_SLOPE_TERMS)
    else:  # Mirrored, so that XLA does not recognise the forward pass's erf and keep it in memory.
        slope = 0.5 - 0.5 * lax.erf(x * -math.sqrt(0.5)) + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return (compute.add_cpu_barrier((dy * slope).astype(saved.dtype)),)


def _fit_gelu_slope() -> list[Any]:
    """An odd polynomial, highest power first, within 4e-4 of GELU's slope less a half: under bfloat16's rounding."""
    x = _GELU_REACH * np.cos(np.linspace(0, np.pi / 2, 400))
    slope = np.vectorize(math.erf)(x / 2**0.5) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5
    return np.polynomial.polynomial.polyfit(x, slope, range(1, 16, 2))[::-2].tolist()


_GELU_REACH = 4.0
_GELU_SLOPE_TERMS = _fit_gelu_slope()
_recomputed_gelu = jax.custom_vjp(lambda x, compute: _gelu(x), (1,))
_recomputed_gelu.defvjp(lambda x, compute: (_gelu(x), x), _gelu_backward)


def paired_conv(even: Array, odd: Array, weight: Array, compute: Compute) -> Array:
    """A zero-padded 3x3 convolution in groups of two inputs and one output, in the compute type.

    `even` and `odd` [batch, height, width, groups] are each group's two inputs, and `weight` is
    [groups, 2, 3, 3]. XLA's own grouped convolution is many times slower on a CPU.
    """
    taps = weight.reshape(-1, 2, 9).transpose(1, 2, 0)
    if compute.plain:
        return _paired_conv(even, odd, taps)
    return _fast_paired_conv(even, odd, in_order(taps, compute), compute)


def in_order(x: Array, compute: Compute) -> Array:
    """x, stored in the order of its axes. On a CPU, XLA would leave a transposed array in place and read in strides."""
    return compute.add_cpu_barrier(x.reshape(-1)).reshape(x.shape)


def reshaped(x: Array, shape: tuple[int, ...], compute: Compute) -> Array:
    """XLA's CPU loops follow a tensor's first shape, and over a kernel's last axis they would be three steps long."""
    if compute.plain or compute.platform != "cpu" or compute.splits_weights or x.shape == shape:
        return x.reshape(shape)
    return lax.optimization_barrier(x.reshape(shape) if len(shape) < x.ndim else x).reshape(shape)


def _padded(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


def _shifts(x: Array) -> list[Array]:
    """The nine neighbours of every pixel, in reading order."""
    _, height, width, _ = x.shape
    padded = _padded(x)
    return [padded[:, i : i + height, j : j + width].astype(jnp.float32) for i in range(3) for j in range(3)]


def _dot(xs: Iterable[Array], ys: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, xs, ys))


def _paired_conv(even: Array, odd: Array, taps: Array) -> Array:
    return (_dot(_shifts(even), taps[0]) + _dot(_shifts(odd), taps[1])).astype(even.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _fast_paired_conv(even: Array, odd: Array, taps: Array, compute: Compute) -> Array:
    return compute.add_cpu_barrier(_paired_conv(even, odd, taps))


def _paired_conv_backward(compute: Compute, saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, ...]:
    *inputs, taps = saved
    dy = compute.add_cpu_barrier(dy)

    if compute.platform == "cpu":
        d_taps = jnp.array([_tap_gradients(x, dy) for x in inputs])
    else:
        d_taps = jnp.array([[(shifted * dy).sum((0, 1, 2)) for shifted in _shifts(x)] for x in inputs])
    # Fused with the transposes that follow them, these sums would be slow, and computed twice.
    d_inputs = (compute.add_cpu_barrier(_dot(_shifts(dy), input_taps[::-1]).astype(dy.dtype)) for input_taps in taps)
    return *d_inputs, d_taps


def _tap_gradients(x: Array, dy: Array) -> Array:
    """[9, groups], in one pass over tiles that fit the cache. XLA's reductions would copy and read x for each tap."""
    batch, height, width, groups = x.shape
    rows, columns = _largest_divisor(height, 16), _largest_divisor(width, 28)
    sample, top, left, down, across = np.mgrid[:batch, :height:rows, :width:columns, :3, :3].reshape(5, -1)

    def lines(x: Array, top: np.ndarray, left: np.ndarray) -> Iterable[Array]:
        axes, shape = lax.GatherDimensionNumbers((1, 2), (0, 1), (0, 1, 2)), (1, 1, columns, groups)
        for row in range(rows):
            starts = np.stack([sample, top + row, left], 1, dtype=np.int32)
            yield lax.gather(x, starts, axes, shape, mode="promise_in_bounds").astype(jnp.float32)

    folded = _dot(lines(_padded(x), top + down, left + across), lines(dy, top, left))
    return lax.optimization_barrier(folded).reshape(-1, 9, columns, groups).sum((0, 2))


def _largest_divisor(number: int, most: int) -> int:
    return max(each for each in range(1, most + 1) if number % each == 0)


_fast_paired_conv.defvjp(lambda *args: (_fast_paired_conv(*args), args[:3]), _paired_conv_backward)


def take_rows(x: Array, rows: Array, compute: Compute) -> Array:
    """x [batch, n, ...] at `rows` [batch, m], which are distinct within a sample."""
    return _take_rows(x, rows) if compute.plain else _take_distinct_rows(x, rows, x.shape[1])


def place_rows(x: Array, rows: Array, count: int, fill: Array | float = 0.0) -> Array:
    """The inverse of `take_rows`: [batch, count, ...] with x at `rows`, and `fill` elsewhere."""
    matches = rows[:, None, :] == jnp.arange(count)[:, None]
    found = matches.any(-1).reshape(*matches.shape[:2], *[1] * (x.ndim - 2))
    return jnp.where(found, _take_rows(x, matches.argmax(-1)), fill)


def _take_rows(x: Array, rows: Array) -> Array:
    return jax.vmap(lambda sample, chosen: sample.at[chosen].get(mode="promise_in_bounds"))(x, rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _take_distinct_rows(x: Array, rows: Array, count: int) -> Array:
    return _take_rows(x, rows)


# The derivative of a gather is a scatter, which does not fuse. With distinct rows it is another gather.
_take_distinct_rows.defvjp(
    lambda x, rows, count: (_take_rows(x, rows), rows),
    lambda count, rows, dy: (place_rows(dy, rows, count), None),
)
