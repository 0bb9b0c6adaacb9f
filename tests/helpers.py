import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp

from satjax.data.batches import Loader
from satjax.data.source import Source
from satjax.data.types import Ground
from satjax.geo.index import load_index
from satjax.geo.raster import Options, apply_options

ROOT = Path(__file__).parent.parent
FIVE = ("red", "green", "blue", "nir", "ndsm")


def write(path, pixels, names=None, colours=None, step=0.2, crs="EPSG:32631", origin=(500_000, 10_000), **profile):
    """Writes pixels [height, width, bands]. On UTM's central meridian, a step is 0.9996 of its ground length."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    transform = rasterio.Affine(step, 0, origin[0], 0, -step, origin[1])
    profile = {"driver": "GTiff", "photometric": "minisblack", "crs": crs, "transform": transform, **profile}
    with rasterio.open(path, "w", height=height, width=width, count=count, dtype=pixels.dtype, **profile) as dataset:
        if colours:
            dataset.colorinterp = [ColorInterp[colour] for colour in colours]
        if names:
            dataset.descriptions = names
        dataset.write(pixels.transpose(2, 0, 1))
    return path


def noise(height, width, bands, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(1, 127, (height, width, bands)).astype(dtype)


def open_raster(path, bands=None, gsd=None, nodata=None):
    (raster,) = apply_options(load_index(str(path)), Options.parse(bands, gsd, nodata, "--"))
    return raster


def read_all(raster):
    return raster.read(0, 0, raster.header.height, raster.header.width)


def open_source(path, crop=32, min_valid=0.25, use_bands=None, bands=None, gsd=None, nodata=None):
    return Source.open(str(path), Options.parse(bands, gsd, nodata, "data."), crop, min_valid, use_bands, FIVE)


def batches(source, size, start=0, count=1, rows=None, reference=0.2, threads=2, seed=0):
    rows = (*range(size), *[-1] * ((rows or size) - size))
    return list(Loader(source, size, rows, Ground(reference), seed, threads).batches(start, start + count * size))


def command(*args, processes=1, devices=1):
    """What `subprocess` needs to run `satjax.main`, on `devices` CPU devices in each of `processes`."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    start = [sys.executable, "-m", "satjax.main"] if processes == 1 else [ROOT / "launch/local.sh", processes]
    return {
        "args": list(map(str, [*start, *args])),
        "env": environment | {"JAX_NUM_CPU_DEVICES": str(devices)},
        "text": True,
    }


def train_by_command(*args, **layout):
    done = subprocess.run(**command(*args, **layout), capture_output=True, check=False, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def wait_for_step(process, workdir, step):
    log = workdir / "metrics.jsonl"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert process.poll() is None, "the run ended early"
        time.sleep(0.005)


def losses(workdir):
    return {line["step"]: line["loss"] for line in metrics(workdir)}


def run_python(*args, cwd=ROOT):
    return subprocess.run([sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True, check=False)


def metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
