"""Finds a model's tensors among those of the training wrappers around it."""

import re

import numpy as np

from satjax.errors import UserError

Tensors = dict[str, np.ndarray]
SELECTOR_SEPARATOR = "#"
_UNPREFIXED_MODEL_NAME = "root"
# torch.compile, FSDP and activation checkpointing insert these at any depth, also inside the encoder.
_INSERTED_MODULE_PATTERN = r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
# Each supported encoder has exactly one of these tensors. What precedes it is the encoder's prefix.
_FIRST_LAYER_PATTERN = (
    r"(|.*\.)(patch_embed\.proj(ection)?|embeddings\.patch_embeddings\.projection|layer1\.0\.conv1)\.weight"
)
_HEAD_MODULE_PATTERN = r"(neck|decode_head|auxiliary_head|decoder|classifier|head|fc)\."


def extract_model(tensors: Tensors, spec: str, selector: str | None = None) -> Tensors:
    """Returns `tensors` without the prefixes of wrappers. `selector` names one of several models in the file `spec`."""
    tensors = {re.sub(_INSERTED_MODULE_PATTERN, "", name): tensor for name, tensor in tensors.items()}
    prefixes = sorted({match[1] for name in tensors if (match := re.fullmatch(_FIRST_LAYER_PATTERN, name))})
    if not prefixes:
        return tensors
    prefix = _select_prefix(tensors, prefixes, spec, selector)
    other_prefixes = tuple(other for other in prefixes if not prefix.startswith(other))
    outer_tensors, encoder_tensors = Tensors(), Tensors()
    for name, tensor in tensors.items():
        if name.startswith(other_prefixes):
            continue
        if name.startswith(prefix):
            encoder_tensors[name.removeprefix(prefix)] = tensor
        else:
            outer_tensors[_rename_outer_tensor(name, prefix)] = tensor
    return outer_tensors | encoder_tensors


def _select_prefix(tensors: Tensors, prefixes: list[str], spec: str, selector: str | None) -> str:
    names = {prefix: prefix.removesuffix(".") or _UNPREFIXED_MODEL_NAME for prefix in prefixes}
    matches = prefixes
    if selector:
        exact_matches = [prefix for prefix in prefixes if names[prefix] == selector]
        matches = exact_matches or [prefix for prefix in prefixes if f".{selector}." in f".{prefix}"]
    if matches and all(_is_alias(tensors, matches[0], prefix) for prefix in matches[1:]):
        return matches[0]
    path = spec.removesuffix(f"{SELECTOR_SEPARATOR}{selector}")
    raise UserError(
        f"{path} holds {'several models' if len(prefixes) > 1 else 'one model'}: {', '.join(names.values())}. "
        f"Select one by name, as in '{path}{SELECTOR_SEPARATOR}{names[prefixes[-1]]}'."
    )


def _is_alias(tensors: Tensors, prefix: str, other_prefix: str) -> bool:
    """Returns whether both prefixes hold equal tensors, as when a wrapper registers one module under two names."""
    return all(
        np.array_equal(tensor, tensors.get(prefix + name.removeprefix(other_prefix), ()))
        for name, tensor in tensors.items()
        if name.startswith(other_prefix)
    )


def _rename_outer_tensor(name: str, encoder_prefix: str) -> str:
    """Names a tensor outside the encoder. Only heads keep a plain name, so that none passes for an encoder tensor."""
    relative_name = name
    for module_name in encoder_prefix.split(".")[:-1]:
        if not relative_name.startswith(f"{module_name}."):
            break
        relative_name = relative_name.removeprefix(f"{module_name}.")
    return relative_name if re.match(_HEAD_MODULE_PATTERN, relative_name) else f"wrapper.{name}"
