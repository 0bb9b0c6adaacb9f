import jax
import jax.numpy as jnp
import numpy as np
import pytest

from satjax.models.named import named_encoder
from satjax.models.patches import gsd_encoding, random_mask
from satjax.ops.compute_config import Compute

ONE = jnp.ones(1)


def test_gsd_encoding_has_the_published_values():
    code = gsd_encoding(jnp.array([[3 * 14 + 5]]), 14, 1024, jnp.array([2.5], jnp.bfloat16))[0, 0]
    assert code.dtype == jnp.float32
    expected = [-0.06632, -0.48652, 0.99780, 0.93800, 0.81445, 0.34664]
    np.testing.assert_allclose(code[np.array([0, 1, 256, 512, 513, 768])], expected, atol=1e-5)


@pytest.mark.parametrize(("size", "millions"), [("ti", 5.5), ("s", 21.6), ("b", 85.6), ("l", 303.1), ("h", 630.7)])
def test_sizes_are_the_usual_ones(size, millions):
    shapes = jax.eval_shape(
        named_encoder(f"vit-{size}/16", Compute()).init, jax.random.key(0), jnp.ones((1, 16, 16, 3)), ONE
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.fixture(scope="module")
def encode():
    model = named_encoder("vit-pico/16", Compute())
    variables = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 64, 64, 13)), ONE)
    return jax.jit(lambda *args: model.apply(variables, *args))


@pytest.mark.parametrize(("height", "width"), [(64, 96), (96, 64), (70, 100)])
def test_rectangles_keep_each_patchs_row_and_column(encode, height, width):
    images = np.random.default_rng(0).standard_normal((1, height, width, 13), np.float32)
    square, columns = np.arange(16)[None], width // 16
    same_ground = square // 4 * columns + square % 4
    np.testing.assert_allclose(encode(images, ONE, same_ground), encode(images[:, :64, :64], ONE), atol=1e-5)
    assert encode(images, ONE).shape == (1, 1 + height // 16 * columns, 32)


def test_hidden_patches_never_reach_the_encoder(encode):
    images = np.full((1, 64, 64, 13), np.nan, np.float32)
    images[:, 16:32, 32:64] = 1
    assert np.isfinite(encode(images, ONE, np.array([[6, 7]]))).all()


def test_masks_split_the_patches_and_hide_each_equally_often():
    visible, hidden = map(np.asarray, random_mask(jax.random.split(jax.random.key(0), 1000), 196, 49))
    np.testing.assert_array_equal(np.sort(np.hstack([visible, hidden])), np.tile(np.arange(196), (1000, 1)))
    assert np.abs(np.bincount(hidden.ravel()) / 1000 - 0.75).max() < 0.055
