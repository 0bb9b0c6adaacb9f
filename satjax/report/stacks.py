"""The preview of a stack."""

from html import escape
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from satjax.geo.cog import Layer
from satjax.report.page import image, table, write_page
from satjax.report.pictures import band_views, stretched


def write_preview(path: Path, preview: np.ndarray, layer: Layer, facts: list[str], skipped: dict[str, str]) -> None:
    """`preview` is [bands, rows, columns] of stored values, NaN where masked."""
    parts = [f"<p>{escape(' '.join(facts))}</p>", image(preview_sheet(preview, layer), "The bands")]
    if skipped:
        parts += ["<h2>Skipped, or used in part</h2>", table(["File", "Why"], skipped.items())]
    write_page(path, layer.path.name, parts)


def preview_sheet(preview: np.ndarray, layer: Layer) -> Figure:
    views = band_views([band.name for band in layer.bands])
    columns, rows = min(len(views), 2), -(-len(views) // 2)
    aspect = float(np.clip(preview.shape[1] / preview.shape[2], 0.3, 1.5))
    figure = Figure(figsize=(9.3, rows * (8.6 / columns * aspect + 0.4)), layout="constrained")
    for place, (title, bands) in enumerate(views.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[], facecolor="0.82")
        axes.set_title(title, parse_math=False)
        if title.startswith("height"):
            band = layer.bands[bands[0]]
            height_image = axes.imshow(preview[bands[0]] * band.scale + band.offset, interpolation="nearest")
            figure.colorbar(height_image, label=band.unit or "", shrink=0.8)
        else:
            axes.imshow(stretched([np.moveaxis(preview[bands], 0, -1)])[0])
    return figure
