"""Turns what the user typed (a raster, folder, glob or list) into raster paths."""

import functools
import glob
import os
from collections.abc import Container
from pathlib import Path

from satjax.errors import UserError
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.directory_scan import DirectoryScan, rasters_below, scan_directory
from satjax.geo.file_kinds import (
    LABEL_WORDS,
    RASTER_SUFFIXES,
    VECTOR_PATH,
    check_local_path,
    is_list,
    is_raster,
    is_vector,
    is_zarr_store,
    located,
    names_labels,
)
from satjax.geo.image_lists import FORESTNET_COMPOSITE as COMPOSITE
from satjax.geo.image_lists import PathResolver, read_list
from satjax.geo.label_cells import is_missing_marker
from satjax.messages import counted, say


def find_rasters(source: str) -> list[str]:
    """Absolute paths, sorted, each once. Label masks that lie among images in a folder are left out."""
    if not source.strip():
        raise UserError("The data path is empty. Give a raster, a folder, a glob or a CSV list.")
    check_local_path(source)
    path = located(source)
    prefix, container, suffix = split_subdataset(source)
    if path.is_dir():
        paths = _find_images(path)
    elif path.is_file():
        paths = read_list(path).images if is_list(path) else [str(path)]
    elif prefix and located(container).exists():
        paths = [f"{prefix}{located(container)}{suffix}"]
    elif any(mark in source for mark in "*?["):
        paths = _expand_glob(path)
    else:
        raise UserError(f"{container} does not exist. Give a raster, a folder, a glob or a CSV list.")
    if not paths:
        raise UserError(f"No rasters in {source}. satjax looks for {', '.join(RASTER_SUFFIXES)} files.")
    return sorted(dict.fromkeys(paths))  # Unlike a set, it keeps the runs that are in order already.


def find_masks(source: str) -> list[str]:
    """The label masks that `find_rasters` leaves out of a folder."""
    scan = scan_directory(located(source)) if located(source).is_dir() else DirectoryScan([], [], [])
    return scan.masks if scan.images else []


def find_mask_files(source: str, images: Container[str]) -> list[str]:
    """The rasters at a path that the user gave for labels, whatever their names. A folder may hold the images too."""
    path = located(source)
    is_scanned = path.is_dir() and not is_zarr_store(path)
    masks = [mask for mask in (rasters_below(path) if is_scanned else find_rasters(source)) if mask not in images]
    if is_scanned:
        scan = scan_directory(path)
        named_masks = scan.masks + scan.ambiguous_paths
        if named_masks and any(image in images for image in scan.images):  # The rest are further images.
            masks = named_masks
    if not masks:
        raise UserError(f"No masks in {source}. Give a raster, a folder of them, a GeoPackage, Shapefile or GeoJSON.")
    return sorted(masks)


def find_listed_masks(source: str, title: str | None = None) -> dict[str, str]:
    """The mask, or the file of polygons, that a list gives beside each image, perhaps in the column `title`."""
    path = located(source)
    if not is_list(path):
        return {}
    header, image_column_index, rows, images = read_list(path)
    cells = ((n, cell) for row in rows for n, cell in enumerate(row.cells) if n != image_column_index)
    examples = {index: cell for index, cell in cells if is_raster(cell) or is_vector(cell)}
    titles = {index: header[index] if index < len(header) else "" for index in examples}
    signs = (
        lambda index: bool(title) and titles[index].lower() == str(title).lower(),
        lambda index: titles[index].lower() in LABEL_WORDS,
        lambda index: names_labels(titles[index]),
        lambda index: names_labels(examples[index]) or (len(examples) == 1 and not header),
    )
    columns = next(filter(None, ([index for index in examples if sign(index)] for sign in signs)), [])
    if len(columns) > 1:
        names = " or ".join(titles[index] or f"column {index + 1}" for index in columns)
        raise UserError(f"Are the masks of {path} in {names}? Title that column, and no other, mask.")
    resolver = PathResolver(path)
    masks: dict[str, str] = {}
    for row, image in zip(rows, images, strict=True) if columns else ():
        cell = row.get_cell(columns[0])
        vector = VECTOR_PATH.fullmatch(cell)
        if not (vector or is_raster(cell)) and (cell.lower() in ("", "-", "none") or is_missing_marker(cell)):
            continue
        file, layer = vector.groups("") if vector else (cell, "")
        mask = resolver.resolve_cell(file, row.line_number, columns[0]) + layer
        if masks.setdefault(image, mask) != mask:
            raise UserError(
                f"{path}, line {row.line_number}: {image} is listed before with another mask. Keep one row."
            )
    return masks


def single_scenes(image: str) -> list[str]:
    """The pictures that lie beside one of ForestNet's composites."""
    if not image.endswith(COMPOSITE):
        return []
    return sorted(str(path) for path in Path(image).parent.glob("[!.]*.png") if str(path) != image)


def _expand_glob(pattern: Path) -> list[str]:
    """Return the rasters that `pattern` matches. Its leading directories are literal as far as they exist."""
    base_directory = next(parent for parent in pattern.parents if parent.is_dir())
    escaped_pattern = str(Path(glob.escape(str(base_directory))) / pattern.relative_to(base_directory))
    paths: list[str] = []
    routes: dict[str, str] = {}  # Links can lead ** to one directory by many routes. The shortest is kept.
    get_real_path = functools.cache(os.path.realpath)
    for match in sorted(glob.iglob(escaped_pattern, recursive=True), key=len):  # noqa: PTH207
        directory = match.rpartition(os.sep)[0]
        if is_raster(match):
            paths += [match] if routes.setdefault(get_real_path(directory), directory) == directory else []
        elif "**" not in escaped_pattern and Path(match).is_dir():
            paths += _find_images(Path(match))
    return paths


def _find_images(root: Path) -> list[str]:
    if is_zarr_store(root):
        return [str(root)]
    images, masks, ambiguous_paths = scan_directory(root)
    if ambiguous_paths:
        raise UserError(
            f"Is {ambiguous_paths[0]} a label mask or an image? It is named like a mask, but has the bands of "
            f"{images[0]}. If it is an image, give a glob of all images, such as '{root}/*/*'. If it is a mask, give "
            "a CSV list of image and mask, or the images' directory, with the masks' as data.labels or --labels."
        )
    if images and masks:
        example = Path(min(masks)).relative_to(root)
        say(f"Not read as imagery: {counted(len(masks), 'label mask')}, such as {example}. A glob takes any file.")
    return images or masks
