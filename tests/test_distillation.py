import json
import shutil

import jax
import numpy as np
import pytest

import satjax
from satjax.config import settle
from satjax.data.configured import open_sources
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task
from satjax.tasks.distill import divergence
from satjax.teaching import Teacher
from satjax.training.optimiser import adamw
from satjax.weights.model_folder import load_model
from tests.helpers import FIVE, batches, metrics
from tests.inference.test_maps import folder_of
from tests.test_finetune import CLASSES, chips


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("chips")
    for name, count, seed in (("many", 63, 0), ("val", 15, 100), ("few", 2, 200)):
        chips(root / name, count, seed)
    return root


def train(spec, workdir, root, data="many", **keys):
    keys = {"data.path": root / data, "data.val_path": root / "val", "steps": 60, "checkpoint_every": 30} | keys
    return satjax.train(satjax.load_config(spec, {"learning_rate": 0.01} | keys), workdir).workdir


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_divergence_is_pytorchs(multi_label):
    torch = pytest.importorskip("torch")
    own, theirs = 5 * torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    kind = torch.distributions.Bernoulli if multi_label else torch.distributions.Categorical
    expected = 9 * torch.distributions.kl_divergence(kind(logits=theirs / 3), kind(logits=own / 3)).reshape(6, -1).mean(
        1
    )
    np.testing.assert_allclose(divergence(own.numpy(), theirs.numpy(), 3, multi_label), expected, rtol=1e-4)


def test_the_teachers_rate_falls_to_zero_as_the_weight_doubles_and_it_learns_from_the_labels_alone():
    keys = {"model.name": "vit-pico/16", "model.input_size": 32, "teacher.fade": 0.5, "teacher.learning_rate": 4e-3}
    config = settle(satjax.load_config("distill_etgsnet:tiny", keys | {"weight_decay": 0.0}))
    bands = [Band(name, 0, 1) for name in FIVE]
    task = build_task(config, bands, Compute(), Target(3, teacher=Teacher.open(config).describe()))
    batch, rng = blank_batch(2, 32, 5, "float32", 3), np.random.default_rng(0)
    batch.pixels[:], batch.valid[:], batch.weight[:], batch.label[:, 0] = rng.normal(size=batch.pixels.shape), 1, 1, 1
    shapes, sample_keys = jax.eval_shape(task.initialise, jax.random.key(0), batch), jax.random.split(jax.random.key(0))
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)

    @jax.jit
    def at(step):
        def loss(params):
            outcome = task.loss(
                variables._replace(params=params), batch._replace(number=np.full(2, 8) * step), sample_keys
            )
            parts = [outcome.metrics[f"{name}_loss"].sum for name in ("student", "teacher", "distillation")]
            return outcome.loss.sum, (outcome.loss.sum - parts[0] - parts[1]) / parts[2]

        return jax.grad(loss, has_aux=True)(variables.params)

    gradients, weights = zip(*map(at, (0, 5, 10, 19)), strict=True)
    assert weights == pytest.approx([1, 1.5, 2, 2], rel=1e-3)
    np.testing.assert_equal(*(jax.device_get(each["teacher"]) for each in gradients[::3]))

    optimiser, ratios = adamw(config, task), []
    ones = {"head": {"bias": np.ones(1)}, "teacher": {"head": {"bias": np.ones(1)}}}
    state, update = optimiser.init(ones), jax.jit(optimiser.update)
    for _ in range(13):
        changes, state = update(ones, state, ones)
        ratios.append((changes["teacher"]["head"]["bias"] / changes["head"]["bias"]).item())
    assert [ratios[step] for step in (1, 5, 10, 12)] == pytest.approx([1.8, 1, 0, 0], abs=1e-5)


def test_unlabelled_images_are_spread_evenly_and_none_is_labelled_or_held_out(root):
    keys = {
        "data.path": root / "few",
        "data.val_path": root / "val",
        "data.unlabelled_path": root,
        "data.crop_size": 32,
    }
    teacher = {
        "classes": [{"name": name} for name in CLASSES],
        "multi_label": False,
        "overruled_names": [],
        "training_files": [],
        "declared_bands": [],
    }
    for share, labelled in ((None, 4), (0.5, 65)):
        config = settle(satjax.load_config("distill_etgsnet:tiny", keys | {"data.unlabelled_share": share}))
        source, _ = open_sources(config, None, None, 0, teacher)
        assert [raster.header.path.split("/")[-3] for raster in source.unlabelled.rasters] == ["many"] * 63
        (batch,) = batches(source, 130)
        assert batch.number.tolist() == list(range(130)) and batch.label.sum() == labelled
        np.testing.assert_array_equal(batch.label.sum(1), ~batch.unlabelled)


@pytest.mark.slow
def test_a_frozen_teacher_passes_on_a_class_that_has_no_labels_and_a_resume_does_not_need_it(root, tmp_path):
    teacher = train("classify:tiny", tmp_path / "teacher", root, **{"data.use_bands": "ndsm,nir,blue"})
    keys = {"teacher.init": teacher, "data.unlabelled_path": root, "model.name": "vit-pico/16", "model.input_size": 32}
    student = train("distill_etgsnet:frozen,tiny", tmp_path / "student", root, "few", **keys)
    assert metrics(student)[-1]["val_accuracy"] == 1
    tensors, description = load_model(student / "model")
    assert description["teacher"]["source"] == str(teacher) and tensors["patch_embed.proj.weight"].shape == (
        32,
        5,
        16,
        16,
    )
    assert not any("teacher" in name for name in tensors)
    assert "most confident" not in (page := (student / "report.html").read_text()) and "attention map" in page

    with pytest.raises(UserError, match="share ground with the teacher's data"):
        train("distill_etgsnet:frozen,tiny", tmp_path / "leak", root, "few", **keys, **{"data.val_path": root / "many"})

    before = metrics(student)[-1]["loss"]
    for folder in (teacher, student / "checkpoints/60"):
        shutil.rmtree(folder)
    train("distill_etgsnet:frozen,tiny", student, root, "few", **keys)
    assert metrics(student)[-1]["loss"] == before


@pytest.mark.slow
def test_a_resnet_and_its_teacher_learn_together(root, tmp_path):
    student = train("distill_etgsnet:tiny", tmp_path, root, steps=150, **{"teacher.learning_rate": 0.01})
    last = metrics(student)[-1]
    assert last["teacher_accuracy"] > 0.9 and satjax.evaluate(student, root / "val")["accuracy"] > 0.9
    assert satjax.load(student).embed(root / "val").shape == (15, 64)
    assert satjax.probe(student, root / "many", root / "val", scales=[1])["knn"] > 0.9


@pytest.mark.slow
def test_a_segmenter_learns_from_its_teacher_on_unlabelled_ground(tmp_path):
    teacher = satjax.train(satjax.load_config("segment_upernet"), tmp_path / "teacher").workdir
    keys = {"teacher.init": teacher, "data.unlabelled_path": teacher / "synthetic_data", "data.unlabelled_share": 0.999}
    config = satjax.load_config(
        "distill_etgsnet:segment,tiny", keys | {"steps": 300, "learning_rate": 0.01, "checkpoint_every": 300}
    )
    student = satjax.train(config, tmp_path / "student").workdir
    own, theirs = (json.loads((each / "model/satjax.json").read_text()) for each in (student, teacher))
    assert own["classes"] == theirs["classes"] and own["val_accuracy"] > 0.85 * theirs["val_accuracy"]


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [(None, "teacher.init is None"), ("mae:tiny", "trained to classify"), ("classify:tiny", "is not trained on")],
)
def test_a_teacher_that_cannot_teach_this_is_refused(root, tmp_path, teacher, cause):
    init = teacher and folder_of(tmp_path / "teacher", teacher)
    with pytest.raises(UserError, match=cause):
        train("distill_etgsnet:frozen,tiny", tmp_path / "run", root, **{"teacher.init": init})
