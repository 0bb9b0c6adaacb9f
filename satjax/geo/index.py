"""The cached index of a data source: one header a file."""

import collections
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock

from satjax import storage
from satjax.geo import alpha
from satjax.geo.band_info import BandInfo
from satjax.geo.dataset_paths import get_file_version
from satjax.geo.files import find_rasters, located
from satjax.geo.header import Header, Layout, read_header
from satjax.geo.places import Place
from satjax.messages import progress

_VERSION = 4
# Asking a network disk about each of very many files takes minutes. Those are checked when first read.
_MOST_FILES_CHECKED_AT_START = 10_000
_FILES_IN_FLIGHT = 1000
_SECONDS_BETWEEN_SAVES = 120


def load_index(source: str, refresh: bool = False) -> list[Header]:
    """The headers of the rasters in `source`. With `refresh`, every file is checked for changes."""
    return load_headers(find_rasters(source), located(source), refresh)


def load_headers(paths: list[str], name: object, refresh: bool = False) -> list[Header]:
    """`name` tells their index from others."""
    cache = storage.cache_folder("index") / f"{storage.digest(_VERSION, name)}.json"
    check = refresh or len(paths) <= _MOST_FILES_CHECKED_AT_START

    def look() -> tuple[dict[str, Header], list[str]]:
        known = _load(cache) if cache.exists() else {}
        if not check:
            return known, [path for path in paths if path not in known]
        checked = progress(paths, desc="Checking", unit=" files", delay=2)
        return known, [path for path in checked if path not in known or not _is_current(known[path])]

    known, stale = look()
    if stale:
        with filelock.FileLock(cache.with_suffix(".lock")):  # One process reads the files. The rest find its work.
            known, stale = look()
            _read_into(known, stale, paths, cache)
    return _resolve_alpha_bands([known[path] for path in paths])


def _is_current(header: Header) -> bool:
    return header.stamp == get_file_version(header.path, header.dependencies)


def _resolve_alpha_bands(headers: list[Header]) -> list[Header]:
    """Decides for the files whose own values do not tell transparency from data, by the files with the same bands."""
    layouts = {id(header.layout): header.layout for header in headers if header.layout.alpha_class}
    classes = collections.defaultdict(set)
    for layout in layouts.values():
        classes[layout.dtype, layout.colours].add(str(layout.alpha_class))
    resolved = {}
    for key, layout in layouts.items():
        is_transparency = alpha.is_transparency(str(layout.alpha_class), classes[layout.dtype, layout.colours])
        resolved[key] = layout._replace(
            alpha=layout.colours.index("alpha") if is_transparency else None, alpha_class=None
        )
    if not resolved:
        return headers
    return [header._replace(layout=resolved.get(id(header.layout), header.layout)) for header in headers]


def _read_into(known: dict[str, Header], stale: list[str], paths: list[str], cache: Path) -> None:
    """Saves as it goes: a bad file, Ctrl-C or a time limit must not cost the headers already read."""
    layouts = {header.layout: header.layout for header in known.values()}
    saved_at, pool = time.monotonic(), ThreadPoolExecutor(8)
    groups = (stale[start : start + _FILES_IN_FLIGHT] for start in range(0, len(stale), _FILES_IN_FLIGHT))
    headers = (header for group in groups for header in pool.map(read_header, group))
    try:
        for header in progress(headers, total=len(stale), desc="Indexing", unit=" files", delay=2):
            known[header.path] = header._replace(layout=layouts.setdefault(header.layout, header.layout))
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                _save(cache, known, paths)
                saved_at = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
        if stale:
            _save(cache, known, paths)


def _save(cache: Path, known: dict[str, Header], paths: list[str]) -> None:
    """By column, with each distinct GSD, layout and CRS once, which loads several times faster than rows."""
    headers = [known[path] for path in paths if path in known]
    columns: dict[str, Any] = {
        field: [header[place] for header in headers] for place, field in enumerate(Header._fields)
    }
    stamps = columns.pop("stamp")
    columns["size"], columns["changed"] = ([each[part] for each in stamps] for part in (0, 1))
    places = columns.pop("place")
    columns["frame"], columns["x"], columns["y"] = (
        [each and each[part] for each in places] for part in (slice(2), 2, 3)
    )
    for field in ("gsd", "layout", "frame"):
        numbers: dict[object, int] = {}
        columns[field] = [numbers.setdefault(value, len(numbers)) for value in columns[field]]
        columns[f"{field}s"] = list(numbers)
    storage.write_text(cache, json.dumps(columns, default=dataclasses.asdict))


def _load(cache: Path) -> dict[str, Header]:
    columns = json.loads(cache.read_text(encoding="utf-8"))
    gsds = [gsd and tuple(gsd) for gsd in columns["gsds"]]
    layouts = [Layout._make(tuple(x) if isinstance(x, list) else x for x in row) for row in columns["layouts"]]
    layouts = [layout._replace(bands=tuple(map(BandInfo.from_dict, layout.bands))) for layout in layouts]  # type: ignore[arg-type]
    columns["dependencies"] = map(tuple, columns["dependencies"])
    columns["control_grid"] = (grid and tuple(grid) for grid in columns["control_grid"])
    columns["stamp"] = zip(columns["size"], columns["changed"], strict=True)
    columns["gsd"] = map(gsds.__getitem__, columns["gsd"])
    columns["layout"] = map(layouts.__getitem__, columns["layout"])
    frames = [frame and (frame[0], tuple(frame[1])) for frame in columns["frames"]]
    placed = zip(map(frames.__getitem__, columns["frame"]), columns["x"], columns["y"], strict=True)
    columns["place"] = (frame and Place(*frame, x, y) for frame, x, y in placed)
    headers = map(Header._make, zip(*(columns[field] for field in Header._fields), strict=True))
    return dict(zip(columns["path"], headers, strict=True))
