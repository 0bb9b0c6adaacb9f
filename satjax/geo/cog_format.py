"""The bytes of a Cloud-Optimised GeoTIFF: compressed tiles, and the TIFF directories that index them.

GDAL's COG driver is not used for this. It visits every tile of the extent, however few hold data, and rasterio does
not report a write that fails when the file is closed. GDAL still encodes all the metadata.
"""

import enum
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class _Tag(enum.IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    SAMPLES_PER_PIXEL = 277
    PLANAR_CONFIGURATION = 284
    PREDICTOR = 317
    COLORMAP = 320
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    GDAL_NODATA = 42113


class _Field(NamedTuple):
    type_code: int
    value_count: int
    data: bytes


_SHORT, _LONG, _LONG8 = 3, 4, 16
_FIELD_DTYPES = {1: "u1", 2: "u1", _SHORT: "<u2", _LONG: "<u4", 12: "<f8", _LONG8: "<u8"}
_OVERVIEW_FLAG, _MASK_FLAG = 1, 4
_DEFLATE, _TRANSPARENCY_MASK = 8, 4
_FRAME_SIZE = 4  # Of the byte count before each tile, and of the repeated bytes after it.
_MAX_EMPTY_TILE_BYTES = 2**23
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**20  # Less a margin for the directories.


class TileRecord(NamedTuple):
    """The location of `encode_tile`'s result in a spool file. `sizes` are those of the pixels and of any mask."""

    offset: int
    sizes: tuple[int, ...]


class EncodedLevel(NamedTuple):
    """The full resolution or one overview. `records` has the tiles that hold data, by row and column."""

    height: int
    width: int
    records: Mapping[tuple[int, int], TileRecord]


def get_predictor(dtype: str, is_categorical: bool) -> int:
    """Return TIFF's code for no predictor, for horizontal differencing, or for its floating-point form."""
    return 1 if is_categorical else 3 if np.dtype(dtype).kind == "f" else 2


def encode_tile(tile: np.ndarray, band_count: int, predictor: int) -> list[bytes]:
    """Compress `tile` [bands, height, width], and separately its mask, which is any band after `band_count`."""
    samples = np.ascontiguousarray(tile[:band_count].transpose(1, 2, 0)).reshape(tile.shape[1], -1)
    if predictor == 3:  # Each row holds the most significant bytes of its samples first.
        samples = samples[..., None].view(np.uint8)[..., ::-1].transpose(0, 2, 1).reshape(len(samples), -1)
    if predictor > 1:
        samples = np.hstack([samples[:, :band_count], samples[:, band_count:] - samples[:, :-band_count]])
    # After differencing, matching only runs is as compact as a search for repeats, and faster.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE if predictor > 1 else zlib.Z_DEFAULT_STRATEGY)
    streams = [compressor.compress(samples.tobytes()) + compressor.flush()]
    streams += [zlib.compress(np.packbits(mask > 0, axis=1).tobytes()) for mask in tile[band_count:]]
    return [struct.pack("<I", len(stream)) + stream + stream[-_FRAME_SIZE:] for stream in streams]


def write_cog_file(
    path: Path,
    template: bytes,
    levels: Sequence[EncodedLevel],
    empty_record: TileRecord,
    read_spool: Callable[[int, int], bytes],
) -> None:
    """Write `levels` to `path`, with the metadata, tile size and predictor of the TIFF file `template`.

    libtiff cannot read a tile that is left out, so each empty tile gets a copy of `empty_record`. Where the copies
    would outweigh the data, all empty tiles of a level share one, which gives up only the row-major tile order.
    """
    fields = _parse_first_directory(template)
    tile_size = int.from_bytes(fields[_Tag.TILE_WIDTH].data, "little")
    records, record_indices = [empty_record], []
    for level in levels:
        index_grid = np.zeros((-(-level.height // tile_size), -(-level.width // tile_size)), np.int64)
        for position in sorted(level.records):
            index_grid[position] = len(records)
            records.append(level.records[position])
        record_indices.append(index_grid.ravel())
    sizes = np.array([record.sizes for record in records])
    empty_count = sum(map(len, record_indices)) - (len(records) - 1)
    is_row_major = empty_count * sizes[0].sum() <= max(sizes.sum(), _MAX_EMPTY_TILE_BYTES)
    stored_indices = record_indices if is_row_major else list(map(np.unique, record_indices))

    data_size, tile_offsets = 0, list[np.ndarray]()
    for indices, stored in zip(record_indices[::-1], stored_indices[::-1], strict=True):  # The coarsest level first.
        end_offsets = data_size + sizes[stored].cumsum().reshape(len(stored), -1)
        offsets = end_offsets - sizes[stored] + _FRAME_SIZE
        tile_offsets.insert(0, offsets if is_row_major else offsets[np.searchsorted(stored, indices)])
        data_size = int(end_offsets[-1, -1])
    byte_counts = [sizes[indices] - 2 * _FRAME_SIZE for indices in record_indices]
    is_bigtiff = data_size + len(template) * len(levels) + 8 * sum(map(np.size, byte_counts)) > _MAX_CLASSIC_TIFF_BYTES

    def serialize_header(header_size: int) -> bytes:
        offsets = [level_offsets + header_size for level_offsets in tile_offsets]
        directories = _create_directories(fields, levels, offsets, byte_counts, is_bigtiff)
        return _serialize_directories(directories, _format_layout(is_row_major, sizes.shape[1] > 1), is_bigtiff)

    with path.open("wb") as file:
        file.write(serialize_header(len(serialize_header(0))))
        for index in np.concatenate(stored_indices[::-1]):
            file.write(read_spool(records[index].offset, sum(records[index].sizes)))


def _parse_first_directory(tiff: bytes) -> dict[int, _Field]:
    """Return the fields of a little-endian classic TIFF, by tag."""
    (directory_offset,) = struct.unpack_from("<I", tiff, 4)
    (field_count,) = struct.unpack_from("<H", tiff, directory_offset)
    fields = {}
    for entry_offset in range(directory_offset + 2, directory_offset + 2 + 12 * field_count, 12):
        tag, type_code, value_count, pointer = struct.unpack_from("<HHII", tiff, entry_offset)
        size = value_count * np.dtype(_FIELD_DTYPES[type_code]).itemsize
        start = pointer if size > 4 else entry_offset + 8
        fields[tag] = _Field(type_code, value_count, tiff[start : start + size])
    return fields


def _create_field(type_code: int, values: int | np.ndarray) -> _Field:
    return _Field(type_code, np.size(values), np.asarray(values).astype(_FIELD_DTYPES[type_code]).tobytes())


def _create_directories(
    fields: dict[int, _Field],
    levels: Sequence[EncodedLevel],
    tile_offsets: Sequence[np.ndarray],
    byte_counts: Sequence[np.ndarray],
    is_bigtiff: bool,
) -> list[dict[int, _Field]]:
    """Return the directories in GDAL's order: the image, its mask, the overviews, and their masks."""
    overview_fields: dict[int, _Field] = {tag: fields[tag] for tag in _Tag if tag in fields}
    mask_fields: dict[int, _Field] = {
        _Tag.BITS_PER_SAMPLE: _create_field(_SHORT, 1),
        _Tag.COMPRESSION: _create_field(_SHORT, _DEFLATE),
        _Tag.PHOTOMETRIC: _create_field(_SHORT, _TRANSPARENCY_MASK),
        _Tag.SAMPLES_PER_PIXEL: _create_field(_SHORT, 1),
        _Tag.PLANAR_CONFIGURATION: fields[_Tag.PLANAR_CONFIGURATION],
        _Tag.TILE_WIDTH: fields[_Tag.TILE_WIDTH],
        _Tag.TILE_HEIGHT: fields[_Tag.TILE_HEIGHT],
    }

    def create_directory(level_index: int, is_mask: int) -> dict[int, _Field]:
        subfile_type = (_OVERVIEW_FLAG if level_index else 0) | (_MASK_FLAG if is_mask else 0)
        return (mask_fields if is_mask else overview_fields if level_index else fields) | {
            _Tag.SUBFILE_TYPE: _create_field(_LONG, subfile_type),
            _Tag.WIDTH: _create_field(_LONG, levels[level_index].width),
            _Tag.HEIGHT: _create_field(_LONG, levels[level_index].height),
            _Tag.TILE_OFFSETS: _create_field(_LONG8 if is_bigtiff else _LONG, tile_offsets[level_index][:, is_mask]),
            _Tag.TILE_BYTE_COUNTS: _create_field(_LONG, byte_counts[level_index][:, is_mask]),
        }

    return [
        create_directory(level_index, is_mask)
        for level_indices in (range(1), range(1, len(levels)))
        for is_mask in range(byte_counts[0].shape[1])
        for level_index in level_indices
    ]


def _format_layout(is_row_major: bool, has_mask: bool) -> bytes:
    """Return the text after the TIFF signature that tells GDAL how the file is ordered."""
    text = "LAYOUT=IFDS_BEFORE_DATA\n"
    text += "BLOCK_ORDER=ROW_MAJOR\n" if is_row_major else ""
    text += "BLOCK_LEADER=SIZE_AS_UINT4\nBLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
    text += "MASK_INTERLEAVED_WITH_IMAGERY=YES\n" if has_mask else ""
    return _pad_to_word(f"GDAL_STRUCTURAL_METADATA_SIZE={len(text):06} bytes\n{text}".encode())


def _serialize_directories(directories: Sequence[dict[int, _Field]], layout: bytes, is_bigtiff: bool) -> bytes:
    """Return the signature, `layout`, `directories` and their long values. The tile indexes come last."""
    signature = b"II+\0\x08\0\0\0" if is_bigtiff else b"II*\0"
    count_format = struct.Struct("<Q" if is_bigtiff else "<H")
    pointer_format = struct.Struct("<Q" if is_bigtiff else "<I")
    entry_format = struct.Struct("<HHQ8s" if is_bigtiff else "<HHI4s")
    directory_sizes = [
        count_format.size + len(fields) * entry_format.size + pointer_format.size for fields in directories
    ]
    *directory_offsets, values_offset = np.cumsum(
        [len(signature) + pointer_format.size + len(layout), *directory_sizes]
    )
    values, pointers = bytearray(), {}
    keys = [(index, tag) for index, fields in enumerate(directories) for tag in fields]
    for index, tag in sorted(keys, key=lambda key: key[1] in (_Tag.TILE_OFFSETS, _Tag.TILE_BYTE_COUNTS)):
        if len(directories[index][tag].data) > pointer_format.size:
            pointers[index, tag] = pointer_format.pack(values_offset + len(values))
            values += _pad_to_word(directories[index][tag].data)
    header = signature + pointer_format.pack(directory_offsets[0]) + layout
    for index, (fields, next_offset) in enumerate(zip(directories, [*directory_offsets[1:], 0], strict=True)):
        header += count_format.pack(len(fields))
        for tag, field in sorted(fields.items()):
            header += entry_format.pack(tag, field.type_code, field.value_count, pointers.get((index, tag), field.data))
        header += pointer_format.pack(next_offset)
    return header + values


def _pad_to_word(data: bytes) -> bytes:
    return data + bytes(len(data) % 2)
