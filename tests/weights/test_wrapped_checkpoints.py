"""Checkpoints as training frameworks write them: with prefixes, several models, and objects beside the tensors."""

import collections
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import satjax
from satjax.cli.app import main
from satjax.errors import UserError
from satjax.inference.network import Network
from satjax.ops.compute_config import Compute
from satjax.weights.pretrained import open_pretrained
from satjax.weights.wrappers import extract_model
from tests.helpers import noise, write

WIDTH = 32
WRAPPER_NAMES = ["module", "model", "_orig_mod", "backbone", "encoder", "net", "0", "_fsdp_wrapped_module"]


def create_vit_tensors(seed=0, band_count=3, norm_name="norm"):
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 17, WIDTH)}
    layers = {"patch_embed.proj": (WIDTH, band_count, 8, 8), norm_name: (WIDTH,)}
    block = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm2": (WIDTH,)}
    block |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
    layers |= {f"blocks.{index}.{name}": shape for index in range(2) for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


TENSORS = create_vit_tensors()


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def save_tensors(path, tensors):
    safetensors.numpy.save_file(tensors, path)
    return str(path)


@given(st.lists(st.sampled_from(WRAPPER_NAMES), max_size=5))
def test_any_stack_of_prefixes_is_removed(wrapper_names):
    tensors = {name.replace("blocks.1.", "blocks.1._checkpoint_wrapped_module."): x for name, x in TENSORS.items()}
    prefix = "".join(f"{name}." for name in wrapper_names)
    np.testing.assert_equal(extract_model(add_prefix(prefix, tensors), "a.pth"), TENSORS)


def test_heads_keep_their_names_and_other_tensors_do_not_pass_for_the_encoders():
    outer_tensors = dict.fromkeys(["module.decode_head.conv_seg.bias", "module.norm.weight"], np.ones(1))
    actual = extract_model(add_prefix("module.backbone.", TENSORS) | outer_tensors, "a.pth")
    assert actual.keys() - TENSORS.keys() == {"decode_head.conv_seg.bias", "wrapper.module.norm.weight"}


def test_one_of_two_models_is_selected_by_name(tmp_path):
    teacher = create_vit_tensors(1)
    tensors = add_prefix("model.student.net.", TENSORS) | add_prefix("model.teacher.net.", teacher)
    path = save_tensors(tmp_path / "a.safetensors", tensors)
    for spec in (path, f"{path}#net", f"{path}#ema"):
        with pytest.raises(UserError, match=r"model.student.net, model.teacher.net.*safetensors#model.teacher.net"):
            open_pretrained(spec)
    np.testing.assert_equal(open_pretrained(f"{path}#teacher").tensors, teacher)
    np.testing.assert_equal(extract_model(TENSORS | add_prefix("ema.", teacher), "a.pth", "root"), TENSORS)
    np.testing.assert_equal(extract_model(TENSORS | add_prefix("alias.", TENSORS), "a.pth"), TENSORS)


class Settings(dict):
    """A subclass of dict with attributes, like mmengine's ConfigDict."""


class FileCreator:
    """Unpickling it would create the file at `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_foreign_objects_are_skipped_and_never_run(tmp_path):
    torch = pytest.importorskip("torch")
    state = {name: torch.tensor(tensor) for name, tensor in add_prefix("backbone.", TENSORS).items()}
    settings = Settings(learning_rate=np.float64(0.1), history=collections.deque([np.arange(3)]))
    settings.frozen = True
    message_hub = {"settings": settings, "counts": collections.defaultdict(int, steps=3), "path": tmp_path}
    torch.save({"state_dict": state, "message_hub": message_hub, "optimizer": {0: torch.ones(1)}}, tmp_path / "a.pth")
    np.testing.assert_equal(open_pretrained(str(tmp_path / "a.pth")).tensors, TENSORS)
    torch.save({"state_dict": state, "hook": FileCreator(tmp_path / "created")}, tmp_path / "b.pth")
    with pytest.raises(UserError, match="could run code"):
        open_pretrained(str(tmp_path / "b.pth"))
    assert not (tmp_path / "created").exists()


def test_fc_norm_follows_the_mean_of_the_patch_tokens(tmp_path):
    tensors = create_vit_tensors(norm_name="fc_norm")
    network = Network(open_pretrained(save_tensors(tmp_path / "a.safetensors", tensors)))
    network.weights.model["input_size"] = 32
    encoder = network.encoder(Compute())
    images = np.random.default_rng(0).standard_normal((2, 32, 32, 3), np.float32)
    parameters = network.encoder_weights()
    pooled = jax.jit(lambda: encoder.bind(parameters).pooled(images, np.ones(2)))()
    tokens = jax.jit(lambda: encoder.clone(final_norm=False).bind(parameters)(images, np.ones(2)))()
    mean = np.mean(tokens[:, 1:], 1)
    normalized = (mean - mean.mean(1, keepdims=True)) / np.sqrt(mean.var(1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(pooled, normalized * tensors["fc_norm.weight"] + tensors["fc_norm.bias"], atol=1e-5)


def test_load_takes_the_band_names_of_the_weights(tmp_path):
    path = save_tensors(tmp_path / "a.safetensors", create_vit_tensors(band_count=4))
    with pytest.raises(UserError, match=r"4 bands.*--model-bands.*model_bands"):
        satjax.load(path)
    assert satjax.load(path, model_bands="nir,-,red,green").bands == ("nir", "red", "green")


@pytest.mark.slow
def test_embed_matches_bands_to_the_given_names(tmp_path):
    tensors = create_vit_tensors(band_count=4)
    path = save_tensors(tmp_path / "a.safetensors", tensors)
    image_path = write(tmp_path / "a.tif", noise(64, 64, 3), ("red", "green", "nir"))
    assert main(["embed", path, str(image_path), "--model-bands=nir,-,red,green", f"--out={tmp_path}/a.parquet"]) == 0
    reordered = tensors | {"patch_embed.proj.weight": tensors["patch_embed.proj.weight"][:, [2, 3, 0]].copy()}
    expected = satjax.load(save_tensors(tmp_path / "b.safetensors", reordered), "float32", model_bands="red,green,nir")
    actual = satjax.load(path, "float32", model_bands="nir,-,red,green")
    np.testing.assert_allclose(actual.embed(image_path), expected.embed(image_path), atol=1e-4)
