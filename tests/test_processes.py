"""Runs of several real processes, over loopback."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from satjax.data import demo
from satjax.training.checkpoints import saved_steps
from satjax.weights.model_folder import load_model
from tests.helpers import command, losses, metrics, train_by_command, wait_for_step

# 7 samples divide among neither 2, 4 nor 5 devices, nor into micro-batches of 3.
KEYS = {
    "precision": "float32",
    "batch_size": 7,
    "steps": 16,
    "log_every": 1,
    "checkpoint_every": 8,
    "data.val_crops": 9,
}


def arguments(config, workdir, **keys):
    return f"--config={config}:tiny", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in (KEYS | keys).items())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives the workdir of a config's run in one process, on one device."""
    folder = tmp_path_factory.mktemp("alone")

    def workdir(config):
        if not (folder / config).exists():
            train_by_command(*arguments(config, folder / config))
        return folder / config

    return workdir


def assert_alike(workdir, reference):
    assert losses(workdir) == pytest.approx(losses(reference), rel=1e-4)
    assert metrics(workdir)[-1]["val_loss"] == pytest.approx(metrics(reference)[-1]["val_loss"], rel=1e-4)
    ours, theirs = (load_model(folder / "model")[0] for folder in (workdir, reference))
    np.testing.assert_allclose(ours["blocks.1.mlp.fc1.weight"], theirs["blocks.1.mlp.fc1.weight"], atol=1e-4)


def start_two(workdir, **keys):
    """Two processes of two devices each, once they are training, and their ids."""
    options = arguments("mae", workdir, sharding="fsdp", micro_batch_size=3, **keys)
    launcher = subprocess.Popen(**command(*options, processes=2, devices=2), stderr=subprocess.PIPE)
    wait_for_step(launcher, workdir, len(metrics(workdir)) + 2 if (workdir / "metrics.jsonl").exists() else 2)
    return launcher, list(map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()))


@pytest.mark.slow
def test_two_processes_train_as_one_does(alone, tmp_path):
    train_by_command(*arguments("mae", tmp_path, sharding="fsdp"), processes=2)
    assert_alike(tmp_path, alone("mae"))


@pytest.mark.slow
def test_a_signal_to_one_process_saves_all_and_a_dead_peer_ends_the_rest(alone, tmp_path):
    launcher, processes = start_two(tmp_path)
    os.kill(processes[1], signal.SIGTERM)
    said = launcher.communicate(timeout=300)[1]
    assert launcher.returncode == 128 + signal.SIGTERM and said.count("FSDP: 1 group of 4 devices") == 1, said
    assert saved_steps(tmp_path / "checkpoints") == [metrics(tmp_path)[-1]["step"]] != [16]
    assert len(list(tmp_path.glob("events.*"))) == 1

    launcher, processes = start_two(tmp_path)
    os.kill(processes[1], signal.SIGKILL)
    said = launcher.communicate(timeout=120)[1]
    assert "lost contact" in said or "heartbeat" in said, said

    train_by_command(*arguments("mae", tmp_path))
    assert_alike(tmp_path, alone("mae"))


@pytest.mark.slow
def test_an_error_in_the_first_process_is_printed_once(tmp_path):
    options = arguments("mae", tmp_path / "run", **{"data.path": tmp_path / "nowhere"})
    done = subprocess.run(**command(*options, processes=2), capture_output=True, check=False, timeout=120)
    assert done.returncode == 2 and done.stderr.count("does not exist") == 1 and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "devices", "keys"),
    [
        (2, 2, {"sharding": "replicate"}),
        (2, 2, {"fsdp_group": 2}),
        (1, 5, {"sharding": "fsdp"}),
        (1, 1, {"micro_batch_size": 3, "remat": True}),
    ],
)
def test_every_layout_gives_the_same_losses(alone, tmp_path, processes, devices, keys):
    train_by_command(*arguments("scalemae_5band", tmp_path, **keys), processes=processes, devices=devices)
    assert_alike(tmp_path, alone("scalemae_5band"))


@pytest.mark.slow
def test_two_processes_resume_a_run_of_one_past_a_damaged_checkpoint(alone, tmp_path):
    workdir = shutil.copytree(alone("mae"), tmp_path / "run")
    shutil.rmtree(workdir / "model")
    shutil.rmtree(workdir / "checkpoints/16/state/ocdbt.process_0")
    done = train_by_command(*arguments("mae", workdir, sharding="fsdp"), processes=2, devices=2)
    assert "step 16 is damaged" in done.stderr and "Resuming at step 8" in done.stderr
    assert_alike(workdir, alone("mae"))


@pytest.mark.slow
def test_two_processes_probe_and_fine_tune_a_swin_as_one_does(tmp_path):
    train, val = demo.write_chips(tmp_path / "chips")
    probing = {"data.path": train, "probe.train_path": train, "probe.test_path": val, "model.name": "swin-pico"}
    tuning = KEYS | {"data.path": train, "data.val_path": val, "init": tmp_path / "1", "learning_rate": 1e-4}
    tuning = [f"--config.{key}={value}" for key, value in tuning.items() if key != "data.val_crops"]
    for count in (1, 2):
        train_by_command(*arguments("mae", tmp_path / str(count), **probing), processes=count)
        options = "--config=classify:tiny", f"--workdir={tmp_path}/tuned{count}", "--config.sharding=fsdp"
        train_by_command(*options, *tuning, processes=count, devices=count)
    assert metrics(tmp_path / "2")[-1]["knn"] == pytest.approx(metrics(tmp_path / "1")[-1]["knn"], abs=0.005)
    assert losses(tmp_path / "tuned2") == pytest.approx(losses(tmp_path / "tuned1"), rel=1e-4)
    np.testing.assert_allclose(*(np.load(tmp_path / f"tuned{n}/validation_logits.npy") for n in (1, 2)), atol=1e-4)
