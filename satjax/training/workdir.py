"""A run's folder: one run at a time, and no silent change to a run that is resumed."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from satjax import __version__, storage
from satjax.config import flatten
from satjax.errors import UserError
from satjax.geo.bands import parse_names
from satjax.messages import say
from satjax.weights.model_folder import FORMAT_1_MODEL, FORMAT_2_MODEL, FORMAT_3_MODEL

FORMAT_VERSION = 6
_RECORD = "config.json"
_OUTPUTS = (_RECORD, "data_files.json", "metrics.jsonl", "checkpoints", "model", "report.html")
# Keys that leave the weights' meaning and the order of samples alone. The paths may change because the files
# behind them are compared.
_MAY_CHANGE = {
    *("name", "size", "steps", "epochs", "learning_rate", "base_learning_rate", "warmup", "weight_decay"),
    *("beta1", "beta2", "precision", "kernels", "log_every", "checkpoint_every", "keep_checkpoints"),
    *("sharding", "fsdp_group", "micro_batch_size", "remat", "profile_step", "peak_tflops"),
    *("data.threads", "data.path", "data.val_path", "data.allow_changes", "data.allow_overlap"),
    *("data.labels", "data.val_labels", "data.classes", "schedule", "data.unlabelled_path"),
    *("teacher.learning_rate", "teacher.weight", "teacher.temperature", "teacher.fade"),
    *("probe.train_path", "probe.test_path"),
}


def default_workdir(config: ConfigDict) -> Path:
    parts = config.name, config.size, "demo" if config.data.path is None else ""
    return Path("runs", "_".join(filter(None, parts)))


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Holds the workdir for one run. Refuses one that is in use, or whose files a run would overwrite."""
    present = [name for name in _OUTPUTS if (workdir / name).exists()]
    if present and not read_record(workdir):
        raise UserError(f"{workdir} holds {present[0]}, but is not a satjax run. Choose another --workdir.")
    with storage.claimed(workdir / ".lock", workdir, "--workdir"):
        for folder in (workdir, workdir / "model"):
            storage.remove_partial_files(folder)
        yield


def read_record(workdir: Path) -> dict[str, Any] | None:
    """The content of config.json, if satjax wrote it."""
    try:
        record = json.loads((workdir / _RECORD).read_text(encoding="utf-8"))
        newer = record["format_version"] > FORMAT_VERSION and "satjax" in record["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if newer:
        raise UserError(f"{workdir} was written by satjax {record['versions']['satjax']}. Upgrade satjax.")
    for migrate in (_from_format_1, _from_format_2, _from_format_3, _from_format_4, _from_format_5)[
        record["format_version"] - 1 :
    ]:
        record = migrate(record)
    return record


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew only ViTs, pretrained from scratch."""
    added = {"unknown_gsd": 1.0, "classes": None, "initial_weights": None}
    return record | {
        "init_new_bands": "zero",
        "init_statistics": "weights",
        "model": record["model"] | FORMAT_1_MODEL,
        "loss": {"normalise_patches": False} | record["loss"],
        "dataset": record["dataset"] | added | {"measured_bands": record["dataset"]["bands"]},
    }


def _from_format_2(record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 held nothing out."""
    data, dataset = record["data"] | {"allow_overlap": False}, record["dataset"] | {"val_share": 0.0}
    return record | {"schedule": "cosine", "data": data, "dataset": dataset}


def _from_format_3(record: dict[str, Any]) -> dict[str, Any]:
    """Format 3 had no teachers, and one kind of classifier and of Scale-MAE."""
    model, dataset = record["model"] | FORMAT_2_MODEL.get(record["task"], {}), record["dataset"] | {"teacher": None}
    record = record | {"model": model, "dataset": dataset}
    if record["task"] == "classify":
        data = record["data"] | {"grey": 0.0, "perspective": 0.0, "balance": False, "random_scene": False}
        return record | {"dropout": 0.0, "data": data}
    return record


def _from_format_4(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"kernels": "auto"}


def _from_format_5(record: dict[str, Any]) -> dict[str, Any]:
    """Format 5 had no declared bands, and gave the default band names to files of any type."""
    dataset, default_names = dict(record["dataset"]), parse_names(record["data"]["default_bands"], "data.default_bands")
    if teacher := dataset["teacher"]:
        dataset["teacher"] = teacher | {
            "description": teacher["description"] and FORMAT_3_MODEL | teacher["description"]
        }
    base_reading = (dataset["initial_weights"] or {}).get("reading") or (teacher or {}).get("description") or {}
    training_files = list(base_reading.get("training_files", []))
    kinds = [(file["dtype"], len(file["bands"])) for file in training_files]
    if default_names and dataset["dtype"] != "uint8" and (dataset["dtype"], len(default_names)) not in kinds:
        training_files.append({"dtype": dataset["dtype"], "bands": list(default_names)})
    reading = {"training_files": training_files, "overruled_names": base_reading.get("overruled_names", [])}
    return record | {"dataset": dataset | {"reading": FORMAT_3_MODEL | reading}}


def write_record(workdir: Path, config: ConfigDict, dataset: dict[str, Any], launch: str) -> None:
    """`launch` marks this start of the run, so that other processes can tell that they see the same folder."""
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "rasterio", "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    record = {
        **config.to_dict(),
        "format_version": FORMAT_VERSION,
        "dataset": dataset,
        "versions": {"satjax": __version__, "python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
        "launch": launch,
    }
    storage.write_text(workdir / _RECORD, json.dumps(record, indent=2))


def mark_record(workdir: Path, launch: str) -> None:
    """For a run with no step left, whose record must go on saying how it was trained."""
    record = json.loads((workdir / _RECORD).read_text(encoding="utf-8"))
    storage.write_text(workdir / _RECORD, json.dumps(record | {"launch": launch}, indent=2))


def changed_keys(record: dict[str, Any], config: ConfigDict) -> dict[str, str]:
    """Each key whose value differs from the recorded one, with the change in words."""
    before, now = flatten(record), flatten(json.loads(json.dumps(config.to_dict())))
    return {key: f"{key} from {before.get(key)} to {value}" for key, value in now.items() if before.get(key) != value}


def refuse_changes(workdir: Path, record: dict[str, Any], config: ConfigDict) -> None:
    if refused := [text for key, text in changed_keys(record, config).items() if key not in _MAY_CHANGE]:
        raise UserError(
            f"The run in {workdir} cannot be resumed with a change of {'; '.join(refused)}. "
            "Undo the change, or choose another --workdir."
        )


def report_changes(record: dict[str, Any], config: ConfigDict) -> None:
    for text in changed_keys(record, config).values():
        say(f"Changed {text}.")
