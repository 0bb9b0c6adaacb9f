"""Crops a second from one core: satjax's loader against a PyTorch DataLoader with the official steps.

    python -m benchmarks.input_pipeline TILES [--json]
    python -m benchmarks.input_pipeline TILES --threads 4 8 16 [--transfer] [--tile-size 224] [--json]

TILES holds real tiles of at least 448 pixels, such as FLAIR's. They are copied into each format, and are read from
the page cache. This is the host's cost alone: the peer also normalises and resizes, which satjax does on the device.

With --threads it needs no PyTorch, uses all cores, and gives satjax's crops a second for each number of reader threads.
Both forms report the serial time: the milliseconds per crop that hold the GIL, which limit the rate on many cores.
It is sampled, so run this on an otherwise idle machine.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil

import satjax
from benchmarks.satjax_loader import CROP
from benchmarks.worker import Worker
from satjax.geo.files import find_rasters
from satjax.messages import say

_FILES = 256
_MOSAIC_TILES_A_SIDE = 16
_BATCHES_A_TURN = 6
_SATJAX_LOADER = "benchmarks.satjax_loader:SatjaxLoader"


def crop_tiles(tiles: list[str], size: int, output_directory: Path) -> list[str]:
    """Writes the top left `size` x `size` pixels of each tile to `output_directory`, and returns the paths."""
    output_directory.mkdir()
    paths = [str(output_directory / f"{index}.tif") for index in range(len(tiles))]
    for tile, path in zip(tiles, paths, strict=True):
        with rasterio.open(tile) as dataset:
            profile = {key: dataset.profile[key] for key in ("count", "dtype", "crs", "transform")}
            with rasterio.open(path, "w", "GTiff", size, size, photometric="minisblack", **profile) as output:
                output.write(dataset.read()[:, :size, :size])
    return paths


def write_copies(tiles: list[str], folder: Path) -> dict[str, tuple[str, str]]:
    """Each case's path for satjax and for the peer. The packed case is left out if TFDS is not installed."""
    for compress in ("deflate", "none"):
        (folder / compress).mkdir()
        for number in range(_FILES):
            copy = folder / compress / f"{number}.tif"
            if number < len(tiles):
                rasterio.shutil.copy(tiles[number], copy, driver="GTiff", compress=compress, interleave="pixel")
            else:
                shutil.copy(copy.with_stem(str(number % len(tiles))), copy)
    with rasterio.open(folder / "none/0.tif") as first:
        profile, bands = first.profile, [f"b{band}" for band in range(first.count)]
    side = _MOSAIC_TILES_A_SIDE
    mosaic = np.block([[_pixels(tiles[(row * side + x) % len(tiles)]) for x in range(side)] for row in range(side)])
    kept = {key: profile[key] for key in ("count", "dtype", "crs", "transform")}
    with rasterio.open(folder / "large.tif", "w", "COG", *mosaic.shape[:0:-1], compress="deflate", **kept) as large:
        large.write(mosaic)
    cases = {
        "DEFLATE tiles": (f"{folder}/deflate",) * 2,
        "uncompressed tiles": (f"{folder}/none",) * 2,
        f"one {mosaic.shape[2]} x {mosaic.shape[1]} DEFLATE COG": (f"{folder}/large.tif",) * 2,
    }
    if importlib.util.find_spec("tensorflow_datasets"):
        satjax.pack(folder / "none", folder / "packed", bands=bands, nodata="none")
        cases["packed, against uncompressed tiles"] = (f"tfds:{folder}/packed", f"{folder}/none")
    return cases


def _pixels(path: str) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read()


def race(case: str, paths: tuple[str, str], repeats: int) -> dict[str, Any]:
    """The peer runs in the main process or in one worker, whichever is faster."""
    with (
        Worker(_SATJAX_LOADER, paths[0]) as ours,
        Worker("benchmarks.torch_loader:TorchLoader", paths[1], 0) as inline,
        Worker("benchmarks.torch_loader:TorchLoader", paths[1], 1) as in_worker,
    ):
        sides = ours, inline, in_worker
        turns = [[side.call("rate", _BATCHES_A_TURN) for side in sides] for _ in range(repeats + 1)][1:]
    rates = [statistics.median(side) for side in zip(*turns, strict=True)]
    row = {"case": case, "satjax": rates[0], "peer": max(rates[1:]), "unit": "crops/s a core"}
    say(f"{case}: {np.round(turns).tolist()}")
    return row | {"ratio": rates[0] / max(rates[1:]), "turns": turns}


def measure_loader(path: str, args: argparse.Namespace) -> dict[str, Any]:
    """Returns the serial time for the data at `path`, and the crops per second for each of `args.threads`."""
    with Worker(_SATJAX_LOADER, path, min(args.tile_size or CROP, CROP)) as loader:
        times = loader.call("measure_serial_time", args.seconds)
        rates = {count: loader.call("measure_throughput", count, args.seconds, args.transfer) for count in args.threads}
    return times | {"crops_per_second_by_threads": rates}


def format_row(row: dict[str, Any]) -> str:
    rates = [f"{rate:.0f} crops/s on {count} threads" for count, rate in row["crops_per_second_by_threads"].items()]
    if "peer" in row:
        rates.append("satjax {satjax:.0f}, PyTorch {peer:.0f} {unit}; ratio {ratio:.2f}".format(**row))
    return f"{row['case']}: {', '.join(rates)}; {row['cpu_ms']:.2f} ms of CPU a crop, {row['serial_ms']:.2f} serial"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = os.environ.get("SATJAX_TEST_DATA")
    parser.add_argument("tiles", nargs="?" if data else None, default=f"{data}/flair", metavar="TILES")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, nargs="+", default=[], help="numbers of reader threads to measure")
    parser.add_argument("--transfer", action="store_true", help="with --threads, also copy each batch to the devices")
    parser.add_argument("--tile-size", type=int, help="with --threads, first crop the tiles to this many pixels")
    parser.add_argument("--seconds", type=float, default=3, help="the duration of each rate or serial time")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if (args.transfer or args.tile_size) and not args.threads:
        parser.error("--transfer and --tile-size require --threads")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SATJAX_CACHE_DIR"] = f"{folder}/cache"
        # Otherwise GDAL would soon hold this COG decoded, as it never could a real region's.
        os.environ["GDAL_CACHEMAX"] = "16"
        tiles = find_rasters(args.tiles)[:_FILES]
        if args.tile_size:
            tiles = crop_tiles(tiles, args.tile_size, Path(folder, "cropped"))
        cases = write_copies(tiles, Path(folder))
        rows = [{"case": case} | measure_loader(paths[0], args) for case, paths in cases.items()]
        if not args.threads:
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            rows = [row | race(row["case"], cases[row["case"]], args.repeats) for row in rows]
    print(json.dumps(rows, indent=2) if args.json else "\n".join(map(format_row, rows)))


if __name__ == "__main__":
    main()
