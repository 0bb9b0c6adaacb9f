"""The files behind a GDAL dataset name, and a version that changes whenever one of them does."""

import collections
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from satjax.errors import UserError

_SUBDATASET = r'(?is)(netcdf|hdf5|zarr):(?:"([^"]+)"|([^:"]+)):(.+)'
# What GDAL appends to a raster's whole name, and to its name without the extension.
_NAME_SUFFIXES = (".aux.xml", ".aux", ".msk", ".ovr", ".hdr", ".prj", "w")
_STEM_SUFFIXES = (".aux", ".wld", ".prj", ".tab", ".hdr", ".rpb", ".rpc", "_rpc.txt")
# File times advance in clock ticks, so a directory that changed this recently may change again with the same time.
_MIN_LISTING_AGE_NS = 50_000_000

FileVersion = tuple[int, int]  # The size of the dataset's main file, and a hash of all its files' sizes and times.


def split_subdataset(path: str) -> tuple[str, str, str]:
    """Splits a name such as netcdf:scene.nc:red into a prefix, the file and a suffix, which join to a GDAL name.

    The prefix and the suffix are empty for a plain path.
    """
    match = re.fullmatch(_SUBDATASET, path)
    return (f'{match[1].upper()}:"', match[2] or match[3], f'":{match[4]}') if match else ("", path, "")


def find_sidecars(file: str) -> list[str]:
    """Returns the files beside `file` that change how GDAL reads it, whatever their letter case."""
    directory, name = os.path.split(file)
    stem, _, extension = name.lower().rpartition(".")
    suffixes = (*_STEM_SUFFIXES, f".{extension[:1]}{extension[-1:]}w")
    candidates = [name.lower() + suffix for suffix in _NAME_SUFFIXES] + [stem + suffix for suffix in suffixes]
    names = _get_names_by_lowercase(directory or ".")
    return [os.path.join(directory, match) for key in candidates if key in names for match in names[key]]  # noqa: PTH118


def _get_names_by_lowercase(directory: str) -> dict[str, list[str]]:
    try:
        change_time = os.stat(directory).st_ctime_ns  # noqa: PTH116
        is_recent = 0 <= time.time_ns() - change_time < _MIN_LISTING_AGE_NS
        return (_list_directory.__wrapped__ if is_recent else _list_directory)(directory, change_time)
    except OSError:  # A directory may allow access to its files, but no listing.
        return {}


@functools.lru_cache(maxsize=4096)
def _list_directory(directory: str, change_time: int) -> dict[str, list[str]]:
    """Returns the names that could be sidecars, by their lower case. `change_time` only keys the cache."""
    names = collections.defaultdict(list)
    for name in sorted(os.listdir(directory)):  # noqa: PTH208
        if name.lower().endswith(_NAME_SUFFIXES + _STEM_SUFFIXES):
            names[name.lower()].append(name)
    return dict(names)


def list_files(path: str) -> list[str]:
    """Returns the file `path`, or every file below it if it is a directory, such as a Zarr store."""
    if not os.path.isdir(path):  # noqa: PTH112
        return [path]
    return sorted(f"{directory}{os.sep}{name}" for directory, _, names in os.walk(path) for name in names)


def list_dataset_files(path: str, dependencies: Iterable[str] = ()) -> list[str]:
    """Returns the existing files of the dataset `path` and of its `dependencies`, with their sidecars."""
    roots = filter(os.path.exists, (split_subdataset(path)[1], *dependencies))
    return [file for root in roots for file in (*list_files(root), *find_sidecars(root))]


def get_file_version(path: str, dependencies: Iterable[str] = ()) -> FileVersion:
    """Returns a value that changes with any file of `list_dataset_files(path, dependencies)`."""
    main_file = split_subdataset(path)[1]
    try:
        files = [main_file, *(file for file in list_dataset_files(path, dependencies) if file != main_file)]
        statuses = list(map(os.stat, files))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # Tools can restore the modification time after an edit, but not the change time.
    return statuses[0].st_size, hash(tuple((x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in statuses))


def hash_file(file: str) -> str:
    """Returns a digest of the whole content of `file`."""
    try:
        with Path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
