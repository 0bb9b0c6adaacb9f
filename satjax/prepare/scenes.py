"""Divides a stack's input rasters into scenes, each of which gets a grid of its own."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from satjax.errors import UserError
from satjax.geo.footprints import Footprints, shared_ground
from satjax.geo.raster import Raster
from satjax.prepare.inputs import Imagery
from satjax.prepare.product_files import get_product_band, pair_products


class SceneInputs(NamedTuple):
    name: str  # Empty for a stack's only scene.
    inputs: list[Imagery]  # Each with only the rasters that overlap the scene, which may be none.


def split_into_scenes(inputs: list[Imagery], leader_index: int, max_gap_metres: float) -> list[SceneInputs]:
    """Returns a scene for each product in `inputs[leader_index]`, or else for each contiguous block of its files."""
    leader = inputs[leader_index]
    if len(leader.rasters) == 1:
        return [SceneInputs("", inputs)]
    if leader.is_product_band:
        scene_ids = np.arange(len(leader.rasters))
    else:
        scene_ids = _find_blocks(leader.rasters, max_gap_metres)
    if not scene_ids.any():
        return [SceneInputs("", inputs)]
    first_indices = np.unique(scene_ids, return_index=True)[1]
    scenes = [
        SceneInputs(name, [imagery._replace(rasters=[]) for imagery in inputs])
        for name in _create_names([leader.rasters[index] for index in first_indices], leader.is_product_band)
    ]
    for input_index, imagery in enumerate(inputs):
        overlaps = collections.defaultdict[int, list[int]](list)
        if input_index == leader_index:
            overlaps.update({index: [index] for index in range(len(leader.rasters))})
        else:
            for raster_index, leader_raster_index in shared_ground(imagery.rasters, leader.rasters).T.tolist():
                overlaps[raster_index].append(leader_raster_index)
        pairs: dict[int, list[int]] = overlaps
        if leader.is_product_band:
            paths, leader_paths = ([raster.header.path for raster in source.rasters] for source in (imagery, leader))
            pairs = pair_products(paths, leader_paths, overlaps, imagery.path == leader.path)
        for raster_index, leader_indices in sorted(pairs.items()):
            for scene_id in set(scene_ids[leader_indices]):
                scenes[scene_id].inputs[input_index].rasters.append(imagery.rasters[raster_index])
    return scenes


def check_one_date(imagery: Imagery) -> None:
    """Raises `UserError` if two files hold the same bands on the same grid."""
    path_by_georeference: dict[object, str] = {}
    for header in (raster.header for raster in imagery.rasters):
        if (first_path := path_by_georeference.setdefault(header.place, header.path)) != header.path:
            raise UserError(
                f"{first_path} and {header.path} hold one band of the same ground. Give one date at a time."
            )


def _find_blocks(rasters: Sequence[Raster], max_gap_metres: float) -> np.ndarray:
    """Returns the index of each raster's connected component."""
    indices = np.arange(len(rasters))
    max_gsd = max(raster.mean_gsd or 1 for raster in rasters)
    pairs = Footprints.of(rasters).near(indices, indices, max(max_gap_metres, 2 * max_gsd))
    adjacency = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(rasters), len(rasters)))
    return sparse.csgraph.connected_components(adjacency, directed=False)[1]


def _create_names(rasters: Sequence[Raster], is_product_band: bool) -> list[str]:
    """Returns a distinct name for each of `rasters`: its stem without the band, after an index if they collide."""
    names = []
    for raster in rasters:
        stem = Path(raster.header.path).stem
        if is_product_band:
            stem = re.sub(rf"(?i)(^|[\W_]){get_product_band(raster.header.path)}(?![a-z0-9])", "", stem).strip("_-.")
        names.append(stem or Path(raster.header.path).parent.name)
    if len({name.lower() for name in names}) == len(names):
        return names
    return [f"{index:04}_{name}" for index, name in enumerate(names)]
