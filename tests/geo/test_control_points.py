"""Files that are georeferenced by ground control points (GCPs) or RPCs only."""

import numpy as np
import pytest
import shapely
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from satjax.errors import UserError
from satjax.geo.footprints import Footprints, check_located, get_center_coordinates, shared_ground
from satjax.geo.splits import Rules, divide
from tests.geo.test_masks import codes_of, write_shapes
from tests.helpers import noise, open_raster, write

SIZE = 64
STEP = 1e-4


def write_with_gcps(path, west, pixels=None):
    points = [
        GroundControlPoint(row, column, (west + column * STEP + 180) % 360 - 180, 45 - row * STEP)
        for row in (0, SIZE / 2, SIZE)
        for column in (0, SIZE / 2, SIZE)
    ]
    return write(path, noise(SIZE, SIZE, 1) if pixels is None else pixels, crs="EPSG:4326", transform=None, gcps=points)


def write_with_rpcs(path, west):
    half_extent = SIZE * STEP / 2
    constant, longitude_term, latitude_term = np.eye(3, 20)
    rpcs = RPC(
        height_off=0,
        height_scale=100,
        lat_off=45 - half_extent,
        lat_scale=half_extent,
        long_off=(west + half_extent + 180) % 360 - 180,
        long_scale=half_extent,
        line_off=SIZE / 2 - 0.5,
        line_scale=SIZE / 2,
        samp_off=SIZE / 2 - 0.5,
        samp_scale=SIZE / 2,
        line_num_coeff=(-latitude_term).tolist(),
        line_den_coeff=constant.tolist(),
        samp_num_coeff=longitude_term.tolist(),
        samp_den_coeff=constant.tolist(),
    )
    return write(path, noise(SIZE, SIZE, 1), crs=None, transform=None, rpcs=rpcs)


def write_with_transform(path, west, pixels=None):
    pixels = noise(SIZE, SIZE, 1) if pixels is None else pixels
    return write(path, pixels, crs="EPSG:4326", step=STEP, origin=(west, 45))


@pytest.mark.parametrize("west", [10, 179.998])
@pytest.mark.parametrize("write_image", [write_with_gcps, write_with_rpcs])
def test_footprints_overlap_where_the_ground_does(tmp_path, west, write_image):
    raster = open_raster(write_image(tmp_path / "image.tif", west))
    others = [
        open_raster(write_other(tmp_path / f"{write_other.__name__}_{shift}.tif", west + shift * STEP))
        for write_other in (write_with_gcps, write_with_rpcs, write_with_transform)
        for shift in (SIZE - 2, SIZE)
    ]
    assert sorted(shared_ground([raster], others)[1]) == [0, 2, 4]
    assert not shared_ground([raster.part(0, 0, SIZE, SIZE // 2)], others).size
    expected_center = (west + 48 * STEP + 180) % 360 - 180, 45 - 16 * STEP
    np.testing.assert_allclose(get_center_coordinates([raster.part(0, 32, 32, 32)]), [expected_center], atol=STEP / 10)
    check_located([raster, *others])


def test_a_scene_is_split_into_separate_blocks(real_data):
    scene = open_raster(real_data / "awkward/sentinel1_grd_gcp_only.tif")
    splits = divide(
        [scene],
        lambda pieces: np.array([[piece.header.height * piece.header.width] for piece in pieces]),
        Rules((0.6, 0.2, 0.2), tile=128),
    )
    assert splits.method == "by spatial blocks"
    train, *held_out = (
        shapely.union_all([shapely.box(*p.corner, *np.add(p.corner, (p.header.height, p.header.width))) for p in part])
        for part in splits.parts
    )
    assert train.distance(shapely.union_all(held_out)) > 0.9 * splits.buffer / scene.mean_gsd


def test_files_that_cannot_be_located_are_refused_by_name(tmp_path):
    located = open_raster(write_with_gcps(tmp_path / "located.tif", 10))
    plain = open_raster(write(tmp_path / "plain.tif", noise(8, 8, 1), crs=None, transform=None))
    without_crs = open_raster(write(tmp_path / "local.tif", noise(8, 8, 1), crs=None))
    points = [GroundControlPoint(index, index, 10 + index, 45) for index in range(3)]
    collinear = open_raster(write(tmp_path / "line.tif", noise(8, 8, 1), crs="EPSG:4326", transform=None, gcps=points))
    assert Footprints.of([located, plain, without_crs, collinear]).placed.tolist() == [True, False, False, False]
    check_located([without_crs, without_crs])
    for rasters, message in [
        ([plain, plain], r"plain\.tif has no georeferencing"),
        ([located, collinear], r"line\.tif has no georeferencing"),
        ([located, without_crs], r"local\.tif has no CRS"),
    ]:
        with pytest.raises(UserError, match=message):
            check_located(rasters)


def test_labels_must_be_on_the_pixels_of_the_image(tmp_path):
    image = write_with_gcps(tmp_path / "images/a.tif", 10)
    mask_path = tmp_path / "masks/a.tif"
    mask = noise(SIZE, SIZE, 1) % 3 + 1
    write(mask_path, mask, crs=None, transform=None)
    np.testing.assert_equal(codes_of(tmp_path), [mask[..., 0]])
    write_with_gcps(mask_path, 10, mask)
    np.testing.assert_equal(codes_of(tmp_path), [mask[..., 0]])
    for write_mask in (write_with_gcps, write_with_transform):
        write_mask(mask_path, 10.002, mask)
        with pytest.raises(UserError, match="georeferenced differently"):
            codes_of(tmp_path)
    polygons = write_shapes(tmp_path / "labels.gpkg", [shapely.box(10, 44, 11, 45)], "EPSG:4326", code=[1])
    with pytest.raises(UserError, match=r"only control points or RPCs.*gdalwarp"):
        codes_of(image, polygons)
