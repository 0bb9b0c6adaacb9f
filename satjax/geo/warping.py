"""Rasters of any grids and projections, read as one on another grid."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import rasterio
import rasterio.warp
import shapely
from rasterio.enums import Resampling

from satjax.geo.longitudes import get_x_period
from satjax.geo.mosaic import Mosaic
from satjax.geo.places import Box, Place, differ, locate_outline, ring
from satjax.geo.raster import Raster

_MOST_PIXELS_READ = 2**23
_LOCAL = 'LOCAL_CS["grid"]'
_MAX_PROJECTED_PERIOD_FRACTION = 1 / 12  # A wider raster may extend beyond the domain of a local projection.

MaskedPixels = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Warped:
    """Tiles that share a grid are joined before they are resampled, so that no seam shows between them."""

    mosaics: list[Mosaic]
    place: Place
    outlines: np.ndarray  # In the pixels of `place`: one for each multiple of 360 degrees at which a raster overlaps.
    rasters: list[Raster]  # Each outline's raster.
    tree: shapely.STRtree
    owners: np.ndarray  # Each outline's mosaic.
    is_categorical: np.ndarray  # For each band. Those take the nearest pixel.
    decibels: Any  # Each band's decibels for one stored step, or 0. Those are averaged as power.

    @classmethod
    def of(
        cls,
        rasters: Sequence[Raster],
        select: Callable[[Raster, np.ndarray], np.ndarray],
        place: Place,
        shape: tuple[int, int],
        is_categorical: np.ndarray,
        decibels: Any,
    ) -> "Warped":
        groups: dict[object, list[Raster]] = collections.defaultdict(list)
        anchors: dict[object, Place] = {}
        for raster, own in ((raster, raster.header.place) for raster in rasters if raster.header.place):
            kind = own.crs, *(f"{step:.7g}" for step in own.steps)
            corner = np.array(~anchors.setdefault(kind, own).grid @ (own.x, own.y))
            groups[kind, *((corner * 25).round() % 25).tolist(), *(corner // 2**18).tolist()].append(raster)
        outlines, outline_rasters, owners = [], [], []
        for mosaic_index, group in enumerate(groups.values()):
            for raster in group:
                for outline in _locate_raster(raster, place, shape):
                    outlines.append(shapely.Polygon(outline.T))
                    outline_rasters.append(raster)
                    owners.append(mosaic_index)
        return cls(
            [Mosaic.of(group, select) for group in groups.values()],
            place,
            np.array(outlines, object),
            outline_rasters,
            shapely.STRtree(outlines),
            np.array(owners, int),
            is_categorical,
            decibels,
        )

    def reaches(self, box: Box) -> bool:
        return bool(self._near(box))

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray] | None:
        """Pixels in their own type, or as floats if they were resampled, and which are valid."""
        return _merge_results(self._read(self.mosaics[mosaic_index], box) for mosaic_index in self._near(box))

    def _near(self, box: Box) -> list[int]:
        inner = shapely.box(box[1] + 0.01, box[0] + 0.01, box[1] + box[3] - 0.01, box[0] + box[2] - 0.01)
        return np.unique(self.owners[self.tree.query(inner, "intersects")]).tolist()

    def _read(self, mosaic: Mosaic, box: Box) -> tuple[np.ndarray, np.ndarray] | None:
        assert mosaic.place
        aliases = locate_outline(ring(*box), self.place, mosaic.place, mosaic.shape)
        return _merge_results(self._read_alias(mosaic, alias, outline, box) for alias, outline in aliases)

    def _read_alias(self, mosaic: Mosaic, alias: Place, source_outline: np.ndarray, box: Box) -> MaskedPixels | None:
        """Reads `box`, which is `source_outline` in the pixels of `mosaic`, georeferenced by `alias`."""
        top, left, height, width = box
        box_outline = ring(*box)
        shift = (source_outline - box_outline)[:, 0].round()
        if np.abs(source_outline - box_outline - shift[:, None]).max() < 0.02:
            return mosaic.read(top + int(shift[1]), left + int(shift[0]), height, width)
        zoom = (shapely.Polygon(source_outline.T).area / (height * width)) ** 0.5  # Source pixels along one of ours.
        first = np.floor(source_outline.min(1) - 2 - zoom).astype(int).clip(0)
        size = np.minimum(np.ceil(source_outline.max(1) + 2 + zoom).astype(int), mosaic.shape[::-1]) - first
        if size.min() < 1:
            return None
        if size.prod() > _MOST_PIXELS_READ and max(height, width) > 1:
            return self._in_halves(mosaic, box)
        if not (read := mosaic.read(*first[::-1].tolist(), *size[::-1].tolist())):
            return None
        float_dtype = np.result_type(read[0].dtype, np.float32)  # float32 would round 32-bit codes.
        source = np.where(read[1], np.moveaxis(read[0], -1, 0), np.nan).astype(float_dtype)
        radar = np.flatnonzero(self.decibels)
        source[radar] = 10 ** (source[radar] * self.decibels[radar, None, None] / 10)
        warped = np.empty((len(source), height, width), float_dtype)
        interpolation = Resampling.average if zoom > 1.5 else Resampling.bilinear
        source_place = alias.shifted(*first[::-1])
        for is_selected, resampling in (
            (self.is_categorical, Resampling.nearest),
            (~self.is_categorical, interpolation),
        ):
            if is_selected.any():
                warped[is_selected] = self._resample_bands(source[is_selected], source_place, box, resampling)
        warped[radar] = 10 * np.log10(warped[radar].clip(1e-30)) / self.decibels[radar, None, None]
        return np.moveaxis(warped, 0, -1), ~np.isnan(warped.sum(0))

    def _resample_bands(self, source: np.ndarray, source_place: Place, box: Box, resampling: Resampling) -> np.ndarray:
        warped = np.full((len(source), *box[2:]), np.nan, source.dtype)
        crs = self.place.crs or source_place.crs or _LOCAL
        # PROJ wraps x to the CRS's own range, so a window that extends past it is needed on both sides.
        period = get_x_period(source_place.crs) if differ(source_place.crs, crs) else 0
        xs, _ = source_place.grid @ tuple(ring(0, 0, source.shape[1], source.shape[2], count=1))
        for x_offset in {period * round(x / period) for x in xs} | {0} if period else {0}:
            rasterio.warp.reproject(
                source,
                warped,
                src_transform=source_place._replace(x=source_place.x - x_offset).grid,
                src_crs=source_place.crs or crs,
                dst_transform=self.place.shifted(*box[:2]).grid,
                dst_crs=crs,
                src_nodata=np.nan,
                dst_nodata=np.nan,
                init_dest_nodata=False,
                resampling=resampling,
                XSCALE=1,  # GDAL would otherwise choose the kernel's reach anew for each window.
                YSCALE=1,
            )
        return warped

    def _in_halves(self, mosaic: Mosaic, box: Box) -> tuple[np.ndarray, np.ndarray]:
        axis = int(box[3] > box[2])
        halves = np.array([box, box])
        halves[0, 2 + axis] //= 2
        halves[1, [axis, 2 + axis]] += halves[0, 2 + axis] * np.array([1, -1])
        bands = len(self.is_categorical)
        parts = [
            self._read(mosaic, half) or (np.zeros((*half[2:], bands), np.float32), np.zeros(half[2:], bool))
            for half in map(tuple, halves.tolist())
        ]
        return np.concatenate([part[0] for part in parts], axis), np.concatenate([part[1] for part in parts], axis)


def _merge_results(results: Iterable[MaskedPixels | None]) -> MaskedPixels | None:
    """Returns each pixel from the first of `results` in which it is valid."""
    merged = None
    for pixels, valid in filter(None, results):
        merged = (np.where(merged[1][..., None], merged[0], pixels), merged[1] | valid) if merged else (pixels, valid)
    return merged


def _locate_raster(raster: Raster, target: Place, target_shape: tuple[int, int]) -> list[np.ndarray]:
    """Returns the outlines [2, points] of `raster` in the pixels of a grid of `target_shape` at `target`."""
    source = raster.header.place
    assert source
    source_shape = raster.header.height, raster.header.width
    outlines = [ring(0, 0, *source_shape)]
    period = get_x_period(source.crs) if differ(source.crs, target.crs) else 0
    if period and abs(source.steps[0]) * source_shape[1] > _MAX_PROJECTED_PERIOD_FRACTION * period:
        outlines = []
        for _, window in locate_outline(ring(0, 0, *target_shape, count=16), target, source, source_shape):
            left, top = (window.min(1) - 1).clip(0)
            right, bottom = np.minimum(window.max(1) + 1, source_shape[::-1])
            if left < right and top < bottom:
                outlines.append(ring(top, left, bottom - top, right - left, count=16))
    return [located for outline in outlines for _, located in locate_outline(outline, source, target, target_shape)]
