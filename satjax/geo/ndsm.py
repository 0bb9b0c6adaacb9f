"""Heights above the ground from classified points, on a window of pixels. Positions are in those pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import startinpy
from scipy import ndimage, spatial

from satjax.geo.voids import MAX_SMALL_VOID_METRES, fill_small_voids

_SPIKE_METRES = 15
# Beyond the outermost ground points, the terrain follows their plane up to this distance and this rise.
_MAX_EXTRAPOLATION_METRES, _MAX_EXTRAPOLATED_RISE_METRES = 30, 2
_PLANE_FIT_POINTS = 32


class Scales(NamedTuple):
    """In pixels, from the points' spacing."""

    ground: int  # The ground's points are averaged in cells of this side.
    gap: int  # A pixel takes the height of a point up to this far away.
    pit: int  # Pits that are narrower are filled: there a pulse went through a crown.
    spike: int  # A point with none near its height within this reach is noise. 0 where points are too sparse to tell.
    max_void_size: int  # An enclosed void in the ground up to this size has height 0.
    max_extrapolation: float  # The distance up to which the terrain extends beyond the ground points.

    @classmethod
    def of(cls, spacing: float, pixel: float) -> "Scales":
        """Both are in metres."""
        gap = int(np.clip(round(max(3 * spacing, 1) / pixel), 0, 256))
        pit = 1 + 2 * min(round(spacing / pixel), 5)
        spike = 2 * max(gap, 1) if spacing < 2 else 0
        max_void_size = int(MAX_SMALL_VOID_METRES / pixel)
        return cls(max(round(1 / pixel), 1), gap, pit, spike, max_void_size, _MAX_EXTRAPOLATION_METRES / pixel)


def top_heights(
    ground: np.ndarray, others: np.ndarray, far_ground: np.ndarray, shape: tuple[int, int], scales: Scales
) -> tuple[np.ndarray, np.ndarray]:
    """From points [3, n] as column, row and metres: the heights, and where no point is near.

    `far_ground` lies outside the window, and spans wide roofs. Heights are NaN in large voids and without terrain.
    """
    cells = [(points[1].astype(int) * shape[1] + points[0].astype(int)) for points in (ground, others)]
    top = np.full(shape[0] * shape[1], -1, np.float32)
    top[cells[0]] = 0
    if others.size:
        # Each point is measured from the ground below it, so a slope adds nothing.
        terrain = _terrain(ground, far_ground, shape, scales)
        below = ndimage.map_coordinates(terrain, others[1::-1] / scales.ground, order=1, mode="nearest")
        heights = np.nan_to_num((others[2] - below).clip(0), nan=np.inf).astype(np.float32)
        kept = ~_spikes(others, heights, shape, scales.spike) if scales.spike else slice(None)
        np.maximum.at(top, cells[1][kept], heights[kept])
    top = top.reshape(shape)
    if (top < 0).all():
        return np.full(shape, np.nan, np.float32), np.ones(shape, bool)
    rows, columns = ndimage.distance_transform_edt(top < 0, return_distances=False, return_indices=True)
    down, across = rows - np.arange(shape[0], dtype=np.int32)[:, None], columns - np.arange(shape[1], dtype=np.int32)
    gaps = down * down + across * across > scales.gap**2
    heights = top.take(rows * shape[1] + columns)
    if gaps.any():
        heights = fill_small_voids(gaps, heights, 3 * scales.gap, scales.max_void_size)
    is_unknown = ~np.isfinite(heights)
    heights[is_unknown] = 0
    closed = _spread(_spread(heights, np.maximum, scales.pit // 2), np.minimum, scales.pit // 2)
    return np.where(is_unknown, np.nan, closed), gaps


def select_points_in_voids(
    candidates: np.ndarray, point_sets: Sequence[np.ndarray], shape: tuple[int, int], scales: Scales
) -> np.ndarray:
    """Returns those `candidates` [3, n] with no point of `point_sets` near them. Noise has ground returns below it."""
    if not candidates.size:
        return candidates
    is_occupied = np.zeros(shape, bool)
    for points in point_sets:
        is_occupied[points[1].astype(int), points[0].astype(int)] = True
    is_occupied = _spread(is_occupied, np.maximum, (scales.gap - 1) // 2)
    return candidates[:, ~is_occupied[candidates[1].astype(int), candidates[0].astype(int)]]


def _spread(heights: np.ndarray, choose: np.ufunc, reach: int) -> np.ndarray:
    """The highest or lowest within a square. SciPy's filters are slower."""
    for _ in range(reach):
        padded = np.pad(heights, 1, "edge")
        tall = choose(choose(padded[:-2], padded[1:-1]), padded[2:])
        heights = choose(choose(tall[:, :-2], tall[:, 1:-1]), tall[:, 2:])
    return heights


def _terrain(ground: np.ndarray, far_ground: np.ndarray, shape: tuple[int, int], scales: Scales) -> np.ndarray:
    """Returns the terrain at cell corners: linear between the cells' mean points, and NaN far beyond them."""
    cell = scales.ground
    rows, columns = (side // cell + 2 for side in shape)
    numbers = (ground[1] / cell).astype(int) * columns + (ground[0] / cell).astype(int)
    counts = np.bincount(numbers)
    means = np.stack([np.bincount(numbers, axis)[counts > 0] / counts[counts > 0] for axis in ground], 1)
    points = np.concatenate([means, far_ground.T])
    if not len(points):
        return np.full((rows, columns), np.nan)
    nodes = np.indices((rows, columns), float)[::-1].reshape(2, -1).T * cell
    levels = np.full(len(nodes), np.nan)
    # The triangulation walks from each place to the next, so both are taken in an order that keeps neighbours close.
    mesh = startinpy.DT()
    mesh.insert(points[_winding(points, 8 * cell)])
    if mesh.number_of_triangles():
        order = _winding(nodes, cell)
        levels[order] = mesh.interpolate({"method": "TIN"}, nodes[order])
    if (outside := np.isnan(levels)).any():
        levels[outside] = _extrapolate_terrain(points, nodes[outside], scales)
    return levels.reshape(rows, columns)


def _extrapolate_terrain(ground: np.ndarray, nodes: np.ndarray, scales: Scales) -> np.ndarray:
    """Returns the level at `nodes` [m, 2] on the local plane of the nearest of `ground` [n, 3], or NaN."""
    tree = spatial.KDTree(ground[:, :2])
    # Every point of the outermost cells lies between nodes within this distance.
    min_distance = 2 * scales.ground + scales.gap
    distances, nearest_indices = tree.query(nodes, distance_upper_bound=max(scales.max_extrapolation, min_distance))
    in_range = np.isfinite(distances)
    anchor_indices, anchor_of_node = np.unique(nearest_indices[in_range], return_inverse=True)
    neighbor_ranks = np.arange(min(_PLANE_FIT_POINTS, len(ground))) + 1
    neighbors = ground[tree.query(ground[anchor_indices, :2], neighbor_ranks)[1]]
    centered = neighbors - neighbors.mean(1, keepdims=True)
    covariances = centered.transpose(0, 2, 1) @ centered
    # The ridge term levels the plane across collinear points.
    slopes = np.linalg.solve(covariances[:, :2, :2] + 0.1 * scales.ground**2 * np.eye(2), covariances[:, :2, 2:])
    anchors = ground[nearest_indices[in_range]]
    rises = ((nodes[in_range] - anchors[:, :2]) * slopes[anchor_of_node, :, 0]).sum(1)
    is_reliable = (distances[in_range] <= min_distance) | (np.abs(rises) <= _MAX_EXTRAPOLATED_RISE_METRES)
    levels = np.full(len(nodes), np.nan)
    levels[in_range] = np.where(is_reliable, anchors[:, 2] + rises, np.nan)
    return levels


def _winding(points: np.ndarray, width: float) -> np.ndarray:
    """An order along bands of rows, to and fro."""
    bands = np.floor(points[:, 1] / width)
    return np.lexsort((points[:, 1], np.where(bands % 2, -points[:, 0], points[:, 0]), bands))


def _spikes(points: np.ndarray, heights: np.ndarray, shape: tuple[int, int], reach: int) -> np.ndarray:
    """Single points far above all others near them, such as birds."""
    rows, columns = (side // reach + 1 for side in shape)
    cells = (points[1] / reach).astype(int) * columns + (points[0] / reach).astype(int)
    highest, second = np.zeros((2, rows * columns), np.float32)
    np.maximum.at(highest, cells, heights)
    np.maximum.at(second, cells, np.where(heights < highest[cells], heights, 0))
    beside = ndimage.maximum_filter(
        highest.reshape(rows, -1), footprint=[[1, 1, 1], [1, 0, 1], [1, 1, 1]], mode="constant"
    )
    return heights > np.maximum(second, beside.ravel())[cells] + _SPIKE_METRES
