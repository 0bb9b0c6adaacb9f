"""Detects vertical offsets between inputs that do not declare their datums."""

import numpy as np
from scipy import spatial

_GROUND_TOLERANCE_METRES = 0.3
_MIN_OFFSET_METRES = 0.75
_MIN_GROUND_FRACTION = 0.02
_MIN_MODE_FRACTION = 0.25
_MAX_FRACTION_BELOW_MODE = 0.1
_MAX_CANOPY_METRES = 120
_MIN_SEAM_METRES, _MIN_SEAM_PAIRS, _MAX_SEAM_POINTS = 20, 20, 20_000
SEAM_WIDTH_METRES = 1.5


def has_bare_ground(differences: np.ndarray) -> bool:
    """Returns whether a DSM and a DTM coincide somewhere, given their finite `differences` in metres."""
    return bool(np.mean(np.abs(differences) < _GROUND_TOLERANCE_METRES) > _MIN_GROUND_FRACTION)


def find_surface_offset(differences: np.ndarray) -> float | None:
    """Returns the apparent height of bare ground in DSM - DTM `differences`, if it is clearly not 0.

    Bare ground is a narrow mode at the bottom of the distribution, which a closed canopy does not have.
    """
    values = np.sort(differences)
    if (lowest := float(np.quantile(values, _MIN_GROUND_FRACTION))) > _MAX_CANOPY_METRES:
        return lowest
    window_counts = np.searchsorted(values, values + 2 * _GROUND_TOLERANCE_METRES) - np.arange(values.size)
    start = int(window_counts[: int(_MAX_FRACTION_BELOW_MODE * values.size) + 1].argmax())
    offset = float(values[start + window_counts[start] // 2])
    is_mode = window_counts[start] >= _MIN_MODE_FRACTION * values.size
    return offset if is_mode and abs(offset) >= _MIN_OFFSET_METRES else None


def find_seam_offset(first_ground: np.ndarray, second_ground: np.ndarray) -> float | None:
    """Returns the height of `second_ground` over `first_ground`, if it is one clear step along their whole seam.

    Both are [3, n] points in metres.
    """
    first, second = (points[:, :: points.shape[1] // _MAX_SEAM_POINTS + 1] for points in (first_ground, second_ground))
    distances, indices = spatial.KDTree(first[:2].T).query(second[:2].T, distance_upper_bound=SEAM_WIDTH_METRES)
    is_paired = np.isfinite(distances)
    if is_paired.sum() < _MIN_SEAM_PAIRS or np.ptp(second[:2, is_paired], axis=1).max() < _MIN_SEAM_METRES:
        return None
    steps = second[2, is_paired] - first[2, indices[is_paired]]
    # A slope gives steps that grow with the distance within a pair. An offset remains at distance 0.
    design = np.stack([np.ones(len(steps)), *(second[:2, is_paired] - first[:2, indices[is_paired]])], 1)
    coefficients = np.linalg.solve(design.T @ design + np.diag([0, 1e-3, 1e-3]), design.T @ steps)
    offset = float(coefficients[0])
    # With a wrong unit, the step varies with the terrain.
    tolerance = max(_GROUND_TOLERANCE_METRES, abs(offset) / 5)
    is_uniform = np.quantile(np.abs(steps - design @ coefficients), 0.9) < tolerance
    return offset if is_uniform and abs(offset) >= _MIN_OFFSET_METRES else None
