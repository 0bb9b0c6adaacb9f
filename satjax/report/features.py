"""Pictures of features, by their principal components."""

from pathlib import Path

import numpy as np
import pyarrow.parquet
import rasterio
from matplotlib.figure import Figure

from satjax import storage
from satjax.report.pictures import add_key

_MOST_POINTS, _MOST_FOLDERS = 5000, 20
_MOST_VALUES = 2**26


def draw_features(features: Path, picture: Path) -> None:
    """Of a file that `embed` wrote."""
    figure = _scatter(features) if features.suffix.lower() == ".parquet" else _false_colour(features)
    with storage.atomic(picture) as partial:
        figure.savefig(partial, dpi=130)


def _components(features: np.ndarray, count: int) -> np.ndarray:
    centred = features - features.mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, : -count - 1 : -1]


def _scatter(path: Path) -> Figure:
    """Coloured by folder, which is often the class or the scene."""
    file = pyarrow.parquet.ParquetFile(path)
    step, paths, rows = -(-file.metadata.num_rows // _MOST_POINTS), [], []
    for group in file.iter_batches(4096, columns=["path", "features"]):
        paths += group["path"].to_pylist()[::step]
        rows += list(group["features"].flatten().to_numpy().reshape(len(group), -1)[::step].copy())
    points, folders = _components(np.array(rows), 2), np.array([Path(each).parent.name for each in paths])
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "first component", "ylabel": "second component"})
    names = sorted(set(folders.tolist()))
    if not 1 < len(names) <= _MOST_FOLDERS:
        axes.plot(*points.T, ".")
        return figure
    dots = [axes.plot(*points[folders == name].T, ".x"[n // 10], markersize=4)[0] for n, name in enumerate(names)]
    add_key(figure, dots, names, 5)
    return figure


def _false_colour(path: Path) -> Figure:
    with rasterio.open(path) as file:
        step = max((file.count * file.height * file.width / _MOST_VALUES) ** 0.5, 1)
        features = np.moveaxis(file.read(out_shape=(int(file.height / step) or 1, int(file.width / step) or 1)), 0, -1)
    valid, colours = np.isfinite(features[..., 0]), np.ones((*features.shape[:2], 3))
    if valid.any():
        components = _components(features[valid], 3)
        low, high = np.percentile(components, (2, 98), axis=0)
        colours[valid] = ((components - low) / (high - low + 1e-9)).clip(0, 1)
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "title": "The first three components"})
    axes.imshow(colours, interpolation="nearest")
    return figure
