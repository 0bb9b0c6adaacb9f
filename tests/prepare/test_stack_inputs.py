"""Each input of a stack keeps its own nodata value, unit and product."""

import numpy as np
import pytest
import rasterio

import satjax
from benchmarks.terrain import CRS, SOUTH, WEST, write_cloud
from satjax.errors import UserError
from satjax.geo.clouds import Given
from satjax.prepare.inputs import open_clouds
from satjax.prepare.product_files import pair_products
from tests.helpers import FIVE, noise, write
from tests.prepare.test_stack_bands import read_pixels
from tests.prepare.test_stack_heights import HOUSE, TERRAIN, create_lattice, declare_crs, stack_heights, write_model

pytestmark = pytest.mark.usefixtures("skip_preview_figure")

CORNER, HOLE = np.s_[:10, :10], np.s_[31:33, 31:33]


def replace_values(pixels, window, value):
    result = pixels.copy()
    result[window] = value
    return result


def write_image(path, pixels, names):
    return write(path, pixels, names, step=1, crs=CRS, origin=(WEST, SOUTH + 40))


def declare_units(path, *units):
    with rasterio.open(path, "r+") as dataset:
        dataset.units = units
    return path


@pytest.fixture
def image_with_collar(tmp_path):
    return write_image(tmp_path / "rgb.tif", replace_values(noise(40, 40, 3) | 1, CORNER, 0), FIVE[:3])


def test_nodata_of_one_input_does_not_answer_for_another(tmp_path, image_with_collar):
    temperature = replace_values(TERRAIN, HOLE, -9999)[..., None]
    images = [image_with_collar, write_image(tmp_path / "lst.tif", temperature, ["lst"])]
    with pytest.raises(UserError, match=r"--image \S+lst.tif:nodata=-9999"):
        satjax.stack(tmp_path / "out.tif", images, nodata=0)
    with pytest.raises(UserError, match=r"--image \S+rgb.tif:nodata=0"):
        satjax.stack(tmp_path / "out.tif", images, nodata=-9999)
    satjax.stack(tmp_path / "out.tif", [f"{images[0]}:red,green,blue:nodata=0", images[1]], nodata=-9999)
    expected = replace_values(replace_values(TERRAIN, HOLE, np.nan), CORNER, np.nan)
    np.testing.assert_equal(read_pixels(tmp_path / "out.tif")[..., 3], expected)


def test_shared_nodata_keeps_code_0_and_sea_level(tmp_path, image_with_collar):
    codes = (HOUSE > 0).astype(np.uint8)
    terrain = replace_values(TERRAIN - 99, np.s_[35, 35], 0)
    models = {
        "dsm": write_model(tmp_path / "dsm.tif", terrain + HOUSE),
        "dtm": write_model(tmp_path / "dtm.tif", terrain),
    }
    images = [image_with_collar, write_image(tmp_path / "clouds.tif", codes[..., None], ["cloud_mask"])]
    heights = stack_heights(tmp_path, images=images, **models, nodata=0)
    np.testing.assert_allclose(heights, replace_values(HOUSE, CORNER, np.nan), atol=0.01)


@pytest.mark.parametrize(("fill_value", "nodata"), [(-9999, np.nan), (-999, None), (9999, None), (3.4e38, -32768)])
def test_fill_values_in_both_elevation_models_are_masked(tmp_path, fill_value, nodata):
    models = {
        name: write_model(tmp_path / f"{name}.tif", replace_values(metres, HOLE, fill_value), nodata=nodata)
        for name, metres in (("dsm", TERRAIN + HOUSE), ("dtm", TERRAIN))
    }
    np.testing.assert_allclose(stack_heights(tmp_path, **models), replace_values(HOUSE, HOLE, np.nan), atol=1e-3)


@pytest.mark.parametrize("name", ["dsm", "dtm"])
def test_hole_of_zeros_is_refused_until_declared(tmp_path, name):
    arrays = {"dsm": TERRAIN + HOUSE, "dtm": TERRAIN}
    arrays[name] = replace_values(arrays[name], HOLE, 0)
    models = {key: write_model(tmp_path / f"{key}.tif", metres, nodata=-9999) for key, metres in arrays.items()}
    with pytest.raises(UserError, match=rf"--{name} \S+{name}.tif:nodata=0"):
        stack_heights(tmp_path, **models)
    heights = stack_heights(tmp_path, **models | {name: f"{models[name]}:nodata=0"})
    np.testing.assert_allclose(heights, replace_values(HOUSE, HOLE, np.nan), atol=1e-3)


def test_sea_below_a_cliff_and_a_bridge_is_valid(tmp_path):
    terrain = replace_values(TERRAIN, np.s_[:, :12], 0)
    expected = replace_values(HOUSE, np.s_[3:5, :12], 100)
    dsm = write_model(tmp_path / "dsm.tif", terrain + expected, nodata=-9999)
    dtm = write_model(tmp_path / "dtm.tif", terrain, nodata=-9999)
    np.testing.assert_allclose(stack_heights(tmp_path, dsm=dsm, dtm=dtm), expected, atol=1e-3)


@pytest.mark.parametrize(("dsm_unit", "dtm_metres_per_unit"), [("", 1), ("m", 0.3048)])
def test_z_unit_overrides_declared_units_only_if_all_are_declared(tmp_path, dsm_unit, dtm_metres_per_unit):
    dsm = declare_units(write_model(tmp_path / "dsm.tif", (TERRAIN + HOUSE) / 0.3048), dsm_unit)
    dtm = declare_units(write_model(tmp_path / "dtm.tif", TERRAIN / dtm_metres_per_unit), "m")
    np.testing.assert_allclose(stack_heights(tmp_path, dsm=dsm, dtm=dtm, z_unit="ft"), HOUSE, atol=1e-3)


def test_z_unit_keeps_the_unit_that_one_cloud_declares(tmp_path):
    xs, ys = create_lattice(2, 2)
    paths = [str(write_cloud(tmp_path / f"{name}.las", xs, ys, 0 * xs, np.full(len(xs), 2))) for name in "ab"]
    declare_crs(paths[0], "EPSG:5698")
    assert [cloud.z_factor for cloud in open_clouds(paths, Given(z_unit="ft"), {})] == [1, 0.3048]
    assert [cloud.z_factor for cloud in open_clouds(paths[:1], Given(z_unit="ft"), {})] == [0.3048]


def test_unclassified_object_without_ground_below_keeps_its_height(tmp_path):
    xs, ys = create_lattice(30, 30)
    is_tank = np.maximum(np.abs(xs - 15), np.abs(ys - 15)) < 3
    classes = np.select([is_tank, xs < 1, xs > 29], [1, 5, 6], 2)
    cloud = write_cloud(tmp_path / "a.las", xs, ys, 25.0 * is_tank, classes)
    heights = stack_heights(tmp_path, lidar=cloud, resolution=1)
    np.testing.assert_allclose(heights, np.pad(np.full((6, 6), 25), 12), atol=0.01)


def test_each_date_gets_its_own_quality_band(tmp_path):
    for code, year in enumerate((2021, 2023), 4):
        for band, step in (("B04", 10), ("B08", 10), ("SCL", 20)):
            pixels = np.full((80 // step, 80 // step, 1), code, np.uint8)
            write(tmp_path / f"in/{year}/R{step}m/T_{year}_{band}_{step}m.tif", pixels, step=step)
            write(tmp_path / f"masks/{year}.tif", pixels, step=step)
    for images in ([f"{tmp_path}/in:b04,scl"], [f"{tmp_path}/in:b04", f"{tmp_path}/in/**/*SCL*:scl"]):
        satjax.stack(tmp_path / "out", images, overwrite=True)
        assert [np.unique(read_pixels(path)).tolist() for path in sorted((tmp_path / "out").iterdir())] == [[4], [5]]
    with pytest.raises(UserError, match="one date at a time"):
        satjax.stack(tmp_path / "other", [tmp_path / "in", f"{tmp_path}/masks:cloud_mask"])


@pytest.mark.parametrize(
    ("paths", "leader_paths", "expected"),
    [
        (["1_2/B08.tif", "2_1/B08.tif"], ["1_2/B04.tif", "2_1/B04.tif"], [[0], [1]]),
        (["a_QA_PIXEL.TIF", "a_2_QA_PIXEL.TIF"], ["a_SR_B4.TIF", "a_2_SR_B4.TIF"], [[0], [1]]),
        (["a/B08.tif", "c/B08.tif"], ["a/B04.tif", "c/d/B04.tif"], [[0], [1]]),
        (["a/B08.tif", "a2/B08.tif"], ["a/B04.tif"], [[0], []]),
        (["a/s1-vv-001.tif", "b/s1-vv-001.tif"], ["a/s1-vh-002.tif", "b/s1-vh-002.tif"], [[0], [1]]),
        (["terrain/0.tif"], ["a/B04.tif", "b/B04.tif"], [[0, 1]]),
    ],
)
def test_overlapping_files_are_paired_by_product(paths, leader_paths, expected):
    overlaps = dict.fromkeys(range(len(paths)), range(len(leader_paths)))
    assert list(pair_products(paths, leader_paths, overlaps, is_same_input=True).values()) == expected


@pytest.mark.parametrize("name", ["tile_0_1.tif", "tile_0000_0001.tif"])
def test_overwrite_keeps_tiles_that_stack_did_not_write(tmp_path, image_with_collar, name):
    path = write(tmp_path / "out" / name, noise(4, 4, 3))
    with pytest.raises(UserError, match="something other"):
        satjax.stack(tmp_path / "out", image_with_collar, nodata=0, overwrite=True)
    assert path.exists()


def test_sar_refuses_bands_that_declare_other_units(tmp_path):
    path = write(tmp_path / "a.tif", np.full((16, 16, 2), (12, 38), np.float32), ["vv", "lia"])
    declare_units(path, "dB", "degrees")
    with pytest.raises(UserError, match="vv is in dB, but --units is power"):
        satjax.sar(path, tmp_path / "out.tif", "power")
    with pytest.raises(UserError, match="lia holds angles"):
        satjax.sar(path, tmp_path / "out.tif", "db")
    satjax.sar(path, tmp_path / "out.tif", "db", bands="vv,-", filter="none")
    np.testing.assert_allclose(read_pixels(tmp_path / "out.tif"), 12, atol=1e-3)


@pytest.mark.parametrize("stored_value", [-9992, -10000])
def test_half_float_fill_value_is_refused_until_declared(tmp_path, stored_value):
    pixels = replace_values(np.full((200, 200, 1), -12, np.float32), np.s_[0, 0], stored_value)
    path = write(tmp_path / "a.tif", pixels, ["vv"], nbits=16)
    with pytest.raises(UserError, match="--nodata="):
        satjax.stack(tmp_path / "out.tif", path)
    with pytest.raises(UserError, match="--nodata="):
        satjax.sar(path, tmp_path / "out.tif", "db", filter="none")
    satjax.stack(tmp_path / "out.tif", path, nodata=-9999)
    np.testing.assert_equal(read_pixels(tmp_path / "out.tif"), replace_values(pixels, np.s_[0, 0], np.nan))
