import os

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from satjax.errors import UserError
from satjax.geo import index
from satjax.geo.inspection import describe
from satjax.geo.moments import Moments
from tests.helpers import noise, open_raster, read_all, write

RGBA = ("red", "green", "blue", "alpha")


@pytest.mark.parametrize("declared", ["by the user", "by the file", "by its values"])
def test_nir_tagged_alpha_is_data_and_the_lake_is_valid(tmp_path, declared):
    pixels = noise(40, 40, 4)
    pixels[: 20 if declared == "by its values" else 40, :, 3] = 0
    names = (None, None, None, "NIR") if declared == "by the file" else None
    path = write(tmp_path / "a.tif", pixels, names, RGBA)
    read, valid = read_all(open_raster(path, "red,green,blue,nir" if declared == "by the user" else None))
    np.testing.assert_array_equal(read, pixels)
    assert valid.all()


@pytest.mark.parametrize("bands", [None, "red,green,blue,nir", "red,green,blue,nir,alpha", "red,green,blue,nir,-"])
def test_true_alpha_masks_and_is_no_input(tmp_path, bands):
    pixels = noise(40, 40, 5)
    pixels[..., 4] = 255
    pixels[5:8, 9:12, 4] = 0
    path = write(tmp_path / "a.tif", pixels, colours=("red", "green", "blue", "undefined", "alpha"))
    read, valid = read_all(open_raster(path, bands))
    np.testing.assert_array_equal(read, pixels[..., :4])
    np.testing.assert_array_equal(valid, pixels[..., 4] > 0)


def test_one_scene_in_metres_feet_degrees_and_web_mercator(tmp_path):
    grids = {
        "EPSG:32631": (0.5, (500_000, 10_000)),
        "EPSG:2994": (0.5 / 0.3048, (636_000, 850_000)),
        "EPSG:4326": (0.5 / 110_950, (3, 0.1)),
        "EPSG:3857": (1.0, (0, 8_399_738)),  # 60 degrees north.
    }
    for crs, (step, origin) in grids.items():
        path = write(tmp_path / f"{crs[5:]}.tif", noise(8, 8, 1), step=step, crs=crs, origin=origin)
        assert open_raster(path).mean_gsd == pytest.approx(0.5, rel=0.005), crs


def test_the_files_gsd_outranks_the_option_with_a_note(tmp_path, capsys):
    assert open_raster(write(tmp_path / "a.tif", noise(8, 8, 1)), gsd=10).mean_gsd == pytest.approx(0.2, rel=1e-3)
    assert "--gsd does not apply" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "nodata", "spoils"), [("uint8", 0, False), ("float32", -9999, True)])
def test_nodata_in_one_band_spoils_a_pixel_only_if_it_is_a_sentinel(tmp_path, dtype, nodata, spoils):
    pixels = noise(4, 4, 3, dtype=dtype)
    pixels[0, 0], pixels[1, 1, 2] = nodata, nodata
    _, valid = read_all(open_raster(write(tmp_path / "a.tif", pixels, nodata=nodata)))
    assert (valid[0, 0], valid[1, 1], valid.sum()) == (False, not spoils, 15 - spoils)


def test_a_sidecar_mask_is_honoured_even_if_added_later(tmp_path):
    path = write(tmp_path / "a.tif", noise(8, 8, 3))
    assert read_all(open_raster(path))[1].all()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(np.tri(8, dtype=bool))
    np.testing.assert_array_equal(read_all(open_raster(path))[1], np.tri(8, dtype=bool))


def test_a_mosaic_has_no_gap_at_its_join(tmp_path):
    sources = ""
    for number in range(2):
        write(tmp_path / f"{number}.tif", np.full((20, 20, 1), 100, np.uint8), nodata=0)
        sources += f"""<SimpleSource><SourceFilename relativeToVRT="1">{number}.tif</SourceFilename>
            <SourceBand>1</SourceBand><SrcRect xOff="0" yOff="0" xSize="20" ySize="20"/>
            <DstRect xOff="{20 * number - 0.4}" yOff="0" xSize="20" ySize="20"/></SimpleSource>"""
    (tmp_path / "both.vrt").write_text(
        f"""<VRTDataset rasterXSize="39" rasterYSize="20"><VRTRasterBand dataType="Byte" band="1">
        <NoDataValue>0</NoDataValue>{sources}</VRTRasterBand></VRTDataset>"""
    )
    pixels, valid = open_raster(tmp_path / "both.vrt").read(0, 12, 16, 16)
    assert valid.all() and (pixels == 100).all()


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("profile", [{}, {"compress": "deflate"}, {"tiled": True, "blockxsize": 16, "blockysize": 32}])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_windows_equal_the_stored_pixels(tmp_path, interleave, profile, dtype):
    pixels = noise(70, 90, 5, dtype=dtype)
    raster = open_raster(write(tmp_path / "a.tif", pixels, interleave=interleave, **profile))
    np.testing.assert_array_equal(raster.read(13, 21, 57, 40)[0], pixels[13:, 21:61])


@pytest.mark.parametrize("name", ["plain.tif", "deflate.tif", "a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.95])
def test_a_truncated_file_is_refused_by_name(tmp_path, name, kept):
    path, pixels = tmp_path / name, noise(200, 200, 3)
    if name.endswith("tif"):
        write(path, pixels, compress="deflate" if "deflate" in name else None)
    else:
        Image.fromarray(pixels).save(path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        describe(open_raster(path))


def test_the_index_is_paid_once_and_follows_the_folder(tmp_path, monkeypatch):
    for name in "ab":
        write(tmp_path / f"{name}.tif", noise(8, 8, 1), nodata=0)
    first = index.load_index(str(tmp_path))
    read, read_header = [], index.read_header
    monkeypatch.setattr(index, "read_header", lambda path: read.append(path) or read_header(path))
    assert index.load_index(str(tmp_path)) == first
    assert not read
    (tmp_path / "a.tif").unlink()
    write(tmp_path / "b.tif", noise(9, 9, 1))
    write(tmp_path / "c.tif", noise(7, 7, 1))
    assert [header.height for header in index.load_index(str(tmp_path))] == [9, 7]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.tif", "c.tif"]


def test_a_file_that_changes_after_indexing_is_noticed_on_first_read(tmp_path):
    raster = open_raster(write(tmp_path / "a.tif", noise(8, 8, 1)))
    write(tmp_path / "a.tif", noise(9, 9, 1))
    with pytest.raises(UserError, match="changed after it was indexed"):
        read_all(raster)


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([0, 1e8]))
def test_moments_in_parts_equal_numpys(seed, parts, offset):
    rng = np.random.default_rng(seed)
    pixels, valid = offset + rng.standard_normal((30, 10, 3)), rng.random((30, 10)) < 0.5
    moments = Moments(3)
    for part in zip(np.array_split(pixels, parts), np.array_split(valid, parts), strict=True):
        moments.add(*part)
    np.testing.assert_allclose([moments.mean, moments.std], [pixels[valid].mean(0), pixels[valid].std(0)], rtol=1e-6)


def test_another_route_and_a_touched_file_cost_no_new_index(tmp_path, monkeypatch):
    path = write(tmp_path / "real/a.tif", noise(8, 8, 5))
    (tmp_path / "link").symlink_to(tmp_path / "real")
    raster = open_raster(tmp_path / "real")
    monkeypatch.setattr(index, "read_header", None)
    assert index.load_index(str(tmp_path / "link")) == [raster.header]
    os.utime(path, (0, 0))
    np.testing.assert_equal(read_all(raster)[0], noise(8, 8, 5))
