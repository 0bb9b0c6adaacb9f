import json

import numpy as np
import pytest

from benchmarks import golden
from tests.helpers import run_python

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("attention_form", "dense_form", "grouped_form"),
    [
        ("sdpa", "conv", "conv"),
        ("explicit", "conv", "conv"),
        ("sdpa:flash", "linear", "conv"),
        ("sdpa", "linear", "shifted"),
        ("sdpa", "conv", "shifted"),
        ("sdpa", "linear", "conv:4"),
        ("sdpa", "conv", "conv:12"),  # All of the golden model's groups.
    ],
)
def test_scalemae_baseline_matches_golden_values(attention_form, dense_form, grouped_form):
    from benchmarks.torch_convolutions import GroupedConv, PatchConv, PatchConvTranspose
    from benchmarks.torch_scalemae import Block, ScaleMAE

    model = ScaleMAE((32, 2, 4), (16, 2, 2), (24, 2), 16, 5).to(memory_format=torch.channels_last)
    model.load_state_dict({name: torch.tensor(value) for name, value in golden.section("weights").items()})
    forms = {Block: attention_form, PatchConv: dense_form, PatchConvTranspose: dense_form, GroupedConv: grouped_form}
    for layer in model.modules():
        if type(layer) in forms:
            layer.form = forms[type(layer)]
    inputs = golden.section("in")
    target = (torch.tensor(inputs["target_uint8"]).float() - 128) / 40
    images = torch.nn.functional.interpolate(target, 112, mode="bilinear", align_corners=True)
    loss = model(images, target, torch.tensor(inputs["g"]), torch.tensor(golden.patch_numbers(hidden=False)))
    loss.backward()
    gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    assert all(error < 1e-4 for error in golden.errors({"loss": loss.detach().numpy()}, gradients).values())


def test_every_grouped_form_keeps_bfloat16_and_channels_last():
    from benchmarks.torch_convolutions import GROUPED_FORMS, GroupedConv

    layer = GroupedConv(128).to(memory_format=torch.channels_last)
    x = torch.randn(2, 6, 5, 256).permute(0, 3, 1, 2)
    expected = layer(x)
    for form in GROUPED_FORMS:
        layer.form = form
        torch.testing.assert_close(layer(x), expected)
        with torch.autocast("cpu", torch.bfloat16):
            actual = layer(x.bfloat16())
        assert actual.dtype == torch.bfloat16 and actual.is_contiguous(memory_format=torch.channels_last), form


def test_decode_head_matches_transformers():
    pytest.importorskip("transformers")
    from benchmarks.torch_upernet import heads, run_decode_head

    head, _ = heads([8] * 4, 8, 3)
    levels = [torch.randn(2, 8, size, size) for size in (24, 12, 6, 3)]
    torch.testing.assert_close(run_decode_head(head, levels), head(levels))


def test_form_selector_applies_fastest_supported_form(monkeypatch):
    from benchmarks.torch_forms import FormChoice, FormSelector

    applied_forms = []
    milliseconds = {"conv:4": 3.0, "conv:8": 2.0, "shifted": 5.0}

    def run_probe(x):
        return x * milliseconds[applied_forms[-1]]

    monkeypatch.setattr(FormSelector, "_time_probe", lambda self, choice: milliseconds[applied_forms[-1]])
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    choice = FormChoice("layer", ["unsupported", *milliseconds], applied_forms.append, run_probe, torch.ones(1))
    selector = FormSelector([choice], autocast_dtype=None)
    selector.run_stages(compiled=False)
    assert applied_forms[-1] == "conv:8" and list(selector.records["layer"]["failures"]) == ["unsupported, eager"]
    milliseconds["shifted"] = 1.0
    selector.warm_up(compiled=True)
    selector.select()
    assert applied_forms[-1] == "shifted"
    assert selector.records["layer"]["compiled_ms"] == {"conv:8": 2.0, "shifted": 1.0}


def test_map_baseline_writes_every_row(tmp_path, monkeypatch):
    import rasterio

    from benchmarks import torch_map
    from benchmarks.predict import write_image

    def predict_logits(pixels):
        return pixels.float()

    monkeypatch.setattr(torch_map, "_STRIP_HEIGHT", 16)
    baseline = object.__new__(torch_map.TorchMap)  # Without a model, which needs timm.
    vars(baseline).update(_device="cpu", _window_size=24, _class_count=5, _batch_size=3)
    baseline._predict_batch = baseline._predict_partial_batch = predict_logits
    image_path = write_image(tmp_path / "image.tif", 61)
    baseline.time(image_path)
    with rasterio.open(image_path) as source, rasterio.open(tmp_path / "torch.tif") as result:
        assert result.transform == source.transform and result.compression.name == "deflate"
        np.testing.assert_array_equal(result.read(1), source.read().argmax(0) + 1)


def test_gpu_command_imports_no_raster_or_input_library():
    modules = "benchmarks.gpu, benchmarks.device_checks, benchmarks.satjax_step"
    process = run_python("-c", f"import sys, {modules}; print({{'rasterio', 'grain', 'orbax'}} & set(sys.modules))")
    assert process.stdout == "set()\n", process.stderr


@pytest.mark.slow
def test_step_benchmark_prints_rows():
    process = run_python("-m", "benchmarks.pretrain_step", "--config=scalemae_5band:tiny", "--peers=eager", "--json")
    step, memory = json.loads(process.stdout)
    assert step["ratio"] == step["satjax"] / step["peer"]
    assert memory["ratio"] == pytest.approx(memory["peer"] / memory["satjax"])


@pytest.mark.slow
def test_gpu_command_rehearses_on_cpu(tmp_path):
    pytest.importorskip("torchvision")  # For timm.
    options = ["--rehearse", "--variants=eager", "--seconds=1500", f"--out={tmp_path}"]
    process = run_python("-m", "benchmarks.gpu", *options)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["rehearsal"] and results["parity"]["float32"]["error"] < 1e-4
    timed_cases = ("step", "vit", "swin", "resnet", "segment", "train", "predict")
    assert all(results[case]["row"]["ratio"] > 0 for case in timed_cases)
    assert " ms " in (tmp_path / "profile_step.txt").read_text()
