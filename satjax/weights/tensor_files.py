"""Finds and reads other people's weight files. Nothing in them is ever run."""

import collections
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy

from satjax.errors import UserError
from satjax.messages import first_line

HUB_PREFIX = "hf:"
_MAX_NESTING_DEPTH = 4  # Of the dictionaries in a checkpoint, which may refer to themselves.
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_COMPANIONS = ("config.json", "preprocessor_config.json", "satjax.json", "README.md")


def download(spec: str) -> Path:
    """The file or folder that "hf:OWNER/NAME[/FILE][@REVISION]" names, in Hugging Face's cache."""
    from huggingface_hub import snapshot_download

    match = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:/([^@]+))?(?:@(.+))?", spec.removeprefix(HUB_PREFIX).strip())
    if not match:
        raise UserError(f"{spec!r} is not of the form hf:OWNER/NAME.")
    repository, file, revision = match.groups()
    try:
        for wanted in [file] if file else [*_USUAL_NAMES, *(f"*{suffix}" for suffix in _SUFFIXES)]:
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[wanted, *_COMPANIONS]))
            if any(folder.glob(wanted)):
                break
    except Exception as error:  # From the hub, its HTTP client or its file transfer, with no type in common.
        raise UserError(
            f"Cannot download {spec} ({first_line(error)}). Check the name and the network, or give a local copy."
        ) from error
    return folder / file if file else folder


def find_weights(folder: Path) -> Path:
    usual = [folder / name for name in _USUAL_NAMES if (folder / name).is_file()]
    found = usual[:1] or sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES)
    if len(found) != 1:
        names = ", ".join(path.name for path in found[:8])
        raise UserError(
            f"{folder} holds several weight files: {names}. Name one."
            if found
            else f"{folder} holds no model. A run writes one at its first checkpoint."
        )
    return found[0]


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    """The tensors, and the model's description if `satjax export` wrote the file."""
    try:
        tensors, own = (safetensors.numpy.load_file(path), None) if path.suffix == ".safetensors" else _read_torch(path)
    except (OSError, EOFError, RuntimeError, LookupError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path} as weights: {first_line(error)}") from error
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}, own


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise UserError(f'{purpose} needs the torch extra: pip install ".[torch]" in satjax\'s folder.') from error
    return torch


def _read_torch(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
    if path.suffix not in _SUFFIXES:
        raise UserError(f"{path} is not a weight file. satjax reads {', '.join(_SUFFIXES)}.")
    torch = import_torch(path.name)
    try:
        with torch.serialization.safe_globals([collections.Counter, *_create_stubs(torch, path)]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        needs = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds {needs[1] if needs else 'something'} beside tensors, and loading that could run code. "
            "If you trust the file, load it in PyTorch and save its state dictionary alone."
        ) from error
    saved = saved if isinstance(saved, dict) else {}
    exported_state = saved.get("model", saved)
    export_metadata = getattr(exported_state, "_metadata", {}).get("satjax")
    tensors = {
        name: value.detach().float().numpy()
        for name, value in _flatten_checkpoint(exported_state if export_metadata else saved)
        if isinstance(value, torch.Tensor)
    }
    return tensors, export_metadata and json.loads(export_metadata["description"])


class _ObjectStub:
    """Replaces a class or function that a checkpoint refers to. It discards its arguments and its state."""

    def __new__(cls, *args: Any) -> Any:
        # Counter is the only type on which the weights-only loader both sets items, as it must for a subclass of
        # dict, and calls __setstate__.
        stub: Any = collections.Counter()
        stub.__setstate__ = lambda state: None
        return stub


class _SequenceStub:
    """Replaces a deque, since the weights-only loader appends only to a list."""

    def __new__(cls, *args: Any) -> Any:
        return []


def _create_stubs(torch: Any, path: Path) -> list[tuple[type, str]]:
    """Returns an inert stub for each global in `path` that the weights-only loader rejects, with the global's name."""
    is_zip = zipfile.is_zipfile(path)  # PyTorch cannot list the globals of its format from before version 1.6.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else ["argparse.Namespace"]
    return [(_SequenceStub if name == "collections.deque" else _ObjectStub, name) for name in names]


def _flatten_checkpoint(state: dict[Any, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Yields the values of nested dictionaries under dotted names. Optimizer state has integer keys, and is skipped."""
    for key, value in state.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, dict) and depth < _MAX_NESTING_DEPTH:
            yield from _flatten_checkpoint(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def card_licence(folder: Path) -> str | None:
    """From the front matter of a model card."""
    card = folder / "README.md"
    found = card.is_file() and re.match(r"(?s)---.*?\nlicense:[\s-]*(\S+).*?\n---", card.read_text(encoding="utf-8"))
    return found[1] if found else None
