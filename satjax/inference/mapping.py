"""Maps of classes or of features, in memory or as files."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax import __version__, storage
from satjax.data.types import Batch, blank_batch
from satjax.errors import UserError
from satjax.geo import cog
from satjax.geo.band_info import BandInfo
from satjax.geo.legend import distinct_colour
from satjax.geo.mosaic import Mosaic
from satjax.geo.raster_writer import Layer, create_cog_template
from satjax.inference.network import Network
from satjax.inference.passes import Named, in_flight
from satjax.inference.sliding import Slider, Sliding, Window

_MOST_BYTES_IN_MEMORY = 2**32
_NO_PERCENT = 255


def probabilities_of(path: Path) -> Path:
    return path.with_suffix(f".probabilities{path.suffix}")


class Classes(NamedTuple):
    """Turns blended logits into the user's codes, and perhaps into probabilities."""

    codes: tuple[int, ...]
    multi_label: bool
    probabilities: bool
    in_percent: bool = True  # As files hold them.

    @classmethod
    def of(cls, network: Network, probabilities: bool) -> "Classes":
        codes = tuple(each["code"] for each in network.description["classes"])
        return cls(codes, network.description.get("multi_label", False), probabilities)

    @property
    def storage(self) -> tuple[str, int]:
        """The smallest type for the codes, and a nodata value that is none of them."""
        codes = (0, 1) if self.multi_label else self.codes
        for dtype in ("uint8", "uint16", "int32"):
            limits = np.iinfo(dtype)
            free = [value for value in (limits.max, limits.min) if value not in codes]
            if free and limits.min <= min(codes) and max(codes) <= limits.max:
                return dtype, free[0]
        raise UserError("The class codes leave no room for a nodata value in 32 bits.")

    def __call__(self, logits: Array, valid: Array) -> list[Array]:
        dtype, nodata = self.storage
        found = logits > 0 if self.multi_label else jnp.array(self.codes)[logits.argmax(0)][None]
        layers = [jnp.where(valid, found, nodata).astype(dtype)]
        if self.probabilities:
            shares = jax.nn.sigmoid(logits) if self.multi_label else jax.nn.softmax(logits, 0)
            percent = jnp.where(valid, (100 * shares).round(), _NO_PERCENT).astype(jnp.uint8)
            layers.append(percent if self.in_percent else jnp.where(valid, shares, jnp.nan))
        return layers

    def layers(self, network: Network, path: Path) -> list[Layer]:
        legend = {
            each["code"]: (each["name"], each.get("colour") or distinct_colour(number))
            for number, each in enumerate(network.description["classes"])
        }
        bands = [BandInfo(name, categorical=True) for name in (network.classes if self.multi_label else ["class"])]
        codes = Layer(path, *self.storage, bands, classes=None if self.multi_label else legend)
        percent_bands = [BandInfo(name, scale=0.01) for name in network.classes]
        percent = Layer(probabilities_of(path), "uint8", _NO_PERCENT, percent_bands)
        percent = percent if self.in_percent else percent._replace(dtype="float32", nodata=np.nan)
        return [codes, percent] if self.probabilities else [codes]


class Features(NamedTuple):
    width: int

    def __call__(self, features: Array, valid: Array) -> list[Array]:
        return [jnp.where(valid, features, jnp.nan)]

    def layers(self, network: Network, path: Path) -> list[Layer]:
        return [Layer(path, "float32", np.nan, [BandInfo(f"feature_{index}") for index in range(self.width)])]


@dataclasses.dataclass(frozen=True)
class MapJob:
    """`function` gives "map", an array [points, points, channels] for each window of a batch."""

    network: Network
    mosaic: Mosaic
    sliding: Sliding
    function: Callable[[Batch], Named]
    finish: Classes | Features
    relative_gsd: float
    mesh: jax.sharding.Mesh
    batch_size: int
    options: object  # Whatever else changes the result.

    @functools.cached_property
    def identity(self) -> str:
        settings = self.sliding, self.finish, self.relative_gsd, self.options
        return storage.digest(__version__, self.network.identity, cog.identities(self.mosaic.rasters), settings)

    def is_written(self, path: Path) -> bool:
        return all(cog.job_of(layer.path) == self.identity for layer in self.finish.layers(self.network, path))

    def arrays(self) -> list[np.ndarray]:
        """Each layer as [height, width, bands]."""
        slider, layers = self.create_slider(), self.finish.layers(self.network, Path("map.tif"))
        shape = [len(axis.centres) for axis in slider.axes]
        if (
            sum(np.prod(shape) * len(each.bands) * np.dtype(each.dtype).itemsize for each in layers)
            > _MOST_BYTES_IN_MEMORY
        ):
            raise UserError(
                f"A result of {shape[0]:,} x {shape[1]:,} pixels is too large for memory. Give a file as out."
            )
        arrays = [np.full((*shape, len(each.bands)), each.nodata, each.dtype) for each in layers]
        for top, left, values in (block for _, blocks in slider.blocks(slider.strips()) for block in blocks):
            for array, own in zip(arrays, values, strict=True):
                array[top : top + own.shape[1], left : left + own.shape[2]] = own.transpose(1, 2, 0)
        return arrays

    def check_outputs(self, path: Path, overwrite: bool) -> None:
        for output_path in self._list_outputs(path):
            storage.output_file(output_path, overwrite)

    def _list_outputs(self, path: Path) -> list[Path]:
        """List the files that writing the map at `path` replaces or removes, since they would describe another map."""
        layers = self.finish.layers(self.network, path)
        raster_paths = [layer.path for layer in layers]
        if len(layers) == 1 and cog.job_of(probabilities_of(path)):  # Any other file of that name is the user's.
            raster_paths.append(probabilities_of(path))
        paths = [file for raster_path in raster_paths for file in cog.list_raster_files(raster_path)]
        # The class names that a deleted map left behind stay, if they are also those of the new map.
        sidecar_path = path.with_name(f"{path.name}.aux.xml")
        if (
            sidecar_path.is_file()
            and sidecar_path.read_bytes() == create_cog_template(layers[0], self._profile).sidecar
        ):
            paths.remove(sidecar_path)
        return paths

    @functools.cached_property
    def _profile(self) -> dict[str, Any]:
        return cog.placing(self.mosaic, (self.sliding.cell,) * 2)

    def write(self, path: Path, overwrite: bool) -> None:
        slider, identity = self.create_slider(), self.identity
        tags = {cog.JOB_TAG: identity, "TIFFTAG_SOFTWARE": f"satjax {__version__}"}
        if self.network.description.get("synthetic"):
            tags["TIFFTAG_IMAGEDESCRIPTION"] = "From a model that was trained on synthetic demo data"
        layers = [layer._replace(tags=tags) for layer in self.finish.layers(self.network, path)]
        with cog.resumable(path, identity) as store:
            with ThreadPoolExecutor(1) as writer:
                written = writer.submit(lambda: None)
                for strip, blocks in slider.blocks([each for each in slider.strips() if not store.has(each.name)]):
                    if blocks:
                        written.result()
                        written = writer.submit(store.keep, strip.name, blocks, isinstance(self.finish, Classes))
                written.result()
            with storage.publish_outputs(self._list_outputs(path), overwrite) as staging_directory:
                store.write_cogs(staging_directory, layers, self._profile)

    def create_slider(self) -> Slider:
        return Slider(self.mosaic, self.sliding, self._run, self.finish)  # type: ignore[arg-type]

    def _run(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        windows, side, counts = iter(windows), self.sliding.window, list[int]()
        # A small mosaic gets a small batch, but of few sizes, since each is compiled.
        rows = min(self.batch_size, 1 << (self.sliding.count(self.mosaic.shape) - 1).bit_length())
        rows = -(-rows // self.mesh.size) * self.mesh.size

        def batches() -> Iterator[Batch]:
            while own := list(itertools.islice(windows, rows)):
                batch = blank_batch(rows, side, own[0][0].shape[-1], own[0][0].dtype.name)
                batch.gsd[:] = self.relative_gsd
                for row, (pixels, valid) in enumerate(own):
                    with np.errstate(over="ignore"):  # A float64 nodata value may not fit; it is masked.
                        batch.pixels[row, : len(valid), : valid.shape[1]] = pixels
                    batch.valid[row, : len(valid), : valid.shape[1]] = valid
                counts.append(len(own))
                yield batch

        for results in in_flight(self.function, batches(), self.mesh):
            yield from results["map"][: counts.pop(0)]
