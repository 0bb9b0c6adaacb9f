"""The README's commands, from LiDAR to ONNX, with tiny models and a split that cuts a raster."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pyogrio.raw
import pytest
import rasterio
import shapely

import satjax
from benchmarks import terrain
from satjax.cli.app import main
from tests.helpers import FIVE, ROOT, noise, open_raster, read_all, write

SCENE_SIZE, WINDOW_SIZE = 300, 64  # In pixels of 1 m.
EXTRA_ARGUMENTS = {"split": ["--tile=32"], "evaluate": ["--json"]}


def read_readme_commands():
    section = (ROOT / "README.md").read_text().partition("## Your own imagery")[2]
    lines = re.search(r"(?s)```sh\n(.*?)```", section)[1].replace("\\\n", "").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))]


def write_inputs(height_factor):
    """Writes orthophotos of noise, and LiDAR and polygons of buildings. Only the heights show the classes."""
    grid = {"step": 1, "crs": terrain.CRS, "origin": (terrain.WEST, terrain.SOUTH + SCENE_SIZE)}
    for seed, directory in enumerate(("rgb", "irc")):
        write(Path(directory, "scene.tif"), noise(SCENE_SIZE, SCENE_SIZE, 3, seed), **grid)
    x, y = np.mgrid[0.25:SCENE_SIZE:0.5, 0.25:SCENE_SIZE:0.5].reshape(2, -1)
    heights = height_factor * terrain.building_heights(x, y)
    terrain.write_cloud(Path("laz/scene.laz"), x, y, terrain.ground(x, y) + heights, np.where(heights > 0, 6, 2))
    centres = np.mgrid[terrain.PLOT / 2 : SCENE_SIZE : terrain.PLOT, terrain.PLOT / 2 : SCENE_SIZE : terrain.PLOT]
    points = shapely.points(centres.reshape(2, -1).T + np.array([terrain.WEST, terrain.SOUTH]))
    buildings, plots = (
        shapely.buffer(points, size / 2, cap_style="square") for size in (terrain.BUILDING, terrain.PLOT)
    )
    geometries = shapely.to_wkb([*buildings, *shapely.difference(plots, buildings)])
    classes = np.repeat(np.array(["building", "garden"], object), len(points))
    pyogrio.raw.write("parcels.gpkg", geometries, [classes], ["class"], crs=terrain.CRS, geometry_type="Polygon")


@pytest.mark.parametrize(("height_factor", "dtype"), [(1, "uint8"), pytest.param(5, "uint16", marks=pytest.mark.slow)])
def test_readme_chain(tmp_path, monkeypatch, capsys, height_factor, dtype):
    monkeypatch.chdir(tmp_path)
    write_inputs(height_factor)
    outputs = {}
    for command, *arguments in read_readme_commands():
        arguments = [f"{word}:tiny" if word.startswith("--config=") else word for word in arguments]
        assert main([command, *arguments, *EXTRA_ARGUMENTS.get(command, [])]) == 0, capsys.readouterr().err
        outputs[command] = capsys.readouterr().out

    assert ".vrt" in Path("lists/train.csv").read_text()
    (tile_path,) = Path("tiles").glob("*.tif")
    tile = open_raster(tile_path)
    pixels = read_all(tile)[0]
    assert tile.dtype == dtype and tile.naming.names == FIVE
    y, x = np.indices((SCENE_SIZE, SCENE_SIZE)) + 0.5
    heights = height_factor * terrain.building_heights(x, SCENE_SIZE - y)
    assert np.quantile(np.abs(0.2 * pixels[..., 4] - heights), 0.99) < 0.3 * height_factor

    model = satjax.load("runs/parcels")
    height_band = json.loads(Path("runs/parcels/model/satjax.json").read_text())["bands"][4]
    assert (height_band["name"], height_band["unit"], height_band["scale"]) == ("ndsm", "m", 0.2)
    with rasterio.open("map.tif") as class_map, rasterio.open(tile_path) as image:
        assert (class_map.crs, class_map.transform) == (image.crs, image.transform)
        codes = class_map.read(1)
    building_code = next(code for code, name in model.classes.items() if name == "building")
    assert np.mean((codes == building_code) == (heights > 0)) > 0.85  # One class alone gives 0.77.
    assert json.loads(outputs["evaluate"])["accuracy"] > 0.85

    window = pixels[:WINDOW_SIZE, :WINDOW_SIZE]
    session = onnxruntime.InferenceSession("model.onnx")
    logits = session.run(None, {session.get_inputs()[0].name: window.transpose(2, 0, 1)[None].astype(np.float32)})[0]
    assert np.mean(np.array(list(model.classes))[logits[0].argmax(0)] == model.predict(window)) > 0.999
