import csv
import itertools
import json
import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet
import pytest
import rasterio
import rasterio.shutil
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rio_cogeo.cogeo import cog_validate

import satjax
from benchmarks.random_model import save_random_model
from satjax.cli.app import main
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.geo.mosaic import Mosaic
from satjax.inference import mapping, sliding
from tests.helpers import FIVE, command, noise, open_raster, run_python, write

BANDS = [*(Band(name, 64, 36) for name in FIVE[:4]), Band("ndsm", 64, 36, unit="m", scale=0.2)]
CODES = (0, 10, 255)


def folder_of(folder, config, codes=CODES, keys=None, **changes):
    return save_random_model(folder, satjax.load_config(config, keys), BANDS, codes, **changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("segmenter"), "segment_upernet:tiny", keys={"model.head": "linear"})


@pytest.fixture(scope="module")
def model(folder):
    return satjax.load(folder, "float32", batch_size=8)


def image(path, pixels, names=FIVE, heights=("m", 0.2), scale=1, **profile):
    with rasterio.open(write(path, pixels, names, **profile), "r+") as file:
        file.units = [heights[0] if name == "ndsm" else "" for name in names]
        file.scales = [heights[1] if name == "ndsm" else scale for name in names]
    return path


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def as_it_is(values, valid):
    return [jnp.where(valid, values, -1)]


@settings(max_examples=12)
@given(st.integers(1, 700), st.integers(1, 1100), st.sampled_from([128, 100, 85, 40]), st.integers(0, 9))
def test_a_per_pixel_model_gives_its_own_values_at_any_size_and_stride(tmp_path_factory, height, width, stride, seed):
    ramp = np.add.outer(np.arange(height), 2 * np.arange(width)).astype(np.float32)[..., None]
    ramp[: seed * height // 10, : seed * width // 10] = np.nan
    mosaic = Mosaic.of([open_raster(write(tmp_path_factory.mktemp("ramp") / "a.tif", ramp))], lambda _, pixels: pixels)

    def run(windows):
        return (np.pad(np.nan_to_num(x), ((0, 128 - len(x)), (0, 128 - x.shape[1]), (0, 0))) for x, _ in windows)

    slider, found = sliding.Slider(mosaic, sliding.Sliding(128, stride), run, as_it_is), np.full((height, width), -1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding, "_PANEL_PIXELS", (512, 512))
        for top, left, (values,) in (block for _, blocks in slider.blocks(slider.strips()) for block in blocks):
            found[top : top + values.shape[1], left : left + values.shape[2]] = values[0]
    np.testing.assert_allclose(found, np.nan_to_num(ramp[..., 0], nan=-1), rtol=1e-5, atol=1e-3)


def test_a_real_model_has_no_step_at_the_joins_of_its_windows(model):
    ramp = np.broadcast_to(np.linspace(20, 120, 400)[:, None], (64, 400, 5)).astype(np.uint8)

    def peak(overlap):
        """The largest step from one column to the next, over the larger of the steps on its two sides."""
        steps = np.abs(np.diff(model.predict(ramp, probabilities=True, overlap=overlap), axis=1)).mean((0, 2))
        return (steps[1:-1] / np.maximum(steps[:-2], steps[2:]).clip(steps.mean())).max()

    assert peak(1 / 3) < 1.5 and peak(0) > 10


@pytest.mark.parametrize("shape", [(257, 601), (20, 20)])
def test_the_map_is_a_cog_on_the_inputs_grid_with_the_users_codes_and_a_nodata_of_its_own(model, tmp_path, shape):
    pixels = noise(*shape, 5)
    pixels[5:9, :7] = 0
    path = model.predict(image(tmp_path / "a.tif", pixels, nodata=0), tmp_path / "map.tif", probabilities=True)
    with rasterio.open(path) as found, rasterio.open(tmp_path / "a.tif") as given:
        assert (found.shape, found.transform, found.crs) == (given.shape, given.transform, given.crs)
        assert found.nodata not in CODES and found.colormap(1)[10][:3] == (37, 128, 254)
        assert found.tags(1)["CLASS_255"] == "class 255" and bool(found.overviews(1)) == (shape[1] > 512)
        codes = found.read(1, masked=True)
    np.testing.assert_array_equal(codes.mask, ~pixels.any(-1))
    percent = read(tmp_path / "map.probabilities.tif")
    assert np.mean(np.array(CODES)[percent.argmax(0)] == codes) > 0.97 and set(np.unique(codes.compressed())) <= set(
        CODES
    )
    assert np.abs(percent.sum(0, int)[~codes.mask] - 100).max() <= 1
    assert all(cog_validate(tmp_path / name, strict=True)[0] for name in ("map.tif", "map.probabilities.tif"))
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        "a.tif",
        "map.probabilities.tif",
        "map.tif",
        "map.tif.aux.xml",
    ]
    np.testing.assert_array_equal(model.predict(pixels, nodata=0, gsd=0.20008).filled(), codes.filled())


def test_a_map_of_one_window_is_what_evaluate_scores(model, folder, tmp_path):
    codes = model.predict(image(tmp_path / "images/a.tif", noise(64, 64, 5)))
    write(tmp_path / "masks/a.tif", codes.data[..., None])
    assert satjax.evaluate(folder, tmp_path, precision="float32")["accuracy"] == 1 and len(np.unique(codes)) == 3


def test_tiles_give_the_map_of_the_raster_that_they_were_cut_from(model, tmp_path):
    pixels = noise(150, 230, 5)
    pixels[100:, 190:] = 0
    for top, left in set(itertools.product((0, 100), (0, 70, 140, 190))) - {(100, 190)}:
        order, origin = (-1) ** left, (500_000 + left / 5, 10_000 - top / 5)
        part = pixels[top : top + 100, left : left + 70, ::order]
        image(tmp_path / f"tiles/{top}_{left}.tif", part, FIVE[::order], origin=origin, nodata=0)
    whole = model.predict(image(tmp_path / "whole.tif", pixels, nodata=0), tmp_path / "a.tif")
    with rasterio.open(whole) as one, rasterio.open(model.predict(tmp_path / "tiles", tmp_path / "b.tif")) as other:
        assert one.transform.almost_equals(other.transform) and (one.read() == other.read()).all()
    image(tmp_path / "tiles/off.tif", pixels, origin=(500_000.1, 10_000), nodata=0)
    with pytest.raises(UserError, match=r"off\.tif do not line up"):
        model.predict(tmp_path / "tiles", tmp_path / "c.tif")


def test_a_folder_of_maps_goes_on_after_those_that_are_done_and_replaces_no_others(model, tmp_path, capsys):
    for name in ("a/1", "b/1"):
        image(tmp_path / f"in/{name}.tif", noise(30, 40, 5), crs=None, transform=None)
    model.predict(tmp_path / "in", tmp_path / "out")
    (tmp_path / "out/b/1.tif").unlink()
    model.predict(tmp_path / "in", tmp_path / "out")
    assert "1 map in" in capsys.readouterr().err and read(tmp_path / "out/b/1.tif").shape == (1, 30, 40)
    with pytest.raises(UserError, match="--overwrite"):
        model.predict(tmp_path / "in", tmp_path / "out", overlap=0.5)
    with pytest.raises(UserError, match="would replace"):
        model.predict(tmp_path / "in", tmp_path / "in", overwrite=True)


def test_changes_beneath_a_vrt_or_a_world_file_are_seen_and_no_input_is_replaced(model, tmp_path):
    rasterio.shutil.copy(image(tmp_path / "s.tif", noise(64, 64, 5)), tmp_path / "s.vrt", driver="VRT")
    before = read(model.predict(tmp_path / "s.vrt", tmp_path / "out", probabilities=True) / "s.tif")
    image(tmp_path / "s.tif", noise(64, 64, 5, seed=1))
    assert (read(model.predict(tmp_path / "s.vrt", tmp_path / "out", overwrite=True) / "s.tif") != before).any()
    assert not (tmp_path / "out/s.probabilities.tif").exists()
    with pytest.raises(UserError, match=r"would replace .*s\.tif"):
        model.predict(tmp_path / "s.vrt", tmp_path, overwrite=True)
    Image.fromarray(noise(9, 9, 3)).save(tmp_path / "w.png")
    for x in (1000, 5000):
        (tmp_path / "w.pgw").write_text(f"1\n0\n0\n-1\n{x + 0.5}\n2000\n")
        assert open_raster(tmp_path / "w.png").header.place.x == x


def test_bands_go_by_name_and_values_by_their_units(model, tmp_path):
    pixels = noise(64, 64, 5)

    def shares(name, *args, **options):
        return model.predict(image(tmp_path / f"{name}.tif", *args, **options), probabilities=True)

    expected, deep = shares("plain", pixels), pixels.astype(np.uint16) * 257
    np.testing.assert_array_equal(shares("swapped", pixels[..., ::-1], FIVE[::-1]), expected)
    np.testing.assert_allclose(
        shares("feet", deep, heights=("ft", 0.2 / 0.3048 / 257), scale=1 / 257), expected, atol=1e-4
    )
    with pytest.raises(UserError, match="lacks nir"):
        shares("four", pixels[..., [0, 1, 2, 4]], (*FIVE[:3], "ndsm"))
    with pytest.raises(UserError, match=r"band red as uint8 .* uint16"):
        shares("deep", deep)
    with pytest.raises(UserError, match=r"band ndsm as uint8 x 0\.2 in m.*furlong"):
        shares("furlongs", pixels, heights=("furlong", 1))


def test_another_gsd_is_resampled_for_the_model_and_mapped_back(model, tmp_path, capsys):
    pixels = noise(64, 64, 5)
    fine = model.predict(image(tmp_path / "a.tif", pixels.repeat(4, 0).repeat(4, 1), step=0.05))
    assert "resampled by 0.25" in capsys.readouterr().err and np.mean(fine[2::4, 2::4] == model.predict(pixels)) > 0.95
    with pytest.raises(UserError, match="window would be 1 pixels"):
        model.predict(pixels, gsd=10)


def test_with_turns_the_map_turns_with_the_image(model):
    pixels = noise(64, 64, 5)
    one, other = model.predict(np.stack([pixels, np.rot90(pixels)[::-1]]), augment="turns", probabilities=True)
    np.testing.assert_allclose(np.rot90(one)[::-1], other, atol=1e-4)
    assert np.abs(one - model.predict(pixels, probabilities=True)).max() > 0.05


def test_a_stopped_map_goes_on_without_its_finished_strips_and_skips_empty_windows(model, tmp_path, monkeypatch):
    pixels, counts, run = noise(1600, 100, 5), [], mapping.MapJob._run
    pixels[600:900] = 0
    path = image(tmp_path / "a.tif", pixels, nodata=0)

    def counted(job, windows, most=None):
        counts.append(0)
        for result in run(job, windows):
            counts[-1] += 1
            if counts[-1] == most:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(mapping.MapJob, "_run", counted)
    whole = read(model.predict(path, tmp_path / "whole.tif"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mapping.MapJob, "_run", lambda *both: counted(*both, most=50))
        model.predict(path, tmp_path / "map.tif")
    assert not (tmp_path / "map.tif").exists()
    np.testing.assert_array_equal(read(model.predict(path, tmp_path / "map.tif")), whole)
    assert counts[0] == 2 * (37 - 6) and counts[2] < counts[0] / 2


def start(*arguments):
    """The command, which ends by printing its peak memory."""
    code = "import satjax.cli.app as app, benchmarks.worker as worker; app.main(); print(worker.peak_host_bytes())"
    return subprocess.Popen(
        **command() | {"args": [sys.executable, "-c", code, *map(str, arguments)]}, stdout=subprocess.PIPE
    )


@pytest.mark.slow
def test_a_killed_command_writes_the_same_map(folder, tmp_path):
    arguments = "predict", folder, image(tmp_path / "a.tif", noise(6000, 2000, 5)), "--out"
    start(*arguments, tmp_path / "whole.tif").communicate()
    for strips in (2, 7):
        with start(*arguments, tmp_path / "map.tif") as process:
            while len(list(tmp_path.glob(".map.tif*/*/[0-9]*.npz"))) < strips:
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    start(*arguments, tmp_path / "map.tif").communicate()
    assert (tmp_path / "map.tif").read_bytes() == (tmp_path / "whole.tif").read_bytes()


@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_a_sparse_map(folder, tmp_path):
    peaks = []
    for side in (2000, 20_000):
        profile = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.2, 0, 500_000, 0, -0.2, 10_000), "nodata": 0}
        with rasterio.open(
            tmp_path / f"{side}.tif", "w", "GTiff", side, side, 5, dtype="uint8", tiled=True, sparse_ok=True, **profile
        ) as file:
            file.descriptions, file.units, file.scales = FIVE, [""] * 4 + ["m"], [1] * 4 + [0.2]
            for corner in range(0, side, 2000):
                file.write(noise(1000, 1000, 5).transpose(2, 0, 1), window=((corner, corner + 1000),) * 2)
        printed, _ = start(
            "predict", folder, tmp_path / f"{side}.tif", "--out", tmp_path / f"map{side}.tif"
        ).communicate()
        peaks.append(int(printed.split()[-1]))
    assert peaks[1] < 1.2 * peaks[0] and cog_validate(tmp_path / "map20000.tif", strict=True)[0]


@pytest.mark.slow
def test_the_example_goes_from_geotiffs_to_a_map(real_data, tmp_path):
    tile = real_data / "flair/test/D012_2019/Z13_AA/img/IMG_062871.tif"
    done = run_python("-m", "examples.geotiffs_to_map", real_data / "flair/train", tile, tmp_path, "segment_flair:tiny")
    assert "mIoU" in done.stdout and set(np.unique(read(tmp_path / "map.tif"))) <= set(range(1, 14))


def test_a_classifier_labels_images_and_maps_a_large_raster_chip_by_chip(tmp_path):
    classes = [{"code": code, "name": name} for code, name in enumerate(["=a", "b", "c"])]
    path = folder_of(tmp_path / "model", "classify:tiny", classes=classes)
    chips = np.stack([noise(32, 32, 5, n) // 4 + 60 * np.eye(5, dtype=np.uint8)[n % 5] for n in range(12)])
    chips[3] = 0
    for number, chip in enumerate(chips):
        image(tmp_path / f"chips/{number:02}.tif", chip, nodata=0)
    assert (
        main(
            [
                "predict",
                str(path),
                str(tmp_path / "chips"),
                f"--out={tmp_path}/a.csv",
                "--probabilities",
                "--precision=float32",
            ]
        )
        == 0
    )
    rows, model = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines())), satjax.load(path, "float32")
    labels = model.predict(chips, nodata=0)
    assert [row["label"] for row in rows] == [{None: "", "=a": "'=a"}.get(label, label) for label in labels]
    assert (
        labels[3] is None and len(set(labels)) > 2 and rows[0]["probability"] == rows[0][f"probability of {labels[0]}"]
    )
    large = image(
        tmp_path / "large.tif", np.vstack([np.hstack(chips[:6]), np.hstack(chips[6:])]).repeat(2, 0)[::2], nodata=0
    )
    with rasterio.open(model.predict(large, tmp_path / "map.tif")) as file:
        assert (
            file.res == pytest.approx((6.4, 6.4))
            and [model.classes.get(code) for code in file.read(1).ravel()] == labels
        )
    with pytest.raises(UserError, match="for a map"):
        model.predict(image(tmp_path / "huge.tif", noise(200, 200, 5)), tmp_path / "b.csv")


def test_features_of_images_and_of_patches_with_their_places(tmp_path):
    path = folder_of(
        tmp_path / "model",
        "mae:tiny",
        keys={"model.pooling": "mean", "model.input_size": 32, "model.name": "vit-pico/8"},
    )
    pixels, model = noise(32, 32, 5), satjax.load(path, "float32")
    pooled, patches = model.embed(pixels), model.embed(pixels, per_patch=True)
    np.testing.assert_allclose(patches.mean((0, 1)), pooled[0], atol=1e-5)
    image(tmp_path / "in/a/1.tif", pixels)
    wide = image(tmp_path / "in/b/wide.tif", np.tile(pixels, (1, 33, 1)), origin=(500_100, 10_000))
    assert (
        main(
            [
                "embed",
                str(path),
                str(tmp_path / "in"),
                f"--out={tmp_path}/a.parquet",
                f"--picture={tmp_path}/a.png",
                "--precision=float32",
            ]
        )
        == 0
    )
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet")
    assert table["left"].to_pylist() == [0, *range(0, 33 * 32, 32)] and json.loads(table.schema.metadata[b"geo"])
    np.testing.assert_allclose(table["features"].to_pylist(), pooled.repeat(34, 0), atol=1e-5)
    assert shapely.from_wkb(table["footprint"][0].as_py()).bounds == pytest.approx(
        (3, 0.090415, 3.000058, 0.090473), abs=1e-6
    )
    with rasterio.open(model.embed(wide, tmp_path / "a.tif", overlap=0, picture=tmp_path / "b.png")) as file:
        assert file.res == pytest.approx((1.6, 1.6)) and file.transform.c == 500_100
        np.testing.assert_allclose(file.read().transpose(1, 2, 0), np.tile(patches, (1, 33, 1)), atol=1e-5)
    assert all((tmp_path / name).stat().st_size > 2000 for name in ("a.png", "b.png"))
    coarse = image(tmp_path / "in/c/coarse.tif", pixels, step=1.6)
    np.testing.assert_allclose(model.embed(tmp_path / "in"), [pooled[0], pooled[0], model.embed(coarse)[0]], atol=1e-5)
    with pytest.raises(UserError, match="satjax embed"):
        model.predict(pixels)
