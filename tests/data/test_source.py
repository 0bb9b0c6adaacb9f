import gc
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from satjax.errors import UserError
from satjax.geo.raster import Raster
from satjax.training.allocator import resident_bytes
from tests.helpers import FIVE, batches, noise, open_source, write

RGBN = FIVE[:4]


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", 0), ("int16", -9999), ("float32", np.nan), ("float64", -1.7e308)]
)
def test_nodata_is_out_of_the_statistics(tmp_path, dtype, nodata):
    pixels = np.full((64, 64, 1), 100, dtype)
    pixels[:, ::2] = nodata
    (band,) = open_source(write(tmp_path / "a.tif", pixels, ("pan",), nodata=nodata)).measure_bands(2)
    assert band.mean == 100


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", 0), ("uint8", 255), ("float32", -9999)])
def test_undeclared_nodata_is_asked_about(tmp_path, dtype, fill):
    pixels = np.full((32, 32, 5), 100, dtype)
    pixels[:16] = fill
    path = write(tmp_path / "a.tif", pixels, FIVE)
    with pytest.raises(UserError, match=f"data.nodata={fill} "):
        open_source(path).measure_bands(2)
    assert open_source(path, nodata=fill).measure_bands(2)[0].mean == 100
    assert open_source(path, nodata="None").measure_bands(2)[0].mean == (100 + fill) / 2


def test_selected_bands_keep_their_own_statistics(tmp_path):
    pixels = noise(32, 32, 4, dtype=np.uint16) * np.array([1, 10, 100, 300], np.uint16)
    source = open_source(write(tmp_path / "a.tif", pixels, RGBN), use_bands=("nir", "red", "green"))
    chosen = pixels[..., [3, 0, 1]]
    measured = [(band.mean, band.std) for band in source.measure_bands(2)]
    np.testing.assert_allclose(measured, np.transpose([chosen.mean((0, 1)), chosen.std((0, 1))]))
    np.testing.assert_array_equal(batches(source, 1)[0].pixels[0], chosen)


def test_band_order_in_the_file_does_not_matter(tmp_path):
    pixels = noise(32, 32, 4)
    write(tmp_path / "a.tif", pixels, RGBN)
    write(tmp_path / "b.tif", pixels[..., [3, 0, 1, 2]], ("Near Infrared", "R", "Green", "BLUE"))
    np.testing.assert_array_equal(batches(open_source(tmp_path), 2)[0].pixels, [pixels, pixels])


def test_default_names_are_printed_and_never_contradict_the_file(tmp_path, capsys):
    assert open_source(write(tmp_path / "a.tif", noise(8, 8, 5))).names == FIVE
    assert ",".join(FIVE) in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Set data\.bands"):
        open_source(write(tmp_path / "b.tif", noise(8, 8, 5), ("nir", None, None, None, None)))


def test_files_that_disagree_are_refused(tmp_path):
    write(tmp_path / "a.tif", noise(8, 8, 5), FIVE)
    write(tmp_path / "b.tif", noise(8, 8, 4), RGBN)
    with pytest.raises(UserError, match=r"b\.tif has 4 bands"):
        open_source(tmp_path)
    assert open_source(tmp_path, use_bands=RGBN).names == RGBN
    write(tmp_path / "b.tif", noise(8, 8, 5, dtype=np.uint16), FIVE)
    with pytest.raises(UserError, match=r"uint16 without a unit in \S+b\.tif"):
        open_source(tmp_path)
    with rasterio.open(write(tmp_path / "b.tif", noise(8, 8, 5), FIVE), "r+") as dataset:
        dataset.scales = (1, 1, 1, 1, 0.2)
    with pytest.raises(UserError, match="Band ndsm"):
        open_source(tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_every_type_reaches_the_device_with_its_value(tmp_path, dtype):
    largest = np.iinfo(dtype).max if "int" in dtype else 1e30
    path = write(tmp_path / "a.tif", np.full((8, 8, 1), largest, dtype), ("pan",))
    pixels = batches(open_source(path), 1)[0].pixels
    assert pixels.itemsize <= 4
    np.testing.assert_allclose(pixels, float(largest), rtol=1e-6)


@pytest.mark.parametrize("side", [100, 640])  # Below and above the size at which rasters are surveyed.
def test_crops_of_a_mostly_empty_raster_meet_the_valid_share(tmp_path, side):
    pixels = np.zeros((side, side, 5), np.uint8)
    pixels[: side // 2, -side // 5 :] = 9
    (batch,) = batches(open_source(write(tmp_path / "a.tif", pixels, nodata=0), min_valid=0.5), 200)
    assert batch.valid.mean((1, 2)).min() >= 0.5
    np.testing.assert_array_equal(batch.valid, batch.pixels[..., 0] == 9)


def test_an_epoch_is_a_crop_a_tile_and_a_rasters_valid_area(tmp_path):
    large = np.zeros((640, 640, 5), np.uint8)
    large[:64] = 1
    write(tmp_path / "large.tif", large, nodata=0)
    write(tmp_path / "void.tif", np.zeros_like(large), nodata=0)
    for value in range(2, 12):
        write(tmp_path / f"tile{value}.tif", np.full((40, 40, 5), value, np.uint8))
    source = open_source(tmp_path)
    assert len(source.sampler) == 40 + 10
    first, second = (batch.pixels.max((1, 2, 3)) for batch in batches(source, 50, count=2))
    assert sorted(first) == sorted(second) == [1] * 40 + list(range(2, 12))
    assert list(first) != list(second)


def test_a_small_island_in_a_huge_raster_is_found_with_few_reads(tmp_path, monkeypatch):
    profile = {"width": 20_000, "height": 20_000, "count": 1, "dtype": "uint8", "nodata": 0}
    with rasterio.open(tmp_path / "a.tif", "w", tiled=True, sparse_ok=True, **profile) as dataset:
        dataset.write(np.ones((1, 300, 300), np.uint8), window=((12_000, 12_300), (7_000, 7_300)))
    source = open_source(tmp_path, crop=128, bands="pan")
    reads, read = [], Raster.read
    monkeypatch.setattr(Raster, "read", lambda *args: reads.append(args) or read(*args))
    assert batches(source, 50)[0].valid.mean() > 0.5
    assert len(reads) < 75


def test_data_without_valid_pixels_is_refused(tmp_path):
    with pytest.raises(UserError, match="no crop"):
        open_source(write(tmp_path / "a.tif", np.zeros((8, 8, 5), np.uint8), nodata=0)).measure_bands(1)


def test_small_jpegs_travel_unpadded_and_at_the_reference(tmp_path):
    Image.fromarray(noise(64, 64, 3)).save(tmp_path / "a.jpg")
    (batch,) = batches(open_source(tmp_path, crop=448), 1, rows=2)
    assert batch.pixels.shape == (2, 64, 64, 3)
    assert (batch.side[0], batch.gsd[0], list(batch.weight)) == (64, 1, [1, 0])
    assert batches(open_source(tmp_path, crop=448, gsd=10), 1, reference=5)[0].gsd[0] == 2


def test_threads_and_restarts_give_the_samples_of_a_serial_read(tmp_path):
    source = open_source(write(tmp_path / "a.tif", noise(2100, 2100, 5), compress="deflate", tiled=True))
    serial = batches(source, 16, count=4, threads=1)
    np.testing.assert_equal(batches(source, 16, count=4, threads=4), serial)
    np.testing.assert_equal(batches(source, 16, start=32, count=2, threads=4), serial[2:])
    assert batches(source, 16, start=16 * 100_000)[0].number[0] == 1_600_000
    assert not np.array_equal(batches(source, 16, seed=1)[0].pixels, serial[0].pixels)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads Linux's process table")
def test_memory_and_open_files_level_off(tmp_path):
    content = write(tmp_path / "0.tif", noise(16, 16, 5)).read_bytes()
    for number in range(1, 2000):
        (tmp_path / f"{number}.tif").write_bytes(content)
    source, usage = open_source(tmp_path), []
    for epoch in range(3):
        batches(source, 100, start=2000 * epoch, count=20)
        gc.collect()
        usage.append((len(list(Path("/proc/self/fd").iterdir())), resident_bytes()))
    assert usage[2][0] <= usage[0][0]
    assert usage[2][1] - usage[0][1] < 10e6
