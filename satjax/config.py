"""Configs: the keys that all share, their sizes, and the user's overrides."""

import difflib
import inspect
import math
import runpy
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

from satjax.errors import UserError
from satjax.shipped import shipped_configs

Changes = Mapping[str, Any]
DEFAULT_BANDS = "red,green,blue,nir,ndsm"
_DEFAULT_MIN_AREA = 0.5  # For a classifier with one label per image.

# The lowest and highest value of each number. Any other number must be above 0.
_RANGES = {
    "seed": (0, 2**31 - 1),
    "clip_norm": (0, math.inf),
    "warmup": (0, 1),
    "weight_decay": (0, math.inf),
    "beta1": (0, 0.999999),
    "beta2": (0, 0.999999),
    "data.min_valid": (0, 1),
    "data.min_area": (0.01, 1),
    "model.mask_ratio": (0, 1),
    "model.head_depth": (0, math.inf),
    "loss.low_blur": (0, math.inf),
    "loss.high_weight": (0, math.inf),
    "loss.label_smoothing": (0, 0.99),
    "data.photometric": (0, 0.99),
    "data.speckle": (0, math.inf),
    "data.val_share": (0, 0.9),
    "data.min_scale": (0.25, 1),
    "data.max_scale": (1, 8),
    "data.max_class_share": (0.01, 1),
    "loss.auxiliary_weight": (0, math.inf),
    "loss.dice_weight": (0, math.inf),
    "loss.hard_threshold": (0, 1),
    "loss.hard_share": (0, 1),
    "layer_decay": (0.01, 1),
    "drop_path": (0, 0.99),
    "dropout": (0, 0.99),
    "data.grey": (0, 1),
    "data.perspective": (0, 0.9),
    "data.unlabelled_share": (0.001, 0.999),
    "teacher.weight": (0, math.inf),
    "teacher.fade": (0.01, 1),
    "teacher.layer_decay": (0.01, 1),
    "teacher.drop_path": (0, 0.99),
}


def pretraining_config(name: str, task: str) -> ConfigDict:
    """The defaults that a config file changes. docs/training.md explains each key."""
    config = _shared_config(name, task)
    config.data.update(min_area=0.2, min_valid=0.25, val_crops=512)
    config.model.update(mask_ratio=0.75, mask_size=placeholder(int), decoder_width=512, decoder_depth=8)
    config.model.update(decoder_heads=16)
    config.probe = {"train_path": placeholder(str), "test_path": placeholder(str)}
    return config


def finetuning_config(name: str, task: str) -> ConfigDict:
    """The defaults of every task that learns from labels. docs/finetuning.md explains each key."""
    config = _shared_config(name, task)
    config.data.update(min_area=placeholder(float), turn=True, photometric=0.0)
    config.data.update(val_share=placeholder(float), label_column=placeholder(str))
    config.update(layer_decay=0.75, drop_path=0.1, freeze_encoder=False)
    config.update(epochs=50, base_learning_rate=1e-3, warmup=0.1, beta2=0.999)
    config.checkpoint_every = None
    return config


def _shared_config(name: str, task: str) -> ConfigDict:
    return ConfigDict(
        {
            "name": name,
            "task": task,
            "size": "",
            "data": {
                "path": placeholder(str),
                "val_path": placeholder(str),
                "bands": placeholder(object),
                "default_bands": DEFAULT_BANDS,
                "use_bands": placeholder(object),
                "gsd": placeholder(float),
                "nodata": placeholder(object),
                "crop_size": placeholder(int),
                "flip": True,
                "threads": placeholder(int),
                "allow_changes": False,
                "allow_overlap": False,
            },
            "model": {
                "name": "vit-l/16",
                "input_size": 224,
                "gsd_encoding": True,
                "reference_gsd": placeholder(float),
                "position_table": False,
                "pooling": "cls",
                "window": 7,
                "pad_first": True,
                "norm_epsilon": placeholder(float),
            },
            "init": placeholder(str),
            "init_bands": placeholder(object),
            "init_new_bands": "zero",
            "init_statistics": "weights",
            "loss": {},
            "batch_size": 128,
            "epochs": 800,
            "steps": placeholder(int),
            "learning_rate": placeholder(float),
            "base_learning_rate": 1.5e-4,
            "warmup": 0.05,
            "schedule": "cosine",
            "weight_decay": 0.05,
            "beta1": 0.9,
            "beta2": 0.95,
            "clip_norm": placeholder(float),
            "seed": 0,
            "precision": "auto",
            "kernels": "auto",
            "sharding": "auto",
            "fsdp_group": placeholder(int),
            "micro_batch_size": placeholder(int),
            "remat": False,
            "profile_step": placeholder(int),
            "peak_tflops": placeholder(float),
            "log_every": 50,
            "checkpoint_every": FieldReference(2000, int),
            "keep_checkpoints": 2,
        }
    )


def with_size(
    config: ConfigDict,
    words: str,
    sizes: Mapping[str, Changes],
    demo: Changes,
    true_sizes: Container[str] | None = None,
) -> ConfigDict:
    """Applies the size `words`, such as "small", and locks the config.

    `demo` shrinks the recipe for a run with neither a size nor data. If only some words are sizes, `true_sizes` names
    them. Whether there is data is known only after the user's overrides, so those changes wait in `config.demo`, each
    with the value that it may replace. Likewise `config.recipe` keeps the model's keys as they are now, since `init`
    may replace those that nobody changes.
    """
    chosen = [word.strip().lower() for word in words.split(",") if word.strip()]
    for word in chosen:
        if word not in sizes:
            raise UserError(f"{config.name} has no size {word!r}. Use {' or '.join(sizes)}.")
        config.update_from_flattened_dict(sizes[word])
    config.size = "_".join(chosen)
    is_sized = any(word in (true_sizes or sizes) for word in chosen)
    config.demo = () if is_sized else tuple((key, config[key], value) for key, value in demo.items())
    config.recipe = tuple(flatten(config.model.to_dict(), "model.").items())
    return config.lock()


def recipe_config(base: str, name: str, recipe: Changes) -> ConfigDict:
    """The shipped config `base` with other defaults. It is ready for `with_size`."""
    config = load_config(base).unlock()
    config.name = name
    config.update_from_flattened_dict(recipe)
    return config


def load_config(spec: str, overrides: Changes | None = None) -> ConfigDict:
    """Loads a config file or a shipped config's name, with an optional size: "scalemae_5band:small".

    `overrides` maps keys such as "data.path" to values, or to their text as typed on a command line.
    """
    name, _, words = spec.partition(":")
    get_config = runpy.run_path(str(_config_file(name))).get("get_config")
    if get_config is None:
        raise UserError(f"{name} defines no get_config function.")
    if words and not inspect.signature(get_config).parameters:
        raise UserError(f"{name} has no sizes, since its get_config takes no argument. Leave out :{words}.")
    config = get_config(words) if words else get_config()
    if Path(name).is_file():  # An edited copy gets a workdir of its own.
        config.name = Path(name).stem
    overrides = overrides or {}
    for key, value in overrides.items():
        _override(config, key, value)
    stands = set(overrides)
    # A size's own steps and rate would otherwise outrank the keys that they are derived from.
    for derived, source in (("steps", "epochs"), ("learning_rate", "base_learning_rate")):
        if source in overrides and derived not in overrides:
            config[derived] = None
            stands.add(derived)
    config.demo = tuple(change for change in config.demo if change[0] not in stands)
    config.recipe = tuple(pair for pair in config.recipe if pair[0] not in stands)
    return config


def open_keys(config: ConfigDict) -> set[str]:
    """The model's keys that the user left as the recipe has them, before `settle`."""
    return {key for key, was in config.recipe if config[key] == was}


def settle(config: ConfigDict) -> ConfigDict:
    """A checked copy, with the demo's changes if it has no data, and with its learning rate."""
    config = config.copy_and_resolve_references().unlock()
    if config.data.path is None:
        if config.data.val_path is not None:
            raise UserError("data.val_path is set, but data.path is not. Give the training data too.")
        config.update_from_flattened_dict({key: value for key, was, value in config.demo if config[key] == was})
    del config.demo, config.recipe
    for key, value in flatten(config.to_dict()).items():
        if key in ("init", "teacher.init", "teacher.name") and (value or "").strip().lower() in ("", "none"):
            config.update_from_flattened_dict({key: None})
    for key, value in flatten(config.to_dict()).items():
        low, high = _RANGES.get(key, (math.ulp(0), 1e15))
        if type(value) in (int, float) and key != "data.nodata" and not low <= value <= high:
            allowed = (
                "above 0" if key not in _RANGES else f"at least {low}" if high == math.inf else f"from {low} to {high}"
            )
            raise UserError(f"{key} is {value}. It must be {allowed}.")
    if config.schedule not in ("cosine", "linear"):
        raise UserError(f"schedule is {config.schedule!r}. Use cosine or linear.")
    check_kernel_mode(config.kernels)
    if config.learning_rate is None:
        config.learning_rate = config.base_learning_rate * config.batch_size / 256
    return config.lock()


def check_kernel_mode(mode: str) -> None:
    if mode not in ("auto", "off"):
        raise UserError(f"kernels is {mode!r}. Use auto or off.")


def samples_at_once(config: ConfigDict) -> int:
    """The size of a micro-batch, over all devices."""
    return min(config.micro_batch_size or config.batch_size, config.batch_size)


def get_min_area(config: ConfigDict, multi_label: bool) -> float:
    """Returns `data.min_area`, or its default. A crop could remove the object that one of several labels refers to."""
    return config.data.get("min_area", 1.0) or (1.0 if multi_label else _DEFAULT_MIN_AREA)


def inherit_min_area(config: ConfigDict, run_metadata: Mapping[str, Any] | None) -> None:
    """Gives an unset `data.min_area` the value of the resumed run, which may have started with another default."""
    if run_metadata and config.data.get("min_area", 1.0) is None:
        config.data.min_area = run_metadata["data"].get("min_area")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def _config_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped, bare = shipped_configs(), name.removeprefix("configs/").removesuffix(".py")
    if bare not in shipped:
        raise UserError(f"There is no config {name!r}. Give a file, or one of {', '.join(shipped)}.")
    return shipped[bare]


def _override(config: ConfigDict, key: str, value: Any) -> None:
    keys = [
        known
        for known in flatten(config.to_dict())
        if known not in ("demo", "recipe", "size", "task", "teacher.frozen")
    ]
    if key not in keys:
        near = [known for known in keys if known.endswith(f".{key}")] or difflib.get_close_matches(key, keys, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(keys)}."
        raise UserError(f"The config has no key {key}. {hint}")
    section, _, field = key.rpartition(".")
    holder = config[section] if section else config
    kind = holder.get_type(field)
    try:
        holder[field] = _parse(str(value), kind) if isinstance(value, str | Path) else value
    except (ValueError, TypeError, KeyError):
        expected = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
        raise UserError(f"{key} is {value!r}. It must be {expected}.") from None


def _parse(text: str, kind: type) -> Any:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if kind is int and float(text).is_integer():  # Such as 1e5.
        return int(float(text))
    return kind(text) if kind in (int, float) else text
