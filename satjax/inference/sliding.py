"""Slides a model's window over a mosaic of any size, and blends the results into blocks of a map.

The mosaic is taken in panels, each from top to bottom, so that memory does not grow with its width or its height.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import shapely
from jax import Array

from satjax.data.windows import window_starts
from satjax.errors import UserError
from satjax.geo.cog import Block
from satjax.geo.mosaic import Mosaic
from satjax.messages import progress
from satjax.threads import ahead

_BLOCK_PIXELS = 512
_MIN_PADDED_SIZE = 64
_PANEL_STRIDES, _PANEL_PIXELS = 32, (4096, 16384)  # The windows on a border between panels are computed twice.
_ROWS_AHEAD = 2
Window = tuple[np.ndarray, np.ndarray]  # Pixels, and which are valid.


class Sliding(NamedTuple):
    """In the mosaic's pixels: a window's side, the step between windows, and an output pixel's side."""

    window: int
    stride: int
    cell: float = 1

    @property
    def block(self) -> int:
        """A block's side in output pixels. A GeoTIFF's tiles are multiples of 16."""
        return 16 * math.ceil(min(_BLOCK_PIXELS / self.cell, _BLOCK_PIXELS) / 16)

    def count(self, shape: tuple[int, int]) -> int:
        return math.prod(len(window_starts(side, self.window, self.stride)) for side in shape)


class Axis:
    """The rows or the columns: where windows start, and what each adds to each output pixel."""

    def __init__(self, extent: int, sliding: Sliding):
        self._sliding, self.length = sliding, min(extent, sliding.window)
        self.starts = np.array(window_starts(extent, sliding.window, sliding.stride))
        self.centres = np.minimum(
            (np.arange(math.ceil(extent / sliding.cell - 1e-9)) + 0.5) * sliding.cell, extent - 0.5
        )
        # The output pixels of each window.
        self._first, self._end = (np.searchsorted(self.centres, self.starts + reach) for reach in (0, self.length))
        if sliding.stride == sliding.window:  # Then the last window, which is moved back, only fills what is left.
            self._first[1:] = self._end[:-1]
        # Blocks are blended at this size. A small raster gets a smaller one, of few values, since each is compiled.
        self.padded_block_size = min(sliding.block, max(1 << (len(self.centres) - 1).bit_length(), _MIN_PADDED_SIZE))
        self.blocks = [
            range(n, min(n + sliding.block, len(self.centres))) for n in range(0, len(self.centres), sliding.block)
        ]

    def windows(self, outputs: range) -> range:
        return range(np.searchsorted(self._end, outputs.start, "right"), np.searchsorted(self._first, outputs.stop))

    def sampled(self, window: int) -> np.ndarray:
        """The window's own pixels that lie under its output pixels' centres."""
        return (self.centres[self._first[window] : self._end[window]] - self.starts[window]).astype(int)

    def blend(self, outputs: range, points: int) -> "Blend":
        """Bilinear from a window's `points`, with weights that fall towards its edges."""
        parts, columns, size = {}, list[np.ndarray](), self._sliding.window
        for window in self.windows(outputs):
            first, end = max(self._first[window], outputs.start), min(self._end[window], outputs.stop)
            if first == end:
                continue
            inside = self.centres[first:end] - self.starts[window]
            places = np.clip(inside * points / size - 0.5, 0, points - 1)
            read = np.arange(math.floor(places[0]), math.ceil(places[-1]) + 1)
            weights = np.zeros((self.padded_block_size, len(read)), np.float32)
            taper = np.minimum(inside, size - inside).clip(0.5)[:, None]
            weights[first - outputs.start : end - outputs.start] = taper * (1 - np.abs(places[:, None] - read)).clip(0)
            taken = sum(each.shape[1] for each in columns)
            spans = (
                (read[0], len(read)),
                (taken, len(read)),
                (first - self._first[window], end - first),
                (first - outputs.start, end - first),
            )
            parts[window] = Part(*(slice(start, start + length) for start, length in spans))
            columns.append(weights)
        matrix = np.hstack(columns)
        return Blend(matrix / matrix.sum(1, keepdims=True).clip(1e-9), parts)


class Part(NamedTuple):
    """What a block takes of one window along one axis, and where it puts that."""

    points: slice
    joined: slice
    valid: slice
    outputs: slice


class Blend(NamedTuple):
    matrix: np.ndarray  # [output pixels, the windows' points, joined]
    parts: dict[int, Part]


class Strip(NamedTuple):
    """One row of blocks in one panel."""

    name: str
    rows: range
    columns: list[range]


@dataclasses.dataclass
class _Row:
    """One row of windows in one panel. Empty windows are left out."""

    key: tuple[int, range]
    windows: dict[int, Window]
    results: dict[int, Window] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Slider:
    """`run` maps windows to arrays [points, points, channels].

    `finish` makes the layers of a block from its blended values [channels, rows, columns] and their validity.
    """

    mosaic: Mosaic
    sliding: Sliding
    run: Callable[[Iterable[Window]], Iterator[np.ndarray]]
    finish: Callable[[Array, Array], list[Array]]

    @functools.cached_property
    def axes(self) -> tuple[Axis, Axis]:
        return Axis(self.mosaic.shape[0], self.sliding), Axis(self.mosaic.shape[1], self.sliding)

    @functools.cached_property
    def _panel_bounds(self) -> list[int]:
        """The first block column of each panel, followed by the number of block columns."""
        panel_count = math.ceil(self.mosaic.shape[1] / np.clip(_PANEL_STRIDES * self.sliding.stride, *_PANEL_PIXELS))
        return np.unique(np.linspace(0, len(self.axes[1].blocks), panel_count + 1).astype(int)).tolist()

    def strips(self) -> list[Strip]:
        down, across = self.axes
        strips = (
            Strip(f"{first}_{number}", rows, across.blocks[first:end])
            for first, end in itertools.pairwise(self._panel_bounds)
            for number, rows in enumerate(down.blocks)
        )
        return [strip for strip in strips if self._has_tiles(strip)]

    def create_sparse_strips(self, block_indices: Iterable[tuple[int, int]]) -> list[Strip]:
        """Returns strips that cover only the blocks at these rows and columns. A block's values stay the same."""
        runs: list[list[int]] = []  # The first column, the end column and the row of adjacent blocks in one panel.
        for row, column in sorted(block_indices):
            if runs and runs[-1][1:] == [column, row] and column not in self._panel_bounds:
                runs[-1][1] += 1
            else:
                runs.append([column, column + 1, row])
        row_axis, column_axis = self.axes
        # In this order, vertically adjacent strips of equal width share their rows of windows.
        return [
            Strip(f"{first}_{row}", row_axis.blocks[row], column_axis.blocks[first:end])
            for first, end, row in sorted(runs)
        ]

    def _has_tiles(self, strip: Strip) -> bool:
        edges = np.array([strip.rows.start, strip.columns[0].start, strip.rows.stop, strip.columns[-1].stop])
        return bool(self.mosaic.tree.query(shapely.box(*(edges * self.sliding.cell))).size)

    def blocks(self, strips: list[Strip]) -> Iterator[tuple[Strip, list[Block]]]:
        """Each strip with those of its blocks that hold data. Reading runs ahead, and so does the device."""
        down, across = self.axes

        def keys(strip: Strip) -> list[tuple[int, range]]:
            columns = across.windows(range(strip.columns[0].start, strip.columns[-1].stop))
            return [(row, columns) for row in down.windows(strip.rows)]

        # A strip reuses the rows of windows of the strip before it, and no others.
        key_lists = itertools.pairwise([[], *map(keys, strips)])
        new_keys = [key for previous_keys, strip_keys in key_lists for key in strip_keys if key not in previous_keys]
        reading = progress(
            ahead(self._read, new_keys, _ROWS_AHEAD), total=len(new_keys), desc="Predicting", unit=" rows", delay=2
        )
        rows, held = self._computed(reading), dict[tuple[int, range], _Row]()
        for strip in strips:
            held = {key: held.get(key) or next(rows) for key in keys(strip)}
            results = {(row, column): own for (row, _), each in held.items() for column, own in each.results.items()}
            yield strip, list(self._blended(strip, results)) if results else []

    def _read(self, key: tuple[int, range]) -> _Row:
        (down, across), (row, columns) = self.axes, key
        starts = across.starts[columns.start : columns.stop].tolist()
        read = self.mosaic.read(int(down.starts[row]), starts[0], down.length, starts[-1] + across.length - starts[0])
        spans = (np.s_[:, start - starts[0] : start - starts[0] + across.length] for start in starts)
        pairs = zip(columns, spans, strict=True)
        # Copies, so that one window that waits for its batch does not hold on to the whole row.
        return _Row(
            key, {n: (read[0][span].copy(), read[1][span].copy()) for n, span in pairs if read and read[1][span].any()}
        )

    def _computed(self, rows: Iterable[_Row]) -> Iterator[_Row]:
        """Batches run across the ends of rows."""
        (down, across), waiting = self.axes, collections.deque[_Row]()
        asked: collections.deque[tuple[_Row, int]] = collections.deque()

        def windows() -> Iterator[Window]:
            for row in rows:
                waiting.append(row)
                asked.extend((row, column) for column in row.windows)
                yield from list(row.windows.values())

        for values in self.run(windows()):
            row, column = asked.popleft()
            if not np.isfinite(values).all():
                place = f"row {down.starts[row.key[0]]:,}, column {across.starts[column]:,}"
                raise UserError(
                    f"The model's result near {place} is not finite. Look at the values with satjax inspect."
                )
            valid = row.windows.pop(column)[1]
            row.results[column] = values, valid[down.sampled(row.key[0])].take(across.sampled(column), 1)
            while waiting and not waiting[0].windows:
                yield waiting.popleft()
        yield from waiting

    def _blended(self, strip: Strip, results: dict[tuple[int, int], Window]) -> Iterator[Block]:
        """An empty window lies only on invalid pixels, so the weights need not allow for it."""
        *points, channels = next(iter(results.values()))[0].shape
        started = []
        down, used = self.axes[0].blend(strip.rows, points[0]), {column for _, column in results}
        for columns in strip.columns:
            if used.isdisjoint(self.axes[1].windows(columns)):
                continue
            across = self.axes[1].blend(columns, points[1])
            # Few distinct shapes make few programs.
            matrices = [np.pad(each.matrix, ((0, 0), (0, -each.matrix.shape[1] % 64))) for each in (down, across)]
            joined = np.zeros((*(matrix.shape[1] for matrix in matrices), channels), np.float32)
            valid = np.zeros([axis.padded_block_size for axis in self.axes], bool)
            for (row, tall), (column, wide) in itertools.product(down.parts.items(), across.parts.items()):
                if own := results.get((row, column)):
                    joined[tall.joined, wide.joined] = own[0][tall.points, wide.points]
                    valid[tall.outputs, wide.outputs] = own[1][tall.valid, wide.valid]
            if valid.any():
                started.append((columns, _blend(self.finish, *matrices, joined, valid)))
        for columns, layers in started:
            yield Block(
                strip.rows.start, columns.start, [np.asarray(x)[:, : len(strip.rows), : len(columns)] for x in layers]
            )


@functools.partial(jax.jit, static_argnums=0)
def _blend(
    finish: Callable[[Array, Array], list[Array]], down: Array, across: Array, joined: Array, valid: Array
) -> list[Array]:
    tall = jnp.einsum("yh,hwk->kyw", down, joined, precision="highest")
    return finish(jnp.einsum("kyw,xw->kyx", tall, across, precision="highest"), valid)
