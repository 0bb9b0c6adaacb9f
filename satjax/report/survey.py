"""The page of `satjax inspect`: where the rasters lie, and what they hold."""

import collections
from collections.abc import Mapping, Sequence
from html import escape
from itertools import chain
from pathlib import Path

import numpy as np
import shapely
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from satjax.geo.footprints import Footprints
from satjax.geo.inspection import band_labels
from satjax.geo.raster import Raster
from satjax.messages import counted, share_table
from satjax.report.page import image, table, write_page
from satjax.report.pictures import add_key, band_views, stretched

_MOST_FOOTPRINTS, _MOST_KINDS, _MOST_HISTOGRAMS = 5000, 4, 16
_SAMPLES, _SHOWN, _SIDE = 60, 12, 256


def write_survey(path: Path, sets: Mapping[str, Sequence[Raster]], classes: Mapping[str, Mapping[str, float]]) -> None:
    """`sets` are the rasters at each path, and `classes` how much of each class those with labels have."""
    rasters, kinds = [raster for own in sets.values() for raster in own], collections.defaultdict(list)
    for raster in rasters:
        kinds[f"{raster.header.layout.dtype} {','.join(band_labels(raster))}"].append(raster)
    parts = [table(["Path", "Files"], ([name, f"{len(own):,}"] for name, own in sets.items()))]
    parts += ["<h2>Footprints and GSDs</h2>", image(_ground(sets), "Footprints and GSDs")]
    if classes:
        names = list(dict.fromkeys(name for own in classes.values() for name in own))
        header, *rows = share_table(names, {key: [own.get(name, 0) for name in names] for key, own in classes.items()})
        parts += ["<h2>Classes</h2>", table(header, rows)]
    for kind, own in sorted(kinds.items(), key=lambda pair: -len(pair[1]))[:_MOST_KINDS]:
        parts.append(f"<h2>{escape(kind)}: {counted(len(own), 'file')}</h2>")
        if samples := _samples(own):
            parts.append(f"<p>From {counted(len(samples), 'window')} of up to {_SIDE} pixels, drawn at random.</p>")
            parts += [image(_histograms(samples), "Histograms"), image(_tiles(samples[:_SHOWN]), "Sample tiles")]
    write_page(path, counted(len(rasters), "raster"), parts)


def _ground(sets: Mapping[str, Sequence[Raster]]) -> Figure:
    figure = Figure(figsize=(9.3, 4.5), layout="constrained")
    plan, sizes = figure.subplots(1, 2, width_ratios=(3, 2))
    placed = [
        (n, r)
        for n, own in enumerate(sets.values())
        for r in own[:: -(-len(own) // _MOST_FOOTPRINTS)]
        if r.header.place or r.header.control_grid
    ]
    if placed and (ground := Footprints.of([raster for _, raster in placed])).placed.any():
        shapes, colours = ground.shapes[ground.placed], np.array([f"C{n % 10}" for n, _ in placed])[ground.placed]
        origin, km = shapely.total_bounds(shapes)[:2], 1000 * np.median(ground.metre[ground.placed])
        rings = [(shapely.get_coordinates(shape) - origin) / km for shape in shapes]
        plan.add_collection(PolyCollection(rings, facecolors=colours, edgecolors=colours, alpha=0.4))
        centres = (shapely.get_coordinates(shapely.centroid(shapes)) - origin) / km
        plan.scatter(*centres.T, c=colours, s=6)  # Scattered tiles are too small to see.
        plan.set(xlabel="km east", ylabel="km north")
        plan.set_aspect("equal", "datalim")
        add_key(figure, [Patch(color=f"C{n % 10}") for n in range(len(sets))], [name[-50:] for name in sets], 2)
    total = sum(map(len, sets.values()))
    located_count = sum(bool(raster.header.place or raster.header.control_grid) for raster in chain(*sets.values()))
    plan.set_title(f"{located_count:,} of {total:,} are georeferenced")
    gsds = [float(f"{raster.mean_gsd:.2g}") if raster.mean_gsd else np.inf for own in sets.values() for raster in own]
    common = sorted(collections.Counter(gsds).most_common(15))
    sizes.barh([f"{gsd:g} m" if gsd < np.inf else "unknown" for gsd, _ in common], [count for _, count in common], 0.6)
    sizes.set(xlabel="files", title="GSD")
    return figure


def _samples(rasters: Sequence[Raster]) -> list[tuple[Raster, np.ndarray]]:
    """Windows that hold data, NaN where they do not."""
    rng, found = np.random.default_rng(0), []
    for number in np.resize(rng.permutation(len(rasters)), _SAMPLES).tolist():
        raster = rasters[number]
        extent = np.array([raster.header.height, raster.header.width])
        size = np.minimum(extent, _SIDE)
        pixels, valid = raster.read(*rng.integers(extent - size + 1).tolist(), *size.tolist())
        values = np.abs(pixels) if pixels.dtype.kind == "c" else pixels
        found += [(raster, np.where(valid[..., None], values, np.nan).astype(np.float32))] if valid.any() else []
    return found


def _histograms(samples: list[tuple[Raster, np.ndarray]]) -> Figure:
    names = band_labels(samples[0][0])[:_MOST_HISTOGRAMS]
    columns = min(len(names), 5)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(9.3, 1.9 * rows), layout="constrained")
    for band, name in enumerate(names):
        values = np.concatenate([pixels[::2, ::2, band].ravel() for _, pixels in samples])
        values, axes = values[np.isfinite(values)], figure.add_subplot(rows, columns, band + 1, yticks=[])
        is_bytes = samples[0][0].header.layout.dtype == "uint8" or not values.size
        axes.hist(values, 64, range=(0, 256) if is_bytes else tuple(np.percentile(values, (0.1, 99.9))), color="0.4")
        axes.set_title(name, fontsize=9, parse_math=False)
    return figure


def _tiles(samples: list[tuple[Raster, np.ndarray]]) -> Figure:
    first, rows = samples[0][0], -(-len(samples) // 6)
    is_unnamed = len(first.naming.names) > 2 and not any(first.naming.names)
    view = [0, 1, 2] if is_unnamed else next(iter(band_views(band_labels(first)).values()))
    figure = Figure(figsize=(9.3, 1.75 * rows), layout="constrained")
    for place, ((raster, _), picture) in enumerate(
        zip(samples, stretched([x[..., view] for _, x in samples]), strict=True), 1
    ):
        axes = figure.add_subplot(rows, 6, place, xticks=[], yticks=[])
        axes.imshow(picture)
        axes.set_title(Path(raster.header.path).name[-26:], fontsize=7, parse_math=False)
    return figure
