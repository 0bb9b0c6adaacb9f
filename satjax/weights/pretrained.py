"""Weights from any source, with what they mean."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from satjax.data.types import Band, Ground
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo
from satjax.geo.bands import parse_bands
from satjax.messages import counted
from satjax.models import resnet, swin, vit
from satjax.weights import key_names, model_folder, tensor_files, wrappers

RGB = ("red", "green", "blue")
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STDL_BANDS = (
    Band("red", 104.90496, 35.439426),
    Band("green", 107.74661, 32.863415),
    Band("blue", 91.25018, 33.886475),
    Band("nir", 102.96186, 30.362526),
    Band("ndsm", 18.213451, 17.003054, unit="m", scale=0.2),
)
_STDL_FLAIR_STATISTICS = (113.777, 35.525), (117.952, 32.141), (109.288, 30.779), (102.061, 27.290), (16.763, 15.896)
_FLAIR_CLASSES = 13
# The official code's g is the zoom times 2.5, whatever the imagery.
_SCALEMAE_NATIVE_SCALE, _SCALEMAE_RANGE = 2.5, (2.22, 4.98)
_PLAIN_TIMM = (
    r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+|swin_(tiny|small|base|large)_patch4_window\d+_\d+"
    r"|resnet(18|34)"
)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """`tensors` have our names, and `model` holds the config's `model` keys that they imply.

    Attributes:
      task: that of the decoder or head among the tensors, if it is one of ours.
      bands: in input order. A mean of NaN says that the normalisation is not known.
      dtype: the stored type that the statistics are of.
      ground: how GSDs were read, if the weights know real ones.
      native_scale: otherwise, the g that they were shown imagery at, at its own resolution.
      scale_range: the g that they were trained on; None without a GSD encoding.
      origin: the source and licence, which every later model passes on.
      description: satjax.json, for our own models.
    """

    tensors: dict[str, np.ndarray]
    model: dict[str, Any]
    task: str | None
    bands: tuple[Band, ...]
    origin: dict[str, Any]
    dtype: str = "uint8"
    ground: Ground | None = None
    native_scale: float = 1.0
    scale_range: tuple[float, float] | None = None
    description: dict[str, Any] | None = None

    def __repr__(self) -> str:
        band_names = ",".join(band.name for band in self.bands)
        return f"<{self.model['name']} of {self.origin['source']!r}, task {self.task}, bands {band_names}>"


def open_pretrained(spec: str, bands: object = None, key: str = "init_bands") -> Pretrained:
    """Opens a workdir, a model folder, a weight file or "hf:OWNER/NAME". `bands` renames its bands, in order.

    A suffix "#NAME" selects one of several models in a weight file.
    """
    location, separator, selector = spec.rpartition(wrappers.SELECTOR_SEPARATOR)
    if not separator or "/" in selector or Path(spec).expanduser().exists():
        location, selector = spec, ""
    is_on_hub = location.startswith(tensor_files.HUB_PREFIX)
    path = tensor_files.download(location) if is_on_hub else Path(location).expanduser()
    if not path.exists():
        raise UserError(f"{spec} does not exist. Give a workdir, a model folder, a weight file or hf:OWNER/NAME.")
    model_directory = model_folder.find_model(path.parent if path.name == model_folder.WEIGHTS else path)
    if model_directory:
        _check_no_selector(spec, selector)
    weights = (
        _own(*model_folder.load_model(model_directory), spec)
        if model_directory
        else _from_file(tensor_files.find_weights(path) if path.is_dir() else path, spec, selector)
    )
    return rename_bands(weights, bands, key)


def _check_no_selector(spec: str, selector: str) -> None:
    if selector:
        raise UserError(f"{spec} selects a model, but a satjax model holds only one. Leave out #{selector}.")


def rename_bands(weights: Pretrained, bands: object, key: str) -> Pretrained:
    """Applies `bands`, the value of the option `key`. Raises UserError if a band of `weights` is left unnamed."""
    declarations = parse_bands(bands, key)  # type: ignore[arg-type]
    if (declarations and len(declarations) != len(weights.bands)) or not (declarations or weights.bands[0].name):
        band_count = counted(len(weights.bands), "band")
        raise UserError(f"{weights.origin['source']} takes {band_count}. Name each, in its order, with {key}.")
    if not declarations:
        return weights
    renamed = []
    for band, declaration in zip(weights.bands, declarations, strict=True):
        if band.contradicts(declaration):
            raise UserError(
                f"{key} has {declaration.format_declaration()}, but {weights.origin['source']} declares "
                f"{band.format_declaration()}. Give that band's name alone."
            )
        renamed.append(dataclasses.replace(band, name=declaration.name).apply_declaration(declaration))
    description = weights.description and _rename_described_bands(weights.description, renamed)
    return dataclasses.replace(weights, bands=tuple(renamed), description=description)


def _rename_described_bands(description: dict[str, Any], bands: list[Band]) -> dict[str, Any]:
    """Returns `description` with `bands` in place of its own, so that an export stores the user's names and scales."""
    new_names = {old["name"]: band.name for old, band in zip(description["bands"], bands, strict=True)}
    files = [
        file | {"bands": [new_names.get(name, name) for name in file["bands"]]}
        for file in description["training_files"]
    ]
    # Undeclared files like the training files have the encoding that the user has now given for those.
    declared_bands = [
        band | {"name": new_names.get(band["name"], band["name"])} for band in description["declared_bands"]
    ]
    declared_bands += [
        dataclasses.asdict(BandInfo.from_dict(dataclasses.asdict(band))) | {"dtype": description["dtype"]}
        for old, band in zip(description["bands"], bands, strict=True)
        if band.is_declared and not BandInfo.from_dict(old).is_declared
    ]
    return description | {
        "bands": list(map(dataclasses.asdict, bands)),
        "training_files": files,
        "declared_bands": declared_bands,
    }


def _own(tensors: dict[str, np.ndarray], description: dict[str, Any], spec: str) -> Pretrained:
    gsd, earlier = description["gsd"], description["initial_weights"]
    licences = dict.fromkeys(each["licence"] for each in (earlier, description["teacher"]) if each and each["licence"])
    origin = {"source": spec, "kind": f"satjax {description['task']}", "licence": " and ".join(licences) or None}
    return Pretrained(
        tensors,
        description["model"],
        description["task"],
        tuple(Band(**band) for band in description["bands"]),
        origin | {"synthetic": description["synthetic"], "initial_weights": earlier, "teacher": description["teacher"]},
        description["dtype"],
        Ground(gsd["reference"], gsd["unknown"]),
        scale_range=tuple(gsd["scale_range"]) if description["model"]["gsd_encoding"] else None,
        description=description,
    )


def _from_file(path: Path, spec: str, selector: str) -> Pretrained:
    stored, description = tensor_files.read_tensors(path)
    if description:
        _check_no_selector(spec, selector)
        added = description.pop("added_tensors")  # For the other library's sake.
        stored = wrappers.extract_model({name: tensor for name, tensor in stored.items() if name not in added}, spec)
        return _own(key_names.to_our_names(stored), model_folder.migrated(description, path), spec)
    stored = wrappers.extract_model(stored, spec, selector)
    if model_folder.is_marked(path) or ("decoder_embed.weight" in stored and "pos_embed" not in stored):
        raise UserError(f"{spec} is a satjax model's, and needs its {model_folder.DESCRIPTION}. Copy the whole folder.")
    layout, tensors = key_names.layout_of(list(stored)), key_names.to_our_names(stored)
    config = tensor_files.read_json(path.parent / "config.json")
    # A folder of many downloads may hold another model's config.
    config = config if path.name in ("model.safetensors", "pytorch_model.bin") else {}
    model = _architecture(tensors, spec)
    if "window" in model:
        model["pad_first"] = key_names.merges_end_stages(list(stored))
    if "cls_token" in tensors:
        model["pooling"] = _get_pooling("fc_norm.weight" in stored, config, spec)
    model |= _configured(config, model["name"], spec)
    count = tensors["conv1.weight" if model["name"] in resnet.SIZES else "patch_embed.proj.weight"].shape[1]
    origin = {"source": spec, "kind": layout, "licence": tensor_files.card_licence(path.parent) if config else None}
    has_heads = "fcn_high.proj.weight" in tensors
    task = "scalemae" if has_heads else "mae" if "decoder_pred.weight" in tensors else None
    model = (_decoder(tensors) if task else {}) | model

    # An encoder alone looks like any ViT. TorchGeo and STDL say Scale-MAE in their files' names.
    is_stdl = layout == "mmseg" and count == len(_STDL_BANDS)
    is_tuned = any(name.startswith("decode_head.") for name in tensors)
    if has_heads or (
        not is_tuned and (is_stdl or re.search("scale[-_]?mae", f"{Path(spec).name} {path.name}".lower()))
    ):
        is_stdl = count == len(_STDL_BANDS)
        return Pretrained(
            tensors,
            model | {"gsd_encoding": True, "position_table": False, "pooling": "cls"},
            task,
            _STDL_BANDS if is_stdl else _bands(count, *IMAGENET_STATISTICS),
            origin | {"kind": "STDL Scale-MAE" if is_stdl else "Scale-MAE", "licence": "cc-by-nc-4.0 (assumed)"},
            native_scale=_SCALEMAE_NATIVE_SCALE,
            scale_range=_SCALEMAE_RANGE,
        )
    if layout == "mmseg" and is_tuned:
        return _mmseg_segmenter(tensors, model, origin)
    timm, processor = config.get("pretrained_cfg", {}), tensor_files.read_json(path.parent / "preprocessor_config.json")
    processor = processor if config and processor.get("do_normalize", True) else {}
    statistics = (timm.get(name) or processor.get(f"image_{name}") for name in ("mean", "std"))
    origin["licence"] = origin["licence"] or timm.get("license")
    return Pretrained(tensors, model, task, _bands(count, *statistics), origin)


def _mmseg_segmenter(tensors: dict[str, np.ndarray], model: dict[str, Any], origin: dict[str, Any]) -> Pretrained:
    """Its heads are of use if they are STDL's, as wide as the encoder. Only then are five bands STDL's too."""
    width, count = tensors["patch_embed.proj.weight"].shape[:2]
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    is_stdl = shapes.get("neck.convs.3.conv.bias") == shapes.get("decode_head.fpn_bottleneck.bn.bias") == (width,)
    is_stdl &= shapes.get("auxiliary_head.convs.0.bn.bias") == (width // 4,)
    bands = _bands(count)
    if is_stdl and count == len(_STDL_BANDS):
        is_flair = shapes["decode_head.conv_seg.bias"] == (_FLAIR_CLASSES,)
        statistics = _STDL_FLAIR_STATISTICS if is_flair else ((math.nan, math.nan),) * count
        bands = tuple(
            dataclasses.replace(b, mean=mean, std=std) for b, (mean, std) in zip(_STDL_BANDS, statistics, strict=True)
        )
        origin = origin | {"kind": "STDL segmenter", "licence": "cc-by-nc-4.0 (assumed)"}
    return Pretrained(
        tensors, model | {"head": "upernet", "head_width": None}, "segment" if is_stdl else None, bands, origin
    )


def _bands(count: int, means: Any = None, stds: Any = None) -> tuple[Band, ...]:
    """Statistics are published as shares of the 8-bit range."""
    if count != len(RGB):
        return (Band("", math.nan, math.nan),) * count
    if not (isinstance(means, list | tuple) and len(means) == count):
        means = stds = (math.nan,) * count
    return tuple(Band(name, 255 * mean, 255 * std) for name, mean, std in zip(RGB, means, stds, strict=True))


def _architecture(tensors: dict[str, np.ndarray], spec: str) -> dict[str, Any]:
    if "conv1.weight" in tensors and "layer1.0.conv1.weight" in tensors:
        sizes = len(tensors["layer1.0.conv1.weight"]), tuple(_count(tensors, f"layer{stage}") for stage in (1, 2, 3, 4))
        if "layer1.0.conv3.weight" in tensors or sizes not in resnet.SIZES.values():
            raise UserError(f"{spec} is a ResNet that satjax does not have. It has resnet18 and resnet34.")
        return {"name": next(name for name, own in resnet.SIZES.items() if own == sizes), "gsd_encoding": False}
    if np.ndim(tensors.get("patch_embed.proj.weight", 0)) != 4:
        some = ", ".join(list(tensors)[:3]) or "none"
        raise UserError(
            f"{spec} is not a ViT, Swin or ResNet in a layout that satjax knows. Its first tensors are: {some}."
        )
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    tables = [len(tensor) for name, tensor in tensors.items() if name.endswith("relative_position_bias_table")]
    keys: dict[str, Any]
    if "cls_token" in tensors:
        depth: Any = _count(tensors, "blocks")
        names = [f"vit-{size}/{patch}" for size, shape in vit.SIZES.items() if shape[:2] == (width, depth)]
        keys = {"position_table": True}
    else:
        depth = tuple(_count(tensors, f"layers.{stage}.blocks") for stage in range(4))
        names = [f"swin-{size}" for size, shape in swin.SIZES.items() if shape[::2] == (width, depth) and tables]
        keys = {"window": (math.isqrt(max(tables, default=0)) + 1) // 2}
    if not names:
        raise UserError(f"{spec} is {width} wide with {depth} blocks, which is none of satjax's ViTs and Swins.")
    return {"name": names[0], "gsd_encoding": False, **keys}


def _get_pooling(has_fc_norm: bool, config: dict[str, Any], spec: str) -> str:
    """Returns a ViT's `model.pooling`. Without timm's `global_pool` in `config`, an fc_norm implies average pooling."""
    global_pool = config.get("global_pool") or ("avg" if has_fc_norm else "token")
    if global_pool not in ("token", "avg"):
        raise UserError(f"{spec} is a variant that satjax does not have: global_pool={global_pool}.")
    return "cls" if global_pool == "token" else "mean_then_norm" if has_fc_norm else "mean"


def _configured(config: dict[str, Any], name: str, spec: str) -> dict[str, Any]:
    """What a timm or Hugging Face config adds. It refuses variants whose tensors fit, but whose arithmetic differs."""
    size, usual = name.partition("-")[2].partition("/")[0], dict[str, Any]()
    if name not in resnet.SIZES:
        heads = vit.SIZES[size][2] if name.startswith("vit") else [swin.SIZES[size][1] << stage for stage in range(4)]
        usual = {"hidden_act": "gelu", "num_attention_heads": heads, "num_heads": heads}
    odd = [f"{key}={config[key]}" for key, value in usual.items() if config.get(key, value) != value]
    if config.get("model_type", "vit") not in ("vit", "vit_mae", "swin", "timm_wrapper"):
        odd.append(config["model_type"])
    if not re.fullmatch(_PLAIN_TIMM, config.get("architecture", "vit_base_patch16_224")):
        odd.append(config["architecture"])
    if odd:
        raise UserError(f"{spec} is a variant that satjax does not have: {', '.join(odd)}.")
    keys = {"norm_epsilon": config.get("layer_norm_eps"), "decoder_heads": config.get("decoder_num_attention_heads")}
    return {key: value for key, value in keys.items() if value}


def _decoder(tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Tensors do not tell the number of heads. The published decoders' are 32 wide."""
    width = len(tensors["decoder_embed.weight"])
    keys = {"decoder_width": width, "decoder_depth": _count(tensors, "decoder_blocks")}
    keys["decoder_heads"] = max(width // 32, 1)
    if "fcn_high.proj.weight" in tensors:
        keys["head_width"] = len(tensors["fcn_high.proj.weight"])
        keys["head_depth"] = _count(tensors, "fcn_high.conv_blocks")
    return keys


def _count(tensors: dict[str, np.ndarray], prefix: str) -> int:
    return len({name[len(prefix) :].split(".")[1] for name in tensors if name.startswith(f"{prefix}.")})
