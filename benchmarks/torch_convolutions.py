"""Scale-MAE's convolutions for the PyTorch baseline. Each has several forms, with the same parameters and results.

The `form` attribute selects one, and "conv" is the library's layer. All take and return [batch, channels, height,
width], and are fastest in the channels-last memory format.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DENSE_FORMS = ("conv", "linear")
# "conv:N" merges N groups into one with a block-diagonal weight: N times the arithmetic, but on tensor cores.
GROUPED_FORMS = ("conv", "conv:4", "conv:8", "conv:16", "conv:32", "conv:64", "shifted")
_COLUMN_ALIGNMENT = 8  # cuBLAS's fastest bfloat16 kernels need rows that are a multiple of 16 bytes.


class PatchConv(nn.Conv2d):
    """A convolution whose stride equals its kernel size, which includes a 1x1 convolution."""

    def __init__(self, input_channels: int, output_channels: int, size: int = 1):
        super().__init__(input_channels, output_channels, size, stride=size)
        self.form = "conv"

    def forward(self, x: Tensor) -> Tensor:
        if self.form == "conv":
            return super().forward(x)
        size = self.stride[0]
        patches = x.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 3, 5, 1).flatten(3)
        return F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


class PatchConvTranspose(nn.ConvTranspose2d):
    """A transposed convolution whose stride equals its kernel size."""

    def __init__(self, input_channels: int, output_channels: int, size: int = 2):
        super().__init__(input_channels, output_channels, size, stride=size)
        self.form = "conv"

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.form == "conv":
            return super().forward(x)
        assert self.bias is not None
        size = self.stride[0]
        weight = self.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias = self.bias.repeat(size * size)
        column_count = len(bias)
        padding = -column_count % _COLUMN_ALIGNMENT
        pixels = x.permute(0, 2, 3, 1)
        if padding:
            patches = F.linear(pixels, F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding)))[..., :column_count]
        else:
            patches = F.linear(pixels, weight, bias)
        batch_size, _, height, width = x.shape
        pixels = patches.unflatten(3, (size, size, -1)).transpose(2, 3)
        return pixels.reshape(batch_size, height * size, width * size, -1).permute(0, 3, 1, 2)


class GroupedConv(nn.Conv2d):
    """A zero-padded 3x3 convolution with two input channels and one output channel in each group."""

    def __init__(self, group_count: int):
        super().__init__(2 * group_count, group_count, 3, padding=1, groups=group_count)
        self.form = "conv"

    def forward(self, x: Tensor) -> Tensor:
        if self.form == "conv":
            return super().forward(x)
        if self.form == "shifted":
            return self._sum_shifted_products(x)
        return self._convolve_merged_groups(x, math.gcd(int(self.form.split(":")[1]), self.groups))

    def _sum_shifted_products(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        height, width = x.shape[2:]
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        taps = self.weight.permute(2, 3, 0, 1).reshape(9, -1).to(x.dtype)
        total = padded[:, :height, :width] * taps[0]
        for tap_index in range(1, 9):
            row, column = tap_index // 3, tap_index % 3
            total = total + padded[:, row : row + height, column : column + width] * taps[tap_index]
        # Without `dtype`, autocast would make the sum and everything after it float32.
        pair_sums = total.unflatten(3, (-1, 2)).sum(4, dtype=x.dtype)
        return (pair_sums + self.bias.to(x.dtype)).permute(0, 3, 1, 2)

    def _convolve_merged_groups(self, x: Tensor, merge_count: int) -> Tensor:
        diagonal = torch.eye(merge_count, device=x.device).view(merge_count, merge_count, 1, 1, 1)
        blocks = self.weight.reshape(-1, merge_count, 1, 2, 3, 3) * diagonal
        weight = blocks.reshape(self.groups, 2 * merge_count, 3, 3).contiguous(memory_format=torch.channels_last)
        return F.conv2d(x, weight, self.bias, padding=1, groups=self.groups // merge_count)
