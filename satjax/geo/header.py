"""What a raster file says of itself, before the user's options are applied."""

import contextlib
import dataclasses
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import rasterio
from rasterio.crs import CRS
from rasterio.enums import Interleaving, MaskFlags

from satjax import storage
from satjax.errors import UserError
from satjax.geo import alpha, products
from satjax.geo.band_info import BandInfo, read_band_info
from satjax.geo.control_points import ControlGrid, read_control_grid
from satjax.geo.dataset_paths import FileVersion, find_sidecars, get_file_version, list_files, split_subdataset
from satjax.geo.gsd import ground_gsd
from satjax.geo.orientation import SOUTH_UP, UPRIGHT, orient_shape, read_exif_orientation
from satjax.geo.places import Place, read_place
from satjax.geo.variables import create_variables_vrt
from satjax.messages import first_line

# Plain images are ordinary input here. `catch_warnings` around each open would not be thread-safe.
warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
GSD_TAG, NODATA_TAG = "SATJAX_GSD", "SATJAX_NODATA"  # They hold --gsd and --nodata=none in a piece of a split.
SOURCE_TAG, SOURCE_DIGEST_TAG = "SATJAX_SOURCE", "SATJAX_SOURCE_DIGEST"  # Of the raster that a piece was cut from.
_CHECKED_BYTES = 2**14
_READ_DTYPES = {"complex_int16": "complex64", "float16": "float32"}


class Layout(NamedTuple):
    """The part of a header that the files of one product share. Tuples have one entry a stored band."""

    dtype: str
    bands: tuple[BandInfo, ...]  # Named by the file's band descriptions, as they are written.
    colours: tuple[str, ...]
    nodata: tuple[float | None, ...]  # NaN is left out, since it is always invalid.
    declares_nodata: bool
    has_mask: bool
    self_contained: bool  # A GeoTIFF without sidecar files.
    alpha: int | None = None  # A band that is tagged alpha and behaves like transparency.
    alpha_class: str | None = None  # What the file's own values suggest, as in `geo.alpha`.
    south_up: bool = False
    exif_orientation: int = UPRIGHT  # Of a file without georeferencing, which would refer to the stored pixels.
    is_half_float: bool = False  # It is read as float32, and cannot hold a nodata value such as -9999 exactly.

    @property
    def orientation(self) -> int:
        """The EXIF code that turns stored pixels into those that are read."""
        return SOUTH_UP if self.south_up else self.exif_orientation


class Header(NamedTuple):
    path: str
    stamp: FileVersion
    checksum: int  # Of a few kilobytes, enough to tell a replaced file from a copied one.
    height: int  # As the pixels are read, after `layout.orientation`.
    width: int
    gsd: tuple[float, float] | None  # Ground metres of a column step and of a row step.
    layout: Layout
    place: Place | None = None
    dependencies: tuple[str, ...] = ()  # What it is read from beside its file and sidecars, such as a VRT's sources.
    variables_vrt: str | None = None  # For a container with a variable for each band.
    control_grid: ControlGrid | None = None  # For a file with GCPs or RPCs in place of a transform.

    @property
    def gdal_name(self) -> str:
        """What to give GDAL to open the raster."""
        return self.variables_vrt or self.path


def _find_dependencies(path: str, dataset: rasterio.DatasetReader) -> list[str]:
    """Returns the files that GDAL lists for `dataset`, other than its main file and sidecars, through nested VRTs."""
    main_file = split_subdataset(path)[1]
    files = [split_subdataset(name)[1] for name in dataset.files]
    if files == [main_file]:
        return []
    excluded_files, dependencies = {main_file, *find_sidecars(main_file)}, []
    for file in files:
        if file not in excluded_files and Path(file).exists():
            dependencies.append(file)
            if file.lower().endswith(".vrt"):
                with rasterio.open(file) as source:
                    dependencies += _find_dependencies(file, source)
    return list(dict.fromkeys(dependencies))


@contextlib.contextmanager
def reading(path: str, **gdal_options: str) -> Iterator[None]:
    """Sets GDAL's options, and turns its failures into a message that names the file."""
    try:
        # Otherwise a truncated JPEG or PNG reads as wrong pixels, with no error.
        with rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING="TRUE", GDAL_PNG_WHOLE_IMAGE_OPTIM="NO", **gdal_options):
            yield
    except rasterio.errors.RasterioError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"Cannot read {path}: {cause} If it is truncated or damaged, replace or remove it.") from error


def read_header(path: str) -> Header:
    """Reads the metadata of the GDAL dataset `path`. Its alpha band is judged by this file alone."""
    version = get_file_version(path)
    with reading(path), contextlib.ExitStack() as stack:
        dataset = stack.enter_context(rasterio.open(path))
        dependencies = (*_find_dependencies(path, dataset), *products.find_metadata_files(path))
        dependencies += _check_piece_source(path, dataset.tags())
        variables_vrt = None if dataset.count else create_variables_vrt(dataset)
        dataset = stack.enter_context(rasterio.open(variables_vrt)) if variables_vrt else dataset
        if len(set(dataset.dtypes)) > 1:
            raise UserError(f"{path} mixes the types {', '.join(dataset.dtypes)}. Convert its bands to one type.")
        if dataset.driver == "GTiff" and _pixels_end(dataset) > version[0]:
            raise UserError(f"{path} is truncated: its pixels run past its {version[0]:,} bytes. Copy it again.")
        layout, georeferencing = _read_layout(path, dataset), _read_georeferencing(path, dataset)
        return Header(
            path,
            get_file_version(path, dependencies) if dependencies else version,
            _compute_checksum(split_subdataset(path)[1]),
            *orient_shape(dataset.shape, layout.orientation),
            ground_gsd(georeferencing) or _read_gsd_tag(dataset),
            layout,
            read_place(georeferencing, layout.south_up),
            dependencies,
            variables_vrt,
            read_control_grid(georeferencing, layout.south_up),
        )


def compute_source_digest(header: Header) -> str:
    """Returns a digest of what a VRT piece copies from its source's `header`. The pixels may change freely."""
    layout, grid = header.layout, header.place and [f"{value:.9g}" for value in header.place.grid[:6]]
    encodings = [(band.name, band.unit, band.scale, band.offset) for band in layout.bands]
    shape = header.height, header.width
    return storage.digest(layout.dtype, encodings, layout.nodata, layout.has_mask, layout.orientation, shape, grid)


def _check_piece_source(path: str, tags: dict[str, str]) -> tuple[str, ...]:
    """Refuses a piece of a split that no longer describes its source. Returns that file, if `path` is a piece."""
    if SOURCE_TAG not in tags:
        return ()
    prefix, relative_file, suffix = split_subdataset(tags[SOURCE_TAG])
    file = os.path.normpath(Path(path).resolve().parent / relative_file)
    if compute_source_digest(read_header(f"{prefix}{file}{suffix}")) != tags[SOURCE_DIGEST_TAG]:
        raise UserError(
            f"{path} was cut from {file}, whose bands, type or grid have changed since. Run satjax split --overwrite."
        )
    return (file,)


def _read_layout(path: str, dataset: rasterio.DatasetReader) -> Layout:
    flags, transform, dtype = set(dataset.mask_flag_enums[0]), dataset.transform, dataset.dtypes[0]
    bands, nodata_values = read_band_info(dataset), dataset.nodatavals
    if (
        dataset.dtypes == ("uint16",)
        and not bands[0].is_declared
        and (encoding := products.read_product_encoding(path))
    ):
        bands = (dataclasses.replace(bands[0], **encoding._asdict()),)
        nodata_values = (products.PRODUCT_NODATA if dataset.nodata is None else dataset.nodata,)
    nodata = tuple(None if value is None or math.isnan(value) else value for value in nodata_values)
    # GDAL before 3.11 presents half floats as float32.
    is_half_float = dtype == "float16" or (
        dtype == "float32" and dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "16"
    )
    colours, alpha_class = tuple(colour.name for colour in dataset.colorinterp), alpha.classify_alpha_band(dataset)
    is_georeferenced = not transform.is_identity or dataset.gcps[0] or dataset.rpcs
    return Layout(
        dtype=_READ_DTYPES.get(dtype, dtype),
        bands=bands,
        colours=colours,
        nodata=nodata,
        declares_nodata=any(value is not None for value in nodata_values) or NODATA_TAG in dataset.tags(),
        has_mask=MaskFlags.alpha not in flags and flags not in ({MaskFlags.all_valid}, {MaskFlags.nodata}),
        self_contained=dataset.driver == "GTiff" and len(dataset.files) == 1,
        alpha=colours.index("alpha") if alpha_class and alpha.is_transparency(alpha_class, {alpha_class}) else None,
        alpha_class=alpha_class,
        south_up=transform.e > 0 and transform.b == transform.d == 0 and not transform.is_identity,
        exif_orientation=UPRIGHT if is_georeferenced else read_exif_orientation(dataset),
        is_half_float=is_half_float,
    )


def _read_gsd_tag(dataset: rasterio.DatasetReader) -> tuple[float, float] | None:
    steps = dataset.tags().get(GSD_TAG, "").split()
    return (float(steps[0]), float(steps[1])) if steps else None


def _read_georeferencing(path: str, dataset: rasterio.DatasetReader) -> Any:
    """Returns `dataset`, or its georeferencing with the CRS of the .prj beside its world file, which GDAL ignores."""
    if dataset.crs or dataset.transform.is_identity:
        return dataset
    prj_file = next((file for file in find_sidecars(path) if file.lower().endswith(".prj")), None)
    if not prj_file:
        return dataset
    try:
        crs = CRS.from_user_input(Path(prj_file).read_text(encoding="utf-8-sig").strip(), morph_from_esri_dialect=True)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the CRS in {prj_file} ({first_line(error)}). Save it as UTF-8 WKT.") from error
    properties = {name: getattr(dataset, name) for name in ("transform", "height", "width", "shape", "gcps", "rpcs")}
    return SimpleNamespace(crs=crs, **properties)


def _compute_checksum(main_file: str) -> int:
    """Of the middle of `main_file`, or for a directory such as a Zarr store of its largest file."""
    file = max(map(Path, list_files(main_file)), key=lambda file: file.stat().st_size)
    with file.open("rb") as stream:
        stream.seek(max(stream.seek(0, 2) - _CHECKED_BYTES, 0) // 2)
        return zlib.crc32(stream.read(_CHECKED_BYTES))


def _pixels_end(dataset: rasterio.DatasetReader) -> int:
    """Where a TIFF's last block ends. An interrupted copy keeps a sound header, and fails only days later."""
    block_height, block_width = dataset.block_shapes[0]
    block = f"{(dataset.width - 1) // block_width}_{(dataset.height - 1) // block_height}"
    band = dataset.count if dataset.interleaving == Interleaving.band else 1
    return sum(int(dataset.get_tag_item(f"BLOCK_{part}_{block}", "TIFF", band) or 0) for part in ("OFFSET", "SIZE"))


def memory_layout(dtype: str, bands: list[dict[str, Any]], has_mask: bool) -> Layout:
    """Of pixels that are not in a file of their own. Each of `bands` has `BandInfo`'s keys, `colour` or `nodata`."""
    return Layout(
        dtype=dtype,
        bands=tuple(map(BandInfo.from_dict, bands)),
        colours=tuple(band.get("colour", "undefined") for band in bands),
        nodata=tuple(band.get("nodata") for band in bands),
        declares_nodata=False,
        has_mask=has_mask,
        self_contained=True,
    )
