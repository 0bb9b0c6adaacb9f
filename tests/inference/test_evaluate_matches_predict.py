"""`evaluate` scores the maps and the labels that `predict` writes."""

import csv
import json

import numpy as np
import pytest
import rasterio

import satjax
from satjax.cli.app import main
from satjax.inference import mapping, scores
from satjax.inference.evaluation import run_model
from tests.helpers import noise, write
from tests.inference.test_maps import folder_of, image

CODES = (3, 10, 40)
TILE_ORIGINS = {"a": (500_000, 10_000), "b": (500_018, 10_000)}  # Tiles of 90 pixels at 0.2 m adjoin.


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    keys = {"model.head": "linear"}
    directory = tmp_path_factory.mktemp("segmenter")
    return folder_of(directory, "segment_upernet:tiny", CODES, keys, ignored=[0], best_by=None, loss={})


@pytest.fixture(scope="module")
def model(model_directory):
    return satjax.load(model_directory, "float32", batch_size=2)


def write_labeled_tile(directory, name, shape, seed, **profile):
    """Writes an image with nodata and random labels with unlabeled pixels. Returns the labels."""
    pixels = noise(*shape, 5, seed)
    pixels[:11, :30] = 0
    labels = np.random.default_rng(seed).choice([0, *CODES], shape).astype(np.uint8)
    image(directory / f"images/{name}.tif", pixels, nodata=0, **profile)
    write(directory / f"masks/{name}.tif", labels[..., None], **profile)
    return labels


def count_confusion(labels, map_path):
    with rasterio.open(map_path) as dataset:
        predictions = dataset.read(1)
    return np.array([[np.sum((labels == true) & (predictions == code)) for code in CODES] for true in CODES])


@pytest.mark.parametrize(
    ("gsd", "options"),
    [
        pytest.param(0.2, {}, marks=pytest.mark.slow),
        (0.2, {"overlap": 0.6}),
        pytest.param(0.2, {"augment": "flips"}, marks=pytest.mark.slow),
        pytest.param(0.07, {}, marks=pytest.mark.slow),
    ],
)
def test_confusion_matrix_is_that_of_the_written_map(model, tmp_path, gsd, options):
    labels = write_labeled_tile(tmp_path, "a", (100, 600), 0, step=gsd)
    map_path = model.predict(tmp_path / "images", tmp_path / "map.tif", **options)
    assert satjax.evaluate(model, tmp_path / "images", **options)["confusion_matrix"] == (
        count_confusion(labels, map_path).tolist()
    )


@pytest.mark.slow
def test_adjoining_tiles_are_scored_per_file_or_as_one_mosaic(model, tmp_path):
    labels = {
        name: write_labeled_tile(tmp_path, name, (70, 90), seed, origin=origin)
        for seed, (name, origin) in enumerate(TILE_ORIGINS.items())
    }
    image(tmp_path / "images/unlabeled.tif", noise(70, 90, 5), origin=(499_982, 10_000), nodata=0)
    model.predict(tmp_path / "images", tmp_path / "maps")
    per_file = sum(count_confusion(labels[name], tmp_path / f"maps/{name}.tif") for name in labels)
    mosaic_labels = np.hstack([0 * labels["a"], *labels.values()])
    mosaic = count_confusion(mosaic_labels, model.predict(tmp_path / "images", tmp_path / "map.tif"))
    assert (per_file != mosaic).any()
    assert satjax.evaluate(model, tmp_path / "images")["confusion_matrix"] == per_file.tolist()
    assert satjax.evaluate(model, tmp_path / "images", mosaic=True)["confusion_matrix"] == mosaic.tolist()


@pytest.mark.slow
def test_sparse_labels_run_only_their_blocks(model, tmp_path, monkeypatch):
    labels = np.zeros((1600, 1600), np.uint8)
    labels[700:703, 600:640], labels[1599, 1599], labels[1100, 10] = CODES
    image(tmp_path / "images/a.tif", noise(1600, 1600, 5))
    write(tmp_path / "masks/a.tif", labels[..., None])
    expected = count_confusion(labels, model.predict(tmp_path / "images", tmp_path / "map.tif"))
    results, run_windows = [], mapping.MapJob._run

    def record_results(job, windows):
        for result in run_windows(job, windows):
            results.append(result)
            yield result

    monkeypatch.setattr(mapping.MapJob, "_run", record_results)
    assert satjax.evaluate(model, tmp_path / "images")["confusion_matrix"] == expected.tolist()
    assert 0 < len(results) < 37**2 / 3


@pytest.mark.slow
def test_split_pieces_and_packed_tiles_are_scored_like_their_maps(model, tmp_path):
    pytest.importorskip("tensorflow_datasets")
    write_labeled_tile(tmp_path / "data", "a", (400, 400), 0)
    assert (
        main(["split", str(tmp_path / "data"), "--tile=100", "--buffer=0", "--ignore=0", f"--out={tmp_path}/lists"])
        == 0
    )
    test_list = tmp_path / "lists/test.csv"
    model.predict(test_list, tmp_path / "maps")
    expected = np.zeros((3, 3), int)
    with rasterio.open(tmp_path / "data/masks/a.tif") as masks:
        for map_path in (tmp_path / "maps").rglob("*.tif"):
            with rasterio.open(map_path) as piece:
                window = masks.window(*piece.bounds).round_offsets(pixel_precision=3).round_lengths()
            expected += count_confusion(masks.read(1, window=window), map_path)
    assert satjax.evaluate(model, test_list)["confusion_matrix"] == expected.tolist()
    satjax.pack(test_list, tmp_path / "packed", ignore="0")
    assert satjax.evaluate(model, f"tfds:{tmp_path}/packed")["confusion_matrix"] == expected.tolist()


@pytest.mark.slow
def test_command_prints_class_codes_and_writes_a_report(model_directory, tmp_path, capsys):
    write_labeled_tile(tmp_path, "a", (70, 90), 0)
    arguments = ["evaluate", str(model_directory), str(tmp_path / "images"), "--overlap=0.5"]
    assert main([*arguments, f"--report={tmp_path}/report.html"]) == 0
    assert capsys.readouterr().out.splitlines()[-4].split()[-3:] == ["3", "10", "40"]
    assert "40 class 40" in (tmp_path / "report.html").read_text()
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["codes"] == list(CODES)


@pytest.mark.parametrize(
    ("class_scores", "expected_header", "expected_label"),
    [
        ({"classes": ["road", "7"], "codes": [5, 7]}, ["5", "7"], "5 road"),
        ({"classes": ["1", "2"]}, ["1", "2"], "1"),
        ({"classes": ["forest", "lake"]}, ["0", "1"], "0 forest"),
    ],
)
def test_confusion_table_shows_the_users_codes(class_scores, expected_header, expected_label):
    header, first_row, _ = scores.format_confusion_table(class_scores | {"confusion_matrix": [[1, 2], [3, 4]]})
    assert header[1:] == expected_header and first_row == [expected_label, "1", "2"]


@pytest.mark.slow
def test_classifier_is_scored_on_the_labels_of_its_csv(tmp_path):
    classifier = satjax.load(folder_of(tmp_path / "model", "classify:tiny", (0, 1, 2)), "float32")
    for index in range(6):
        pixels = noise(32, 32, 5, index) * (index > 0) // (1 + index % 3)
        image(tmp_path / f"chips/class {index % 3}/{index}.tif", pixels.astype(np.uint8), nodata=0)
    with classifier.predict(tmp_path / "chips", tmp_path / "labels.csv").open(newline="") as file:
        expected = [row["label"] for row in csv.DictReader(file)]
    evaluation = run_model(classifier, tmp_path / "chips")
    assert expected[0] == "" and evaluation.scores["images"] == 5
    assert [f"class {index}" for index in evaluation.logits.argmax(1)] == expected[1:]


def test_repr_is_short(model):
    assert "vit-pico/16" in repr(model)
    assert max(len(repr(part)) for part in (model, model.network, model.network.weights)) < 400
