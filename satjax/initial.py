"""What a run takes from `init`: the architecture, the way to read its data, and the weights."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from satjax.data.as_trained import READING_KEYS
from satjax.data.dataset import Dataset
from satjax.errors import UserError
from satjax.geo.label_cells import name_key
from satjax.geo.legend import Legend
from satjax.messages import say
from satjax.models.named import can_encode_gsd
from satjax.tasks.task import Variables
from satjax.training.step import State
from satjax.weights import adapt, meaning
from satjax.weights.pretrained import Pretrained, open_pretrained

_ENCODER_KEYS = (
    "name",
    "input_size",
    "gsd_encoding",
    "position_table",
    "pooling",
    "window",
    "pad_first",
    "norm_epsilon",
)
_DECODER_KEYS = ("decoder_width", "decoder_depth", "decoder_heads", "head_width", "head_depth", "mask_size")
_HEAD_KEYS = {"classify": ("head", "coordinates"), "segment": ("head", "head_width")}


def follow(config: ConfigDict, free_keys: set[str], resumed: dict[str, Any] | None) -> Pretrained | None:
    """Sets the model's `free_keys` as `init` has them, and returns its weights.

    A run that is `resumed` has those keys in its record and the weights in its checkpoint, so `init` may be gone.
    """
    if config.init_statistics not in ("weights", "data"):
        raise UserError(f"init_statistics is {config.init_statistics!r}. Use weights or data.")
    weights = _follow_init(config, free_keys, resumed) if config.init else None
    if config.model.gsd_encoding and not can_encode_gsd(config.model.name):
        if "model.gsd_encoding" not in free_keys:
            raise UserError(f"{config.model.name} has no GSD encoding. Leave model.gsd_encoding unset.")
        config.model.gsd_encoding = False
    return weights


def _follow_init(config: ConfigDict, free_keys: set[str], resumed: dict[str, Any] | None) -> Pretrained | None:
    if resumed:
        weights, theirs = None, (resumed["dataset"]["initial_weights"] or {}).get("model", {})
    else:
        weights = open_pretrained(config.init, config.init_bands)
        theirs = _inherited(weights, config)
    changes = {key: value for key, value in theirs.items() if f"model.{key}" in free_keys}
    if changes.get("gsd_encoding", config.model.gsd_encoding):  # The user's wish replaces the weights' table.
        changes.pop("position_table", None)
    changes = {key: value for key, value in changes.items() if config.model[key] != value}
    config.model.update(changes)
    if weights and changes:
        say(f"As init has them: {', '.join(f'model.{key}={value}' for key, value in changes.items())}.")
    return weights


def describe(weights: Pretrained, config: ConfigDict) -> dict[str, Any]:
    """What the run keeps of its initial weights: their origin, and all that a resume needs in their place."""
    description = weights.description
    return weights.origin | {
        "model": _inherited(weights, config),
        "bands": [band.name for band in weights.bands],
        "reading": description and {key: description[key] for key in READING_KEYS},
    }


def encoder_keys(weights: Pretrained) -> dict[str, Any]:
    return {key: weights.model[key] for key in _ENCODER_KEYS if key in weights.model}


def _inherited(weights: Pretrained, config: ConfigDict) -> dict[str, Any]:
    keys = _ENCODER_KEYS + ((*_DECODER_KEYS, *_HEAD_KEYS.get(config.task, ())) if weights.task == config.task else ())
    if weights.task == config.task == "scalemae" and weights.model.get("head") == "linear":  # `:fast` stays fast.
        keys += ("head",)
    # A segmenter's window is part of its recipe, and has nothing to do with the size that the encoder last saw.
    own = ("input_size",) if config.task == "segment" != weights.task else ()
    return {key: weights.model[key] for key in keys if key in weights.model and key not in own}


def read_as(dataset: Dataset, weights: Pretrained, config: ConfigDict) -> Dataset:
    """The data with the weights' normalisation and GSD convention."""
    source, bands, ground = dataset.train, dataset.measured, dataset.ground
    weights = meaning.rename_matching_bands(weights, source.names)
    meaning.check_band_names(weights, source.names, "init_bands")
    if config.get("freeze_encoder") and dataset.new_bands and config.init_new_bands == "zero":
        raise UserError(
            f"A frozen encoder would never see {','.join(dataset.new_bands)}, which its weights lack. "
            "Leave them out with data.use_bands, or unset freeze_encoder."
        )
    if config.init_statistics == "weights":
        remedy = "To normalise by the data's own statistics, set init_statistics=data."
        bands = meaning.model_bands(
            weights, bands, source.dtype, remedy, is_trained_further=not config.get("freeze_encoder")
        )
    if weights.scale_range and config.model.gsd_encoding and not config.model.reference_gsd:
        ground = meaning.inherited_ground(weights, source.median_gsd())
        if source.is_labelled:
            ground = meaning.moved_ground(
                ground, source.median_scale(ground, config.model.input_size), weights.scale_range
            )
    return dataclasses.replace(dataset, bands=bands, ground=ground)


def load(state: State, weights: Pretrained, config: ConfigDict, dataset: Dataset) -> State:
    """The freshly drawn `state`, with every tensor that `weights` has for it."""
    variables = state.variables
    fitted = adapt.fit(
        meaning.rename_matching_bands(weights, dataset.train.names),
        variables.saved,
        dataset.train.names,
        config.init_new_bands,
        kept_beside_the_encoder(weights, config, dataset),
    )
    origin = weights.origin
    say(f"Weights: {len(fitted.tensors)} tensors of {origin['source']} ({origin['kind']}).")
    if origin["licence"]:
        say(f"  Licence: {origin['licence']}.")
    if new := dataset.new_bands:
        say(f"  New bands, started as {config.init_new_bands}: {','.join(new)}.")
    for line in fitted.report():
        say(line)
    return state._replace(variables=Variables(*map(fitted.over, variables)))


def kept_beside_the_encoder(weights: Pretrained, config: ConfigDict, dataset: Dataset) -> str:
    """A pattern for the names of the tensors to take beside the encoder's. A last layer is only for its own classes."""
    source, description = dataset.train, weights.description
    head: tuple[str, ...] = _HEAD_KEYS.get(config.task, ())
    head += ("input_size",) if config.model.get("head") == "mlp" else ()  # It has weights for each patch.
    if weights.task != config.task or any(weights.model[key] != config.model[key] for key in head):
        return ""
    if source.labels and description:
        has_same_classes = [name_key(x["name"]) for x in description["classes"]] == list(
            map(name_key, source.labels.classes)
        )
        return ".*" if has_same_classes and description["multi_label"] == source.labels.multi_label else ""
    if source.masks:
        names = source.masks.legend.names
        # A file of mmsegmentation's does not name its classes.
        same = (
            Legend.from_description(description).names == names
            if description
            else len(weights.tensors["decode_head.conv_seg.bias"]) == len(names)
        )
        return ".*" if same else r"(?!.*conv_seg).*"
    return ".*"
