"""Whole training steps and predictions, with every kernel in Triton's interpreter."""

import itertools

import jax
import numpy as np
import optax
import pytest

from satjax.config import load_config, settle
from satjax.data.types import Band, blank_batch
from satjax.inference.passes import Runner
from satjax.models import swin, vit
from satjax.ops import kernel_tuning
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelSelection
from satjax.ops.kernel_tuning import compute_error
from satjax.tasks.build import build_task
from satjax.training import sharding
from satjax.training.step import Program, state_shapes

BANDS = [Band(name, 128, 64) for name in ("red", "nir")]
STORE_GRADIENT = optax.GradientTransformation(optax.tree.zeros_like, lambda gradient, *_: (gradient, gradient))
SCALEMAE = {"model.name": "vit-pico/4", "model.input_size": 8, "model.head_width": 64, "model.mask_ratio": 0.5}
SCALEMAE |= {"model.decoder_heads": 1, "loss.high_blur": 2}
CASES = {
    "scalemae": ("scalemae_5band:tiny", SCALEMAE, {"pixel_mlp", "paired_conv", "short_attention"}),
    "swin": (
        "classify:tiny",
        {"model.name": "swin-pico", "model.input_size": 20, "model.window": 3},
        {"short_attention"},
    ),
    "vit": ("classify:tiny", {"model.name": "vit-pico/2", "model.input_size": 16}, {"flash_attention"}),
}


@pytest.fixture(autouse=True)
def use_head_size_16(monkeypatch):
    monkeypatch.setitem(vit.SIZES, "pico", (16, 2, 1))
    monkeypatch.setitem(swin.SIZES, "pico", (16, 1, (2, 1)))


def create_batch(size, row_count):
    rng, batch = np.random.default_rng(0), blank_batch(row_count, size, len(BANDS), "uint8", classes=2)
    batch.pixels[:], batch.valid[:] = rng.integers(0, 256, batch.pixels.shape), rng.random(batch.valid.shape) > 0.01
    batch.number[:], batch.weight[:], batch.label[:, 0] = np.arange(row_count), 1, True
    return batch


def create_task(name, compute):
    spec, keys, _ = CASES[name]
    return build_task(settle(load_config(spec, keys)), BANDS, compute)


def create_state(task, batch):
    """Returns random weights, since the initial zeros of a head would stop every gradient."""
    rng, shapes = np.random.default_rng(0), state_shapes(task, STORE_GRADIENT, batch)
    arrays = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), shapes[:2])
    return shapes._make((*arrays, jax.random.key(0)))


def create_kernel_compute(mesh, remat=False):
    return Compute(platform="gpu", mesh=mesh, remat=remat, kernels=KernelSelection(90, 1, use_defaults=True))


@pytest.mark.parametrize(
    ("name", "fsdp_group", "micro_batch_count", "remat"),
    [
        ("vit", 2, 2, True),
        pytest.param("scalemae", 2, 1, False, marks=pytest.mark.slow),
        pytest.param("scalemae", 1, 2, True, marks=pytest.mark.slow),
        pytest.param("swin", 2, 2, True, marks=pytest.mark.slow),
        pytest.param("swin", 1, 1, False, marks=pytest.mark.slow),
        pytest.param("vit", 1, 1, False, marks=pytest.mark.slow),
    ],
)
def test_sharded_step_with_kernels_matches_the_plain_step(name, fsdp_group, micro_batch_count, remat, launched_kernels):
    def run_step(compute, micro_batch_count):
        task = create_task(name, compute)
        batch = create_batch(task.enlargement * task.input_size, row_count)
        state, metrics = Program(task, STORE_GRADIENT, batch, micro_batch_count).step(create_state(task, batch), batch)
        return jax.device_get((state.optimiser, metrics["loss"], metrics["gradient_norm"]))

    row_count = 2 * micro_batch_count
    expected = run_step(Compute(plain=True, mesh=sharding.make_mesh(jax.devices()[:1])), 1)
    actual = run_step(create_kernel_compute(sharding.make_mesh(group=fsdp_group), remat), micro_batch_count)
    assert expected[-1].sum > 0 and jax.jit(compute_error)(actual, expected) < 5e-3
    operations = CASES[name][2] | {"layer_norm", "mlp"}
    kernel_names = {f"_{operation}_{direction}" for operation in operations for direction in ("forward", "backward")}
    assert set(launched_kernels) == kernel_names | {"_resample"}


@pytest.mark.slow
def test_check_covers_every_operation_of_a_sharded_step(launched_kernels, monkeypatch, tmp_path):
    """With a clock on which each program is faster than the last, so that every kernel that agrees is selected."""
    monkeypatch.setenv("SATJAX_CACHE_DIR", str(tmp_path))
    milliseconds = itertools.count(1000, -1)
    monkeypatch.setattr(kernel_tuning, "_time_program", lambda *_: next(milliseconds))
    selection = KernelSelection(90, 1)
    task = create_task("scalemae", Compute(platform="gpu", mesh=sharding.make_mesh(), kernels=selection))
    batch = create_batch(16, 2)
    program = Program(task, STORE_GRADIENT, batch)
    results = kernel_tuning.tune_kernels(selection, lambda: program.trace_loss(batch, 2), differentiate=True)
    assert all(result.accepted and not result.failures for result in results.values()), results
    selection.pending_requests.clear()
    program.step.trace(program.shapes, batch)
    assert len({key.split()[0] for key in results}) == 6 and not selection.pending_requests


def test_sharded_prediction_with_kernels_matches_the_plain_form(launched_kernels):
    def predict_logits(compute):
        task, batch = create_task("vit", compute), create_batch(16, 2)
        variables = create_state(task, batch).variables
        return Runner(compute, 2).bound(lambda weights, rows: task.predict(weights, rows, rows.number), variables)(
            batch
        )

    mesh = sharding.make_mesh()
    actual, expected = map(predict_logits, (create_kernel_compute(mesh), Compute(plain=True, mesh=mesh)))
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-3)
    assert "_flash_attention_forward" in launched_kernels
