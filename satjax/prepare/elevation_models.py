"""Heights as a surface model minus a terrain model, in metres above one vertical datum."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyproj
import shapely
from scipy import ndimage

from satjax.errors import UserError
from satjax.geo.height_offsets import find_surface_offset, has_bare_ground
from satjax.geo.lidar import Heights
from satjax.geo.places import Box
from satjax.geo.raster import Raster
from satjax.geo.units import METRES, metres_in
from satjax.geo.vertical_crs import HeightConverter, check_convertible, create_height_converter, get_vertical_crs
from satjax.geo.warping import Warped
from satjax.messages import progress
from satjax.prepare.grid import Grid
from satjax.prepare.inputs import Imagery, get_height_crs

_SAMPLE_SIZE, _SAMPLES_PER_AXIS = 64, 4
_MIN_LEVEL_AREA = 1000  # In square metres. A smaller surface may be one roof, unless it follows the terrain.
# In metres. Beyond the elevations of land and the heights of objects, a value is a fill value.
_MIN_ELEVATION, _MAX_ELEVATION, _MAX_HEIGHT = -500, 9000, 1000
_STORED_FILL_VALUES = -999, -9999, -32767, -32768, 65535  # In feet or centimetres, these are within that range.
_MIN_HOLE_DEPTH, _HOLE_RIM_PIXELS = 10, 3
_OFFSET_REMEDY = "Or give --dsm-offset, the metres to add to the DSM."


class _TileGroup(NamedTuple):
    """Files with one encoding and vertical datum. A stored value times `scale`, plus `offset`, is in metres."""

    warped: Warped
    scale: float
    offset: float
    convert_heights: HeightConverter | None


class ElevationModels:
    """Where either model has a gap, the height is unknown. `dsm_offset` replaces the conversion between the two."""

    def __init__(self, dsm: Imagery, dtm: Imagery, grid: Grid, dsm_offset: float | None):
        self._grid = grid
        self._dsm, self._dtm, self._dsm_offset = dsm, dtm, dsm_offset
        self._rasters = [*dsm.rasters, *dtm.rasters]
        dtm_reference = _find_reference_datum(dtm.rasters if dsm_offset is not None else self._rasters[::-1])
        dsm_reference = _find_reference_datum(dsm.rasters) if dsm_offset is not None else dtm_reference
        self._dsm_groups = _group_tiles(dsm, grid, dsm_reference)
        self._dtm_groups = _group_tiles(dtm, grid, dtm_reference)
        self.boxes = np.concatenate([group.warped.outlines for group in self._dsm_groups])

    def reaches(self, box: Box) -> bool:
        models = self._dsm_groups, self._dtm_groups
        return all(any(group.warped.reaches(box) for group in groups) for groups in models)

    def read(self, box: Box) -> Heights:
        surface, is_surface_zero = self._read_metres(self._dsm_groups, box)
        terrain, is_terrain_zero = self._read_metres(self._dtm_groups, box)
        heights = (surface - terrain + (self._dsm_offset or 0)).astype(np.float32)
        _check_zeros(self._dsm, surface, is_surface_zero, heights)
        _check_zeros(self._dtm, terrain, is_terrain_zero, heights)
        heights[np.abs(heights) > _MAX_HEIGHT] = np.nan
        return Heights(heights, np.zeros(box[2:], bool), {})

    def check_offsets(self) -> None:
        """Raises `UserError` if bare ground is clearly not at height 0 in a file, unless all declare their datums."""
        if self._dsm_offset is not None or all(get_vertical_crs(get_height_crs(r)) for r in self._rasters):
            return
        extent = shapely.box(0, 0, self._grid.width, self._grid.height)
        regions = [
            (raster.header.path, region)
            for group in (*self._dsm_groups, *self._dtm_groups)
            for raster, region in zip(
                group.warped.rasters, shapely.intersection(group.warped.outlines, extent), strict=True
            )
            if region.area
        ]
        for path, region in progress(regions, desc="Comparing the models", unit=" files", delay=2):
            if offset := self._find_offset(region):
                raise UserError(
                    f"Within {path}, bare ground in the DSM lies {abs(offset):.1f} m "
                    f"{'above' if offset > 0 else 'below'} the terrain, so the vertical datums or units of --dsm and "
                    f"--dtm differ. Declare them in the files, or give the metres to add to the DSM: "
                    f"--dsm-offset={-offset:.1f}, or --dsm-offset=0 if the area has no bare ground."
                )

    def _find_offset(self, region: shapely.Geometry) -> float | None:
        left, top, right, bottom = (round(bound) for bound in region.bounds)
        height, width = min(_SAMPLE_SIZE, bottom - top), min(_SAMPLE_SIZE, right - left)
        rows = np.unique(np.linspace(top, bottom - height, _SAMPLES_PER_AXIS).astype(int)).tolist()
        columns = np.unique(np.linspace(left, right - width, _SAMPLES_PER_AXIS).astype(int)).tolist()
        difference_samples, terrain_samples = [], []
        for row, column in itertools.product(rows, columns) if height and width else ():
            box = row, column, height, width
            terrain, _ = self._read_metres(self._dtm_groups, box)
            differences = self._read_metres(self._dsm_groups, box)[0] - terrain
            if (is_valid := np.isfinite(differences)).any():
                difference_samples.append(differences[is_valid])
                terrain_samples.append(terrain[is_valid])
                if has_bare_ground(np.concatenate(difference_samples)):
                    return None
        if not difference_samples:
            return None
        differences = np.concatenate(difference_samples)
        terrain = np.concatenate(terrain_samples)
        difference_range, terrain_range = np.ptp(np.quantile([differences, terrain], (0.25, 0.75), axis=1), axis=0)
        follows_terrain = difference_range < terrain_range / 2
        if region.area * self._grid.gsd**2 < _MIN_LEVEL_AREA and not follows_terrain:
            return None
        return find_surface_offset(differences)

    def _read_metres(self, groups: list[_TileGroup], box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Returns the elevations in `box`, and where their stored value is 0."""
        metres, is_zero = np.full(box[2:], np.nan), np.zeros(box[2:], bool)
        for group in groups:
            if not (result := group.warped.read(box)):
                continue
            is_new = result[1] & np.isnan(metres)
            is_zero |= is_new & (result[0][..., 0] == 0)
            values = result[0][..., 0][is_new] * np.float64(group.scale) + group.offset
            if group.convert_heights:
                rows, columns = np.nonzero(is_new)
                xs, ys = self._grid.place.shifted(*box[:2]).grid @ (columns + 0.5, rows + 0.5)
                values = np.nan_to_num(group.convert_heights(xs, ys, values), nan=np.nan, posinf=np.nan)
            metres[is_new] = values
        return metres, is_zero


def apply_z_unit(models: Sequence[Imagery], z_unit: str) -> list[Imagery]:
    """Returns `models` with `z_unit` for the files that declare no unit of height, or for all if all declare one."""
    metres = metres_in(z_unit, "--z-unit")
    kinds = {(raster.bands[0].unit, get_height_crs(raster)) for model in models for raster in model.rasters}
    is_override = all(_is_length(unit) or _get_vertical_unit(wkt) for unit, wkt in kinds)
    return [model._replace(default_unit=metres, overrides_units=is_override) for model in models]


def _check_zeros(model: Imagery, elevations: np.ndarray, is_zero: np.ndarray, heights: np.ndarray) -> None:
    """Raises `UserError` for an area of zeros far below both its rim and the other model, as sea level never is."""
    is_deep = np.abs(heights) > _MIN_HOLE_DEPTH
    if math.isnan(model.nodata.value or 0) or not (is_zero & is_deep).any():
        return
    labels, _ = ndimage.label(is_zero, np.ones((3, 3)))
    is_hole = is_zero & is_deep & ~np.isin(labels, labels[is_zero & (np.abs(heights) <= _MIN_HOLE_DEPTH)])
    rim_elevations = ndimage.maximum_filter(np.nan_to_num(elevations, nan=-np.inf), 2 * _HOLE_RIM_PIXELS + 1)
    if (is_hole & (rim_elevations - elevations > _MIN_HOLE_DEPTH)).any():
        argument = f"{model.nodata.option} {model.path}:nodata"
        raise UserError(
            f"Some pixels in {model.path} are 0, far below their neighbours and the other model. "
            f"Set {argument}=0 if those are fill values, or {argument}=none if they are real."
        )


def _mask_fill_values(model: Imagery, scale: float, offset: float, _: Raster, pixels: np.ndarray) -> np.ndarray:
    """Returns `pixels` as floats, with NaN for the values that are no elevations, whatever the file declares."""
    metres = pixels * np.float64(scale) + offset
    is_fill = (metres < _MIN_ELEVATION) | (metres > _MAX_ELEVATION) | np.isin(pixels, _STORED_FILL_VALUES, kind="sort")
    if model.nodata.is_explicit:
        is_fill |= pixels == model.nodata.value
    return np.where(is_fill, np.float32(np.nan), pixels)


def _find_reference_datum(rasters: Sequence[Raster]) -> tuple[str, str]:
    """Returns the path and vertical CRS of the first of `rasters` that declares one."""
    datums = ((raster.header.path, get_vertical_crs(get_height_crs(raster))) for raster in rasters)
    return next((datum for datum in datums if datum[1]), ("", ""))


def _group_tiles(model: Imagery, grid: Grid, reference: tuple[str, str]) -> list[_TileGroup]:
    rasters_by_kind = collections.defaultdict(list)
    for raster in model.rasters:
        rasters_by_kind[raster.bands[0], raster.dtype, get_height_crs(raster)].append(raster)
    units = [_get_height_unit(model, rasters[0]) for rasters in rasters_by_kind.values()]
    center = grid.place.grid @ (grid.width / 2, grid.height / 2)
    groups = []
    for ((band, _, crs), rasters), unit in zip(rasters_by_kind.items(), units, strict=True):
        path = rasters[0].header.path
        if unit is None and set(units) - {None, 1}:
            raise UserError(
                f"{path} declares no unit, and other files in {model.path} are not in metres. Give --z-unit."
            )
        vertical_crs = get_vertical_crs(crs)
        check_convertible(grid.place.crs, center, (path, vertical_crs), reference, _OFFSET_REMEDY)
        converter = create_height_converter(grid.place.crs, vertical_crs, reference[1])
        scale, offset = band.scale * (unit or 1), band.offset * (unit or 1)
        warped = model._replace(rasters=rasters).warp_to_grid(
            grid, functools.partial(_mask_fill_values, model, scale, offset)
        )
        groups.append(_TileGroup(warped, scale, offset, converter))
    return groups


def _get_height_unit(model: Imagery, raster: Raster) -> float | None:
    """Returns the metres in the unit of `raster`, or None if nothing declares it and metres are the only reading."""
    path, wkt = raster.header.path, get_height_crs(raster)
    if model.overrides_units:
        return model.default_unit
    unit = raster.bands[0].unit
    if unit and (_is_length(unit) or not model.default_unit):
        return metres_in(unit, f"The unit of {path}")
    if metres := _get_vertical_unit(wkt) or model.default_unit:
        return metres
    crs = pyproj.CRS.from_wkt(wkt) if wkt else None
    if crs and crs.is_projected and (axis := crs.axis_info[0]).unit_conversion_factor != 1:
        raise UserError(
            f"{path} is mapped in {axis.unit_name}, and does not say what its heights are in. Give --z-unit m, or ft."
        )
    return None


def _is_length(unit: str | None) -> bool:
    return (unit or "").strip().lower() in METRES


def _get_vertical_unit(wkt: str) -> float | None:
    axis = pyproj.CRS.from_wkt(wkt).axis_info[-1] if wkt else None
    return axis.unit_conversion_factor if axis and axis.direction == "up" else None
