"""Writes rasters, with their labels, as a TFDS data set in ArrayRecord files."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grain
import numpy as np
import rasterio
from array_record.python.array_record_module import ArrayRecordWriter

from satjax import __version__, storage
from satjax.config import DEFAULT_BANDS
from satjax.data import records
from satjax.data.band_matching import alike
from satjax.data.labelling import Labelling, read_directory_labels, read_image_labels, read_labels_beside_masks
from satjax.data.opening import open_rasters
from satjax.data.packed_masks import MaskEncoder
from satjax.data.sampling import CropSampler
from satjax.data.source import Source
from satjax.errors import UserError
from satjax.geo.classes import Labels
from satjax.geo.control_points import ControlGrid, interpolate_control_grid
from satjax.geo.coordinates import listed_coordinates
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.places import Place
from satjax.geo.raster import Options, Raster
from satjax.geo.vrt_windows import format_relative_name
from satjax.messages import progress, say
from satjax.storage import PathLike

_SHARD_BYTES = 2**31  # A reader keeps every shard open, so 500 GB must stay well under the usual limit of 1,024.
_LARGEST_TILE = 4096
_THREADS = 8
_MAX_CHECKED_CROP_COUNT = 256
_TILE_GRID_NODE_COUNT = 5


class Packed(NamedTuple):
    folder: Path
    tiles: int
    masks: int
    classes: list[str]


class _Tile(NamedTuple):
    raster: Raster
    top: int
    left: int
    height: int
    width: int


def pack(
    path: PathLike,
    out: PathLike,
    bands: str | Sequence[str] | None = None,
    gsd: float | None = None,
    nodata: float | str | None = None,
    tile: int = 512,
    overwrite: bool = False,
    label_column: str | None = None,
    labels: PathLike | None = None,
    classes: object = None,
    ignore: object = None,
    background: str | None = None,
    multi_label: bool = False,
) -> Packed:
    """Packs the rasters at `path`, with their labels unless `labels` is "none", into the directory `out`.

    A side over twice `tile` is cut into tiles.
    """
    path, output_directory, tfds = os.fspath(path), storage.resolve_output_path(out).resolve(), records.import_tfds()
    if not 16 <= tile <= _LARGEST_TILE:
        raise UserError(f"--tile is {tile}. Use 16 to {_LARGEST_TILE}.")
    if records.names_records(path):
        raise UserError(f"{path} is a TFDS data set already. Give the rasters themselves.")
    if output_directory.is_mount():  # It could not be replaced at the end.
        raise UserError(f"{out} is a whole disk. Give --out a folder inside it.")
    entry_count = len(list(output_directory.iterdir())) if output_directory.is_dir() else 0
    if output_directory.is_file() or entry_count > int(records.is_packed(output_directory)):
        raise UserError(f"{out} holds something other than packed data. Choose another --out.")
    storage.check_outputs([output_directory], overwrite)
    options = Options.parse(bands, gsd, nodata, "--")
    rasters, names = alike(open_rasters(path, options, refresh=True), options, None, tuple(DEFAULT_BANDS.split(",")))
    source = Source(path, names, CropSampler(rasters, tile, 0, path))
    # It refuses undeclared nodata, which would be packed as valid.
    source.measure_bands(_THREADS, "--", min(len(source.sampler), _MAX_CHECKED_CROP_COUNT), checks_every_file=True)
    labelling = Labelling(classes, ignore, None, label_column, background, "--")
    labels_path = os.fspath(labels) if labels else None
    mask_encoder, image_labels = _read_labels(path, rasters, labelling, labels_path, multi_label)
    coordinates = listed_coordinates(path, allow_missing=True)
    frames = sorted({raster.header.place.crs for raster in rasters if raster.header.place})
    has_label_lists = bool(image_labels and any(len(indexes) != 1 for indexes in image_labels.of.values()))
    class_names = image_labels.classes if image_labels else []
    features = _create_features(tfds, source, bool(mask_encoder), class_names, has_label_lists, bool(coordinates))
    root = os.path.commonpath([Path(split_subdataset(raster.header.path)[1]).parent for raster in rasters])

    def encode(piece: _Tile) -> tuple[bytes, list[Any]] | None:
        raster, header = piece.raster, piece.raster.header
        pixels, valid = raster.read(*piece[1:])
        if not valid.any() and pixels.shape[:2] != (header.height, header.width):
            return None
        pixels = np.ascontiguousarray(source.select(raster, pixels))
        example: dict[str, Any] = {"image": pixels, "valid": valid, "gsd": np.array(raster.gsd or (np.nan, np.nan))}
        place = header.place and header.place.shifted(piece.top, piece.left)
        example |= {"name": format_relative_name(header.path, Path(root)).replace("./", "", 1), **_placed(place)}
        if mask_encoder:
            example |= mask_encoder.encode_tile(raster, piece[1:])
        if image_labels:
            class_indexes = image_labels.of[header.path]
            example["label"] = class_indexes if has_label_lists else class_indexes[0]
        if coordinates:
            example["coordinates"] = np.array(coordinates[header.path])
        georeference = place and (frames.index(place.crs), *place[1:])
        row = [*valid.shape, raster.gsd, zlib.crc32(pixels.data), georeference, _crop_control_grid(piece)]
        return features.serialize_example(example), row

    tiles = [piece for raster in rasters for piece in _cut(raster, tile)]
    # The records have a validity mask. A model keeps the value for its exports, whose input has none.
    nodata_values = source.reading()["declared_nodata"], options.nodata
    nodata_value = next((value for value in nodata_values if value is not None and math.isfinite(value)), None)
    description = {
        "format_version": records.FORMAT_VERSION,
        "satjax_version": __version__,
        "dtype": source.dtype,
        "bands": [dataclasses.asdict(band) | {"nodata": nodata_value} for band in source.bands],
        "crs": frames,
        **({"classes": class_names} if image_labels else {}),
        **(mask_encoder.describe_labels() if mask_encoder else {}),
    }
    if image_labels and len(tiles) > len(rasters):
        max_size = max(max(raster.header.height, raster.header.width) for raster in rasters)
        description["uncut_tile_size"] = -(-max_size // 2)
        say(f"Images are cut into tiles. To train a classifier, pack with --tile {description['uncut_tile_size']}.")
    encoded = grain.MapDataset.source(tiles).map(encode).to_iter_dataset(grain.ReadOptions(_THREADS, 2 * _THREADS))
    name = "_".join(re.findall(r"[a-z0-9]+", output_directory.name.lower()))
    name = name if name[:1].isalpha() else f"tiles_{name}".rstrip("_")
    with storage.publish_outputs([output_directory], overwrite) as staging_directory:
        inner = staging_directory / output_directory.name / records.TFDS_VERSION
        inner.mkdir(parents=True)
        with contextlib.closing(encoded.__iter__()) as stream:
            shown = progress(stream, total=len(tiles), desc="Packing", unit=" tiles", delay=2)
            rows, split = _write_shards(tfds, inner, name, iter(shown))
        text = f"Packed by satjax. Bands: {', '.join(source.names)}."
        tfds.folder_dataset.write_metadata(
            data_dir=inner, features=features, split_infos=[split], check_data=False, description=text
        )
        storage.write_text(inner / records.DESCRIPTION, json.dumps(description | {"records": rows}))
    return Packed(output_directory, len(rows), len(mask_encoder.layers) if mask_encoder else 0, class_names)


def _read_labels(
    path: str, rasters: list[Raster], labelling: Labelling, labels_path: str | None, multi_label: bool
) -> tuple[MaskEncoder | None, Labels | None]:
    """Return the pixel labels and the whole images' classes that training would find at `path`."""
    if labels_path == "none":
        return None, None
    try:
        if layers := labelling.layers(path, rasters, labels_path):
            return MaskEncoder.create(path, rasters, layers, labelling), read_labels_beside_masks(path)
        image_labels = read_image_labels(path, labelling.column, multi_label) or read_directory_labels(path, rasters)
    except UserError as error:
        raise UserError(f"{error} To pack the images alone, pass --labels none.") from error
    if any(option is not None for option in (labelling.classes, labelling.ignore, labelling.background)):
        raise UserError(f"--classes, --ignore and --background describe masks, and {path} has none. Give --labels.")
    return None, image_labels


def _create_features(
    tfds: Any, source: Source, has_masks: bool, class_names: list[str], has_label_lists: bool, has_coordinates: bool
) -> Any:
    def tensor(shape: tuple[int | None, ...], dtype: Any, encoding: str = "bytes") -> Any:
        return tfds.features.Tensor(shape=shape, dtype=np.dtype(dtype).type, encoding=encoding)

    features = {
        "image": tensor((None, None, len(source.names)), source.dtype),
        "valid": tensor((None, None), np.bool_, "zlib"),
        "gsd": tensor((2,), np.float64),
        "name": tfds.features.Text(),
        "crs": tfds.features.Text(),
        "transform": tensor((6,), np.float64),
    }
    if has_masks:
        features["mask"] = tensor((None, None, None), np.int32, "zlib")
        features["mask_valid"] = tensor((None, None), np.bool_, "zlib")
        features["mask_nodata"] = tensor((None, None), np.bool_, "zlib")
        features["mask_palette"] = tensor((256, 4), np.uint8, "zlib")
        features["mask_encoding"] = tensor((), np.int64, "none")
    if class_names:
        # TFDS stores names one to a line and strips them, which would drop or merge some.
        are_storable = all(name.strip().splitlines() == [name] for name in class_names)
        label = tfds.features.ClassLabel(names=class_names if are_storable else list(map(repr, class_names)))
        features["label"] = tfds.features.Sequence(label) if has_label_lists else label
    if has_coordinates:
        features["coordinates"] = tensor((2,), np.float64)
    return tfds.features.FeaturesDict(features)


def _cut(raster: Raster, tile: int) -> Iterator[_Tile]:
    def spans(length: int) -> list[tuple[int, int]]:
        """The last tile moves inwards. A narrow one would be enlarged in training."""
        if length <= 2 * tile:
            return [(0, length)]
        return [(min(start, length - tile), tile) for start in range(0, length, tile)]

    for (top, height), (left, width) in itertools.product(spans(raster.header.height), spans(raster.header.width)):
        yield _Tile(raster, top, left, height, width)


def _placed(place: Place | None) -> dict[str, Any]:
    crs = rasterio.CRS.from_wkt(place.crs).to_string() if place and place.crs else ""
    return {"crs": crs, "transform": np.array((place.grid if place else rasterio.Affine.identity())[:6], float)}


def _crop_control_grid(tile: _Tile) -> ControlGrid | None:
    """Return the control grid of `tile`, if GCPs or RPCs locate its file."""
    header = tile.raster.header
    if not header.control_grid or (tile.height, tile.width) == (header.height, header.width):
        return header.control_grid
    rows, columns = np.indices((_TILE_GRID_NODE_COUNT,) * 2).reshape(2, -1) / (_TILE_GRID_NODE_COUNT - 1)
    x_fractions = (tile.left + columns * tile.width) / header.width
    y_fractions = (tile.top + rows * tile.height) / header.height
    return tuple(interpolate_control_grid(header.control_grid, x_fractions, y_fractions).round(9).ravel().tolist())


def _write_shards(
    tfds: Any, folder: Path, name: str, encoded: Iterator[tuple[bytes, list[Any]]]
) -> tuple[list[list[Any]], Any]:
    """Straight into their files, in order. TFDS's own writer would shuffle through a second copy on the disk."""
    rows: list[list[Any]] = []
    lengths: list[int] = []
    total = 0
    for first in encoded:
        before, size = len(rows), 0
        with contextlib.closing(ArrayRecordWriter(str(folder / str(len(lengths))), "group_size:1,uncompressed")) as out:
            for record, row in itertools.chain([first], encoded):
                out.write(record)
                rows.append(row)
                size += len(record)
                if size >= _SHARD_BYTES:
                    break
        lengths.append(len(rows) - before)
        total += size
    for shard in range(len(lengths)):
        (folder / str(shard)).rename(folder / f"{name}-train.array_record-{shard:05}-of-{len(lengths):05}")
    return rows, tfds.core.SplitInfo(name="train", shard_lengths=lengths, num_bytes=total)
