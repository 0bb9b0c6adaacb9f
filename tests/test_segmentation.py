"""From masks to a scored segmenter, on generated tiles. In this process runs use two devices."""

import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import path_aware_map
from sklearn.metrics import confusion_matrix

import satjax
from satjax import initial
from satjax.cli.app import main
from satjax.config import settle
from satjax.data.dataset import Dataset
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.inference.evaluation import run_model
from satjax.models.segmenter import enlarged, named_segmenter
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task
from satjax.weights.adapt import fit
from satjax.weights.model_folder import load_model, tensor_name, to_tensors
from satjax.weights.pretrained import open_pretrained
from tests.helpers import FIVE, command, losses, metrics, noise, train_by_command, write

CLASSES = "10=<b>bare,20=tall,30=wet $x$"


def tiles(folder, count, first=0, repeat=1):
    """Codes 10, 20 and 30 are each bright in a band of their own, and 0 is no label. Returns the masks."""
    masks = []
    for number in range(first, first + count):
        classes = np.random.default_rng(number).integers(0, 3, (2, 2)).repeat(32, 0).repeat(32, 1)
        pixels = noise(64, 64, 5, number) // 2 + 150 * np.eye(5, dtype=np.uint8)[2 + classes]
        masks.append(np.where(np.arange(64) < 5, 0, 10 * classes + 10).astype(np.uint8))
        for kind, content, names in (("images", pixels, FIVE), ("masks", masks[-1][..., None], None)):
            content = content.repeat(repeat, 0).repeat(repeat, 1)
            write(
                folder / kind / f"{number:02}.tif",
                content,
                names,
                step=0.2 / repeat,
                origin=(500_000 + 50 * number, 10_000),
            )
    return np.array(masks)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    tiles(root / "train", 12), tiles(root / "val", 5, 20)
    keys = {"data.path": root / "train", "data.val_path": root / "val", "data.classes": CLASSES, "data.ignore": "0"}
    return keys | {
        "steps": 120,
        "checkpoint_every": 40,
        "batch_size": 5,
        "precision": "float32",
        "loss.dice_weight": 0.5,
    }


def train(workdir, keys, config="segment_upernet:tiny"):
    return satjax.train(satjax.load_config(config, keys), workdir).workdir


@pytest.fixture(scope="module")
def tuned(data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("tuned"), data)


def test_the_maps_hold_the_users_codes_in_the_right_places(tuned, tmp_path):
    truth = tiles(tmp_path, 5, 20)
    evaluation = run_model(tuned, tmp_path, precision="float32")
    maps = np.array(evaluation.scores["codes"])[[example.predictions for example in evaluation.examples]]
    assert np.mean((maps == truth)[truth > 0]) > 0.85
    np.testing.assert_array_equal(evaluation.confusion, confusion_matrix(truth[truth > 0], maps[truth > 0]))


def test_the_model_that_is_best_on_the_whole_set_is_kept_and_reported(tuned, data, tmp_path, capsys):
    model, best = load_model(tuned / "model")[1], max(metrics(tuned), key=lambda line: line.get("val_miou", 0))
    assert (model["step"], model["best_by"], model["ignored"]) == (best["step"], "miou", [0])
    arguments = ["evaluate", str(tuned), str(data["data.val_path"]), "--precision=float32", "--batch-size=3"]
    assert main([*arguments, "--json", f"--report={tmp_path}/a.html"]) == 0
    assert json.loads(capsys.readouterr().out)["miou"] == pytest.approx(best["val_miou"], abs=2e-4)
    assert main(arguments) == 0 and "the mean over 3: <b>bare, tall, wet $x$" in capsys.readouterr().out
    for report in (tuned / "report.html", tmp_path / "a.html"):
        assert "truth and prediction" in report.read_text() and "<b>" not in report.read_text()


@pytest.mark.slow
def test_seven_tiles_give_one_confusion_matrix_on_1_device_and_on_5(tuned, tmp_path):
    truth, matrices = tiles(tmp_path, 7, 30), []
    for devices in (1, 5):
        arguments = ["evaluate", str(tuned), str(tmp_path), "--json", "--precision=float32", "--batch-size=5"]
        start = {"args": [sys.executable, "-c", "from satjax.cli.app import main; main()", *arguments]}
        done = subprocess.run(**command(devices=devices) | start, capture_output=True, check=True)
        matrices.append(json.loads(done.stdout)["confusion_matrix"])
    assert matrices[0] == matrices[1] and np.sum(matrices[0]) == np.count_nonzero(truth)


def test_images_at_another_gsd_are_resampled_for_the_model(tuned, tmp_path, capsys):
    truth = tiles(tmp_path, 3, 20, repeat=3)
    scores = satjax.evaluate(tuned, tmp_path, precision="float32")
    assert "resampled" in capsys.readouterr().err
    assert scores["pixels"] == 9 * np.count_nonzero(truth) and scores["accuracy"] > 0.85


@pytest.mark.slow
def test_a_resume_ends_like_an_unbroken_run_and_refuses_other_labels(tuned, data, tmp_path):
    workdir = shutil.copytree(tuned, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/120")
    moved = shutil.copytree(data["data.path"], tmp_path / "train")
    write(moved / "masks/00.tif", np.full((64, 64, 1), 20, np.uint8))
    with pytest.raises(UserError, match="other files or labels"):
        train(workdir, data | {"data.path": moved})
    with pytest.raises(UserError, match="the classes"):
        train(workdir, data | {"data.classes": "10=tall,20=<b>bare,30=wet $x$"})
    assert losses(train(workdir, data)) == losses(tuned)


def test_validation_on_the_training_ground_is_refused_in_every_task(data, tmp_path):
    tiles(tmp_path / "later", 2, 11, repeat=2)
    keys = {"data.path": data["data.path"], "data.val_path": tmp_path / "later"}
    for config in ("segment_upernet:tiny", "mae:tiny"):
        with pytest.raises(UserError, match=r"1 of 2 files .* share ground.*11.tif overlaps.*satjax split"):
            train(tmp_path / "run", keys, config)


@pytest.mark.slow
def test_a_linear_head_on_a_swin_with_a_share_held_out(data, tmp_path, capsys):
    keys = {key: value for key, value in data.items() if key != "data.val_path"}
    workdir = train(
        tmp_path, keys | {"model.name": "swin-pico", "model.head": "linear", "data.val_share": 0.25, "steps": 40}
    )
    assert "3 tiles with 25% of the labels are held out, by spatial blocks" in capsys.readouterr().err
    assert metrics(workdir)[-1]["val_accuracy"] > 0.8
    assert json.loads((workdir / "config.json").read_text())["dataset"]["files"] == 9


def as_mmseg(name):
    if name.startswith(("neck", "decode_head", "auxiliary_head")):
        return name
    renames = {"^blocks": "layers", r"\.norm": ".ln", r"qkv\.": "attn.in_proj_", r"attn\.proj": "attn.attn.out_proj"}
    renames |= {r"mlp\.fc1": "ffn.layers.0.0", r"mlp\.fc2": "ffn.layers.1", r"embed\.proj": "embed.projection"}
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return f"backbone.{name}"


@pytest.mark.slow
def test_a_segmenter_in_stdls_layout_gives_pytorchs_logits(data, tmp_path, capsys):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    from benchmarks.torch_upernet import Segmenter

    torch.manual_seed(0)
    backbone = timm.models.VisionTransformer(64, 16, 5, 0, embed_dim=192, depth=12, num_heads=3, final_norm=False)
    backbone.patch_embed.proj.bias = None
    theirs, images = Segmenter(backbone, [3, 5, 7, 11], 192, 192, 3), torch.randn(4, 5, 64, 64)
    theirs(images)  # It moves the running statistics.
    ours = {
        name.replace("batch_norm", "bn").replace("classifier", "conv_seg"): x for name, x in theirs.state_dict().items()
    }
    torch.save(
        {"state_dict": {as_mmseg(name.removeprefix("backbone.")): x for name, x in ours.items()}}, tmp_path / "a.pth"
    )
    keys = {"init": tmp_path / "a.pth", "steps": 1, "learning_rate": 1e-12}
    tensors, description = load_model(train(tmp_path / "run", data | keys) / "model")
    assert "New: patch_embed.proj.bias." in capsys.readouterr().err and description["model"]["position_table"]
    loaded = open_pretrained(str(tmp_path / "a.pth")).tensors
    assert all(np.allclose(x, loaded.get(name, 0), atol=1e-6) for name, x in tensors.items() if "running" not in name)
    model, inputs = (
        named_segmenter(3, Compute(), **description["model"]),
        (images.permute(0, 2, 3, 1).numpy(), np.ones(4)),
    )
    like = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    filled = {
        kind: path_aware_map(lambda path, _: (tensors | loaded)[tensor_name(path)], own) for kind, own in like.items()
    }
    expected = theirs.eval()(images)[0].detach()
    np.testing.assert_allclose(
        enlarged(model.apply(filled, *inputs)[0], 64, 64), expected, atol=1e-4 * expected.abs().max()
    )


def test_heads_are_taken_from_mmsegs_layout_but_the_last_layer_only_for_as_many_classes(tuned, data, tmp_path):
    config = settle(satjax.load_config("segment_upernet:tiny", data | {"data.crop_size": 64, "data.threads": 1}))
    config.model.head_width = None
    task = build_task(config, [Band(name, 0, 1) for name in FIVE], Compute(), Target(13))
    like = jax.eval_shape(task.initialise, jax.random.key(0), blank_batch(1, 8, 5, "uint8", masks=True)).saved
    stored = {as_mmseg(name): x for name, x in to_tensors(jax.tree.map(lambda x: np.ones(x.shape, "f4"), like)).items()}
    del stored["backbone.patch_embed.projection.bias"]
    safetensors.numpy.save_file(stored, tmp_path / "a.safetensors")
    weights, dataset = open_pretrained(str(tmp_path / "a.safetensors")), Dataset.open(config, tmp_path, None)
    assert (weights.task, weights.bands[4]) == ("segment", Band("ndsm", 16.763, 15.896, unit="m", scale=0.2))
    fitted = fit(weights, like, FIVE, also=initial.kept_beside_the_encoder(weights, config, dataset))
    assert {name.rpartition(".")[0] for name in fitted.new} == {
        "patch_embed.proj",
        "decode_head.conv_seg",
        "auxiliary_head.conv_seg",
    }
    config.model.head_width = 16
    assert initial.kept_beside_the_encoder(open_pretrained(str(tuned)), config, dataset) == ".*"


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"devices": 1}, {"devices": 5}, {"processes": 2, "devices": 2}])
def test_batchnorm_mining_and_dice_give_the_same_run_on_any_devices(tuned, data, tmp_path, layout):
    keys = [f"--config.{key}={value}" for key, value in data.items()]
    train_by_command(
        "--config=segment_upernet:tiny", f"--workdir={tmp_path}", *keys, "--config.sharding=fsdp", **layout
    )
    assert [losses(tmp_path)[step] for step in (1, 5)] == pytest.approx(
        [losses(tuned)[step] for step in (1, 5)], rel=1e-4
    )
    assert metrics(tmp_path)[-1]["val_miou"] == pytest.approx(metrics(tuned)[-1]["val_miou"], abs=0.05)


@pytest.mark.slow
def test_dubai_trains_from_its_folders(real_data, tmp_path, capsys):
    workdir = train(tmp_path, {"data.path": real_data / "dubai", "steps": 400, "checkpoint_every": 200})
    assert "by scene folder" in capsys.readouterr().err and losses(workdir)[400] < 0.75 * losses(workdir)[1]
    assert {"#3c1098", "#8429f6", "#e2a929"} < {each["colour"] for each in load_model(workdir / "model")[1]["classes"]}
