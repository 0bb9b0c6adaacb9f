"""The encodings, sidecars and orientation of label files."""

import contextlib
import shutil
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import shapely
from PIL import ExifTags, Image, ImageOps

from satjax.errors import UserError
from satjax.geo.vector_files import list_vector_files
from tests.geo.test_masks import codes_of, open_masks, write_shapes
from tests.helpers import noise, open_raster, read_all, write

BOXES = [shapely.box(500_000, 9_990, 500_003, 10_000), shapely.box(500_003, 9_990, 500_010, 10_000)]
NAMES = ["cœur", "pré"]


@pytest.fixture
def image(tmp_path):
    return write(tmp_path / "image.tif", noise(10, 10, 3), step=1)


def write_shapefile(path, encoding, code_page, **columns):
    cells = [np.array(column, object if isinstance(column[0], str) else None) for column in columns.values()]
    options = {"geometry_type": "Polygon", "crs": "EPSG:32631", "encoding": encoding}
    pyogrio.raw.write(path, shapely.to_wkb(BOXES), cells, list(columns), **options)
    path.with_suffix(".cpg").unlink(missing_ok=True)
    if code_page:
        path.with_suffix(".cpg").write_text(code_page)
    return path


def count_pixels_by_class(image, labels, **options):
    rasters, masks = open_masks(image, labels, **options)
    return dict(zip(masks.legend.names, masks.tally(rasters)[0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("encoding", "code_page"), [("cp1252", "1252"), ("cp1252", "ANSI 1252"), ("UTF-8", "65001"), ("UTF-8", None)]
)
def test_a_shapefile_is_read_in_its_declared_encoding_or_else_in_utf8(tmp_path, image, encoding, code_page):
    path = write_shapefile(tmp_path / "cover.shp", encoding, code_page, é=NAMES)
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        for file in tmp_path.glob("cover.*"):
            archive.write(file, file.name)
    for labels in (path, tmp_path / "archive.zip"):
        assert count_pixels_by_class(image, labels, column="é") == {"cœur": 30, "pré": 70}


@pytest.mark.parametrize("code_page", ["UTF-8", "1253", None])
def test_undecodable_class_names_are_refused_and_other_columns_do_not_matter(tmp_path, image, code_page):
    path = write_shapefile(tmp_path / "cover.shp", "cp1252", code_page, label=NAMES, parcel=[1, 2])
    with pytest.raises(UserError, match=r"cover\.shp is not in its declared encoding.*cover\.cpg"):
        open_masks(image, path)
    assert count_pixels_by_class(image, path, column="parcel") == {"1": 30, "2": 70}


def test_an_edit_of_any_part_of_a_shapefile_is_noticed(tmp_path, image):
    path = write_shapefile(tmp_path / "cover.shp", "cp1252", "1252", label=["aé", "b"])
    for file in tmp_path.glob("cover.*"):
        file.rename(file.with_suffix(file.suffix.upper()))
    path = path.with_suffix(".SHP")
    rasters, masks = open_masks(image, path)
    assert masks.get_label_files(rasters) == sorted(map(str, tmp_path.glob("cover.*")))
    path.with_suffix(".CPG").write_text("1251")
    assert count_pixels_by_class(image, path) == {"a\N{CYRILLIC SMALL LETTER SHORT I}": 30, "b": 70}
    edited = write_shapefile(tmp_path / "edited.shp", "UTF-8", None, label=["b", "c"])
    shutil.copyfile(edited.with_suffix(".dbf"), path.with_suffix(".DBF"))
    assert count_pixels_by_class(image, path) == {"b": 30, "c": 70}


def test_an_edit_in_the_write_ahead_log_of_a_geopackage_is_noticed(tmp_path, image):
    path = tmp_path / "cover.gpkg"
    options = {"geometry_type": "Polygon", "crs": "EPSG:32631", "SPATIAL_INDEX": "NO"}
    pyogrio.raw.write(path, shapely.to_wkb(BOXES), [np.array([1, 2])], ["code"], **options)
    # The editor works on a copy, since SQLite's locks do not separate two libraries in one process.
    with contextlib.closing(sqlite3.connect(shutil.copy(path, tmp_path / "editor"), isolation_level=None)) as editor:
        editor.execute("PRAGMA journal_mode=WAL")
        shutil.copy(tmp_path / "editor", path)
        Path(f"{path}-wal").touch()
        rasters, masks = open_masks(image, path)
        assert masks.get_label_files(rasters) == [str(path)]
        editor.execute("UPDATE cover SET code = 3 - code")
        shutil.copy(tmp_path / "editor-wal", f"{path}-wal")
    assert list_vector_files(str(path)) == [str(path), f"{path}-wal"]
    assert count_pixels_by_class(image, path) == {"1": 70, "2": 30}


def test_a_mask_with_a_world_file_and_a_prj_is_aligned_and_lists_its_files(tmp_path, image):
    mask = noise(5, 5, 1)[..., 0] % 3 + 1
    path = tmp_path / "truth.png"
    Image.fromarray(mask[::-1]).save(path)
    # South-up pixels of 2 m, in the southern variant of the image's UTM zone.
    path.with_suffix(".PGW").write_text("2\n0\n0\n2\n500001\n10009991\n")
    path.with_suffix(".PRJ").write_text(rasterio.CRS.from_epsg(32731).to_wkt())
    np.testing.assert_equal(codes_of(image, path), [mask.repeat(2, 0).repeat(2, 1)])
    rasters, masks = open_masks(image, path)
    assert masks.get_label_files(rasters) == sorted(map(str, tmp_path.glob("truth.*")))


def test_the_label_files_of_a_vrt_include_its_sources(tmp_path, image):
    source = write(tmp_path / "source.tif", noise(10, 10, 1) % 3 + 1, step=1)
    rasterio.shutil.copy(source, tmp_path / "truth.vrt", driver="VRT")
    rasters, masks = open_masks(image, tmp_path / "truth.vrt")
    assert [Path(file).name for file in masks.get_label_files(rasters)] == ["source.tif", "truth.vrt"]


def write_picture(path, pixels, orientation):
    path.parent.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_a_mask_is_aligned_with_its_image_as_viewers_show_both(tmp_path, orientation):
    stored = noise(6, 9, 1)[..., 0] % 3 + 1
    image = write_picture(tmp_path / "images/a.png", stored, orientation)
    with Image.open(image) as picture:
        displayed = np.asarray(ImageOps.exif_transpose(picture))
    np.testing.assert_equal(read_all(open_raster(image))[0][..., 0], displayed)
    for pixels, mask_orientation in ((stored, orientation), (displayed, 1)):
        write_picture(tmp_path / "masks/a.png", pixels, mask_orientation)
        np.testing.assert_equal(codes_of(tmp_path), [displayed])


def test_a_rotated_mask_on_a_georeferenced_image_is_refused(tmp_path, image):
    with pytest.raises(UserError, match="has an EXIF orientation"):
        codes_of(image, write_picture(tmp_path / "truth.png", noise(10, 10, 1)[..., 0] % 3, 3))


def test_the_only_column_is_not_taken_for_classes_unless_its_title_says_so(tmp_path, image):
    with pytest.raises(UserError, match="It has osm_id"):
        open_masks(image, write_shapes(tmp_path / "a.gpkg", BOXES, osm_id=[71, 72]))
    path = write_shapes(tmp_path / "b.gpkg", BOXES, crop_type=["maize", "wheat"])
    assert count_pixels_by_class(image, path) == {"maize": 30, "wheat": 70}


def test_a_vector_file_that_misses_its_own_image_is_refused(tmp_path):
    for name, crs in (("a", "EPSG:32631"), ("b", "EPSG:32632")):
        write(tmp_path / f"{name}.tif", noise(10, 10, 3), step=1)
        write_shapes(tmp_path / f"{name}.gpkg", BOXES, crs, code=[1, 2])
    (tmp_path / "list.csv").write_text("image,mask\na.tif,a.gpkg\nb.tif,b.gpkg\n")
    with pytest.raises(UserError, match=r"No feature of .*b\.gpkg lies on .*b\.tif"):
        open_masks(tmp_path / "list.csv", background="other")


def test_a_misnamed_mask_is_refused_while_an_image_lacks_its_own(tmp_path):
    mask = noise(8, 8, 1) % 2 + 1
    for name in ("a", "b"):
        write(tmp_path / f"images/{name}.tif", noise(8, 8, 3))
    for name in ("a", "b-final"):
        write(tmp_path / f"masks/{name}.tif", mask)
    with pytest.raises(UserError, match=r"b-final\.tif, and no mask has the name of .*b\.tif"):
        open_masks(tmp_path)
    write(tmp_path / "masks/b.tif", mask)
    np.testing.assert_equal(codes_of(tmp_path), [mask[..., 0]] * 2)
