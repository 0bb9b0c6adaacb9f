"""The page that goes with an export: what the model is, what it takes, and how to run it."""

import re
from collections.abc import Sequence

from satjax.export.function import Exported
from satjax.geo import validity


def model_card(exported: Exported, usage: str) -> str:
    network, description = exported.network, exported.network.description
    lines = [
        f"# {_plain(description['task'])}, {_plain(description['model']['name'])}"
        + ": its encoder alone" * exported.encoder_only,
        "",
        f"Trained with satjax {description['satjax_version']}, for {description['step']:,} steps.",
    ]
    if description["synthetic"]:
        lines.append("**It was trained on synthetic demo data, and says nothing about real imagery.**")
    origins = [description["initial_weights"], description["teacher"]]
    while origins:
        if origin := origins.pop(0):
            licence = _plain(origin["licence"] or "not stated")
            lines.append(f"It stems from {_plain(origin['source'])} (licence: {licence}).")
            origins += [origin.get("initial_weights"), origin.get("teacher")]
    if scores := [
        f"{key} {description[f'val_{key}']:.4f}"
        for key in ("accuracy", "f1", "miou", "loss")
        if description.get(f"val_{key}")
    ]:
        lines.append(f"On the validation data, which chose it: {', '.join(scores)}.")
        if network.task == "segment":
            lines.append("Validation takes each pixel from one window. satjax evaluate scores the blended map.")
    gsd = f" at a GSD of {exported.gsd:.4g} m" if exported.gsd else ""
    lines += [
        "",
        "## Input",
        "",
        f"Windows of {exported.shape[-1]} pixels{gsd} (g = {network.own_scale:.4g}), stored as {description['dtype']}.",
        _describe_invalid_pixels(exported.nodata),
        "",
    ]
    band_rows = [
        [
            band.name,
            band.unit or "",
            *(f"{value:.8g}" for value in (band.scale, band.offset, band.mean, band.std)),
            band.value_type or description["dtype"],
            "yes" if band.categorical else "no",
        ]
        for band in network.weights.bands
    ]
    lines += _table(["Band", "Unit", "Scale", "Offset", "Mean", "Spread", "Value type", "Categorical"], band_rows)
    if any(band.categorical for band in network.weights.bands):
        lines += ["", "Resample the categorical bands by nearest neighbour."]
    if exported.channels != network.bands:
        lines += ["", "Two more channels follow, filled with the image's latitude and with its longitude, in degrees."]
    if exported.has_head:
        classes = [
            [str(index), str(entry["code"]), entry["name"]] for index, entry in enumerate(description["classes"])
        ]
        lines += ["", "## Classes", "", *_table(["Output", "Code", "Name"], classes)]
    return "\n".join([*lines, "", "## Use", "", "```python", usage.rstrip(), "```", ""])


def _describe_invalid_pixels(nodata: float | None) -> str:
    rule = "A pixel is invalid if any band is NaN or infinite"
    if nodata is None:
        return f"{rule}."
    subject = "any band" if abs(nodata) >= validity.MIN_SENTINEL_MAGNITUDE else "every band but the categorical ones"
    return f"{rule}, or if {subject} is {nodata:.9g}."


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *(map(_plain, row) for row in rows))
    ]


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|$&!])", r"\\\1", " ".join(text.split()))
