"""Puts imagery and heights on one grid, as named bands."""

import functools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from satjax import __version__, storage
from satjax.errors import UserError
from satjax.geo import cog
from satjax.geo.clouds import Cloud, Given
from satjax.geo.vertical_crs import get_horizontal_crs
from satjax.messages import say
from satjax.prepare.elevation_models import apply_z_unit
from satjax.prepare.encoding import StackEncoding
from satjax.prepare.fill_values import parse_input
from satjax.prepare.inputs import Imagery, get_crs, open_clouds, open_elevation_model, open_imagery
from satjax.prepare.scene_grids import SceneBuilder
from satjax.prepare.scenes import SceneInputs, split_into_scenes
from satjax.prepare.stacking import TILE_TAG_VALUE, Stacking, is_single_file, list_output_paths, preview_of
from satjax.storage import PathLike
from satjax.threads import usable_cores

_UNTAGGED_TILE_NAME = r"tile_\d{4,}_\d{4,}\.tif"  # Version 0.2 wrote these without a tag.
# Images this close may share a LiDAR file. In one scene, it is decoded only once.
_LIDAR_SCENE_GAP_METRES = 1000


def stack(
    out: PathLike,
    images: PathLike | Sequence[PathLike] = (),
    lidar: PathLike | Sequence[PathLike] = (),
    dsm: PathLike | None = None,
    dtm: PathLike | None = None,
    resolution: float | None = None,
    heights: str = "auto",
    tile: int = 512,
    nodata: object = None,
    image_crs: str | None = None,
    lidar_crs: str | None = None,
    lidar_unit: str | None = None,
    z_unit: str | None = None,
    unclassified: str = "auto",
    mask_gaps: bool = False,
    threads: int | None = None,
    overwrite: bool = False,
    dsm_offset: float | None = None,
) -> dict[str, Any]:
    """Writes one COG if `out` ends in .tif, or else a directory of tiles.

    Each of `images` is PATH or PATH:NAMES. Each of them, `dsm` and `dtm` may end in :nodata=VALUE.
    """
    images, lidar = (
        [os.fspath(x) for x in ([each] if isinstance(each, str | os.PathLike) else each)] for each in (images, lidar)
    )
    if bool(dsm) != bool(dtm) or (dsm and lidar) or not (images or dsm or (lidar and resolution)):
        raise UserError(
            "Give --image, and for heights either --lidar or both --dsm and --dtm. --lidar alone needs --resolution."
        )
    if (
        heights not in ("auto", "steps", "metres")
        or not 16 <= tile <= 8192
        or not 0 < (resolution or 1) < math.inf
        or resolution == 0
    ):
        raise UserError("--heights is auto, steps or metres; --tile is 16 to 8192; and --resolution is above 0.")
    if unclassified not in ("auto", "keep", "drop"):
        raise UserError(f"--unclassified is {unclassified!r}. Use auto, keep or drop.")
    if dsm_offset is not None and not (dsm and math.isfinite(dsm_offset)):
        raise UserError(f"--dsm-offset is {dsm_offset}. It needs --dsm, and is a finite number of metres.")
    path, skipped = _destination(out, overwrite), dict[str, str]()
    parse_spec = functools.partial(parse_input, default=nodata, image_count=len(images), has_models=bool(dsm))
    groups = [open_imagery(*parse_spec("--image", spec), image_crs, skipped) for spec in images]
    imagery = [source for group in groups for source in group]
    models = {"--dsm": dsm, "--dtm": dtm}
    inputs = imagery + [
        open_elevation_model(option, *parse_spec(option, os.fspath(model_path)), image_crs)
        for option, model_path in models.items()
        if model_path
    ]
    if z_unit and dsm:
        inputs[-2:] = apply_z_unit(inputs[-2:], z_unit)
    gsds = [round(float(np.median([r.mean_gsd or 0 for r in source.rasters])), 1) for source in next(iter(groups), ())]
    leader_index = gsds.index(min(gsds)) if gsds else 0
    leader_crs = get_horizontal_crs(get_crs(inputs[leader_index].rasters[0])) if inputs else ""
    clouds = open_clouds(lidar, Given(lidar_crs, lidar_unit, z_unit, leader_crs), skipped) if lidar else []
    rasters = [raster for source in inputs for raster in source.rasters]
    cog.refuse_inputs([path], rasters)
    encoding = StackEncoding.create(imagery, bool(dsm or lidar), heights)
    scene_inputs = [SceneInputs("", inputs)]
    if inputs and not is_single_file(path):
        scene_inputs = split_into_scenes(inputs, leader_index, _LIDAR_SCENE_GAP_METRES if lidar else 0)
    default_crs = leader_crs or _find_default_crs(inputs, leader_index, clouds)
    builder = SceneBuilder(len(imagery), leader_index, clouds, default_crs, resolution, dsm_offset, unclassified)
    scenes = builder.create_scenes(scene_inputs, skipped)
    options = [source.nodata for source in inputs], tile, z_unit, dsm_offset, unclassified, mask_gaps
    grids = [(scene.name, scene.grid) for scene in scenes]
    identity = storage.digest(__version__, grids, encoding, options, clouds, cog.identities(rasters))
    stacking = Stacking(path, scenes, encoding, tile, mask_gaps, allow_low_surface=dsm_offset is not None)
    return stacking.run(identity, threads or usable_cores(), skipped, overwrite)


def _find_default_crs(inputs: list[Imagery], leader_index: int, clouds: list[Cloud]) -> str:
    """Returns the first CRS that any input declares, for a leading raster without one."""
    crss = [*(get_crs(raster) for source in inputs for raster in source.rasters), *(cloud.crs for cloud in clouds)]
    if not (crs := next(filter(None, crss), "")):
        raise UserError(f"{inputs[leader_index].path} has no CRS. Give it with --image-crs, such as EPSG:2154.")
    if inputs:
        leader_path = inputs[leader_index].path
        say(f"{leader_path} has no CRS, and is taken to have that of the other files. If not, give --image-crs.")
    return crs


def _destination(out: PathLike, overwrite: bool) -> Path:
    path = storage.resolve_output_path(out).resolve()
    if is_single_file(path):
        storage.output_file(path, overwrite)
    elif path.is_file() or (path.is_dir() and not all(map(_is_stack_tile, path.iterdir()))):
        raise UserError(f"{out} holds something other than a stack's tiles. Choose another --out.")
    storage.check_outputs(list_output_paths(path), overwrite)
    return path


def _is_stack_tile(path: Path) -> bool:
    """Returns whether `path` is a tile that `stack` wrote, or the sidecar of one."""
    tile_path = path.with_name(path.name.removesuffix(".aux.xml"))
    if re.fullmatch(_UNTAGGED_TILE_NAME, tile_path.name) and preview_of(path.parent).is_file():
        return True
    return tile_path.suffix == ".tif" and cog.job_of(tile_path) == TILE_TAG_VALUE
