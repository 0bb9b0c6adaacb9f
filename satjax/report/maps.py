"""A segmenter's part of a report: its scores, and images beside their labels and its predictions."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from satjax.inference.evaluation import Evaluation, ImageEvaluation, PixelEvaluation
from satjax.inference.map_scoring import MapEvaluation
from satjax.inference.scores import format_class_labels
from satjax.pixels import IGNORED
from satjax.report import classes
from satjax.report.page import image
from satjax.report.pictures import add_key, band_views, stretched

_MOST_CLASSES_IN_THE_KEY = 40
_VALIDATION_NOTE = (
    "<p>Validation takes each pixel from the one window whose center is nearest. The map that satjax predict writes "
    "blends overlapping windows, and satjax evaluate scores that map, so its scores can differ from these.</p>"
)


def sections(evaluation: Evaluation | MapEvaluation, title: str) -> list[str]:
    """Of either kind of model."""
    if isinstance(evaluation, ImageEvaluation):
        return classes.sections(evaluation, title)
    heading, *score_parts = classes.score_sections(evaluation.scores, title)
    return [
        heading,
        *([_VALIDATION_NOTE] if isinstance(evaluation, PixelEvaluation) else []),
        *score_parts,
        "<h2>Image, truth and prediction</h2>",
        "<p>Evenly spaced windows of the labelled area. White is unlabelled.</p>",
        image(side_by_side(evaluation), "Images, their labels and the predictions"),
    ]


def side_by_side(evaluation: PixelEvaluation | MapEvaluation) -> Figure:
    examples = evaluation.examples
    kinds = evaluation.legend.classes
    view = next(iter(band_views(evaluation.band_names).values()))
    photos = stretched([np.where(example.valid[..., None], example.pixels[..., view], np.nan) for example in examples])
    colours = np.ones((IGNORED + 1, 3))
    colours[: len(kinds)] = [to_rgb(each.colour) for each in kinds]
    rows, visible_classes = -(-len(examples) // 2), set()
    figure = Figure(figsize=(9.3, 1.75 * rows + 1), layout="constrained")
    for example_index, (example, photo) in enumerate(zip(examples, photos, strict=True)):
        visible_classes |= set(np.unique([example.labels, example.predictions]).tolist())
        name = "/".join(example.path.split("/")[-3:])[-26:]
        pictures = {name: photo, "truth": colours[example.labels], "prediction": colours[example.predictions]}
        for column, (title, picture) in enumerate(pictures.items()):
            axes = figure.add_subplot(rows, 6, 3 * example_index + column + 1, xticks=[], yticks=[])
            axes.imshow(picture, interpolation="nearest")
            axes.set_title(title, fontsize=7, parse_math=False)
    class_indices = sorted(visible_classes - {IGNORED})[:_MOST_CLASSES_IN_THE_KEY]
    class_labels = format_class_labels(evaluation.scores)
    swatches = [Patch(facecolor=kinds[index].colour, edgecolor="grey") for index in class_indices]
    add_key(figure, swatches, [class_labels[index][:28] for index in class_indices], 5)
    return figure
