"""Reconstructions as a sheet of pictures: a column a stage, a row a view of the bands."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from satjax.geo.common_names import get_common_names

_STAGES = ("input", "masked", "low", "high", "sum")
_COMPOSITES = {"true colour": ("red", "green", "blue"), "false colour": ("nir", "red", "green")}
_HEIGHTS = ("ndsm", "height", "chm", "dsm", "dem", "dtm", "elevation")
_MOST_VIEWS = 4
_BLANK = 0.82


def band_views(names: Sequence[str]) -> dict[str, list[int]]:
    """The colour composites that the bands allow, then the other bands one by one."""
    common_names = get_common_names(names)
    views = {
        title: list(map(common_names.index, composite))
        for title, composite in _COMPOSITES.items()
        if set(composite) <= set(common_names)
    }
    rest = [name for index, name in enumerate(names) if not any(index in view for view in views.values())]
    for name in sorted(rest, key=lambda name: name not in _HEIGHTS)[: _MOST_VIEWS - len(views)]:
        views[f"height ({name})" if name in _HEIGHTS else name] = [names.index(name)]
    return views


def add_key(figure: Figure, marks: Sequence[Any], names: Sequence[str], columns: int) -> None:
    """Below the figure. The names are the user's, and are not read as formulas."""
    for text in figure.legend(
        marks, names, loc="outside lower center", ncols=columns, fontsize=8, frameon=False
    ).get_texts():
        text.set_parse_math(False)


def stretched(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Images of one or three bands, NaN where blank, as RGB. With one stretch for all, a dark forest stays dark."""
    values = np.concatenate([picture[np.isfinite(picture)] for picture in pictures])
    low, high = np.percentile(values, (0.5, 99.5)) if values.size else (0, 1)
    levels = (np.nan_to_num(((picture - low) / ((high - low) or 1)).clip(0, 1), nan=_BLANK) for picture in pictures)
    return [np.broadcast_to(each, (*each.shape[:2], 3)) for each in levels]


def reconstruction_sheet(crop: dict[str, np.ndarray], bands: list[dict[str, Any]]) -> Figure:
    """`crop` maps each stage to its [height, width, bands] image in stored units, NaN where blank."""
    views = band_views([band["name"] for band in bands])
    stages = sorted(crop, key=lambda stage: (*_STAGES, stage).index(stage))
    means = np.array([band["mean"] for band in bands])
    figure = Figure(figsize=(1.8 * len(stages) + 0.3, 1.8 * len(views) + 0.25), layout="constrained")
    grid = figure.subplots(len(views), len(stages), squeeze=False)
    for axes_row, (title, view) in zip(grid, views.items(), strict=True):
        # One stretch for the whole row, taken from the input, so that the stages can be compared.
        shown = crop["input"][..., view]
        low, high = np.nanpercentile(shown, (0.5, 99.5)) if np.isfinite(shown).any() else (0, 1)
        span = max(high - low, 0.5 * max(bands[index]["std"] for index in view))
        for axes, stage in zip(axes_row, stages, strict=True):
            values = crop[stage][..., view]
            # The high frequencies are differences, so 0 is drawn mid-scale.
            levels = ((values - means[view]) / span + 0.5 if stage == "high" else (values - low) / span).clip(0, 1)
            colours = (
                levels
                if len(view) == 3
                else matplotlib.colormaps["viridis" if title.startswith("height") else "gray"](levels[..., 0])[..., :3]
            )
            axes.imshow(np.where(np.isnan(levels), _BLANK, colours), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
        axes_row[0].set_ylabel(title, parse_math=False)
    for axes, stage in zip(grid[0], stages, strict=True):
        axes.set_title(stage, fontsize=9)
    return figure
