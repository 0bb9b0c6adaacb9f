"""Runs a model over whole images or windows, on all devices."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from satjax.data.batches import Loader
from satjax.data.source import Source
from satjax.data.types import Batch, Ground
from satjax.data.windows import WindowSampler
from satjax.errors import UserError
from satjax.geo.raster import Options
from satjax.messages import progress
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_tuning import enable_kernels, tune_kernels
from satjax.threads import usable_cores
from satjax.tracing import Trace
from satjax.training import allocator, hardware, sharding
from satjax.weights.pretrained import Pretrained

Named = dict[str, Array]
_MIN_PIXELS_FOR_KERNELS = 2**20  # In one device's batch. For a few images, the check takes longer than the job.
_BATCHES_IN_FLIGHT = 2
_MOST_SAMPLES_A_DEVICE = 64


def model_options(given: Options, weights: Pretrained) -> Options:
    """With the nodata value of the model's own training, unless another is given."""
    if given.nodata is None and weights.description:
        training_options = Options.parse(None, None, weights.description["nodata"], given.prefix)
        return dataclasses.replace(given, nodata=training_options.nodata)
    return given


def open_images(
    path: str, weights: Pretrained, given: Options, size: int, use_bands: tuple[str, ...] | None = None
) -> Source:
    """Whole images, read as the model's own were. They travel at no more than `size` pixels a side."""
    return Source.open(path, model_options(given, weights), size, None, use_bands, reading=weights.description)


def in_flight(
    function: Callable[[Batch], Any], batches: Iterable[Batch], mesh: jax.sharding.Mesh
) -> Generator[Any, None, None]:
    """The function's results on the host. The devices get the next batches before each is fetched.

    `batches` is iterated on a background thread. `function` runs on the calling thread, so it may use collectives.
    """
    pending: collections.deque[Any] = collections.deque()
    sweeper = allocator.Sweeper(jax.block_until_ready)
    with contextlib.closing(sharding.prefetch_to_devices(batches, mesh)) as device_batches:
        for batch in device_batches:
            pending.append(function(batch))
            if len(pending) > _BATCHES_IN_FLIGHT:
                sweeper.sweep_after(pending[0])
                yield jax.device_get(pending.popleft())
    yield from map(jax.device_get, pending)


def usual_batch_size(side: int) -> int:
    """For samples of this many pixels a side. A CPU gains nothing from batches that leave its caches."""
    pixels = 2**18 if jax.default_backend() == "cpu" else 2**21
    return jax.local_device_count() * min(max(pixels // side**2, 1), _MOST_SAMPLES_A_DEVICE)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One run of `function` over a source's samples, in order. Every process gets all the results."""

    function: Callable[[Batch], Named]
    source: Source
    ground: Ground
    mesh: jax.sharding.Mesh
    batch_size: int
    threads: int

    def batches(self, count: int | None = None) -> Generator[Named, None, None]:
        """The function's results for the first `count` samples, or all, on the host."""
        size, count = self.batch_size, count or len(self.source.sampler)
        rows = sharding.Rows(size, size, self.mesh.size).local_samples(self.mesh)
        batches = Loader(self.source, size, rows, self.ground, None, self.threads).batches(0, count)
        with contextlib.closing(in_flight(self.function, batches, self.mesh)) as results:
            yield from progress(results, total=-(-count // size), desc="Running", unit=" batches", delay=2, leave=False)

    def samples(self) -> Iterator[dict[str, Any]]:
        """Each sample's row of the results. Refuses any that is not finite."""
        sampler = self.source.sampler
        with contextlib.closing(self.batches()) as results:
            rows = ({name: x[row] for name, x in part.items()} for part in results for row in range(self.batch_size))
            for slot, sample in enumerate(itertools.islice(rows, len(sampler))):
                if not all(np.isfinite(values).all() for values in sample.values()):
                    raster = sampler.raster_of(slot) if isinstance(sampler, WindowSampler) else sampler.rasters[slot]
                    raise UserError(
                        f"The model's result for {raster.header.path} is not finite. "
                        "Look at its values with satjax inspect."
                    )
                yield sample

    def stacked(self, name: str) -> np.ndarray:
        return np.stack([own[name] for own in self.samples()])


@dataclasses.dataclass(frozen=True)
class Runner:
    compute: Compute
    batch_size: int
    threads: int | None = None
    tunes_kernels: bool = False  # A training run has selected its kernels already, together with its other processes.

    @classmethod
    def local(cls, precision: str, batch_size: int, kernels: str = "auto") -> "Runner":
        """On all of this machine's devices."""
        if batch_size < 1:
            raise UserError(f"--batch-size is {batch_size}. It must be above 0.")
        hardware.keep_compiled_programs()
        compute = enable_kernels(Compute.for_mesh(sharding.make_mesh(jax.local_devices()), precision), kernels)
        return cls(compute, batch_size, tunes_kernels=True)

    @property
    def mesh(self) -> jax.sharding.Mesh:
        assert self.compute.mesh is not None
        return self.compute.mesh

    def jit(self, function: Callable[[Any, Batch], Named]) -> Callable[[Any, Batch], Named]:
        whole = sharding.replicated(self.mesh)
        jitted = jax.jit(function, out_shardings=whole, compiler_options=self.compute.compiler_options)
        if not (self.tunes_kernels and self.compute.kernels):
            return jitted
        checked_shapes = set()

        def run_with_kernels(weights: Any, batch: Batch) -> Named:
            if batch.pixels.shape not in checked_shapes:
                checked_shapes.add(batch.pixels.shape)
                self.select_kernels(function, weights, batch)
            return jitted(weights, batch)

        return run_with_kernels

    def select_kernels(self, function: Callable[[Any, Batch], Named], weights: Any, batch: Batch) -> None:
        """Checks the kernels that `function` could use. This must precede its first trace with these shapes."""
        if self.tunes_kernels and math.prod(batch.valid.shape) >= _MIN_PIXELS_FOR_KERNELS * self.mesh.size:
            # A new lambda for each trace, since JAX would otherwise reuse one that precedes the selection.
            tune_kernels(
                self.compute.kernels, lambda: jax.eval_shape(lambda *args: function(*args), weights, batch), False
            )

    def place(self, weights: Any) -> Any:
        return jax.device_put(weights, sharding.replicated(self.mesh))

    def bound(self, function: Callable[[Any, Batch], Named], weights: Any) -> Callable[[Batch], Named]:
        """For weights that stay as they are. Whatever depends on them alone is computed once for each batch shape."""

        @functools.cache
        def programs(shapes: Batch) -> tuple[Any, Any]:
            self.select_kernels(function, weights, shapes)
            trace = Trace.of(function, weights, shapes)
            return jax.jit(trace.prepare, out_shardings=sharding.replicated(self.mesh)), self.jit(trace.finish)

        @functools.lru_cache(maxsize=2)  # Each holds a copy of the weights.
        def prepared(shapes: Batch) -> Any:
            return programs(shapes)[0](weights)

        def call(batch: Batch) -> Named:
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
            return programs(shapes)[1](prepared(shapes), batch)

        return call

    def over(self, source: Source, ground: Ground, function: Callable[..., Named], *first: Any) -> Pass:
        """`function` gets `first`, and then each batch."""
        threads = self.threads or usable_cores()
        return Pass(functools.partial(function, *first), source, ground, self.mesh, self.batch_size, threads)
