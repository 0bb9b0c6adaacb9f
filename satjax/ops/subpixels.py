"""The nested layout of a map: [batch, rows, columns, f1, f1, f2, f2, ..., channels].

A transposed convolution whose kernel equals its stride is a matrix product, and leaves each pixel's f x f subpixels
side by side. Only an operation that reads neighboring pixels depends on their order.
"""

import math
from typing import Any


def get_factors(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the upsampling factors of a nested map, outermost first."""
    return shape[3:-1:2]


def merge_subpixels(x: Any) -> Any:
    """Returns the nested map `x` as [batch, height, width, channels]."""
    size = math.prod(get_factors(x.shape))
    x_by_axis = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x_by_axis.reshape(len(x), x.shape[1] * size, x.shape[2] * size, x.shape[-1])


def split_subpixels(x: Any, factors: tuple[int, ...]) -> Any:
    """Inverts `merge_subpixels`."""
    row_count, column_count = (size // math.prod(factors) for size in x.shape[1:3])
    x = x.reshape(len(x), row_count, *factors, column_count, *factors, x.shape[-1])
    level_count = len(factors) + 1
    pairs = ((1 + level, 1 + level_count + level) for level in range(level_count))
    return x.transpose(0, *(axis for pair in pairs for axis in pair), x.ndim - 1)
