"""Every writer reports a failed write, keeps the old output, and finishes on a retry."""

import errno
import io
import shutil

import jax
import numpy as np
import pytest

import satjax
from satjax import storage
from satjax.cli.app import main
from satjax.errors import RunError, UserError
from satjax.export import formats
from satjax.training.checkpoints import saved_steps
from tests.helpers import metrics, noise, write
from tests.inference.test_maps import folder_of, image
from tests.support.file_size_limit import check_write_failures, limit_file_size, read_tree

pytestmark = pytest.mark.usefixtures("capsys")
RGB = ("red", "green", "blue")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    directory = folder_of(tmp_path_factory.mktemp("segmenter"), "segment_upernet:tiny", keys={"model.head": "linear"})
    return satjax.load(directory, "float32", batch_size=8)


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    directories = [folder_of(tmp_path_factory.mktemp("classifier"), "classify:tiny", range(count)) for count in (2, 3)]
    return [satjax.load(directory, "float32", batch_size=8) for directory in directories]


@pytest.fixture
def image_paths(tmp_path):
    return [image(tmp_path / f"inputs/{seed}.tif", noise(64, 64, 5, seed)) for seed in range(2)]


@pytest.mark.parametrize("element_count", [3, 5000])
def test_array_write_failure(tmp_path, element_count):
    def write_array(directory, version):
        storage.write_array(directory / "array.npy", np.arange(element_count) + version)

    check_write_failures(write_array, tmp_path, 32)
    np.testing.assert_array_equal(np.load(tmp_path / "array.npy"), np.arange(element_count) + 1)


def test_sar_write_failure(tmp_path):
    paths = [write(tmp_path / f"{seed}.tif", noise(64, 64, 1, seed, np.float32), ["vv"]) for seed in range(2)]

    def write_decibels(directory, version):
        satjax.sar(paths[version], directory / "radar.tif", "power", filter="none", overwrite=True)

    check_write_failures(write_decibels, tmp_path / "outputs")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stack.tif", "tiles"])
def test_stack_write_failure(tmp_path, name):
    paths = [write(tmp_path / f"{seed}.tif", noise(600, 520, 3, seed), RGB) for seed in range(2)]

    def write_stack(directory, version):
        satjax.stack(directory / name, paths[version], overwrite=True)

    check_write_failures(write_stack, tmp_path / "outputs")


def test_stack_retry_needs_no_overwrite_and_starts_from_no_output(tmp_path):
    path = write(tmp_path / "image.tif", noise(32, 32, 3), RGB)
    with limit_file_size(15_000), pytest.raises(RunError):
        satjax.stack(tmp_path / "outputs/stack.tif", path)
    assert not read_tree(tmp_path / "outputs", include_resume_state=False)
    satjax.stack(tmp_path / "outputs/stack.tif", path)
    assert set(read_tree(tmp_path / "outputs")) == {"stack.tif", "stack.tif.html"}


@pytest.mark.slow
def test_split_write_failure(tmp_path):
    path = write(tmp_path / "scene.tif", noise(128, 128, 3), RGB)

    def write_lists(directory, version):
        satjax.split(path, directory, tile=(16, 32)[version], overwrite=True)

    check_write_failures(write_lists, tmp_path / "outputs", 4)


@pytest.mark.slow
def test_pack_write_failure(tmp_path, image_paths):
    pytest.importorskip("tensorflow_datasets")

    def write_records(directory, version):
        satjax.pack(image_paths[version], directory / "packed", overwrite=True)

    check_write_failures(write_records, tmp_path / "outputs")


def test_map_write_failure(tmp_path, segmenter, image_paths):
    def write_map(directory, version):
        segmenter.predict(image_paths[version], directory / "map.tif", probabilities=True, overwrite=True)

    check_write_failures(write_map, tmp_path / "outputs")


def test_map_replaces_its_probabilities_and_sidecars_only_with_overwrite(tmp_path, segmenter, image_paths):
    directory = tmp_path / "outputs"
    map_path = segmenter.predict(image_paths[0], directory / "map.tif", probabilities=True)
    map_path.rename(directory / "first.tif")
    original = read_tree(directory)
    with pytest.raises(UserError, match=r"map.probabilities.tif exists.*--overwrite"):
        segmenter.predict(image_paths[1], map_path)
    assert read_tree(directory) == original

    (directory / "map.tif.ovr").write_bytes(b"overviews of another map")
    segmenter.predict(image_paths[1], map_path, overwrite=True)
    assert set(read_tree(directory)) == {"first.tif", "map.tif", "map.tif.aux.xml"}

    map_path.unlink()
    shutil.copy(image_paths[0], directory / "map.probabilities.tif")
    segmenter.predict(image_paths[0], map_path)  # The class names that stayed are those of the new map too.
    assert (directory / "map.probabilities.tif").read_bytes() == image_paths[0].read_bytes()

    map_path.unlink()
    (directory / "map.tif.aux.xml").write_text("<PAMDataset/>")
    with pytest.raises(UserError, match=r"map.tif.aux.xml exists"):
        segmenter.predict(image_paths[0], map_path)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "name"), [("predict", "labels.csv"), ("embed", "features.parquet")])
def test_table_write_failure(tmp_path, classifiers, image_paths, method, name):
    def write_table(directory, version):
        getattr(classifiers[0], method)(image_paths[version], directory / name, overwrite=True)

    check_write_failures(write_table, tmp_path / "outputs")


@pytest.mark.parametrize(
    ("format_name", "name", "package"),
    [
        ("safetensors", "model", "safetensors"),
        pytest.param("torch", "model.pth", "torch", marks=pytest.mark.slow),
        pytest.param("onnx", "model.onnx", "onnx", marks=pytest.mark.slow),
        pytest.param("stablehlo", "model.hlo", "jax", marks=pytest.mark.slow),
    ],
)
def test_export_write_failure(tmp_path, request, classifiers, format_name, name, package):
    pytest.importorskip(package)

    def write_export(directory, version):
        classifiers[version].export(directory / name, format_name, overwrite=True)

    # StableHLO would otherwise hold the caller's line numbers, which differ between two equal exports.
    original_limit = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    request.addfinalizer(lambda: jax.config.update("jax_traceback_in_locations_limit", original_limit))
    check_write_failures(write_export, tmp_path, 4)


@pytest.mark.slow
def test_onnx_external_data_is_replaced_with_its_graph(tmp_path, classifiers, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(formats, "_LARGEST_SINGLE_FILE", 0)
        check_write_failures(lambda _, version: classifiers[version].export("model.onnx", "onnx", True), tmp_path, 4)
    assert set(read_tree(tmp_path)) == {"model.onnx", "model.onnx.data", "model.onnx.md"}
    classifiers[0].export("model.onnx", "onnx", True)
    assert set(read_tree(tmp_path)) == {"model.onnx", "model.onnx.md"}


@pytest.mark.slow
def test_training_write_failure(tmp_path):
    def train(workdir, step_count):
        config = satjax.load_config("classify:tiny", {"steps": step_count, "checkpoint_every": 2, "log_every": 1})
        return satjax.train(config, workdir)

    workdir = train(tmp_path / "run", 2).workdir
    original_model = read_tree(workdir / "model")
    shutil.copytree(workdir, tmp_path / "reference")
    train(tmp_path / "reference", 4)
    expected_model = read_tree(tmp_path / "reference/model")
    for limit in (0, 2000, 20_000, len(original_model["model.safetensors"]) - 1):
        with limit_file_size(limit), pytest.raises(RunError, match="File too large"):
            train(workdir, 4)
        assert read_tree(workdir / "model") == original_model
        assert 2 in saved_steps(workdir / "checkpoints")
    train(workdir, 4)
    assert read_tree(workdir / "model") == expected_model
    assert [line["step"] for line in metrics(workdir)] == [1, 2, 3, 4]


def test_full_standard_output_gives_a_message(image_paths, monkeypatch, capsys):
    class FullStream(io.StringIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", FullStream())
        assert main(["inspect", str(image_paths[0]), "--json"]) == 1
    assert "Cannot write the output: No space left on device." in capsys.readouterr().err
