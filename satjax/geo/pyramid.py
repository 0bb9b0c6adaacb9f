"""Cuts a sparse raster into tiles and computes its overviews, in time proportional to the blocks that hold data."""

import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.windows import Window

from satjax.geo.cog_format import EncodedLevel, TileRecord, encode_tile
from satjax.messages import progress
from satjax.threads import ahead

_CACHED_BLOCK_COUNT = 6


class StoredBlock(NamedTuple):
    """A rectangle of a raster. `read` returns its values [bands, height, width]."""

    top: int
    left: int
    height: int
    width: int
    read: Callable[[], np.ndarray]


class Spool:
    """Append-only storage in a temporary `file`. Any thread may read it."""

    def __init__(self, file: IO[bytes]):
        self._file = file

    def append(self, data: bytes) -> int:
        """Append `data`, and return its offset."""
        offset = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


@dataclasses.dataclass(frozen=True)
class PyramidEncoder:
    """Encodes tiles into `spool`. Without a `nodata` value, blocks carry a mask as one band after `band_count`."""

    spool: Spool
    dtype: str
    band_count: int
    nodata: float | None
    tile_size: int
    predictor: int
    resampling: Resampling
    thread_count: int

    def encode_empty_tile(self) -> TileRecord:
        return self._append_record(encode_tile(self._empty_tile, self.band_count, self.predictor))

    def encode_levels(self, blocks: Sequence[StoredBlock], height: int, width: int) -> list[EncodedLevel]:
        """Encode the raster of `blocks`, then overviews of half the size each, until one fits in a tile."""
        shape = height, width
        levels = [self._encode_level(blocks, shape, shape)[0]]
        while max(shape) > self.tile_size:
            overview_shape = max(shape[0] // 2, 1), max(shape[1] // 2, 1)
            level, blocks = self._encode_level(blocks, shape, overview_shape)
            levels.append(level)
            shape = overview_shape
        return levels

    @functools.cached_property
    def _empty_tile(self) -> np.ndarray:
        return self._create_empty_array(self.tile_size, self.tile_size)

    def _create_empty_array(self, height: int, width: int) -> np.ndarray:
        return np.full((self.band_count + (self.nodata is None), height, width), self.nodata or 0, self.dtype)

    def _append_record(self, streams: list[bytes]) -> TileRecord:
        return TileRecord(self.spool.append(b"".join(streams)), tuple(map(len, streams)))

    def _encode_level(
        self, source_blocks: Sequence[StoredBlock], source_shape: tuple[int, int], shape: tuple[int, int]
    ) -> tuple[EncodedLevel, list[StoredBlock]]:
        """Encode `source_blocks` resampled to `shape`. For an overview, also return its tiles as blocks."""
        row_scale, column_scale = source_shape[0] / shape[0], source_shape[1] / shape[1]
        blocks_by_tile = collections.defaultdict[tuple[int, int], list[StoredBlock]](list)
        for block in source_blocks:
            rows = self._find_tile_range(block.top, block.height, source_shape[0], shape[0])
            columns = self._find_tile_range(block.left, block.width, source_shape[1], shape[1])
            for position in itertools.product(rows, columns):
                blocks_by_tile[position].append(block)
        read_block = functools.lru_cache(_CACHED_BLOCK_COUNT)(lambda block: block.read())

        def compute_tile(position: tuple[int, int]) -> tuple[np.ndarray, list[bytes]]:
            top, left = position[0] * self.tile_size, position[1] * self.tile_size
            height, width = min(self.tile_size, shape[0] - top), min(self.tile_size, shape[1] - left)
            window = Window(left * column_scale, top * row_scale, width * column_scale, height * row_scale)
            values, window = self._assemble_window(blocks_by_tile[position], window, source_shape, read_block)
            tile = self._empty_tile.copy()
            tile[:, :height, :width] = (
                values if shape == source_shape else self._resample(values, window, height, width)
            )
            is_empty = tile.tobytes() == empty_bytes  # As bytes, since NaN equals nothing.
            return tile[:, :height, :width], [] if is_empty else encode_tile(tile, self.band_count, self.predictor)

        empty_bytes = self._empty_tile.tobytes()
        # Two rows at a time, so that a block of 2 x 2 tiles is read once.
        positions = sorted(blocks_by_tile, key=lambda position: (position[0] // 2, position[1], position[0]))
        results: Iterator[tuple[np.ndarray, list[bytes]]] = ahead(compute_tile, positions, self.thread_count)
        records, blocks = {}, []
        for position, (values, streams) in zip(
            positions, progress(results, total=len(positions), desc="Writing", unit=" tiles", delay=2), strict=True
        ):
            if streams:
                records[position] = self._append_record(streams)
            if streams and shape != source_shape:
                blocks.append(self._store_block(position[0] * self.tile_size, position[1] * self.tile_size, values))
        return EncodedLevel(*shape, records), blocks

    def _find_tile_range(self, start: int, length: int, source_size: int, size: int) -> range:
        """Return the indices of the tiles that overlap `length` source pixels from `start`, along one axis."""
        divisor = source_size * self.tile_size
        return range(start * size // divisor, -(-min(start + length, source_size) * size // divisor))

    def _store_block(self, top: int, left: int, values: np.ndarray) -> StoredBlock:
        offset, size, shape = self.spool.append(values.tobytes()), values.nbytes, values.shape
        return StoredBlock(
            top,
            left,
            shape[1],
            shape[2],
            lambda: np.frombuffer(self.spool.read(offset, size), self.dtype).reshape(shape),
        )

    def _assemble_window(
        self,
        blocks: Sequence[StoredBlock],
        window: Window,
        source_shape: tuple[int, int],
        read_block: Callable[[StoredBlock], np.ndarray],
    ) -> tuple[np.ndarray, Window]:
        """Return the pixels of `blocks` that the fractional `window` touches, and `window` relative to them."""
        top, left = int(window.row_off), int(window.col_off)
        bottom = min(math.ceil(window.row_off + window.height), source_shape[0])
        right = min(math.ceil(window.col_off + window.width), source_shape[1])
        values = self._create_empty_array(bottom - top, right - left)
        for block in blocks:
            rows = slice(max(top - block.top, 0), bottom - block.top)
            columns = slice(max(left - block.left, 0), right - block.left)
            part = read_block(block)[:, rows, columns]
            values[:, max(block.top - top, 0) :, max(block.left - left, 0) :][:, : part.shape[1], : part.shape[2]] = (
                part
            )
        return values, Window(window.col_off - left, window.row_off - top, window.width, window.height)

    def _resample(self, values: np.ndarray, window: Window, height: int, width: int) -> np.ndarray:
        """Resample `window` of `values` to `height` x `width`. Invalid pixels do not count in an average."""
        band_count, source_height, source_width = values.shape
        profile = {"dtype": self.dtype, "nodata": self.nodata, "transform": rasterio.Affine.scale(2)}
        with rasterio.open("", "w+", "MEM", source_width, source_height, band_count, **profile) as dataset:
            dataset.write(values)
            if self.nodata is None and not values[-1].all():
                dataset.write_mask(values[-1] > 0)  # The mask band then averages to 1 wherever any pixel is valid.
            return dataset.read(window=window, out_shape=(band_count, height, width), resampling=self.resampling)
