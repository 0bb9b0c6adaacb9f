"""The PyTorch peer of the SAT ViT, with the names that satjax gives its tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.torch_scalemae import attention


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, fused: bool):
        super().__init__()
        self.heads, self.fused_attn, self.drop = heads, fused, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * heads * width), "proj": nn.Linear(heads * width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 2 * width), "fc2": nn.Linear(2 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn["proj"](attention(self.attn["qkv"](self.norm1(x)), self.heads, self.fused_attn))
        hidden = self.drop(F.gelu(self.mlp["fc1"](self.norm2(x))))
        return x + self.drop(F.gelu(self.mlp["fc2"](hidden)))


class Patches(nn.Module):
    def __init__(self, bands: int, width: int, patch: int):
        super().__init__()
        self.proj = nn.Conv2d(bands, width, patch, stride=patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).mT


class SatViT(nn.Module):
    """`setup` is `SatjaxStep.describe()`."""

    def __init__(self, bands: int, size: int, setup: dict[str, Any], dropout: float, fused: bool):
        super().__init__()
        (width, depth, heads), tokens = setup["encoder"], (size // setup["patch"]) ** 2
        self.patch_embed = Patches(bands, width, setup["patch"])
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout, fused) for _ in range(depth)))
        self.norm, self.drop = nn.LayerNorm(width, 1e-6), nn.Dropout(dropout)
        self.pre_logits = nn.ModuleDict({"fc1": nn.Linear(tokens * width, 2048), "fc2": nn.Linear(2048, 1024)})
        self.head = nn.Linear(1024, setup["classes"])

    def forward(self, images: Tensor) -> Tensor:
        x = self.drop(self.norm(self.blocks(self.patch_embed(images) + self.pos_embed)).flatten(1))
        for layer in self.pre_logits.values():
            x = self.drop(F.gelu(layer(x)))
        return self.head(x)
