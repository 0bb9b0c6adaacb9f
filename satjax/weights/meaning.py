"""Matches data to what weights expect: bands by name, values by their units, and the ground distance."""

import dataclasses
import math
from collections.abc import Sequence

from satjax.data.ranges import check_range
from satjax.data.types import Band, Ground
from satjax.errors import UserError
from satjax.geo.common_names import get_common_names, match_names
from satjax.geo.conversion import LinearMap, compute_linear_map, find_linear_map, has_same_range
from satjax.messages import say
from satjax.weights.pretrained import IMAGENET_STATISTICS, RGB, Pretrained

_MOST_TIMES_OUTSIDE = 2
_MAX_BYTE = 255


def rename_matching_bands(weights: Pretrained, names: Sequence[str]) -> Pretrained:
    """Returns `weights` with bands such as red and b04, which are the same, named as in `names`."""
    new_names = match_names([band.name for band in weights.bands], names)
    bands = (dataclasses.replace(band, name=name) for band, name in zip(weights.bands, new_names, strict=True))
    return dataclasses.replace(weights, bands=tuple(bands))


def check_band_names(weights: Pretrained, names: Sequence[str], key: str) -> None:
    """A band that each side has alone is as likely a slip as a wish. A "-" among the weights' names settles it."""
    theirs = [band.name for band in weights.bands if band.name != "-"]
    lost, new = [name for name in theirs if name not in names], [name for name in names if name not in theirs]
    if lost and new:
        raise UserError(
            f"The weights have {','.join(lost)}, which the data lacks, and the data has {','.join(new)}, which they "
            f"lack. Correct the data's band names, or rename the weights' ({','.join(theirs)}) with {key}; - drops one."
        )
    if lost:
        say(f"The data lacks the weights' {','.join(lost)}. That part of the weights is left out.")


def model_bands(
    weights: Pretrained,
    measured: Sequence[Band],
    dtype: str,
    remedy: str,
    any_range: bool = False,
    is_trained_further: bool = False,
) -> list[Band]:
    """Returns the `measured` bands with the weights' normalisation, in the data's stored values of type `dtype`.

    Bands that the weights lack keep their own statistics. `remedy` ends the error for values far from the weights',
    which `any_range` accepts. With `is_trained_further`, public weights may start from undeclared 8-bit values.
    """
    if cause := explain_missing_statistics(weights, measured, dtype, is_trained_further):
        say(f"{cause}, so the data's own statistics are used.")
        return list(measured)
    trained_bands = {band.name: band for band in weights.bands}
    raw_names = {band.name for band in _list_raw_bands(weights, measured, is_trained_further)}
    pairs = [(trained_bands[band.name], band) for band in measured if band.name in trained_bands]
    band_maps = [
        LinearMap() if band.name in raw_names else _find_band_map(trained, weights.dtype, band, dtype)
        for trained, band in pairs
    ]
    if mismatches := [pair for pair, band_map in zip(pairs, band_maps, strict=True) if band_map is None]:
        trained, band = mismatches[0]
        raise UserError(
            f"The model knows band {band.name} as {trained.format_encoding(weights.dtype)}, but the data has it as "
            f"{band.format_encoding(dtype)}. {_format_encoding_remedy(mismatches, weights)}"
        )
    normalized = {}
    for (trained, band), (gain, bias) in zip(pairs, filter(None, band_maps), strict=True):
        normalized[band.name] = dataclasses.replace(band, mean=gain * trained.mean + bias, std=gain * trained.std)
        if (gain, bias) != LinearMap():
            encodings = band.format_encoding(dtype), trained.format_encoding(weights.dtype)
            say(f"Converting band {band.name} from {encodings[0]} to the model's {encodings[1]}.")
    if not any_range:
        check_range(list(normalized.values()), measured, remedy)
    return [normalized.get(band.name, band) for band in measured]


def explain_missing_statistics(
    weights: Pretrained, measured: Sequence[Band], dtype: str, is_trained_further: bool = False
) -> str | None:
    """Returns why `weights` have no normalisation for the `measured` bands of type `dtype`, or None if they have."""
    raw_bands = _list_raw_bands(weights, measured, is_trained_further)
    if math.isnan(weights.bands[0].mean):
        return "The weights' normalisation is not known"
    if other_types := {band.value_type or dtype for band in raw_bands} - {weights.dtype}:
        return f"The weights' normalisation is for {weights.dtype}, and the data is {min(other_types)}"
    return None


def apply_default_statistics(weights: Pretrained) -> Pretrained:
    """Returns `weights` with ImageNet's normalisation of 8-bit values, if their own is not known."""
    if not math.isnan(weights.bands[0].mean):
        return weights
    by_name = dict(zip(RGB, zip(*IMAGENET_STATISTICS, strict=True), strict=True))
    names, bands = get_common_names([band.name for band in weights.bands]), []
    for band, name in zip(weights.bands, names, strict=True):
        mean, std = by_name.get(name, by_name["green"])
        bands.append(dataclasses.replace(band, mean=_MAX_BYTE * mean, std=_MAX_BYTE * std))
    return dataclasses.replace(weights, bands=tuple(bands))


def _list_raw_bands(weights: Pretrained, measured: Sequence[Band], is_trained_further: bool) -> list[Band]:
    """Returns the `measured` bands that public weights take as 8-bit values, whatever those stand for."""
    is_declared = {} if weights.description else {band.name: band.is_declared for band in weights.bands}
    return [
        band
        for band in measured
        if band.name in is_declared and not (is_declared[band.name] and (band.is_declared or not is_trained_further))
    ]


def _find_band_map(trained: Band, trained_dtype: str, band: Band, dtype: str) -> LinearMap | None:
    """Returns the map from the stored values that a model was trained on to those of the data's `band`."""
    if band.value_type == "uint8" and dtype == trained_dtype and trained.mean + trained.std <= _MAX_BYTE:
        trained = dataclasses.replace(trained, value_type="uint8")  # Its files were widened too, without saying so.
    # A scale that one side alone declares explains another type. On the same type, the other side may just be silent.
    if trained.is_declared != band.is_declared and not has_same_range(trained, trained_dtype, band, dtype):
        return compute_linear_map(trained, band)
    return find_linear_map(trained, trained_dtype, band, dtype)


def _format_encoding_remedy(mismatches: list[tuple[Band, Band]], weights: Pretrained) -> str:
    """`mismatches` pairs a band of `weights` with the data's. The remedy covers all that are like the first."""
    trained, band = mismatches[0]
    if trained.is_declared and band.is_declared:
        return "These units do not convert. Store the band in the model's unit."
    if band.is_declared:
        data_bands = {data_band.name: data_band for _, data_band in mismatches if data_band.is_declared}
        example = ",".join(data_bands.get(x.name, x).format_declaration() for x in weights.bands)
        return (
            "Say what one stored step was in the model's training data, with --model-bands (in training, init_bands "
            f"or teacher.init_bands). If it was as in this data: {example}."
        )
    remedy = "Say what one stored step of the data is, after each band's name in --bands (in training, data.bands)"
    if not trained.is_declared:
        return f"{remedy}, and the model's in --model-bands."
    example = ",".join(model_band.format_declaration() for model_band, _ in mismatches)
    return f"{remedy}. If it is as in the model's data: {example}."


def inherited_ground(weights: Pretrained, median_gsd: float | None) -> Ground:
    """The weights' own convention, applied to data whose median GSD is given."""
    reference, usual = weights.ground or (None, weights.native_scale)
    if reference:
        return Ground(reference, median_gsd / reference if median_gsd else usual)
    return Ground(median_gsd and median_gsd / usual, usual)


def is_far_outside(scale: float, trained: tuple[float, float]) -> bool:
    return not trained[0] / _MOST_TIMES_OUTSIDE <= scale <= trained[1] * _MOST_TIMES_OUTSIDE


def moved_ground(ground: Ground, scale: float, trained: tuple[float, float]) -> Ground:
    """`ground`, or if it puts the data at a g of `scale` far outside the trained range, one that puts it mid-range."""
    if not is_far_outside(scale, trained):
        return ground
    wanted = math.sqrt(trained[0] * trained[1])
    moved = Ground(ground.reference and ground.reference * scale / wanted, ground.unknown * wanted / scale)
    metres = f" from {ground.reference:.3g} m to {moved.reference:.3g} m" if ground.reference else ""
    say(
        f"The data would be at g = {scale:.3g}, and the weights know {trained[0]:.3g} to {trained[1]:.3g}. "
        f"Moved the reference GSD{metres}, for g = {wanted:.3g}."
    )
    return moved
