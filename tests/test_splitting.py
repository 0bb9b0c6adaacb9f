import csv
import itertools
import json
import shutil

import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import satjax
from satjax.cli.app import main
from satjax.errors import UserError
from satjax.geo.bands import Naming
from satjax.geo.header import Header
from satjax.geo.places import Place
from satjax.geo.raster import Raster
from satjax.geo.splits import Rules, divide
from tests.geo.test_masks import COLOURS, codes_of, palette_png
from tests.helpers import noise, write

NAMES = ("train", "val", "test")


def rows(folder, name):
    return list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))


def ground(folder, name):
    boxes = []
    for row in rows(folder, name):
        with rasterio.open(folder / row["image"]) as file:
            boxes.append(shapely.box(*file.bounds))
    return shapely.union_all(boxes)


def gaps(folder):
    return [one.distance(other) for one, other in itertools.combinations([ground(folder, name) for name in NAMES], 2)]


def test_chips_that_overlap_by_half_are_split_without_shared_ground(tmp_path, capsys):
    for x, y in itertools.product(range(16), repeat=2):
        write(tmp_path / f"in/{x}_{y}.tif", noise(8, 8, 1), step=1, origin=(500_000 + 4 * x, 10_000 + 4 * y))
    out = tmp_path / "out"
    assert main(["split", str(tmp_path / "in"), "--fractions", "0.6,0.2,0.2", "--out", str(out), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert min(gaps(out)) >= result["buffer"] - 0.5 > 1 and result["lost_to_buffer"] < 0.3
    assert [result["splits"][name]["fraction"] for name in NAMES] == pytest.approx([0.6, 0.2, 0.2], abs=0.04)
    assert main(["split", "--audit", *(str(out / f"{name}.csv") for name in NAMES)]) == 0
    assert main(["split", "--audit", str(tmp_path / "in/[0-4]_*.tif"), str(tmp_path / "in/[5-9]_*.tif")]) == 1
    assert "16 tiles of" in capsys.readouterr().out
    with pytest.raises(UserError, match="--overwrite"):
        satjax.split(tmp_path / "in", out)
    before = rows(out, "val")
    assert satjax.split(tmp_path / "in", out, overwrite=True) and rows(out, "val") == before
    with pytest.raises(UserError, match=r"test\.csv is no part of this split"):
        satjax.split(tmp_path / "in", out, "80%,20%", overwrite=True)


@pytest.mark.parametrize("georeferenced", [True, False])
def test_one_large_raster_is_cut_with_its_labels(tmp_path, georeferenced):
    mask, profile = noise(400, 600, 1) % 3 + 1, {} if georeferenced else {"crs": None, "transform": None}
    write(tmp_path / "in/images/a.tif", mask, ["nir"], **profile)
    write(tmp_path / "in/masks/a.tif", mask, **profile)
    result = satjax.split(tmp_path / "in", tmp_path / "out", tile=64, buffer=2)
    assert [result["splits"][name]["fraction"] for name in NAMES] == pytest.approx([0.6, 0.2, 0.2], abs=0.03)
    assert result["splits"]["val"]["class_shares"] == pytest.approx(dict.fromkeys("123", 1 / 3), abs=0.02)
    assert not georeferenced or min(gaps(tmp_path / "out")) >= 1.9
    for row, codes in zip(rows(tmp_path / "out", "val"), codes_of(tmp_path / "out/val.csv"), strict=True):
        with rasterio.open(tmp_path / "out" / row["image"]) as file:
            assert file.descriptions == ("nir",) and (file.read(1) == codes).all()


def test_the_audit_sees_through_projections_and_copies_but_lets_tiles_adjoin(tmp_path):
    write(tmp_path / "a/1.tif", noise(50, 50, 1))
    write(tmp_path / "beside/1.tif", noise(50, 50, 1), origin=(500_010, 10_000))
    write(tmp_path / "degrees/1.tif", noise(50, 50, 1), crs="EPSG:4326", step=1e-6, origin=(3.00001, 0.09046))
    Image.fromarray(noise(9, 9, 3)).save(tmp_path / "1.png")
    Image.fromarray(noise(9, 9, 3, seed=1)).save(tmp_path / "2.png")
    shutil.copy(tmp_path / "1.png", tmp_path / "copy.png")

    def leaks(*names, **options):
        return bool(satjax.audit([tmp_path / name for name in names], allow_unlocated=True, **options)["leaks"])

    assert leaks("a", "degrees") and leaks("a", "beside", buffer=1) and leaks("1.png", "copy.png")
    assert not (leaks("a", "beside") or leaks("beside", "degrees") or leaks("1.png", "2.png", "a"))


def test_class_folders_are_split_evenly_and_names_stay_text(tmp_path):
    for number in range(60):
        path = tmp_path / "in" / ("=1+1" if number % 6 else "rare") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(4, 4, 3, number)).save(path)
    assert satjax.split(tmp_path / "in", tmp_path / "out")["method"].startswith("at random")
    assert sorted(row["label"] for row in rows(tmp_path / "out", "test")) == ["'=1+1"] * 10 + ["rare"] * 2


@given(st.integers(0, 999), st.floats(0, 30), st.sampled_from([None, 20]))
def test_rasters_of_any_size_and_angle_never_come_closer_than_the_buffer(seed, buffer, tile):
    rng, rasters = np.random.default_rng(seed), []
    for number in range(25):
        grid = rasterio.Affine.translation(*rng.uniform(0, 600, 2)) @ rasterio.Affine.rotation(rng.choice([0, 0, 30]))
        header = Header(str(number), (0, 0), 0, *rng.integers(10, 150, 2).tolist(), (1, 1), None, Place.of("", grid))
        rasters.append(Raster(header, Naming((), (), None), (1, 1), None))

    def outline(header):
        corners = (0, 0), (header.width, 0), (header.width, header.height), (0, header.height)
        return shapely.Polygon([header.place.grid @ corner for corner in corners]).buffer(-0.4)

    splits = divide(
        rasters,
        lambda own: np.array([[r.header.height * r.header.width] for r in own]),
        Rules((0.6, 0.2, 0.2), tile, None, buffer),
    )
    grounds = [shapely.union_all([outline(raster.header) for raster in part]) for part in splits.parts]
    assert all(one.distance(other) > buffer for one, other in itertools.combinations(grounds, 2))


def test_pieces_of_palette_masks_are_still_read_by_colour(tmp_path):
    numbers = np.tile(np.arange(128, dtype=np.uint8) % 4 // 3, (128, 1))
    for name, order in {"a": 1, "b": -1}.items():
        write(tmp_path / f"in/images/{name}.tif", noise(128, 128, 1, order + 1), crs=None, transform=None)
        palette_png(tmp_path / f"in/masks/{name}.png", numbers if order == 1 else 1 - numbers, COLOURS[:2][::order])
    satjax.split(tmp_path / "in", tmp_path / "in/lists", tile=32)
    assert all(np.mean(codes == 2) < 0.3 for codes in codes_of(tmp_path / "in/lists/train.csv"))
    assert len(codes_of(tmp_path / "in")) == 2
