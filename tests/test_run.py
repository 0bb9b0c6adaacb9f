"""Whole runs. In this process they use two devices; the processes that they start use one."""

import json
import shutil
import signal
import subprocess

import filelock
import numpy as np
import pytest
import rasterio
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import satjax
from satjax.data.batches import Loader
from satjax.errors import UserError
from satjax.weights.model_folder import load_model
from satjax.weights.pretrained import open_pretrained
from tests.helpers import FIVE, command, losses, metrics, noise, wait_for_step, write

# An odd batch is padded on two devices.
KEYS = {
    "steps": 300,
    "batch_size": 3,
    "log_every": 10,
    "checkpoint_every": 100,
    "data.val_crops": 6,
    "precision": "float32",
}
ARGUMENTS = ["--config=scalemae_5band:tiny", *(f"--config.{key}={value}" for key, value in KEYS.items())]


def train(workdir, **changes):
    return satjax.train(satjax.load_config("scalemae_5band:tiny", KEYS | changes), workdir)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    done = subprocess.run(**command(*ARGUMENTS), cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder / "runs/scalemae_5band_tiny_demo", done


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "run")


def test_the_demo_fills_its_workdir_and_says_that_it_is_synthetic(unbroken):
    workdir, done = unbroken
    assert "synthetic" in done.stderr.splitlines()[0]
    assert "report.html" in done.stdout and "--config.data.path=" in done.stdout
    lines, (tensors, model) = metrics(workdir), load_model(workdir / "model")
    assert [line["step"] for line in lines] == [1, *range(10, 301, 10)]
    assert all(line["synthetic"] and line["mfu"] > 0 and 0 <= line["input_wait"] <= 1 for line in lines)
    assert model["val_loss"] == min(line["val_loss"] for line in lines if "val_loss" in line)
    assert model["synthetic"] and tuple(band["name"] for band in model["bands"]) == FIVE
    assert model["gsd"]["reference"] == pytest.approx(0.25, rel=1e-3)
    assert tensors["patch_embed.proj.weight"].shape == (32, 5, 8, 8)
    assert json.loads((workdir / "config.json").read_text())["dataset"]["synthetic"]
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["200", "300"]
    report = (workdir / "report.html").read_text()
    assert "synthetic" in report and report.count("data:image/png") == 5 and "http" not in report.split("<img")[0]
    events = EventAccumulator(str(workdir)).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(losses(workdir))


def test_a_stopped_and_a_killed_run_end_with_the_unbroken_runs_weights(unbroken, tmp_path):
    def interrupt(after_step, number):
        process = subprocess.Popen(**command(*ARGUMENTS, f"--workdir={tmp_path}"), stderr=subprocess.DEVNULL)
        wait_for_step(process, tmp_path, after_step)
        process.send_signal(number)
        return process.wait()

    assert interrupt(10, signal.SIGTERM) == 128 + signal.SIGTERM
    assert (tmp_path / "checkpoints" / str(metrics(tmp_path)[-1]["step"])).exists()
    assert interrupt(230, signal.SIGKILL) == -signal.SIGKILL
    subprocess.run(**command(*ARGUMENTS, f"--workdir={tmp_path}"), check=True, capture_output=True)
    steps = [line["step"] for line in metrics(tmp_path)]
    assert steps == sorted(set(steps))
    assert metrics(tmp_path)[-1]["val_loss"] == metrics(unbroken[0])[-1]["val_loss"]
    np.testing.assert_equal(load_model(tmp_path / "model"), load_model(unbroken[0] / "model"))


@pytest.mark.slow
def test_a_run_from_one_device_resumes_on_two_with_the_same_losses(unbroken, copy):
    shutil.rmtree(copy / "checkpoints/300")
    assert train(copy).step == 300
    assert losses(copy) == pytest.approx(losses(unbroken[0]), rel=1e-4)


@pytest.mark.slow
def test_changes_are_applied_and_reported_or_refused_by_key(copy, capsys):
    before = (copy / "config.json").read_text()
    for changes in ({"seed": 1}, {"batch_size": 4}, {"model.name": "vit-nano/8"}, {"steps": 200}):
        with pytest.raises(UserError, match=next(iter(changes))):
            train(copy, **changes)
    assert (copy / "config.json").read_text() == before
    assert train(copy, checkpoint_every=50, steps=301).step == 301
    assert "Changed checkpoint_every from 100 to 50" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["added", "replaced"])
def test_changed_data_is_refused_unless_allowed(copy, capsys, change):
    if change == "added":
        write(copy / "synthetic_data/train/img/extra.tif", noise(64, 64, 5), FIVE)
    else:
        with rasterio.open(copy / "synthetic_data/train/img/IMG_synthetic_03.tif", "r+") as dataset:
            dataset.write(dataset.read()[:, ::-1])  # The same size and statistics.
    with pytest.raises(UserError, match="other files"):
        train(copy)
    if change == "added":
        before = json.loads((copy / "config.json").read_text())["dataset"]["bands"]
        assert train(copy, **{"data.allow_changes": True}).step == 300
        assert "24 then, 25 now" in capsys.readouterr().err
        assert json.loads((copy / "config.json").read_text())["dataset"]["bands"] == before


def test_no_run_overwrites_or_shares_another(copy):
    with filelock.FileLock(copy / ".lock"), pytest.raises(UserError, match="Another run"):
        train(copy)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(UserError, match="holds a model"):
        train(copy)


@pytest.mark.slow
def test_a_non_finite_step_is_skipped_and_many_stop_the_run(copy, monkeypatch, capsys):
    shutil.rmtree(copy / "checkpoints/300")
    read_batches, bad_steps = Loader.batches, range(285, 301)

    def read_non_finite_batches(self, start, stop):
        for batch in read_batches(self, start, stop):
            batch.gsd[np.isin(batch.number // 3 + 1, bad_steps)] = np.inf
            yield batch

    monkeypatch.setattr(Loader, "batches", read_non_finite_batches)
    with pytest.raises(UserError, match=r"not been finite since step 285\. The checkpoint of step 200 is intact"):
        train(copy)
    assert [path.name for path in (copy / "checkpoints").iterdir()] == ["200"]
    bad_steps = [205]
    assert train(copy, profile_step=250).step == 300
    assert "Skipped step 205" in capsys.readouterr().err
    assert sum(line["skipped_steps"] for line in metrics(copy)) == 1
    assert all(np.isfinite(tensor).all() for tensor in load_model(copy / "model")[0].values())
    assert list(copy.glob("profile/**/*.xplane.pb"))


@pytest.mark.slow
def test_mae_trains_on_users_files_and_keeps_their_text_as_text(tmp_path):
    names = ("<b>$x^", "vh")
    for number in range(3):
        pixels = noise(20 + 10 * number, 50, 2, number, np.float32)
        pixels[:5] = np.nan
        write(tmp_path / f"data/{number}.tif", pixels, names, step=10.0)
    config = satjax.load_config("mae:tiny", {"data.path": tmp_path / "data", "epochs": 4, "batch_size": 2})
    assert satjax.train(config, tmp_path / "run").step == 6
    _, model = load_model(tmp_path / "run/model")
    assert (model["step"], model["synthetic"], model["dtype"]) == (6, False, "float32")
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;$x^" in report and "<b>" not in report and "synthetic data" not in report


def test_a_workdir_and_a_model_in_format_1_open_and_resume(copy):
    later = {"position_table", "pooling", "window", "pad_first", "norm_epsilon", "mask_size", "normalise_patches"}
    later |= {"init", "init_bands", "init_new_bands", "init_statistics", "clip_norm", "probe", "measured_bands"}
    later |= {"head", "teacher", "kernels"}
    later |= {
        "unknown",
        "unknown_gsd",
        "classes",
        "overruled_names",
        "best_by",
        "schedule",
        "allow_overlap",
        "val_share",
    }
    for path in (copy / "config.json", copy / "model/satjax.json"):
        older = json.loads(path.read_text(), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in later})
        older.get("dataset", older).pop("initial_weights" if "dataset" in older else "nodata")
        path.write_text(json.dumps(older | {"format_version": 1}))
    weights = open_pretrained(str(copy))
    assert (weights.model["pooling"], weights.ground.unknown, weights.description["best_by"]) == ("cls", 1, "loss")
    shutil.rmtree(copy / "checkpoints/300")
    assert train(copy).step == 300


def test_a_complete_run_goes_on_saying_how_it_was_trained(copy):
    assert train(copy, learning_rate=0.5).step == 300
    assert json.loads((copy / "config.json").read_text())["learning_rate"] == 2e-3
