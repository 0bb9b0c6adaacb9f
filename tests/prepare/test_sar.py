import jax
import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import satjax
from satjax.cli.app import main
from satjax.data import augment
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.geo import speckle
from satjax.prepare import sar as sar_module
from tests.helpers import metrics, open_raster, write


def speckled(scene, looks, seed=0):
    return (scene * np.random.default_rng(seed).gamma(looks, 1 / looks, scene.shape)).astype(np.float32)


def looks_of(power):
    return power.mean() ** 2 / power.var()


def decibels(path, *args, **options):
    (out,) = satjax.sar(path, path.with_name("out.tif"), *args, overwrite=True, **options)
    with rasterio.open(out) as file:
        return file.read()


@pytest.mark.parametrize("looks", [1, 5])
def test_the_filters_keep_the_mean_and_raise_the_looks_as_theory_says(looks):
    power = speckled(np.full((400, 400), 0.1), looks)
    results = speckle.multilook(power, 2, 4), speckle.lee(power, looks, 7), speckle.refined_lee(power, looks)
    assert [each.mean() for each in results] == pytest.approx([0.1] * 3, rel=0.05)
    assert results[0].mean() == pytest.approx(power.mean()) and looks_of(results[0]) == pytest.approx(
        8 * looks, rel=0.05
    )
    # A plain mean of 49 or 28 pixels is the most that they can reach. They fall short where speckle passes for detail.
    assert 0.45 * 49 < looks_of(results[1]) / looks < 49 and 0.45 * 28 < looks_of(results[2]) / looks < 28 * 1.1
    assert looks_of(speckle.refined_lee(power, None)) > 3 * looks


def test_lee_equals_its_formula_in_scipy():
    power = speckled(np.tile([0.02] * 9 + [0.3] * 9, (30, 3)), 4)
    mean, square = (ndimage.uniform_filter(x.astype(float), 5) for x in (power, power**2))
    share = np.maximum((square - mean**2 - mean**2 / 4) / (1.25 * (square - mean**2)), 0)
    np.testing.assert_allclose(
        speckle.lee(power, 4, 5)[2:-2, 2:-2], (mean + share * (power - mean))[2:-2, 2:-2], rtol=1e-4
    )


@pytest.mark.parametrize("direction", [(1, 0), (0, 1), (1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_refined_lee_keeps_edges_sharper(direction):
    distance = np.tensordot(direction, np.indices((200, 200)) - 100, 1)
    scene, near = np.where(distance < 0, 0.02, 0.1), np.abs(distance + 0.5) < 3
    power = speckled(scene, 5)
    plain, refined = (
        np.abs(np.log(x / scene))[near].mean() for x in (speckle.lee(power, 5, 7), speckle.refined_lee(power, 5))
    )
    assert refined < 0.8 * plain


@settings(max_examples=8)
@given(st.sampled_from(sar_module.FILTERS), st.integers(1, 3), st.integers(1, 3), st.integers(0, 9))
def test_windows_give_the_whole_images_values_and_gaps_stay_gaps(tmp_path_factory, kind, rows, columns, seed):
    power = speckled(np.full((70, 101, 2), 0.1), 3, seed)
    power[10:40, 30 + seed : 50] = np.nan
    path = write(tmp_path_factory.mktemp("sar") / "a.tif", np.nan_to_num(power, nan=-9999), nodata=-9999)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sar_module, "_BLOCK", 16)
        found = decibels(path, "power", (rows, columns), kind)
    looked = speckle.multilook(power[..., 1], rows, columns)
    whole = {
        "none": looked,
        "lee": speckle.lee(looked, 5 * rows * columns, 7),
        "refined-lee": speckle.refined_lee(looked, None),
    }
    np.testing.assert_array_equal(found[1], 10 * np.log10(whole[kind]))
    np.testing.assert_array_equal(np.isnan(found[1]), np.isnan(looked))


def test_one_scene_in_any_units_gives_equal_finite_decibels(tmp_path):
    power = speckled(np.full((30, 30, 1), 0.1), 1)
    power[5:20:3, 7] = 0
    with np.errstate(divide="ignore"):
        forms = {"power": power, "amplitude": power**0.5, "db": 10 * np.log10(power)}
    forms["complex"] = (power**0.5 * np.exp(1j * np.arange(30)[:, None])).astype(np.complex64)
    paths = {units: write(tmp_path / f"{units}_VV.tif", values) for units, values in forms.items()}
    found = [decibels(path, units, filter="none", clip="-40,-5") for units, path in paths.items()]
    np.testing.assert_allclose(found, [found[0]] * 4, atol=1e-4, equal_nan=False)
    assert (np.min(found), np.max(found)) == (-40, -5)
    raster = open_raster(tmp_path / "out.tif")
    assert (raster.naming.names, raster.bands[0].unit) == (("vv",), "dB")
    for stored, claimed in (("db", "power"), ("power", "db"), ("complex", "amplitude")):
        with pytest.raises(UserError, match=f"--units is {claimed}"):
            decibels(paths[stored], claimed)


def test_uncalibrated_counts_are_not_clipped_to_a_constant(tmp_path):
    counts = write(tmp_path / "a.tif", (100 * speckled(np.ones((30, 30, 1)), 5) ** 0.5).astype(np.uint16))
    with pytest.raises(UserError, match=r"above 40 dB.*Calibrate"):
        decibels(counts, "amplitude", clip="-25,0")
    assert np.median(decibels(counts, "amplitude")) == pytest.approx(40, abs=0.5)


def test_hundredths_of_decibels_and_a_corner_of_fill_are_refused(tmp_path):
    with pytest.raises(UserError, match="declare its scale"):
        decibels(write(tmp_path / "a.tif", np.full((9, 9, 1), -1300, np.int16)), "db")
    for fill in (0, -9999):
        corner = np.where(np.indices((60, 60)).sum(0) < 25, fill, 0.1).astype(np.float32)[..., None]
        with pytest.raises(UserError, match=f"--nodata={fill}"):
            decibels(write(tmp_path / "a.tif", corner), "power")


def test_control_points_follow_the_multilook_and_a_border_is_asked_about(real_data, tmp_path, capsys):
    source = real_data / "awkward/sentinel1_grd_gcp_only.tif"
    arguments = ["sar", str(source), "--units=amplitude", "--multilook=2x4", f"--out={tmp_path}/a.tif"]
    assert main(arguments) == 2 and "--nodata=0" in capsys.readouterr().err and main([*arguments, "--nodata=0"]) == 0
    with rasterio.open(source) as given, rasterio.open(tmp_path / "a.tif") as found:
        assert found.gcps[1] == given.gcps[1] and np.isnan(found.read()).mean() == pytest.approx(0.019, abs=0.004)
        expected = [(point.row / 2, point.col / 4, point.x) for point in given.gcps[0]]
        np.testing.assert_allclose([(point.row, point.col, point.x) for point in found.gcps[0]], expected)
    (slc,) = satjax.sar(real_data / "awkward/sentinel1_slc_complex.tif", tmp_path / "slc", "complex", (1, 4))
    assert open_raster(slc).gsd == pytest.approx((4 * 4.3, 12.5), rel=0.15)


def test_added_speckle_has_the_looks_asked_for_in_radar_bands_alone():
    bands = [Band("vv", -10, 5, unit="dB"), Band("vh", 0.1, 0.05), Band("ndsm", 3, 2)]
    keys = jax.random.split(jax.random.key(0), 8)
    found = jax.jit(lambda x: augment.speckled(x, x == 0, bands, keys, 4))(np.zeros((8, 64, 64, 3), np.float32))
    changed = np.asarray(found)[np.any(found, (1, 2, 3))]
    assert 0 < len(changed) < 8 and not changed[..., 2].any()
    for power in (10 ** ((5 * changed[..., 0] - 10) / 10), 0.05 * changed[..., 1] + 0.1):
        assert (power.mean(), looks_of(power)) == pytest.approx((0.1, 4), rel=0.05)


@pytest.mark.slow
def test_a_swin_pretrains_and_then_segments_on_radar(real_data, tmp_path):
    keys = {"data.path": real_data / "sen1floods11"}
    first = satjax.train(satjax.load_config("sar_swin:pretrain,tiny", keys), tmp_path / "a").workdir
    second = satjax.train(
        satjax.load_config("sar_swin:tiny", keys | {"init": first, "steps": 150}), tmp_path / "b"
    ).workdir
    assert metrics(second)[-1]["val_miou"] > 0.5  # The most that one class everywhere could score.
