"""Radar images as despeckled decibels."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from satjax import __version__, storage
from satjax.data.opening import open_rasters
from satjax.errors import UserError
from satjax.geo import cog, speckle
from satjax.geo.band_info import BandInfo
from satjax.geo.bands import band_in_name
from satjax.geo.class_tables import listed
from satjax.geo.fill_values import check_corners
from satjax.geo.mosaic import Mosaic
from satjax.geo.raster import Options, Raster
from satjax.geo.units import METRES
from satjax.messages import progress
from satjax.prepare.fill_values import check_sentinels
from satjax.storage import PathLike
from satjax.threads import ahead, usable_cores

UNITS, FILTERS = ("db", "power", "amplitude", "complex"), ("refined-lee", "lee", "none")
_ZERO_POWER_DB = -50.0  # In place of minus infinity. It is below the noise of any calibrated sensor.
_MOST_DB_ABOVE_THE_CLIP = 10  # A chip of a city may lie somewhat above it. Uncalibrated counts lie 40 dB above.
_BLOCK = 256  # A filter's arrays then stay in the cache.
_GRD_LOOKS = 5  # Sentinel-1's.
# The words in a band's unit that imply a value of --units. The first match counts, as for SNAP's intensity_db.
_UNITS_BY_WORD = dict.fromkeys(("db", "decibel", "decibels"), "db") | {"amplitude": "amplitude"}
_UNITS_BY_WORD |= dict.fromkeys(("power", "intensity", "m2"), "power")
_GEOMETRY_WORDS = {"angle", "incidence", "deg", "degree", "degrees", "rad", "radian", "radians", "elevation", "dem"}


def sar(
    path: PathLike,
    out: PathLike,
    units: str,
    multilook: int | str | Sequence[int] = 1,
    filter: str = "refined-lee",
    size: int = 7,
    looks: float | None = None,
    clip: str | Sequence[float] | None = None,
    bands: object = None,
    nodata: object = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Writes a COG of float32 decibels: to `out` if it ends in .tif, or else one for each file into that folder."""
    if units.lower() not in UNITS or filter not in FILTERS:
        raise UserError(f"--units is one of {', '.join(UNITS)}, and --filter one of {', '.join(FILTERS)}.")
    if (
        size not in range(3, 32, 2)
        or (filter != "lee" and size != speckle.REFINED_SIZE)
        or not (looks is None or 0 < looks < math.inf)
    ):
        raise UserError("--size is for --filter lee, and is odd, from 3 to 31. --looks must be above 0.")
    recipe = Recipe(units.lower(), _factors(multilook), filter, size, looks, _limits(clip))
    rasters = open_rasters(os.fspath(path), Options.parse(bands, None, nodata, "--"), refresh=True)
    output_path = storage.resolve_output_path(out)
    rasters = cog.without_results(rasters, output_path)
    paths = cog.paths_for(rasters, output_path)
    if len(paths) < len(rasters):
        raise UserError(f"{path} holds {len(rasters):,} files. Give --out a folder.")
    jobs = [
        (r, own, storage.digest(__version__, recipe, cog.identities([r])))
        for r, own in zip(rasters, paths, strict=True)
    ]
    jobs = [job for job in jobs if len(jobs) == 1 or cog.job_of(job[1]) != job[2]]
    for raster, result_path, _ in jobs:
        storage.output_file(result_path, overwrite)
        storage.check_outputs(cog.list_raster_files(result_path), overwrite)
        recipe.check(raster)
    for raster, result_path, identity in jobs:
        _write(raster, result_path, identity, recipe, threads or usable_cores(), overwrite)
    return paths


@dataclasses.dataclass(frozen=True)
class Recipe:
    units: str
    multilook: tuple[int, int]
    filter: str
    size: int
    looks: float | None  # Of the input.
    limits: tuple[float, float]

    def check(self, raster: Raster) -> None:
        """Refuses values that cannot be in these units or limits, and an undeclared border."""
        (path, _, _, height, width, *_), prefix = raster.header, f"--units is {self.units}, but {raster.header.path}"
        if raster.header.layout.dtype.startswith("complex") != (self.units == "complex"):
            raise UserError(f"{prefix} is {raster.header.layout.dtype}. Correct --units.")
        for band in raster.bands:
            self._check_band(band, path)
        pixels, valid = raster.read(0, 0, height, width, (min(height, 128), min(width, 128)))
        values = self._decoded(raster, pixels)[valid]
        if self.units in ("power", "amplitude") and values.size and np.mean(values < 0) > 0.3:
            raise UserError(
                f"{prefix} has many values below 0. If they are decibels, give --units db; if nodata, --nodata."
            )
        if self.units == "db" and values.size:
            median = np.median(values)
            if (
                not -60 < median < 100
                or 0 <= values.min() <= median < 2
                or (pixels.dtype.kind == "u" and np.all(values == pixels[valid]))
            ):
                raise UserError(
                    f"{prefix} holds {pixels.dtype} with a median of {median:.3g}. Correct that, or declare its scale."
                )
        lit = values[values != 0] if self.units != "db" else values
        middle = 10 * np.log10(np.median(self._power(lit)).clip(1e-30)) if lit.size else self.limits[0]
        if middle > self.limits[1] + _MOST_DB_ABOVE_THE_CLIP:
            raise UserError(
                f"Half of {path} is above {middle:.0f} dB, which --clip would flatten to {self.limits[1]:g}. "
                "Calibrate it first, or correct --units or --clip."
            )
        if not raster.says_what_is_invalid and (fill := _undeclared_fill(raster, pixels)) is not None:
            raise UserError(
                f"Part of {path} is filled with {fill}. If that is no data, give --nodata={fill}; if not, none."
            )
        if self.units != "complex":
            check_corners([raster], "--")

    def _check_band(self, band: BandInfo, path: str) -> None:
        """Raises `UserError` if `band` declares that it is not backscatter in `units`."""
        subject, unit = f"In {path}, {band.name or 'a band'}", band.normalized_unit
        name_words, unit_words = (set(re.split(r"[\W_]+", text)) for text in (band.name, unit))
        if band.categorical or unit in METRES or _GEOMETRY_WORDS & (name_words | unit_words):
            raise UserError(
                f"{subject} holds {'codes' if band.categorical else 'angles or lengths'}, which cannot be converted to "
                "decibels. Drop it with -, as in --bands vv,vh,-."
            )
        declared_units = next((units for word, units in _UNITS_BY_WORD.items() if word in unit_words), None)
        if self.units != "complex" and declared_units not in (None, self.units):
            raise UserError(f"{subject} is in {band.unit}, but --units is {self.units}. Give --units {declared_units}.")

    def decibels(self, raster: Raster, top: int, left: int, height: int, width: int) -> np.ndarray:
        """[bands, height, width] of a window of the output, read with the margin that the filter needs."""
        margin, extent = self.size // 2, (raster.header.height, raster.header.width)
        first = np.maximum([top - margin, left - margin], 0)
        last = np.minimum((np.array([top + height, left + width]) + margin) * self.multilook, extent)
        pixels, valid = raster.read(*(first * self.multilook).tolist(), *(last - first * self.multilook).tolist())
        check_sentinels(raster, pixels, "--")
        if self.units == "db" and -np.inf not in raster.header.layout.nodata:  # It is what a power of 0 becomes.
            valid |= np.isneginf(pixels).any(-1) & (pixels < np.inf).all(-1)
        results, (row, column) = [], [top, left] - first
        for values in np.moveaxis(self._decoded(raster, pixels), -1, 0):
            power = np.where(valid, self._power(values), np.nan).astype(np.float32, copy=False)
            # Noise subtraction leaves negative powers, without which the mean would be too high.
            power = speckle.multilook(power, *self.multilook).clip(0)
            results.append(self._filtered(power)[row : row + height, column : column + width])
        filtered_power = np.stack(results)
        with np.errstate(divide="ignore", invalid="ignore"):
            output = 10 * np.log10(filtered_power)
        output[filtered_power <= 0] = self.limits[0] if math.isfinite(self.limits[0]) else _ZERO_POWER_DB
        return output.clip(*self.limits)

    def _power(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):  # In pixels that are masked.
            if self.units == "db":
                return 10 ** (values / 10)
            return values if self.units == "power" else np.abs(values) ** 2

    def _decoded(self, raster: Raster, pixels: np.ndarray) -> np.ndarray:
        scales, offsets = np.array([(band.scale, band.offset) for band in raster.bands], np.float32).T
        return pixels * scales + offsets

    def _filtered(self, power: np.ndarray) -> np.ndarray:
        looks = self.looks and self.looks * math.prod(self.multilook)
        if self.filter == "lee":
            usual = math.prod(self.multilook) * (1 if self.units == "complex" else _GRD_LOOKS)
            return speckle.lee(power, looks or usual, self.size)
        return power if self.filter == "none" else speckle.refined_lee(power, looks)


def _undeclared_fill(raster: Raster, sample: np.ndarray) -> int | None:
    """Scattered zeros are dark returns. A border or a corner of them is not."""
    height, width = raster.header.height, raster.header.width
    edges = (0, 0, 1, width), (height - 1, 0, 1, width), (0, 0, height, 1), (0, width - 1, height, 1)
    on_edges = max((raster.read(*edge)[0] == 0).all(-1).mean() for edge in edges)
    solid = ndimage.binary_erosion((sample == 0).all(-1), iterations=2).mean()
    if on_edges > 0.5 or (on_edges > 0.1 and solid > 0.02):
        return 0
    return next((fill for fill in (-9999, -32767, -32768) if (sample == fill).all(-1).any()), None)


def _write(raster: Raster, path: Path, identity: str, recipe: Recipe, threads: int, overwrite: bool) -> None:
    names = [name or "" for name in raster.naming.names]
    names = [band_in_name(raster.header.path) or ""] if names == [""] else names
    bands = [BandInfo(name, unit="dB") for name in names]
    layer = cog.Layer(path, "float32", np.nan, bands, tags={cog.JOB_TAG: identity}, overviews="average")
    placing = cog.placing(Mosaic.of([raster], lambda _, pixels: pixels), recipe.multilook)
    side = max(_BLOCK // max(recipe.multilook) // 16, 1) * 16
    height, width = placing["height"], placing["width"]
    with cog.resumable(path, identity) as store:

        def strip(top: int) -> None:
            spans = ((left, min(side, width - left)) for left in range(0, width, side))
            blocks = (
                cog.Block(top, left, [recipe.decibels(raster, top, left, min(side, height - top), length)])
                for left, length in spans
            )
            store.keep(str(top), list(blocks))

        tops = [top for top in range(0, height, side) if not store.has(str(top))]
        for _ in progress(ahead(strip, tops, threads), total=len(tops), desc="Filtering", unit=" strips", delay=2):
            pass
        with storage.publish_outputs(cog.list_raster_files(path), overwrite) as staging_directory:
            store.write_cogs(staging_directory, [layer], placing, threads)


def _factors(multilook: int | str | Sequence[int]) -> tuple[int, int]:
    parts = re.findall(r"[^\s,x()\[\]]+", str(multilook).lower())
    if not 0 < len(parts) < 3 or not all(part.isdecimal() and 0 < int(part) <= 64 for part in parts):
        raise UserError(f"--multilook is {multilook!r}. Give 1 to 64, or rows and columns, such as 1x4.")
    return int(parts[0]), int(parts[-1])


def _limits(clip: str | Sequence[float] | None) -> tuple[float, float]:
    if clip is None:
        return -math.inf, math.inf
    try:
        low, high = map(float, listed(clip))
    except ValueError:
        low = high = 0
    if not -math.inf < low < high:
        raise UserError(f"--clip is {clip!r}. Give the lowest and the highest decibels, as in --clip=-25,0.")
    return low, high
