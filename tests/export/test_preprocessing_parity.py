"""Files, arrays and every export agree on which pixels are valid, and on the input that the network gets."""

import jax
import numpy as np
import pytest
import rasterio

import satjax
from benchmarks.random_model import save_random_model
from satjax.data.types import Band
from satjax.export import pytorch
from satjax.export.function import Exported
from satjax.geo.band_info import BandInfo
from satjax.geo.raster import Options
from satjax.geo.validity import compute_valid_mask
from satjax.inference.inputs import open_input
from satjax.ops.compute_config import Compute
from tests.helpers import noise, read_all, write

BANDS = [Band("red", 64, 36), Band("nir", 64, 36), Band("scl", 5, 3, categorical=True)]
NAMES = [band.name for band in BANDS]
NODATA_VALUES = [None, 0, 255, -9999, 65535, -3.4e38]


def create_model(directory, **description):
    config = satjax.load_config("segment_upernet:tiny", {"model.head": "linear", "model.input_size": 32})
    return satjax.load(save_random_model(directory, config, BANDS, (1, 2), dtype="float32", **description), "float32")


def create_pixels(nodata, size=32):
    """Returns float32 pixels with `nodata`, NaN and infinity, in one band of some pixels and in all bands of others."""
    pixels = noise(size, size, 3, dtype=np.float32)
    pixels[..., 2] %= 11
    pixels[..., 2] += 1
    pixels[:4, :4] = pixels[10:14, 5:9, 0] = np.nan if nodata is None else nodata
    pixels[20, 3, 1], pixels[21, 3, 0] = np.nan, np.inf
    return pixels


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_model(tmp_path_factory.mktemp("model"))


def read_valid_mask(model, images):
    return read_all(open_input(model.network, images, Options(prefix="--"), True, None).source.rasters[0])[1]


@pytest.mark.parametrize("nodata", NODATA_VALUES)
def test_file_array_masked_array_and_export_have_the_same_valid_pixels(model, tmp_path, monkeypatch, nodata):
    pixels = create_pixels(nodata)
    path = write(tmp_path / "a.tif", pixels, NAMES, nodata=nodata)
    expected = read_valid_mask(model, path)
    assert not expected[0, 0] and expected[10, 5] == (nodata in (0, 255))
    with rasterio.open(path) as dataset:
        masked_pixels = dataset.read(masked=True).transpose(1, 2, 0)
    np.testing.assert_array_equal(read_valid_mask(model, masked_pixels), expected)
    monkeypatch.setitem(model.network.description, "declared_nodata", nodata)
    np.testing.assert_array_equal(read_valid_mask(model, pixels), expected)
    images = Exported(model.network).preprocess_input(jax.numpy.asarray(pixels.transpose(2, 0, 1)[None]), Compute())
    np.testing.assert_array_equal(np.any(images[0], -1), expected)


def test_a_masked_value_that_is_not_nodata_invalidates_its_pixel(model):
    pixels = np.ma.masked_array(create_pixels(None))
    pixels[25, 25, 1] = np.ma.masked
    assert read_valid_mask(model, pixels)[25, 24:27].tolist() == [True, False, True]


@pytest.mark.parametrize("nodata", NODATA_VALUES)
@pytest.mark.parametrize("categorical_bands", [[], [1]])
def test_generated_pytorch_code_applies_the_same_rule(nodata, categorical_bands):
    torch = pytest.importorskip("torch")
    pixels = create_pixels(nodata)
    bands = [BandInfo("", categorical=index in categorical_bands) for index in range(3)]
    actual = eval(pytorch.format_valid_mask(nodata, bands), {"pixels": torch.tensor(pixels).permute(2, 0, 1)[None]})
    np.testing.assert_array_equal(
        actual[0], compute_valid_mask(pixels, [nodata] * 3, categorical_bands=categorical_bands)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("nodata", "window_size"), [(-9999, 48), (0, 32), (None, 32), (-3.4e38, 32)])
def test_onnx_matches_predict(tmp_path, nodata, window_size):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = create_model(tmp_path / "model", declared_nodata=nodata, crop_size=window_size)
    pixels = create_pixels(nodata, window_size)
    expected = model.predict(
        write(tmp_path / "a.tif", pixels, NAMES, nodata=nodata, step=0.2 * 0.9996), probabilities=True
    )
    model.export(tmp_path / "a.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (logits,) = session.run(None, {"pixels": pixels.transpose(2, 0, 1)[None]})
    actual = np.moveaxis(np.exp(logits[0]) / np.exp(logits[0]).sum(0), 0, -1)
    valid = np.isfinite(expected)
    np.testing.assert_allclose(actual[valid], expected[valid], atol=1e-4)
    assert '"categorical": true' in session.get_modelmeta().custom_metadata_map["satjax"]
