import threading

import jax
import numpy as np
import pytest

from satjax.data.batches import Loader
from satjax.data.buffer_pool import BufferPool
from satjax.data.labelling import Labelling
from satjax.data.source import Source
from satjax.data.types import Ground
from satjax.data.windows import Jitter, JitterSampler
from satjax.errors import UserError
from satjax.geo.raster import Options
from satjax.inference.passes import in_flight
from satjax.training import sharding
from tests.helpers import noise, open_source, write

BATCH_SIZE = 5
ROWS = (0, 1, -1, 4, 3, 2)
TILE_SHAPES = ((40, 40), (16, 16), (32, 20), (12, 36), (32, 32), (24, 24), (150, 150))


@pytest.fixture(params=["crops", "classes", "masks"])
def source(request, tmp_path):
    """Tiles smaller and larger than a row, with each type of label."""
    for index, shape in enumerate(TILE_SHAPES):
        directory = f"class{index % 3}" if request.param == "classes" else "images"
        origin = (500_000 + 100 * index, 10_000)
        write(tmp_path / f"{directory}/{index}.tif", noise(*shape, 5, index), origin=origin)
        if request.param == "masks":
            write(tmp_path / f"masks/{index}.tif", noise(*shape, 1, index) % 3, origin=origin)
    source = open_source(tmp_path, min_valid=0.25 if request.param == "crops" else None)
    if request.param == "masks":
        layers = Labelling().layers(source.path, source.rasters, None)
        masks = Labelling().masks([(source.path, source.rasters, layers)], None)
        return Source(source.path, source.names, JitterSampler(source.rasters, masks, 16, Jitter(0.5, 2)), masks=masks)
    return source.labelled(None, False) if request.param == "classes" else source


@pytest.fixture
def loader(tmp_path):
    """Reads 20 files in order."""
    for index in range(20):
        write(tmp_path / f"{index:02}.tif", noise(130, 130, 5, index), compress="deflate")
    source = Source.open(str(tmp_path), Options(tuple("abcde")), 130, None)
    return Loader(source, 4, (0, 1, 2, 3), Ground(0.2), None, 3)


def get_address(array):
    return array.ctypes.data


def list_pipeline_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("satjax-")}


def build_expected_batch(loader, first_sample, stop):
    """Reads one batch serially, into new memory."""
    batch = loader.empty()
    for row, offset in enumerate(loader.rows):
        if offset < 0 or first_sample + offset >= stop:
            continue
        crop = loader.source.create_requests(loader.seed)[first_sample + offset]()
        height, width = crop.valid.shape
        batch.pixels[row, :height, :width] = crop.pixels
        batch.valid[row, :height, :width] = crop.valid
        batch.side[row] = crop.span or height
        batch.width[row] = crop.span or width
        batch.gsd[row] = loader.ground.relative(crop.raster.mean_gsd) * crop.shrink
        batch.number[row] = first_sample + offset
        batch.weight[row] = 1
        if loader.source.masks:
            batch.mask[row, :height, :width] = crop.mask
        if loader.source.labels:
            batch.label[row, loader.source.labels.of[crop.raster.header.path]] = True
    return batch


def test_pool_reuses_a_buffer_only_after_its_last_view_is_dropped():
    pool = BufferPool((4, 8), np.dtype(np.uint16))
    array = pool.acquire_array()
    address = get_address(array)
    view = memoryview(array[1:].T.view(np.int16))
    del array
    other_array = pool.acquire_array()
    assert get_address(other_array) != address
    del view
    assert get_address(pool.acquire_array()) == address


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_reused_buffers_equal_new_batches(source, threads):
    loader = Loader(source, BATCH_SIZE, ROWS, Ground(0.2), 7, threads)
    first_samples = range(10, 107, BATCH_SIZE)
    addresses = set()
    for first_sample, batch in zip(first_samples, loader.batches(10, 107), strict=True):
        expected = build_expected_batch(loader, first_sample, 107)
        jax.tree.map(lambda *arrays: np.testing.assert_array_equal(*arrays, strict=True), batch, expected)
        addresses.add(get_address(batch.pixels))
    assert len(addresses) < len(first_samples) // 2


@pytest.mark.parametrize("on_device", [False, True])
def test_retained_batches_are_never_overwritten(loader, on_device):
    """On the CPU backend, the device arrays alias the loader's buffers."""
    batches = loader.batches(0, 80)
    if on_device:
        batches = sharding.prefetch_to_devices(batches, sharding.make_mesh(jax.devices()[:1]))
    retained = {index: batch.pixels for index, batch in enumerate(batches) if index % 3 == 0}
    for index, pixels in retained.items():
        np.testing.assert_array_equal(pixels, build_expected_batch(loader, 4 * index, 80).pixels)


def test_buffers_are_reused_while_computations_are_in_flight(loader):
    addresses = set()

    def record_addresses():
        for batch in loader.batches(0, 400):
            addresses.add(get_address(batch.pixels))
            yield batch

    sum_pixels = jax.jit(lambda batch: batch.pixels.sum((1, 2, 3), np.int32))
    sums = np.concatenate(list(in_flight(sum_pixels, record_addresses(), sharding.make_mesh())))
    assert sums.tolist() == 20 * [noise(130, 130, 5, index).sum() for index in range(20)]
    assert len(addresses) < 25


def test_first_read_error_is_raised_after_the_earlier_batches(loader, tmp_path):
    threads_before = list_pipeline_threads()
    for index in (9, 10, 13):
        (tmp_path / f"{index:02}.tif").unlink()
    batches = sharding.prefetch_to_devices(loader.batches(0, 80), sharding.make_mesh())
    assert [next(batches).number.tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(UserError, match=r"09\.tif"):
        next(batches)
    assert list_pipeline_threads() <= threads_before


def test_closing_joins_all_threads(loader):
    threads_before = list_pipeline_threads()
    host_batches = loader.batches(0, 2**32)
    batches = sharding.prefetch_to_devices(host_batches, sharding.make_mesh())
    next(batches)
    assert list_pipeline_threads() - threads_before
    batches.close()
    assert list_pipeline_threads() <= threads_before


def test_only_the_transfer_runs_off_the_calling_thread(loader):
    transfer_threads = set()

    def record_threads():
        for batch in loader.batches(0, 20):
            transfer_threads.add(threading.get_ident())
            yield batch

    function_threads = set(in_flight(lambda batch: threading.get_ident(), record_threads(), sharding.make_mesh()))
    assert function_threads == {threading.get_ident()}
    assert transfer_threads.isdisjoint(function_threads)
