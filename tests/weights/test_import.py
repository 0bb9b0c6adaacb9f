"""The Scale-MAE family's files, in their key layouts but with the tiny reference model's values."""

import argparse
import dataclasses
import math
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

from benchmarks import golden
from satjax.config import load_config, open_keys, settle
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.initial import follow
from satjax.models.named import named_encoder
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.weights import meaning
from satjax.weights.adapt import fit
from satjax.weights.model_folder import save_model
from satjax.weights.pretrained import Pretrained, open_pretrained
from tests.helpers import FIVE

torch = pytest.importorskip("torch")
RGB, KEY = FIVE[:3], jax.random.key(0)
OFFICIAL = {
    name.removeprefix("weights/"): tensor
    for name, tensor in safetensors.numpy.load_file(golden.PATH).items()
    if name.startswith("weights/")
}
ENCODER = {name: x for name, x in OFFICIAL.items() if re.match("blocks|cls_token|pos_embed|patch_embed|norm", name)}
# The published model has three bands.
THREE_BANDS = {
    name: x[:3] if name.endswith("pred.7.bias") else x[:, :3] if re.search(r"(pred.7|embed.proj).weight", name) else x
    for name, x in OFFICIAL.items()
}


def as_mmseg(name):
    name = name.replace("patch_embed.proj", "patch_embed.projection").replace("blocks.", "layers.")
    name = name.replace("attn.qkv.", "attn.attn.in_proj_").replace("attn.proj", "attn.attn.out_proj")
    name = name.replace("mlp.fc1", "ffn.layers.0.0").replace("mlp.fc2", "ffn.layers.1")
    return name.replace("norm.", "ln1.").replace("norm", "ln")


def save(path, tensors, wrap=lambda state: state):
    torch.save(wrap({name: torch.tensor(tensor) for name, tensor in tensors.items()}), path)
    return str(path)


def official(path, tensors):
    extras = {"optimizer": {"state": {}}, "epoch": 799, "scaler": {}, "args": argparse.Namespace(lr=1e-4)}
    return save(path / "checkpoint.pth", tensors, lambda state: {"model": state, **extras})


def fitted_encoder(weights, bands, new_bands="zero", **keys):
    encoder = named_encoder(compute=Compute(), **weights.model | keys)
    example = np.ones((1, 32, 32, len(bands))), np.ones(1)
    like = jax.eval_shape(lambda: encoder.init(KEY, *example, method="features"))["params"]
    fitted = fit(weights, {"encoder": like}, bands, new_bands)
    return fitted, encoder.bind({"params": traverse_util.unflatten_dict(fitted.tensors)["encoder"]})


@pytest.fixture(scope="module")
def images():
    target = (torch.tensor(golden.section("in")["target_uint8"]).float() - 128) / 40
    return torch.nn.functional.interpolate(target, 112, mode="bilinear", align_corners=True).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("layout", ["official", "torchgeo", "stdl"])
def test_each_layout_gives_the_official_codes_features(tmp_path, images, layout):
    path = {
        "official": lambda: official(tmp_path, OFFICIAL),
        "torchgeo": lambda: save(tmp_path / "vit_large_patch16_224_fmow_rgb_scalemae-98ed9821.pth", ENCODER),
        "stdl": lambda: save(tmp_path / "renamed.pth", {as_mmseg(name): x for name, x in ENCODER.items()}),
    }[layout]()
    weights = open_pretrained(path)
    fitted, encoder = fitted_encoder(weights, FIVE)
    pooled = jax.jit(lambda *args: encoder.features(*args).pooled)(images, golden.section("in")["g"])
    np.testing.assert_allclose(pooled, golden.section("out")["unmasked_cls"], atol=1e-4)
    assert not fitted.new and "pos_embed" in fitted.unused
    assert (
        weights.bands[4] == Band("ndsm", 18.213451, 17.003054, unit="m", scale=0.2)
        and "nc" in weights.origin["licence"]
    )


def test_the_official_convention_is_kept_on_a_10_m_tile(tmp_path, capsys):
    weights = open_pretrained(official(tmp_path, THREE_BANDS))
    assert weights.bands[0] == Band("red", 255 * 0.485, 255 * 0.229)
    ground = meaning.inherited_ground(weights, 10)
    assert ground == (4, 2.5) and ground.relative(10) == ground.relative(None) == 2.5
    assert meaning.moved_ground(ground, 2.5, weights.scale_range) == ground and not capsys.readouterr().err
    enlarged = 64 / 224
    moved = meaning.moved_ground(ground, 2.5 * enlarged, weights.scale_range)
    assert 2.22 < moved.relative(10) * enlarged < 4.98 and "Moved the reference" in capsys.readouterr().err


@pytest.mark.parametrize("new_bands", ["zero", "copy", "mean"])
def test_the_official_encoder_and_decoder_widen_to_five_bands(tmp_path, new_bands):
    config = load_config("scalemae_5band", {"data.path": "unread", "init": official(tmp_path, THREE_BANDS)})
    free, config = open_keys(config), settle(config)
    weights, names = follow(config, free, None), ("nir", "red", "green", "blue", "ndsm")
    example = np.ones((1, 32, 32, 5)), np.ones(1), np.zeros((1, 1), int)
    like = jax.eval_shape(build_task(config, (), Compute()).model.init, KEY, *example)["params"]
    fitted = fit(weights, like, names, new_bands, also=".*")
    assert not fitted.new and set(fitted.unused) == {"pos_embed", "decoder_pos_embed", "mask_token_decoder"}
    assert len(fitted.adapted) == 5
    for path, name in (
        (("encoder", "patch_embed.proj"), "patch_embed.proj"),
        (("high", "fcn_high.pred.7"), "fcn_high.pred.7"),
    ):
        wide, narrow = fitted.tensors[*path, "weight"], THREE_BANDS[f"{name}.weight"]
        np.testing.assert_array_equal(wide[:, 1:4], narrow)
        expected = {"zero": 0, "copy": narrow[:, 0], "mean": narrow.mean(1)}[new_bands]
        np.testing.assert_allclose(wide[:, 0], expected, atol=1e-7)


def test_new_bands_do_not_drown_the_old_ones(tmp_path, images):
    weights, scale = open_pretrained(official(tmp_path, THREE_BANDS)), np.full(2, 2.5)
    narrow, wide = (
        jax.jit(lambda x, bands=bands: fitted_encoder(weights, bands)[1].features(x, scale).pooled)(
            images[..., : len(bands)]
        )
        for bands in (RGB, FIVE)
    )
    np.testing.assert_allclose(wide, narrow, atol=1e-5)


@pytest.mark.parametrize(("name", "order"), [("decoder_pred", (4, 3)), ("pixel_head", (3, 4))])
def test_pixel_heads_widen_along_their_own_band_axis(name, order):
    band = np.indices(order)[order.index(3)].ravel().astype(np.float32)
    weights = Pretrained({f"{name}.bias": band + 1}, {"name": ""}, None, [Band(n, 0, 1) for n in RGB], {"source": ""})
    (wide,) = fit(weights, {name: {"bias": np.ones(8)}}, ("blue", "nir"), also=".*").tensors.values()
    assert wide.tolist() == ([3, 0] * 4 if name == "decoder_pred" else [3] * 4 + [0] * 4)


def test_a_position_table_is_resized_as_pytorch_would(tmp_path):
    weights = open_pretrained(save(tmp_path / "plain.pth", ENCODER), FIVE)
    assert math.isnan(weights.bands[0].mean) and weights.scale_range is None
    table = fitted_encoder(weights, FIVE, input_size=160)[0].tensors["encoder", "pos_embed"]
    stored = torch.tensor(ENCODER["pos_embed"])[:, 1:].reshape(1, 7, 7, -1).permute(0, 3, 1, 2)
    np.testing.assert_allclose(
        table[0, 1:], torch.nn.functional.interpolate(stored, 10, mode="bicubic")[0].flatten(1).T, atol=1e-5
    )


@pytest.mark.parametrize("window", [4, 12])
def test_another_window_keeps_the_bias_of_near_neighbours(window):
    name, table = "layers.0.blocks.0.attn.relative_position_bias_table", np.random.default_rng(0).random((13, 13, 2))
    weights = Pretrained({name: table.reshape(-1, 2)}, {"name": "", "window": 7}, None, (), {"source": ""})
    (adapted,) = fit(weights, {"encoder": {name: np.ones(((2 * window - 1) ** 2, 2))}}, ()).tensors.values()
    adapted, near = adapted.reshape(2 * window - 1, -1, 2), slice(window - 2, window + 1)
    np.testing.assert_allclose(adapted[near, near], table[5:8, 5:8], atol=1e-5)
    np.testing.assert_allclose(adapted[0, -1], table[3, 9] if window == 4 else table[0, -1], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.mlp.fc2.bias": None}, "Missing.*blocks.1.mlp.fc2.bias"),
        ({"blocks.0.ls1.gamma": np.ones(32)}, "no place for blocks.0.ls1.gamma"),
        ({"cls_token": np.full((1, 1, 32), np.nan)}, "cls_token .* not finite"),
        ({"patch_embed.proj.weight": None}, "not a ViT, Swin or ResNet"),
    ],
)
def test_no_part_of_an_encoder_is_skipped(tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (ENCODER | change).items() if tensor is not None}
    with pytest.raises(UserError, match=message):
        fitted_encoder(open_pretrained(save(tmp_path / "scalemae.pth", tensors)), FIVE)


def test_a_truncated_file_is_refused(tmp_path):
    save(tmp_path / "a.pth", ENCODER)
    for name in ("b.pth", "c.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / "a.pth").read_bytes()[:5000])
        with pytest.raises(UserError, match="Cannot read"):
            open_pretrained(str(tmp_path / name))


def test_stdls_heights_are_known_to_be_in_steps(tmp_path):
    weights = open_pretrained(official(tmp_path, OFFICIAL))
    for unit, mean in ((None, 18.213451), ("m", 18.213451 / 5)):
        (band,) = meaning.model_bands(weights, [Band("ndsm", 9, 9, unit=unit)], "uint8", "", is_trained_further=True)
        assert band.mean == pytest.approx(mean)
    with pytest.raises(UserError, match=r"ndsm@0\.2m"):
        meaning.model_bands(weights, [Band("ndsm", 9, 9)], "uint8", "")


def test_our_own_weights_are_not_read_without_their_description(tmp_path):
    save_model(tmp_path, ENCODER, {"synthetic": False})
    (tmp_path / "satjax.json").unlink()
    with pytest.raises(UserError, match=r"needs its satjax\.json"):
        open_pretrained(str(tmp_path))


def create_pretrained(*bands, dtype="uint8"):
    return Pretrained({}, {}, "mae", bands, {}, dtype, description={"task": "mae"})


def test_a_mistyped_band_is_refused_until_the_user_settles_it():
    with pytest.raises(UserError, match="have nir, which the data lacks, and the data has nri"):
        meaning.check_band_names(create_pretrained(Band("red", 0, 1), Band("nir", 0, 1)), ("red", "nri"), "init_bands")
    meaning.check_band_names(create_pretrained(Band("red", 0, 1), Band("-", 0, 1)), ("red", "nri"), "init_bands")


def test_heights_are_converted_where_both_sides_declare_them_and_refused_where_one_does():
    steps, feet = Band("ndsm", 20, 15, unit="m", scale=0.2), Band("ndsm", 10, 10, unit="ft")
    (band,) = meaning.model_bands(create_pretrained(steps), [feet], "float32", "")
    assert (band.mean, band.std) == pytest.approx((4 / 0.3048, 3 / 0.3048))
    for trained, found in (
        (steps, Band("ndsm", 4, 3)),
        (Band("ndsm", 20, 15), feet),
        (Band("ndsm", 20, 15), Band("ndsm", 20, 15, unit=None, scale=0.2)),
    ):
        with pytest.raises(UserError, match="band ndsm as uint8"):
            meaning.model_bands(create_pretrained(trained), [found], "uint8", "")
    with pytest.raises(UserError, match=r"ndsm@0\.2m"):
        meaning.model_bands(create_pretrained(steps), [Band("ndsm", 4, 3)], "uint8", "", any_range=True)
    with pytest.raises(UserError, match=r"--model-bands .* ndsm@0\.2m"):
        meaning.model_bands(create_pretrained(Band("ndsm", 20, 15)), [steps], "uint8", "")


@pytest.mark.parametrize("factor", [1 / 255, 100])
def test_another_range_in_the_same_type_is_refused(factor):
    trained = Band("red", 100, 40)
    found = dataclasses.replace(trained, mean=100 * factor, std=40 * factor)
    with pytest.raises(UserError, match="another value range"):
        meaning.model_bands(create_pretrained(trained, dtype="float32"), [found], "float32", "")


@pytest.mark.parametrize("cls", [0, 1])
def test_a_position_table_is_resized_with_or_without_a_cls_row(cls):
    table = np.concatenate([np.full((1, cls, 8), 7, np.float32), np.ones((1, 16, 8), np.float32)], 1)
    known = {"tensors": {"pos_embed": table}, "model": {"name": "sat-vit/6"}, "origin": {"source": "a run"}}
    weights = dataclasses.replace(create_pretrained(Band("red", 0, 1)), **known)
    fitted = fit(weights, {"encoder": {"pos_embed": np.zeros((1, cls + 36, 8))}}, ["red"])
    (resized,) = fitted.tensors.values()
    np.testing.assert_allclose(resized[0, :, 0], [7] * cls + [1] * 36, rtol=1e-5)
