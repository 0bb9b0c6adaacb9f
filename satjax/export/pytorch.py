"""State dictionaries under timm's, Scale-MAE's or mmsegmentation's names, each with the code that loads it."""

import collections
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from satjax.errors import UserError
from satjax.geo import validity
from satjax.geo.band_info import BandInfo
from satjax.inference.network import Network
from satjax.models.patches import gsd_encoding
from satjax.models.resnet import ResNet
from satjax.models.swin import Swin
from satjax.models.vit import ViT
from satjax.ops.compute_config import Compute
from satjax.weights import key_names
from satjax.weights.model_folder import to_tensors
from satjax.weights.tensor_files import import_torch

Tensors = dict[str, np.ndarray]


class StateDict(NamedTuple):
    own: Tensors
    added: Tensors  # What the other library wants beside them.
    building: str  # Code that makes `model`,
    calling: str  # and an expression for its output on `x`.
    runtime: str
    wrapped: bool = False  # Whether the file holds them under "model".

    def save(self, path: Path, description: dict[str, Any]) -> None:
        torch = import_torch("A PyTorch export")
        state: Any = collections.OrderedDict((name, torch.tensor(x)) for name, x in (self.own | self.added).items())
        # Beside the tensors, where a strict load does not look.
        own = description | {"added_tensors": list(self.added)}
        state._metadata = {"satjax": {"description": json.dumps(own)}}
        with path.open("wb") as file:  # Given a path, torch.save would hide the errno of a failed write.
            torch.save({"model": state} if self.wrapped else state, file)

    def usage(self, network: Network, file: str, nodata: float | None) -> str:
        mean, std = ([float(f"{getattr(band, key):.8g}") for band in network.weights.bands] for key in ("mean", "std"))
        size, loaded = network.input_size, f"torch.load({file!r}, weights_only=True)" + '["model"]' * self.wrapped
        return f"""{self.building}
model.load_state_dict({loaded}, strict=True)
model.eval()
mean, std = (torch.tensor(each)[:, None, None] for each in ({mean}, {std}))


def preprocess_pixels(pixels):
    # Stored values [batch, {len(mean)}, {size}, {size}], with the bands {list(network.bands)!r}.
    pixels = pixels.float()
    valid = {format_valid_mask(nodata, network.weights.bands)}
    return torch.where(valid[:, None], (pixels - mean) / std, 0)


def run(pixels):
    x = preprocess_pixels(pixels)
    with torch.no_grad():
        return {self.calling}
"""


def format_valid_mask(nodata: float | None, bands: Sequence[BandInfo]) -> str:
    """Returns `validity.compute_valid_mask` as a PyTorch expression in `pixels` [batch, bands, height, width]."""
    is_finite = "pixels.isfinite().all(1)"
    if nodata is None or math.isinf(nodata):
        return is_finite
    if abs(nodata) > validity.MIN_TYPE_LIMIT_MAGNITUDE:
        return f"{is_finite} & (pixels * {math.copysign(1, nodata)} < {validity.MIN_TYPE_LIMIT_MAGNITUDE}).all(1)"
    if abs(nodata) >= validity.MIN_SENTINEL_MAGNITUDE:
        return f"{is_finite} & (pixels != {nodata}).all(1)"
    categorical_bands = [index for index, band in enumerate(bands) if band.categorical]
    measured_bands = list(validity.select_measured_bands(range(len(bands)), categorical_bands))
    return f"{is_finite} & (pixels[:, {measured_bands}] != {nodata}).any(1)"


def state_dict(network: Network, keys: str) -> StateDict:
    encoder = network.encoder(Compute())
    has_own_head = network.takes_coordinates or network.weights.model.get("head") == "mlp"
    if has_own_head or type(encoder) not in (ViT, Swin, ResNet):
        part = "this classifier's head" if has_own_head else network.weights.model["name"]
        raise UserError(f"No PyTorch library has {part}. Export the model as ONNX, StableHLO or safetensors.")
    return {"timm": _timm, "scalemae": _scalemae, "mmseg": _mmseg}[keys](network, encoder)


def _encoder_tensors(network: Network) -> Tensors:
    return {name: x for own in network.encoder_weights().values() for name, x in to_tensors({"encoder": own}).items()}


def _batch_counts(tensors: Tensors) -> Tensors:
    return {
        name.replace("running_mean", "num_batches_tracked"): np.array(0) for name in tensors if "running_mean" in name
    }


def _positions(network: Network, encoder: Any, scale: float | None = None) -> np.ndarray:
    """[1, patches, width], at the model's own g."""
    side = network.input_size // encoder.patch
    scale = scale or (network.own_scale if encoder.gsd_positions else 1)
    return np.asarray(gsd_encoding(jnp.arange(side**2)[None], side, encoder.width, jnp.full(1, scale)))


def _table(network: Network, vit: ViT, scale: float | None = None) -> Tensors:
    return {} if vit.table else {"pos_embed": np.pad(_positions(network, vit, scale), ((0, 0), (1, 0), (0, 0)))}


def _timm(network: Network, encoder: Any) -> StateDict:
    encoder_tensors, is_classifier = _encoder_tensors(network), network.task == "classify"
    head = {Swin: "head.fc", ResNet: "fc"}.get(type(encoder), "head")
    encoder_tensors |= {
        f"{head}.{part}": network.weights.tensors[f"head.{part}"] for part in ("weight", "bias") if is_classifier
    }
    classes = len(network.classes) if is_classifier else 0
    if isinstance(encoder, ResNet):
        sizes = f"channels={tuple(encoder.width << stage for stage in range(4))}"
        building = (
            f"import timm\nimport torch\n\nmodel = timm.models.ResNet(\n    timm.models.resnet.BasicBlock, "
            f"{encoder.depths}, num_classes={classes}, in_chans={len(network.bands)}, {sizes},\n)"
        )
        return StateDict(encoder_tensors, _batch_counts(encoder_tensors), building, "model(x)", "timm")
    shared = (
        f"    img_size={network.input_size}, patch_size={encoder.patch}, in_chans={len(network.bands)}, "
        f"embed_dim={encoder.width}, num_classes={classes},\n"
        f"    norm_layer=functools.partial(torch.nn.LayerNorm, eps={encoder.epsilon}),"
    )
    start = "import functools\n\nimport timm\nimport torch\n\nmodel = timm.models."
    if isinstance(encoder, ViT):
        pool = "token" if encoder.pooling == "cls" else "avg"
        has_fc_norm = encoder.pooling == "mean_then_norm"
        encoder_tensors |= {
            f"fc_norm.{part}": encoder_tensors.pop(f"norm.{part}") for part in ("weight", "bias") if has_fc_norm
        }
        sizes = f"depth={encoder.depth}, num_heads={encoder.heads}, global_pool={pool!r}, fc_norm={has_fc_norm}"
        return StateDict(
            encoder_tensors,
            _table(network, encoder),
            f"{start}VisionTransformer(\n{shared}\n    {sizes},\n)",
            "model(x)",
            "timm",
        )
    for stage, stride in enumerate(encoder.strides):
        side = math.ceil(network.input_size / stride)
        if encoder.pad_first and side > encoder.window and side % encoder.window and encoder.depths[stage] > 1:
            raise UserError(
                f"timm pads a map that windows do not divide ({side} by {encoder.window}) otherwise than this model "
                "does. Export it as ONNX, or train with model.pad_first=false."
            )
        for name in [
            name for name in encoder_tensors if name.startswith(f"layers.{stage}.") and name.endswith("bias_table")
        ]:
            # timm narrows the window to a map that is smaller, and keeps only the offsets that occur there.
            unused, table = (
                max(encoder.window - side, 0),
                encoder_tensors[name].reshape(2 * encoder.window - 1, -1, encoder_tensors[name].shape[-1]),
            )
            encoder_tensors[name] = table[unused : len(table) - unused, unused : len(table) - unused].reshape(
                -1, table.shape[-1]
            )
    heads = tuple(encoder.heads * 2**stage for stage in range(len(encoder.depths)))
    sizes = f"depths={encoder.depths}, num_heads={heads}, window_size={encoder.window}"
    building = f"{start}SwinTransformer(\n{shared}\n    {sizes},\n)"
    if not encoder.gsd_positions:
        return StateDict(encoder_tensors, {}, building, "model(x)", "timm")
    side = network.input_size // encoder.patch
    building += (
        f'\nmodel.patch_embed.register_buffer("positions", torch.zeros(1, {side}, {side}, {encoder.width}))'
        "\nmodel.patch_embed.register_forward_hook(lambda module, _, tokens: tokens + module.positions)"
    )
    added = {"patch_embed.positions": _positions(network, encoder).reshape(1, side, side, -1)}
    return StateDict(encoder_tensors, added, building, "model(x)", "timm")


def _scalemae(network: Network, encoder: Any) -> StateDict:
    """The whole model, with the tensors that the official code saves but never reads."""
    tensors = network.weights.tensors
    if "fcn_high.proj.weight" not in tensors or not isinstance(encoder, ViT) or encoder.table:
        raise UserError(
            "Scale-MAE's keys are for a ViT from scalemae pretraining, without a position table. Use --keys timm."
        )
    added, width = _table(network, encoder, 1.0), tensors["mask_token"].shape[-1]
    added["decoder_pos_embed"] = np.zeros((1, added["pos_embed"].shape[1], width), np.float32)
    added["mask_token_decoder"] = np.zeros((1, 1, width), np.float32)
    building = f"import torch\n\n# `model` is the official code's, built with these sizes: {network.weights.model!r}"
    calling = f"model.forward_encoder(x, 0.0, torch.full((len(x),), {network.own_scale:.6g}))[0][:, 0]"
    return StateDict(dict(tensors), added, building, calling, "the official Scale-MAE code", wrapped=True)


def _mmseg(network: Network, vit: Any) -> StateDict:
    model, stored = network.weights.model, network.weights.tensors
    if not isinstance(vit, ViT) or network.task == "classify" or (network.task and model["head"] == "linear"):
        raise UserError(
            "mmseg's keys are for a ViT, alone or with UperNet. Export this model as ONNX, or with --keys timm."
        )
    has_heads, size = network.task == "segment", network.input_size
    has_final_norm = not has_heads and vit.pooling != "mean_then_norm"
    encoder = {
        name: tensor
        for name, tensor in _encoder_tensors(network).items()
        if name in stored and (has_final_norm or not name.startswith("norm."))
    }
    own, added = (
        {key_names.mmseg_name(name): x for name, x in each.items()} for each in (encoder, _table(network, vit))
    )
    backbone = (
        f'dict(\n        type="VisionTransformer", img_size=({size}, {size}), patch_size={vit.patch}, '
        f"in_channels={len(network.bands)}, embed_dims={vit.width},\n"
        f"        num_layers={vit.depth}, num_heads={vit.heads}, "
        f"out_indices={vit.taps}, patch_bias=True, final_norm={has_final_norm},\n"
        f'        norm_cfg=dict(type="LN", eps={vit.epsilon}),\n    )'
    )
    start = "import torch\nfrom mmseg.registry import MODELS\nfrom mmseg.utils import register_all_modules\n\n"
    start += "register_all_modules()\n"
    if not has_heads:
        own, added = ({name.removeprefix("backbone."): x for name, x in each.items()} for each in (own, added))
        return StateDict(own, added, f"{start}model = MODELS.build(\n    {backbone}\n)", "model(x)[-1]", "mmseg")
    own |= {name: x for name, x in stored.items() if name not in encoder}
    added |= _batch_counts(own)
    width, shared = (
        len(stored["neck.convs.0.conv.bias"]),
        f'num_classes={len(network.classes)}, norm_cfg=dict(type="BN")',
    )
    building = f"""{start}model = MODELS.build(dict(
    type="EncoderDecoder",
    backbone={backbone},
    neck=dict(type="MultiLevelNeck", in_channels=[{vit.width}] * 4, out_channels={width}, scales=[4, 2, 1, 0.5]),
    decode_head=dict(
        type="UPerHead", in_channels=[{width}] * 4, in_index=[0, 1, 2, 3], channels={width}, {shared},
    ),
    auxiliary_head=dict(
        type="FCNHead", in_channels={width}, in_index=3, channels={width // 4}, num_convs=1, concat_input=False,
        {shared},
    ),
))"""
    return StateDict(
        own, added, building, 'torch.nn.functional.interpolate(model(x), x.shape[-2:], mode="bilinear")', "mmseg"
    )
