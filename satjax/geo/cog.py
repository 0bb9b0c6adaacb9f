"""Keeps a long job's finished blocks safe, and at the end makes Cloud-Optimised GeoTIFFs of them."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint

from satjax import storage
from satjax.errors import RunError, UserError
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.header import reading
from satjax.geo.mosaic import Mosaic
from satjax.geo.pyramid import StoredBlock
from satjax.geo.raster import Raster
from satjax.geo.raster_writer import Layer as Layer
from satjax.geo.raster_writer import write_cog
from satjax.geo.raster_writer import write_tile as write_tile
from satjax.messages import say

SUFFIXES = (".tif", ".tiff")
JOB_TAG = "SATJAX_JOB"
_GDAL_CACHE_BYTES = 2**26


class Block(NamedTuple):
    top: int
    left: int
    layers: list[np.ndarray]  # Each is [bands, height, width].


@dataclasses.dataclass(frozen=True)
class Store:
    """A file for each finished strip, since a GeoTIFF that is being written does not survive a kill."""

    folder: Path

    def has(self, strip: str) -> bool:
        return (self.folder / f"{strip}.npz").exists()

    def keep(self, strip: str, blocks: Sequence[Block], compress: bool = False) -> None:
        arrays: dict[str, Any] = {
            f"{layer_index} {block.top} {block.left} {values.shape[1]} {values.shape[2]}": values
            for block in blocks
            for layer_index, values in enumerate(block.layers)
        }
        with storage.atomic(self.folder / f"{strip}.npz") as partial:
            (np.savez_compressed if compress else np.savez)(partial, **arrays)

    def clear(self) -> None:
        shutil.rmtree(self.folder)

    def write_cogs(
        self, directory: Path, layers: Sequence[Layer], profile: dict[str, Any], thread_count: int = 2
    ) -> None:
        """Write `layers` into a staging `directory`, cast to their dtypes. `profile` is as `placing` gives it."""
        for layer_index, layer in enumerate(layers):
            blocks = list(self._list_blocks(layer_index))
            write_cog(layer._replace(path=directory / layer.path.name), blocks, profile, thread_count)

    def _list_blocks(self, layer_index: int) -> Iterator[StoredBlock]:
        for strip_path in self.folder.glob("[!.]*.npz"):
            with np.load(strip_path) as arrays:
                for name in arrays:
                    block_layer_index, top, left, height, width = map(int, name.split())
                    if block_layer_index == layer_index:
                        yield StoredBlock(top, left, height, width, functools.partial(_read_array, strip_path, name))


def _read_array(path: Path, name: str) -> np.ndarray:
    with np.load(path) as arrays:
        return arrays[name]


@contextlib.contextmanager
def resumable(out: Path, job: str) -> Iterator[Store]:
    """Yield a store beside `out`, with what an earlier start of the same `job` finished.

    The store outlives only an interruption or a fault of the machine, after which the same command can use it.
    """
    scratch_directory = out.with_name(f".{out.name}.satjax-unfinished")
    store = Store(scratch_directory / job)
    # GDAL's cache would otherwise grow to a twentieth of all memory.
    with (
        rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES),
        storage.needing_space(out.parent),
        storage.lock_scratch_directory(scratch_directory, out, "--out"),
    ):
        for job_directory in set(scratch_directory.glob("*/")) - {store.folder}:
            say(f"Starting {out} again, since an input or an option has changed.")
            shutil.rmtree(job_directory)
        if store.folder.exists():
            say(f"Going on with {out} where it stopped.")
        store.folder.mkdir(exist_ok=True)
        storage.remove_partial_files(store.folder)
        try:
            yield store
        except UserError as error:
            if not isinstance(error, RunError) or not any(path.is_file() for path in store.folder.rglob("*")):
                shutil.rmtree(store.folder, ignore_errors=True)
            raise
        shutil.rmtree(store.folder, ignore_errors=True)


def list_raster_files(path: Path) -> list[Path]:
    """List `path` and the sidecar files that GDAL would read with it, whether or not they exist."""
    return [path.with_name(path.name + suffix) for suffix in ("", ".aux.xml", ".ovr", ".msk", ".msk.ovr")]


def identities(rasters: Sequence[Raster]) -> list[object]:
    """They change whenever the pixels that are read may have."""
    return [(raster.header, raster.naming, raster.given_nodata, raster.bands, raster.conversion) for raster in rasters]


def job_of(path: Path) -> str | None:
    """The job that wrote this file, if one of ours did."""
    with contextlib.suppress(UserError), reading(str(path)), rasterio.open(path) as file:
        return file.tags().get(JOB_TAG)
    return None


def without_results(rasters: list[Raster], out: Path) -> list[Raster]:
    """An output may lie in the input's folder."""
    start = str(out.resolve())
    return [r for r in rasters if not (r.header.path.startswith(start) and job_of(Path(r.header.path)))] or rasters


def paths_for(rasters: Sequence[Raster], out: Path) -> list[Path]:
    """`out` itself if it names a GeoTIFF, or else a file in it for each raster. None may be an input."""
    inputs = [Path(split_subdataset(raster.header.path)[1]) for raster in rasters]
    root = Path(os.path.commonpath([each.parent for each in inputs]))
    paths = (
        [out] if out.suffix.lower() in SUFFIXES else [(out / x.relative_to(root)).with_suffix(".tif") for x in inputs]
    )
    if len(set(paths)) < len(paths):
        raise UserError(f"Two inputs differ only in their suffix, so their results in {out} would have one name.")
    refuse_inputs(paths, rasters)
    return paths


def refuse_inputs(paths: Sequence[Path], rasters: Sequence[Raster]) -> None:
    taken = {path.resolve() for path in paths if path.exists()}
    headers = (raster.header for raster in rasters)
    names = (name for header in headers for name in (split_subdataset(header.path)[1], *header.dependencies))
    files = (Path(name).resolve() for name in names)
    if taken and (both := next((file for file in files if file in taken or not taken.isdisjoint(file.parents)), None)):
        raise UserError(f"The result would replace {both}, which is an input. Choose another --out.")


def with_validity(pixels: np.ndarray, valid: np.ndarray, layer: Layer) -> np.ndarray:
    """Pixels [bands, height, width] as a block of the layer."""
    if layer.nodata is None:
        return np.concatenate([pixels * valid, valid[None].astype(pixels.dtype)])
    return np.where(valid, pixels, np.array(layer.nodata, pixels.dtype))


def placing(mosaic: Mosaic, cell: tuple[float, float]) -> dict[str, Any]:
    """The size and georeferencing of a raster whose pixels are `cell` rows and columns of the mosaic's."""
    height, width = (int(np.ceil(side / step - 1e-9)) for side, step in zip(mosaic.shape, cell, strict=True))
    found: dict[str, Any] = {"height": height, "width": width}
    header, coarser = mosaic.rasters[0].header, rasterio.Affine.scale(*cell[::-1])
    if mosaic.place:
        found |= {"transform": mosaic.place.grid @ coarser, "crs": mosaic.place.crs or None}
    if found.get("crs") or mosaic.rasters[0].reader:
        return found
    with reading(header.path), rasterio.open(header.gdal_name) as file:
        points, crs = file.gcps
        if points and not mosaic.place:
            moved = [GroundControlPoint(p.row / cell[0], p.col / cell[1], p.x, p.y, p.z) for p in points]
            return found | {"crs": crs, "gcps": moved}
        if not mosaic.place and not file.transform.is_identity:
            upright = (
                rasterio.Affine(1, 0, 0, 0, -1, file.height) if header.layout.south_up else rasterio.Affine.identity()
            )
            found["transform"] = file.transform @ upright @ coarser
        if rpcs := file.rpcs:  # They count from the first pixel's centre.
            rpcs.line_off, rpcs.line_scale = (rpcs.line_off + 0.5) / cell[0] - 0.5, rpcs.line_scale / cell[0]
            rpcs.samp_off, rpcs.samp_scale = (rpcs.samp_off + 0.5) / cell[1] - 0.5, rpcs.samp_scale / cell[1]
        return found | {"crs": file.crs, "rpcs": rpcs}
