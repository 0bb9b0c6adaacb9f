"""Reads windows of a raster, north up, with the mask of valid pixels."""

import collections
import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import rasterio
from rasterio.windows import Window

from satjax.errors import UserError
from satjax.geo.band_info import BandInfo, is_categorical_name
from satjax.geo.bands import Naming, canonical, declared_naming, given_naming, overrules, parse_bands
from satjax.geo.dataset_paths import get_file_version, split_subdataset
from satjax.geo.gdal_reader import GdalReadError, GeoTiffReader, is_dtype_supported
from satjax.geo.header import Header, Layout, read_header, reading
from satjax.geo.orientation import UPRIGHT, get_stored_box, orient_pixels, orient_shape
from satjax.geo.places import Box
from satjax.geo.validity import HALF_FLOAT_PRECISION, compute_valid_mask
from satjax.messages import counted, say

# Parsing the CRS and listing the folder cost more than reading a tile, and the index already has the answers.
_WITHOUT_SIDECARS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_GEOREF_SOURCES": "NONE",
    "GTIFF_DIRECT_IO": "YES",
}
_OPEN_FILES_PER_THREAD = 4
_KEPT_OPEN_FROM_PIXELS = 2048**2

Stored = tuple[np.ndarray, np.ndarray | None]  # Every band [height, width, bands], and the mask if there is one.


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user says about files that do not say it themselves."""

    bands: tuple[str, ...] | None = None
    gsd: float | None = None
    nodata: float | None = None  # NaN states that no ordinary value is nodata.
    prefix: str = "data."  # How the options are spelt in messages: "data." in a config, "--" in a command.
    bands_key: str | None = None  # The option that names bands, where it is not the usual one.
    declarations: tuple[BandInfo, ...] = ()  # The encodings that follow an @ among the bands.

    @classmethod
    def parse(cls, bands: object, gsd: float | None, nodata: object, prefix: str) -> "Options":
        if gsd is not None and not 0 < gsd < math.inf:
            raise UserError(f"{prefix}gsd is {gsd}. Give the ground size of a pixel in metres, above 0.")
        try:
            value = None if nodata is None else float(str(nodata).lower().replace("none", "nan"))
        except ValueError:
            raise UserError(f"{prefix}nodata is {nodata!r}. Give a number, or none.") from None
        given = parse_bands(bands, f"{prefix}bands")  # type: ignore[arg-type]
        declarations = tuple(band for band in given or () if band != BandInfo(band.name))
        return cls(tuple(band.name for band in given) if given else None, gsd, value, prefix, declarations=declarations)


class Conversion(NamedTuple):
    """Turns a file's data bands into `bands` of `dtype`: each value is multiplied by a gain, and a bias is added."""

    dtype: str
    bands: tuple[BandInfo, ...]
    gains: tuple[float, ...]
    biases: tuple[float, ...]

    def convert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        converted = pixels.astype(self.dtype)
        with np.errstate(over="ignore"):  # Only fill values are large enough.
            for band_index, (gain, bias) in enumerate(zip(self.gains, self.biases, strict=True)):
                if (gain, bias) != (1, 0):
                    converted[..., band_index] = converted[..., band_index] * gain + bias
        return converted


@dataclasses.dataclass(slots=True)
class Raster:
    """A file or a part of one, and how to read it. Safe to share between threads."""

    header: Header
    naming: Naming
    gsd: tuple[float, float] | None
    given_nodata: float | None
    reader: Callable[[Header], Stored] | None = None  # Reads it whole, if it is not a file.
    keep_in_memory: bool = False
    corner: tuple[int, int] = (0, 0)  # The row and column at which a part starts in its file.
    declarations: tuple[BandInfo, ...] = ()  # The user's, for bands that declare no encoding.
    conversion: Conversion | None = None  # Set by `harmonize_rasters`.
    categorical_names: Container[str] | None = None  # A model's, which overrule the bands' own flags.
    _whole: "Raster | None" = None
    _kept: Stored | None = None
    _verified_status: tuple[int, int] | None = None  # The file's size and change time when it was last compared.

    @property
    def stored_bands(self) -> tuple[BandInfo, ...]:
        """The data bands as the file and the user describe them, before any conversion."""
        declarations, bands = {band.name: band for band in self.declarations}, []
        categorical_bands = _find_categorical_bands(self.header.layout, self.naming, self.declarations)
        for band_index, name in zip(self.naming.indexes, self.naming.names, strict=True):
            band = dataclasses.replace(self.header.layout.bands[band_index], name=name or "")
            band = dataclasses.replace(band, categorical=band_index in categorical_bands)
            bands.append(band.apply_declaration(declarations[band.name]) if band.name in declarations else band)
        return tuple(bands)

    @property
    def bands(self) -> tuple[BandInfo, ...]:
        """The bands that `read` returns."""
        return self.conversion.bands if self.conversion else self.stored_bands

    @property
    def categorical_indexes(self) -> list[int]:
        """The bands of `read` that must not be interpolated."""
        names = self.categorical_names
        return [
            index
            for index, band in enumerate(self.bands)
            if (band.categorical if names is None else band.name in names)
        ]

    @property
    def dtype(self) -> str:
        """The type that `read` returns."""
        return self.conversion.dtype if self.conversion else self.header.layout.dtype

    @property
    def nodata(self) -> tuple[float | None, ...]:
        """Each stored band's nodata value: the file's, or else the user's."""
        layout = self.header.layout
        return layout.nodata if layout.declares_nodata else (self.given_nodata,) * len(layout.nodata)

    @property
    def mean_gsd(self) -> float | None:
        return math.sqrt(self.gsd[0] * self.gsd[1]) if self.gsd else None

    @property
    def says_what_is_invalid(self) -> bool:
        layout = self.header.layout
        return (
            layout.declares_nodata or layout.has_mask or self.naming.alpha is not None or self.given_nodata is not None
        )

    @property
    def may_have_gaps(self) -> bool:
        return self.says_what_is_invalid or self.header.layout.dtype.startswith("float")

    def read(
        self, top: int, left: int, height: int, width: int, shape: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pixels [height, width, data bands] of type `dtype`, and which are valid [height, width].

        With `shape`, the window is thinned to that many rows and columns.
        """
        stored, valid = self.read_stored(top, left, height, width, shape)
        layout, (indexes, _, alpha_band) = self.header.layout, self.naming
        if self.may_have_gaps or stored.dtype.kind == "c":
            categorical_bands = _find_categorical_bands(layout, self.naming, self.declarations)
            tolerance = HALF_FLOAT_PRECISION * layout.is_half_float
            valid &= compute_valid_mask(stored, self.nodata, indexes, alpha_band, categorical_bands, tolerance)
        pixels = stored if indexes == tuple(range(stored.shape[-1])) else stored[..., indexes]
        return self.conversion.convert_pixels(pixels) if self.conversion else pixels, valid

    def read_stored(
        self, top: int, left: int, height: int, width: int, shape: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every band, and the file's own mask, whatever the values mean."""
        if self._whole:
            return self._whole.read_stored(top + self.corner[0], left + self.corner[1], height, width, shape)
        header, orientation = self.header, self.header.layout.orientation
        box = get_stored_box((top, left, height, width), (header.height, header.width), orientation)
        shape = orient_shape(shape or (height, width), orientation)
        is_whole = self.reader or self.keep_in_memory
        stored, valid = _cut(self._read_whole(), box, shape) if is_whole else self._read_file(box, shape)
        valid = np.ones(shape, bool) if valid is None else valid
        if orientation == UPRIGHT:
            return stored, valid
        return orient_pixels(stored, orientation), orient_pixels(valid, orientation)

    @property
    def file(self) -> "Raster":
        return self._whole or self

    def part(self, top: int, left: int, height: int, width: int) -> "Raster":
        header = self.header
        if (height, width) == (header.height, header.width):
            return self
        header = header._replace(height=height, width=width, place=header.place and header.place.shifted(top, left))
        corner = self.corner[0] + top, self.corner[1] + left
        return dataclasses.replace(self, header=header, corner=corner, _whole=self.file, _kept=None)

    def _read_whole(self) -> Stored:
        if self._kept:
            return self._kept
        height, width = orient_shape((self.header.height, self.header.width), self.header.layout.orientation)
        whole = self.reader(self.header) if self.reader else self._read_file((0, 0, height, width), (height, width))
        self._kept = whole if self.keep_in_memory else None
        return whole

    def _read_file(self, box: Box, shape: tuple[int, int]) -> Stored:
        header, layout = self.header, self.header.layout
        self._check_unchanged()
        if layout.self_contained and shape == box[2:] and min(shape) > 0 and is_dtype_supported(layout.dtype):
            try:
                reader = _open_geotiffs.take(header)
                result = reader.read_window(*box, layout.has_mask)
            except GdalReadError:
                pass  # rasterio repeats the read below, and reports the cause.
            else:
                _open_geotiffs.give_back(header, reader)
                return result
        top, left, height, width = box
        window = Window(left, top, width, height)
        stored = np.empty((*shape, len(layout.colours)), layout.dtype)
        with reading(header.path, **(_WITHOUT_SIDECARS if layout.self_contained else {})):
            dataset = _open_files.take(header)
            try:
                dataset.read(window=window, out=stored.transpose(2, 0, 1))
                return stored, dataset.read_masks(1, window=window, out_shape=shape) > 0 if layout.has_mask else None
            finally:
                _open_files.give_back(header, dataset)

    def _check_unchanged(self) -> None:
        """Runs before every read, since GDAL returns arbitrary values for a truncated, uncompressed file.

        A file that was only touched or copied, as onto each node's own disk, counts as unchanged.
        """
        header = self.header
        try:
            file_status = os.stat(split_subdataset(header.path)[1])  # noqa: PTH116
        except OSError as error:
            raise UserError(f"Cannot read {header.path}: {error.strerror}.") from error
        status = file_status.st_size, file_status.st_ctime_ns
        if status == self._verified_status:
            return
        is_same_version = get_file_version(header.path, header.dependencies) == header.stamp
        if not is_same_version and _get_content(read_header(header.path)) != _get_content(header):
            raise UserError(f"{header.path} changed after it was indexed. Run satjax inspect on the data, then retry.")
        self._verified_status = status


@functools.lru_cache(maxsize=256)
def _find_categorical_bands(layout: Layout, naming: Naming, declarations: tuple[BandInfo, ...]) -> frozenset[int]:
    """Returns the indexes of the stored bands that hold codes, the dropped ones included."""
    names = dict(zip(naming.indexes, naming.names, strict=True))
    declared_names = {band.name for band in declarations if band.categorical}
    return frozenset(
        index
        for index, (band, colour) in enumerate(zip(layout.bands, layout.colours, strict=True))
        if band.categorical
        or colour == "palette"
        or names.get(index) in declared_names
        or is_categorical_name(names.get(index) or canonical(band.name))
    )


def _get_content(header: Header) -> Header:
    """Returns `header` without its times, and without what depends on the other files of a data set."""
    return header._replace(stamp=(header.stamp[0], 0), layout=header.layout._replace(alpha=None, alpha_class=None))


def _cut(whole: Stored, box: Box, shape: tuple[int, int]) -> Stored:
    top, left, height, width = box

    def part(image: np.ndarray) -> np.ndarray:
        image = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        if shape == image.shape[:2]:
            return image
        centres = ((np.arange(count) + 0.5) * size / count for count, size in zip(shape, image.shape, strict=False))
        return image[np.ix_(*(each.astype(int) for each in centres))]

    return part(whole[0]), None if whole[1] is None else part(whole[1]).copy()


class _OpenFiles(threading.local):
    """Each thread's recently read large rasters. A handle shared by threads returns wrong pixels silently."""

    def __init__(self, open_file: Callable[[Header], Any]):
        self._open_file = open_file
        self._datasets: collections.OrderedDict[Header, Any] = collections.OrderedDict()

    def take(self, header: Header) -> Any:
        return (self._datasets and self._datasets.pop(header, None)) or self._open_file(header)

    def give_back(self, header: Header, dataset: Any) -> None:
        if header.height * header.width < _KEPT_OPEN_FROM_PIXELS:
            dataset.close()
            return
        self._datasets[header] = dataset
        if len(self._datasets) > _OPEN_FILES_PER_THREAD:
            self._datasets.popitem(last=False)[1].close()


_open_files = _OpenFiles(lambda header: rasterio.open(header.gdal_name))
_open_geotiffs = _OpenFiles(lambda header: GeoTiffReader(header.path, len(header.layout.colours), header.layout.dtype))


def apply_options(
    headers: list[Header], options: Options, reader: Callable[[Header], Stored] | None = None
) -> list[Raster]:
    """Rasters read as the files and the user say. Notes each option that a file overrules, or the reverse."""
    # By identity, since headers share their layouts and hashing each one's is slow.
    layouts = {id(header.layout): header for header in reversed(headers)}
    firsts = {header.layout: header for header in sorted(layouts.values(), key=lambda h: h.path, reverse=True)}
    by_layout = {layout: _naming(header, options) for layout, header in firsts.items()}
    namings = {key: by_layout[header.layout] for key, header in layouts.items()}
    if options.gsd is not None:
        differ = [h for h in headers if h.gsd and not math.isclose(math.prod(h.gsd), options.gsd**2, rel_tol=0.02)]
        _note_overruled(differ, f"{options.prefix}gsd", "GSD")
    if options.nodata is not None:
        differ = [h for h in headers if any(value not in (None, options.nodata) for value in h.layout.nodata)]
        _note_overruled(differ, f"{options.prefix}nodata", "nodata value")
    given_gsd = (options.gsd, options.gsd) if options.gsd else None
    return [
        Raster(h, namings[id(h.layout)], h.gsd or given_gsd, options.nodata, reader, declarations=options.declarations)
        for h in headers
    ]


def _naming(header: Header, options: Options) -> Naming:
    declared, key = declared_naming(header.layout), options.bands_key or f"{options.prefix}bands"
    if options.bands is None:
        return declared
    naming = given_naming(header, options.bands, key)
    if overrules(naming, declared):
        say(f"Using the names in {key}. Those in {header.path} and files like it are {declared}.")
    return naming


def _note_overruled(headers: list[Header], key: str, what: str) -> None:
    if headers:
        files = counted(len(headers), "file")
        say(f"{key} does not apply to {files} with another {what} declared, such as {headers[0].path}.")
