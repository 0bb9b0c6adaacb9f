import json

import numpy as np
import pytest

import satjax
from satjax.cli.app import main
from satjax.errors import UserError
from satjax.weights.pretrained import open_pretrained
from tests.helpers import noise
from tests.inference.test_maps import CODES, folder_of

onnxruntime = pytest.importorskip("onnxruntime")
VIT, SWIN = {"model.name": "vit-pico/8"}, {"model.name": "swin-pico", "model.window": 4, "model.pad_first": False}
MODELS = {
    "vit encoder": ("scalemae_5band:tiny", {}),
    "swin encoder": ("simmim_swin:tiny", SWIN | {"model.input_size": 64, "model.gsd_encoding": True}),
    "vit classifier": (
        "classify:tiny",
        VIT | {"model.pooling": "mean", "model.gsd_encoding": False, "model.position_table": True},
    ),
    "swin classifier": ("classify:tiny", SWIN | {"model.input_size": 40}),
    "resnet classifier": ("classify:tiny", {"model.name": "resnet-pico", "model.input_size": 37}),
    "sat vit": ("sat6_vit:tiny", {}),
    "t2t classifier": ("classify:tiny", {"model.name": "t2t-vit-pico", "model.gsd_encoding": False}),
    "upernet": (
        "segment_upernet:tiny",
        {"model.input_size": 112 * 2, "model.name": "vit-pico/8"},
    ),  # A 14 x 14 top map.
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    gsd = {"reference": 0.1, "unknown": 2.0, "scale_range": [1.0, 3.0]}
    return {
        name: satjax.load(folder_of(tmp_path_factory.mktemp("model"), config, keys=keys, gsd=gsd), "float32")
        for name, (config, keys) in MODELS.items()
    }


def run_onnx(path, pixels):
    return onnxruntime.InferenceSession(path).run(None, {"pixels": pixels.transpose(0, 3, 1, 2).astype(np.float32)})[0]


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_agrees_with_jax_at_any_batch_size(models, name, tmp_path):
    model = models[name]
    assert model.export(tmp_path / "a.onnx", "onnx")["difference"] < 1e-4
    facts = json.loads(onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map["satjax"])
    pixels = np.stack([noise(facts["window"], facts["window"], 5, seed) for seed in range(3)])
    found = run_onnx(tmp_path / "a.onnx", pixels)
    if name == "vit encoder":
        np.testing.assert_allclose(found, model.embed(pixels, gsd=facts["gsd"]), atol=1e-4)
    if name == "upernet":
        assert facts["g"] == 2 and np.mean(np.array(CODES)[found.argmax(1)] == model.predict(pixels)) > 0.9999
    np.testing.assert_allclose(run_onnx(tmp_path / "a.onnx", pixels[2:]), found[2:], atol=1e-5)


def test_deepness_gets_the_same_classes_from_values_over_255(tmp_path):
    model = satjax.load(
        folder_of(tmp_path / "model", "segment_upernet:tiny", keys={"model.head": "linear"}, crop_size=48, nodata="0"),
        "float32",
    )
    model.export(tmp_path / "a.onnx", "onnx", deepness=True)
    pixels, session = noise(48, 48, 5), onnxruntime.InferenceSession(tmp_path / "a.onnx")
    pixels[:20] = 0
    (shares,) = run_onnx(tmp_path / "a.onnx", pixels[None] / 255)
    np.testing.assert_array_equal(np.array(CODES)[shares.argmax(0)][20:], model.predict(pixels)[20:])
    np.testing.assert_allclose(shares.sum(0), 1, atol=1e-5)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert [metadata[key] for key in ("model_type", "resolution", "tiles_size")] == ["Segmentor", 20, 48]
    assert metadata["class_names"]["1"] == "class 10" and session.get_inputs()[0].shape == [1, 5, 48, 48]


@pytest.mark.parametrize("name", list(MODELS)[:5])
def test_timm_loads_it_strictly_and_agrees_with_jax(models, name, tmp_path):
    pytest.importorskip("timm")
    assert models[name].export(tmp_path / "a.pth", "torch")["difference"] < 1e-4
    assert "strict=True" in (tmp_path / "a.pth.md").read_text()


@pytest.mark.parametrize(
    ("name", "out", "options"),
    [
        ("upernet", "folder", {"format": "safetensors"}),
        ("upernet", "a.pth", {"format": "torch"}),
        ("vit encoder", "a.pth", {"format": "torch", "keys": "scalemae"}),
        ("vit classifier", "a.pth", {"format": "torch"}),
        ("resnet classifier", "a.pth", {"format": "torch"}),
    ],
)
def test_export_and_then_import_is_the_identity(models, name, out, options, tmp_path):
    pytest.importorskip("torch")
    models[name].export(tmp_path / out, **options)
    before, after = models[name].network.weights, open_pretrained(str(tmp_path / out))
    np.testing.assert_equal(after.tensors, before.tensors)
    assert after.description == before.description
    with pytest.raises(UserError, match="--overwrite"):
        models[name].export(tmp_path / out, **options)


def test_scalemaes_keys_are_those_of_the_official_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import golden

    model = satjax.load(
        folder_of(tmp_path / "model", "scalemae_5band:tiny", keys={"model.decoder_depth": 1, "model.head_depth": 2})
    )
    model.export(tmp_path / "a.pth", "torch", keys="scalemae")

    def kinds(names):
        return {name for name in names if not name.startswith(("blocks.", "decoder_blocks.")) or ".0." in name}

    unread = {"pos_embed", "decoder_pos_embed", "mask_token_decoder"}
    assert kinds(torch.load(tmp_path / "a.pth")["model"]) == kinds(golden.section("weights")) | unread


def test_stablehlo_runs_and_the_command_prints_the_difference(tmp_path, capsys):
    folder = folder_of(tmp_path / "model", "classify:tiny", classes=[{"code": n, "name": "<b>|x"} for n in range(3)])
    assert main(["export", str(folder), "--format=stablehlo", f"--out={tmp_path}/a.bin"]) == 0
    assert float(capsys.readouterr().out.split()[-1].rstrip(".")) < 1e-4
    assert r"\<b\>\|x" in (tmp_path / "a.bin.md").read_text()
    assert main(["export", str(folder), "--format=safetensors", f"--out={tmp_path}", "--overwrite"]) == 2


@pytest.mark.parametrize("name", ["sat vit", "t2t classifier"])
def test_a_model_that_timm_lacks_is_not_written_under_its_keys(models, name, tmp_path):
    with pytest.raises(UserError, match="No PyTorch library has"):
        models[name].export(tmp_path / "a.pth", "torch")
