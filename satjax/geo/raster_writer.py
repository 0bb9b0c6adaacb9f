"""Writes GeoTIFFs so that no failed write goes unnoticed: GDAL works only in memory, and Python writes the files."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp, Resampling

from satjax import storage
from satjax.geo.band_info import BandInfo, write_band_info
from satjax.geo.cog_format import get_predictor, write_cog_file
from satjax.geo.places import Place
from satjax.geo.pyramid import PyramidEncoder, Spool, StoredBlock

_MAX_TILE_BYTES = 2**24
_COLOR_NAMES = ("red", "green", "blue")


class Layer(NamedTuple):
    """One output file. Without a `nodata` value it has a mask, which its blocks carry as one more band."""

    path: Path
    dtype: str
    nodata: float | None
    bands: Sequence[BandInfo]
    classes: Mapping[int, tuple[str, str]] | None = None  # Each code's name and colour.
    tags: Mapping[str, str] | None = None
    overviews: str = "nearest"  # It keeps codes what they are. The mode would take longer than all the rest.


class EncodedRaster(NamedTuple):
    """The content of a GeoTIFF, and of its .aux.xml file, which is empty if it needs none."""

    tiff: bytes
    sidecar: bytes


def write_tile(layer: Layer, block: np.ndarray, georeference: Place) -> None:
    """Write `block` [bands, height, width] as a plain GeoTIFF at `georeference`."""
    profile = {
        "height": block.shape[1],
        "width": block.shape[2],
        "crs": georeference.crs,
        "transform": georeference.grid,
    }
    profile |= {"compress": "deflate", "zlevel": 4, "predictor": get_predictor(layer.dtype, bool(layer.classes))}
    with _open_memory_files() as (tiff_file, sidecar_file):
        with _create_dataset(tiff_file.name, layer, profile) as dataset:
            dataset.write(block[: dataset.count])
            if layer.nodata is None:
                dataset.write_mask(block[-1] > 0)
        _write_sidecar(layer.path, _add_class_names(bytes(sidecar_file.getbuffer()), layer))
        with storage.atomic(layer.path) as partial:
            partial.write_bytes(tiff_file.getbuffer())


def write_cog(layer: Layer, blocks: Sequence[StoredBlock], profile: dict[str, Any], thread_count: int) -> None:
    """Write `blocks` as a COG, to a staged `layer.path`. `profile` has its size and georeferencing."""
    template = create_cog_template(layer, profile)
    is_categorical = any(band.categorical for band in layer.bands)
    with tempfile.TemporaryFile(dir=layer.path.parent) as spool_file:
        encoder = PyramidEncoder(
            Spool(spool_file),
            layer.dtype,
            len(layer.bands),
            layer.nodata,
            _choose_tile_size(layer),
            get_predictor(layer.dtype, bool(layer.classes)),
            Resampling.nearest if is_categorical else Resampling[layer.overviews],
            thread_count,
        )
        levels = encoder.encode_levels(blocks, profile["height"], profile["width"])
        write_cog_file(layer.path, template.tiff, levels, encoder.encode_empty_tile(), encoder.spool.read)
    _write_sidecar(layer.path, template.sidecar)


def create_cog_template(layer: Layer, profile: dict[str, Any]) -> EncodedRaster:
    """Return a COG of one pixel, in which GDAL has encoded the metadata of `layer` and of `profile`."""
    options = {"blocksize": _choose_tile_size(layer), "compress": "deflate", "sparse_ok": True, "bigtiff": "no"}
    with _open_memory_files() as (source_file, _), _open_memory_files() as (tiff_file, sidecar_file):
        with _create_dataset(source_file.name, layer, profile | {"height": 1, "width": 1}):
            pass
        predictor = "no" if layer.classes else "yes"
        rasterio.shutil.copy(source_file.name, tiff_file.name, driver="COG", predictor=predictor, **options)
        return EncodedRaster(bytes(tiff_file.getbuffer()), _add_class_names(bytes(sidecar_file.getbuffer()), layer))


def _choose_tile_size(layer: Layer) -> int:
    pixel_bytes = len(layer.bands) * np.dtype(layer.dtype).itemsize
    return next((size for size in (512, 256) if pixel_bytes * size**2 <= _MAX_TILE_BYTES), 128)


@contextlib.contextmanager
def _open_memory_files() -> Iterator[tuple[rasterio.MemoryFile, rasterio.MemoryFile]]:
    """Yield a file for a GeoTIFF, and the sidecar in which GDAL puts a CRS that GeoTIFF keys cannot express."""
    directory_name = uuid.uuid4().hex
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, GDAL_PAM_ENABLED=True),
        rasterio.MemoryFile(dirname=directory_name, filename="raster.tif") as tiff_file,
        rasterio.MemoryFile(dirname=directory_name, filename="raster.tif.aux.xml") as sidecar_file,
    ):
        yield tiff_file, sidecar_file


@contextlib.contextmanager
def _create_dataset(name: str, layer: Layer, profile: dict[str, Any]) -> Iterator[Any]:
    options = {"count": len(layer.bands), "dtype": layer.dtype, "nodata": layer.nodata, "photometric": "minisblack"}
    with rasterio.open(name, "w", "GTiff", **options, **profile) as dataset:
        write_band_info(dataset, layer.bands)
        names = [band.name for band in layer.bands]
        if set(_COLOR_NAMES) <= set(names):
            dataset.colorinterp = [ColorInterp[name if name in _COLOR_NAMES else "undefined"] for name in names]
        dataset.update_tags(**layer.tags or {})
        if layer.classes:
            dataset.update_tags(1, **{f"CLASS_{code}": name for code, (name, _) in layer.classes.items()})
        if layer.classes and np.dtype(layer.dtype).kind == "u":
            colormap = {code: tuple(bytes.fromhex(color[1:])) for code, (_, color) in layer.classes.items()}
            dataset.write_colormap(1, colormap)
        yield dataset


def _add_class_names(sidecar: bytes, layer: Layer) -> bytes:
    """Add category names, which QGIS shows in its legend, to `sidecar`. GDAL reads them from nowhere else."""
    if not layer.classes or np.dtype(layer.dtype).kind != "u":
        return sidecar
    root = ElementTree.fromstring(sidecar or b"<PAMDataset/>")
    names = ElementTree.SubElement(ElementTree.SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
    for code in range(max(layer.classes) + 1):
        ElementTree.SubElement(names, "Category").text = layer.classes.get(code, ("",))[0]
    return ElementTree.tostring(root, "unicode").encode()


def _write_sidecar(raster_path: Path, sidecar: bytes) -> None:
    if sidecar:
        with storage.atomic(raster_path.with_name(f"{raster_path.name}.aux.xml")) as partial:
            partial.write_bytes(sidecar)
