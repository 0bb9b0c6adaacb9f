"""The PyTorch peer: Scale-MAE layer for layer as published, without the work whose results it never uses.

Parameters have the official checkpoint's names, and a test checks the model against the official outputs.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.torch_convolutions import GroupedConv, PatchConv, PatchConvTranspose
from benchmarks.torch_forms import restrict_attention_backend


def attention(qkv: Tensor, heads: int, fused: bool) -> Tensor:
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v) if fused else (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
    return mixed.transpose(1, 2).flatten(2)


def apply_attention(qkv: Tensor, heads: int, form: str) -> Tensor:
    """`form` is one of `get_attention_forms`."""
    with restrict_attention_backend(form):
        return attention(qkv, heads, form != "explicit")


class Block(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool):
        super().__init__()
        self.heads = heads
        self.form = "sdpa" if fused else "explicit"
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn["proj"](apply_attention(self.attn["qkv"](self.norm1(x)), self.heads, self.form))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class ChannelNorm(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.ln = nn.LayerNorm(width, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.ln(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def grouped(width: int) -> list[nn.Module]:
    half = width // 2
    return [nn.GELU(), GroupedConv(half), nn.GELU(), PatchConv(half, width)]


class ConvBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.convs = nn.Sequential(*grouped(width))
        self.residual = PatchConv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.convs(x) + self.residual(x)


class Head(nn.Module):
    def __init__(self, token_width: int, width: int, depth: int, patch: int, bands: int):
        super().__init__()
        half = width // 2
        self.proj = PatchConv(token_width, width)
        self.conv_blocks = nn.Sequential(*(ConvBlock(width) for _ in range(depth)))
        self.pred = nn.Sequential(
            ChannelNorm(width),
            PatchConvTranspose(width, half, patch // 4),
            *grouped(half),
            nn.GELU(),
            PatchConvTranspose(half, bands),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.pred(self.conv_blocks(self.proj(x)))


def positions(side: int, width: int, scale: Tensor) -> Tensor:
    steps = torch.arange(width // 4, device=scale.device) / (width // 4)
    angles = scale[:, None, None] * torch.arange(side, device=scale.device)[:, None] * 10_000.0**-steps
    waves = torch.cat([angles.sin(), angles.cos()], -1)
    return torch.cat([waves.repeat(1, side, 1), waves.repeat_interleave(side, 1)], -1)


class ScaleMAE(nn.Module):
    """`encoder` and `decoder` are (width, depth, heads); `head` is (width, depth)."""

    def __init__(
        self,
        encoder: tuple[int, int, int],
        decoder: tuple[int, int, int],
        head: tuple[int, int],
        patch: int,
        bands: int,
        fused_attention: bool = True,
    ):
        super().__init__()
        width, narrow = encoder[0], decoder[0]
        self.patch_embed = nn.ModuleDict({"proj": PatchConv(bands, width, patch)})
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, narrow))
        self.blocks, self.decoder_blocks = (
            nn.Sequential(*(Block(size, heads, fused_attention) for _ in range(depth)))
            for size, depth, heads in (encoder, decoder)
        )
        self.norm, self.decoder_norm = nn.LayerNorm(width, 1e-6), nn.LayerNorm(narrow, 1e-6)
        self.decoder_embed = nn.Linear(width, narrow)
        twice = nn.Sequential(
            PatchConvTranspose(narrow, narrow), ChannelNorm(narrow), nn.GELU(), PatchConvTranspose(narrow, narrow)
        )
        self.fpn = nn.ModuleDict({"fpn1": twice, "fpn2": nn.Sequential(PatchConvTranspose(narrow, narrow))})
        self.fcn_high, self.fcn_low = (Head(narrow, *head, patch, bands) for _ in range(2))

    def forward(self, images: Tensor, target: Tensor, scale: Tensor, visible: Tensor) -> Tensor:
        """The loss. `target` is twice the size of `images`; `visible` holds patch numbers."""
        x = self.patch_embed["proj"](images)
        batch, width, side, _ = x.shape
        x = x.flatten(2).mT + positions(side, width, scale)
        x = x.gather(1, visible[..., None].expand(-1, -1, width))
        x = self.norm(self.blocks(torch.cat([self.cls_token.expand(batch, -1, -1), x], 1)))
        x = self.decoder_embed(x)[:, 1:].float()
        narrow = x.shape[-1]
        x = self.mask_token.expand(batch, side * side, -1).scatter(1, visible[..., None].expand_as(x), x)
        x = self.decoder_norm(self.decoder_blocks(x + positions(side, narrow, scale)))
        x = x.unflatten(1, (side, side)).permute(0, 3, 1, 2)

        hidden = scale.new_ones(batch, side * side).scatter(1, visible, 0.0).view(batch, 1, side, side)

        def loss(prediction: Tensor, truth: Tensor) -> Tensor:
            mask = F.interpolate(hidden, truth.shape[-2:])
            return (F.mse_loss(prediction, truth, reduction="none") * mask).sum() / mask.sum()

        blur = F.interpolate(F.adaptive_avg_pool2d(target, 7), target.shape[-2:], mode="bilinear")
        low = loss(self.fcn_low(self.fpn["fpn2"](x)), F.avg_pool2d(target, 2))
        return low + loss(self.fcn_high(self.fpn["fpn1"](x)), target - blur)
