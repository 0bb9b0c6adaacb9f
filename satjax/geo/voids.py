"""Areas without LiDAR returns whose height is nevertheless known. All other voids are nodata."""

import numpy as np
import shapely
from scipy import ndimage, spatial

MAX_SMALL_VOID_METRES = 10
_MAX_RIM_METRES = 0.5
_MAX_LEVEL_DIFFERENCE_METRES = 0.5


def fill_small_voids(void_mask: np.ndarray, heights: np.ndarray, max_pinhole_size: int, max_size: int) -> np.ndarray:
    """Returns `heights`, which are those of the nearest point, with NaN in the voids whose height is unknown.

    A void up to `max_pinhole_size` pixels across keeps its heights. One up to `max_size` with ground all around,
    such as a puddle, is 0.
    """
    labels, _ = ndimage.label(void_mask, np.ones((3, 3)))
    extents = ndimage.find_objects(labels)
    sizes = np.array([0, *(max(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in extents)])
    fill_values = np.where(sizes <= max_size, np.float32(0), np.float32(np.nan))
    fill_values[labels[void_mask & (heights > _MAX_RIM_METRES)]] = np.nan
    return np.where((sizes <= min(max_pinhole_size, max_size))[labels], heights, fill_values[labels])


def find_water_surface(water: np.ndarray, land: np.ndarray, spacing: float, max_radius: float) -> shapely.Geometry:
    """Returns the area between water returns at one level that has no land return: their alpha shape.

    `water` and `land` are [3, n] points, thinned to `spacing`. A triangle with a circumradius up to `max_radius`
    depends only on points within twice that distance, so neighbouring windows agree.
    """
    if water.shape[1] < 3:
        return shapely.Polygon()
    # Land within one thinning cell of water is the shore, and would cut the triangles along it.
    inland = land[:, spatial.KDTree(water[:2].T).query(land[:2].T)[0] > spacing]
    points = np.hstack([water, inland]).T
    try:
        vertex_indices = spatial.Delaunay(points[:, :2]).simplices
    except spatial.QhullError:  # The points are collinear.
        return shapely.Polygon()
    vertices = points[vertex_indices[(vertex_indices < water.shape[1]).all(1)]]
    triangles = shapely.polygons(vertices[..., :2])
    edge_lengths = np.linalg.norm((vertices - np.roll(vertices, 1, 1))[..., :2], axis=2)
    is_compact = edge_lengths.prod(1) <= 4 * shapely.area(triangles) * max_radius
    is_level = np.ptp(vertices[..., 2], axis=1) <= _MAX_LEVEL_DIFFERENCE_METRES
    return shapely.union_all(triangles[is_compact & is_level]).buffer(spacing)
