"""Runs that are killed, or run out of disk."""

import random
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from satjax.training.checkpoints import saved_steps
from satjax.weights.model_folder import load_model
from tests.helpers import command, losses, train_by_command, wait_for_step

pytestmark = pytest.mark.slow


def arguments(workdir, steps):
    keys = {"steps": steps, "log_every": 1, "checkpoint_every": 10, "data.val_crops": 8}
    return "--config=scalemae_5band:tiny", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in keys.items())


def test_twenty_kills_leave_the_weights_of_an_unbroken_run(tmp_path):
    unbroken, killed, draw, kills_in_a_save = tmp_path / "unbroken", tmp_path / "killed", random.Random(0), 0
    train_by_command(*arguments(unbroken, 300))
    for kill in range(20):
        process = subprocess.Popen(**command(*arguments(killed, 300)), stderr=subprocess.DEVNULL)
        if kill % 5 == 0:  # While it starts, or restores.
            time.sleep(draw.uniform(1, 6))
        else:  # A step's line is written just before its save.
            wait_for_step(process, killed, max(losses(killed), default=0) // 10 * 10 + 10 if kill > 1 else 10)
            time.sleep(draw.choice([0.15, 0.3, 2]) * draw.random())
        process.kill()
        assert process.wait() == -signal.SIGKILL
        kills_in_a_save += any(killed.glob("checkpoints/*tmp*"))
    train_by_command(*arguments(killed, 300))
    assert kills_in_a_save >= 3
    assert losses(killed) == losses(unbroken)
    np.testing.assert_equal(load_model(killed / "model"), load_model(unbroken / "model"))
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["290", "300"]
    assert not list(killed.rglob(".satjax-partial*"))


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("may not mount a small disk")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_is_named_and_costs_nothing_older(small_disk):
    workdir, filler = small_disk / "run", small_disk / "filler"
    train_by_command(*arguments(workdir, 20))
    for room in (0, 150_000, 400_000):  # For nothing; for the logs; and for the model too.
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        done = subprocess.run(**command(*arguments(workdir, 50)), capture_output=True, check=False, timeout=300)
        assert done.returncode == 1 and "No space left on device. What was saved" in done.stderr, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        assert saved_steps(workdir / "checkpoints") == [10, 20] and load_model(workdir / "model")
        filler.unlink()
    assert "Resuming at step 20" in train_by_command(*arguments(workdir, 50)).stderr
