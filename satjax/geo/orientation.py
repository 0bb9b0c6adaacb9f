"""Maps between pixels as a file stores them and as viewers show them, by the eight EXIF orientation codes."""

import contextlib
from typing import Any

import numpy as np
from PIL import Image

from satjax.geo.places import Box

UPRIGHT, SOUTH_UP = 1, 4
EXIF_ORIENTATION_TAG = "EXIF_Orientation"  # GDAL's name for it in a dataset's metadata.
_EXIF_ORIENTATION_ID = 0x0112
# To show the stored pixels: whether to transpose them, then reverse the rows, then reverse the columns.
_TRANSFORMS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def read_exif_orientation(dataset: Any) -> int:
    """Returns the orientation code of the open rasterio `dataset`. GDAL reports it for JPEG files only."""
    code = dataset.tags().get(EXIF_ORIENTATION_TAG)
    if dataset.driver in ("PNG", "WEBP", "GTiff"):
        # Pillow, like viewers, does not open multispectral or very large TIFFs.
        with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(dataset.name) as image:
            # The PNG class's own method would decode the pixels.
            code = str(Image.Image.getexif(image).get(_EXIF_ORIENTATION_ID, code))
    return int(code) if code in map(str, _TRANSFORMS) else UPRIGHT


def orient_shape(shape: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Converts (height, width) from stored to displayed pixels, or back."""
    return (shape[1], shape[0]) if _TRANSFORMS[orientation][0] else shape


def get_stored_box(box: Box, shape: tuple[int, int], orientation: int) -> Box:
    """Returns the stored pixels' window for `box` of an image that is displayed at `shape`."""
    top, left, height, width = box
    transposes, reverses_rows, reverses_columns = _TRANSFORMS[orientation]
    top = shape[0] - top - height if reverses_rows else top
    left = shape[1] - left - width if reverses_columns else left
    return (left, top, width, height) if transposes else (top, left, height, width)


def orient_pixels(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of `stored` [height, width, ...] as it is displayed."""
    transposes, reverses_rows, reverses_columns = _TRANSFORMS[orientation]
    pixels = stored.swapaxes(0, 1) if transposes else stored
    return pixels[:: -1 if reverses_rows else 1, :: -1 if reverses_columns else 1]
