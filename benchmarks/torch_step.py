"""PyTorch's side of the step benchmarks: autocast, channels-last, fused AdamW, and the fastest form of each layer."""

import abc
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.torch_compile import CompiledFunction
from benchmarks.torch_convolutions import DENSE_FORMS, GROUPED_FORMS, GroupedConv, PatchConv, PatchConvTranspose
from benchmarks.torch_forms import FormChoice, FormSelector, get_attention_forms, restrict_attention_backend
from benchmarks.torch_sat_vit import SatViT
from benchmarks.torch_scalemae import ScaleMAE, apply_attention
from benchmarks.worker import peak_host_bytes

LossFunction = Callable[..., Tensor]
# The largest activation while the heads' convolutions are timed. The batch is reduced to fit.
_PROBE_ELEMENTS = {"cuda": 2**27, "cpu": 2**24}


class TorchStep(abc.ABC):
    """`setup` is `SatjaxStep.describe()`, so both sides get one model, device and precision.

    With `compiled`, the model and its loss are one graph; see `CompiledFunction` for `mode` and `fallback`.
    `prepare` does all that precedes `time`. A caller that shares the device can do the earlier stages separately:
    `create_inputs`, the methods of `form_selector`, and `compile`.
    """

    def __init__(
        self,
        config: ConfigDict,
        bands: int,
        setup: dict[str, Any],
        compiled: bool,
        mode: str = "default",
        fallback: bool = False,
    ):
        torch.backends.cudnn.benchmark = True
        self._config = config
        self._bands = bands
        self._setup = setup
        self.device = "cuda" if setup["platform"] == "gpu" else "cpu"
        self.dtype = getattr(torch, setup["precision"])
        self.attention_form = "sdpa"
        with torch.device(self.device):
            self.model = self._create_model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        weights = list(self.model.parameters())
        parameter_count = sum(weight.numel() for weight in weights)
        if parameter_count != setup["parameters"]:
            raise ValueError(f"The baseline has {parameter_count} parameters, but satjax has {setup['parameters']}.")
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, 1e-5, (config.beta1, config.beta2), fused=True)
        compute_loss = self._create_loss_function(self.model)
        self._compute_loss = CompiledFunction(compute_loss, mode, fallback) if compiled else compute_loss
        self._compiled = compiled
        self._inputs: tuple[Tensor, ...] = ()

    @abc.abstractmethod
    def _create_model(self, fused_attention: bool = True) -> nn.Module: ...

    @abc.abstractmethod
    def _create_random_inputs(self, batch_size: int, device: str) -> tuple[Tensor, ...]: ...

    @abc.abstractmethod
    def _create_loss_function(self, model: nn.Module) -> LossFunction:
        """The function must not read the config, which torch.compile cannot trace."""

    @abc.abstractmethod
    def create_form_choices(self, images: Tensor) -> list[FormChoice]: ...

    def describe(self) -> dict[str, Any]:
        return self.count_flops() | self.measure_matmul_rate()

    def count_flops(self) -> dict[str, int]:
        """Counts the published arithmetic of one image's step."""
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            compute_loss = self._create_loss_function(self._create_model(fused_attention=False))
            compute_loss(*self._create_random_inputs(2, "meta"))  # BatchNorm needs two.
        return {"flops_per_image": 3 * counter.get_total_flops() // 2}

    def measure_matmul_rate(self) -> dict[str, Any]:
        size = 8192 if self.device == "cuda" else 2048
        matrix = torch.randn(size, size, device=self.device, dtype=self.dtype)
        seconds = min(self._time_calls(lambda: matrix @ matrix, 2) for _ in range(5))
        return {"torch": str(torch.__version__), "matmul_flops_per_second": 2 * size**3 / seconds}

    def create_inputs(self, batch_size: int) -> None:
        self._inputs = self._create_random_inputs(batch_size, self.device)
        self.form_selector = FormSelector(self.create_form_choices(self._inputs[0]), self.dtype)

    def get_forms(self) -> dict[str, dict[str, Any]]:
        return self.form_selector.records

    def compile(self) -> None:
        """Compiles both passes without running them, so that other processes may use the device's memory."""
        self._optimizer.zero_grad()
        if isinstance(self._compute_loss, CompiledFunction):
            with self._autocast():
                self._compute_loss.compile(*self._inputs)

    def prepare(self, batch_size: int) -> float:
        """Selects the forms unless `create_inputs` was called, and returns the seconds of the first step."""
        if not self._inputs:
            self.create_inputs(batch_size)
            self.form_selector.run_stages(self._compiled)
        self._optimizer.zero_grad()
        return self.time(1)

    def time(self, step_count: int) -> float:
        """Returns the seconds per step."""
        return self._time_calls(self._run_step, step_count)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else peak_host_bytes()

    def epoch(self, images: np.ndarray, labels: np.ndarray) -> float:
        """Returns the seconds of one pass over `images`, which are copied to the device beforehand."""
        pixels, classes = (torch.from_numpy(x).to(self.device) for x in (images, labels))
        batch_size = len(self._inputs[0])

        def run_epoch() -> None:
            for rows in torch.randperm(len(pixels) // batch_size * batch_size, device=self.device).split(batch_size):
                self._inputs = ((pixels[rows] - 128.0) / 74).permute(0, 3, 1, 2), classes[rows]
                self._run_step()

        return self._time_calls(run_epoch, 1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _run_step(self) -> None:
        with self._autocast():
            loss = self._compute_loss(*self._inputs)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def create_images(self, batch_size: int, image_size: int, device: str) -> Tensor:
        return torch.randn(batch_size, image_size, image_size, self._bands, device=device).permute(0, 3, 1, 2)

    def _time_calls(self, function: Callable[[], object], call_count: int) -> float:
        synchronize = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        synchronize()
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize()
        return (time.perf_counter() - start_time) / call_count


class ScaleMAEStep(TorchStep):
    @property
    def _patch_count(self) -> int:
        return (self._config.model.input_size // self._setup["patch"]) ** 2

    @property
    def _visible_count(self) -> int:
        return int(self._patch_count * (1 - self._config.model.mask_ratio))

    def _create_model(self, fused_attention: bool = True) -> nn.Module:
        model, setup = self._config.model, self._setup
        decoder = model.decoder_width, model.decoder_depth, model.decoder_heads
        head = model.head_width, model.head_depth
        return ScaleMAE(setup["encoder"], decoder, head, setup["patch"], self._bands, fused_attention=fused_attention)

    def _create_random_inputs(self, batch_size: int, device: str) -> tuple[Tensor, ...]:
        image_size = self._config.model.input_size
        return (
            self.create_images(batch_size, image_size, device),
            self.create_images(batch_size, 2 * image_size, device),
            1 + torch.rand(batch_size, device=device),
        )

    def _create_loss_function(self, model: nn.Module) -> LossFunction:
        patch_count = self._patch_count
        visible_count = self._visible_count

        def compute_loss(images: Tensor, target: Tensor, scale: Tensor) -> Tensor:
            order = torch.rand(len(images), patch_count, device=images.device).argsort(1)
            return model(images, target, scale, order[:, :visible_count].contiguous())

        return compute_loss

    def create_form_choices(self, images: Tensor) -> list[FormChoice]:
        """The convolutions are timed on the high-frequency head's last layers, which have the largest activations."""
        model = self.model
        head_width = self._config.model.head_width
        image_size = self._config.model.input_size
        batch_size = min(len(images), max(_PROBE_ELEMENTS[self.device] // (image_size**2 * head_width // 2), 1))
        map_size = 4 * image_size // self._setup["patch"]
        features = torch.randn(batch_size, map_size, map_size, head_width, device=self.device, dtype=self.dtype)
        features = features.permute(0, 3, 1, 2).requires_grad_()
        dense_layers = [layer for layer in model.modules() if isinstance(layer, PatchConv | PatchConvTranspose)]
        grouped_layers = [layer for layer in model.modules() if isinstance(layer, GroupedConv)]

        def run_head(x: Tensor) -> Tensor:
            return model.fcn_high.pred(x)

        return [
            self._create_attention_choice("encoder attention", model.blocks, len(images), self._visible_count + 1),
            self._create_attention_choice("decoder attention", model.decoder_blocks, len(images), self._patch_count),
            FormChoice("dense conv", DENSE_FORMS, functools.partial(set_form, dense_layers), run_head, features),
            FormChoice("grouped conv", GROUPED_FORMS, functools.partial(set_form, grouped_layers), run_head, features),
        ]

    def _create_attention_choice(self, name: str, blocks: Any, batch_size: int, token_count: int) -> FormChoice:
        block = blocks[0]
        shape = (batch_size, token_count, block.attn["qkv"].out_features)
        qkv = torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True)

        def run_attention(x: Tensor) -> Tensor:
            return apply_attention(x, block.heads, block.form)

        forms = get_attention_forms(self.device)
        return FormChoice(name, forms, functools.partial(set_form, blocks), run_attention, qkv)


class ClassifierStep(TorchStep):
    """timm's ViT, Swin or ResNet. It has no layer-wise learning rates, which would need more optimizer groups."""

    def _create_model(self, fused_attention: bool = True) -> nn.Module:
        return self._create_timm_model(fused_attention, num_classes=self._setup["classes"])

    def _create_timm_model(self, fused_attention: bool, **options: Any) -> nn.Module:
        model, (width, depth, heads) = self._config.model, self._setup["encoder"]
        if model.name.startswith("sat-vit"):
            return SatViT(self._bands, model.input_size, self._setup, self._config.dropout, fused_attention)

        from timm.models import SwinTransformer, VisionTransformer, create_model

        if model.name.startswith("resnet"):
            return create_model(model.name, in_chans=self._bands, **options)
        shared = {"img_size": model.input_size, "patch_size": self._setup["patch"], "in_chans": self._bands}
        shared |= {"embed_dim": width, "drop_path_rate": self._config.drop_path, **options}
        with torch.device("cpu"):  # timm reads its drop rates from a tensor.
            network: nn.Module = (
                VisionTransformer(depth=depth, num_heads=heads, **shared)
                if isinstance(depth, int)
                else SwinTransformer(
                    depths=depth, num_heads=tuple(heads << n for n in range(4)), window_size=model.window, **shared
                )
            )
        _set_fused_attention(network, fused_attention)
        return network.to(torch.get_default_device())

    def _create_random_inputs(self, batch_size: int, device: str) -> tuple[Tensor, ...]:
        labels = torch.arange(batch_size, device=device) % self._setup["classes"]
        return self.create_images(batch_size, self._config.model.input_size, device), labels

    def _create_loss_function(self, model: nn.Module) -> LossFunction:
        smoothing = self._config.loss.label_smoothing

        def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
            with restrict_attention_backend(self.attention_form):
                return nn.functional.cross_entropy(model(images), labels, label_smoothing=smoothing)

        return compute_loss

    def create_form_choices(self, images: Tensor) -> list[FormChoice]:
        """Attention is timed on one block. For Swin it is a block with shifted windows, which needs a mask."""
        network: Any = getattr(self.model, "backbone", self.model)
        if not hasattr(network, "patch_embed"):
            return []
        block = network.blocks[0] if hasattr(network, "blocks") else network.layers[0].blocks[-1]
        with torch.no_grad():
            tokens = network.patch_embed(images)
            if getattr(network, "cls_token", None) is not None:
                tokens = torch.cat([tokens[:, :1], tokens], 1)

        def set_attention_form(form: str) -> None:
            self.attention_form = form
            _set_fused_attention(network, form != "explicit")

        def run_block(x: Tensor) -> Tensor:
            with restrict_attention_backend(self.attention_form):
                return block(x)

        tokens = tokens.contiguous().requires_grad_(self.model.training)
        return [FormChoice("attention", get_attention_forms(self.device), set_attention_form, run_block, tokens)]


class SegmenterStep(ClassifierStep):
    def _create_model(self, fused_attention: bool = True) -> nn.Module:
        from benchmarks.torch_upernet import Segmenter

        width, depth, _ = self._setup["encoder"]
        backbone = self._create_timm_model(fused_attention, num_classes=0)
        backbone.norm = nn.Identity()
        return Segmenter(
            backbone, [depth * sixths // 6 - 1 for sixths in (2, 3, 4, 6)], width, width, self._setup["classes"]
        )

    def _create_random_inputs(self, batch_size: int, device: str) -> tuple[Tensor, ...]:
        image_size = self._config.model.input_size
        labels = torch.randint(self._setup["classes"], (batch_size, image_size, image_size), device=device)
        return self.create_images(batch_size, image_size, device), labels

    def _create_loss_function(self, model: nn.Module) -> LossFunction:
        from benchmarks.torch_upernet import mined_loss

        hard_fraction = self._config.loss.hard_share
        threshold = self._config.loss.hard_threshold
        auxiliary_weight = self._config.loss.auxiliary_weight

        def compute_loss(images: Tensor, labels: Tensor) -> Tensor:
            with restrict_attention_backend(self.attention_form):
                logits = model(images)
            min_pixel_count = round(hard_fraction * labels.numel())
            return mined_loss(logits, labels, threshold, min_pixel_count, auxiliary_weight) / labels.numel()

        return compute_loss


def set_form(layers: Iterable[Any], form: str) -> None:
    for layer in layers:
        layer.form = form


def _set_fused_attention(network: nn.Module, fused: bool) -> None:
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused  # type: ignore[assignment]
