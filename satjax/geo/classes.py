"""The classes of whole images, from their folders or a list."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from satjax.errors import UserError
from satjax.geo.file_kinds import is_list, is_zarr_store, located
from satjax.geo.label_cells import SPLITS, choose_spellings, find_exact_directory_names, name_key
from satjax.geo.label_lists import listed_labels
from satjax.geo.raster import Raster
from satjax.messages import counted, some

_MOST_CLASSES = 10_000


class Labels(NamedTuple):
    classes: list[str]
    multi_label: bool
    of: dict[str, list[int]]  # By the image's path.

    def __str__(self) -> str:
        counts = collections.Counter(number for own in self.of.values() for number in own)
        return some([f"{name} ({counts[number]:,})" for number, name in enumerate(self.classes)])

    def truth(self, rasters: Sequence[Raster]) -> np.ndarray:
        """[rasters, classes], bool."""
        truth = np.zeros((len(rasters), len(self.classes)), bool)
        for row, raster in enumerate(rasters):
            truth[row, self.of[raster.header.path]] = True
        return truth

    def among(self, rasters: Sequence[Raster]) -> "Labels":
        return self._replace(of={raster.header.path: self.of[raster.header.path] for raster in rasters})

    @classmethod
    def number(
        cls, source: str, named: dict[str, list[str]], multi_label: bool | None, classes: Sequence[str] = ()
    ) -> "Labels":
        """Numbers the classes: as in `classes`, or else in sorted order.

        A name that is not among `classes` matches the only one that differs from it in letter case or spacing alone.
        """
        distinct_names = {name for names in named.values() for name in names}
        classes = list(classes) or _sort_classes(source, distinct_names)
        key_counts = collections.Counter(map(name_key, classes))
        indexes_by_key = {name_key(name): index for index, name in enumerate(classes)}
        indexes = {name: indexes_by_key[name_key(name)] for name in distinct_names if key_counts[name_key(name)] == 1}
        indexes |= {name: index for index, name in enumerate(classes)}
        if strange := sorted(distinct_names - indexes.keys()):
            raise UserError(
                f"{source} has classes that the model is not trained on: {some(strange)}. "
                f"Its classes are {some(classes)}."
            )
        of = {image: sorted({indexes[name] for name in names}) for image, names in named.items()}
        allowed = {None: range(1, len(classes) + 1), False: (1,), True: range(len(classes) + 1)}[multi_label]
        if odd := next((image for image, own in of.items() if len(own) not in allowed), None):
            remedy = "Give it one, or if that is meant, train with data.multi_label=true or probe with --multi-label."
            raise UserError(f"In {source}, {odd} has {counted(len(of[odd]), 'label')}. {remedy}")
        multi_label = any(len(own) > 1 for own in of.values()) if multi_label is None else multi_label
        if not classes:
            raise UserError(f"The label column of {source} is empty. Fill it in, or remove it.")
        if len(classes) < 2 - multi_label:
            raise UserError(
                f"{source} gives only the class {some(classes)}. Name the folder that holds the class folders, "
                "or a CSV list with a label column."
            )
        return cls(classes, multi_label, of)


def read_classes(
    source: str, images: list[str], column: str | None, may_repeat: bool, classes: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Each image's class names. With `may_repeat`, an image has the labels of all its rows."""
    path = located(source)
    if is_list(path) and (named := listed_labels(path, column, may_repeat, classes)):
        return named
    return read_directory_classes(source, images)


def read_directory_classes(source: str, images: list[str]) -> dict[str, list[str]]:
    """Return each image's class: its subdirectory of `source`, or its own directory if `source` is not one."""
    path = located(source)
    if not path.is_dir() or is_zarr_store(path):
        directory_names = [Path(image).parent.name for image in images]
        spellings = choose_spellings(directory_names, find_exact_directory_names(images))
        return {image: [spellings[name]] for image, name in zip(images, directory_names, strict=True)}
    routes = {image: Path(image).relative_to(path).parts for image in images}
    loose = [image for image, route in routes.items() if len(route) == 1]
    if 0 < len(loose) < len(images):
        raise UserError(f"{loose[0]} lies beside the class folders. Move it into one, or away.")
    return {image: [path.name if loose else route[0]] for image, route in routes.items()}


def _sort_classes(source: str, names: set[str]) -> list[str]:
    """Return `names` in class order: numbers by value, then the others without regard to letter case."""
    keys = {name: name_key(name) for name in sorted(names)}
    if len(SPLITS.intersection(keys.values())) > 1:
        raise UserError(f"The classes in {source} would be {some(list(keys))}. Name one split's folder or list.")
    if len(keys) > _MOST_CLASSES:
        raise UserError(f"{source} gives {len(keys):,} classes, and the most is {_MOST_CLASSES:,}. Check its labels.")
    return sorted(keys, key=lambda name: (0, int(keys[name]), "") if keys[name].isdecimal() else (1, 0, keys[name]))
