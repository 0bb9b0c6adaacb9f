"""A resumed run tells edited files from copied ones."""

import json
import os
import shutil

import pytest
import rasterio

import satjax
from satjax.config import settle
from satjax.data import file_states
from satjax.data.dataset import Dataset
from satjax.errors import UserError
from tests.helpers import FIVE, noise, write


def open_dataset(data_directory, workdir, record=None):
    config = settle(
        satjax.load_config(
            "segment_upernet:tiny", {"data.path": str(data_directory), "data.threads": 1, "data.crop_size": 32}
        )
    )
    return Dataset.open(config, workdir, None, record)


@pytest.fixture
def start_run(tmp_path, monkeypatch):
    """Returns a function that records a run on new tiles, and returns a function that resumes it on a copy."""
    monkeypatch.setattr("satjax.data.source._STATISTICS_CROPS", 4)

    def record_run():
        for index in range(4):
            origin = 500_000 + 1000 * index, 10_000
            write(tmp_path / f"tiles/images/{index}.tif", noise(96, 96, 5, index), FIVE, origin=origin)
            write(tmp_path / f"tiles/masks/{index}.tif", noise(96, 96, 1, index) % 2 + 1, origin=origin)
        dataset = open_dataset(tmp_path / "tiles", tmp_path)
        dataset.write_file_states(tmp_path)
        record = json.loads(json.dumps(dataset.record()))
        shutil.copytree(tmp_path / "tiles", tmp_path / "copy")
        return lambda allow_changes=False: open_dataset(tmp_path / "copy", tmp_path, record).resumed(
            record, allow_changes
        )

    return record_run


@pytest.mark.parametrize("name", [f"{kind}/{index}.tif" for kind in ("images", "masks") for index in (0, 3)])
def test_an_edit_that_keeps_size_time_and_statistics_is_refused_by_name(tmp_path, start_run, name):
    resume_run, path = start_run(), tmp_path / "copy" / name
    status = path.stat()
    with rasterio.open(path, "r+") as dataset:
        first_row = ((0, 1), (0, 96))
        dataset.write(dataset.read(window=first_row)[..., ::-1], window=first_row)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match=f"{name} was edited"):
        resume_run()


def test_touched_files_and_a_viewers_sidecar_are_no_change(tmp_path, start_run):
    resume_run = start_run()
    for path in (tmp_path / "copy").rglob("*.tif"):
        os.utime(path, (0, 0))
        with rasterio.open(path) as dataset:
            dataset.stats()
    assert list((tmp_path / "copy").rglob("*.aux.xml")) and resume_run().file_change is None


def test_files_beyond_the_hashing_limit_are_compared_by_time(tmp_path, start_run, monkeypatch):
    monkeypatch.setattr(file_states, "_MAX_HASHED_FILES", 4)
    resume_run = start_run()
    assert resume_run().file_change is None
    os.utime(tmp_path / "copy/images/2.tif", (0, 0))
    with pytest.raises(UserError, match=r"images/2\.tif was edited, or copied without its modification time"):
        resume_run()
    assert resume_run(allow_changes=True).file_change
