"""ForestNet's layout, and what TreeFormers adds to a classifier."""

import collections
import csv

import jax
import numpy as np
import pytest
from PIL import Image

import satjax
from satjax.config import settle
from satjax.data.augment import Variation, whole_view
from satjax.data.configured import open_sources
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.geo.coordinates import find_coordinates
from satjax.ops.compute_config import Compute
from tests.helpers import batches, noise, open_raster, write

MERGED = {"Oil palm plantation": "Plantation", "Timber plantation": "Plantation", "Mining": "Other"}
RGB = [Band(name, 100, 50) for name in ("red", "green", "blue")]


def write_list(root, name, numbers, **dialect):
    """The pictures are noise, and only the latitude tells the classes apart."""
    with (root / name).open("w", newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(["label", "merged_label", "latitude", "longitude", "year", "example_path"])
        for number in numbers:
            label = list(MERGED)[number % 3]
            place = (-3 if label == "Mining" else 2) + number / 1000, 101 + number % 7
            example = "examples/{}_{}".format(*place)
            (folder := root / example / "images/visible").mkdir(parents=True, exist_ok=True)
            for scene, picture in enumerate(("composite", "2015_01_02_cloud_0", "2016_03_04_cloud_7")):
                pixels = noise(24, 24, 3, number)
                pixels[0, 0] = scene + 1
                Image.fromarray(pixels).save(folder / f"{picture}.png")
            writer.writerow([label, MERGED[label], *place, 2014, example])
    return str(root / name)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("forestnet")
    return {
        "data.path": write_list(root, "train.csv", range(60)),
        "data.val_path": write_list(root, "val.csv", range(60, 72)),
    }


def sources(keys):
    return open_sources(
        settle(satjax.load_config("treeformer:tiny", keys | {"data.crop_size": 24})), None, None, 0, None
    )


def test_a_list_from_a_spreadsheet_reads_like_the_original(data, tmp_path):
    path = tmp_path / "train.csv"
    write_list(tmp_path, path.name, range(60), delimiter=";", quoting=csv.QUOTE_ALL)
    header, *rows = path.read_text().replace(".0", ",0").splitlines()
    rows = [row.replace("examples/2,0", "examples/2.0").replace("examples/-3,0", "examples/-3.0") for row in rows]
    path.write_text("\r\n".join(["\ufeffForestNet;;", header.upper(), *rows[:9], ";;;;;", *rows[9:]]))
    clean, saved = (sources({"data.path": each, "model.coordinates": "head"})[0] for each in (data["data.path"], path))
    assert clean.labels.classes == saved.labels.classes == ["Other", "Plantation"]
    np.testing.assert_equal(*(batches(each, 60) for each in (clean, saved)))


def test_training_draws_every_scene_and_each_class_alike_and_validation_does_neither(data):
    train, val = sources(data | {"data.random_scene": True, "data.balance": True})
    (batch,), (held_out,) = batches(train, 240), batches(val, 12, seed=None)
    assert batch.label.sum(0).tolist() == [120, 120] and held_out.label.sum(0).tolist() == [4, 8]
    assert np.bincount(batch.pixels[:, 0, 0, 0])[1:] == pytest.approx([80] * 3, abs=25)
    assert set(held_out.pixels[:, 0, 0, 0]) == {1}
    assert sorted(collections.Counter(x[1:].tobytes() for x in batch.pixels).values()) == [3] * 40 + [6] * 20
    np.testing.assert_equal(batches(train, 40, start=200)[0].pixels, batch.pixels[200:])


def test_coordinates_come_from_georeferencing_without_a_list(tmp_path):
    raster = open_raster(write(tmp_path / "a.tif", noise(10, 10, 3), step=100, origin=(499_500, 500)))
    assert find_coordinates(str(tmp_path), [raster])[raster.header.path] == pytest.approx((0, 3), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("coordinates", ["head", "bars"])
def test_coordinates_reach_the_model_in_training_evaluation_prediction_and_export(data, coordinates, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    keys = {
        "model.coordinates": coordinates,
        "steps": 60,
        "checkpoint_every": 60,
        "learning_rate": 0.03 if coordinates == "head" else 3e-3,
    }
    workdir = satjax.train(satjax.load_config("treeformer:tiny", data | keys), tmp_path / "run").workdir
    assert satjax.evaluate(workdir, data["data.val_path"])["accuracy"] == 1
    model = satjax.load(workdir, "float32")
    assert model.network.description["best_by"] == "loss"
    assert model.predict(data["data.val_path"]) == ["Other"] * 4 + ["Plantation"] * 8
    with pytest.raises(UserError, match="latitude and longitude"):
        model.predict(noise(24, 24, 3))
    assert model.export(tmp_path / "a.onnx", "onnx")["difference"] < 1e-4
    pixels = np.full((2, 5, 32, 32), 60, np.float32)
    pixels[:, 3], pixels[:, 4] = np.array([-3, 2])[:, None, None], 103
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"pixels": pixels})[0].argmax(1).tolist() == [
        0,
        1,
    ]


def views(image, bands, **variation):
    batch = blank_batch(200, len(image), len(bands), "float32")
    batch.pixels[:], batch.valid[:] = image, True
    keys = jax.random.split(jax.random.key(0), 200)
    view = jax.jit(lambda batch: whole_view(batch, bands, len(image), Compute(), keys, Variation(**variation)))(batch)
    return np.asarray(view.images) * 50 + 100, np.asarray(view.scale)


def test_grey_images_keep_their_luminance_and_their_other_bands():
    image = noise(8, 8, 4)
    found, _ = views(image, [*RGB, Band("nir", 100, 50)], grey=0.3)
    is_grey = np.ptp(found[..., :3], axis=-1).max((1, 2)) < 1e-3
    assert is_grey.mean() == pytest.approx(0.3, abs=0.1)
    assert np.abs(found[is_grey][..., 0] - np.asarray(Image.fromarray(image[..., :3]).convert("L"))).max() < 0.51
    assert np.abs(found[..., 3] - image[..., 3]).max() < 1e-3


def test_a_perspective_is_a_homography_within_the_image_and_g_follows_its_area():
    found, scales = views(np.moveaxis(np.indices((40, 40)), 0, -1) + 0.5, RGB[:2], perspective=0.5)
    points = np.c_[np.indices((36, 36)).reshape(2, -1).T / 36, np.ones(36**2)]
    assert np.isclose(scales, 1).mean() == pytest.approx(0.5, abs=0.12) and 0.5 < scales.min() < 0.75
    for own, scale in zip(found[:12], scales, strict=False):
        rows, columns = own[2:-2, 2:-2].reshape(-1, 2, 1).transpose(1, 0, 2) / 40
        equations = np.block([[points, 0 * points, -rows * points], [0 * points, points, -columns * points]])
        assert np.linalg.svd(equations, compute_uv=False)[-1] < 1e-3
        assert np.linalg.det(np.stack(np.gradient(own, axis=(0, 1)), -1)).mean() == pytest.approx(scale**2, rel=0.03)


def test_a_split_keeps_the_named_column_and_the_coordinates(data, tmp_path):
    satjax.split(data["data.path"], tmp_path, label_column="merged_label")
    part, whole = (
        sources({"data.path": each, "model.coordinates": "bars"})[0]
        for each in (tmp_path / "val.csv", data["data.path"])
    )
    assert part.labels.classes == whole.labels.classes and part.coordinates.items() < whole.coordinates.items()


def test_no_scene_of_a_validation_example_counts_as_unlabelled(data):
    keys = data | {"data.unlabelled_path": data["data.path"].replace("train.csv", "examples"), "data.crop_size": 24}
    source, _ = open_sources(settle(satjax.load_config("distill_etgsnet:tiny", keys)), None, None, 0, None)
    assert len(source.unlabelled.rasters) == 2 * 60


def test_a_list_with_a_gap_in_its_coordinates_keeps_the_others_through_split(tmp_path):
    write_list(tmp_path, "all.csv", range(12))
    (tmp_path / "all.csv").write_text((tmp_path / "all.csv").read_text().replace(",2.0,", ",,"))
    satjax.split(tmp_path / "all.csv", tmp_path / "lists")
    rows = [row for path in tmp_path.glob("lists/*.csv") for row in csv.DictReader(path.read_text().splitlines())]
    assert [row["longitude"] for row in rows if not row["latitude"]] == ["101.0"]
    assert len(rows) == 12
