"""report.html: one self-contained page."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from satjax import storage
from satjax.geo.band_info import BandInfo
from satjax.report.curves import curves
from satjax.report.pictures import reconstruction_sheet

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 930px; margin: 2em auto; padding: 0 1em; color: #222 }
img { max-width: 100% }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .2em .9em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
.synthetic { background: #fff3cd; padding: .6em 1em }
"""


def write_report(path: Path, model: dict[str, Any], lines: list[dict[str, Any]], results: list[str]) -> None:
    """`model` is the saved model's description, `lines` the training log, and `results` HTML that ends the page."""
    title, reference = f"{model['task']}, {model['model']['name']}", model["gsd"]["reference"]
    parts = []
    if model["synthetic"]:
        parts.append('<p class="synthetic">This is a demo on synthetic data. It says nothing about real imagery.</p>')
    kept = f"has the best validation {model['best_by']}" if model["best_by"] else "is the latest"
    facts = [f"The saved model is that of step {model['step']:,}, which {kept}."]
    if model["model"]["gsd_encoding"]:
        facts.append(f"Its reference GSD is {f'{reference:.3g} m' if reference else 'unknown'}.")
    if start := model["initial_weights"]:
        facts.append(f"It started from {start['source']} (licence: {start['licence'] or 'not stated'}).")
    if teacher := model["teacher"]:
        facts.append(f"Its teacher came from {teacher['source']} (licence: {teacher['licence'] or 'not stated'}).")
    parts.append(f"<p>{escape(' '.join(facts))}</p>")
    if lines:
        parts += [f"<h2>Training, to step {lines[-1]['step']:,}</h2>", image(curves(lines), "Training curves")]
    parts += ["<h2>Bands</h2>", _bands(model["bands"], lines), *results]
    write_page(path, title, parts)


def write_page(path: Path, title: str, parts: list[str]) -> None:
    head = (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    storage.write_text(path, "\n".join([head, f"<h1>{escape(title)}</h1>", *parts, "</html>\n"]))


def reconstructions(pictures: dict[str, np.ndarray], model: dict[str, Any], held_out: bool) -> list[str]:
    """`pictures` maps each stage to one image a crop."""
    parts = [
        "<h2>Reconstructions</h2>",
        f"<p>{'Validation' if held_out else 'Training'} crops, with the latest weights. The model sees only the "
        "masked input. Its predictions fill the hidden patches; the visible ones are copied.</p>",
    ]
    if model["loss"].get("normalise_patches"):
        parts.append("<p>It predicts normalised patches, so each is drawn with its true mean and spread.</p>")
    for index in range(len(pictures["input"])):
        crop = {stage: images[index] for stage, images in pictures.items()}
        parts.append(image(reconstruction_sheet(crop, model["bands"]), f"Reconstruction of crop {index + 1}"))
    return parts


def _bands(bands: list[dict[str, Any]], lines: list[dict[str, Any]]) -> str:
    header = ["Band", "Unit", "Mean", "Standard deviation"]
    rows = list(map(_format_band_statistics, bands))
    scores = next((line for line in reversed(lines) if f"val_error/{bands[0]['name']}" in line), None)
    if not scores:
        return table(header, rows)
    for row, band in zip(rows, bands, strict=True):
        error, baseline = (scores[f"val_{kind}/{band['name']}"] for kind in ("error", "visible_mean_error"))
        row += [f"{error:.3f}", f"{baseline:.3f}", f"{error / baseline:.2f}" if baseline else ""]
    return table([*header, "Model's error", "Visible mean's error", "Ratio"], rows) + (
        f"<p>Errors are mean squared errors on hidden pixels of validation crops at step {scores['step']:,}, in "
        "normalised units. A ratio below 1 beats filling each crop with the mean of its visible pixels.</p>"
    )


def _format_band_statistics(band: dict[str, Any]) -> list[str]:
    """Return the name, unit, mean and standard deviation of `band`, converted from stored values to that unit."""
    info = BandInfo.from_dict(band)
    mean = band["mean"] * info.scale + info.offset
    unit = info.unit if info.unit and info.normalized_unit else ""
    return [info.name, unit, f"{mean:.5g}", f"{band['std'] * abs(info.scale):.5g}"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + row(header, "th") + "".join(row(cells, "td") for cells in rows) + "</table>"


def image(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'
