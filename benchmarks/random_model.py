"""A model folder with random weights, for work whose speed or plumbing does not depend on training."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from satjax import __version__
from satjax.data.types import Band, blank_batch, takes_coordinates
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task
from satjax.weights.model_folder import FORMAT_3_MODEL, save_model, to_tensors


def save_random_model(
    folder: Path, config: ConfigDict, bands: Sequence[Band], codes: Sequence[int], **changes: Any
) -> Path:
    """As if it were trained on 8-bit files at 0.2 m. `changes` replace entries of its description."""
    task, rng = build_task(config, bands, Compute(), Target(len(codes))), np.random.default_rng(0)
    example = blank_batch(1, 8, len(bands), "uint8", placed=takes_coordinates(config.model))
    shapes = jax.eval_shape(task.initialise, jax.random.key(0), example).saved

    def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        values = (
            rng.standard_normal(leaf.shape, np.float32)
            / np.float32(np.prod(leaf.shape[1:]) if leaf.ndim > 1 else 100) ** 0.5
        )
        return 1 + values if leaf.ndim == 1 and str(path[-1]).endswith(("weight']", "var']")) else values

    classes = [{"code": code, "name": f"class {code}"} for code in codes]
    if config.task == "segment":
        classes = [
            each | {"colour": f"#{37 * n % 256:02x}80{255 - n:02x}", "keys": [each["code"]]}
            for n, each in enumerate(classes)
        ]
    description = {
        "satjax_version": __version__,
        "task": config.task,
        "model": {key: value for key, value in config.model.items() if key != "reference_gsd"},
        "bands": list(map(dataclasses.asdict, bands)),
        "classes": classes,
        "crop_size": config.model.input_size,
        "dtype": "uint8",
        "gsd": {"reference": 0.2, "unknown": 1.0, "scale_range": [0.5, 1 if config.task == "classify" else 2]},
        "training_files": [{"dtype": "uint8", "bands": [band.name for band in bands]}],
        **dict.fromkeys(("nodata", "initial_weights", "teacher", "label_column", "background")),
        **FORMAT_3_MODEL,
        **{key: [] for key in ("overruled_names", "ignored", "unscored")},
        **{"synthetic": False, "multi_label": False, "step": 0},
    }
    save_model(folder, to_tensors(jax.tree.map_with_path(draw, shapes)), description | changes)
    return folder
