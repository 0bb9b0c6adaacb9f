"""Indexing, restarting and memory among very many small files, through the commands that users run.

    python -m benchmarks.many_files FOLDER [--files 400000] [--json]

An empty FOLDER is filled with 16-pixel tiles, 4 kB each. Tiles and their index are kept, so a second run is short.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

_FILES_A_FOLDER = 400
_BATCH = 128
_WATCHED_STEPS = (200, 400, 800)


def write_tiles(folder: Path, count: int) -> None:
    profile = {"width": 16, "height": 16, "count": 5, "dtype": "uint8", "crs": "EPSG:32631"}
    with rasterio.MemoryFile() as file:
        with file.open(driver="GTiff", transform=rasterio.Affine(0.2, 0, 500_000, 0, -0.2, 10_000), **profile) as tile:
            tile.write(np.random.default_rng(0).integers(1, 255, (5, 16, 16), np.uint8))
        content = file.read()
    for number in range(count):
        path = folder / f"Z{number // _FILES_A_FOLDER}/img/IMG_{number:06}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def train(folder: Path, workdir: Path, steps: tuple[int, ...]) -> list[dict[str, Any]]:
    """Runs to the last of `steps`, and notes the time, memory and open files as each one is logged."""
    keys = {"data.path": folder, "steps": 10**6, "batch_size": _BATCH, "log_every": 1, "checkpoint_every": 10**6}
    options = [f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in keys.items())]
    began, notes = time.perf_counter(), []
    with subprocess.Popen([sys.executable, "-m", "satjax.main", "--config=mae:tiny", *options], stdout=2) as process:
        for step in steps:
            while _last_step(workdir) < step:
                if process.poll() is not None:
                    raise RuntimeError("The run ended early.")
                time.sleep(0.1)
            own = Path(f"/proc/{process.pid}")
            notes.append(
                {
                    "step": step,
                    "seconds": time.perf_counter() - began,
                    "resident_gb": int((own / "statm").read_text().split()[1]) * 4096 / 1e9,
                    "open_files": len(list((own / "fd").iterdir())),
                }
            )
        process.terminate()
    return notes


def _last_step(workdir: Path) -> int:
    log = workdir / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=400_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not any(args.folder.glob("*")):
        write_tiles(args.folder, args.files)
    began = time.perf_counter()
    script = "import sys; from satjax.cli.app import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", script, "inspect", args.folder], check=True, stdout=subprocess.DEVNULL)
    figures = [("satjax inspect", time.perf_counter() - began, "s")]
    with tempfile.TemporaryDirectory() as temporary:
        workdir = Path(temporary)
        for note in train(args.folder, workdir, _WATCHED_STEPS):
            read = f"after {note['step'] * _BATCH:,} crops"
            figures += [(f"memory {read}", note["resident_gb"], "GB"), (f"open {read}", note["open_files"], "files")]
        (restart,) = train(args.folder, workdir, (_last_step(workdir) + 1,))
    figures.append(("restart, to the end of its first step", restart["seconds"], "s"))
    rows = [{"case": case, "satjax": value, "peer": None, "unit": unit, "ratio": None} for case, value, unit in figures]
    text = "\n".join(f"{case}: {value:.4g} {unit}" for case, value, unit in figures)
    print(json.dumps(rows, indent=2) if args.json else text)


if __name__ == "__main__":
    main()
