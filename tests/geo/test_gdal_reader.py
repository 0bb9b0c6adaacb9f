import sys

import numpy as np
import pytest
import rasterio
from rasterio.windows import Window

from satjax.errors import UserError
from satjax.geo import gdal_reader
from tests.helpers import noise, open_raster, read_all, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other platforms may not expose GDAL's symbols")

PROFILES = {
    "uncompressed": {},
    "band_interleaved": {"interleave": "band"},
    "big_endian": {"endianness": "big"},
    "deflate_tiled": {"compress": "deflate", "predictor": 2, "tiled": True, "blockxsize": 16, "blockysize": 16},
}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "uint32", "int32", "float32", "float64"])
@pytest.mark.parametrize("profile", PROFILES)
def test_window_and_mask_equal_rasterio_without_opening_through_it(tmp_path, monkeypatch, dtype, profile):
    path = write(tmp_path / "é.tif", noise(50, 70, 3, dtype=dtype), **PROFILES[profile])
    window = Window(col_off=9, row_off=5, width=40, height=30)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(noise(50, 70, 1)[..., 0] > 60)
    with rasterio.open(path) as dataset:
        expected_pixels = dataset.read(window=window).transpose(1, 2, 0)
        expected_valid = dataset.read_masks(1, window=window) > 0
    raster = open_raster(path)
    monkeypatch.delattr(rasterio, "open")
    pixels, valid = raster.read(5, 9, 30, 40)
    np.testing.assert_array_equal(pixels, expected_pixels, strict=True)
    np.testing.assert_array_equal(valid, expected_valid, strict=True)


def test_rasterio_reads_when_the_api_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr(gdal_reader, "_load_gdal_api", lambda: None)
    raster = open_raster(write(tmp_path / "a.tif", noise(20, 20, 3)))
    np.testing.assert_array_equal(read_all(raster)[0], noise(20, 20, 3))


@pytest.mark.parametrize("remaining_bytes", [4, 20_000])
def test_truncated_file_raises_user_error_and_prints_nothing(tmp_path, capfd, remaining_bytes):
    path = write(tmp_path / "a.tif", noise(200, 200, 3), compress="deflate")
    raster = open_raster(path)
    read_all(raster)
    path.write_bytes(path.read_bytes()[:remaining_bytes])
    capfd.readouterr()
    with pytest.raises(UserError, match=r"Cannot read .*a\.tif|a\.tif is truncated"):
        read_all(raster)
    assert not capfd.readouterr().err
