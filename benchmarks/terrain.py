"""Generated LiDAR of hills with flat-roofed buildings, whose heights are known."""

from pathlib import Path

import laspy
import numpy as np
import pyproj

CRS, WEST, SOUTH = "EPSG:2154", 700_000, 6_600_000
PLOT, BUILDING = 50, 24  # Metres: each plot has a square building in its middle.


def ground(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 200 + 12 * np.sin(x / 160) * np.cos(y / 210) + 0.05 * x


def building_heights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Metres above the ground at metres east and north of the origin."""
    inside = np.maximum(np.abs(x % PLOT - PLOT / 2), np.abs(y % PLOT - PLOT / 2)) < BUILDING / 2
    roof = ground(x // PLOT * PLOT + PLOT / 2, y // PLOT * PLOT + PLOT / 2) + 5 + (x // PLOT * 7 + y // PLOT * 3) % 15
    return np.where(inside, roof - ground(x, y), 0)


def write_cloud(
    path: Path, x: np.ndarray, y: np.ndarray, z: np.ndarray, classes: np.ndarray, withheld: np.ndarray | None = None
) -> Path:
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = np.array([WEST, SOUTH, 0.0]), np.full(3, 0.01)
    header.add_crs(pyproj.CRS(CRS))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z, cloud.classification = x + WEST, y + SOUTH, z, classes.astype(np.uint8)
    cloud.return_number = cloud.number_of_returns = np.ones(len(x), np.uint8)
    cloud.withheld = np.zeros(len(x), bool) if withheld is None else withheld
    path.parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path)
    return path


def write_tile(path: Path, west: float, side: float, density: float) -> Path:
    """In the order of scan lines, with 2 cm of noise."""
    rng = np.random.default_rng(int(west))
    x, y = rng.uniform(0, side - 0.01, (2, round(density * side**2))) + np.array([[west], [0]])
    order = np.argsort(y // 0.5 * 1e5 + x)
    x, y = x[order], y[order]
    heights = building_heights(x, y)
    return write_cloud(path, x, y, ground(x, y) + heights + rng.normal(0, 0.02, len(x)), np.where(heights > 0, 6, 2))


def errors(heights: np.ndarray, west: float, north: float, step: float) -> np.ndarray:
    """Of an nDSM, at the pixels that lie over a metre from any wall and from its own edge."""
    rows, columns = np.arange(len(heights))[:, None], np.arange(heights.shape[1])
    x, y = west - WEST + (columns + 0.5) * step, north - SOUTH - (rows + 0.5) * step
    away = np.abs(np.maximum(np.abs(x % PLOT - PLOT / 2), np.abs(y % PLOT - PLOT / 2)) - BUILDING / 2) > 1
    inner = (slice(round(1 / step), -round(1 / step)),) * 2
    return np.abs(heights - building_heights(x, y))[inner][away[inner]]
