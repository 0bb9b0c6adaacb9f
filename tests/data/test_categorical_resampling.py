"""Categorical bands keep their codes through every resize and augmentation, and other bands are unaffected."""

import dataclasses

import jax
import numpy as np
import pytest

import satjax
from satjax.data.augment import Variation, random_zoom, whole_view
from satjax.data.types import Band, blank_batch
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from tests.helpers import noise

BANDS = (Band("b04", 60, 30), Band("b03", 60, 30), Band("b02", 60, 30), Band("nir_1", 0, 1, categorical=True))
CODES = (4, 9, 64)
KEYS = jax.random.split(jax.random.key(0), 4)
ALL_VARIATIONS = Variation(0.3, True, True, photometric=0.4, speckle=5, grey=0.5, perspective=0.3)


def create_batch(size=24):
    batch = blank_batch(4, size, len(BANDS), "uint8")
    batch.pixels[:] = noise(size, size, 4)
    batch.pixels[..., 3] = np.random.default_rng(0).choice(CODES, (size, size))
    batch.valid[:], batch.weight[:] = True, 1
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_fine_tuning_augmentation_keeps_codes(platform):
    def compute_images(bands):
        compute = Compute(platform=platform)
        return jax.jit(lambda batch: whole_view(batch, bands, 17, compute, KEYS, ALL_VARIATIONS).images)(create_batch())

    images = compute_images(BANDS)
    assert set(np.unique(images[..., 3])) == set(CODES)
    if platform == "gpu":
        continuous_images = compute_images([dataclasses.replace(band, categorical=False) for band in BANDS])
        np.testing.assert_allclose(images[..., :3], continuous_images[..., :3], atol=1e-5)


def test_prediction_takes_the_nearest_pixel():
    batch = create_batch()
    images = jax.jit(lambda batch: whole_view(batch, BANDS, 8, Compute()).images)(batch)
    np.testing.assert_array_equal(images[..., 3], batch.pixels[:, 1::3, 1::3, 3])


@pytest.mark.slow
def test_pretraining_zoom_takes_the_nearest_pixel():
    batch = create_batch()
    images = jax.jit(lambda batch: random_zoom(batch, KEYS, BANDS, 10, 1.0, False, Compute()).images)(batch)
    indices = np.linspace(0, 23, 10).round().astype(int)
    np.testing.assert_array_equal(images[..., 3], batch.pixels[:, indices][:, :, indices, 3])


@pytest.mark.slow
def test_scalemae_input_keeps_codes():
    task = build_task(satjax.load_config("scalemae_5band:tiny"), BANDS, Compute())
    images = jax.jit(lambda batch: task.views(batch, KEYS).image)(create_batch())
    assert set(np.unique(images[..., 3])) == set(CODES)


@pytest.mark.slow
def test_sentinel2_bands_are_turned_gray():
    batch = create_batch()
    images = jax.jit(lambda batch: whole_view(batch, BANDS, 24, Compute(), KEYS, Variation(grey=1.0)).images)(batch)
    luminance = batch.pixels[..., :3] @ np.array([0.299, 0.587, 0.114])
    np.testing.assert_allclose(30 * images[..., :3] + 60, np.stack([luminance] * 3, -1), atol=1e-3)
