"""Writes the lists of a split, with a VRT piece for each part of a raster."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from satjax import storage
from satjax.csv_files import write_csv
from satjax.geo.classes import Labels
from satjax.geo.coordinates import Coordinates
from satjax.geo.label_cells import format_label_cells, name_key
from satjax.geo.mask_layers import Layer, MaskFile
from satjax.geo.raster import Raster
from satjax.geo.vrt_windows import create_image_vrt, create_mask_vrt, format_relative_name

SPLIT_NAMES = ("train", "val", "test")
PIECES_DIRECTORY_NAME = ".pieces"  # Hidden, so that the pieces are never read as more images.
_MAX_STEM_LENGTH = 48  # At up to 4 bytes a character, a piece's name stays within 255 bytes.


@dataclasses.dataclass(frozen=True)
class ListColumns:
    """What the lists hold beside each image. The mappings are by the image's path."""

    masks: Mapping[str, Layer]
    labels: Labels | None
    label_column: str | None  # A second title for the labels, for a config that names it.
    coordinates: Coordinates


def list_existing_outputs(output_directory: Path) -> list[Path]:
    """Return the paths of all three lists, and of the pieces of an earlier split with their sidecars."""
    old_pieces = sorted((output_directory / PIECES_DIRECTORY_NAME).glob("satjax_*.vrt*"))
    return [*(output_directory / f"{name}.csv" for name in SPLIT_NAMES), *old_pieces]


def write_lists(
    output_directory: Path, splits: Mapping[str, Sequence[Raster]], columns: ListColumns, overwrite: bool
) -> None:
    """Publish a list for each of `splits` and its pieces, replacing the earlier split entirely or not at all."""
    pieces_directory = output_directory / PIECES_DIRECTORY_NAME
    pieces: dict[Path, str] = {}

    def add_piece(source_path: str, raster: Raster, xml: str) -> str:
        # Named by its content, so that a copy of an earlier list cannot silently refer to other ground.
        stem = re.sub(r"\W", "_", Path(source_path).stem)[-_MAX_STEM_LENGTH:]
        top, left = raster.corner
        path = pieces_directory / f"satjax_{stem}_{top:06}_{left:06}_{storage.digest(xml)[:12]}.vrt"
        pieces[path] = xml
        return str(path)

    tables = {name: _create_table(rasters, columns, output_directory, add_piece) for name, rasters in splits.items()}
    output_paths = list(dict.fromkeys([*list_existing_outputs(output_directory), *pieces]))
    with storage.publish_outputs(output_paths, overwrite) as staging_directory:
        if pieces:
            (staging_directory / PIECES_DIRECTORY_NAME).mkdir()
        for path, xml in pieces.items():
            (staging_directory / PIECES_DIRECTORY_NAME / path.name).write_text(xml, encoding="utf-8", newline="")
        for name, table in tables.items():
            write_csv(staging_directory / f"{name}.csv", table)


def _create_table(
    rasters: Sequence[Raster],
    columns: ListColumns,
    output_directory: Path,
    add_piece: Callable[[str, Raster, str], str],
) -> list[tuple[str, ...]]:
    """Return the header and the rows of one list. `add_piece` stores a VRT and returns its path."""
    pieces_directory = output_directory / PIECES_DIRECTORY_NAME

    def format_image_cell(raster: Raster) -> str:
        path = raster.header.path
        if raster.file is not raster:
            path = add_piece(path, raster, create_image_vrt(raster, pieces_directory))
        return format_relative_name(path, output_directory)

    def format_mask_cell(raster: Raster) -> str:
        if not (mask := columns.masks.get(raster.header.path)):
            return ""
        path = mask.path
        if isinstance(mask, MaskFile) and raster.file is not raster and not (mask.header.place and raster.header.place):
            path = add_piece(path, raster, create_mask_vrt(mask.header, raster, pieces_directory))
        return format_relative_name(path, output_directory)

    images = [raster.header.path for raster in rasters]
    table = [["image", *map(format_image_cell, rasters)]]
    if columns.masks:
        table.append(["mask", *map(format_mask_cell, rasters)])
    if labels := columns.labels:
        label_sets = [[labels.classes[index] for index in labels.of[image]] for image in images]
        cells = format_label_cells(label_sets, labels.classes)
        table.append(["label", *cells])
        if columns.label_column and name_key(columns.label_column) != "label":
            table.append([columns.label_column, *cells])
    for axis, title in enumerate(("latitude", "longitude") if columns.coordinates else ()):
        degrees = (columns.coordinates[image][axis] for image in images)
        table.append([title, *("" if math.isnan(value) else str(value) for value in degrees)])
    return list(zip(*table, strict=True))
