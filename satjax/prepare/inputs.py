"""Opens the inputs of a stack: imagery as named bands, elevation models and point clouds."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from satjax.data.opening import open_rasters
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.geo import clouds
from satjax.geo.band_info import BandInfo
from satjax.geo.bands import Naming, canonical, parse_bands
from satjax.geo.conversion import harmonize_rasters
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.fill_values import read_lattice
from satjax.geo.raster import Options, Raster
from satjax.geo.vertical_crs import get_horizontal_crs, get_vertical_crs
from satjax.geo.warping import Warped
from satjax.messages import counted, first_line, progress, say, some
from satjax.prepare.fill_values import InputNodata, apply_nodata, check_sentinels, sample_rasters
from satjax.prepare.grid import Grid
from satjax.prepare.product_files import ANCILLARY_BANDS, get_product_band


class Imagery(NamedTuple):
    """Files that all hold the same bands."""

    path: str
    rasters: list[Raster]
    bands: tuple[BandInfo, ...]
    decibel_steps: tuple[float, ...]  # Each band's decibels per stored step, or 0 if it is not in decibels.
    nodata: InputNodata
    is_product_band: bool = False
    default_unit: float | None = None  # The metres in the unit of an elevation model's files that declare none.
    overrides_units: bool = False  # `default_unit` applies to the other files too.

    def select_bands(self, raster: Raster, pixels: np.ndarray) -> np.ndarray:
        """Returns the `pixels` of `raster` in the order of `bands`."""
        check_sentinels(raster, pixels, self.nodata.prefix)
        names = tuple(band.name for band in self.bands)
        file_names = raster.naming.names
        return pixels if file_names == names else pixels[..., [file_names.index(name) for name in names]]

    def warp_to_grid(self, grid: Grid, select: Callable[[Raster, np.ndarray], np.ndarray] | None = None) -> Warped:
        """`select` replaces `select_bands`."""
        return Warped.of(
            [replace_crs(raster, get_horizontal_crs(get_crs(raster))) for raster in self.rasters],
            select or self.select_bands,
            grid.place,
            (grid.height, grid.width),
            np.array([band.categorical for band in self.bands]),
            np.array(self.decibel_steps, np.float32),
        )


def open_imagery(spec: str, nodata: InputNodata, crs: str | None, skipped: dict[str, str]) -> list[Imagery]:
    """`spec` is PATH, or PATH:NAMES. A product with a file for each band gives one entry a band."""
    path, colon, names = spec.rpartition(":")
    is_whole_path = Path(spec).expanduser().exists() or (split_subdataset(spec)[0] and not split_subdataset(path)[0])
    path, names = (path, names) if colon and not is_whole_path and "/" not in names else (spec, "")
    options = Options(nodata=nodata.value, prefix="--")
    rasters = open_rasters(path, options, refresh=True)
    by_band = collections.defaultdict(list)
    for raster in rasters:
        by_band[get_product_band(raster.header.path) if len(raster.naming.indexes) == 1 else None].append(raster)
    if len(by_band.keys() - {None}) < 2:
        if names:
            rasters = open_rasters(path, _add_band_names(options, names, "--image"))
        elif unnamed_raster := next((raster for raster in rasters if None in raster.naming.names), None):
            example = ",".join(name or "NAME" for name in unnamed_raster.naming.names)
            raise UserError(
                f"{unnamed_raster.header.path} does not name its bands. Name them all: --image {path}:{example}."
            )
        return [_create_imagery(path, rasters, nodata, crs)]
    skipped |= {raster.header.path: "It is no band of the product." for raster in by_band.pop(None, [])}
    default_bands = by_band.keys() - ANCILLARY_BANDS or by_band
    items = [item for item in names.split(",") if item] or sorted(map(str, default_bands), key=_band_order)
    file_bands = [canonical(re.split("[=@]", item)[0]) for item in items]
    if unknown_bands := [band for band in file_bands if band not in by_band]:
        raise UserError(
            f"{path} has a file for each of {some(sorted(map(str, by_band)))}, and none for {some(unknown_bands)}. "
            "Choose as in b04=red,b08=nir."
        )
    output_bands = parse_bands([item.rpartition("=")[2] for item in items], "--image") or ()
    imagery = []
    for file_band, output_band in zip(file_bands, output_bands, strict=True):
        max_gsd = 1.2 * min(raster.mean_gsd or 0 for raster in by_band[file_band])
        declarations = () if output_band == BandInfo(output_band.name) else (output_band,)
        band_rasters = []
        for raster in by_band[file_band]:
            if (raster.mean_gsd or 0) > max_gsd:
                skipped[raster.header.path] = "A finer file has its band."
                continue
            naming = Naming(raster.naming.indexes, (output_band.name,), raster.naming.alpha)
            band_rasters.append(dataclasses.replace(raster, naming=naming, declarations=declarations))
        # The nodata value of a product's other bands is a code in its quality bands.
        band_nodata = nodata._replace(value=None) if nodata.is_ordinary_in(band_rasters[0].bands) else nodata
        imagery.append(_create_imagery(path, band_rasters, band_nodata, crs)._replace(is_product_band=True))
    return imagery


def open_elevation_model(option: str, path: str, nodata: InputNodata, crs: str | None) -> Imagery:
    """Opens the value of `option`, --dsm or --dtm. Its files keep their own encodings and vertical datums."""
    options = _add_band_names(Options(prefix="--"), "height", option)
    rasters = _georeference_rasters(open_rasters(path, options, refresh=True), crs)
    bands = (BandInfo("height"),)
    return Imagery(path, apply_nodata(rasters, bands, nodata, path), bands, (0,), nodata)


def _add_band_names(options: Options, names: str, option: str) -> Options:
    bands = parse_bands(names, option) or ()
    declarations = tuple(band for band in bands if band != BandInfo(band.name))
    return dataclasses.replace(
        options, bands=tuple(band.name for band in bands), bands_key=option, declarations=declarations
    )


def _band_order(band: str) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", band)]


def _create_imagery(path: str, rasters: list[Raster], nodata: InputNodata, crs: str | None) -> Imagery:
    rasters = _georeference_rasters(rasters, crs)
    first_raster = rasters[0]
    for raster in rasters:
        if set(raster.naming.names) != set(first_raster.naming.names):
            raise UserError(
                f"{raster.header.path} has the bands {raster.naming}, but {first_raster.header.path} has "
                f"{first_raster.naming}. Give each kind of file its own --image."
            )
    rasters = apply_nodata(rasters, first_raster.bands, nodata, path)
    harmonize_rasters(rasters, [band.name for band in first_raster.bands])
    decibel_steps = tuple(band.scale if _is_in_decibels(band, rasters) else 0 for band in rasters[0].bands)
    return Imagery(path, rasters, rasters[0].bands, decibel_steps, nodata)


def _is_in_decibels(band_info: BandInfo, rasters: list[Raster]) -> bool:
    band = Band(**dataclasses.asdict(band_info), mean=0, std=1)
    if band.is_radar and not band.unit:  # Only the sign of the values can tell.
        values = []
        for raster in sample_rasters(rasters):
            band_index = raster.naming.names.index(band.name)
            stored_band = raster.stored_bands[band_index]
            pixels, valid = read_lattice(raster)
            values.append(pixels[valid, band_index] * np.float64(stored_band.scale) + stored_band.offset)
        band = dataclasses.replace(band, mean=sum(map(np.sum, values)) / max(sum(map(len, values)), 1))
    return band.is_in_decibels and not band.categorical


def _georeference_rasters(rasters: list[Raster], crs: str | None) -> list[Raster]:
    """Returns `rasters` in `crs`, if it is given. Refuses those that cannot be resampled."""
    for raster in rasters:
        if not raster.header.place:
            raise UserError(
                f"{raster.header.path} has no transform, so it cannot be stacked. Rectify it first, as with gdalwarp."
            )
        if raster.dtype.startswith("complex"):
            raise UserError(f"{raster.header.path} holds complex samples. Convert them with satjax sar first.")
    if not crs:
        return rasters
    wkt = clouds.parse_crs(crs, "--image-crs").to_wkt()
    return [replace_crs(raster, wkt) for raster in rasters]


def get_crs(raster: Raster) -> str:
    return raster.header.place.crs if raster.header.place else ""


def get_height_crs(raster: Raster) -> str:
    """Returns the CRS that describes the heights of `raster`: the file's, unless --image-crs has a vertical datum."""
    file_crs = get_crs(raster.file)
    return file_crs if get_vertical_crs(file_crs) and not get_vertical_crs(get_crs(raster)) else get_crs(raster)


def replace_crs(raster: Raster, crs: str) -> Raster:
    assert raster.header.place
    if crs == raster.header.place.crs:
        return raster
    header = raster.header._replace(place=raster.header.place._replace(crs=crs))
    return dataclasses.replace(raster, header=header, _whole=raster.file)


def open_clouds(sources: Sequence[str], given: clouds.Given, skipped: dict[str, str]) -> list[clouds.Cloud]:
    point_clouds, paths = [], sorted({path for source in sources for path in clouds.find_clouds(source)})
    for path in progress(paths, desc="Reading headers", unit=" files", delay=2):
        try:
            point_clouds.append(clouds.Cloud.open(path, given))
        except clouds.READ_ERRORS as error:
            skipped[path] = f"It cannot be read ({first_line(error)}). Copy it again."
    skipped |= {cloud.path: "It has no points." for cloud in point_clouds if not cloud.count}
    if not (point_clouds := [cloud for cloud in point_clouds if cloud.count]):
        raise UserError(f"No LiDAR file can be used. {paths[0]}: {skipped[paths[0]]}")
    if given.z_unit:
        point_clouds = clouds.apply_z_unit(point_clouds, given.z_unit)
    for note, count in collections.Counter(note for cloud in point_clouds for note in cloud.notes).items():
        say(f"The points in {counted(count, 'file')} {note}.")
    return point_clouds
