"""Tells a data file that was edited since a run started from one that was only copied or touched."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from satjax.errors import UserError
from satjax.geo.dataset_paths import hash_file, list_dataset_files
from satjax.geo.raster import Raster
from satjax.messages import counted, progress

# Hashing a whole archive would delay every new run by hours. The other files are compared by size and time.
_MAX_HASHED_BYTES, _MAX_HASHED_FILES = 2**32, 20_000
_THREAD_COUNT, _FILES_PER_TASK = 16, 256
# Viewers add these. What they can change, such as a nodata value, shows in the header and the statistics.
_VIEWER_SUFFIXES = (".aux.xml", ".aux", ".ovr")


class FileState(NamedTuple):
    size: int
    modification_time_ns: int
    change_time_ns: int
    digest: str | None = None  # Of the whole content, for a file within the limits on hashing.


def list_source_files(rasters: Iterable[Raster]) -> list[str]:
    """Returns the files that `rasters` are read from. Packed data has a checksum for each record instead."""
    files = []
    for header in (raster.header for raster in rasters if not raster.reader):
        is_one_file = header.layout.self_contained and not header.dependencies  # It saves four system calls.
        files += [header.path] if is_one_file else list_dataset_files(header.path, header.dependencies)
    return files


def compare_files(
    files: Iterable[str], recorded: Mapping[str, Sequence] | None
) -> tuple[dict[str, FileState], str | None]:
    """Returns the states of `files` to record, and a description of their change since `recorded`, if there is one.

    Files are identified by name and order, so that a data set may move. The first ones are the first to be hashed.
    """
    paths = _assign_keys(file for file in dict.fromkeys(files) if not file.lower().endswith(_VIEWER_SUFFIXES))
    previous = {key: FileState(*values) for key, values in (recorded or {}).items()}
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        path_list = list(paths.values())
        tasks = (path_list[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK))
        states = dict(zip(paths, (state for result in pool.map(_read_states, tasks) for state in result), strict=True))
        keys = _select_files_to_hash(states, previous)
        digests = pool.map(hash_file, map(paths.__getitem__, keys))
        digests = progress(digests, total=len(keys), desc="Hashing", unit=" files", delay=2)
        hashed = {key: states[key]._replace(digest=digest) for key, digest in zip(keys, digests, strict=True)}
    states |= {key: state for key, state in previous.items() if key in states and states[key][:3] == state[:3]} | hashed
    return states, None if recorded is None else _describe_change(paths, states, previous)


def _assign_keys(files: Iterable[str]) -> dict[str, str]:
    occurrences, paths = collections.Counter[str](), {}
    for file in files:
        name = file.rpartition(os.sep)[2]
        paths[f"{name}/{occurrences[name]}"] = file
        occurrences[name] += 1
    return paths


def _read_states(files: list[str]) -> list[FileState]:
    try:
        return [FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files)]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _select_files_to_hash(states: dict[str, FileState], previous: dict[str, FileState]) -> list[str]:
    keys, remaining_bytes, remaining_files = [], _MAX_HASHED_BYTES, _MAX_HASHED_FILES
    for key, state in states.items():
        old = previous.get(key)
        if old.digest if old else remaining_files > 0 and state.size <= remaining_bytes:
            remaining_bytes -= state.size
            remaining_files -= 1
            keys += [] if old and old[:3] == state[:3] else [key]
    return keys


def _describe_change(paths: dict[str, str], states: dict[str, FileState], previous: dict[str, FileState]) -> str | None:
    changes = collections.defaultdict(list)
    for key, state in states.items():
        old = previous.get(key)
        if not old:
            changes["was added"].append(paths[key])
        elif (old.size, old.digest) != (state.size, state.digest):
            changes["was edited"].append(paths[key])
        elif not old.digest and old.modification_time_ns // 10**9 != state.modification_time_ns // 10**9:
            changes["was edited, or copied without its modification time (cp -p and rsync -a keep it)"].append(
                paths[key]
            )
    for key in previous.keys() - states.keys():
        changes["is missing"].append(key.rpartition("/")[0])
    for change, (file, *other_files) in changes.items():
        return f"{file} {change}" + (f", like {counted(len(other_files), 'other file')}" if other_files else "")
    return None
