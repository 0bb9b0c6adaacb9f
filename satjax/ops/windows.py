"""Swin's partition of a map into shifted windows."""

import math
from typing import Any, NamedTuple

import einops
import numpy as np


class WindowLayout(NamedTuple):
    """Sizes are (rows, columns) in tokens. With `pad_first`, the map is padded before it is rolled."""

    grid: tuple[int, ...]
    window: tuple[int, ...]
    shift: tuple[int, ...]
    pad_first: bool

    @property
    def padded_grid(self) -> tuple[int, ...]:
        return tuple(size + -size % window for size, window in zip(self.grid, self.window, strict=True))

    @property
    def window_count(self) -> int:
        return math.prod(self.padded_grid) // math.prod(self.window)

    def partition_map(self, x: Any) -> Any:
        """Maps a JAX or NumPy array [batch, rows, columns, width] to [batch * windows, tokens, width]."""
        x = self._roll_map(self._pad_map(x), -1) if self.pad_first else self._pad_map(self._roll_map(x, -1))
        return einops.rearrange(x, "b (h i) (w j) c -> (b h w) (i j) c", i=self.window[0], j=self.window[1])

    def merge_windows(self, x: Any) -> Any:
        """Inverts `partition_map`."""
        h, w = (size // window for size, window in zip(self.padded_grid, self.window, strict=True))
        x = einops.rearrange(x, "(b h w) (i j) c -> b (h i) (w j) c", h=h, w=w, i=self.window[0])
        crop = np.s_[:, : self.grid[0], : self.grid[1]]
        return self._roll_map(x, 1)[crop] if self.pad_first else self._roll_map(x[crop], 1)

    def get_token_indices(self) -> np.ndarray:
        """Returns each window's tokens [windows, tokens] in the flattened map. Padding is numbered after the map."""
        token_count = math.prod(self.grid)
        indices = self.partition_map(np.arange(1, token_count + 1, dtype=np.int32).reshape(1, *self.grid, 1)) - 1
        indices[indices < 0] = np.arange(token_count, indices.size)
        return indices[..., 0]

    def get_adjacency_mask(self) -> np.ndarray:
        """Returns [windows, tokens, tokens]: False for two tokens that only the roll brought into one window."""
        rows, columns = (np.arange(n) >= n - shift for n, shift in zip(self.padded_grid, self.shift, strict=True))
        pattern = "(h i) (w j) -> (h w) (i j)"
        regions = einops.rearrange(2 * rows[:, None] + columns, pattern, i=self.window[0], j=self.window[1])
        return regions[:, :, None] == regions[:, None]

    def _pad_map(self, x: Any) -> Any:
        padding = ((0, padded - size) for padded, size in zip(self.padded_grid, self.grid, strict=True))
        return x.__array_namespace__().pad(x, ((0, 0), *padding, (0, 0)))

    def _roll_map(self, x: Any, sign: int) -> Any:
        shift = [sign * size for size in self.shift]
        return x.__array_namespace__().roll(x, shift, (1, 2)) if any(shift) else x
