"""Reads prepared TFDS data sets, ours and others', as rasters. TensorFlow is never needed."""

import dataclasses
import enum
import functools
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from satjax import storage
from satjax.data.example_fields import get_first_bytes, split_features
from satjax.errors import UserError
from satjax.geo.header import Header, Layout, memory_layout
from satjax.geo.mask_layers import Patch, Value, mask_patch
from satjax.geo.places import Place
from satjax.geo.raster import Stored
from satjax.messages import first_line, progress

PREFIX = "tfds:"
FORMAT_VERSION = 3
TFDS_VERSION = "1.0.0"
DESCRIPTION = "satjax.json"


class MaskEncoding(enum.IntEnum):
    """What the numbers in a record's `mask` feature are."""

    CODES = 0
    PICTURE_PALETTE = 1  # Codes that a picture editor may have renumbered. Formats 1 and 2 assume it of all.
    VALUE_INDEXES = 2  # Into the description's `mask_values`.


def import_tfds() -> Any:
    try:
        import tensorflow_datasets
    except ModuleNotFoundError as error:
        raise UserError('TFDS data needs the tfds extra: pip install ".[tfds]" in satjax\'s folder.') from error
    return tensorflow_datasets


def is_packed(folder: Path) -> bool:
    return (folder / TFDS_VERSION / DESCRIPTION).is_file()


def names_records(source: str) -> bool:
    return source.startswith(PREFIX) or is_packed(Path(source).expanduser())


def open_records(source: str) -> tuple[list[Header], Callable[[Header], Stored]]:
    """One header a record, and the function that reads a record whole. `source` is "tfds:NAME[@SPLIT]"."""
    folder, info, numbers, read = _open(source)
    if (folder / DESCRIPTION).exists():
        headers, decode = _packed(folder, list(numbers), list(numbers.values()))
    else:
        headers, decode = _foreign(info, list(numbers), read)
    return sorted(headers), lambda header: read(decode, header.path)


def read_description(source: str) -> dict[str, Any]:
    """Return what `satjax pack` stored beside the records of `source`. Empty for any other data set."""
    return _load_description(_find(_split_source(source)[0]))


def read_coordinates(source: str) -> dict[str, tuple[float, float]]:
    """Return the latitude and longitude that a list gave each record, by its header's path. Empty if it gave none."""
    directory, info, record_indexes, read = _open(source)
    if "coordinates" not in info.features or not (directory / DESCRIPTION).exists():
        return {}

    def decode(record: bytes) -> tuple[float, float]:
        return tuple(np.frombuffer(get_first_bytes(split_features(record)[b"coordinates"]), np.float64).tolist())

    paths = progress(record_indexes, desc="Reading coordinates", unit=" images", delay=2)
    coordinates = {path: read(decode, path) for path in paths}
    if missing_path := next((path for path, point in coordinates.items() if np.isnan(point).any()), None):
        raise UserError(f"{missing_path} has no coordinates. Fill in the list that was packed, and pack it again.")
    return coordinates


def read_classes(source: str) -> dict[str, list[str]]:
    """Each record's class names, by its header's path."""
    (folder, info, numbers, read), tfds = _open(source), import_tfds()
    inner = {key: getattr(kind, "feature", kind) for key, kind in info.features.items()}  # That of a sequence.
    keys = [key for key, kind in inner.items() if isinstance(kind, tfds.features.ClassLabel)]
    keys = [key for key in keys if key in (info.supervised_keys or ())] or keys
    if len(keys) != 1:
        raise UserError(f"{folder} needs one class label feature. It has {', '.join(info.features)}.")
    description = _load_description(folder)
    if tile_size := description.get("uncut_tile_size"):
        raise UserError(
            f"The images of {folder} were cut into tiles, which need not show their image's classes. "
            f"Pack them again with --tile {tile_size}."
        )
    # TFDS keeps names one to a line and stripped, so the description has the exact ones.
    get_name = description["classes"].__getitem__ if "classes" in description else inner[keys[0]].int2str

    def decode(record: bytes) -> list[str]:
        codes = tfds.proto.tf_example_pb2.Example.FromString(record).features.feature[keys[0]].int64_list.value
        return [get_name(code) for code in codes if code >= 0]

    return {path: read(decode, path) for path in progress(numbers, desc="Reading labels", unit=" images", delay=2)}


@dataclasses.dataclass(frozen=True)
class PackedMask:
    path: str
    identity: object
    read_whole: Callable[[str], list[Any]]
    values: list[Value]

    @property
    def files(self) -> list[str]:
        """Packed masks have no files of their own."""
        return []

    def read(self, image: Header, window: Window) -> Patch:
        *planes, palette, encoding = self.read_whole(self.path)
        stored, valid, is_nodata = (plane[window.toslices()] for plane in planes)
        if encoding == MaskEncoding.VALUE_INDEXES:
            patch, indexes = Patch.of(np.where(valid, stored[..., 0], -1))
            return patch._replace(values=[None if index < 0 else self.values[index] for index in indexes])
        nodata = next(iter(stored[is_nodata][:1, 0].tolist()), None)
        is_picture = encoding == MaskEncoding.PICTURE_PALETTE
        return mask_patch(self.path, stored, valid | is_nodata, palette if palette.any() else None, nodata, is_picture)


def open_masks(source: str) -> dict[str, PackedMask]:
    """By the header's path. Empty unless `satjax pack` found masks."""
    (folder, info, numbers, read), parse = _open(source), import_tfds().proto.tf_example_pb2.Example.FromString
    if "mask_valid" not in info.features:
        return {}

    def decode(record: bytes) -> list[Any]:
        features = parse(record).features.feature
        shape = tuple(features["mask/shape"].int64_list.value)

        def tensor(key: str, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
            if key not in features:  # Format 1 does not tell nodata from no mask.
                return np.zeros(shape, dtype)
            return np.frombuffer(zlib.decompress(features[key].bytes_list.value[0]), dtype).reshape(shape)

        planes = [tensor(f"{key}/value", bool, shape[:2]) for key in ("mask_valid", "mask_nodata")]
        has_encoding = "mask_encoding" in features
        encoding = features["mask_encoding"].int64_list.value[0] if has_encoding else MaskEncoding.PICTURE_PALETTE
        return [tensor("mask/value", np.int32, shape), *planes, tensor("mask_palette", np.uint8, (256, 4)), encoding]

    packed = (folder / DESCRIPTION).stat().st_mtime_ns
    values = [Value(*fields) for fields in _load_description(folder).get("mask_values", ())]
    return {path: PackedMask(path, packed, functools.partial(read, decode), values) for path in numbers}


def _split_source(source: str) -> tuple[str, str | None]:
    """Return the name and the split in "tfds:NAME[@SPLIT]". A packed directory's own name may hold an @."""
    text = source.removeprefix(PREFIX)
    match = None if is_packed(Path(text).expanduser()) else re.fullmatch(r"(?s)(.*)@([^@/]*)", text)
    return (match[1], match[2]) if match else (text, None)


def _load_description(directory: Path) -> dict[str, Any]:
    path = directory / DESCRIPTION
    try:
        description = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Copy the data set again.") from error
    if description.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{directory} was packed by a newer satjax. Upgrade satjax.")
    return description


def _open(source: str) -> tuple[Path, Any, dict[str, int], Callable[[Callable[[bytes], Any], str], Any]]:
    """The folder, its TFDS info, each record's path with its number, and a function that decodes the one at a path."""
    name, split = _split_source(source)
    folder, tfds = _find(name), import_tfds()
    try:
        builder = tfds.builder_from_directory(folder)
        if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
            raise UserError(
                f"{folder} is not in ArrayRecord files, so it cannot be read in random order. "
                "Prepare it with file_format='array_record', or run tfds convert_format."
            )
        splits = builder.info.splits
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if any(part.strip().partition("[")[0] not in splits for part in split.split("+")):
            raise UserError(f"{folder} has no split {split!r}. Add @SPLIT, with one of {', '.join(splits)}.")
        parts = splits[split].file_instructions
        records = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    except (ValueError, AssertionError, OSError) as error:
        raise UserError(f"Cannot open {source}: {first_line(error)}") from error
    if missing := next((part.filename for part in parts if not Path(part.filename).is_file()), None):
        raise UserError(f"{missing} is missing. Copy the data set again.")
    # A record's number in its whole split names it, so that two slices which overlap are seen to.
    firsts = {
        os.fspath(path): (each, first)
        for each, info in splits.items()
        for path, first in zip(info.filepaths, np.cumsum([0, *info.shard_lengths]).tolist(), strict=False)
    }
    places = [
        (firsts[part.filename][0], firsts[part.filename][1] + part.skip + offset)
        for part in parts
        for offset in range(part.take)
    ]
    if not places:
        raise UserError(f"{source} has no examples.")
    paths = [f"{folder}{os.sep}{each}{os.sep}{number:08}" for each, number in places]
    positions = {path: position for position, path in enumerate(paths)}

    def read(decode: Callable[[bytes], Any], path: str) -> Any:
        try:
            return decode(records[positions[path]])
        except Exception as error:  # From ArrayRecord's checksums, protobuf or an image decoder.
            raise UserError(f"Cannot read record {path}: {first_line(error)}. Copy the data set again.") from error

    return folder, builder.info, {path: number for path, (_, number) in zip(paths, places, strict=True)}, read


def _find(name: str) -> Path:
    """Only local folders: TFDS's own search may ask a cloud bucket."""
    home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    for root in (Path(name).expanduser(), home / name.replace(":", "/")) if name.strip() else ():
        found = [path.parent for depth in range(3) for path in root.glob("*/" * depth + "dataset_info.json")]
        found = [path for path in found if path == root or re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
        if len(kinds := sorted({str(path.parent) for path in found})) > 1:
            raise UserError(f"tfds:{name} could be any of {', '.join(kinds[:8])}. Name one.")
        if found:
            return max(found, key=lambda path: list(map(int, re.findall(r"\d+", path.name)))).resolve()
    raise UserError(f"No prepared TFDS data set is at {name!r}, nor under {home}. satjax downloads none.")


def _packed(folder: Path, paths: list[str], numbers: list[int]) -> tuple[list[Header], Callable[[bytes], Stored]]:
    description = _load_description(folder)
    layout = memory_layout(description["dtype"], description["bands"], has_mask=True)
    headers = []
    for path, number in zip(paths, numbers, strict=True):
        # Format 1 has no georeference, and format 2 no control grid.
        height, width, gsd, checksum, place, grid = (description["records"][number] + [None] * 2)[:6]
        place = place and Place(description["crs"][place[0]], tuple(place[1]), *place[2:])
        header = Header(path, (0, 0), checksum, height, width, gsd and tuple(gsd), layout, place)
        headers.append(header._replace(control_grid=tuple(grid)) if grid else header)
    parse_feature = import_tfds().proto.tf_feature_pb2.Feature.FromString

    def decode(record: bytes) -> Stored:
        """Returns a view of the pixels in `record`. The protobuf library would copy them twice, holding the GIL."""
        features = split_features(record)
        shape = tuple(parse_feature(bytes(features[b"image/shape"])).int64_list.value)
        pixels = np.frombuffer(get_first_bytes(features[b"image/value"]), layout.dtype).reshape(shape)
        return pixels, _inflated(bytes(get_first_bytes(features[b"valid/value"]))).reshape(shape[:2])

    return headers, decode


@functools.lru_cache(maxsize=4)  # Nearly all tiles have the same, full mask.
def _inflated(valid: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(valid), bool)


def _foreign(
    info: Any, paths: list[str], read: Callable[[Callable[[bytes], Stored], str], Stored]
) -> tuple[list[Header], Callable[[bytes], Stored]]:
    features = import_tfds().features
    keys = [key for key, kind in info.features.items() if isinstance(kind, features.Image | features.Tensor)]
    keys = [key for key in keys if len(info.features[key].shape) == 3]
    preferred = [key for key in ((info.supervised_keys or [None])[0], "image") if key in keys]
    if not preferred and len(keys) != 1:
        raise UserError(
            f"{info.data_dir} needs one image feature, or one named image. It has {', '.join(info.features)}."
        )
    key = (preferred or keys)[0]
    feature, only_image = info.features[key], features.FeaturesDict({key: info.features[key]})

    def decode(record: bytes) -> Stored:
        return np.atleast_3d(only_image.deserialize_example_np(record)[key]), None

    shapes = [tuple(feature.shape)] * len(paths)
    if None in feature.shape:
        mark = storage.digest(paths, Path(info.data_dir, "dataset_info.json").stat().st_mtime_ns)
        cache = storage.cache_folder("index") / f"{mark}.json"
        if not cache.exists():
            sizes = [read(decode, path)[0].shape for path in progress(paths, desc="Indexing", unit=" images", delay=2)]
            storage.write_text(cache, json.dumps(sizes))
        shapes = json.loads(cache.read_text(encoding="utf-8"))

    @functools.cache
    def layout(count: int) -> Layout:
        is_photo = isinstance(feature, features.Image) and count == 3
        bands = [{"colour": colour} for colour in ("red", "green", "blue")] if is_photo else [{}] * count
        return memory_layout(np.dtype(feature.np_dtype).name, bands, has_mask=False)

    return [
        Header(path, (int(info.dataset_size), 0), 0, height, width, None, layout(count))
        for path, (height, width, count) in zip(paths, shapes, strict=True)
    ], decode
