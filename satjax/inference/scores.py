"""Scores of images and of pixels. A score that the labels leave undefined is None, and stays out of the means."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from satjax.geo.legend import Legend
from satjax.messages import some

PER_CLASS = ("precision", "recall", "f1", "auroc", "auprc")
_TITLES = {"iou": "IoU", "precision": "Precision", "recall": "Recall", "f1": "F1", "auroc": "AUROC", "auprc": "AUPRC"}


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):  # An image without a valid pixel has NaN, and keeps it.
        total = np.logaddexp(logits, 0) if multi_label else np.logaddexp.reduce(logits, 1, keepdims=True)
    return np.exp(logits - total)


def log_loss(logits: np.ndarray, truth: np.ndarray, multi_label: bool) -> float:
    """The mean over images, and with several labels over classes too."""
    logits = logits.astype(np.float64)
    if multi_label:
        return float((np.logaddexp(logits, 0) - logits * truth).mean())
    return float((np.logaddexp.reduce(logits, 1) - logits[truth]).mean())


def decisions(shares: np.ndarray, multi_label: bool) -> np.ndarray:
    """[images, classes], bool."""
    return shares > 0.5 if multi_label else shares.argmax(1)[:, None] == np.arange(shares.shape[1])


def micro_f1(chosen: np.ndarray, truth: np.ndarray) -> float:
    """With one label an image, this is the accuracy."""
    return float(2 * (chosen & truth).sum() / max(chosen.sum() + truth.sum(), 1))


def classification_scores(
    shares: np.ndarray, truth: np.ndarray, classes: Sequence[str], multi_label: bool
) -> dict[str, Any]:
    """From probabilities and the truth, both [images, classes]. In a confusion matrix, rows are the truth."""
    chosen = decisions(shares, multi_label)
    hits, claimed, present = (chosen & truth).sum(0), chosen.sum(0), truth.sum(0)
    per_class: dict[str, dict[str, Any]] = {}
    for index, name in enumerate(classes):
        rates = _rates(int(hits[index]), int(claimed[index]), int(present[index]))
        per_class[name] = {"images": int(present[index]), **rates, **_ranking_scores(shares[:, index], truth[:, index])}
    if multi_label:
        cells = [len(truth) - claimed - present + hits, claimed - hits, present - hits, hits]
        confusion = np.stack(cells, 1).reshape(-1, 2, 2).tolist()
    else:
        pairs = truth.argmax(1) * len(classes) + chosen.argmax(1)
        confusion = np.bincount(pairs, minlength=len(classes) ** 2).reshape(len(classes), -1).tolist()
    return {
        "images": len(truth),
        "multi_label": multi_label,
        "accuracy": float((chosen == truth).all(1).mean()),
        "micro_f1": micro_f1(chosen, truth),
        "macro": _means(list(per_class.values()), PER_CLASS),
        "classes": list(classes),
        "per_class": per_class,
        "confusion_matrix": confusion,
    }


def pixel_scores(confusion: np.ndarray, classes: Sequence[str], unscored: Sequence[str] = ()) -> dict[str, Any]:
    """From one confusion matrix, whose rows are the truth. `unscored` classes are only left out of the means."""
    per_class: dict[str, dict[str, Any]] = {}
    totals = (each.tolist() for each in (confusion.diagonal(), confusion.sum(0), confusion.sum(1)))
    for name, hits, claimed, present in zip(classes, *totals, strict=True):
        iou = hits / (claimed + present - hits) if claimed + present else None
        per_class[name] = {"pixels": present, "iou": iou, **_rates(hits, claimed, present)}
    averaged = [name for name, own in per_class.items() if own["iou"] is not None and name not in unscored]
    macro = _means([per_class[name] for name in averaged], ("iou", "precision", "recall", "f1"))
    return {
        "pixels": int(confusion.sum()),
        "accuracy": float(confusion.trace() / confusion.sum()),
        "miou": macro["iou"],
        "averaged_classes": averaged,
        "macro": macro,
        "classes": list(classes),
        "per_class": per_class,
        "confusion_matrix": confusion.tolist(),
    }


def compute_legend_scores(confusion: np.ndarray, legend: Legend) -> dict[str, Any]:
    """Returns `pixel_scores` for the classes of `legend`, with the `codes` that a map holds for them."""
    codes = [pixel_class.code for pixel_class in legend.classes]
    return pixel_scores(confusion, legend.names, legend.unscored) | {"codes": codes}


def format_class_labels(scores: dict[str, Any]) -> list[str]:
    """Returns each class's name, preceded by its code if that differs from the name."""
    pairs = zip(_get_codes(scores), scores["classes"], strict=True)
    return [name if code == name else f"{code} {name}" for code, name in pairs]


def format_confusion_table(scores: dict[str, Any]) -> list[list[str]]:
    """Returns a header with the codes of the predicted classes, and a row for each true class."""
    rows = zip(format_class_labels(scores), scores["confusion_matrix"], strict=True)
    return [["True, and predicted as", *_get_codes(scores)], *([label, *map(str, counts)] for label, counts in rows)]


def _get_codes(scores: dict[str, Any]) -> list[str]:
    """A classifier's codes count from 0. They would be mistaken for names that are numbers, so those replace them."""
    has_numeric_names = any(name.lstrip("-").isdecimal() for name in scores["classes"])
    default_codes = scores["classes"] if has_numeric_names else range(len(scores["classes"]))
    return [str(code) for code in scores.get("codes", default_codes)]


def _rates(hits: int, claimed: int, present: int) -> dict[str, float | None]:
    return {
        "precision": hits / claimed if claimed else 0.0 if present else None,
        "recall": hits / present if present else None,
        "f1": 2 * hits / (claimed + present) if claimed + present else None,
    }


def _means(classes: list[dict[str, Any]], keys: Sequence[str]) -> dict[str, float | None]:
    defined = {key: [each[key] for each in classes if each[key] is not None] for key in keys}
    return {key: float(np.mean(values)) if values else None for key, values in defined.items()}


def _ranking_scores(shares: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    """The area under the ROC curve, and average precision. Images with equal scores pass a threshold together."""
    order = np.argsort(-shares)
    ends = np.flatnonzero(np.diff(shares[order], append=-np.inf))
    hits = np.cumsum(truth[order])[ends]
    false = ends + 1 - hits
    if not hits[-1]:
        return {"auroc": None, "auprc": None}
    return {
        "auroc": float(np.trapezoid([0, *hits], [0, *false]) / hits[-1] / false[-1]) if false[-1] else None,
        "auprc": float(np.diff(hits, prepend=0) @ (hits / (ends + 1)) / hits[-1]),
    }


def score_table(scores: dict[str, Any]) -> list[list[str]]:
    """A header, a row a class, and their means."""

    def cells(each: dict[str, Any]) -> list[str]:
        return ["-" if each[key] is None else f"{each[key]:.4f}" for key in scores["macro"]]

    unit = "pixels" if "pixels" in scores else "images"
    labeled_scores = zip(format_class_labels(scores), scores["per_class"].values(), strict=True)
    rows = [[label, f"{class_scores[unit]:,}", *cells(class_scores)] for label, class_scores in labeled_scores]
    header = ["Class", unit.capitalize(), *(_TITLES[key] for key in scores["macro"])]
    return [header, *rows, ["Mean of classes", "", *cells(scores["macro"])]]


def headline(scores: dict[str, Any]) -> str:
    if "pixels" in scores:
        averaged, accuracy = (
            scores["averaged_classes"],
            f"Accuracy {scores['accuracy']:.2%} on {scores['pixels']:,} pixels.",
        )
        others = [name for name in scores["classes"] if name not in averaged]
        mean = f" mIoU {scores['miou']:.2%}, the mean over {len(averaged)}: {some(averaged)}." if averaged else ""
        return accuracy + mean + (f" Not in the mean: {some(others)}." if others else "")
    if scores["multi_label"]:
        return (
            f"Micro F1 {scores['micro_f1']:.2%} on {scores['images']:,} images, at a threshold of 0.5. "
            f"All labels are right in {scores['accuracy']:.2%}."
        )
    return f"Accuracy {scores['accuracy']:.2%} on {scores['images']:,} images."
