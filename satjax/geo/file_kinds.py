"""Tells from a path what kind of input it names."""

import re
from pathlib import Path

from satjax.errors import UserError
from satjax.geo.dataset_paths import split_subdataset

RASTER_SUFFIXES = (
    *(".tif", ".tiff", ".jp2", ".j2k", ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".vrt", ".img", ".ntf"),
    *(".bil", ".bip", ".bsq", ".hgt", ".nc", ".nc4", ".zarr"),
)
# These also name files that are not imagery, such as weights and signatures, so directory scans skip them.
_EXPLICIT_RASTER_SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf", ".asc", ".gif", ".pgm", ".ppm", ".grb", ".grb2", ".grib2")
_ALL_RASTER_SUFFIXES = RASTER_SUFFIXES + _EXPLICIT_RASTER_SUFFIXES
_LIST_SUFFIXES = (".csv", ".tsv", ".txt")
_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")
_URL = re.compile(r"[A-Za-z][\w+.-]+://|/vsi\w+[/?]")
VECTOR_PATH = re.compile(r"(?is)(.*\.(?:gpkg|shp|geojson|json|fgb|zip))(:[^/]+)?")  # The file, and its layer.
LABEL_WORDS = {"msk", "mask", "masks", "label", "labels", "gt", "annotation", "annotations"}
IMAGE_WORDS = {"img", "imgs", "image", "images", "sat", "rgb", "aerial", "ortho"}


def is_raster(name: str) -> bool:
    """Return whether `name` has a raster's suffix, or names a subdataset."""
    return name.lower().rstrip("/").endswith(_ALL_RASTER_SUFFIXES) or (":" in name and bool(split_subdataset(name)[0]))


def is_vector(name: str) -> bool:
    """Also with a layer after it, as in parcels.gpkg:crops."""
    return bool(VECTOR_PATH.fullmatch(name))


def is_list(path: Path) -> bool:
    return path.suffix.lower() in _LIST_SUFFIXES and path.is_file()


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is a directory that GDAL opens as one raster."""
    return any((path / name).is_file() for name in _ZARR_METADATA_NAMES)


def check_local_path(path: str, context: str = "") -> None:
    """Refuse a `path` that is a URL. `context` starts the message."""
    if _URL.match(path) or _URL.match(split_subdataset(path)[1]):
        raise UserError(
            f"{context}{path} is a URL, and satjax reads only from a file system. "
            "Download the data or mount its bucket, and give the local path."
        )


def located(source: str) -> Path:
    """One spelling for all routes to a folder. A link to a file keeps its name, which tells its kind."""
    path = Path(source).expanduser().absolute()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, split at punctuation, digits and changes of case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def names_labels(name: str) -> bool:
    """True of "msk", "flair_labels_train" and "LabelHand", but not of "unlabelled" or "no_labels"."""
    words = set(split_words(name))
    return bool(words & LABEL_WORDS) and not words & {"no", "without", "with"}
