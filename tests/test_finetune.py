"""From pretraining to a scored classifier, on generated chips. In this process runs use two devices."""

import json
import shutil

import jax
import numpy as np
import pytest
import rasterio

import satjax
from satjax import initial
from satjax.cli.app import main
from satjax.config import settle
from satjax.data import augment
from satjax.data.dataset import Dataset
from satjax.errors import UserError
from satjax.inference.evaluation import run_model
from satjax.ops.compute_config import Compute
from satjax.weights.model_folder import load_model
from satjax.weights.pretrained import open_pretrained
from tests.helpers import FIVE, batches, metrics, noise, open_source, write

CLASSES = ("<b>bare", "tall", "wet $x$")


def chips(folder, count, seed, change=lambda pixels: pixels, names=FIVE, **profile):
    """Each class is bright in a band of its own."""
    for number in range(count):
        pixels = noise(32, 32, 5, seed + number)
        pixels[..., 2 + number % 3] += 25
        write(
            folder / CLASSES[number % 3] / f"{number:02}.tif",
            change(pixels),
            names,
            origin=(500_000 + 20 * (seed + number), 10_000),
            **profile,
        )
    return str(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("chips")
    return {"data.path": chips(root / "train", 63, 0), "data.val_path": chips(root / "val", 13, 100)}


@pytest.fixture(scope="module")
def pretrained(data, tmp_path_factory):
    keys = {"data.path": data["data.path"], "model.gsd_encoding": True, "model.pooling": "mean"}
    keys |= {"probe.train_path": data["data.path"], "probe.test_path": data["data.val_path"], "precision": "float32"}
    return satjax.train(satjax.load_config("mae:tiny", keys), tmp_path_factory.mktemp("pretrained")).workdir


def finetune(workdir, data, init, **keys):
    keys = (
        data | {"init": str(init), "steps": 40, "batch_size": 7, "precision": "float32", "learning_rate": 0.01} | keys
    )
    return satjax.train(satjax.load_config("classify:tiny", keys), workdir).workdir


@pytest.fixture(scope="module")
def tuned(data, pretrained, tmp_path_factory):
    init = shutil.copytree(pretrained / "model", tmp_path_factory.mktemp("init") / "model")
    workdir = finetune(tmp_path_factory.mktemp("tuned"), data, init)
    shutil.rmtree(init)
    return workdir


def logits(model, path, **options):
    return run_model(model, path, precision="float32", **options).logits


def test_the_best_model_is_kept_with_its_meaning_and_its_report(tuned, pretrained):
    model, start = load_model(tuned / "model")[1], load_model(pretrained / "model")[1]
    best = max(
        (line for line in metrics(tuned) if "val_loss" in line), key=lambda x: (x["val_accuracy"], -x["val_loss"])
    )
    assert (model["step"], model["val_accuracy"]) == (best["step"], 1)
    assert [each["name"] for each in model["classes"]] == list(CLASSES)
    assert (model["bands"], model["gsd"]["reference"]) == (start["bands"], start["gsd"]["reference"])
    assert model["model"]["pooling"] == "mean" and model["initial_weights"]["kind"] == "satjax mae"
    report = (tuned / "report.html").read_text()
    assert "Confusion matrix" in report and "Right predictions" in report and "<b>" not in report


def test_evaluate_gives_the_validations_scores_whatever_the_batch(tuned, data, tmp_path, capsys):
    arguments = ["evaluate", str(tuned), data["data.val_path"], "--precision=float32", f"--report={tmp_path}/a.html"]
    assert main([*arguments, "--json", "--batch-size=5"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["confusion_matrix"] == np.diag([5, 4, 4]).tolist() and scores["accuracy"] == 1
    assert "Confusion matrix" in (tmp_path / "a.html").read_text() and main(arguments) == 2
    found = logits(tuned, data["data.val_path"])
    np.testing.assert_allclose(found, np.load(tuned / "validation_logits.npy"), atol=1e-4)
    np.testing.assert_array_equal(found, logits(tuned, data["data.val_path"]))


def test_bands_are_matched_by_name_and_unnamed_files_are_read_as_in_training(tuned, data, tmp_path):
    expected = logits(tuned, data["data.val_path"])
    swapped = chips(tmp_path / "swapped", 13, 100, lambda pixels: pixels[..., ::-1], FIVE[::-1])
    np.testing.assert_array_equal(logits(tuned, swapped), expected)
    np.testing.assert_array_equal(logits(tuned, chips(tmp_path / "unnamed", 13, 100, names=None)), expected)
    with pytest.raises(UserError, match="lacks ndsm"):
        logits(tuned, chips(tmp_path / "four", 3, 100, lambda pixels: pixels[..., :4], FIVE[:4]))


def test_16_bit_copies_are_refused_until_they_declare_their_scale(tuned, data, tmp_path):
    deep = chips(tmp_path, 13, 100, lambda pixels: pixels.astype(np.uint16) * 257)
    with pytest.raises(UserError, match=r"band red as uint8 .* uint16"):
        logits(tuned, deep)
    for path in tmp_path.glob("*/*.tif"):
        with rasterio.open(path, "r+") as file:
            file.scales = [1 / 257] * 5
    np.testing.assert_allclose(logits(tuned, deep), logits(tuned, data["data.val_path"]), atol=1e-4)


def test_equal_pixels_at_another_gsd_get_other_positions_alike_in_every_stage(tuned, data, tmp_path):
    coarse = chips(tmp_path, 13, 100, step=0.5)
    assert np.abs(logits(tuned, coarse) - logits(tuned, data["data.val_path"])).max() > 1e-3
    (crops,), (whole,) = batches(open_source(coarse), 2), batches(open_source(coarse, 64, None).labelled(None, None), 2)
    bands, keys = open_pretrained(str(tuned)).bands, jax.random.split(jax.random.key(0))
    in_pretraining = jax.jit(lambda: augment.random_zoom(crops, keys, bands, 32, 1.0, False, Compute()).extent / 31)()
    in_finetuning = jax.jit(lambda: augment.whole_view(whole, bands, 32, Compute())[1])()
    np.testing.assert_allclose([in_pretraining, in_finetuning], 2.5, rtol=1e-3)


def test_fine_tuning_reads_unnamed_files_as_pretraining_did(pretrained, tmp_path):
    unnamed = chips(tmp_path / "chips", 3, 0, names=None)
    config = settle(
        satjax.load_config("classify:tiny", {"data.path": unnamed, "data.crop_size": 32, "data.threads": 1})
    )
    origin = initial.describe(open_pretrained(str(pretrained)), config)
    origin["reading"]["training_files"][0]["bands"].reverse()
    assert Dataset.open(config, tmp_path, origin).train.names == FIVE[::-1]
    origin["reading"]["overruled_names"] = ["?,?,?,?,?"]
    with pytest.raises(UserError, match=r"Say with data\.bands"):
        Dataset.open(config, tmp_path, origin)


def test_validation_data_in_another_range_is_refused(tmp_path):
    paths = {
        key: chips(tmp_path / key, 3, int(factor), lambda pixels, factor=factor: pixels * np.float32(factor))
        for key, factor in (("data.path", 0.01), ("data.val_path", 80))
    }
    with pytest.raises(UserError, match=r"another value range.*data\.val_path"):
        finetune(tmp_path / "run", paths, "none")


def test_a_resume_needs_no_init_and_refuses_other_labels(tuned, data, tmp_path):
    workdir, init = shutil.copytree(tuned, tmp_path / "run"), json.loads((tuned / "config.json").read_text())["init"]
    moved = data | {"data.path": str(shutil.copytree(data["data.path"], tmp_path / "train"))}
    (tmp_path / "train/tall/01.tif").rename(tmp_path / "train/wet $x$/01.tif")
    with pytest.raises(UserError, match="other files or labels"):
        finetune(workdir, moved, init)
    assert metrics(finetune(workdir, data, init)) == metrics(tuned)


def test_a_frozen_encoder_stays_as_it_was_under_a_multi_label_head(data, pretrained, tmp_path):
    lists = {}
    for key, folder in data.items():
        rasters = [raster.header.path for raster in open_source(folder).rasters]
        rows = [f"{path},{'tall;high' if 'tall' in path else 'high' if 'wet' in path else ''}" for path in rasters]
        lists[key] = tmp_path / f"{key}.csv"
        lists[key].write_text("\n".join(["path,labels", *rows]))
    workdir = finetune(
        tmp_path / "run",
        lists,
        pretrained,
        freeze_encoder=True,
        **{"data.multi_label": True},
        steps=100,
        learning_rate=0.1,
        checkpoint_every=100,
    )
    (tensors, model), (start, _) = load_model(workdir / "model"), load_model(pretrained / "model")
    assert all((tensor == start[name]).all() for name, tensor in tensors.items() if not name.startswith("head."))
    scores = satjax.evaluate(workdir, lists["data.val_path"], precision="float32")
    assert model["multi_label"] and model["best_by"] == "f1" and scores["classes"] == ["high", "tall"]
    assert scores["micro_f1"] == pytest.approx(model["val_f1"]) and scores["micro_f1"] > 0.9


def test_the_probe_agrees_with_the_one_taken_in_pretraining(data, pretrained, capsys):
    assert main(["probe", str(pretrained), *data.values(), "--json", "--precision=float32", "--scales", "1", ".5"]) == 0
    results, taken = json.loads(capsys.readouterr().out), [line for line in metrics(pretrained) if "knn" in line]
    assert [line["step"] for line in taken] == [10, 20] and results["knn"] == taken[-1]["knn"]
    assert list(results["knn_by_scale"]) == ["1", "0.5"] and results["knn_by_scale"]["1"] == results["knn"]
    assert results["linear"] == results["pixel_statistics"]["linear"] == 1 and results["untrained"]["knn"] > 1 / 3
    with pytest.raises(UserError, match="in both TRAIN and TEST"):
        satjax.probe(pretrained, data["data.path"], data["data.path"])
    with pytest.raises(UserError, match="not a satjax classifier"):
        satjax.evaluate(pretrained, data["data.path"])


def test_packed_class_folders_score_like_the_files(tuned, data, tmp_path):
    pytest.importorskip("tensorflow_datasets")
    packed = satjax.pack(data["data.val_path"], tmp_path / "packed").folder
    assert satjax.evaluate(tuned, packed, precision="float32") == satjax.evaluate(
        tuned, data["data.val_path"], precision="float32"
    )
