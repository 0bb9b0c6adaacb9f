import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from satjax.config import load_config
from satjax.data.types import Band, blank_batch
from satjax.models.named import named_encoder
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task

KEY, ONE = jax.random.key(0), np.ones(1, np.float32)
SMALL = ("vit-pico/8", "swin-pico")


def shapes(encoder, image, **options):
    init = functools.partial(encoder.init_with_output, method="features", **options)
    features, variables = jax.eval_shape(init, KEY, image, ONE)
    return features, variables["params"]


@pytest.mark.parametrize(
    ("size", "count"), [("t", 27_519_354), ("s", 48_837_258), ("b", 86_743_224), ("l", 194_995_476)]
)
def test_swin_sizes_are_timms(size, count):
    _, params = shapes(named_encoder(f"swin-{size}", Compute()), np.ones((1, 8, 8, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("shape", [(64, 96), (96, 64), (40, 200), (8, 8)])
def test_the_pyramid_has_the_stated_strides_and_keeps_rows_and_columns_apart(name, shape):
    encoder = named_encoder(name, Compute())
    features, _ = shapes(encoder, np.ones((1, *shape, 13)))
    assert [x.shape[1:3] for x in features.pyramid] == [tuple(-(-n // step) for n in shape) for step in encoder.strides]
    assert features.pooled.shape == (1, features.pyramid[-1].shape[-1])


@pytest.mark.parametrize("name", SMALL)
def test_hidden_cells_never_reach_an_encoder_and_the_gsd_does(name):
    encoder, shown = named_encoder(name, Compute(), gsd_encoding=True), np.array([[[False, True, False]] * 2] * 2)
    images = np.full((2, 32, 48, 5), np.nan, np.float32)
    images[:, :, 16:32] = 1
    run = jax.jit(functools.partial(encoder.init_with_output, method="features"))
    pooled = run(KEY, images, jnp.array([1, 2.5]), shown=shown)[0].pooled
    assert np.isfinite(pooled).all() and np.abs(pooled[0] - pooled[1]).max() > 1e-2


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("recipe", ["scalemae_5band", "mae", "simmim_swin", "classify"])
def test_every_head_fits_every_encoder(name, recipe):
    config = load_config(f"{recipe}:tiny", {"model.name": name, "model.input_size": 48, "remat": True})
    task = build_task(config, [Band("vv", 0, 1)], Compute(remat=True), Target(3))
    batch, keys = blank_batch(2, 40, 1, "float32", classes=3), jax.random.split(KEY)
    variables = jax.eval_shape(task.initialise, KEY, batch)
    assert jax.eval_shape(task.loss, variables, batch, keys).loss.sum.shape == ()


def test_drop_path_rises_with_depth_and_keeps_the_mean():
    gains = np.asarray(named_encoder("swin-pico", Compute()).drop_path(jax.random.split(KEY, 4000), 0.4))
    np.testing.assert_allclose((gains == 0).mean((0, 2)), [0, 0.1, 0.2, 0.3, 0.4], atol=0.02)
    np.testing.assert_allclose(gains.mean((0, 2)), 1, atol=0.03)


@pytest.mark.parametrize(("name", "blocks"), [("vit-pico/8", 2), ("swin-pico", 5)])
def test_rates_decay_by_block_from_the_head_down_but_not_from_scratch(name, blocks):
    def groups(**keys):
        task = build_task(load_config("classify:tiny", {"model.name": name, "layer_decay": 0.5, **keys}), (), Compute())
        _, params = shapes(task.model.encoder, np.ones((1, 32, 32, 3)))
        flat = traverse_util.flatten_dict({"encoder": params, "head": {"weight": np.ones((2, 2))}}, sep=".")
        return {path: task.group(path, leaf.shape) for path, leaf in flat.items()}

    tuned = groups(init="some")
    assert [tuned[path].rate for path in sorted(tuned) if path.endswith("qkv.bias")] == [
        0.5**n for n in range(blocks, 0, -1)
    ]
    assert tuned["encoder.patch_embed.proj.weight"] == (True, 0.5 ** (blocks + 1))
    assert tuned["head.weight"] == (True, 1) and tuned["encoder.norm.weight"] == (False, 1)
    assert not any(group.decay for path, group in tuned.items() if path.endswith(("table", "token")))
    assert {group.rate for group in groups().values()} == {1}


def test_new_bands_learn_at_the_full_rate():
    config, bands = load_config("classify:tiny", {"init": "some", "layer_decay": 0.5}), [Band(n, 0, 1) for n in "ab"]
    group = build_task(config, bands, Compute(), Target(new_bands=("b",))).group(
        "encoder.patch_embed.proj.weight", (32, 2, 8, 8)
    )
    assert (np.ones((32, 2, 8, 8)) * group.rate).mean((0, 2, 3)).tolist() == [0.125, 1]
