"""The jobs that the README promises, at their real size."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from satjax.weights.model_folder import load_model
from tests.helpers import FIVE, ROOT, command, metrics

pytestmark = pytest.mark.slow


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build"))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", source], check=True)
    shutil.rmtree(source)
    subprocess.run([tmp_path / "env/bin/satjax", "train", "--config=scalemae_5band"], cwd=tmp_path, check=True)
    workdir = tmp_path / "runs/scalemae_5band_demo"
    losses = [line["loss"] for line in metrics(workdir)]
    assert np.mean(losses[-5:]) < 0.75 * np.mean(losses[:5])
    assert (workdir / "report.html").exists() and load_model(workdir / "model")[1]["synthetic"]


def test_small_beats_the_visible_mean_on_unseen_tiles(real_data, tmp_path):
    data = f"--config.data.path={real_data}/flair/train", f"--config.data.val_path={real_data}/flair/test"
    subprocess.run(**command("--config=scalemae_5band:small", f"--workdir={tmp_path}", *data), check=True)
    last = metrics(tmp_path)[-1]
    assert all(last[f"val_error/{band}"] < 0.8 * last[f"val_visible_mean_error/{band}"] for band in FIVE)


def test_vit_l_steps_saves_and_resumes(real_data, tmp_path):
    options = f"--workdir={tmp_path}", f"--config.data.path={real_data}/flair", "--config.batch_size=4"
    for steps in (2, 4):
        arguments = command("--config=scalemae_5band", *options, f"--config.steps={steps}")
        done = subprocess.run(**arguments, check=True, capture_output=True)
    assert "Resuming at step 2" in done.stderr
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 4]
    assert sum(tensor.size for tensor in load_model(tmp_path / "model")[0].values()) == 323_155_722
    shutil.rmtree(tmp_path)  # About 9 GB.
