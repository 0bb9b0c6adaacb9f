"""COGs and tiles read back equal in GDAL and libtiff, at a cost that follows their valid pixels."""

import itertools

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rio_cogeo.cogeo import cog_validate

from satjax import storage
from satjax.errors import UserError
from satjax.geo import cog, cog_format, pyramid, raster_writer
from satjax.geo.band_info import BandInfo, read_band_info
from satjax.geo.pyramid import StoredBlock
from satjax.geo.raster_writer import Layer, write_cog, write_tile
from tests.helpers import noise, open_raster, write
from tests.support.file_size_limit import check_write_failures, read_tree

GEOREFERENCE = {"crs": CRS.from_epsg(2154), "transform": rasterio.Affine(1, 0, 700_000, 0, -1, 6_600_000)}


@pytest.fixture
def small_tiles(monkeypatch):
    """Use tiles of 128 pixels, so that small rasters have overviews."""
    monkeypatch.setattr(raster_writer, "_MAX_TILE_BYTES", 0)


def create_block(top, left, values):
    return StoredBlock(top, left, *values.shape[1:], lambda: values)


def write_array(layer, pixels, valid, block_size=96, georeference=GEOREFERENCE):
    values = cog.with_validity(pixels, valid, layer)
    blocks = [
        create_block(top, left, values[:, top : top + block_size, left : left + block_size])
        for top, left in itertools.product(*(range(0, size, block_size) for size in valid.shape))
        if valid[top : top + block_size, left : left + block_size].any()
    ]
    write_cog(layer, blocks, {"height": valid.shape[0], "width": valid.shape[1], **georeference}, 2)


@pytest.mark.parametrize(
    ("seed", "dtype", "nodata", "band_count"),
    [
        (0, "uint8", None, 5),
        (1, "uint8", 255, 1),
        (2, "uint16", None, 2),
        (3, "int16", -9999, 3),
        (4, "int32", -(2**31), 1),
        (5, "float32", np.nan, 3),
        (6, "float64", np.nan, 1),
    ],
)
def test_cog_equals_what_gdal_writes(tmp_path, small_tiles, seed, dtype, nodata, band_count):
    generator = np.random.default_rng(seed)
    height, width = generator.integers(260, 420, 2).tolist()
    pixels = generator.uniform(0, 250, (band_count, height, width)).astype(dtype)
    valid = generator.random((height, width)) > 0.1
    valid[:200, 96:] = False
    bands = tuple(BandInfo(f"band_{index}", unit="m", scale=0.2, offset=-index) for index in range(band_count))
    layer = Layer(tmp_path / "actual.tif", dtype, nodata, bands, tags={"SOURCE": "é < 1"}, overviews="average")
    write_array(layer, pixels, valid, int(generator.integers(40, 300)))

    assert cog_validate(layer.path, strict=True) == (True, [], [])
    with rasterio.open(layer.path) as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (read_band_info(dataset), dataset.tags()["SOURCE"]) == (bands, "é < 1")
        assert {"crs": dataset.crs, "transform": dataset.transform} == GEOREFERENCE
        np.testing.assert_array_equal(dataset.read()[:, valid], pixels[:, valid])
        np.testing.assert_array_equal(dataset.dataset_mask() > 0, valid)
    options = {"blocksize": 128, "overviews": "ignore_existing", "resampling": "average"}
    rasterio.shutil.copy(layer.path, tmp_path / "expected.tif", driver="COG", **options)
    with (
        rasterio.open(layer.path, overview_level=0) as actual_dataset,
        rasterio.open(tmp_path / "expected.tif", overview_level=0) as expected_dataset,
    ):
        actual, expected = actual_dataset.read(masked=True), expected_dataset.read(masked=True)
    assert np.mean(actual.mask != expected.mask) < 1e-3
    assert np.abs(actual.astype(float) - expected).max() <= 1


def test_overviews_of_a_categorical_band_hold_only_its_codes(tmp_path, small_tiles):
    codes = np.random.default_rng(0).choice(np.array([4, 8, 200], np.uint8), (2, 301, 299))
    bands = [BandInfo("red"), BandInfo("scl", categorical=True)]
    write_array(Layer(tmp_path / "stack.tif", "uint8", None, bands, overviews="average"), codes, codes[0] > 4)
    with rasterio.open(tmp_path / "stack.tif", overview_level=1) as dataset:
        assert set(dataset.read(2, masked=True).compressed()) == {4, 8, 200}


@pytest.mark.parametrize("max_empty_tile_bytes", [0, 2**23])
def test_libtiff_reads_a_map_with_empty_tiles(tmp_path, small_tiles, monkeypatch, max_empty_tile_bytes):
    monkeypatch.setattr(cog_format, "_MAX_EMPTY_TILE_BYTES", max_empty_tile_bytes)
    codes = np.ones((1, 700, 900), np.uint8)
    valid = np.zeros(codes.shape[1:], bool)
    valid[300:340, 500:520] = True
    layer = Layer(tmp_path / "map.tif", "uint8", 255, [BandInfo("class")], classes={1: ("tree", "#00ff00")})
    write_array(layer, codes, valid)
    assert cog_validate(layer.path, strict=True)[0]
    with Image.open(layer.path) as image, rasterio.open(layer.path) as dataset:
        np.testing.assert_array_equal(image, np.where(valid, 1, 255))
        np.testing.assert_array_equal(dataset.read(1), np.where(valid, 1, 255))


def test_cost_of_far_apart_blocks_follows_their_pixels(tmp_path, monkeypatch):
    encoded_tiles = []
    monkeypatch.setattr(pyramid, "encode_tile", lambda *args: encoded_tiles.append(1) or cog_format.encode_tile(*args))
    values = np.concatenate([np.full((1, 64, 64), 77, np.uint8), np.ones((1, 64, 64), np.uint8)])
    layer = Layer(tmp_path / "stack.tif", "uint8", None, [BandInfo("red")], overviews="average")
    blocks = [create_block(offset, offset, values) for offset in (0, 100_000)]
    write_cog(layer, blocks, {"height": 100_064, "width": 100_064, **GEOREFERENCE}, 2)
    assert len(encoded_tiles) < 25 and layer.path.stat().st_size < 1e6
    assert cog_validate(layer.path, strict=True)[0]
    with rasterio.open(layer.path) as dataset:
        corner = dataset.read(1, window=((99_000, 100_064), (99_000, 100_064)), masked=True)
        thumbnail = dataset.read(1, out_shape=(390, 390), masked=True, resampling=Resampling.nearest)
    assert corner.count() == 64 * 64 and set(corner.compressed()) == {77}
    assert thumbnail.count() == 2 and thumbnail[0, 0] == thumbnail[-1, -1] == 77


def test_bigtiff_reads_back_equal(tmp_path, small_tiles, monkeypatch):
    monkeypatch.setattr(cog_format, "_MAX_CLASSIC_TIFF_BYTES", 0)
    pixels = noise(200, 300, 1).transpose(2, 0, 1)
    write_array(Layer(tmp_path / "large.tif", "uint8", None, [BandInfo("red")]), pixels, pixels[0] > 9)
    assert (tmp_path / "large.tif").read_bytes().startswith(b"II+")
    assert cog_validate(tmp_path / "large.tif", strict=True)[0]
    with rasterio.open(tmp_path / "large.tif") as dataset:
        np.testing.assert_array_equal(dataset.read(masked=True).filled(1), np.where(pixels > 9, pixels, 1))


def test_control_points_and_a_crs_without_geotiff_keys_are_kept(tmp_path):
    pixels = np.ones((1, 8, 8), np.uint8)
    layer = Layer(tmp_path / "map.tif", "uint8", 0, [BandInfo("class")], classes={1: ("tree", "#00ff00")})
    points = [GroundControlPoint(row, column, 5.0 + column, 45.0 - row) for row, column in ((0, 0), (0, 8), (8, 0))]
    write_array(layer, pixels, pixels[0] > 0, georeference={"gcps": points, "crs": CRS.from_epsg(4326)})
    with rasterio.open(layer.path) as dataset:
        assert [(point.x, point.y) for point in dataset.gcps[0]] == [(5, 45), (13, 45), (5, 37)]
    rotated_pole = CRS.from_proj4("+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39 +lon_0=18 +datum=WGS84")
    write_array(layer, pixels, pixels[0] > 0, georeference=GEOREFERENCE | {"crs": rotated_pole})
    with rasterio.open(layer.path) as dataset:
        assert dataset.crs == rotated_pole


@pytest.mark.parametrize("is_cog", [False, True])
def test_raster_write_failure(tmp_path, small_tiles, capsys, is_cog):
    place = open_raster(write(tmp_path / "input.tif", noise(8, 8, 1))).header.place

    def write_raster(directory, version):
        pixels = noise(140, 130, 1, version).transpose(2, 0, 1)
        layer = Layer(directory / "raster.tif", "uint8", None, [BandInfo("red")])
        if is_cog:
            with storage.publish_outputs([layer.path], True) as staging_directory:
                write_array(layer._replace(path=staging_directory / "raster.tif"), pixels, pixels[0] > 9)
        else:
            write_tile(layer, cog.with_validity(pixels, pixels[0] > 9, layer), place)

    check_write_failures(write_raster, tmp_path / "outputs", 24)


def test_refusal_removes_the_finished_strips(tmp_path):
    with pytest.raises(UserError), cog.resumable(tmp_path / "new/map.tif", "job") as store:
        store.keep("first", [cog.Block(0, 0, [np.ones((1, 8, 8), np.uint8)])])
        raise UserError("The second strip cannot be read.")
    assert not read_tree(tmp_path)
