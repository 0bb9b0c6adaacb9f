import functools

import jax
import numpy as np
import pytest

from satjax.config import load_config
from satjax.data.types import Band, Batch
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.weights.model_folder import to_tensors
from tests.helpers import FIVE

BANDS = [Band(name, mean=100, std=50) for name in FIVE]
KEYS = jax.random.split(jax.random.key(0), 2)


def make_batch(size=64, rows=2):
    pixels = np.random.default_rng(0).normal(100, 50, (rows, size, size, 5)).astype(np.float32)
    ones = np.ones(rows, np.float32)
    return Batch(pixels, np.ones(pixels.shape[:3], bool), np.full(rows, size), ones, np.arange(rows), ones)


def make_task(spec, **overrides):
    return build_task(load_config(spec, overrides), BANDS, Compute())


@functools.cache
def trainable(name):
    task = make_task(f"{name},tiny" if ":" in name else f"{name}:tiny")
    variables = jax.jit(task.initialise)(jax.random.key(0), make_batch())

    def loss(params, batch):
        return tuple(task.loss(variables._replace(params=params), batch, KEYS).loss)

    # Waited for, since JAX reads a batch in place and later, and tests change theirs.
    with_gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))
    return task, variables, lambda batch: jax.device_get(with_gradient(variables.params, batch))


def test_vit_l_has_the_published_parameter_count():
    shapes = jax.eval_shape(make_task("scalemae_5band").initialise, jax.random.key(0), make_batch(448))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes.params)) == 323_155_722


@pytest.mark.parametrize(
    "name",
    [
        "scalemae_5band:fast",
        "mae",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("scalemae_5band", "simmim_swin")),
    ],
)
def test_what_lies_under_nodata_reaches_neither_loss_nor_gradient(name):
    *_, loss = trainable(name)
    batch, results = make_batch(), []
    (_, whole_count), _ = loss(batch)
    batch.valid[:, :, 20:41] = False
    for fill in (0, np.nan, np.inf):
        batch.pixels[~batch.valid] = fill
        results.append(loss(batch))
    np.testing.assert_equal(results[1:], results[:2])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results[0]))
    assert 0 < results[0][0][1] < 0.75 * whole_count


@pytest.mark.parametrize("name", ["scalemae_5band", "mae"])
def test_padding_rows_add_nothing(name):
    *_, loss = trainable(name)
    (total, count), gradient = loss(make_batch()._replace(weight=np.zeros(2, np.float32)))
    assert total == count == 0
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_the_edge_of_nodata_is_no_feature_in_the_targets():
    task, batch = make_task("scalemae_5band:tiny"), make_batch()
    batch.pixels[:], batch.valid[:, :, 20:41] = 200, False
    goals = jax.jit(lambda: task._goals(task.views(batch, KEYS)))()
    for name, level in (("low", 2), ("high", 0)):
        assert np.abs((goals[name].pixels - level) * (goals[name].weight > 0)).max() < 1e-4
    assert goals["low"].weight.sum() == goals["high"].weight.sum()


def test_the_position_scale_is_the_ground_size_of_an_input_pixel():
    task, batch = make_task("scalemae_5band:tiny"), make_batch(rows=64)
    side = np.tile([64, 20], 32)  # The small tiles are enlarged, and the rest of their buffer is never read.
    gsd = np.repeat(np.float32([0.5, 1.25]), 32)
    batch.pixels[:] = 100 + 50 * np.arange(64)[:, None] * gsd[:, None, None, None]  # Distance eastwards.
    batch.pixels[1::2, 20:], batch.pixels[1::2, :, 20:] = np.nan, np.nan
    views = jax.jit(task.views)(batch._replace(side=side, gsd=gsd), jax.random.split(jax.random.key(0), 64))
    slope = np.asarray(views.image[:, 0, -1, 0] - views.image[:, 0, 0, 0]) / 31
    np.testing.assert_allclose(np.abs(slope), views.scale, rtol=1e-4)
    assert np.isfinite(views.target).all() and views.valid.all()
    assert 20 < (slope < 0).sum() < 44
    area = ((views.scale / gsd * 31 + 1) / side) ** 2
    assert 0.19 < area.min() < 0.3 and 0.9 < area.max() < 1.001


def test_validation_loss_is_the_training_loss():
    task, variables, loss = trainable("scalemae_5band")
    scores = jax.jit(task.metrics)(variables, make_batch(), KEYS)
    np.testing.assert_allclose(scores["loss"], loss(make_batch())[0], rtol=1e-5)


def test_loss_options():
    task, variables, _ = trainable("scalemae_5band")
    other = make_task("scalemae_5band:tiny", **{"loss.high_norm": "l1", "loss.high_weight": 0.5, "loss.low_blur": 1})
    views = jax.jit(task.views)(make_batch(), KEYS)
    drawn, goals = jax.jit(
        lambda: (task.draw(task.decode(variables.params, views), views.hidden), task._goals(views))
    )()
    terms = jax.jit(other.objective)(variables.params, views).metrics
    flat = views.target.mean((1, 2))[:, None, None, None]
    np.testing.assert_allclose(terms["high_loss"].sum, 0.5 * np.abs(drawn["high"] - goals["high"].pixels).sum(), 1e-4)
    np.testing.assert_allclose(terms["low_loss"].sum, 4 * np.square(drawn["low"] - flat).sum(), 1e-4)


def test_mae_equals_an_implementation_from_pytorchs_own_layers():
    torch = pytest.importorskip("torch")
    from benchmarks.torch_scalemae import positions

    task, variables, loss = trainable("mae")
    views = jax.device_get(jax.jit(task.views)(make_batch(), KEYS))
    weights = {name: torch.tensor(value) for name, value in to_tensors(variables.params).items()}
    functional, one = torch.nn.functional, torch.ones(2)

    def pair(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def transformer(x, prefix, depth):
        width = x.shape[-1]
        names = {"self_attn.in_proj_": "attn.qkv", "self_attn.out_proj.": "attn.proj", "linear1.": "mlp.fc1"}
        names |= {"linear2.": "mlp.fc2", "norm1.": "norm1", "norm2.": "norm2"}
        for block in range(depth):
            layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", 1e-6, True, True)
            layer.load_state_dict(
                {
                    theirs + part: weights[f"{prefix}blocks.{block}.{ours}.{part}"]
                    for theirs, ours in names.items()
                    for part in ("weight", "bias")
                }
            )
            x = layer(x)
        return functional.layer_norm(x, (width,), *pair(f"{prefix}norm"), 1e-6)

    images, rows = torch.tensor(views.image).permute(0, 3, 1, 2), torch.arange(2)[:, None]
    visible, hidden = torch.tensor(views.visible), torch.tensor(views.hidden)
    x = functional.conv2d(images, *pair("patch_embed.proj"), stride=8).flatten(2).mT + positions(4, 32, one)
    x = transformer(torch.cat([weights["cls_token"].expand(2, -1, -1), x[rows, visible]], 1), "", 2)
    x, grid = functional.linear(x, *pair("decoder_embed")), weights["mask_token"].repeat(2, 16, 1)
    grid[rows, visible] = x[:, 1:]
    x = transformer(torch.cat([x[:, :1], grid + positions(4, 16, one)], 1), "decoder_", 1)[:, 1:]
    target = images.reshape(2, 5, 4, 8, 4, 8).permute(0, 2, 4, 3, 5, 1).reshape(2, 16, -1)
    target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
    expected = (functional.linear(x, *pair("decoder_pred")) - target)[rows, hidden].square().mean()
    (total, count), _ = loss(make_batch())
    assert total / count == pytest.approx(expected.item(), rel=1e-5)


def test_normalised_targets_weigh_dull_ground_like_bright():
    task, batch = make_task("scalemae_5band:tiny", **{"loss.normalise_patches": True}), make_batch()
    silent = jax.tree.map(np.zeros_like, trainable("scalemae_5band")[1])
    batch.pixels[1] = 100 + (batch.pixels[1] - 100) / 20
    scores = jax.jit(task.loss)(silent, batch, KEYS).metrics
    assert [scores[name].sum / scores[name].count for name in ("low_loss", "high_loss")] == pytest.approx([5, 5], 0.01)


def test_simmims_loss_is_the_mean_absolute_error_of_hidden_pixels():
    task = make_task("simmim_swin:tiny", **{"model.name": "vit-pico/8", "model.mask_size": 16, "model.input_size": 96})

    @jax.jit
    def run(batch):
        variables, views = task.initialise(KEYS[0], batch), task.views(batch, KEYS)
        predicted = task.model.apply({"params": variables.params}, views.image, views.scale, views.visible)
        return task.loss(variables, batch, KEYS).loss, abs(predicted - views.target), views.hidden

    loss, errors, hidden = jax.device_get(run(make_batch()))
    by_cell = errors.reshape(2, 6, 16, 6, 16, 5).mean((2, 4, 5)).reshape(2, 36)
    assert hidden.shape == (2, 22)
    assert loss.sum / loss.count == pytest.approx(np.take_along_axis(by_cell, hidden, 1).mean(), rel=1e-4)


def test_the_light_decoder_has_the_published_targets_and_loss():
    def silent_scores(name, **changes):
        """With weights of 0 every prediction is 0, so the loss is that of the targets alone."""
        task, zeros = make_task("scalemae_5band:tiny", **changes), jax.tree.map(np.zeros_like, trainable(name)[1])
        return jax.jit(lambda: (task.loss(zeros, make_batch(), KEYS).loss, task.metrics(zeros, make_batch(), KEYS)))()

    whole, light = silent_scores("scalemae_5band"), silent_scores("scalemae_5band:fast", **{"model.head": "linear"})
    assert {"loss", "error/nir", "visible_mean_error/nir"} <= light[1].keys() == whole[1].keys()
    np.testing.assert_allclose(jax.tree.leaves(light), jax.tree.leaves(whole), rtol=1e-5)
