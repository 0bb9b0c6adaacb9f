"""A classifier's part of a report: its scores, its confusion matrix and some of its predictions."""

import textwrap
from html import escape
from typing import Any

import numpy as np
import scipy.special
from matplotlib.figure import Figure

from satjax.geo.files import COMPOSITE
from satjax.inference.evaluation import ImageEvaluation
from satjax.inference.scores import decisions, format_class_labels, headline, score_table
from satjax.report.page import image, table
from satjax.report.pictures import band_views, stretched

_EXAMPLES, _COLUMNS = 12, 6
_MOST_CLASSES_NUMBERED, _MOST_CLASSES_NAMED = 25, 70
_SHOWN_SIDE = 256
_MAP_NOTES = {
    True: "Below each image is its attention map: how much of each patch reaches the head, through all blocks.",
    False: "This encoder has no global attention, so the map below each image shows what speaks for the top class.",
}


def sections(evaluation: ImageEvaluation, title: str) -> list[str]:
    scores, parts = evaluation.scores, score_sections(evaluation.scores, title)
    chosen = decisions(evaluation.probabilities, scores["multi_label"])
    is_wrong = chosen != evaluation.source.truth()
    # How sure the model was of what it got wrong: of a class that is absent, or of the absence of one that is there.
    sureness = np.where(
        is_wrong & (chosen | scores["multi_label"]), np.where(chosen, 1, -1) * evaluation.logits, -np.inf
    )
    if not scores["multi_label"]:
        sureness = sureness - scipy.special.logsumexp(np.where(chosen, -np.inf, evaluation.logits), 1, keepdims=True)
    wrong, right = np.flatnonzero(is_wrong.any(1)), np.flatnonzero(~is_wrong.any(1))
    orders = {
        "Right predictions, at random": np.random.default_rng(0).permutation(right),
        "The most confident mistakes": wrong[np.argsort(-sureness[wrong].max(1), kind="stable")],
    }
    shown = sorted(pick for order in orders.values() for pick in order[:_EXAMPLES].tolist())
    maps, note = {}, ""
    if looker := evaluation.looker:
        source = evaluation.source
        found = looker.maps(source.among([source.rasters[pick] for pick in shown], source.sampler.largest_side))
        maps, note = dict(zip(shown, found, strict=True)), _MAP_NOTES[looker.has_global_attention]
    for heading, order in orders.items():
        if picks := order[:_EXAMPLES].tolist():
            parts += [f"<h2>{heading}: {len(picks)} of {len(order):,}</h2>", f"<p>{note}</p>"]
            parts.append(image(_examples(evaluation, chosen, picks, maps), heading))
    return parts


def score_sections(scores: dict[str, Any], title: str) -> list[str]:
    (header, *rows), matrix = score_table(scores), np.array(scores["confusion_matrix"])
    parts = [
        f"<h2>{escape(title)}</h2>",
        f"<p>{escape(headline(scores))}</p>",
        table(header, rows),
        "<h2>Confusion matrix</h2>",
    ]
    if not scores.get("multi_label"):
        return [*parts, image(_confusion(matrix, format_class_labels(scores), "pixels" in scores), "Confusion matrix")]
    rows = [[name, *map(str, own.ravel())] for name, own in zip(scores["classes"], matrix, strict=True)]
    return [*parts, table(["Class", "Rightly absent", "Wrongly found", "Missed", "Rightly found"], rows)]


def _confusion(matrix: np.ndarray, classes: list[str], in_percent: bool) -> Figure:
    """Shaded by the share of each true class."""
    side = min(3.5 + 0.3 * len(classes), 9.3)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes, shares = figure.subplots(), matrix / matrix.sum(1, keepdims=True).clip(1)
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted", ylabel="true (cells are percent of the row)" if in_percent else "true")
    matrix = np.round(100 * shares).astype(int) if in_percent else matrix
    if len(classes) <= _MOST_CLASSES_NAMED:
        style: dict[str, Any] = {"labels": [name[:28] for name in classes], "fontsize": 8, "parse_math": False}
        axes.set_xticks(range(len(classes)), rotation=45, ha="right", **style)
        axes.set_yticks(range(len(classes)), **style)
    for row, column in np.argwhere(matrix).tolist() if len(classes) <= _MOST_CLASSES_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", fontsize=8, color=colour)
    return figure


def _examples(evaluation: ImageEvaluation, chosen: np.ndarray, picks: list[int], maps: dict[int, np.ndarray]) -> Figure:
    source, classes = evaluation.source, evaluation.labels.classes
    view, pictures = next(iter(band_views(source.names).values())), []
    for pick in picks:
        raster = source.rasters[pick]
        extent = raster.header.height, raster.header.width
        pixels, valid = raster.read(0, 0, *extent, (min(extent[0], _SHOWN_SIDE), min(extent[1], _SHOWN_SIDE)))
        pictures.append(np.where(valid[..., None], source.select(raster, pixels)[..., view], np.nan))
    rows, tiers = -(-len(picks) // _COLUMNS), 1 + bool(maps)
    figure = Figure(figsize=(9.3, (0.6 + 1.55 * tiers) * rows), layout="constrained")
    grid = figure.add_gridspec(rows * tiers, _COLUMNS)
    for place, (pick, picture) in enumerate(zip(picks, stretched(pictures), strict=True)):
        true = ", ".join(classes[number] for number in evaluation.labels.of[source.rasters[pick].header.path])
        found = ", ".join(f"{classes[n]} {evaluation.probabilities[pick, n]:.0%}" for n in np.flatnonzero(chosen[pick]))
        lines = (f"true: {true or 'none'}", f"model: {found or 'none'}")
        row, column = divmod(place, _COLUMNS)
        top, *below = (
            figure.add_subplot(grid[row * tiers + tier, column], xticks=[], yticks=[], frame_on=False)
            for tier in range(tiers)
        )
        box = top.imshow(picture).get_extent()
        for axes in below:
            axes.imshow(picture.mean(-1), cmap="gray", vmin=0, vmax=1)
            axes.imshow(maps[pick], cmap="inferno", vmin=0, alpha=0.65, extent=box, interpolation="bilinear")
        top.set_title("\n".join(textwrap.fill(line, 28, max_lines=3) for line in lines), fontsize=7, parse_math=False)
        name = source.rasters[pick].header.path.removesuffix(f"/{COMPOSITE}").rpartition("/")[2][-30:]
        [top, *below][-1].set_xlabel(name, fontsize=6, parse_math=False)
    return figure
