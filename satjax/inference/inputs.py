"""Opens paths or arrays for a saved model: bands by name, and values by their units."""

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from satjax.data.band_matching import alike
from satjax.data.opening import open_rasters
from satjax.data.sampling import CropSampler
from satjax.data.source import Source
from satjax.data.types import Band, Ground
from satjax.errors import UserError
from satjax.geo import cog
from satjax.geo.common_names import match_names
from satjax.geo.header import Header, memory_layout
from satjax.geo.raster import Options, Raster, apply_options
from satjax.geo.validity import compute_valid_mask
from satjax.inference.network import Network
from satjax.inference.passes import model_options
from satjax.messages import say
from satjax.storage import PathLike
from satjax.threads import usable_cores
from satjax.weights import meaning
from satjax.weights.pretrained import Pretrained

Images = PathLike | np.ndarray
_SAMPLE_SIDE, _SAMPLES = 256, 64


class Input(NamedTuple):
    source: Source
    bands: tuple[Band, ...]  # The model's statistics, in the data's stored values.
    ground: Ground


def open_input(
    network: Network, images: Images, given: Options, any_range: bool, out: Path | None, data_statistics: bool = False
) -> Input:
    """Earlier results below `out` are no input. With `data_statistics`, the images are normalized by their own."""
    weights, options = network.weights, model_options(given, network.weights)
    if isinstance(images, np.ndarray):
        path, rasters, reading = "the array", _array_rasters(images, network, given), None
    elif isinstance(images, str | os.PathLike):
        path, reading = os.fspath(images), weights.description
        if out and Path(path).expanduser().resolve() == out.resolve():
            raise UserError(f"The result would replace {path}, which is the input. Choose another --out.")
        rasters = open_rasters(path, options, refresh=True)
        rasters = cog.without_results(rasters, out) if out else rasters
    else:
        raise UserError(
            f"Cannot read a {type(images).__name__}. Give an array, or the path of a raster, folder or CSV list."
        )
    rasters, names = alike(rasters, options, network.bands, (), reading)
    source = Source(path, names, CropSampler(rasters, _SAMPLE_SIDE, 0, path))
    measured = source.measure_bands(
        usable_cores(), "--", min(_SAMPLES, 2 * len(source.sampler)), checks_every_file=True
    )
    bands = network.inherit_categorical_flags(
        measured if data_statistics else _normalize_bands(weights, measured, source.dtype, any_range)
    )
    source.set_categorical_bands(bands)
    # Without the data's median GSD, so that a file's result does not depend on the files beside it.
    return Input(source, bands, meaning.inherited_ground(weights, None))


def _normalize_bands(weights: Pretrained, measured: list[Band], dtype: str, any_range: bool) -> list[Band]:
    """Never takes the data's statistics: the results of separate calls must be comparable."""
    default_weights = meaning.apply_default_statistics(weights)
    if cause := meaning.explain_missing_statistics(default_weights, measured, dtype):
        example = ",".join(f"{band.name}@STEP" for band in weights.bands)
        raise UserError(
            f"{meaning.explain_missing_statistics(weights, measured, dtype) or cause}. Say how much of the data's "
            f"decoded value one of 255 steps is, with --model-bands {example}. Or pass --data-statistics, whose "
            "features can be compared only within one call."
        )
    if default_weights is not weights:
        say("The weights' normalisation is not known, so ImageNet's is used. --data-statistics takes the data's.")
    remedy = "If the encoding is right and only the terrain differs, give --any-range." * (not any_range)
    return meaning.model_bands(default_weights, measured, dtype, remedy, any_range)


def _array_rasters(images: np.ndarray, network: Network, options: Options) -> list[Raster]:
    """An array declares nothing, so it is taken to hold what the model's own files did."""
    options = dataclasses.replace(options, nodata=network.nodata) if options.nodata is None else options
    count = len(options.bands or network.bands)
    if images.ndim not in (3, 4) or images.shape[-1] != count or images.dtype.kind not in "uif" or not images.size:
        raise UserError(
            f"The array is {images.dtype} {list(images.shape)}. "
            f"Give [height, width, {count}] ({','.join(options.bands or network.bands)}), or a stack of those."
        )
    names = options.bands or network.bands
    declared_names = {band.name for band in options.declarations}
    model_bands = {band.name: dataclasses.asdict(band) for band in network.weights.bands}
    bands = [
        ({} if name in declared_names else model_bands.get(model_name, {})) | {"name": name}
        for name, model_name in zip(names, match_names(names, network.bands), strict=True)
    ]
    stack = images.reshape(-1, *images.shape[-3:])
    hidden: Any = _compute_masked_pixels(stack, options.nodata) if np.ma.isMaskedArray(stack) else None
    stack = np.asarray(stack)
    layout = memory_layout(stack.dtype.name, bands, hidden is not None)
    sums = (
        zlib.crc32(np.ascontiguousarray(x).data, 0 if hidden is None else int(hidden[n].sum()))
        for n, x in enumerate(stack)
    )
    headers = [
        Header(f"image {n:09}", (0, 0), own, stack.shape[1], stack.shape[2], None, layout) for n, own in enumerate(sums)
    ]

    numbers = {header.path: number for number, header in enumerate(headers)}

    def read(header: Header) -> tuple[np.ndarray, np.ndarray | None]:
        return stack[numbers[header.path]], None if hidden is None else ~hidden[numbers[header.path]]

    return apply_options(headers, options, read)


def _compute_masked_pixels(images: Any, nodata: float | None) -> np.ndarray:
    """Returns which pixels of the masked array `images` [..., bands] its mask makes invalid.

    rasterio masks each band that equals the file's nodata value, and sets `fill_value` to it. Such values follow the
    rule for files. Any other masked value makes its pixel invalid.
    """
    mask = np.ma.getmaskarray(images)
    is_invalid = np.asarray(mask.any(-1))
    pixels = images.data[is_invalid]
    pixel_masks = mask[is_invalid]
    is_valid = np.zeros(len(pixels), bool)
    for value in [float(images.fill_value), *([] if nodata is None else [nodata])]:
        masks_only_nodata = (~pixel_masks | (pixels == value)).all(-1)
        is_valid |= masks_only_nodata & compute_valid_mask(pixels, [value] * pixels.shape[-1])
    is_invalid[is_invalid] = ~is_valid
    return is_invalid
