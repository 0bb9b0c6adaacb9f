import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_collections import ConfigDict

import satjax
from satjax.config import samples_at_once, settle
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.training import sharding
from satjax.training.optimiser import adamw
from satjax.training.step import Program
from tests.helpers import FIVE

VIT_L = [jax.ShapeDtypeStruct((width, 1024), np.float32) for width in (3072, 1024, 4096, 4096) * 24 * 4]


def group(devices, per_host, memory=72e9, **keys):
    return sharding.choose_group(satjax.load_config("mae", keys), VIT_L, sharding.Hardware(devices, per_host, memory))


@given(st.integers(1, 70), st.integers(1, 80), st.integers(1, 9))
def test_each_sample_has_one_row_and_a_micro_batch_is_the_same_on_any_devices(batch, micro, devices):
    rows = sharding.Rows(batch, samples_at_once(ConfigDict({"batch_size": batch, "micro_batch_size": micro})), devices)
    parts = rows.samples().reshape(devices, rows.micro_batches, -1).swapaxes(0, 1)
    assert [list(part[part >= 0]) for part in parts] == [
        list(range(start, min(start + micro, batch))) for start in range(0, batch, micro)
    ]


def test_the_state_is_replicated_while_it_fits_and_else_split_within_a_host():
    assert group(32, 8)[0] == 1
    assert group(32, 8, memory=10e9)[0] == 8
    assert group(32, 8, memory=10e9, sharding="replicate")[0] == 1
    assert group(32, 8, fsdp_group=16)[0] == 16


def test_fsdp_takes_the_largest_group_that_divides_and_says_so():
    assert [group(count, count, sharding="fsdp")[0] for count in range(1, 9)] == [1, 2, 1, 4, 1, 2, 1, 8]
    assert "No larger group divides" in group(5, 5, sharding="fsdp")[1]
    with pytest.raises(UserError, match="Use one of 1, 2"):
        group(6, 6, fsdp_group=3)


@pytest.fixture(scope="module")
def split():
    """A config, its program over two devices with FSDP, the compiled step and a batch."""
    keys = {"data.path": "unread", "sharding": "fsdp", "batch_size": 128, "precision": "float32", "warmup": 0}
    config = settle(satjax.load_config("mae:tiny", keys))
    task = build_task(config, [Band(name, 0, 1) for name in FIVE], Compute.for_mesh(sharding.make_mesh(group=2)))
    batch = blank_batch(128, 32, 5, "float32")
    batch.valid[:], batch.weight[:], batch.pixels[:] = True, 1, np.random.default_rng(0).random(batch.pixels.shape)
    program = Program(task, adamw(config, task), batch)
    return satjax.load_config("mae:tiny", keys), program, program.step.lower(program.shapes, batch).compile(), batch


def test_the_plan_gives_the_bytes_that_devices_really_hold(split):
    config, program, step, batch = split
    facts = satjax.plan(config, devices=2)
    state, _ = step(program.initialise(0), batch)
    leaves = jax.tree.leaves(state._replace(key=jax.random.key_data(state.key)))
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    assert facts["state_bytes_per_device"] == held < 0.55 * sum(leaf.nbytes for leaf in leaves)
    assert 0.3 < facts["estimated_activation_bytes_per_device"] / step.memory_analysis().temp_size_in_bytes < 3


def test_the_planned_batch_is_near_the_largest_that_the_estimate_admits():
    def plan(**keys):
        return satjax.plan(satjax.load_config("mae:tiny", keys), devices=2, memory_gb=0.05)

    largest = plan()["estimated_largest_micro_batch"]
    assert plan(batch_size=largest)["estimated_fit"] and not plan(batch_size=largest * 5 // 4)["estimated_fit"]


def test_a_non_finite_step_changes_no_weight_and_spoils_no_moment(split):
    _, program, step, batch = split
    state, _ = step(program.initialise(0), batch)
    before, pixels = jax.tree.map(np.array, state.variables.params), batch.pixels.copy()
    pixels[100] = np.inf
    state, metrics = step(state, batch._replace(pixels=pixels))
    np.testing.assert_equal(jax.tree.map(np.array, state.variables.params), before)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.optimiser))
    assert not any(jax.tree.leaves(metrics))
    moved = step(state, batch)[0].variables.params["decoder_pred"]["weight"]
    assert np.isfinite(moved).all() and not np.array_equal(moved, before["decoder_pred"]["weight"])
