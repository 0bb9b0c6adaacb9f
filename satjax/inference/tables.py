"""Results with a row an image: a classifier's labels as CSV, and features as GeoParquet."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from satjax import storage
from satjax.csv_files import write_csv
from satjax.geo.footprints import get_geographic_footprint
from satjax.geo.label_cells import format_label_cells
from satjax.geo.raster import Raster
from satjax.inference import scores

_ROWS_IN_A_GROUP = 4096


def chosen_names(shares: np.ndarray, classes: Sequence[str], multi_label: bool) -> list[str]:
    """Of one image. NaN, for one without a valid pixel, gives none."""
    is_chosen = scores.decisions(shares[None], multi_label)[0] & np.isfinite(shares)
    return [name for name, chosen in zip(classes, is_chosen, strict=True) if chosen]


def write_labels(
    path: Path, rows: Iterable[tuple[Raster, np.ndarray]], classes: Sequence[str], multi_label: bool, every_class: bool
) -> None:
    """Each row is an image with its probabilities."""
    class_titles = [f"probability of {name}" for name in classes] if every_class else []
    header = ["image", "label", *["probability"] * (not multi_label), *class_titles]
    results = [
        (
            raster.header.path,
            chosen_names(probabilities, classes, multi_label),
            np.r_[[probabilities.max()] * (not multi_label), probabilities[: len(class_titles)]],
        )
        for raster, probabilities in rows
    ]
    label_cells = format_label_cells([names for _, names, _ in results], classes)
    csv_rows = (
        [image, label_cell, *(f"{value:.4f}" if np.isfinite(value) else "" for value in values)]
        for (image, _, values), label_cell in zip(results, label_cells, strict=True)
    )
    write_csv(path, itertools.chain([header], csv_rows))


def write_features(path: Path, rows: Iterable[tuple[Raster, np.ndarray]], width: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    geometry = {"footprint": {"encoding": "WKB", "geometry_types": ["Polygon", "MultiPolygon"]}}  # In degrees.
    columns = [("path", pa.string()), *((name, pa.int32()) for name in ("top", "left", "height", "width"))]
    columns += [("footprint", pa.binary()), ("features", pa.list_(pa.float32(), width))]
    schema = pa.schema(
        columns, {"geo": json.dumps({"version": "1.1.0", "primary_column": "footprint", "columns": geometry})}
    )
    rows = iter(rows)
    with (
        storage.atomic(path) as partial,
        pyarrow.parquet.ParquetWriter(partial, schema) as writer,
    ):
        while group := list(itertools.islice(rows, _ROWS_IN_A_GROUP)):
            cells = [
                (r.header.path, *r.corner, r.header.height, r.header.width, _footprint(r), own) for r, own in group
            ]
            writer.write_table(pa.table(list(map(list, zip(*cells, strict=True))), schema=schema))


def _footprint(raster: Raster) -> bytes | None:
    footprint = get_geographic_footprint(raster)
    return None if footprint is None else footprint.wkb
