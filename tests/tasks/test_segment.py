import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from satjax.config import load_config
from satjax.data.augment import Variation, whole_view
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.inference.scores import headline, pixel_scores
from satjax.ops.compute_config import Compute
from satjax.pixels import IGNORED
from satjax.tasks import pixel_losses
from satjax.tasks.build import build_task

BANDS = [Band("red", 0, 1)]
hard_pixels = jax.jit(pixel_losses.hard_pixels, static_argnums=2)


def pixels(seed, shape=(2, 12, 9), classes=4):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random(shape) < 0.2, IGNORED, rng.integers(classes - 1, size=shape)).astype(np.uint8)
    return 3 * rng.standard_normal((shape[0], classes, *shape[1:]), np.float32), labels


def test_weighted_cross_entropy_equals_pytorchs():
    torch = pytest.importorskip("torch")
    (logits, labels), by_class = pixels(0), (0.5, 2.0, 0.0, 1.0)
    weights = pixel_losses.pixel_weights(labels, by_class)
    ours = (weights * pixel_losses.surprise(logits, labels)).sum() / weights.sum()
    inputs = torch.tensor(logits), torch.tensor(labels).long(), torch.tensor(by_class)
    assert ours == pytest.approx(torch.nn.functional.cross_entropy(*inputs, ignore_index=IGNORED).item(), rel=1e-5)


@given(st.integers(0, 99), st.sampled_from([0.0, 0.3, 0.7, 0.99]), st.integers(0, 300))
def test_hard_pixels_are_those_that_a_sort_gives(seed, threshold, least):
    rng = np.random.default_rng(seed)
    likelihood, counted = rng.random(200, np.float32).round(1 + seed % 7) ** 0.3, rng.random(200) < 0.8
    limit = max(np.sort(likelihood[counted])[min(least, counted.sum() - 1)], np.float32(threshold))
    np.testing.assert_array_equal(hard_pixels(likelihood, counted, threshold, least), counted & (likelihood < limit))


def test_dice_of_certain_predictions_is_one_less_the_f1_of_the_classes_present():
    logits, labels = pixels(1)
    f1 = metrics.f1_score(
        labels[labels != IGNORED], logits.argmax(1)[labels != IGNORED], labels=[0, 1, 2], average="macro"
    )
    assert pixel_losses.dice(1e5 * logits, labels, None) == pytest.approx(1 - f1, abs=1e-5)


def batch_of(codes, sides):
    """The image holds the codes too."""
    batch = blank_batch(len(sides), len(codes), 1, "uint8", masks=True)
    batch.pixels[..., 0], batch.mask[:], batch.valid[:], batch.weight[:] = codes, codes, True, 1
    return batch._replace(side=np.int32(sides), width=np.int32(sides))


def test_labels_are_never_blended_and_stay_on_their_pixels_with_the_gsd_following():
    codes, sides = (
        9 * (np.random.default_rng(0).random((6, 6)) < 0.5).repeat(8, 0).repeat(8, 1),
        [16, 23, 32, 48, 61, 64] * 3,
    )
    keys = jax.random.split(jax.random.key(0), len(sides))
    view = jax.jit(lambda b: whole_view(b, BANDS, 32, Compute(), keys, Variation(flip=True, turn=True)))(
        batch_of(codes, sides)
    )
    images, labels = np.asarray(view.images[..., 0]), np.asarray(view.labels)
    assert set(np.unique(labels)) == {0, 9, IGNORED} and len({labels[row].tobytes() for row in range(18)}) > 12
    assert (
        np.abs(images - labels)[labels != IGNORED].max() <= 6.8
        and np.abs(images - labels)[labels != IGNORED].mean() < 0.4
    )
    np.testing.assert_allclose((labels != IGNORED).mean((1, 2)), np.minimum(48 / np.array(sides), 1) ** 2, atol=0.03)
    np.testing.assert_allclose(view.scale, np.array(sides) / 32)


def test_a_batch_with_nothing_to_learn_from_gives_no_loss_and_finite_gradients():
    task = build_task(
        load_config("segment_upernet:tiny", {"loss.dice_weight": 1.0, "model.head": "linear"}), BANDS, Compute()
    )
    batch, keys = batch_of(np.full((8, 8), IGNORED), [8, 8]), jax.random.split(jax.random.key(0))

    def gradient():
        variables = task.initialise(keys[0], batch)
        return jax.grad(lambda p: task.loss(variables._replace(params=p), batch, keys).loss, has_aux=True)(
            variables.params
        )

    gradients, count = jax.jit(gradient)()
    assert count == 0 and not any(jnp.any(leaf != 0) for leaf in jax.tree.leaves(gradients))


def test_batchnorm_on_one_sample_is_refused():
    with pytest.raises(UserError, match="BatchNorm"):
        build_task(load_config("segment_upernet:tiny", {"batch_size": 5, "micro_batch_size": 2}), BANDS, Compute())


@given(st.integers(0, 99))
def test_pixel_scores_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, found = rng.choice([0, 1, 2, 5], 40), rng.choice([0, 1, 3, 5], 40)  # 4 is nowhere, and 5 is not scored.
    scores = pixel_scores(metrics.confusion_matrix(truth, found, labels=range(6)), "abcdef", ["f"])
    assert scores["averaged_classes"] == list("abcd") and scores["per_class"]["e"]["iou"] is None
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, found))
    for key, score in {
        "iou": metrics.jaccard_score,
        "precision": metrics.precision_score,
        "f1": metrics.f1_score,
    }.items():
        expected = score(truth, found, labels=range(4), average=None, zero_division=0)
        assert [scores["per_class"][name][key] for name in "abcd"] == pytest.approx(expected)
        assert scores["macro"][key] == pytest.approx(expected.mean())


def test_always_predicting_the_larger_class_scores_about_a_half():
    scores = pixel_scores(np.array([[99, 0], [1, 0]]), ["land", "road"])
    assert scores["miou"] == 0.495 and "the mean over 2: land, road" in headline(scores)
