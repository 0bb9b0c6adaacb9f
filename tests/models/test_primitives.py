import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satjax.ops import primitives
from satjax.ops.compute_config import Compute


def value_and_gradients(function, *args):
    return jax.jit(lambda args: (function(*args), jax.grad(lambda args: jnp.sin(function(*args)).sum())(args)))(args)


@pytest.mark.parametrize(
    "compute", [Compute(), Compute(platform="gpu"), Compute(plain=True)], ids=["cpu", "gpu", "plain"]
)
@settings(max_examples=2)
@given(st.integers(1, 12), st.integers(2, 7))
def test_paired_conv_equals_xlas_grouped_convolution(compute, height, width):
    rng = np.random.default_rng(0)
    args = rng.standard_normal((2, 4 * height, width, 6), np.float32), rng.standard_normal((3, 2, 3, 3), np.float32)

    def library(x, weight):
        return jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, ("NHWC", "OIHW", "NHWC"), 3)

    def ours(x, weight):
        return primitives.paired_conv(x[..., ::2], x[..., 1::2], weight, compute)

    found, expected = (jax.tree.leaves(value_and_gradients(function, *args)) for function in (ours, library))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-4)


def test_attention_equals_jaxs():
    qkv = np.random.default_rng(0).standard_normal((3, 2, 7, 4, 8), np.float32)
    np.testing.assert_allclose(primitives.attention(*qkv, Compute()), jax.nn.dot_product_attention(*qkv), atol=1e-5)


def test_the_bfloat16_gelu_slope_is_within_rounding_of_the_exact_one():
    x = jnp.linspace(-30, 30, 6001).astype(jnp.bfloat16)
    slope = jax.grad(lambda x: primitives.gelu(x, Compute(jnp.bfloat16)).sum())(x).astype(jnp.float32)
    exact = jax.grad(lambda x: jax.nn.gelu(x, approximate=False).sum())(x.astype(jnp.float32))
    np.testing.assert_allclose(slope, exact, rtol=2**-8, atol=4e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "bound"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_attention_with_a_repeating_bias_has_the_gradients_of_jaxs(dtype, bound, platform):
    rng = np.random.default_rng(0)
    args = *rng.standard_normal((3, 6, 7, 4, 8), np.float32), rng.standard_normal((2, 4, 7, 7), np.float32)

    def library(query, key, value, bias):
        return jax.nn.dot_product_attention(query, key, value, jnp.tile(bias, (3, 1, 1, 1)))

    def ours(*args):
        return primitives.attention(*(x.astype(dtype) for x in args[:3]), Compute(dtype, platform), args[3]).astype(
            jnp.float32
        )

    found, expected = (jax.tree.leaves(value_and_gradients(function, *args)) for function in (ours, library))
    for one, other in zip(found, expected, strict=True):
        assert np.linalg.norm(one - other) < bound * np.linalg.norm(other)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("width", "offset"), [(7, 0), (96, 1000), (1024, 3)])
def test_the_bfloat16_norm_has_the_gradients_of_the_float32_one(width, offset, platform):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 3, 50, width), np.float32)
    args = 5 * x + offset, *(1 + rng.standard_normal((2, width), np.float32) / 2)

    def library(x, weight, bias):
        return jax.nn.standardize(x - offset, epsilon=1e-6) * weight + bias

    def ours(*args):
        return primitives.layer_norm(*args, 1e-6, Compute(jnp.bfloat16, platform)).astype(jnp.float32)

    # With a part along x and a constant part, which are what the norm's derivative takes out.
    (value, backward), (exact, exact_backward) = (jax.vjp(jax.jit(each), *args) for each in (ours, library))
    for one, other in zip((value, *backward(dy + x + 1)), (exact, *exact_backward(dy + x + 1)), strict=True):
        assert np.linalg.norm(one - other) < 6e-3 * np.linalg.norm(other)
