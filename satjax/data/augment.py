"""The arithmetic on crops that runs inside the jitted step."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

from satjax import resize
from satjax.data import preprocessing
from satjax.data.preprocessing import get_statistics
from satjax.data.types import Band, Batch
from satjax.geo.common_names import get_common_names
from satjax.ops import resampling
from satjax.ops.compute_config import Compute
from satjax.pixels import IGNORED

# Reflected light, Sentinel-2's bands included. Heights, radar and bands of unknown meaning are left alone.
_OPTICAL = r"(coastal|blue|green|yellow|red|red_?edge|nir|swir|pan|gr[ae]y)_?\d*|b0\d|b8a|b1[12]"
_LUMINANCE = {"red": 0.299, "green": 0.587, "blue": 0.114}


class Zoomed(NamedTuple):
    images: Array  # [batch, size, size, bands], normalised; 0 where invalid.
    valid: Array  # [batch, size, size, 1], 1 where no invalid pixel went into the value.
    extent: Array  # [batch], the ground from first to last pixel centre, in reference pixels.


def random_zoom(
    batch: Batch, keys: Array, bands: Sequence[Band], size: int, min_area: float, flip: bool, compute: Compute
) -> Zoomed:
    """A random square of each crop, `min_area` to 1 of its area, resized to `size` and perhaps mirrored."""
    area, down, across, coin = jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys).T
    side = jnp.round(batch.side * jnp.sqrt(min_area + (1 - min_area) * area)).astype(jnp.int32).clip(2)
    room = jnp.maximum(batch.side - side, 0)
    rows, columns = (
        resize.cubic_taps(jnp.minimum((place * (room + 1)).astype(jnp.int32), room), side, size)
        for place in (down, across)
    )
    if flip:
        columns = resize.Taps(*(jnp.where(coin[:, None, None] < 0.5, part[..., ::-1], part) for part in columns))

    valid = batch.valid & (batch.weight > 0)[:, None, None]
    plan = preprocessing.create_cubic_plan(rows, columns)
    images, is_valid = preprocessing.preprocess_pixels(batch.pixels, valid, bands, plan, compute)
    return Zoomed(images, is_valid, batch.gsd * (side - 1))


class Variation(NamedTuple):
    """How training varies a whole image. The default leaves it as it is."""

    min_area: float = 1.0
    flip: bool = False
    turn: bool = False
    photometric: float = 0.0
    speckle: float = 0.0
    grey: float = 0.0  # The share of images that lose their colour.
    perspective: float = 0.0  # How far towards the centre a corner may move. It is not for masks.


class View(NamedTuple):
    images: Array  # [batch, size, size, bands], normalised; 0 where invalid. Coordinates are two more bands.
    scale: Array  # [batch], the position scale g.
    labels: Any = None  # [batch, size, size], if the batch has masks.


def whole_view(
    batch: Batch,
    bands: Sequence[Band],
    size: int,
    compute: Compute,
    keys: Array | None = None,
    variation: Variation | None = None,
) -> View:
    """Each image at `size` pixels. An oblong one is squeezed, so that all of it is seen.

    `keys` are needed only for a `variation`.
    """
    extents = jnp.stack([batch.side, batch.width]).astype(jnp.float32)
    starts, lengths = jnp.zeros_like(extents), extents
    augment_values = is_reversed = is_transposed = None
    if variation:
        assert keys is not None
        draws = jax.vmap(lambda key: jax.random.uniform(key, (9,)))(keys).T
        lengths = extents * jnp.sqrt(variation.min_area + (1 - variation.min_area) * draws[0])
        lengths = lengths.round().clip(1)
        starts = jnp.minimum(jnp.floor(draws[1:3] * (extents - lengths + 1)), extents - lengths)
        if variation.photometric or variation.grey or variation.speckle:
            augment_values = functools.partial(_augment_values, batch.valid, bands, keys, variation, draws[3:6])
        mirror, half_turn, quarter_turn = (
            (draw < 0.5) & wanted
            for draw, wanted in zip(draws[6:], (variation.flip, variation.turn, variation.turn), strict=True)
        )
        # A quarter turn is a mirroring and then a transposition.
        is_reversed = half_turn, mirror ^ half_turn ^ quarter_turn
        is_transposed = quarter_turn if variation.turn else None
    use_taps = compute.platform == "gpu" and batch.mask is None  # With a mask, a span may be longer than the array.
    input_size = batch.pixels.shape[1]
    plan = preprocessing.create_box_plan(starts, lengths, size, input_size, use_taps, is_reversed, is_transposed)
    images, _ = preprocessing.preprocess_pixels(batch.pixels, batch.valid, bands, plan, compute, augment_values)
    labels = None
    if batch.mask is not None:  # Labels are taken from the nearest pixel, and never blended.
        labels = resampling.transpose_samples(jax.vmap(_picked)(batch.mask, *plan.nearest_indices), is_transposed)
    area = lengths.prod(0)
    if variation and variation.perspective and keys is not None:
        apply_perspective = functools.partial(_tilted, bands=bands, reach=variation.perspective)
        images, area_fraction = jax.vmap(apply_perspective)(images, keys)
        area *= area_fraction
    return View(preprocessing.append_coordinates(images, batch.place), batch.gsd * jnp.sqrt(area) / size, labels)


def _augment_values(
    valid: Array, bands: Sequence[Band], keys: Array, variation: Variation, jitter_draws: Array, images: Array
) -> Array:
    """Applies color jitter, grayscale and speckle to normalized `images`. `jitter_draws` [3, batch] is uniform."""
    valid = valid[..., None]
    if variation.photometric:
        images = _recoloured(images, valid, bands, 1 + variation.photometric * (2 * jitter_draws - 1))
    if variation.grey:
        is_gray = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, 2), variation.grey))(keys)
        images = preprocessing.select_samples(is_gray, jnp.where(valid, _greyed(images, bands), 0), images)
    return speckled(images, valid, bands, keys, variation.speckle) if variation.speckle else images


def _tilted(image: Array, key: Array, bands: Sequence[Band], reach: float) -> tuple[Array, Array]:
    """Half of the time, a quadrilateral within the image, seen as a square. Also the share of the area that it has."""
    coin, draw = jax.random.split(jax.random.fold_in(key, 3))
    square, size = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), len(image)
    a, b, c, d = square + (0.5 - square) * reach * jax.random.uniform(draw, (4, 2)) * jax.random.bernoulli(coin)

    def cross(one: Array, other: Array) -> Array:
        return one[0] * other[1] - one[1] * other[0]

    # The homography from the unit square, in closed form (Heckbert 1989).
    g, h = (each / cross(b - c, d - c) for each in (cross(a - b + c - d, d - c), cross(b - c, a - b + c - d)))
    u, v = (np.indices((size, size), np.float32)[..., None] + 0.5) / size
    places = (a + u * (b - a + g * b) + v * (d - a + h * d)) / (1 + g * u + h * v) * size - 0.5

    def resample(channels: Array, order: int = 0) -> Array:
        coordinates = jnp.unstack(places, axis=-1)
        return jax.vmap(lambda channel: map_coordinates(channel, coordinates, order, "nearest"), -1, -1)(channels)

    return preprocessing.merge_categorical_bands(resample(image, 1), image, bands, resample), cross(c - a, d - b) / 2


def _greyed(images: Array, bands: Sequence[Band]) -> Array:
    """Red, green and blue each become the luminance. Other bands stay."""
    mean, std = get_statistics(bands)
    weights = np.array([_LUMINANCE.get(name, 0) for name in get_common_names([band.name for band in bands])], "f4")
    return jnp.where(weights > 0, (((images * std + mean) * weights).sum(-1, keepdims=True) - mean) / std, images)


def speckled(images: Array, valid: Array, bands: Sequence[Band], keys: Array, looks: float) -> Array:
    """Multiplies the power in radar bands by speckle of this many looks, in half of the samples."""

    def factors(key: Array) -> Array:
        coin, field = jax.random.split(jax.random.fold_in(key, 1))
        # Wilson and Hilferty's cube of a normal is close to a gamma, and needs no loop.
        root = 1 - 1 / (9 * looks) + jax.random.normal(field, images.shape[1:]) / (9 * looks) ** 0.5
        return jnp.where(jax.random.bernoulli(coin), root.clip(0.05) ** 3, 1)

    (mean, std), gains = get_statistics(bands), jax.vmap(factors)(keys)
    scale, offset = np.array([(band.scale, band.offset) for band in bands], np.float32).T
    is_radar, in_decibels = np.array(
        [(band.is_radar and not band.categorical, band.is_in_decibels) for band in bands]
    ).T
    change = jnp.where(in_decibels, 10 * jnp.log10(gains) / scale, (gains - 1) * (images * std + mean + offset / scale))
    return jnp.where(valid & is_radar, images + change / std, images)


def _picked(mask: Array, rows: Array, columns: Array) -> Array:
    return mask.take(rows, 0, mode="fill", fill_value=IGNORED).take(columns, 1, mode="fill", fill_value=IGNORED)


def _recoloured(images: Array, valid: Array, bands: Sequence[Band], factors: Array) -> Array:
    """Scales the brightness and contrast of optical bands, and the saturation of red, green and blue, by `factors`."""
    brightness, contrast, saturation = factors[:, :, None, None, None]
    optical = np.array([bool(re.fullmatch(_OPTICAL, band.name)) for band in bands])
    visible = np.array([name in _LUMINANCE for name in get_common_names([band.name for band in bands])])
    mean, std = get_statistics(bands)
    mean = mean + np.array([band.offset / band.scale for band in bands], np.float32)  # From no light at all.
    light = jnp.where(valid, images * std + mean, 0)
    centre = light.sum((1, 2), keepdims=True) / valid.sum((1, 2), keepdims=True).clip(1)
    light = brightness * (centre + contrast * (light - centre))
    if visible.sum() == 3:
        grey = (light * visible).sum(-1, keepdims=True) / 3
        light = jnp.where(visible, grey + saturation * (light - grey), light)
    return jnp.where(valid & optical, (light - mean) / std, images)
