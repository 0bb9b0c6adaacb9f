"""STDL's segmenter in PyTorch: a timm ViT, mmsegmentation's neck and loss, and transformers' two heads.

Those heads have no dropout, which spares the peer a little work.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import UperNetConfig
from transformers.models.upernet.modeling_upernet import UperNetFCNHead, UperNetHead

from satjax.pixels import IGNORED


def _conv(inputs: int, outputs: int, side: int) -> nn.Module:
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(inputs, outputs, side, padding=side // 2)))


def resize_bilinear(x: Tensor, size: Sequence[int] | None = None, scale_factor: float | None = None) -> Tensor:
    """Resizes `x` to `size` or by `scale_factor`, in its own dtype. On a GPU, autocast would use float32."""
    if scale_factor == 1 or size == x.shape[2:]:
        return x
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return functional.interpolate(x, size, scale_factor, mode="bilinear")


def run_decode_head(head: Any, levels: Sequence[Tensor]) -> Tensor:
    """Returns `head(levels)` for transformers' UperNetHead, but resizes with `resize_bilinear`."""
    pooled = [resize_bilinear(block(levels[-1]), levels[-1].shape[2:]) for block in head.psp_modules.blocks]
    lateral = head.bottleneck(torch.cat([levels[-1], *pooled], 1))
    outputs = [lateral]
    for index in reversed(range(len(levels) - 1)):
        lateral = head.lateral_convs[index](levels[index]) + resize_bilinear(lateral, levels[index].shape[2:])
        outputs.insert(0, head.fpn_convs[index](lateral))
    return head.classifier(
        head.fpn_bottleneck(torch.cat([resize_bilinear(x, levels[0].shape[2:]) for x in outputs], 1))
    )


class Neck(nn.Module):
    def __init__(self, inputs: int, width: int):
        super().__init__()
        self.lateral_convs = nn.ModuleList(_conv(inputs, width, 1) for _ in range(4))
        self.convs = nn.ModuleList(_conv(width, width, 3) for _ in range(4))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [
            conv(resize_bilinear(lateral(x), scale_factor=factor))
            for x, lateral, conv, factor in zip(maps, self.lateral_convs, self.convs, (4, 2, 1, 0.5), strict=True)
        ]


def heads(inputs: list[int], width: int, classes: int) -> tuple[nn.Module, nn.Module]:
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "auxiliary_in_channels": inputs[-1],
        "auxiliary_channels": width // 4,
    }
    config = UperNetConfig(id2label={number: str(number) for number in range(classes)}, **sizes)
    return UperNetHead(config, inputs), UperNetFCNHead(config, inputs, in_index=3)


class Segmenter(nn.Module):
    """`backbone` is a timm ViT, whose tokens after the blocks `taps` make the four maps."""

    def __init__(self, backbone: nn.Module, taps: list[int], inputs: int, width: int, classes: int):
        super().__init__()
        self.backbone, self._taps = backbone, taps
        self.neck = Neck(inputs, width)
        self.decode_head, self.auxiliary_head = heads([width] * 4, width, classes)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone.forward_intermediates(images, self._taps, intermediates_only=True)  # type: ignore[operator]
        levels = self.neck([x.contiguous(memory_format=torch.channels_last) for x in maps])
        coarse = [run_decode_head(self.decode_head, levels)]
        if self.training:
            coarse.append(self.auxiliary_head(levels))
        return [resize_bilinear(logits, images.shape[2:]) for logits in coarse]


def mined_loss(logits: Sequence[Tensor], labels: Tensor, threshold: float, least: int, auxiliary: float) -> Tensor:
    """The sum over pixels. It selects the rank that mmsegmentation sorts for, which is faster."""
    main, extra = (functional.cross_entropy(x, labels, ignore_index=IGNORED, reduction="none") for x in logits)
    with torch.no_grad():
        likelihood = torch.where(labels == IGNORED, 2, torch.exp(-main))
        limit = likelihood.flatten().topk(least + 1, largest=False, sorted=False).values.max().clamp(min=threshold)
    return (main * (likelihood < limit)).sum() + auxiliary * extra.sum()
