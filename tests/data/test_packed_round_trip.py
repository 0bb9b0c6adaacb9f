"""Packed data reads back equal to the files and labels that it was packed from."""

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.control import GroundControlPoint

import satjax
from satjax.data import records
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, write_band_info
from satjax.geo.coordinates import listed_coordinates
from satjax.geo.footprints import shared_ground
from tests.geo.test_masks import codes_of, open_masks, write_shapes
from tests.helpers import noise, open_source, read_all, write

pytest.importorskip("tensorflow_datasets")

RGB = ("red", "green", "blue")


def write_tiles(directory, count=3):
    for index in range(count):
        write(directory / f"{index}.tif", noise(10, 10, 3, index), RGB, step=1, origin=(500_000 + 10 * index, 10_000))
    return directory


def test_bands_of_different_encodings_are_packed_in_one(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(4):
        path = write(tmp_path / f"in/{index}.tif", noise(*rng.integers(5, 20, 2), 3, index, np.uint16), nodata=7)
        height = BandInfo("ndsm", unit=str(rng.choice(["m", "ft"])), scale=rng.uniform(0.1, 1), offset=rng.normal())
        with rasterio.open(path, "r+") as dataset:
            write_band_info(dataset, [BandInfo("red", value_type="uint8"), height, BandInfo("use", categorical=True)])
    files = open_source(tmp_path / "in")
    packed = open_source(satjax.pack(tmp_path / "in", tmp_path / "out@1").folder)
    assert (packed.bands, packed.dtype) == (files.bands, files.dtype)
    for actual, expected in zip(packed.rasters, files.rasters, strict=True):
        np.testing.assert_equal(read_all(actual), read_all(expected))
        assert (actual.gsd, actual.header.place) == (expected.gsd, expected.header.place)


@pytest.mark.parametrize("cells", [['["NA"]', r'[" a\nb"]', "01"], ["a;b", "", "B;c"]])
def test_classes_and_coordinates_of_a_list_are_kept(tmp_path, cells):
    rows = [f"{index}.tif,{cell},{-index / 3},{index / 7}" for index, cell in enumerate(cells)]
    (list_path := write_tiles(tmp_path) / "list.csv").write_text("\n".join(["image,label,lat,lon", *rows]))
    directory = satjax.pack(list_path, tmp_path / "out").folder
    expected, actual = (open_source(path).labelled(None, True).labels for path in (list_path, directory))
    assert actual.classes == expected.classes
    assert list(actual.of.values()) == list(expected.of.values())
    assert list(records.read_coordinates(str(directory)).values()) == list(listed_coordinates(str(list_path)).values())


@pytest.mark.parametrize(
    "options", [{}, {"background": "open", "classes": "7=crop,3=water,9=open,4=road", "ignore": "road"}]
)
def test_polygons_and_their_class_table_are_kept(tmp_path, options):
    rng = np.random.default_rng(0)
    shapes = shapely.buffer(shapely.points(rng.uniform((500_002, 9_990), (500_016, 10_000), (6, 2))), 2)
    polygons = write_shapes(tmp_path / "a.gpkg", shapes, label=["crop", "water", "road"] * 2)
    images = write_tiles(tmp_path / "in", 3 if options else 2)
    directory = satjax.pack(images, tmp_path / "out", labels=polygons, **options).folder
    np.testing.assert_equal(codes_of(directory), codes_of(images, polygons, **options))
    assert open_masks(directory)[1].legend == open_masks(images, polygons, **options)[1].legend


def test_several_masks_on_one_image_are_combined_as_in_training(tmp_path):
    images = write_tiles(tmp_path / "in", 1)
    for index, name in enumerate("ab"):
        codes = np.array([1, 2, 255], np.uint8)[noise(10, 7, 1, index) % 3]
        write(tmp_path / f"truth/{name}.tif", codes, step=1, origin=(500_000 + 3 * index, 10_000))
    directory = satjax.pack(images, tmp_path / "out", labels=tmp_path / "truth").folder
    np.testing.assert_equal(codes_of(directory), codes_of(images, tmp_path / "truth"))


def test_tiles_of_a_file_with_gcps_keep_their_ground(tmp_path):
    def write_scene(name, longitude, size):
        points = [GroundControlPoint(y, x, longitude + x / 1e4, 45 - y / 1e4) for y in (0, size) for x in (0, size)]
        return write(tmp_path / name, noise(size, size, 3), RGB, crs="EPSG:4326", transform=None, gcps=points)

    packed = open_source(satjax.pack(write_scene("a.tif", 3, 48), tmp_path / "out", tile=16).folder)
    corner = open_source(write_scene("b.tif", 3.0035, 10))
    assert shared_ground(packed.rasters, corner.rasters)[0].tolist() == [2]


def test_labels_that_cannot_be_kept_are_refused(tmp_path):
    (list_path := write_tiles(tmp_path) / "list.csv").write_text("image,label\n0.tif,a\n0.tif,b\n1.tif,a")
    with pytest.raises(UserError, match=r"--multi-label.*--labels none"):
        satjax.pack(list_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    write(tmp_path / "0.tif", noise(40, 10, 3), RGB)
    directory = satjax.pack(list_path, tmp_path / "out", tile=16, multi_label=True).folder
    with pytest.raises(UserError, match="--tile 20"):
        open_source(directory).labelled(None, None)
