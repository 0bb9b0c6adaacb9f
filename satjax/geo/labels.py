"""Finds the labels that lie beside images: masks with matching names, or class folders."""

import collections
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from satjax.errors import UserError
from satjax.geo.directory_scan import rasters_below
from satjax.geo.file_kinds import IMAGE_WORDS, is_list, located, names_labels
from satjax.geo.files import find_listed_masks, find_masks
from satjax.messages import counted, say

_LEVELS_ABOVE = 4  # From FLAIR's aerial/domain/zone/img.


def masks_by_image(source: str, images: list[str], placed: bool = True, column: str | None = None) -> dict[str, str]:
    """A list pairs them by row. In a folder, a mask's path is its image's but for the words that name labels.

    `placed` says that the images are georeferenced, so that a wrong pair would be noticed.
    """
    if Path(source).expanduser().is_file():
        return find_listed_masks(source, column)
    masks = find_masks(source)
    pairs = _paired(images, masks, placed, alone=True)
    if unpaired_masks := set(masks) - set(pairs.values()):
        summary = f"No image has the name of {counted(len(unpaired_masks), 'mask')}, such as {min(unpaired_masks)}"
        # A directory without any pair, beside others that have pairs, is an unlabelled subset such as a test set.
        labelled_directories = {Path(image).parent for image in pairs}
        for image in (image for image in images if image not in pairs):
            if not pairs or Path(image).parent in labelled_directories:
                raise UserError(
                    f"{summary}, and no mask has the name of {image}. Rename or remove such masks, give a CSV list of "
                    "image and mask, or give the masks' directory as the labels, which pairs them by coordinates."
                )
        say(f"{summary}. They are not used.")
    return pairs


def masks_beside(source: str, images: list[str], placed: bool = True, column: str | None = None) -> dict[str, str]:
    """As `masks_by_image`, but also in a folder of labels that lies beside the images' folder, or one above it."""
    root, path = Path(os.path.commonpath([Path(image).parent for image in images])), located(source)
    if is_list(path) or path.is_dir():
        pairs = masks_by_image(source, images, placed, column)
    else:
        pairs = _paired(images, find_masks(str(root)), placed, alone=False)
    for parent in () if is_list(path) else root.parents[:_LEVELS_ABOVE]:
        if pairs:
            break
        folders = [each for each in parent.glob("*/") if names_labels(each.name) and not root.is_relative_to(each)]
        pairs = _paired(images, [mask for folder in folders for mask in rasters_below(folder)], placed, alone=False)
    return pairs


def masks_by_name(images: list[str], masks: list[str]) -> dict[str, str]:
    """For masks that lie anywhere: by file name, and among equal names by the folders above."""

    def endings(path: str) -> list[tuple[tuple[str, ...], ...]]:
        """The name with all its folders, then with fewer, and at last alone."""
        parts = (_words(f"{part}.") for part in reversed(Path(path).with_suffix("").parts))
        name, *folders = (tuple(w.lower() for w in own if not (names_labels(w) or _names_images(w))) for own in parts)
        route = name, *filter(None, folders)
        return [route[:length] for length in range(len(route), 0, -1)]

    def nearest(paths: Iterable[str], others: list[str]) -> dict[str, str]:
        by_ending, found = collections.defaultdict(list), dict[str, str]()
        for other in others:
            for ending in endings(other):
                by_ending[ending].append(other)
        for path in paths:
            fits = next((by_ending[ending] for ending in endings(path) if ending in by_ending), [])
            if len(fits) > 1:
                raise UserError(f"Both {fits[0]} and {fits[1]} fit {path}. Give a CSV list of image and mask.")
            found |= {path: fits[0]} if fits else {}
        return found

    pairs = nearest(images, masks)
    owners = nearest(set(pairs.values()), images)
    return {image: mask for image, mask in pairs.items() if owners[mask] == image}


def _paired(images: list[str], masks: list[str], placed: bool, alone: bool) -> dict[str, str]:
    """test/1.png fits masks/1.png as well as images/1.png does. So without coordinates to check it, such a pair
    counts only if `images` are all that lie there (`alone`), and no other fits.
    """
    if not masks:
        return {}
    root = len(os.path.commonpath([*images, *masks]))
    # By the number of words in a path and the places of its label words, then by its other words.
    patterns: dict[tuple[int, tuple[int, ...]], dict[tuple[str, ...], list[str]]] = collections.defaultdict(dict)
    for mask in masks:
        words = _words(mask[root:])
        places = tuple(place for place, word in enumerate(words) if names_labels(word))
        patterns[len(words), places].setdefault(_without(words, places), []).append(mask)

    def candidates(words: list[str]) -> Iterator[tuple[str, bool]]:
        for (length, places), named in patterns.items():
            if len(words) in (length, length - len(places)):
                replaced = places if len(words) == length else ()
                is_sure = all(_names_images(words[place]) for place in replaced)
                yield from ((mask, is_sure) for mask in named.get(_without(words, replaced), []))

    claims: dict[str, dict[str, bool]] = collections.defaultdict(dict)
    for image in images:
        found = list(candidates(_words(image[root:])))
        if len(found) > 1:
            raise UserError(f"Both {found[0][0]} and {found[1][0]} fit {image}. Give a CSV list of image and mask.")
        for mask, is_sure in found:
            claims[mask][image] = is_sure
    pairs: dict[str, str] = {}
    for mask, own in claims.items():
        owners = [image for image, is_sure in own.items() if is_sure] or list(own if placed or alone else ())
        if len(owners) > 1 and not placed:
            raise UserError(f"{mask} fits both {owners[0]} and {owners[1]}. Give a CSV list of image and mask.")
        pairs |= dict.fromkeys(owners, mask)
    return pairs


def _names_images(word: str) -> bool:
    return word.lower() in IMAGE_WORDS


def classes_by_image(source: str, images: list[str]) -> dict[str, str]:
    """Each image's folder, if all lie directly in two or more folders of `source`."""
    folders = {image: Path(image).parent for image in images}
    distinct = set(folders.values())
    root = Path(source).expanduser()
    if len(distinct) < 2 or not root.is_dir() or not all(folder.parent.samefile(root) for folder in distinct):
        return {}
    return {image: folder.name for image, folder in folders.items()}


def _words(path: str) -> list[str]:
    return re.split(r"[/\\_]", path.rpartition(".")[0])


def _without(words: list[str], places: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(word.lower() for place, word in enumerate(words) if place not in places)
