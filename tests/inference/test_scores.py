import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, metrics, neighbors, preprocessing

from satjax.inference.neighbours import knn_shares, linear_logits
from satjax.inference.scores import classification_scores, probabilities

NAMES = list("abcd")


@given(seed=st.integers(0, 10**6), multi_label=st.booleans(), count=st.integers(8, 60))
def test_scores_equal_scikit_learns_even_with_ties(seed, multi_label, count):
    rng = np.random.default_rng(seed)
    truth = np.eye(4, dtype=bool)[np.arange(count) % 4]
    truth[4:] |= multi_label & (rng.random((count - 4, 4)) < 0.3)
    shares = probabilities(rng.integers(-2, 2, truth.shape) + truth, multi_label)
    ours = classification_scores(shares, truth, NAMES, multi_label)

    pair = (truth, shares > 0.5) if multi_label else (truth.argmax(1), shares.argmax(1))
    theirs = dict(
        zip(
            ("precision", "recall", "f1", "images"),
            metrics.precision_recall_fscore_support(*pair, average=None, zero_division=0),
            strict=True,
        )
    )
    theirs["auroc"] = metrics.roc_auc_score(truth, shares, average=None)
    theirs["auprc"] = metrics.average_precision_score(truth, shares, average=None)
    for key, values in theirs.items():
        assert [ours["per_class"][name][key] for name in NAMES] == pytest.approx(values, abs=1e-12)
        assert key == "images" or ours["macro"][key] == pytest.approx(values.mean())
    assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert ours["micro_f1"] == pytest.approx(metrics.f1_score(*pair, average="micro"))
    confusion = metrics.multilabel_confusion_matrix if multi_label else metrics.confusion_matrix
    assert ours["confusion_matrix"] == confusion(*pair).tolist()


def test_a_class_that_never_occurs_has_no_score_and_stays_out_of_the_means():
    truth = np.eye(4, dtype=bool)[[0, 0, 1, 2]]
    scores = classification_scores(truth * 0.8 + 0.05, truth, NAMES, False)
    assert set(scores["per_class"]["d"].values()) == {0, None}
    assert set(scores["macro"].values()) == {1}


@pytest.fixture(scope="module")
def clouds():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, 500)
    features = ((rng.normal(size=(500, 12)) + np.eye(12)[labels]) @ rng.normal(size=(12, 12)) + 1).astype(np.float32)
    return features[:400], labels[:400], features[400:]


def test_knn_equals_scikit_learns(clouds):
    bank, labels, queries = clouds
    peer = neighbors.KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    ours = knn_shares(bank, np.eye(4, dtype=bool)[labels], queries)
    np.testing.assert_allclose(ours, peer.fit(bank, labels).predict_proba(queries), atol=1e-4)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_linear_probe_equals_scikit_learns(clouds, multi_label):
    bank, labels, queries = clouds
    scaler = preprocessing.StandardScaler().fit(bank)
    peer = linear_model.LogisticRegression(tol=1e-8, max_iter=5000)
    peer.fit(scaler.transform(bank), labels == 3 if multi_label else labels)
    ours = probabilities(linear_logits(bank, np.eye(4, dtype=bool)[labels], queries, multi_label), multi_label)
    np.testing.assert_allclose(ours[:, -1], peer.predict_proba(scaler.transform(queries))[:, -1], atol=5e-3)
