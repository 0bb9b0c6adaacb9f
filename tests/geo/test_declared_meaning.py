"""A raster is read as it, its sidecars, its product and the other files of its data set declare."""

import os
import shutil

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from satjax.data.opening import open_rasters
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, is_categorical_name, read_band_info, write_band_info
from satjax.geo.bands import parse_bands
from satjax.geo.common_names import get_common_names
from satjax.geo.inspection import describe
from satjax.geo.raster import Options
from satjax.geo.validity import compute_valid_mask
from satjax.geo.vrt_windows import create_image_vrt
from tests.helpers import noise, open_raster, read_all, write

RGBA = ("red", "green", "blue", "alpha")
band_infos = st.builds(
    BandInfo,
    st.from_regex(r"[a-z][a-z0-9_é<&]{0,8}", fullmatch=True),
    unit=st.sampled_from([None, "m", "dB", "us survey foot"]),
    scale=st.sampled_from([1.0, 0.2, 2.75e-5, 1 / 257]),
    offset=st.sampled_from([0.0, -0.1, 149.0]),
    categorical=st.booleans(),
    value_type=st.sampled_from([None, "uint8"]),
)


@given(st.lists(band_infos, min_size=1, max_size=4))
def test_band_info_reads_back_from_a_geotiff(bands):
    with rasterio.MemoryFile() as memory_file:
        with memory_file.open(driver="GTiff", width=1, height=1, count=len(bands), dtype="uint16") as dataset:
            write_band_info(dataset, bands)
        with memory_file.open() as dataset:
            assert list(read_band_info(dataset)) == bands


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NDSM@0.2m", BandInfo("ndsm", unit="m", scale=0.2)),
        ("ndsm @ us-ft", BandInfo("ndsm", unit="us-ft")),
        ("red@1e-4-0.1", BandInfo("red", scale=1e-4, offset=-0.1)),
        ("vv@0.25 dB -40", BandInfo("vv", unit="dB", scale=0.25, offset=-40)),
        ("red@1", BandInfo("red", unit="1")),
        ("crop@Categorical", BandInfo("crop", categorical=True)),
    ],
)
def test_declarations_are_parsed(text, expected):
    assert parse_bands(text, "--bands") == (expected,)


@pytest.mark.parametrize("text", ["ndsm@", "ndsm@0", "ndsm@0.2.1", "ndsm@m0.2"])
def test_malformed_declarations_are_refused(text):
    with pytest.raises(UserError, match="--bands has"):
        parse_bands(text, "--bands")


def test_quality_bands_are_categorical_by_name():
    names = ["SCL", "qa_pixel", "pixel_qa", "Fmask", "QA60", "BQA", "sr_qa_aerosol", "qc_500m", "cloud_mask", "udm2"]
    assert all(map(is_categorical_name, names))
    assert not any(map(is_categorical_name, ["red", "aqua", "ndsm", "cloud_probability", "sclerophyll", "st_b10"]))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("b04,b03,b02,b08,b11", "red,green,blue,nir,b11"),
        ("b01,b02,b8a", "b01,blue,b8a"),
        ("b2,b3,b4,b8a", "blue,green,red,b8a"),
        ("red,b04,b03", "red,b04,green"),
        *((names, names) for names in ("b01,b02,b03,b04,b05,b07", "b2,b3,b4", "b02,b04,b37")),  # Other sensors.
    ],
)
def test_only_sentinel2_bands_get_common_names(names, expected):
    assert ",".join(get_common_names(names.split(","))) == expected


def write_four_bands(path, fourth_band):
    pixels = noise(32, 32, 4)
    pixels[..., 3] = fourth_band
    return write(path, pixels, colours=RGBA, photometric="rgb")


@pytest.mark.parametrize("nir", [0, 255, np.indices((32, 32))[0] > 3], ids=["water", "snow", "dark water"])
def test_uniform_nir_is_data_beside_tiles_whose_fourth_band_is_data(tmp_path, nir):
    write_four_bands(tmp_path / "a.tif", nir)
    write_four_bands(tmp_path / "b.tif", noise(32, 32, 1)[..., 0])
    for raster in open_rasters(str(tmp_path), Options()):
        pixels, valid = read_all(raster)
        assert pixels.shape[-1] == 4 and valid.all()


def test_a_transparent_tile_is_invalid_beside_tiles_with_transparency(tmp_path):
    write_four_bands(tmp_path / "a.tif", 0)
    write_four_bands(tmp_path / "b.tif", 255 * (np.indices((32, 32))[0] >= 8))
    assert [read_all(raster)[1].mean() for raster in open_rasters(str(tmp_path), Options())] == [0, 0.75]


@pytest.mark.parametrize(
    ("dtype", "opaque_value", "options"), [("int16", 32767, {}), ("uint16", 4095, {"nbits": 12}), ("float32", 255, {})]
)
def test_alpha_has_the_maximum_of_its_bit_depth(tmp_path, dtype, opaque_value, options):
    pixels = noise(32, 32, 4, dtype=dtype)
    pixels[..., 3] = opaque_value * (np.indices((32, 32))[1] >= 8)
    actual, valid = read_all(open_raster(write(tmp_path / "a.tif", pixels, colours=RGBA, photometric="rgb", **options)))
    assert np.array_equal(actual, pixels[..., :3]) and np.array_equal(valid, pixels[..., 3] > 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    blocks = noise(2, 3, 1).repeat(3, 2).repeat(16, 0).repeat(16, 1)
    Image.fromarray(blocks).save(
        path, exif=exif, **{"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    )
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    raster = open_raster(path)
    for keep_in_memory in (False, True):
        raster.keep_in_memory = keep_in_memory
        np.testing.assert_allclose(read_all(raster)[0], expected, atol=2)
        np.testing.assert_allclose(raster.read(3, 5, 20, 14)[0], expected[3:23, 5:19], atol=2)
        np.testing.assert_allclose(raster.read(0, 0, 32, 16, (2, 1))[0], expected[8:32:16, 8:9], atol=2)


def test_half_floats_keep_their_values_and_their_rounded_nodata(tmp_path):
    pixels = noise(8, 8, 1, dtype="float32") / 4
    pixels[0] = -9999
    actual, valid = read_all(open_raster(write(tmp_path / "a.tif", pixels, nbits=16, nodata=-9999)))
    assert actual.dtype == np.float32 and np.array_equal(actual[1:], pixels[1:])
    assert not valid[0].any() and valid[1:].all()


def test_netcdf_variables_are_bands_and_can_be_opened_alone(tmp_path):
    pixels = noise(8, 12, 2, dtype="int16")
    with rasterio.open(write(tmp_path / "a.tif", pixels, nodata=-1), "r+") as dataset:
        dataset.scales = 0.5, 2
        for band_index in (1, 2):  # GDAL appends the band's index.
            dataset.update_tags(band_index, NETCDF_VARNAME="swir")
    rasterio.shutil.copy(tmp_path / "a.tif", tmp_path / "a.nc", driver="netCDF")
    raster = open_raster(tmp_path / "a.nc")
    assert raster.bands == (BandInfo("swir1", scale=0.5), BandInfo("swir2", scale=2)) and raster.nodata == (-1, -1)
    assert np.array_equal(read_all(raster)[0], pixels) and raster.gsd == open_raster(tmp_path / "a.tif").gsd
    variable = open_raster(f"netcdf:{tmp_path}/a.nc:swir2")
    assert variable.naming.names == ("swir2",) and np.array_equal(read_all(variable)[0], pixels[..., 1:])


def write_sentinel2_band(product_directory, offset, has_metadata=True):
    path = product_directory / "GRANULE/L2A_T31UDQ/IMG_DATA/R20m/T31UDQ_20220101T100000_B8A_20m.tif"
    write(path, np.array([[[0], [2500 - offset]]], "uint16"))
    # Only band 8, which is B8A, has the offset.
    offsets = "".join(
        f'<BOA_ADD_OFFSET band_id="{index}">{offset * (index == 8)}</BOA_ADD_OFFSET>' for index in range(13)
    )
    if has_metadata:
        quantification = "<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>"
        (product_directory / "MTD_MSIL2A.xml").write_text(f"<Product>{quantification}{offsets}</Product>")
    return path


def assert_decodes_to(path, expected):
    raster = open_raster(path)
    (pixels, valid), (band,) = read_all(raster), raster.bands
    assert valid.tolist() == [[False, True]] and pixels[0, 1, 0] * band.scale + band.offset == pytest.approx(expected)


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize(("baseline", "offset"), [("0301", 0), ("0400", -1000)])
def test_sentinel2_bands_take_their_products_offset(tmp_path, baseline, offset, has_metadata):
    product_directory = tmp_path / f"S2A_MSIL2A_20220101T100000_N{baseline}_R022_T31UDQ_20220101T120000.SAFE"
    assert_decodes_to(write_sentinel2_band(product_directory, offset, has_metadata), 0.25)


def test_landsat_bands_take_the_level2_scale(tmp_path):
    product_id = "LC08_L2SP_199026_20200101_20200823_02_T1"
    group = "GROUP = LEVEL{}_PARAMETERS\nREFLECTANCE_MULT_BAND_4 = {}\nREFLECTANCE_ADD_BAND_4 = {}\n"
    (tmp_path / f"{product_id}_MTL.txt").write_text(group.format(2, 2.75e-05, -0.2) + group.format(1, 2e-05, -0.1))
    assert_decodes_to(write(tmp_path / f"{product_id}_SR_B4.TIF", np.array([[[0], [20000]]], "uint16")), 0.35)


def overwrite_keeping_times(path, text):
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("image_name", "world_name", "prj_name"),
    [
        ("a.png", "a.pgw", "a.prj"),
        ("A.PNG", "A.PGW", "A.PRJ"),
        ("a.png", "a.pngw", "A.Prj"),
        ("a.tif", "a.WLD", "a.prj"),
    ],
)
def test_index_follows_world_and_prj_files(tmp_path, image_name, world_name, prj_name):
    path = tmp_path / image_name
    Image.fromarray(noise(8, 8, 3)).save(path)
    assert open_raster(path).header.place is None
    (tmp_path / world_name).write_text("1\n0\n0\n-1\n500000.5\n100.5\n")
    assert open_raster(path).header.place.x == 500_000 and open_raster(path).gsd is None
    overwrite_keeping_times(tmp_path / world_name, "1\n0\n0\n-1\n500700.5\n100.5\n")
    assert open_raster(path).header.place.x == 500_700
    (tmp_path / prj_name).write_text(pyproj.CRS(32631).to_wkt("WKT1_ESRI"))
    assert open_raster(path).gsd == pytest.approx((1.0004, 1.0004), abs=1e-4)


def test_index_follows_the_sources_of_a_vrt(tmp_path):
    source = write(tmp_path / "a.tif", noise(8, 8, 1))
    rasterio.shutil.copy(source, tmp_path / "inner.vrt", driver="VRT")
    (tmp_path / "outer.vrt").write_text((tmp_path / "inner.vrt").read_text().replace("a.tif", "inner.vrt"))
    version = open_raster(tmp_path / "outer.vrt").header.stamp
    assert open_raster(tmp_path / "outer.vrt").header.stamp == version
    write(source, noise(8, 8, 1, seed=1))
    assert open_raster(tmp_path / "outer.vrt").header.stamp != version


def test_a_file_that_is_truncated_between_reads_is_refused(tmp_path):
    path = write(tmp_path / "a.tif", noise(64, 64, 3))
    raster = open_raster(path)
    expected = read_all(raster)[0]
    shutil.copy(path, tmp_path / "copy").replace(path)
    assert np.array_equal(read_all(raster)[0], expected)
    os.truncate(path, 6000)
    with pytest.raises(UserError, match="truncated"):
        read_all(raster)


@pytest.mark.parametrize("bands", [None, "red,nir,-"])
def test_a_quality_code_does_not_make_nodata_valid(tmp_path, bands):
    pixels = np.array([[[0, 0, 1], [0, 7, 1], [5, 7, 0]]], "uint16")
    raster = open_raster(write(tmp_path / "a.tif", pixels, ("red", "nir", "qa_pixel"), nodata=0), bands)
    assert read_all(raster)[1].tolist() == [[False, True, True]]


def test_bands_with_their_own_nodata_value_are_judged_apart():
    pixels = np.array([[0, 0, 5, 9], [0, 3, 5, 9], [4, 3, -1, 9]])
    assert compute_valid_mask(pixels, [0, 0, -1, None]).tolist() == [False, True, False]


def test_undeclared_nodata_is_found_in_half_floats(tmp_path):
    path = write(tmp_path / "a.tif", np.array([[[-9999], [1.5]]], "float32"), nbits=16)
    assert any("--nodata=-" in note for note in describe(open_raster(path))["notes"])
    assert read_all(open_raster(path, nodata=-9999))[1].tolist() == [[False, True]]


def test_a_thin_opaque_strip_shows_that_a_band_is_transparency(tmp_path):
    pixels = np.zeros((1000, 64, 4), "uint8")
    pixels[:3] = 255
    assert read_all(open_raster(write(tmp_path / "a.tif", pixels, colours=RGBA, photometric="rgb")))[1].sum() == 3 * 64


@pytest.mark.parametrize(("dtype", "origin"), [("uint16", (500_000, 10_000)), ("uint8", (500_100, 10_000))])
def test_a_piece_of_a_split_is_refused_once_its_source_has_another_type_or_grid(tmp_path, dtype, origin):
    source = write(tmp_path / "a.tif", noise(8, 8, 1), ["ndsm"])
    (tmp_path / "piece.vrt").write_text(create_image_vrt(open_raster(source).part(2, 2, 4, 4), tmp_path))
    write(source, noise(8, 8, 1, seed=1), ["ndsm"])
    assert np.array_equal(read_all(open_raster(tmp_path / "piece.vrt"))[0], noise(8, 8, 1, seed=1)[2:6, 2:6])
    write(source, noise(8, 8, 1, dtype=dtype), ["ndsm"], origin=origin)
    with pytest.raises(UserError, match="split --overwrite"):
        open_raster(tmp_path / "piece.vrt")
