"""Vertical datums: which one a CRS declares, and exact conversions between them. Every CRS is passed as WKT."""

import functools
import math
from collections.abc import Callable

import numpy as np
import pyproj

from satjax.errors import UserError

# PROJ also lists null transformations with an accuracy of metres, which convert nothing.
_MAX_ERROR_METRES = 0.5

HeightConverter = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@functools.cache
def get_horizontal_crs(wkt: str) -> str:
    """Returns `wkt` without its vertical axis, and unchanged if it has none."""
    if not wkt or len((crs := pyproj.CRS.from_wkt(wkt)).axis_info) < 3:
        return wkt
    return crs.to_2d().to_wkt()


@functools.cache
def get_vertical_crs(wkt: str) -> str:
    """Returns the vertical CRS in `wkt`, its geographic 3D CRS for ellipsoidal heights, or "" without a datum."""
    if not wkt:
        return ""
    crs = pyproj.CRS.from_wkt(wkt)
    crs = crs.sub_crs_list[-1] if crs.is_compound else crs
    crs = crs.source_crs if crs.is_bound and crs.source_crs else crs
    if (
        crs.axis_info[-1].direction != "up"
        or not crs.datum
        or crs.datum.name.lower().startswith(("unknown", "unnamed"))
    ):
        return ""
    crs = crs.geodetic_crs.to_3d() if crs.geodetic_crs else crs
    # PROJ finds transformations more reliably for its own definition than for a file's spelling of it.
    return (pyproj.CRS.from_epsg(code) if (code := crs.to_epsg()) else crs).to_wkt()


def format_vertical_crs(wkt: str) -> str:
    crs = pyproj.CRS.from_wkt(wkt)
    return crs.name if crs.is_vertical else f"{crs.name} ellipsoidal height"


@functools.cache
def create_height_converter(horizontal_wkt: str, source_wkt: str, target_wkt: str) -> HeightConverter | None:
    """Returns a function from x, y in `horizontal_wkt` and metres above `source_wkt` to metres above `target_wkt`.

    Returns None if the datums are equal or either is undeclared. Raises `ProjError` without an exact transformation.
    """
    if not (source_wkt and target_wkt):
        return None
    source, target, horizontal = map(pyproj.CRS.from_wkt, (source_wkt, target_wkt, horizontal_wkt))
    if source.datum == target.datum:
        return None
    # One horizontal CRS on both sides, so that only the vertical step counts towards the accuracy.
    base_crs = next((crs.to_2d() for crs in (source, target) if not crs.is_vertical), horizontal)
    source_3d, target_3d = (
        pyproj.crs.CompoundCRS(crs.name, [base_crs, crs]) if crs.is_vertical else crs for crs in (source, target)
    )
    horizontal_transformer = pyproj.Transformer.from_crs(horizontal, base_crs, always_xy=True)
    vertical_transformer = pyproj.Transformer.from_crs(
        source_3d, target_3d, always_xy=True, allow_ballpark=False, accuracy=_MAX_ERROR_METRES
    )
    source_unit, target_unit = (crs.axis_info[-1].unit_conversion_factor for crs in (source, target))

    def convert_heights(xs: np.ndarray, ys: np.ndarray, metres: np.ndarray) -> np.ndarray:
        base_xs, base_ys = horizontal_transformer.transform(xs, ys)
        return vertical_transformer.transform(base_xs, base_ys, metres / source_unit)[2] * target_unit

    return convert_heights


def check_convertible(
    horizontal_wkt: str, position: tuple[float, float], source: tuple[str, str], target: tuple[str, str], remedy: str
) -> None:
    """Raises `UserError` unless heights at `position` convert. `source` and `target` are a path and a vertical CRS."""
    try:
        converter = create_height_converter(horizontal_wkt, source[1], target[1])
        is_convertible = not converter or math.isfinite(converter(*np.array([*position, 0.0])))
    except pyproj.exceptions.ProjError:
        is_convertible = False
    if not is_convertible:
        raise UserError(
            f"The vertical datum of {source[0]} is {format_vertical_crs(source[1])}, but that of {target[0]} is "
            f"{format_vertical_crs(target[1])}, and PROJ has no exact transformation installed. Convert the files to "
            f"one datum, or install the geoid grids with `pyproj sync`. {remedy}"
        )
