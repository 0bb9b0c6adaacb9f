"""Lists the rasters below a directory, and tells the images from the label masks among them."""

import collections
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from satjax.errors import UserError
from satjax.geo.file_kinds import IMAGE_WORDS, RASTER_SUFFIXES, is_zarr_store, names_labels, split_words
from satjax.geo.mask_detection import Role, detect_role

_MASK_PREFIX = "msk_"  # FLAIR's.


class DirectoryScan(NamedTuple):
    images: list[str]
    masks: list[str]
    ambiguous_paths: list[str]  # Named like masks, with evidence both ways.


def rasters_below(directory: Path) -> list[str]:
    """Return every raster below `directory`, masks included."""
    return [f"{parent}{os.sep}{name}" for parent, names in _walk_directories(directory) for name in names]


def scan_directory(root: Path) -> DirectoryScan:
    """Sort the rasters below `root` by role. A name only makes files candidates: `detect_role` decides."""
    images: list[str] = []
    masks: list[str] = []
    candidate_groups: dict[str, list[str]] = collections.defaultdict(list)
    for directory, names in _walk_directories(root):
        directory_group = _get_directory_group(Path(directory).relative_to(root).parts)
        suffixed_masks = _find_suffixed_masks(names)
        for name in names:
            if name in suffixed_masks:
                destination = masks
            elif directory_group:
                destination = candidate_groups[directory_group]
            else:
                destination = candidate_groups[_MASK_PREFIX] if name[:4].lower() == _MASK_PREFIX else images
            destination.append(f"{directory}{os.sep}{name}")
    scan = DirectoryScan(list(images), masks, [])
    destinations = {Role.IMAGE: scan.images, Role.MASK: scan.masks, Role.AMBIGUOUS: scan.ambiguous_paths}
    for paths in candidate_groups.values():
        destinations[detect_role(root, paths, images) if images else Role.MASK].extend(paths)
    return scan


def _walk_directories(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory at or below `root` with the sorted names of its rasters. A Zarr store is one raster."""

    def raise_user_error(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    visited = set(map(str, root.resolve().parents))  # Links are followed, but not upwards or twice.
    for directory, subdirectories, file_names in os.walk(root, onerror=raise_user_error, followlinks=True):
        visited.add(os.path.realpath(directory))
        stores = [name for name in subdirectories if name.lower().endswith(".zarr")]
        stores = [name for name in stores if is_zarr_store(Path(directory, name))]
        subdirectories[:] = [
            name
            for name in sorted(set(subdirectories) - set(stores))
            if not name.startswith(".") and os.path.realpath(Path(directory, name)) not in visited
        ]
        names = sorted(file_names + stores)
        yield directory, [name for name in names if name.lower().endswith(RASTER_SUFFIXES) and name[0] != "."]


def _get_directory_group(parts: tuple[str, ...]) -> str | None:
    """Return the words of the innermost of `parts` that names labels, unless one inside it names images."""
    for part in reversed(parts):
        if group := _get_label_words(part):
            return group
        if part.lower() in IMAGE_WORDS - {"rgb"}:  # Colour masks are kept in labels/rgb.
            break
    return None


@functools.lru_cache(maxsize=1024)
def _get_label_words(name: str) -> str | None:
    return " ".join(split_words(name)) if names_labels(name) else None


def _find_suffixed_masks(names: list[str]) -> set[str]:
    """Return each name such as 7_mask.png that has a 7.tif or a 7_sat.jpg among `names`."""
    if not re.search("_mask|_label", "/".join(names).lower()):
        return set()
    stems = {name: name.rpartition(".")[0].lower() for name in names}
    suffixed_names = {name for name, stem in stems.items() if stem.endswith(("_mask", "_label"))}
    image_stems = [stem for name, stem in stems.items() if name not in suffixed_names] if suffixed_names else []
    scenes = {*image_stems, *(stem.rpartition("_")[0] for stem in image_stems)}
    return {name for name in suffixed_names if stems[name].rpartition("_")[0] in scenes}
