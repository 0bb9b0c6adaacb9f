"""Reads crops on threads, each of which writes into its row of a reused batch buffer."""

import collections
import dataclasses
import math
import threading
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from satjax.data.buffer_pool import BufferPool
from satjax.data.sampling import Crop, CropRequest
from satjax.data.source import Source
from satjax.data.types import Batch, Ground, blank_batch
from satjax.pixels import IGNORED

_MIN_PREFETCH_BATCHES = 2
_MAX_ROWS_PER_CHUNK = 8
_IMAGE_FIELDS = ("pixels", "valid", "mask")  # The fields of `Batch` with a value per pixel.

_RowError = tuple[int, Exception]  # A row index, and the exception that reading the row raised.


@dataclasses.dataclass(frozen=True)
class Loader:
    """One process's share of each batch. `rows` holds each row's sample within the batch, or -1 for padding."""

    source: Source
    batch_size: int
    rows: tuple[int, ...]
    ground: Ground
    seed: int | None  # None reads whole images in order.
    threads: int

    def empty(self) -> Batch:
        """A batch of padding alone, which gives the shapes and types."""
        return self._create_padding(len(self.rows))

    def batches(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Yields the batches with the run's samples `start` to `stop`. Reads no other sample, nor another process's.

        The caller may keep a batch: its memory is reused only after the last reference to it is dropped. A read error
        is raised in place of the batch that it belongs to. Closing the generator joins the reader threads.
        """
        prefetch_count = max(_MIN_PREFETCH_BATCHES, math.ceil(self.threads / len(self.rows)))
        reader = _BatchReader(self, self._create_padding(1), stop)
        try:
            for first_sample in range(start, stop, self.batch_size):
                reader.submit_batch(first_sample)
                if reader.pending_count > prefetch_count:
                    yield reader.wait_for_batch()
            while reader.pending_count:
                yield reader.wait_for_batch()
        finally:
            reader.close()

    def _create_padding(self, row_count: int) -> Batch:
        source = self.source
        classes = len(source.labels.classes) if source.labels else 0
        size = max(each.sampler.largest_side for each in (source, source.unlabelled or source))
        kinds = classes, bool(source.masks), bool(source.coordinates)
        batch = blank_batch(row_count, size, len(source.names), source.dtype, *kinds)
        return batch._replace(unlabelled=np.zeros(row_count, bool)) if source.unlabelled else batch


class _BatchReader:
    """Fills the batches of `loader` on a thread pool, in submission order.

    `padding` is a batch of one padding row. Rows whose sample index is `stop` or more are padding.
    """

    def __init__(self, loader: Loader, padding: Batch, stop: int):
        self._loader = loader
        self._stop = stop
        self._requests = loader.source.create_requests(loader.seed)
        self._padding = {name: array for name, array in padding._asdict().items() if array is not None}
        self._pools = {
            name: BufferPool((len(loader.rows), *array.shape[1:]), array.dtype)
            for name, array in self._padding.items()
            if name in _IMAGE_FIELDS
        }
        self._thread_count = max(loader.threads, 1)
        self._executor = ThreadPoolExecutor(self._thread_count, "satjax-reader")
        self._closed = threading.Event()
        self._pending: collections.deque[tuple[Batch, list[Future[_RowError | None]]]] = collections.deque()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def submit_batch(self, first_sample: int) -> None:
        """Starts reading the batch whose first sample has the index `first_sample` in the run."""
        row_count = len(self._loader.rows)
        arrays = {
            name: self._pools[name].acquire_array() if name in self._pools else array.repeat(row_count, axis=0)
            for name, array in self._padding.items()
        }
        batch = Batch(**arrays)
        # One task per thread, with a shared queue of rows: a future per row would hold the GIL for longer.
        chunk_size = min(max(row_count // self._thread_count, 1), _MAX_ROWS_PER_CHUNK)
        chunks = collections.deque(range(row_count)[row : row + chunk_size] for row in range(0, row_count, chunk_size))
        task_count = min(self._thread_count, len(chunks))
        futures = [self._executor.submit(self._fill_rows, batch, first_sample, chunks) for _ in range(task_count)]
        self._pending.append((batch, futures))

    def wait_for_batch(self) -> Batch:
        """Returns the oldest pending batch, or raises the error of its first row that failed."""
        batch, futures = self._pending.popleft()
        errors = dict(filter(None, (future.result() for future in futures)))
        if errors:
            raise errors[min(errors)]
        return batch

    def close(self) -> None:
        """Joins the threads. Each finishes at most the crop that it is reading."""
        self._closed.set()
        self._executor.shutdown(cancel_futures=True)
        self._pending.clear()

    def _fill_rows(self, batch: Batch, first_sample: int, chunks: collections.deque[range]) -> _RowError | None:
        """Takes ranges of rows from `chunks` and fills them, until none is left or a row fails."""
        while True:
            try:
                rows = chunks.popleft()
            except IndexError:
                return None
            row = rows.start
            try:
                # Decoding a file evicts the interpreter from the CPU's caches. Sampling for all of `rows` before the
                # first read therefore holds the GIL for less time than sampling before each read.
                requests = [self._get_request(first_sample, row) for row in rows]
                for row, request in zip(rows, requests, strict=True):
                    if self._closed.is_set():
                        return None
                    if request:
                        self._write_crop(batch, row, request())
                    else:
                        self._pad_row(batch, row, 0, 0)
            except Exception as error:
                chunks.clear()
                return row, error

    def _get_request(self, first_sample: int, row: int) -> CropRequest | None:
        """Returns None for a padding row."""
        offset = self._loader.rows[row]
        return self._requests[first_sample + offset] if 0 <= offset < self._stop - first_sample else None

    def _pad_row(self, batch: Batch, row: int, height: int, width: int) -> None:
        """Resets the pixels of `row` outside its top left `height` x `width`, which may hold an earlier crop."""
        for name in self._pools:
            image = getattr(batch, name)[row]
            fill_value = self._padding[name].flat[0]
            image[height:] = fill_value
            image[:height, width:] = fill_value

    def _write_crop(self, batch: Batch, row: int, crop: Crop) -> None:
        source = self._loader.source
        height, width = crop.valid.shape
        if (height, width) != batch.valid.shape[1:]:
            self._pad_row(batch, row, height, width)
        pixels = source.select(crop.raster, crop.pixels)
        if pixels.dtype != batch.pixels.dtype:
            with np.errstate(over="ignore"):  # A float64 nodata value may not fit; it is masked.
                pixels = pixels.astype(batch.pixels.dtype)
        batch.pixels[row, :height, :width] = pixels
        batch.valid[row, :height, :width] = crop.valid
        batch.side[row] = crop.span or height
        batch.width[row] = crop.span or width
        batch.gsd[row] = self._loader.ground.relative(crop.raster.mean_gsd) * crop.shrink
        batch.number[row] = crop.number
        batch.weight[row] = 1
        crop_source = (crop.unlabelled and source.unlabelled) or source
        path = crop.raster.header.path
        if batch.mask is not None:
            batch.mask[row, :height, :width] = crop.mask if crop_source.masks else IGNORED
        if crop_source.labels:
            batch.label[row, crop_source.labels.of[path]] = True
        if crop_source.coordinates:
            batch.place[row] = crop_source.coordinates[path]
        if crop.unlabelled:
            batch.unlabelled[row] = True
