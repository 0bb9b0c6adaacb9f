"""Reads the scale and offset that a Sentinel-2 or Landsat product declares in a file apart from its bands."""

import functools
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from satjax.errors import UserError
from satjax.geo.common_names import SENTINEL2_BANDS
from satjax.geo.dataset_paths import FileVersion, get_file_version

PRODUCT_NODATA = 0.0  # Both products' specifications reserve this value.
_SENTINEL2_BAND_FILE = r"(?i)(?:.*_)?(b0[1-9]|b1[0-2]|b8a)(?:_\d0m)?\.\w+"
_SENTINEL2_PRODUCT_NAME = r"S2[A-D]_MSIL[12][AC]_\w+?_N(0\d{3})_"
_SENTINEL2_METADATA_FILES = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml")
_SENTINEL2_QUANTIFICATION = 10_000
_FIRST_BASELINE_WITH_OFFSET, _BASELINE_OFFSET = "0400", -1000
_MAX_PRODUCT_DEPTH = 5  # As in PRODUCT.SAFE/GRANULE/TILE/IMG_DATA/R10m/BAND.jp2.
_LANDSAT_LEVEL2_BAND_FILE = r"(L[CEOT]0\d_L2S[PR]_\w+?)_(?:SR_B(\d)|(ST_B\d+))\.(?i:tif)"


class ProductEncoding(NamedTuple):
    scale: float
    offset: float
    unit: str | None = None


def find_metadata_files(path: str) -> list[str]:
    """Returns where the product metadata of the band file `path` lies or would lie. Empty for other files."""
    directory, _, name = path.rpartition("/")
    if match := re.fullmatch(_LANDSAT_LEVEL2_BAND_FILE, name):
        return [f"{directory}/{match[1]}_MTL.txt"]
    if not re.fullmatch(_SENTINEL2_BAND_FILE, name):
        return []
    parents = Path(path).parents[:_MAX_PRODUCT_DEPTH]
    # A derived file that was saved inside a product's directory is not one of its bands.
    parents = parents if "IMG_DATA" in (parent.name for parent in parents) else parents[:1]
    return [str(parent / metadata_name) for parent in parents for metadata_name in _SENTINEL2_METADATA_FILES]


def read_product_encoding(path: str) -> ProductEncoding | None:
    """Returns the encoding of the uint16 band file `path`, or None if no product declares one."""
    name, candidates = Path(path).name, find_metadata_files(path)
    metadata_file = next((file for file in candidates if Path(file).is_file()), None)
    if match := re.fullmatch(_LANDSAT_LEVEL2_BAND_FILE, name):
        return _read_landsat_encoding(metadata_file, match[2] or match[3]) if metadata_file else None
    if not (match := re.fullmatch(_SENTINEL2_BAND_FILE, name)):
        return None
    if metadata_file:
        quantification, offsets = _read_sentinel2_metadata(metadata_file, get_file_version(metadata_file))
        offset = offsets.get(SENTINEL2_BANDS.index(match[1].lower()), 0)
    elif "/IMG_DATA/" in path and (baseline := re.search(_SENTINEL2_PRODUCT_NAME, path)):
        quantification = _SENTINEL2_QUANTIFICATION
        offset = _BASELINE_OFFSET if baseline[1] >= _FIRST_BASELINE_WITH_OFFSET else 0
    else:
        return None
    return ProductEncoding(1 / quantification, offset / quantification)


@functools.lru_cache(maxsize=64)
def _read_sentinel2_metadata(file: str, version: FileVersion) -> tuple[float, dict[int, float]]:
    """Returns the quantification value, and the offset in counts of each band_id. `version` only keys the cache."""
    try:
        root = ElementTree.parse(file)
        (quantification,) = [*root.iter("BOA_QUANTIFICATION_VALUE"), *root.iter("QUANTIFICATION_VALUE")]
        offsets = [*root.iter("BOA_ADD_OFFSET"), *root.iter("RADIO_ADD_OFFSET")]
        return float(quantification.text or ""), {int(x.attrib["band_id"]): float(x.text or "") for x in offsets}
    except (ElementTree.ParseError, OSError, KeyError, ValueError) as error:
        raise UserError(f"Cannot read the bands' scale and offset from {file} ({error}). Copy it again.") from error


def _read_landsat_encoding(file: str, band_id: str) -> ProductEncoding:
    """`band_id` is a digit for surface reflectance, or a name such as ST_B10 for surface temperature."""
    quantity, unit = ("REFLECTANCE", None) if band_id.isdecimal() else ("TEMPERATURE", "K")
    # The Level-1 group repeats these keys with other values.
    level2_text = Path(file).read_bytes().partition(b"GROUP = LEVEL1_")[0]
    patterns = (rf"{quantity}_{term}_BAND_{band_id} = (\S+)".encode() for term in ("MULT", "ADD"))
    scale, offset = (re.search(pattern, level2_text) for pattern in patterns)
    if not (scale and offset):
        raise UserError(f"{file} does not give the scale and offset of band {band_id}. Copy it again.")
    return ProductEncoding(float(scale[1]), float(offset[1]), unit)
