"""Real files that are easy to misread, through `satjax inspect`."""

import json

import numpy as np
import pytest

from satjax.cli.app import main
from tests.helpers import open_raster, read_all

RGB, RGBN = "red,green,blue", "red,green,blue,nir"
# File, the options that it needs, then its bands, GSD and valid share.
TABLE = [
    ("awkward/landsat8_uint16_nodata0.tif", f"--bands={RGB}", RGB, 900.3, 0.698),
    ("awkward/landsat8_lst_float32_nan.tif", "--bands=temperature", "temperature", 30.01, 0.543),
    ("awkward/landsat7_band_interleaved.tif", "", RGB, 299.9, 0.675),
    ("awkward/colorado_alpha.tif", "", RGB, 0.150, 0.887),
    ("awkward/colorado_internal_mask.tif", "", RGB, 0.150, 0.969),
    ("awkward/colorado_jpeg_ycbcr.tif", "", RGB, 0.150, 1),
    ("awkward/naip_nir_tagged_alpha.tif", "", f"{RGB},band4", 0.6, 1),
    ("awkward/naip_nir_tagged_alpha.tif", f"--bands={RGBN}", RGBN, 0.6, 1),
    ("awkward/naip_south_up.tif", f"--bands={RGBN}", RGBN, 0.6, 1),
    ("awkward/naip_bigtiff_tiled.tif", f"--bands={RGBN}", RGBN, 0.6, 1),
    ("awkward/webmercator_jpeg_mask.tif", "", RGB, (0.473, 0.471), 1),
    ("awkward/landcover_palette.tif", "--bands=class", "class", (0.918, 0.915), 0.555),
    ("awkward/dem_geographic.tif", "--bands=elevation", "elevation", (7.97, 10.28), 0.987),
    ("awkward/autzen_crs_in_feet.tif", "", RGB, 0.305, 1),
    ("awkward/umbra_sar_rotated.tif", "", "band1", 0.594, 1),
    ("awkward/sentinel2_b01_undeclared_nodata.jp2", "--bands=b01 --nodata=0", "b01", 60.01, 0.159),
    ("awkward/sentinel1_slc_complex.tif", "", "band1", (4.3, 12.5), 0.791),
    ("awkward/sentinel1_grd_gcp_only.tif", "--nodata=0", "band1", (200, 204), 0.980),
    ("awkward/all_nodata_bgrn.tif", "", "blue,green,red,nir", 3.0, 0),
    ("awkward/ucmerced_no_crs.tif", "--gsd=0.3", RGB, 0.3, 1),
    ("lidar_autzen/autzen.jpg", "--gsd=0.305", RGB, 0.305, 1),
    ("lidar_ign/ortho/rgb.tif", "", RGB, 0.2, 1),
    ("lidar_ign/ortho/irc.tif", "--bands=nir,red,green", "nir,red,green", 0.2, 1),
    ("lidar_ign/ortho/rgbn.vrt", f"--bands={RGBN}", RGBN, 0.2, 1),
]


def inspect(capsys, *args):
    assert main(["inspect", *map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("name", "options", "bands", "gsd", "valid"), TABLE)
def test_right_reading(real_data, capsys, name, options, bands, gsd, valid):
    (facts,) = inspect(capsys, real_data / name, *options.split())
    assert facts["bands"] == bands.split(",")
    np.testing.assert_allclose(facts["gsd"], np.broadcast_to(gsd, 2), rtol=0.01)
    assert facts["valid_fraction"] == pytest.approx(valid, abs=0.001)


def test_a_world_file_without_a_unit_gives_no_gsd(real_data, capsys):
    assert inspect(capsys, real_data / "lidar_autzen/autzen.jpg")[0]["gsd"] is None


def test_south_up_reads_as_its_north_up_original(real_data):
    flipped = open_raster(real_data / "awkward/naip_south_up.tif")
    original = open_raster(real_data / "naip_trees/images/long_beach_2020_7.tif")
    np.testing.assert_array_equal(flipped.read(10, 20, 50, 60)[0], read_all(original)[0][10:60, 20:80])


@pytest.mark.parametrize(("folder", "count"), [("awkward", 19), ("flair", 29), ("dubai", 45), ("sen1floods11", 1)])
def test_folders_give_their_images_and_no_masks(real_data, capsys, folder, count):
    assert len(inspect(capsys, real_data / folder)) == count


def test_a_local_crs_gives_its_unit(real_data):
    assert open_raster(real_data / "flair/train/D004_2021/Z9_UN/msk/MSK_000734.tif").gsd == pytest.approx((0.2, 0.2))
