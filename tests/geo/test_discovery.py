"""Which files a path gives: images or masks, containers, and names with special characters."""

from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil

from satjax.errors import UserError
from satjax.geo.files import find_masks, find_rasters
from tests.helpers import noise, write

NO_GEOREFERENCING = {"crs": None, "transform": None}


def find_directory_names(paths):
    return sorted({Path(path).parent.name for path in paths})


def create_mask(band_count):
    return np.repeat(noise(16, 16, 1) % 3 * 100, band_count, axis=2)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("is_georeferenced", [True, False])
@pytest.mark.parametrize("file_name", ["{index}.tif", "{name}{index}.tif"])
def test_a_class_directory_with_a_label_word_holds_images(tmp_path, band_count, is_georeferenced, file_name):
    class_names = ["GT", "clear", "cloud_mask", "water"]
    for class_index, name in enumerate(class_names):
        for index in range(2):
            origin = 500_000 + 100 * class_index, 10_000 + 100 * index
            profile = {"origin": origin} if is_georeferenced else NO_GEOREFERENCING
            write(tmp_path / name / file_name.format(name=name, index=index), noise(16, 16, band_count), **profile)
    assert find_directory_names(find_rasters(str(tmp_path))) == class_names
    assert find_masks(str(tmp_path)) == []


@pytest.mark.parametrize(
    ("image", "mask", "image_pixels", "mask_pixels", "profile"),
    [
        ("train/1.tif", "train_labels/1.tif", noise(16, 16, 3), create_mask(3), NO_GEOREFERENCING),
        ("vv/1.tif", "labels/1.tif", noise(16, 16, 1), noise(16, 16, 1, seed=1), {}),
        ("ortho/1.tif", "gt/other.tif", noise(16, 16, 3), create_mask(3), NO_GEOREFERENCING),
        ("tiles/1.tif", "masks/other.tif", noise(16, 16, 3), create_mask(1), NO_GEOREFERENCING),
        ("gt_set/images/1.tif", "gt_set/masks/1.tif", noise(16, 16, 3), create_mask(1), {}),
    ],
)
def test_masks_are_recognized_by_their_bands_pixels_or_pairing(
    tmp_path, image, mask, image_pixels, mask_pixels, profile
):
    image_path = write(tmp_path / image, image_pixels, **profile)
    mask_path = write(tmp_path / mask, mask_pixels, **profile)
    assert find_rasters(str(tmp_path)) == [str(image_path)]
    assert find_masks(str(tmp_path)) == [str(mask_path)]


def test_files_that_could_be_either_are_refused_and_a_glob_takes_them(tmp_path):
    write(tmp_path / "clear/a.tif", noise(16, 16, 3), **NO_GEOREFERENCING)
    write(tmp_path / "cloud_mask/b.tif", create_mask(3), **NO_GEOREFERENCING)
    with pytest.raises(UserError, match=r"Is .*b\.tif a label mask or an image"):
        find_rasters(str(tmp_path))
    assert find_directory_names(find_rasters(f"{tmp_path}/*/*")) == ["clear", "cloud_mask"]


def test_containers_are_found_in_directories_lists_and_by_subdataset(tmp_path, monkeypatch):
    source = write(tmp_path / "source.tif", noise(8, 8, 2))
    (directory := tmp_path / "data").mkdir()
    rasterio.shutil.copy(source, directory / "a.nc", driver="netCDF")
    rasterio.shutil.copy(source, directory / "b.zarr", driver="Zarr")
    (directory / "list.csv").write_text('image\nb.zarr/\nNETCDF:"a.nc":Band2\n')
    monkeypatch.chdir(tmp_path)
    assert find_rasters("data") == find_rasters("data/[ab].*") == [f"{directory}/a.nc", f"{directory}/b.zarr"]
    assert find_rasters("data/b.zarr") == [f"{directory}/b.zarr"]
    assert find_rasters("netcdf:data/a.nc:Band1") == [f'NETCDF:"{directory}/a.nc":Band1']
    assert find_rasters("data/list.csv") == [f"{directory}/b.zarr", f'NETCDF:"{directory}/a.nc":Band2']


def test_glob_characters_in_an_existing_path_are_literal(tmp_path, monkeypatch):
    for name in ("run[1]/a?.tif", "run[1]/ab.tif", "run1/other.tif"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = [f"{tmp_path}/run[1]/a?.tif", f"{tmp_path}/run[1]/ab.tif"]
    assert find_rasters(expected[0]) == expected[:1]
    assert find_rasters(f"{tmp_path}/run[1]/*.tif") == expected
    monkeypatch.chdir(tmp_path / "run[1]")
    assert find_rasters("*.tif") == expected


@pytest.mark.parametrize("url", ["s3://bucket/*.tif", "https://example.invalid/a.tif?x=1", "/vsigs/bucket/a.tif"])
def test_a_url_is_refused_as_one(url):
    with pytest.raises(UserError, match="is a URL"):
        find_rasters(url)
