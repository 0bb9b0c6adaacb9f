import contextlib
import shutil

import jax
import numpy as np
import pytest

from satjax.errors import UserError
from satjax.tasks.task import Variables
from satjax.training import sharding
from satjax.training.checkpoints import Checkpoints, saved_steps
from satjax.training.step import State


def state(step):
    weights = {"weight": np.random.default_rng(step).integers(2**30, size=50_000, dtype=np.int32).view(np.float32)}
    return jax.device_put(State(Variables(weights, {}, {}), (), jax.random.key(0)), sharding.replicated(MESH))


MESH = sharding.make_mesh()


def save(folder, *steps):
    with contextlib.closing(Checkpoints(folder, keep=2)) as checkpoints:
        for step in steps:
            checkpoints.save(step, state(step))


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    content = bytearray(largest_file(folder).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(folder).write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a truncated file": lambda folder: largest_file(folder).write_bytes(largest_file(folder).read_bytes()[:999]),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "all files empty": lambda folder: [path.write_bytes(b"") for path in folder.rglob("*") if path.is_file()],
    "an empty folder": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_gives_way_to_an_older_one(tmp_path, capsys, damage):
    folder = tmp_path / "checkpoints"
    save(folder, 1, 2, 3)
    DAMAGE[damage](folder / "3")
    checkpoints = Checkpoints(folder, keep=2)
    np.testing.assert_array_equal(checkpoints.restore(state(0)).variables[0]["weight"], state(2).variables[0]["weight"])
    assert checkpoints.latest_step == 2 and "step 3 is damaged" in capsys.readouterr().err
    checkpoints.save(4, state(4))
    checkpoints.close()
    assert saved_steps(folder) == [2, 4] and len(list(tmp_path.glob("damaged_checkpoints/3_*"))) == 1


def test_nothing_moves_when_no_checkpoint_can_be_read(tmp_path):
    save(tmp_path, 1, 2)
    for step in "12":
        flip_a_bit(tmp_path / step)
    with pytest.raises(UserError, match=r"(?s)Cannot restore any.*step 2.*step 1"):
        Checkpoints(tmp_path, keep=2).restore(state(0))
    assert saved_steps(tmp_path) == [1, 2]
