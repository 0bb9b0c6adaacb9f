"""A VRT piece reads exactly as its window of the source."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

import satjax
from satjax.data.opening import open_rasters
from satjax.geo.band_info import BandInfo, write_band_info
from satjax.geo.footprints import get_center_coordinates
from satjax.geo.raster import Options
from satjax.geo.vrt_windows import create_image_vrt
from tests.geo.test_masks import codes_of
from tests.helpers import noise, open_raster, read_all, write

HEIGHT, WIDTH = 40, 56
NO_GEOREFERENCING = {"crs": None, "transform": None}


def create_pixels(band_count, dtype=np.uint8, fill_value=0):
    pixels = noise(HEIGHT, WIDTH, band_count, dtype=dtype)
    pixels[::3, ::4] = fill_value
    return pixels


def write_declared_bands(directory):
    path = write(directory / "a.tif", create_pixels(3, np.int16, -9999), nodata=-9999)
    with rasterio.open(path, "r+") as dataset:
        bands = [
            BandInfo("red", value_type="uint8"),
            BandInfo("ndsm", unit="m", scale=0.1 + 0.2, offset=-1 / 3),
            BandInfo("cover<&>", categorical=True),
        ]
        write_band_info(dataset, bands)
    return path


def write_internal_mask(directory):
    south_up = rasterio.Affine(1, 0, 500_000, 0, 1, 10_000)
    path = write(directory / "a.tif", create_pixels(2), transform=south_up)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_mask(create_pixels(1)[..., 0] > 30)
    return path


def write_alpha(directory, alpha):
    pixels = np.dstack([create_pixels(3), alpha]).astype(np.uint8)
    return write(directory / "a.tif", pixels, colours=("red", "green", "blue", "alpha"))


def write_rotated_jpeg(directory):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(create_pixels(3)).save(directory / "a.jpg", exif=exif)
    return directory / "a.jpg"


def write_world_file(directory):
    Image.fromarray(create_pixels(3)).save(directory / "a.png")
    (directory / "a.pgw").write_text("1\n0\n0\n-1\n500000\n10000\n")
    (directory / "a.prj").write_text(rasterio.CRS.from_epsg(32631).to_wkt())
    return directory / "a.png"


def write_gcps(directory):
    points = [GroundControlPoint(y, x, 3 + x / 1e4, 45 - y / 1e4) for y in (0, HEIGHT) for x in (0, WIDTH)]
    return write(directory / "a.tif", create_pixels(1), crs="EPSG:4326", transform=None, gcps=points)


def write_rpcs(directory):
    denominator = np.eye(20)[0].tolist()
    line_terms = (-np.eye(20)[2]).tolist()
    sample_terms = np.eye(20)[1].tolist()
    rpcs = RPC(0, 1, 45, 0.002, denominator, line_terms, 20, 20, 3, 0.002, denominator, sample_terms, 28, 28)
    return write(directory / "a.tif", create_pixels(1), rpcs=rpcs, **NO_GEOREFERENCING)


def write_netcdf(directory):
    rasterio.shutil.copy(write(directory / "a.tif", create_pixels(2, np.int16)), directory / "a.nc", driver="netCDF")
    return directory / "a.nc"


# A function that writes the source, and the user's options.
SOURCES = {
    "declared bands": (write_declared_bands, {}),
    "south-up with a mask": (write_internal_mask, {}),
    "transparency": (lambda directory: write_alpha(directory, 255 * (create_pixels(1) > 0)), {}),
    "NIR tagged alpha": (lambda directory: write_alpha(directory, np.tile(np.r_[1:21, [255] * 36], (HEIGHT, 1))), {}),
    "NaN": (lambda directory: write(directory / "a.tif", create_pixels(1, np.float32, np.nan), nodata=np.nan), {}),
    "half floats": (
        lambda directory: write(directory / "a.tif", create_pixels(1, np.float32, -9999), nodata=-9999, nbits=16),
        {},
    ),
    "EXIF": (write_rotated_jpeg, {}),
    "world file": (write_world_file, {}),
    "GCPs": (write_gcps, {}),
    "RPCs": (write_rpcs, {}),
    "variables": (write_netcdf, {}),
    "subdataset": (lambda directory: f"netcdf:{write_netcdf(directory)}:Band2", {}),
    "options": (
        lambda directory: write(directory / "a.tif", create_pixels(4), **NO_GEOREFERENCING),
        {"bands": "nir,-,ndsm@0.2m,-", "gsd": 0.3, "nodata": 0},
    ),
    "no nodata": (lambda directory: write(directory / "a.tif", create_pixels(1)), {"nodata": "none"}),
}


@pytest.mark.parametrize("source_name", SOURCES)
def test_a_piece_reads_as_its_window(tmp_path, source_name):
    write_source, options = SOURCES[source_name]
    (tmp_path / "source").mkdir()
    raster = open_raster(write_source(tmp_path / "source"), **options)
    rng = np.random.default_rng(0)
    for index in range(3):
        window = raster.part(*rng.integers(0, 25, 2).tolist(), *rng.integers(4, 16, 2).tolist())
        (tmp_path / f"{index}.vrt").write_text(create_image_vrt(window, tmp_path))
        piece = open_raster(tmp_path / f"{index}.vrt")
        np.testing.assert_equal(read_all(piece), read_all(window))
        for attribute in ("bands", "dtype", "naming", "says_what_is_invalid"):
            assert getattr(piece, attribute) == getattr(window, attribute)
        assert (piece.gsd or ()) == pytest.approx(window.gsd or (), rel=1e-3)
        assert piece.header.dependencies
        np.testing.assert_allclose(*get_center_coordinates([piece, window]), atol=1e-7)


@pytest.mark.parametrize("name", ["final? a&b", "<x> 'a' \"b\" 100%", "[1]*!#,;", " back\\slash é\n"])
def test_pieces_are_cut_from_any_path(tmp_path, name):
    mask = noise(64, 64, 1) % 3 + 1
    write(tmp_path / "before" / name / f"images/{name}.tif", mask, ["nir"], **NO_GEOREFERENCING)
    write(tmp_path / "before" / name / f"masks/{name}.tif", mask, **NO_GEOREFERENCING)
    satjax.split(tmp_path / "before" / name, tmp_path / "before" / f"{name} lists", "0.5,0.5", tile=16)
    is_movable = "\\" not in name  # Otherwise the pieces hold absolute paths.
    root = (tmp_path / "before").rename(tmp_path / "after") if is_movable else tmp_path / "before"
    list_path = root / f"{name} lists/val.csv"
    pieces = open_rasters(str(list_path), Options())
    assert all(piece.header.path.endswith(".vrt") for piece in pieces)
    np.testing.assert_equal([read_all(piece)[0][..., 0] for piece in pieces], codes_of(list_path))


def test_a_new_split_removes_only_the_pieces_of_the_old_one(tmp_path):
    write(tmp_path / "in/a.tif", noise(64, 64, 1))
    satjax.split(tmp_path / "in", tmp_path / "out", "0.5,0.5", tile=16)
    (user_file := tmp_path / "out/.pieces/notes.txt").touch()
    satjax.split(tmp_path / "in", tmp_path / "out", "0.75,0.25", tile=16, overwrite=True)
    pieces = [piece for name in ("train", "val") for piece in open_rasters(f"{tmp_path}/out/{name}.csv", Options())]
    assert set(map(str, user_file.parent.iterdir())) == {str(user_file), *(piece.header.path for piece in pieces)}
