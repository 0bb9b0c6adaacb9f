"""Reads GeoTIFF windows through the C API of the GDAL library that rasterio has loaded.

rasterio holds the GIL while it sets up its environment, reads a file's metadata and closes the file, which limits all
reader threads together to about 1,000 files a second. These calls release it. They report no error details: after a
failure the caller repeats the read with rasterio, which does.
"""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p
from types import SimpleNamespace

import numpy as np
import rasterio
import rasterio._io

# Constants of gdal.h.
_GDAL_OF_RASTER = 0x02
_GF_READ = 0
_GDT_BYTE = 1
_DATA_TYPES = {"uint8": _GDT_BYTE, "uint16": 2, "int16": 3, "uint32": 4, "int32": 5, "float32": 6, "float64": 7}

_ALLOWED_DRIVERS = (c_char_p * 2)(b"GTiff", None)
_NO_SIBLING_FILES = (c_char_p * 1)(None)  # Stops GDAL from listing the directory.
_DIRECT_IO_OPTION = b"GTIFF_DIRECT_IO"


class GdalReadError(Exception):
    """GDAL could not open or read the file."""


@functools.cache
def _load_gdal_api() -> SimpleNamespace | None:
    """Returns GDAL's functions, or None where an extension module does not expose its dependencies, as on Windows."""
    with rasterio.Env():  # Registers the drivers.
        pass
    window_types = (c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p, c_int, c_int, c_int)
    strings = POINTER(c_char_p)
    # CFUNCTYPE releases the GIL during a call. PYFUNCTYPE keeps it, which saves a thread switch for a trivial call.
    blocking, immediate = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE
    prototypes = {
        "GDALOpenEx": blocking(c_void_p, c_char_p, c_uint, strings, strings, strings),
        "GDALClose": blocking(None, c_void_p),
        "GDALDatasetRasterIOEx": blocking(c_int, *window_types, c_int, c_void_p, c_int64, c_int64, c_int64, c_void_p),
        "GDALRasterIO": blocking(c_int, *window_types, c_int, c_int),
        "GDALGetMaskBand": blocking(c_void_p, c_void_p),
        "GDALGetRasterBand": immediate(c_void_p, c_void_p, c_int),
        "CPLSetThreadLocalConfigOption": immediate(None, c_char_p, c_char_p),
        "CPLPushErrorHandler": immediate(None, c_void_p),
        "CPLPopErrorHandler": immediate(None),
        "CPLQuietErrorHandler": immediate(None),
    }
    try:
        library = ctypes.CDLL(rasterio._io.__file__)
        return SimpleNamespace(**{name: prototype((name, library)) for name, prototype in prototypes.items()})
    except (OSError, AttributeError):
        return None


def is_dtype_supported(dtype: str) -> bool:
    """Returns whether `GeoTiffReader` works on this platform for pixels of type `dtype`."""
    return dtype in _DATA_TYPES and _load_gdal_api() is not None


class GeoTiffReader:
    """An open GeoTIFF without sidecar files, with `band_count` bands of type `dtype`. Not thread-safe."""

    _handle: int | None = None

    def __init__(self, path: str, band_count: int, dtype: str):
        api = _load_gdal_api()
        assert api is not None
        self._api = api
        self._band_count = band_count
        self._dtype = dtype
        encoded_path = os.fsencode(path)
        api.CPLPushErrorHandler(api.CPLQuietErrorHandler)
        api.CPLSetThreadLocalConfigOption(_DIRECT_IO_OPTION, b"YES")
        try:
            self._handle = api.GDALOpenEx(encoded_path, _GDAL_OF_RASTER, _ALLOWED_DRIVERS, None, _NO_SIBLING_FILES)
        finally:
            api.CPLSetThreadLocalConfigOption(_DIRECT_IO_OPTION, None)
            api.CPLPopErrorHandler()
        if not self._handle:
            raise GdalReadError(f"GDALOpenEx failed for {path}.")

    def read_window(
        self, top: int, left: int, height: int, width: int, with_mask: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the pixels [height, width, bands] and, if `with_mask`, the boolean mask [height, width]."""
        api = self._api
        pixels = np.empty((height, width, self._band_count), self._dtype)
        mask = np.empty((height, width), np.uint8) if with_mask else None
        row_stride, pixel_stride, band_stride = pixels.strides
        window = (_GF_READ, left, top, width, height)
        api.CPLPushErrorHandler(api.CPLQuietErrorHandler)
        try:
            buffer = (_get_address(pixels), width, height, _DATA_TYPES[self._dtype])
            status = api.GDALDatasetRasterIOEx(
                self._handle, *window, *buffer, self._band_count, None, pixel_stride, row_stride, band_stride, None
            )
            if mask is not None and not status:
                mask_band = api.GDALGetMaskBand(api.GDALGetRasterBand(self._handle, 1))
                status = api.GDALRasterIO(mask_band, *window, _get_address(mask), width, height, _GDT_BYTE, 0, 0)
        finally:
            api.CPLPopErrorHandler()
        if status:
            raise GdalReadError(f"GDAL's RasterIO returned status {status}.")
        return pixels, None if mask is None else mask > 0

    def close(self) -> None:
        if handle := self._handle:
            self._handle = None
            self._api.GDALClose(handle)

    __del__ = close


def _get_address(array: np.ndarray) -> int:
    """Returns the address of a contiguous, non-empty `array`, in less time than `array.ctypes.data` takes."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
