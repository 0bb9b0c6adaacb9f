"""Writes lists for training, validation and testing that share no ground, and checks lists that exist."""

import itertools
import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from satjax import storage
from satjax.data import deepsat, records
from satjax.data.labelling import Labelling, read_directory_labels, read_image_labels, read_labels_beside_masks
from satjax.data.opening import open_rasters
from satjax.errors import UserError
from satjax.geo.class_tables import listed
from satjax.geo.classes import Labels
from satjax.geo.coordinates import listed_coordinates
from satjax.geo.file_kinds import located
from satjax.geo.footprints import Footprints, check_located
from satjax.geo.labels import classes_by_image
from satjax.geo.mask_layers import Layer
from satjax.geo.raster import Options, Raster
from satjax.geo.splits import Rules, Tally, divide
from satjax.messages import say
from satjax.split_lists import PIECES_DIRECTORY_NAME, SPLIT_NAMES, ListColumns, list_existing_outputs, write_lists
from satjax.storage import PathLike

_MOST_EXAMPLES = 10


class _Labelled(NamedTuple):
    tally: Tally
    classes: list[str]
    masks: dict[str, Layer] | None = None  # By the image's path. Empty if a list cannot hold them.
    image_labels: Labels | None = None


def split(
    path: PathLike,
    out: PathLike,
    fractions: str | Sequence[float] = (0.6, 0.2, 0.2),
    block: float | None = None,
    buffer: float | None = None,
    tile: int = 512,
    seed: int = 0,
    gsd: float | None = None,
    nodata: object = None,
    labels: PathLike | None = None,
    classes: object = None,
    ignore: object = None,
    label_column: str | None = None,
    background: str | None = None,
    overwrite: bool = False,
    bands: str | Sequence[str] | None = None,
    multi_label: bool = False,
) -> dict[str, Any]:
    """Writes train.csv, val.csv and, for three fractions, test.csv into `out`. Returns what each holds."""
    path, output_directory, fractions_by_name = (
        os.fspath(path),
        storage.resolve_output_path(out).resolve(),
        _shares(fractions),
    )
    if tile < 16 or seed < 0 or not 0 <= (buffer or 0) < math.inf or not (block is None or 0 < block < math.inf):
        raise UserError("--tile must be at least 16, --block above 0, and --buffer and --seed at least 0.")
    if records.names_records(path):
        raise UserError(f"{path} is packed data. Split the rasters themselves, and pack each list.")
    if deepsat.names_deepsat(path):
        raise UserError(
            f"A list cannot name the chips of {path}. Training holds a share out by itself: data.val_share."
        )
    output_paths = list_existing_outputs(output_directory)
    storage.check_outputs(output_paths, overwrite)
    list_paths = output_paths[: len(SPLIT_NAMES)]
    if stale := next((file for file in list_paths if file.exists() and file.stem not in fractions_by_name), None):
        raise UserError(
            f"{stale} is no part of this split, and may share its ground. Move it, or choose another --out."
        )
    rasters = open_rasters(path, Options.parse(bands, gsd, nodata, "--"), refresh=True)
    pieces_prefix = f"{output_directory / PIECES_DIRECTORY_NAME}{os.sep}"
    input_files = (file for raster in rasters for file in (raster.header.path, *raster.header.dependencies))
    if located(path) in list_paths or any(file.startswith(pieces_prefix) for file in input_files):
        raise UserError(f"{path} would be replaced by its own split. Choose another --out.")
    labelling = Labelling(classes, ignore, None, label_column, background, "--")
    labelled = _labelled(path, rasters, labelling, os.fspath(labels) if labels else None, multi_label)
    coordinates = listed_coordinates(path, allow_missing=True)
    whole_images = labelled.image_labels is not None
    rules = Rules(
        tuple(fractions_by_name.values()), None if whole_images else tile, block, buffer, not whole_images, seed
    )
    if not (splits := divide(rasters, labelled.tally, rules)):
        side = max(max(raster.header.height, raster.header.width) for raster in rasters)
        such = f", such as --tile {side // 4}" if 64 <= side < 4 * tile and not whole_images else ""
        raise UserError(
            f"{path} is too small for {len(fractions_by_name)} splits. Lower --tile, --block or --buffer{such}."
        )
    parts = dict(zip(fractions_by_name, splits.parts, strict=True))
    listed_rasters = [raster for part in splits.parts for raster in part]
    if labelled.masks is not None:
        image_labels = read_labels_beside_masks(path)
    else:
        image_labels = labelled.image_labels or _find_lost_directory_labels(path, rasters, listed_rasters)
    columns = ListColumns(labelled.masks or {}, image_labels, label_column if whole_images else None, coordinates)
    write_lists(output_directory, parts, columns, overwrite)
    data_options: dict[str, object] = {}
    if any(raster.file is raster for raster in listed_rasters):  # Only pieces hold how they are read.
        data_options |= {"bands": bands, "gsd": gsd, "nodata": nodata}
    if not whole_images:
        data_options |= {"classes": classes, "ignore": ignore, "label_column": label_column, "background": background}
    if keys := [f"--config.data.{key}={value}" for key, value in data_options.items() if value is not None]:
        say(f"The lists do not hold how the files are read. Train with {shlex.join(keys)}")
    amounts = {name: labelled.tally(part).sum(0) for name, part in parts.items()}
    kept = sum(own.sum() for own in amounts.values())
    return {
        "method": str(splits),
        "blocks": splits.blocks,
        "buffer": splits.buffer,
        "lost_to_buffer": float(1 - kept / labelled.tally(rasters).sum()),
        "splits": {
            name: {
                "list": str(output_directory / f"{name}.csv"),
                "tiles": len(parts[name]),
                "asked": fractions_by_name[name],
                "fraction": float(own.sum() / kept),
                "class_shares": dict(zip(labelled.classes, (own / own.sum()).tolist(), strict=False)),
            }
            for name, own in amounts.items()
        },
    }


def audit(paths: Sequence[PathLike], buffer: float = 0, allow_unlocated: bool = False) -> dict[str, Any]:
    """Finds the tiles that share ground with one at another of `paths`, or lie within `buffer` metres of it.

    Without `allow_unlocated`, it refuses to report no leaks if a file has no georeferencing.
    """
    if len(paths) < 2 or not 0 <= buffer < math.inf:
        raise UserError("An audit compares two lists or folders, or more. --buffer must be at least 0.")
    sets = [open_rasters(os.fspath(path), Options(prefix="--"), refresh=True) for path in paths]
    rasters = [raster for own in sets for raster in own]
    ground, numbers = Footprints.of(rasters), np.split(np.arange(len(rasters)), np.cumsum(list(map(len, sets)))[:-1])
    leaks = []
    for one, other in itertools.combinations(range(len(sets)), 2):
        if (pairs := ground.near(numbers[one], numbers[other], buffer)).size:
            examples = [[rasters[number].header.path for number in pair] for pair in pairs.T[:_MOST_EXAMPLES]]
            tiles = [len(np.unique(side)) for side in pairs]
            leaks.append(
                {"between": [os.fspath(paths[one]), os.fspath(paths[other])], "tiles": tiles, "examples": examples}
            )
    if not (leaks or allow_unlocated):
        check_located(rasters)
    return {"leaks": leaks, "tiles": len(rasters), "without_georeferencing": int((~ground.placed).sum())}


def class_amounts(path: str, rasters: list[Raster], labelling: Labelling, where: str | None) -> dict[str, float]:
    """Pixels or images of each class. Empty without labels, or with a note if they cannot be read."""
    try:
        labelled = _labelled(path, rasters, labelling, where, multi_label=True)
    except UserError as error:
        say(f"No class shares for {path}: {error}")
        return {}
    return dict(zip(labelled.classes, labelled.tally(rasters).sum(0).tolist(), strict=False))


def _shares(fractions: str | Sequence[float]) -> dict[str, float]:
    try:
        numbers = [float(text.removesuffix("%")) for text in listed(fractions)]
    except ValueError:
        numbers = []
    total = sum(numbers)
    if (
        len(numbers) not in (2, 3)
        or min(numbers) < 0
        or not any(math.isclose(total, x, rel_tol=0.011) for x in (1, 100))
    ):
        raise UserError(
            f"--fractions is {fractions!r}. Give two or three shares that add up to 1, such as 0.6,0.2,0.2."
        )
    if not numbers[0] or not any(numbers[1:]):
        raise UserError(f"--fractions is {fractions!r}. Training and one other split need a share above 0.")
    return {name: number / total for name, number in zip(SPLIT_NAMES, numbers, strict=False) if number}


def _labelled(
    path: str, rasters: list[Raster], labelling: Labelling, where: str | None, multi_label: bool
) -> _Labelled:
    if layers := labelling.layers(path, rasters, where):
        masks = labelling.masks([(path, rasters, layers)])
        masks.labelled(rasters, path)
        if any(len(image_layers) > 1 for image_layers in layers.values()):
            say(f"Some images have several masks, which a list cannot hold. Give {where} as the labels again.")
            return _Labelled(masks.tally, masks.legend.names, {})
        return _Labelled(masks.tally, masks.legend.names, {image: layer for image, (layer,) in layers.items()})
    image_labels = read_image_labels(path, labelling.column, multi_label)
    if not image_labels and (directory_names := classes_by_image(path, [raster.header.path for raster in rasters])):
        image_labels = Labels.number(path, {image: [name] for image, name in directory_names.items()}, True)
    if image_labels:
        return _Labelled(image_labels.truth, image_labels.classes, None, image_labels)
    return _Labelled(lambda part: np.array([[raster.header.height * raster.header.width] for raster in part]), [])


def _find_lost_directory_labels(path: str, rasters: list[Raster], listed_rasters: list[Raster]) -> Labels | None:
    """Return the classes that directories give at `path`, if a list of paths alone would give others."""
    if not (directory_labels := read_directory_labels(path, rasters)):
        return None
    for raster in listed_rasters:
        (class_index,) = directory_labels.of[raster.header.path]
        if raster.file is not raster or directory_labels.classes[class_index] != Path(raster.header.path).parent.name:
            return directory_labels
    return None
