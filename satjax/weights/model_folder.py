"""`model.safetensors` and `satjax.json`: weights under timm's names, and what they mean."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from satjax import storage
from satjax.errors import UserError

FORMAT_VERSION = 4
# The keys that models in earlier formats lack, as they were for all of them.
FORMAT_1_MODEL = {"position_table": False, "pooling": "cls", "window": 7, "pad_first": True}
FORMAT_2_MODEL = {"classify": {"head": "linear", "coordinates": "none"}, "scalemae": {"head": "laplacian"}}
FORMAT_3_MODEL: dict[str, Any] = {"declared_bands": [], "declared_nodata": None}
WEIGHTS, DESCRIPTION = "model.safetensors", "satjax.json"


def tensor_name(path: tuple[str, ...]) -> str:
    """The published checkpoints are flat, so the modules that only group others add nothing to a name."""
    return ".".join(path[1:] if path[0] in ("encoder", "decoder", "low", "high") else path)


def to_tensors(params: dict[str, Any]) -> dict[str, np.ndarray]:
    return {tensor_name(path): np.asarray(leaf, order="C") for path, leaf in traverse_util.flatten_dict(params).items()}


def from_tensors(tensors: dict[str, np.ndarray], like: dict[str, Any]) -> dict[str, Any]:
    """The parameter tree of the shapes `like`. Refuses tensors that are missing, unused or of another shape."""
    shapes = {tensor_name(path): leaf.shape for path, leaf in traverse_util.flatten_dict(like).items()}
    faults = {
        "missing": shapes.keys() - tensors.keys(),
        "unused": tensors.keys() - shapes.keys(),
        "of another shape": {name for name in shapes.keys() & tensors.keys() if shapes[name] != tensors[name].shape},
    }
    if any(faults.values()):
        listed = (f"{len(names)} {fault} ({', '.join(sorted(names)[:5])})" for fault, names in faults.items() if names)
        raise UserError(f"The weights do not fit the model. Tensors: {'; '.join(listed)}.")
    return traverse_util.unflatten_dict({path: tensors[tensor_name(path)] for path in traverse_util.flatten_dict(like)})


def save_model(folder: Path, tensors: dict[str, np.ndarray], description: dict[str, Any]) -> None:
    """Each file is replaced atomically, the description last."""
    folder.mkdir(parents=True, exist_ok=True)
    notes = {"satjax": DESCRIPTION} | ({"note": "Trained on synthetic demo data"} if description["synthetic"] else {})
    with storage.atomic(folder / WEIGHTS) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        safetensors.numpy.save_file(tensors, partial, notes)
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask.
    storage.write_text(folder / DESCRIPTION, json.dumps({"format_version": FORMAT_VERSION, **description}, indent=2))


def read_description(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a satjax model: cannot read {DESCRIPTION} ({error}).") from error
    return migrated(description, folder)


def migrated(description: dict[str, Any], path: Path) -> dict[str, Any]:
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} is in format {description['format_version']}, from a newer satjax. Upgrade satjax.")
    for migrate in (_from_format_1, _from_format_2, _from_format_3)[description["format_version"] - 1 :]:
        description = migrate(description)
    return description | {"format_version": FORMAT_VERSION}


def _from_format_1(description: dict[str, Any]) -> dict[str, Any]:
    loss = description["val_loss"]
    return description | {
        "model": description["model"] | FORMAT_1_MODEL,
        "gsd": description["gsd"] | {"unknown": 1.0},
        "nodata": None,
        "overruled_names": [],
        "best_by": None if loss is None else "loss",
    }


def _from_format_2(description: dict[str, Any]) -> dict[str, Any]:
    added = FORMAT_2_MODEL.get(description["task"], {})
    return description | {"model": description["model"] | added, "teacher": None}


def _from_format_3(description: dict[str, Any]) -> dict[str, Any]:
    return description | FORMAT_3_MODEL


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or that it holds as a workdir."""
    return next((folder for folder in (path, path / "model") if (folder / DESCRIPTION).is_file()), None)


def is_marked(path: Path) -> bool:
    """Whether this weight file is ours, and so means nothing without its description."""
    return path.suffix == ".safetensors" and "satjax" in (safetensors.safe_open(path, "numpy").metadata() or {})


def load_model(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and the description."""
    description = read_description(folder)
    try:
        return safetensors.numpy.load_file(folder / WEIGHTS), description
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS}: {error}. Copy it again.") from error
