"""Files of one data set, and a model's files, may store the same quantity in different ways."""

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st

from satjax.data.source import Source
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, write_band_info
from satjax.geo.raster import Options
from satjax.geo.units import METRES
from satjax.inference.inputs import open_input
from satjax.inference.network import Network
from satjax.weights import meaning
from satjax.weights.pretrained import Pretrained, rename_bands
from tests.helpers import FIVE, batches, noise, open_source, read_all, write

HEIGHT_ENCODINGS = [
    ("uint8", BandInfo("ndsm", unit="m", scale=0.2)),
    ("uint16", BandInfo("ndsm", unit="metre", scale=0.2)),
    ("int16", BandInfo("ndsm", unit="cm", offset=1000)),
    ("float32", BandInfo("ndsm", unit="ft")),
    ("float64", BandInfo("ndsm", unit="m", scale=2, offset=-3)),
]


def write_bands(path, pixels, bands, **profile):
    with rasterio.open(write(path, pixels, **profile), "r+") as dataset:
        write_band_info(dataset, bands)
    return path


@given(st.lists(st.sampled_from(HEIGHT_ENCODINGS), min_size=2, max_size=3), st.integers(0, 9))
def test_declared_encodings_give_the_same_heights_in_a_batch(tmp_path_factory, encodings, seed):
    directory, metres = tmp_path_factory.mktemp("encodings"), 0.2 * noise(8, 8, 1, seed)
    for file_index, (dtype, band) in enumerate(encodings):
        stored = (metres / METRES[band.unit] - band.offset) / band.scale
        write_bands(
            directory / f"{file_index}.tif", (stored.round() if "int" in dtype else stored).astype(dtype), [band]
        )
    source = open_source(directory)
    (band,), (batch,) = source.bands, batches(source, len(encodings))
    actual = (batch.pixels * band.scale + band.offset) * METRES[band.unit]
    np.testing.assert_allclose(actual, np.broadcast_to(metres, actual.shape), atol=1e-4)


def test_nodata_is_judged_before_an_offset_is_applied(tmp_path):
    for name, offset in (("old", 0), ("new", -0.1)):
        stored = np.full((8, 8, 1), 2000 - offset * 10_000, "uint16")
        stored[:2] = 0
        write_bands(tmp_path / f"{name}.tif", stored, [BandInfo("red", scale=1e-4, offset=offset)])
    with pytest.raises(UserError, match=r"data\.nodata=0"):
        open_source(tmp_path).measure_bands(1, count=4)
    (band,) = open_source(tmp_path, nodata=0).measure_bands(1, count=4)
    assert band.mean * band.scale + band.offset == pytest.approx(0.2)


def test_widened_bytes_mix_with_bytes_but_not_with_16_bit_values(tmp_path):
    write_bands(tmp_path / "a.tif", noise(8, 8, 1), [BandInfo("red")])
    write_bands(tmp_path / "b.tif", noise(8, 8, 1, dtype="uint16"), [BandInfo("red", value_type="uint8")])
    source = open_source(tmp_path)
    assert (source.dtype, source.bands) == ("uint16", (BandInfo("red", value_type="uint8"),))
    assert np.array_equal(*(read_all(raster)[0] for raster in source.rasters))
    write_bands(tmp_path / "c.tif", noise(8, 8, 1, dtype="uint16"), [BandInfo("red")])
    with pytest.raises(UserError, match=r"uint16 without a unit in \S+c\.tif"):
        open_source(tmp_path)


def test_a_declaration_applies_to_the_files_without_one_and_is_remembered(tmp_path):
    write_bands(tmp_path / "a.tif", np.full((8, 8, 1), 50, "uint8"), [BandInfo("ndsm")])
    write_bands(tmp_path / "b.tif", np.full((8, 8, 1), 10, "float32"), [BandInfo("ndsm", unit="m")])
    with pytest.raises(UserError, match=r"ndsm@0\.2m"):
        open_source(tmp_path)
    source = open_source(tmp_path, bands="ndsm@0.2m")
    assert [read_all(raster)[0].mean() for raster in source.rasters] == [50, 50]
    reopened = Source.open(str(tmp_path / "a.tif"), Options(), 8, 0, reading=source.reading())
    assert reopened.bands == (BandInfo("ndsm", unit="m", scale=0.2),)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_default_names_apply_to_8_bit_files_only(tmp_path, dtype):
    with pytest.raises(UserError, match=rf"of {dtype}.*data\.bands"):
        open_source(write(tmp_path / "a.tif", noise(8, 8, len(FIVE), dtype=dtype)))


def test_sentinel2_names_match_common_names(tmp_path):
    pixels = noise(8, 8, 4)
    path = write(tmp_path / "a.tif", pixels, ("B02", "B03", "B04", "B08"))
    source = open_source(path, use_bands=("nir", "red"))
    assert np.array_equal(source.select(source.rasters[0], read_all(source.rasters[0])[0]), pixels[..., [3, 2]])
    assert source.reading()["overruled_names"] == []
    weights = Pretrained({}, {}, None, tuple(Band(name, 0, 1) for name in ("red", "green", "blue")), {})
    renamed = meaning.rename_matching_bands(weights, open_source(path).names)
    assert [band.name for band in renamed.bands] == ["b04", "b03", "b02"]


def test_public_weights_keep_their_normalization_on_widened_bytes():
    weights = Pretrained({}, {}, None, (Band("red", 120, 60),), {})
    for value_type, expected_mean in (("uint8", 120), (None, 90)):
        measured = Band("red", 90, 40, value_type=value_type)
        assert meaning.model_bands(weights, [measured], "uint16", "")[0].mean == expected_mean


@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
def test_a_small_undeclared_corner_is_found(tmp_path, corner):
    pixels = noise(300, 300, 3)
    pixels[:: corner[0] or 1, :: corner[1] or 1][:10, :10] = 0
    path = write(tmp_path / "a.tif", pixels, FIVE[:3])
    with pytest.raises(UserError, match=r"corner of \S+a\.tif are 0"):
        open_source(path).measure_bands(1, count=2)


def test_a_declaration_that_would_be_ignored_is_refused(tmp_path):
    path = write_bands(tmp_path / "a.tif", noise(8, 8, 1), [BandInfo("ndsm", unit="m")])
    with pytest.raises(UserError, match=r"has ndsm@0\.2m, but \S+ declares ndsm@1m"):
        open_source(path, bands="ndsm@0.2m")


def test_a_model_of_raw_counts_is_told_the_scale_of_all_bands_at_once(tmp_path):
    for name, offset in (("new", -0.1), ("old", 0)):
        bands = [BandInfo(band_name, scale=1e-4, offset=offset) for band_name in ("red", "nir")]
        write_bands(tmp_path / f"{name}.tif", 2000 + noise(8, 8, 2, dtype="uint16"), bands, nodata=0)
    source = open_source(tmp_path)
    assert source.reading()["declared_nodata"] == 0
    measured, bands = source.measure_bands(1, count=2), (Band("red", 2000, 500), Band("nir", 3000, 500))
    description = {"bands": [{"name": "red"}, {"name": "nir"}], "dtype": "uint16", **source.reading()}
    weights = Pretrained({}, {}, "mae", bands, {}, "uint16", description=description)
    with pytest.raises(UserError, match="--model-bands") as error:
        meaning.model_bands(weights, measured, source.dtype, "", any_range=True)
    declared_weights = rename_bands(weights, str(error.value).rpartition(" ")[2].removesuffix("."), "--model-bands")
    assert [band.mean for band in meaning.model_bands(declared_weights, measured, source.dtype, "")] == [2000, 3000]
    assert declared_weights.description["bands"][1]["offset"] == -0.1


def test_embedding_never_takes_the_statistics_of_one_call_by_default(tmp_path):
    def open_bands(weights, dtype, **options):
        path = write(tmp_path / f"{dtype}.tif", noise(8, 8, 1, dtype=dtype), ["red"])
        return open_input(Network(weights), path, Options(prefix="--"), False, None, **options).bands

    weights = Pretrained({}, {}, None, (Band("red", np.nan, np.nan),), {})
    assert open_bands(weights, "uint8")[0].mean == pytest.approx(0.485 * 255)
    with pytest.raises(UserError, match=r"--model-bands red@STEP.*--data-statistics"):
        open_bands(weights, "uint16")
    assert open_bands(rename_bands(weights, "red@2", ""), "uint16")[0].mean == pytest.approx(2 * 0.485 * 255)
    assert open_bands(weights, "uint16", data_statistics=True)[0].mean == pytest.approx(noise(8, 8, 1).mean())
