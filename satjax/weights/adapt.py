"""Fits pretrained tensors to a model with other bands, another input size or another window."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from satjax import resize
from satjax.errors import UserError
from satjax.weights.model_folder import tensor_name
from satjax.weights.pretrained import Pretrained

NEW_BANDS = ("zero", "copy", "mean")
# Where each tensor has its bands, once the axis is unfolded. Each cell's pixels are `p`.
_BAND_AXES = {
    r"(patch_embed\.proj|conv1)\.weight|fcn_(low|high)\.pred\.7\.weight": "d c ...",
    r"fcn_(low|high)\.pred\.7\.bias": "c ...",
    r"(decoder|low|high)_pred\.(weight|bias)": "(p c) ...",
    r"(pixel_head|tokens_to_token\.attention1\.norm1)\.(weight|bias)": "(c p) ...",
    r"tokens_to_token\.attention1\.attn\.qkv\.weight": "d (c p) ...",
}
_MAY_BE_NEW = ("patch_embed.mask_token", "norm.weight", "norm.bias")  # Of an encoder. Some have no final norm.
# Tensors with such names are part of an encoder's arithmetic, so a model without them is another function.
_OF_AN_ENCODER = (
    r"(blocks|layers|layer\d|tokens_to_token|patch_embed(?!\.mask_token)|norm_pre|embeddings|encoder)\."
    r"|(dist|reg)_token|absolute_pos|fc_norm|attn_pool"
)


class Fitted(NamedTuple):
    tensors: dict[tuple[str, ...], np.ndarray]  # By their path in the model.
    adapted: list[str]
    new: list[str]  # The model has them, and the weights do not.
    unused: list[str]

    def over(self, fresh: Any) -> Any:
        """The tree `fresh` with these tensors in it, each placed like the one that it replaces."""

        def replaced(path: Any, leaf: jax.Array) -> jax.Array:
            if path not in self.tensors:
                return leaf
            return jax.make_array_from_callback(leaf.shape, leaf.sharding, self.tensors[path].__getitem__, leaf.dtype)

        return traverse_util.path_aware_map(replaced, fresh)

    def report(self) -> list[str]:
        kinds = {"Adapted": self.adapted, "New": self.new, "Unused": self.unused}
        return [f"  {kind}: {summary(names)}." for kind, names in kinds.items() if names]


def fit(weights: Pretrained, like: Any, bands: Sequence[str], new_bands: str = "zero", also: str = "") -> Fitted:
    """The tensors for the parameter tree `like`: its encoder's, and the others whose names match the pattern `also`."""
    if new_bands not in NEW_BANDS:
        raise UserError(f"init_new_bands is {new_bands!r}. Use one of {', '.join(NEW_BANDS)}.")
    theirs = [band.name for band in weights.bands]
    fitted, misfits, used = Fitted({}, [], [], []), list[str](), set()
    for path, leaf in traverse_util.flatten_dict(like).items():
        name, is_encoder = tensor_name(path), path[0] == "encoder"
        stored = weights.tensors.get(name) if is_encoder or re.fullmatch(also, name) else None
        if stored is None and name == "patch_embed.proj.bias":
            fitted.tensors[path] = np.zeros(leaf.shape, np.float32)
        if stored is None:
            may_be_new = not is_encoder or name in (*_MAY_BE_NEW, "patch_embed.proj.bias")
            (fitted.new if may_be_new else misfits).append(name)
            continue
        tensor = _with_positions(name, _with_bands(name, stored, theirs, bands, new_bands), leaf.shape, weights.model)
        if tensor.shape != leaf.shape:
            misfits.append(name)
            continue
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} in {weights.origin['source']} is not finite. Use other weights.")
        fitted.tensors[path] = tensor
        fitted.adapted.extend([name] if tensor is not stored else [])
        used.add(name)
    fitted.unused.extend(name for name in weights.tensors if name not in used)
    source = f"{weights.origin['source']} ({weights.model['name']})"
    if misfits:
        raise UserError(
            f"{source} does not fit the model. Missing or of another shape: {summary(misfits)}. "
            "Leave the model's keys unset, so that they follow the weights."
        )
    if needed := [name for name in fitted.unused if re.match(_OF_AN_ENCODER, name)]:
        raise UserError(f"{source} is another encoder than the model's, which has no place for {summary(needed)}.")
    return fitted


def fit_encoder(weights: Pretrained, collections: Any, bands: Sequence[str]) -> Fitted:
    """As `fit`, for an encoder by itself. The paths start with the collection."""
    leaves = traverse_util.flatten_dict(collections)
    paths = {("encoder", *path[1:]): path for path in leaves}
    fitted = fit(weights, traverse_util.unflatten_dict({own: leaves[path] for own, path in paths.items()}), bands)
    return fitted._replace(tensors={paths[own]: tensor for own, tensor in fitted.tensors.items()})


def summary(names: Iterable[str]) -> str:
    """Every name, with those of one layer or one family of layers folded together."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[name.partition(".")[0]].append(name)
    return ", ".join(f"{top}.* ({len(own)})" if len(own) > 2 else ", ".join(own) for top, own in groups.items())


def _with_bands(name: str, tensor: np.ndarray, theirs: list[str], ours: Sequence[str], new_bands: str) -> np.ndarray:
    axes = next((axes for pattern, axes in _BAND_AXES.items() if re.fullmatch(pattern, name)), None)
    if not axes or theirs == list(ours):
        return tensor
    unfolded = " ".join(["c", *(axis for axis in "dp" if axis in axes), "..."])
    each = einops.rearrange(tensor, f"{axes} -> {unfolded}", c=len(theirs))
    new = {"zero": 0 * each[0], "copy": each[theirs.index("red") if "red" in theirs else 0], "mean": each.mean(0)}
    new_bands = "mean" if ".norm1." in name else new_bands  # Two layers of zeros in a row would never learn.
    chosen = np.stack([each[theirs.index(band)] if band in theirs else new[new_bands] for band in ours])
    return einops.rearrange(chosen, f"{unfolded} -> {axes}")


def _with_positions(name: str, tensor: np.ndarray, shape: tuple[int, ...], model: dict[str, Any]) -> np.ndarray:
    if tensor.shape == shape or tensor.shape[-1] != shape[-1]:
        return tensor
    if name == "pos_embed" and (cls := tensor.shape[1] - (side := math.isqrt(tensor.shape[1])) ** 2) <= 1:
        places = resize.bicubic(jnp.reshape(tensor[:, cls:], (1, side, side, -1)), *[math.isqrt(shape[1])] * 2)
        return np.concatenate([tensor[:, :cls], np.reshape(places, (1, -1, shape[-1]))], axis=1)
    if name.endswith("relative_position_bias_table"):
        table = tensor.reshape(math.isqrt(len(tensor)), -1, shape[-1])
        # timm stores a smaller table for a stage whose map is smaller than the window.
        table = np.pad(table, [(model["window"] - 1 - len(table) // 2,) * 2] * 2 + [(0, 0)], "edge")
        matrix = resize.cubic_matrix(_source_offsets(len(table) // 2, math.isqrt(shape[0]) // 2), len(table))
        return np.einsum("ir,rch,jc->ijh", matrix, table, matrix).reshape(shape)
    return tensor


def _source_offsets(old: int, new: int) -> np.ndarray:
    """Where in a table of offsets up to `old` to read those up to `new`.

    A smaller window keeps the offsets that it still has. For a larger one they spread geometrically, as in SimMIM,
    so that near neighbours keep their bias.
    """
    wanted = np.arange(-new, new + 1)
    if new <= old or old < 2:
        return (wanted + old).clip(0, 2 * old).astype(float)
    ratio = max(root.real for root in np.roots([*[1] * (old - 1), 1 - new]) if abs(root.imag) < 1e-9)
    reach = np.cumsum(ratio ** np.arange(old))
    return np.interp(wanted, [*-reach[::-1], 0, *reach], np.arange(2 * old + 1))
