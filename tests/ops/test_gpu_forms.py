"""The forms that XLA compiles for a GPU, run on a CPU against the forms for a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from satjax.data.augment import Variation, random_zoom, whole_view
from satjax.data.types import Band, blank_batch
from satjax.ops import convolution, linear, pooling, primitives
from satjax.ops.compute_config import Compute
from satjax.training.sharding import make_mesh

GPU = Compute(platform="gpu")
BANDS = [Band(name, 100, 50) for name in ("red", "green", "blue")]
KEYS = jax.random.split(jax.random.key(0), 16)


def create_batch():
    """Images of many sizes, with NaN in their invalid pixels."""
    rng, batch = np.random.default_rng(0), blank_batch(len(KEYS), 24, 3, "float32", classes=2)
    batch.side[:], batch.width[:] = rng.integers(2, 25, (2, len(KEYS)))
    batch.valid[:] = rng.random(batch.valid.shape) > 0.02
    batch.pixels[:] = np.where(batch.valid[..., None], rng.uniform(0, 255, batch.pixels.shape), np.nan)
    batch.weight[1:] = 1
    return batch


def assert_trees_close(actual, expected, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("size", "variation"),
    [(12, None), (7, Variation(0.3, True, True)), (31, Variation(0.5, True, True, photometric=0.2))],
)
def test_whole_view_by_taps_matches_the_matrix_form(size, variation):
    def create_view(compute):
        return jax.jit(lambda batch: whole_view(batch, BANDS, size, compute, KEYS, variation))(create_batch())

    assert_trees_close(create_view(GPU), create_view(Compute()))


def test_random_zoom_matches_the_cpu_form():
    def create_view(compute):
        return jax.jit(lambda batch: random_zoom(batch, KEYS, BANDS, 20, 0.3, True, compute))(create_batch())

    assert_trees_close(create_view(GPU), create_view(Compute()))


@pytest.mark.parametrize("size", [(6, 8), (7, 5), (1, 2)])
def test_max_pool_matches_reduce_window_in_values_and_gradients(size):
    x = np.random.default_rng(0).random((2, *size, 3), np.float32)
    padding = (0, 0), (1, 1), (1, 1), (0, 0)

    def reduce_window(x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def evaluate_form(form):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(form(x)).sum()))(x)

    assert_trees_close(
        evaluate_form(functools.partial(pooling.apply_max_pool, compute=GPU)), evaluate_form(reduce_window)
    )


def test_convolution_of_upsampled_maps_and_logits_match_the_plain_form():
    rng = np.random.default_rng(0)
    shapes = (2, 8, 6, 3), (2, 4, 3, 2), (2, 2, 2, 2), (4, 7, 3, 3), (5, 4), (5,)
    arrays = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]

    def compute_loss(compute, arrays):
        features = convolution.convolve(arrays[:3], arrays[3], (8, 6), compute)
        return jnp.sin(linear.compute_logits(features, *arrays[4:], compute)).mean()

    actual, expected = (
        jax.jit(jax.value_and_grad(functools.partial(compute_loss, compute)))(arrays)
        for compute in (GPU, Compute(plain=True))
    )
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("offset", [0, 20])
def test_one_pass_moments_match_numpy_and_ignore_padding_rows(offset):
    x = jnp.asarray(offset + np.random.default_rng(0).standard_normal((3, 9, 9, 4)), jnp.bfloat16)
    mean, variance = primitives.compute_moments(x, jnp.array([1, 0, 1]) / 162, GPU)
    counted = np.asarray(x[::2], np.float64)
    np.testing.assert_allclose(mean, counted.mean((0, 1, 2)), atol=1e-4)
    np.testing.assert_allclose(variance, counted.var((0, 1, 2)), rtol=2e-3)


@pytest.mark.parametrize("token_count", [7, 8])
def test_padding_for_cudnn_changes_no_value_or_gradient(token_count, monkeypatch):
    attend = jax.nn.dot_product_attention

    def attend_like_cudnn(query, key, value, implementation, **lengths):
        assert implementation == "cudnn" and query.shape[1] % 2 == key.shape[1] % 2 == 0
        return attend(query, key, value, **lengths)

    def evaluate_form(form):
        return jax.jit(jax.value_and_grad(lambda qkv: jnp.sin(form(*qkv)).mean()))(qkv)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_like_cudnn)
    qkv = np.random.default_rng(0).standard_normal((3, 4, token_count, 2, 8), np.float32)
    compute = Compute(platform="gpu", cudnn=True, mesh=make_mesh())
    assert_trees_close(
        evaluate_form(functools.partial(primitives.attention, compute=compute)), evaluate_form(attend), 1e-6
    )
