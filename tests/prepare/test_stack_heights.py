"""No height in a stack is invented, shifted or clipped."""

import laspy
import numpy as np
import pyproj
import pytest
import rasterio

import satjax
from benchmarks.random_model import save_random_model
from benchmarks.terrain import CRS, SOUTH, WEST, write_cloud
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.prepare import stacking
from tests.helpers import FIVE, noise, open_raster, read_all, write

pytestmark = pytest.mark.usefixtures("skip_preview_figure")

# Caspian heights exceed Baltic ones by exactly 28 m, and PROJ needs no grid to convert them.
BALTIC_CRS, CASPIAN_CRS = "EPSG:2154+5705", "EPSG:2154+5611"
TERRAIN = (100 + np.indices((40, 40)).sum(0) / 10).astype(np.float32)
HOUSE = np.pad(np.full((10, 10), 6, np.float32), 15)


def write_model(path, metres, crs=CRS, column=0, **profile):
    return write(path, metres[..., None], step=1, crs=crs, origin=(WEST + column, SOUTH + 40), **profile)


def read_metres(path):
    raster = open_raster(path)
    pixels, valid = read_all(raster)
    return np.where(valid, pixels[..., -1] * raster.bands[-1].scale, np.nan)


def stack_heights(directory, **options):
    satjax.stack(directory / "out.tif", overwrite=True, **options)
    return read_metres(directory / "out.tif")


def create_lattice(width, height, spacing=0.5):
    xs, ys = np.meshgrid(np.arange(spacing / 2, width, spacing), np.arange(spacing / 2, height, spacing))
    return xs.ravel(), ys.ravel()


def declare_crs(path, crs):
    cloud = laspy.read(path)
    cloud.header.add_crs(pyproj.CRS(crs))
    cloud.write(path)


def test_elevation_tiles_are_converted_to_one_datum_and_unit(tmp_path):
    surface = TERRAIN + HOUSE
    write_model(tmp_path / "dsm/a.tif", surface[:, :20] + 28, CASPIAN_CRS)
    with rasterio.open(write_model(tmp_path / "dsm/b.tif", surface[:, 20:] / 0.3048, BALTIC_CRS, 20), "r+") as dataset:
        dataset.units = ["ft"]
    dtm = write_model(tmp_path / "dtm.tif", TERRAIN, BALTIC_CRS)
    np.testing.assert_allclose(stack_heights(tmp_path, dsm=tmp_path / "dsm", dtm=dtm), HOUSE, atol=1e-3)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert dataset.crs.to_epsg() == 2154


@pytest.mark.parametrize(
    ("dsm_crs", "expected_name"),
    [("EPSG:2154+5773", "EGM96"), (pyproj.CRS(CRS).to_3d().to_wkt(), "ellipsoidal")],
    ids=["geoid", "ellipsoid"],
)
def test_datums_without_a_transformation_are_refused_by_name(tmp_path, dsm_crs, expected_name):
    models = {
        "dsm": write_model(tmp_path / "in/dsm.tif", TERRAIN + HOUSE + 48, dsm_crs),
        "dtm": write_model(tmp_path / "in/dtm.tif", TERRAIN, "EPSG:5698"),
    }
    for image_crs in (None, CRS):
        with pytest.raises(UserError, match=f"{expected_name}.*IGN69"):
            stack_heights(tmp_path, **models, image_crs=image_crs)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    np.testing.assert_allclose(stack_heights(tmp_path, **models, dsm_offset=-48), HOUSE, atol=1e-3)


@pytest.mark.parametrize("offset", [48, 1.5, -1.5])
def test_undeclared_offset_of_one_tile_is_refused(tmp_path, offset):
    surface = TERRAIN + HOUSE + np.random.default_rng(0).normal(0, 0.1, HOUSE.shape).astype(np.float32)
    write_model(tmp_path / "dsm/a.tif", surface[:, :20])
    write_model(tmp_path / "dsm/b.tif", surface[:, 20:] + offset, column=20)
    with pytest.raises(UserError, match=rf"b\.tif.*--dsm-offset={-offset:.1f}"):
        stack_heights(tmp_path, dsm=tmp_path / "dsm", dtm=write_model(tmp_path / "dtm.tif", TERRAIN))


def test_closed_canopy_is_not_taken_for_an_offset(tmp_path):
    canopy = np.random.default_rng(0).normal(20, 2, TERRAIN.shape).astype(np.float32)
    dsm, dtm = write_model(tmp_path / "dsm.tif", TERRAIN + canopy), write_model(tmp_path / "dtm.tif", TERRAIN)
    np.testing.assert_allclose(stack_heights(tmp_path, dsm=dsm, dtm=dtm), canopy, atol=1e-3)


def test_small_tile_on_a_level_roof_is_not_taken_for_an_offset(tmp_path):
    terrain = 100 + TERRAIN[:10, :10] / 20
    dsm, dtm = write_model(tmp_path / "dsm.tif", 0 * terrain + 115), write_model(tmp_path / "dtm.tif", terrain)
    np.testing.assert_allclose(stack_heights(tmp_path, dsm=dsm, dtm=dtm), 115 - terrain, atol=1e-3)


def test_lidar_tiles_in_two_datums_are_converted_or_refused(tmp_path):
    xs, ys = create_lattice(60, 40)
    is_roof = (np.abs(xs - 30) < 8) & (np.abs(ys - 20) < 5)
    zs = 0.3 * xs + 6 * is_roof + 28 * (xs > 30)
    paths = [
        write_cloud(tmp_path / f"in/{index}.las", xs[mask], ys[mask], zs[mask], np.where(is_roof, 6, 2)[mask])
        for index, mask in enumerate((xs < 30, xs > 30))
    ]
    options = {"lidar": tmp_path / "in", "resolution": 1}
    with pytest.raises(UserError, match=r"1\.las is offset by \+28\.0 m"):
        stack_heights(tmp_path, **options)
    declare_crs(paths[0], BALTIC_CRS)
    declare_crs(paths[1], "EPSG:5698")
    with pytest.raises(UserError, match=r"IGN69.*Baltic"):
        stack_heights(tmp_path, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    declare_crs(paths[1], CASPIAN_CRS)
    np.testing.assert_allclose(stack_heights(tmp_path, **options)[16:24, 23:37], 6, atol=0.05)


@pytest.mark.parametrize(("extreme_metres", "expected_dtype"), [(51, "uint8"), (51.3, "uint16"), (-4, "int16")])
def test_all_tiles_widen_to_hold_the_extreme_height(tmp_path, monkeypatch, extreme_metres, expected_dtype):
    monkeypatch.setattr(stacking, "_UNIT_SIDE", 32)
    expected = HOUSE.copy()
    expected[-3:, -3:] = extreme_metres
    expected[0, 0] = np.nan
    image = noise(40, 40, 3)
    inputs = {
        "images": write(tmp_path / "rgb.tif", image, FIVE[:3], step=1, crs=CRS, origin=(WEST, SOUTH + 40)),
        "dsm": write_model(tmp_path / "dsm.tif", TERRAIN + expected),
        "dtm": write_model(tmp_path / "dtm.tif", TERRAIN),
    }
    np.testing.assert_allclose(stack_heights(tmp_path, **inputs), expected, atol=0.15)
    assert satjax.stack(tmp_path / "tiles", **inputs, tile=32)["dtype"] == expected_dtype
    tiles = [[tmp_path / f"tiles/tile_{row:04}_{column:04}.tif" for column in (0, 1)] for row in (0, 1)]
    np.testing.assert_allclose(np.block([list(map(read_metres, row)) for row in tiles]), expected, atol=0.15)
    expected_type = None if expected_dtype == "uint8" else "uint8"
    for raster in map(open_raster, [tmp_path / "out.tif", *tiles[0], *tiles[1]]):
        assert (raster.dtype, raster.bands[0].value_type) == (expected_dtype, expected_type)
    np.testing.assert_equal(read_all(open_raster(tiles[0][0]))[0][1:, :, :3], image[1:32, :32])


@pytest.mark.slow
def test_model_of_8_bit_stacks_predicts_the_same_on_a_widened_one(tmp_path):
    bands = [*(Band(name, 64, 36) for name in FIVE[:3]), Band("ndsm", 10, 30, unit="m", scale=0.2)]
    config = satjax.load_config("segment_flair:tiny", {"model.head": "linear"})
    model = satjax.load(save_random_model(tmp_path / "model", config, bands, range(1, 14)))
    image = write(tmp_path / "rgb.tif", noise(40, 40, 3), FIVE[:3], step=1, crs=CRS, origin=(WEST, SOUTH + 40))
    dtm, class_maps = write_model(tmp_path / "dtm.tif", TERRAIN), []
    for corner_metres, expected_dtype in ((51, "uint8"), (51.2, "uint16")):
        surface = TERRAIN + HOUSE
        surface[0, 0] += corner_metres
        path = tmp_path / f"{expected_dtype}.tif"
        result = satjax.stack(path, image, dsm=write_model(tmp_path / "dsm.tif", surface), dtm=dtm)
        assert result["dtype"] == expected_dtype
        class_maps.append(np.asarray(model.predict(path)))
    assert np.mean(class_maps[0] == class_maps[1]) > 0.99


@pytest.mark.parametrize("resolution", [1, 10])
def test_unsurveyed_interior_of_a_ring_is_nodata(tmp_path, resolution):
    xs, ys = create_lattice(80, 80)
    is_surveyed = np.maximum(np.abs(xs - 40), np.abs(ys - 40)) > 20
    cloud = write_cloud(
        tmp_path / "a.las", xs[is_surveyed], ys[is_surveyed], 0 * xs[is_surveyed], 2 * is_surveyed[is_surveyed]
    )
    heights = stack_heights(tmp_path, lidar=cloud, resolution=resolution)
    assert np.isnan(heights[25 // resolution : -25 // resolution, 25 // resolution : -25 // resolution]).all()
    assert (heights[: 20 // resolution] == 0).all()


def test_lake_with_sparse_returns_is_0_and_a_void_on_land_is_nodata(tmp_path):
    xs, ys = create_lattice(160, 90)
    is_lake = np.hypot(xs - 45, ys - 45) < 35
    is_void = (np.hypot(xs - 125, ys - 45) < 15) | (is_lake & (np.random.default_rng(0).random(len(xs)) > 0.005))
    zs, classes = np.where(is_lake, 49.5, 50), np.where(is_lake, 9, 2)
    cloud = write_cloud(tmp_path / "a.las", xs[~is_void], ys[~is_void], zs[~is_void], classes[~is_void])
    heights = stack_heights(tmp_path, lidar=cloud, resolution=1)
    assert (heights[25:65, 25:65] == 0).all() and np.isnan(heights[37:53, 117:133]).all()


@pytest.mark.parametrize(("slope", "last_valid_column"), [(0, 45), (0.2, 27)])
def test_terrain_is_extrapolated_only_near_ground_points(tmp_path, slope, last_valid_column):
    xs, ys = create_lattice(80, 20)
    cloud = write_cloud(tmp_path / "a.las", xs, ys, slope * xs + 12 * (xs > 20), np.where(xs > 20, 5, 2))
    heights = stack_heights(tmp_path, lidar=cloud, resolution=1)
    np.testing.assert_allclose(heights[:, 21:last_valid_column], 12, atol=0.05)
    assert np.isnan(heights[:, last_valid_column + 6 :]).all()


@pytest.mark.parametrize(
    ("classes_in_second_tile", "expected_height"), [((6, 6), 12), ((5, 5), 12), ((3, 6), 12), ((5, 6), 0)]
)
def test_unclassified_points_are_decided_once_per_survey(tmp_path, classes_in_second_tile, expected_height):
    xs, ys = create_lattice(20, 20)
    is_object = (np.hypot(xs - 10, ys - 10) < 2) & (ys % 1 < 0.5)  # Every pixel also has ground points.
    for tile_index, other_classes in enumerate([(2, 2), classes_in_second_tile]):
        classes = np.select([is_object, xs < 1, xs > 19], [1, *other_classes], 2)
        write_cloud(tmp_path / f"in/{tile_index}.las", xs + 20 * tile_index, ys, 12.0 * (classes == 1), classes)
    heights = stack_heights(tmp_path, lidar=tmp_path / "in", resolution=1)
    np.testing.assert_allclose(heights[10, [10, 30]], expected_height, atol=0.01)


def test_las_1_4_classes_and_overlap_flag_follow_the_specification(tmp_path):
    xs, ys = create_lattice(100, 20)
    classes = np.array([2, 20, 21, 22, 6])[(xs // 20).astype(int)]
    classes[(xs > 80) & (np.abs(ys - 10) > 5)] = 2
    cloud = laspy.read(
        write_cloud(tmp_path / "a.las", xs, ys, np.where(classes == 6, 7.0, 3.0 * (classes > 6)), classes)
    )
    cloud.overlap = classes == 6
    cloud.write(tmp_path / "a.las")
    heights = stack_heights(tmp_path, lidar=tmp_path / "a.las", resolution=1)
    np.testing.assert_allclose(heights[10, 10::20], [0, 0, 0, np.nan, 7], atol=0.01)
