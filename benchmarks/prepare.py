"""Preparing data: an nDSM against PDAL, its memory over more tiles, and the Lee filter against SciPy.

    python -m benchmarks.prepare [--cases ndsm tiles sar] [--pdal PATH] [--side 1000] [--json]

Each is a whole command, from file to file. The points are generated, 15 to a square metre, on known terrain.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from benchmarks import terrain
from benchmarks.worker import SATJAX, Worker, timed

_DENSITY, _STEP = 15, 0.2
_SCIPY_LEE = """
import sys, numpy as np, rasterio
from scipy.ndimage import uniform_filter
with rasterio.open(sys.argv[1]) as file:
    power, place = file.read(), {"crs": file.crs, "transform": file.transform}
mean = uniform_filter(power, (1, 7, 7))
variance = np.maximum(uniform_filter(power * power, (1, 7, 7)) - mean * mean, 1e-30)
result = 10 * np.log10(mean + np.maximum((variance - mean * mean / 5) / (1.2 * variance), 0) * (power - mean))
options = {"compress": "deflate", "level": 1, "predictor": "yes", "resampling": "average", "num_threads": "all_cpus"}
with rasterio.open(sys.argv[2], "w", "COG", *result.shape[::-1], dtype="float32", **options, **place) as file:
    file.write(result)
"""


class Inputs:
    """Made in a process of their own, since a command's peak memory counts that of the process that starts it."""

    def tile(self, path: Path, west: float, side: float) -> Path:
        return terrain.write_tile(path, west, side, _DENSITY)

    def radar(self, path: Path, side: int) -> Path:
        place = {"crs": terrain.CRS, "transform": rasterio.Affine(10, 0, terrain.WEST, 0, -10, terrain.SOUTH)}
        with rasterio.open(path, "w", "GTiff", side, side, 2, dtype="float32", tiled=True, **place) as file:
            file.write(np.random.default_rng(0).standard_gamma(5, (2, side, side), np.float32) / 50)
        return path

    def height_errors(self, path: Path) -> dict[str, float]:
        with rasterio.open(path) as file:
            errors = terrain.errors(file.read(1, masked=True).filled(np.nan), file.bounds.left, file.bounds.top, _STEP)
        known = errors[np.isfinite(errors)]
        return {
            "mean": float(known.mean()),
            "p99": float(np.quantile(known, 0.99)),
            "empty": 1 - known.size / errors.size,
        }


def row(case: str, ours: float, peer: float, unit: str, **more: Any) -> dict[str, Any]:
    return {"case": case, "satjax": ours, "peer": peer, "unit": unit, "ratio": peer / ours, **more}


def stack(points: Path, out: Path) -> tuple[float, float]:
    return timed(*SATJAX, "stack", "--lidar", points, "--resolution", _STEP, "--out", out, "--overwrite")


def ndsm(inputs: Worker, folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    points = inputs.call("tile", folder / "one.laz", 0, args.side)
    writer = {"type": "writers.gdal", "filename": str(folder / "pdal.tif"), "dimension": "HeightAboveGround"}
    options = {"resolution": _STEP, "output_type": "max", "window_size": 3, "data_type": "float32"}
    (folder / "pdal.json").write_text(json.dumps([str(points), {"type": "filters.hag_nn"}, writer | options]))
    ours, peer = stack(points, folder / "satjax.tif"), timed(args.pdal, "pipeline", folder / "pdal.json")
    errors = {name: inputs.call("height_errors", folder / f"{name}.tif") for name in ("satjax", "pdal")}
    case = f"nDSM of {_DENSITY * args.side**2 / 1e6:g} million points, against PDAL"
    return [row(case, ours[0], peer[0], "s", errors_in_metres=errors), row(f"{case}: memory", ours[1], peer[1], "GB")]


def tiles(inputs: Worker, folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    for numbers in (range(2), range(2, 10)):
        for number in numbers:
            inputs.call("tile", folder / f"many/{number}.laz", number * args.side, args.side)
        results.append(stack(folder / "many", folder / "many.tif"))
    (two_seconds, two), (ten_seconds, ten) = results
    return [
        row("Memory for ten tiles, against satjax's own for two", ten, two, "GB", seconds=[ten_seconds, two_seconds])
    ]


def sar(inputs: Worker, folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    image, side = inputs.call("radar", folder / "radar.tif", 6 * args.side), 6 * args.side
    ours = [*SATJAX, "sar", image, "--units=power", "--out", folder / "ours.tif", "--overwrite"]
    commands = [*ours, "--filter=lee"], [sys.executable, "-c", _SCIPY_LEE, image, folder / "scipy.tif"], ours
    turns = np.array([[timed(*command) for command in commands] for _ in range(3)])
    (lee, peer, refined), case = np.median(turns, 0).tolist(), f"Lee filter, 2 x {side} x {side}, against SciPy"
    return [
        row(case, lee[0], peer[0], "s", refined_lee_seconds=refined[0]),
        row(f"{case}: memory", lee[1], peer[1], "GB"),
    ]


def main() -> None:
    cases = {case.__name__: case for case in (ndsm, tiles, sar)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--pdal", default="pdal", help="the program")
    parser.add_argument("--side", type=int, default=1000, help="of a tile, in metres")
    parser.add_argument("--json", action="store_true")
    args, rows = parser.parse_args(), []
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder, Worker("benchmarks.prepare:Inputs") as inputs:
            rows += cases[name](inputs, Path(folder), args)
    print(json.dumps(rows, indent=2) if args.json else "\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    main()
