"""A stack keeps its inputs' values, validity, band descriptions and grids."""

import dataclasses

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.warp

import satjax
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, write_band_info
from satjax.prepare import stacking
from tests.helpers import FIVE, noise, open_raster, read_all, write

pytestmark = pytest.mark.usefixtures("skip_preview_figure")

RGB = FIVE[:3]


def write_bands(path, pixels, bands, valid=None, **profile):
    with rasterio.open(write(path, pixels, **profile), "r+") as dataset:
        write_band_info(dataset, bands)
        if valid is not None:
            dataset.write_mask(valid)
    return path


def read_pixels(path):
    pixels, valid = read_all(open_raster(path))
    return np.where(valid[..., None], pixels, np.nan)


@pytest.mark.parametrize("seed", range(8))
def test_stack_reads_back_equal(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(stacking, "_UNIT_SIDE", 32)
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(9, 50, 2))
    dtypes = rng.choice(["uint8", "uint16", "int16", "int32", "float32"], rng.integers(1, 4)).tolist()
    output_dtype = np.result_type(*dtypes).name
    paths, images, expected_bands, expected_valid = [], [], [], np.ones(shape, bool)
    for index, dtype in enumerate(dtypes):
        limits = (-1e4, 1e4) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        band = BandInfo(
            f"input{index}",
            unit=[None, "K"][rng.integers(2)],
            scale=float(rng.choice([1, 1e-4])),
            offset=float(rng.choice([0, -0.1])),
            categorical=bool(rng.integers(2)),
        )
        images.append(rng.uniform(*limits, (*shape, 1)).astype(dtype))
        valid = rng.random(shape) > 0.1
        paths.append(write_bands(tmp_path / f"{index}.tif", images[-1], [band], valid))
        expected_bands.append(dataclasses.replace(band, value_type=None if dtype == output_dtype else dtype))
        expected_valid &= valid
    expected = np.where(expected_valid[..., None], np.concatenate(images, -1), np.nan)
    satjax.stack(tmp_path / "out.tif", paths)
    satjax.stack(tmp_path / "tiles", paths, tile=32)
    satjax.stack(tmp_path / "restacked.tif", tmp_path / "tiles")
    for path in (tmp_path / "out.tif", tmp_path / "restacked.tif"):
        np.testing.assert_equal(read_pixels(path), expected)
        assert (open_raster(path).dtype, list(open_raster(path).bands)) == (output_dtype, expected_bands)


@pytest.mark.parametrize(("name", "declaration"), [("pixel_qa", ""), ("zones", "@categorical")])
def test_only_categorical_bands_take_the_nearest_pixel(tmp_path, name, declaration):
    codes = 2**30 + 1 + 4 * (np.indices((10, 10)).sum(0) % 2)
    coarse = write(tmp_path / "coarse.tif", np.stack([codes, codes], -1).astype(np.uint32), step=0.6)
    images = [write(tmp_path / "fine.tif", noise(30, 30, 3), RGB), f"{coarse}:{name}{declaration},swir"]
    satjax.stack(tmp_path / "out.tif", images)
    pixels = read_pixels(tmp_path / "out.tif")
    np.testing.assert_equal(pixels[..., 3], np.kron(codes, np.ones((3, 3))))
    assert len(np.unique(pixels[..., 4])) > 2
    assert [band.categorical for band in open_raster(tmp_path / "out.tif").bands[3:]] == [True, False]


def test_tiles_with_different_offsets_are_converted(tmp_path):
    counts = noise(10, 10, 1, dtype=np.uint16)
    for index, offset in enumerate((0, 1000)):
        band = BandInfo("red", scale=1e-4, offset=-offset / 1e4)
        write_bands(tmp_path / f"in/{index}.tif", counts + offset, [band], origin=(500_000 + 2 * index, 10_000))
    satjax.stack(tmp_path / "out.tif", tmp_path / "in")
    (band,) = open_raster(tmp_path / "out.tif").bands
    reflectance = read_pixels(tmp_path / "out.tif") * band.scale + band.offset
    np.testing.assert_allclose(reflectance, np.hstack([counts, counts]) / 1e4, atol=1e-6)


@pytest.mark.parametrize(
    ("window", "fill_value"), [(np.s_[-9:, -9:], 0), (np.s_[:9, -9:], 0), (np.s_[100, 100], -9999)]
)
def test_small_undeclared_fill_is_refused(tmp_path, window, fill_value):
    pixels = noise(300, 300, 1, dtype=np.int16)
    pixels[window] = fill_value
    path = write(tmp_path / "in.tif", pixels, ["vv"])
    with pytest.raises(UserError, match=f"--nodata={fill_value}"):
        satjax.stack(tmp_path / "out.tif", path)
    with pytest.raises(UserError, match=f"--nodata={fill_value}"):
        satjax.sar(path, tmp_path / "out.tif", "amplitude", filter="none")
    assert list(tmp_path.iterdir()) == [path]


def test_products_become_chips_on_their_own_grids(tmp_path):
    chips = {"a_jan": ("EPSG:32629", 0), "a_jul": ("EPSG:32629", 0), "b": ("EPSG:32629", 120), "c": ("EPSG:32635", 0)}
    for seed, (name, (crs, x)) in enumerate(chips.items()):
        for band, size in (("B04", 12), ("B11", 6)):
            pixels = np.full((size, size, 1), seed + size, np.uint16)
            write(tmp_path / f"in/{name}/{name}_{band}.tif", pixels, step=120 / size, crs=crs, origin=(5e5 + x, 5e6))
    for overwrite in (False, True):
        assert satjax.stack(tmp_path / "out", tmp_path / "in", overwrite=overwrite)["tiles"] == 4
    for seed, name in enumerate(chips):
        chip, source = open_raster(tmp_path / f"out/{name}.tif"), open_raster(tmp_path / f"in/{name}/{name}_B04.tif")
        assert chip.header.place == source.header.place
        np.testing.assert_equal(read_pixels(chip.header.path), np.full((12, 12, 2), (seed + 12, seed + 6)))
    with pytest.raises(UserError, match="Give --out a directory"):
        satjax.stack(tmp_path / "out.tif", f"{tmp_path}/in/[bc]/*.tif")
    with pytest.raises(UserError, match="something other"):
        satjax.stack(tmp_path / "in/b", tmp_path / "in/c", overwrite=True)


def test_far_apart_tiles_visit_only_their_own_squares(tmp_path, monkeypatch):
    for index in (0, 1):
        write(tmp_path / f"in/{index}.tif", noise(20, 20, 3, index), RGB, origin=(5e5 + 4e3 * index, 1e4 - 4e3 * index))
    boxes = []
    monkeypatch.setattr(stacking.Warped, "reaches", lambda _, box: not boxes.append(box))
    satjax.stack(tmp_path / "out.tif", tmp_path / "in")
    assert len(boxes) == 2
    np.testing.assert_equal(open_raster(tmp_path / "out.tif").read(20_000, 20_000, 20, 20)[0], noise(20, 20, 3, 1))


def write_longitudes(path, crs, west_longitude, size, step, latitude=-17):
    """Writes a raster whose values are their pixels' longitudes from 0 to 360, less 179."""
    (x,), (y,) = rasterio.warp.transform("EPSG:4326", crs, [west_longitude], [latitude])
    rows, columns = np.indices(size) + 0.5
    longitudes, _ = rasterio.warp.transform(crs, "EPSG:4326", (x + columns * step).ravel(), (y - rows * step).ravel())
    values = (np.reshape(longitudes, (*size, 1)) % 360 - 179).astype(np.float32)
    write(path, values, [path.parent.name], step=step, crs=crs, origin=(x, y))


@pytest.mark.parametrize("first_name", ["utm", "degrees", "mercator"])
def test_stack_across_the_antimeridian(tmp_path, first_name):
    margins = {name: int(name != first_name) for name in ("utm", "degrees", "mercator")}
    for name, crs, step in (
        ("utm", "EPSG:32760", 1000),
        ("degrees", "EPSG:4326", 0.01),
        ("mercator", "EPSG:3857", 1113.2),
    ):
        size = 10 + 10 * margins[name]
        west, north = 180 - size / 100, -17 + margins[name] / 10
        if name == "utm":
            write_longitudes(tmp_path / name / "0.tif", crs, west, (2 * size, 2 * size), step, north)
        else:
            for index, longitude in enumerate((west, -180)):
                write_longitudes(tmp_path / name / f"{index}.tif", crs, longitude, (2 * size, size), step, north)
    write_longitudes(tmp_path / "world/0.tif", "EPSG:4326", -180, (36, 72), 5, 90)
    names = [first_name, *(name for name in margins if name != first_name), "world"]
    satjax.stack(tmp_path / "out", [tmp_path / name for name in names])
    (pixels,) = map(read_pixels, (tmp_path / "out").iterdir())
    assert pixels.shape == (20, 20, 4) and pixels[..., 0].min() < 1 < pixels[..., 0].max()
    np.testing.assert_allclose(pixels[..., :3], pixels[..., :1].repeat(3, -1), atol=0.006, equal_nan=False)
    np.testing.assert_allclose(pixels[..., 3], pixels[..., 0], atol=2.6, equal_nan=False)


def test_lidar_in_degrees_across_the_antimeridian(tmp_path):
    xs, ys = np.mgrid[-40:40, -40:40].reshape(2, -1) + 0.5
    is_roof = np.maximum(np.abs(xs), np.abs(ys)) < 15
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales = np.array([1e-7, 1e-7, 0.01])
    header.add_crs(pyproj.CRS("EPSG:4326"))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y = (5e-6 * xs) % 360 - 180, -17 + 5e-6 * ys
    cloud.z, cloud.classification = 6.0 * is_roof, np.where(is_roof, 6, 2)
    cloud.write(tmp_path / "a.las")
    image = write(tmp_path / "a.tif", noise(40, 40, 3), RGB, step=1e-5, crs="EPSG:4326", origin=(179.9998, -16.9998))
    for options in ({"resolution": 1}, {"images": image, "heights": "metres"}):
        satjax.stack(tmp_path / "out.tif", lidar=tmp_path / "a.las", overwrite=True, **options)
        heights = read_pixels(tmp_path / "out.tif")[..., -1]
        assert max(heights.shape) < 50 and (heights[18:25, 17:26] == 6).all() and heights[5, 5] == 0


def test_sar_keeps_low_decibels_and_a_grid_across_the_antimeridian(tmp_path):
    expected = np.linspace(-70, 5, 400).reshape(20, 20, 1).astype(np.float16).astype(np.float32)
    path = write(tmp_path / "a.tif", expected, ["vv"], step=0.01, crs="EPSG:4326", origin=(179.9, -17), nbits=16)
    (output_path,) = satjax.sar(path, tmp_path / "out.tif", "db", filter="none")
    np.testing.assert_allclose(read_pixels(output_path), expected, atol=1e-3)
    assert open_raster(output_path).header.place == open_raster(path).header.place


def test_sar_averages_negative_power_and_refuses_codes(tmp_path):
    power = np.tile(np.float32([[0.02, 0.02], [0.02, -0.02]]), (8, 8))
    path = write(tmp_path / "a.tif", np.stack([power, np.ones_like(power)], -1), ["vv", "mask"])
    with pytest.raises(UserError, match="mask holds codes"):
        satjax.sar(path, tmp_path / "out.tif", "power")
    satjax.sar(path, tmp_path / "out.tif", "power", multilook=2, filter="none", bands="vv,-")
    np.testing.assert_allclose(read_pixels(tmp_path / "out.tif"), -20, atol=1e-3)
