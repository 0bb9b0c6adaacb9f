"""Rasters on one grid, read as one."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import shapely
from rasterio.crs import CRS

from satjax.errors import UserError
from satjax.geo.gsd import grid_gsd
from satjax.geo.longitudes import get_compact_offsets, get_x_period
from satjax.geo.places import Place, differ
from satjax.geo.raster import Raster

LARGEST_SIDE = 2**20
_MOST_PIXELS_OFF = 0.05
_REMEDY = "Give --out a folder, for a map of each file, or put them on one grid with gdalwarp."


@dataclasses.dataclass(frozen=True)
class Mosaic:
    """Where tiles overlap, the first by name that is valid there counts."""

    rasters: Sequence[Raster]
    boxes: np.ndarray  # [rasters, 4]: top, left, bottom and right.
    place: Place | None
    tree: shapely.STRtree
    select: Callable[[Raster, np.ndarray], np.ndarray]  # It puts a raster's bands in the common order.

    @classmethod
    def of(cls, rasters: Sequence[Raster], select: Callable[[Raster, np.ndarray], np.ndarray]) -> "Mosaic":
        first = rasters[0].header
        sizes = np.array([(raster.header.height, raster.header.width) for raster in rasters])
        place, corners = _align_rasters(rasters) if len(rasters) > 1 else (first.place, 0 * sizes)
        boxes = np.hstack([corners, corners + sizes]) - np.tile(corners.min(0), 2)
        if boxes.max() > LARGEST_SIDE:
            raise UserError(
                f"The map would be {boxes.max():,} pixels across, and the most is {LARGEST_SIDE:,}. "
                "Predict it in parts, or for scattered tiles give --out a folder."
            )
        place = place and place.shifted(*corners.min(0).tolist())
        return cls(rasters, boxes, place, shapely.STRtree(shapely.box(*boxes.T)), select)

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.boxes[:, 2:].max(0).tolist()
        return height, width

    @property
    def gsd(self) -> float | None:
        """At the centre, as it would be for one raster of the same ground."""
        if len(self.rasters) == 1 or not (self.place and self.place.crs):
            return self.rasters[0].mean_gsd
        steps = grid_gsd(CRS.from_wkt(self.place.crs), self.place.grid, *self.shape)
        return math.sqrt(steps[0] * steps[1]) if steps else self.rasters[0].mean_gsd

    def read(self, top: int, left: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Pixels and their validity, as `Raster.read` gives them. None where no tile lies."""
        found, result = (
            self.tree.query(shapely.box(top + 0.5, left + 0.5, top + height - 0.5, left + width - 0.5)),
            None,
        )
        for index in sorted(found.tolist()):
            raster, box = self.rasters[index], self.boxes[index]
            first, last = np.maximum(box[:2], (top, left)), np.minimum(box[2:], (top + height, left + width))
            pixels, valid = raster.read(*(first - box[:2]).tolist(), *(last - first).tolist())
            pixels = self.select(raster, pixels)
            if len(found) == 1 and valid.shape == (height, width):
                return pixels, valid
            result = result or (
                np.zeros((height, width, pixels.shape[-1]), pixels.dtype),
                np.zeros((height, width), bool),
            )
            inside = np.s_[first[0] - top : last[0] - top, first[1] - left : last[1] - left]
            np.copyto(result[0][inside], pixels, where=~result[1][inside][..., None])
            result[1][inside] |= valid
        return result


def _align_rasters(rasters: Sequence[Raster]) -> tuple[Place, np.ndarray]:
    """Returns the first raster's georeference, and the row and column [rasters, 2] at which each raster starts in it.

    Tiles on both sides of the antimeridian are joined at longitudes past 180 degrees.
    """
    headers = [raster.header for raster in rasters]
    georeferences = []
    for header in headers:
        if not header.place:
            raise UserError(
                f"{header.path} has no transform, so it cannot join a mosaic. "
                "Give --out a folder, for a map of each file."
            )
        georeferences.append(header.place)
        if differ(header.place.crs, georeferences[0].crs):
            raise UserError(f"{header.path} and {headers[0].path} differ in their CRS. {_REMEDY}")
    first = georeferences[0]
    # [rasters, 2, 3]: the columns and rows of three corners of each raster, and then their x and y.
    corners = np.array([[[0, header.width, 0], [0, 0, header.height]] for header in headers])
    points = np.array([georeference.grid @ tuple(corners[index]) for index, georeference in enumerate(georeferences)])
    compact_offsets = get_compact_offsets(points[:, 0, 1:].mean(1), get_x_period(first.crs))
    # A grid whose pixel size does not divide 360 degrees lines up only at its stored longitudes.
    for offsets in (compact_offsets, 0 * compact_offsets):
        origin = first._replace(x=first.x + float(offsets[0]))
        shifts = np.stack(~origin.grid @ (points[:, 0] + offsets[:, None], points[:, 1]), 1) - corners
        is_misaligned = np.abs(shifts - shifts[..., :1].round()).max((1, 2)) > _MOST_PIXELS_OFF
        if not is_misaligned.any():
            return origin, shifts[:, ::-1, 0].round().astype(int)
    path = headers[is_misaligned.argmax()].path
    raise UserError(f"The pixels of {path} do not line up with those of {headers[0].path}. {_REMEDY}")
