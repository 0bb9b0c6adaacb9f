"""Builds a task from a config. Models and tasks themselves take plain fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from satjax.config import get_min_area, samples_at_once
from satjax.data.augment import Variation
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.models.classifier import Spread, named_classifier
from satjax.models.encoder import Encoder
from satjax.models.mae import MAE, MaskDecoder
from satjax.models.named import named_encoder
from satjax.models.resnet import ResNet
from satjax.models.sat_vit import SatViT
from satjax.models.scalemae import LightScaleMAE, ScaleMAE
from satjax.models.segmenter import named_segmenter
from satjax.models.simmim import SimMIM
from satjax.ops.compute_config import Compute
from satjax.tasks.classify import ClassifyTask
from satjax.tasks.distill import DistillTask, Teaching
from satjax.tasks.finetune import FinetuneTask, Tuning
from satjax.tasks.mae import MAETask
from satjax.tasks.masked import MaskedTask, visible_count
from satjax.tasks.pixel_losses import PixelLoss
from satjax.tasks.scalemae import LightScaleMAETask, ScaleMAETask
from satjax.tasks.segment import SegmentTask
from satjax.tasks.simmim import SimMIMTask


class Target(NamedTuple):
    """What a fine-tuning task takes from its data."""

    classes: int = 2
    multi_label: bool = False
    class_weights: tuple[float, ...] | None = None
    new_bands: tuple[str, ...] = ()
    coordinates: Spread = ((0, 0), (1, 1))
    teacher: dict[str, Any] | None = None  # As `satjax.teaching` describes it.


AnyTask = MaskedTask | ClassifyTask | SegmentTask | DistillTask


def build_task(config: ConfigDict, bands: Sequence[Band], compute: Compute, target: Target | None = None) -> AnyTask:
    tasks = [*_MASKED, *_FINETUNING]
    _require(config.task in tasks, f"task is {config.task!r}. Use one of {', '.join(tasks)}.")
    model = config.model
    encoder, shared = _encoder(config, model, compute), dict[str, Any](bands=tuple(bands), input_size=model.input_size)
    if config.task in _FINETUNING:
        target, data = target or Target(), config.data
        variation = Variation(**{key: data[key] for key in Variation._fields if key in data})
        shared["variation"] = variation._replace(min_area=get_min_area(config, target.multi_label))
        shared["tuning"] = _tuning(config, target.new_bands)
        task = _FINETUNING[config.task](config, _network(config, model, compute, target), target, shared)
        return _taught(task, config, target, target.teacher) if target.teacher else task
    _require(not isinstance(encoder, ResNet), f"{config.task} needs a transformer, and model.name is {model.name}.")
    cell = _cell(config, encoder)
    grid = model.input_size // cell
    _require(
        0 < visible_count(grid, model.mask_ratio) < grid**2,
        f"model.mask_ratio ({model.mask_ratio}) must leave some of the {grid**2} patches visible, and some hidden.",
    )
    shared |= {"gsd_encoding": model.gsd_encoding, "speckle": config.data.get("speckle", 0.0)}
    shared |= {"mask_ratio": model.mask_ratio, "min_area": config.data.min_area, "flip": config.data.flip}
    return _MASKED[config.task](config, encoder, cell, shared)


def settle_crop_size(config: ConfigDict, task: AnyTask) -> None:
    student = task.student if isinstance(task, DistillTask) else task
    data, target = config.data, student.enlargement * student.input_size
    # A classifier's teacher may take in more detail than its student.
    wanted = task.teacher.input_size if isinstance(task, DistillTask) and config.task == "classify" else 0
    data.crop_size = data.crop_size or min(max(target, wanted), 2 * target)
    if not 2 <= data.crop_size <= 2 * target:
        raise UserError(f"data.crop_size is {data.crop_size}. Use 2 to {2 * target}: shrinking by more would alias.")


def _encoder(config: ConfigDict, model: Any, compute: Compute, section: str = "model") -> Encoder:
    encoder, size = named_encoder(compute=compute, **model), model["input_size"]
    drops_the_rest = isinstance(encoder, SatViT) and config.task == "classify" and size > encoder.patch  # As published.
    _require(
        size % encoder.patch == 0 or drops_the_rest,
        f"{section}.input_size ({size}) must be a multiple of the patch size of {model['name']}.",
    )
    return encoder


def _network(config: ConfigDict, model: Any, compute: Compute, target: Target) -> Any:
    if config.task == "classify":
        return named_classifier(target.classes, compute, **model).clone(spread=target.coordinates)
    return named_segmenter(target.classes, compute, **model)


def _taught(student: FinetuneTask, config: ConfigDict, target: Target, teacher: dict[str, Any]) -> DistillTask:
    keys, compute = config.teacher, student.compute
    _encoder(config, teacher["model"], compute, "teacher")
    task = dataclasses.replace(
        student,
        model=_network(config, teacher["model"], compute, target),
        bands=tuple(Band(**band) for band in teacher["bands"]) or student.bands,
        input_size=teacher["input_size"],
    )
    teaching = Teaching(keys.temperature, keys.weight, teacher["gsd_factor"])
    if keys.frozen:
        return DistillTask(student, task, teaching)
    tuning = Tuning(keys.layer_decay if keys.init else 1.0, keys.drop_path, False, tuple(teacher["new_bands"]))
    rate, samples = keys.learning_rate / config.learning_rate, keys.fade * (config.steps or 1) * config.batch_size
    teaching = teaching._replace(rate=rate, fading_samples=samples)
    return DistillTask(student, dataclasses.replace(task, tuning=tuning), teaching)


def _tuning(config: ConfigDict, new_bands: tuple[str, ...]) -> Tuning:
    _require(
        bool(config.init) or not config.freeze_encoder,
        "freeze_encoder is true, but without init the encoder is random. Set init.",
    )
    # Layer decay protects what pretrained layers know. From scratch it would only keep them from learning.
    decay = config.layer_decay if config.init else 1.0
    return Tuning(decay, config.drop_path, config.freeze_encoder, new_bands, config.get("dropout", 0.0))


def _classify(config: ConfigDict, network: Any, target: Target, shared: dict[str, Any]) -> ClassifyTask:
    _require_pairs(config, network.encoder)
    return ClassifyTask(network, **shared, multi_label=target.multi_label, **config.loss)


def _segment(config: ConfigDict, network: Any, target: Target, shared: dict[str, Any]) -> SegmentTask:
    _require_pairs(config, network.encoder, head_has_batch_norm=bool(network.width))
    objective = PixelLoss(**config.loss.to_dict() | {"class_weights": target.class_weights})
    return SegmentTask(network, **shared, objective=objective)


def _require_pairs(config: ConfigDict, encoder: Encoder, head_has_batch_norm: bool = False) -> None:
    part = samples_at_once(config)
    _require(
        not (head_has_batch_norm or isinstance(encoder, ResNet)) or (config.batch_size % part or part) > 1,
        "BatchNorm needs two samples at a time. Choose batch_size and micro_batch_size so that no part has only one.",
    )


def _cell(config: ConfigDict, encoder: Encoder) -> int:
    """The side of the squares that are hidden."""
    model, drops_patches = config.model, encoder.has_separate_patches and config.task != "simmim"
    cell = model.mask_size or (encoder.patch if drops_patches else 16)
    _require(
        cell == encoder.patch or not drops_patches,
        f"model.mask_size is {cell}, but {config.task} hides the patches of {model.name}. Leave it unset.",
    )
    _require(
        cell % encoder.patch == 0 and model.input_size % cell == 0,
        f"model.mask_size ({cell}) must be a multiple of the patch size, {encoder.patch}, and divide model.input_size.",
    )
    _require(
        config.task == "simmim" or encoder.strides[-1] % cell == 0,
        f"model.mask_size ({cell}) must divide the last stride of {model.name}, {encoder.strides[-1]}.",
    )
    return cell


def _decoder(model: ConfigDict, encoder: Encoder, keep_cls: bool) -> MaskDecoder:
    _require(
        model.decoder_width % 4 == 0 and model.decoder_width % model.decoder_heads == 0,
        f"model.decoder_width ({model.decoder_width}) must be a multiple of 4 and of model.decoder_heads.",
    )
    sizes = model.decoder_width, model.decoder_depth, model.decoder_heads
    return MaskDecoder(*sizes, keep_cls, encoder.compute, encoder.epsilon)


def _mae(config: ConfigDict, encoder: Encoder, cell: int, shared: dict[str, Any]) -> MaskedTask:
    return MAETask(MAE(encoder, _decoder(config.model, encoder, keep_cls=True), cell), **shared, **config.loss)


def _scalemae(config: ConfigDict, encoder: Encoder, cell: int, shared: dict[str, Any]) -> MaskedTask:
    model = config.model
    _require(config.loss.high_norm in ("l1", "l2"), f"loss.high_norm is {config.loss.high_norm!r}. Use l1 or l2.")
    _require(model.head in ("laplacian", "linear"), f"model.head is {model.head!r}. Use laplacian or linear.")
    decoder, loss = _decoder(model, encoder, keep_cls=False), config.loss
    if model.head == "linear":
        return LightScaleMAETask(LightScaleMAE(encoder, decoder, cell), **shared, **loss)
    _require(cell % 4 == 0, f"model.name is {model.name}, but Scale-MAE's patch size is a multiple of 4.")
    _require(model.head_width % 4 == 0, f"model.head_width ({model.head_width}) must be a multiple of 4.")
    return ScaleMAETask(ScaleMAE(encoder, decoder, cell, model.head_width, model.head_depth), **shared, **loss)


def _simmim(config: ConfigDict, encoder: Encoder, cell: int, shared: dict[str, Any]) -> MaskedTask:
    return SimMIMTask(SimMIM(encoder, cell), **shared)


_MASKED = {"scalemae": _scalemae, "mae": _mae, "simmim": _simmim}
_FINETUNING: dict[str, Any] = {"classify": _classify, "segment": _segment}


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)
