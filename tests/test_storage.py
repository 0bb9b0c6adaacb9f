"""Groups of outputs appear together or not at all, and a refusal leaves nothing behind."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

import satjax
from satjax import storage
from satjax.cli.app import main
from satjax.errors import RunError, UserError
from satjax.training import allocator
from satjax.training.rollback import roll_back_on_refusal
from tests.helpers import noise, write
from tests.support.file_size_limit import check_write_failures, read_tree

NAMES = ("map.tif", "tiles", "pieces/first.vrt", "map.tif.ovr")


def publish_version(directory, version, overwrite=True):
    """Publish a file, a directory and a nested file. Only version 0 has a sidecar."""
    with storage.publish_outputs([directory / name for name in NAMES], overwrite) as staging_directory:
        for name in ("map.tif", f"tiles/{version}.tif", "pieces/first.vrt", *["map.tif.ovr"][version:]):
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(f"{name} {version}" * 50)


def test_group_is_replaced_only_with_overwrite(tmp_path):
    publish_version(tmp_path, 0, overwrite=False)
    (tmp_path / "pieces/notes.txt").write_text("not an output")
    (tmp_path / "map.tif").unlink()
    original = read_tree(tmp_path)
    with pytest.raises(UserError, match=r"tiles exists.*--overwrite"):
        publish_version(tmp_path, 1, overwrite=False)
    assert read_tree(tmp_path) == original
    publish_version(tmp_path, 1)
    expected = {"map.tif", "tiles", "tiles/1.tif", "pieces", "pieces/first.vrt", "pieces/notes.txt"}
    assert set(read_tree(tmp_path)) == expected


def test_group_survives_a_write_failure(tmp_path, capsys):
    check_write_failures(publish_version, tmp_path, 32)


def test_group_survives_a_failure_or_a_kill_at_each_rename(tmp_path, monkeypatch):
    directory = tmp_path / "outputs"
    publish_version(directory, 0)
    original = read_tree(directory)
    original_rename = Path.rename
    for failing_index in range(7):
        call_indices = itertools.count()

        def rename_or_fail(source, destination, call_indices=call_indices, failing_index=failing_index):
            if next(call_indices) == failing_index:
                shutil.copytree(directory, tmp_path / f"killed_{failing_index}")
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            return original_rename(source, destination)

        with monkeypatch.context() as patch, pytest.raises(RunError, match=os.strerror(errno.EDQUOT)):
            patch.setattr(Path, "rename", rename_or_fail)
            publish_version(directory, 1)
        assert read_tree(directory) == original
        storage.remove_partial_files(tmp_path / f"killed_{failing_index}")
        assert read_tree(tmp_path / f"killed_{failing_index}") == original


def test_output_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(UserError, match="exists"), storage.publish_outputs([tmp_path / "map.tif"], False) as staging:
        (staging / "map.tif").write_text("new")
        (tmp_path / "map.tif").write_text("from another program")
    assert read_tree(tmp_path) == {"map.tif": b"from another program"}


def test_second_writer_is_refused_and_does_not_disturb_the_first(tmp_path):
    with storage.publish_outputs([tmp_path / "map.tif"], False) as staging_directory:
        (staging_directory / "map.tif").write_text("first")
        with pytest.raises(UserError, match="Another run"):
            publish_version(tmp_path, 1)
        storage.remove_partial_files(tmp_path)
    assert read_tree(tmp_path) == {"map.tif": b"first"}


def test_scratch_directory_is_removed_after_its_lock_file_is_closed(tmp_path, monkeypatch):
    """NFS renames a deleted file that is still open, so its directory is not empty until the file is closed."""
    original_rmdir = Path.rmdir

    def remove_unless_open(directory):
        descriptors = [path for path in Path("/proc/self/fd").glob("*") if path.is_symlink()]
        assert not any(str(path.readlink()).startswith(str(directory)) for path in descriptors)
        original_rmdir(directory)

    monkeypatch.setattr(Path, "rmdir", remove_unless_open)
    with storage.lock_scratch_directory(tmp_path / "new/scratch", tmp_path / "new/map.tif", "--out"):
        assert (tmp_path / "new/scratch/lock").exists()
    assert not read_tree(tmp_path)


@pytest.mark.parametrize(
    "url", ["gs://bucket/run", "s3://bucket/run.tif", "/vsis3/bucket/run", Path("gs://bucket/run")]
)
def test_url_is_refused_as_an_output(tmp_path, monkeypatch, url):
    path = write(tmp_path / "image.tif", noise(128, 128, 3), ("red", "green", "blue"))
    monkeypatch.chdir(tmp_path)
    commands = [
        lambda: satjax.train(satjax.load_config("classify:tiny"), url),
        lambda: satjax.stack(url, path),
        lambda: satjax.sar(path, url, "power"),
        lambda: satjax.split(path, url, tile=16),
        lambda: satjax.pack(path, url),
        lambda: storage.output_file(url, False, "--report"),
    ]
    for command in commands:
        with pytest.raises(UserError, match=r"--\w+ is .*bucket/run.*URL"):
            command()
    assert set(read_tree(tmp_path)) == {"image.tif"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--config=classify:tiny", "--config.data.path=missing", "--workdir=new/run"],
        ["stack", "--image", "missing", "--out", "new/stack.tif"],
        ["sar", "missing", "--units", "power", "--out", "new/radar.tif"],
        ["inspect", "missing", "--report", "new/report.html"],
    ],
)
def test_refused_command_leaves_nothing_and_keeps_malloc_settings(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: pytest.fail("malloc was configured from Python"))
    assert main(arguments) == 2
    assert not read_tree(tmp_path)


def test_command_line_configures_malloc(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(allocator, "keep_freed_memory", lambda: calls.append("configured"))
    monkeypatch.setattr("sys.argv", ["satjax", "evaluate", str(tmp_path / "missing"), str(tmp_path)])
    assert main() == 2
    assert calls == ["configured"]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_late_refusal_restores_the_workdir(tmp_path, is_resumed):
    if is_resumed:
        (tmp_path / "checkpoints/2").mkdir(parents=True)
        (tmp_path / "config.json").write_text("original")
        (tmp_path / "metrics.jsonl").write_text("{}\n")
    original = read_tree(tmp_path)
    with pytest.raises(UserError), roll_back_on_refusal(tmp_path):
        (tmp_path / "config.json").write_text("changed")
        (tmp_path / "metrics.jsonl").touch()
        (tmp_path / "events.out.tfevents.1.satjax").touch()
        (tmp_path / "slurm-1.out").write_text("from another program")
        raise UserError("The weights do not fit the model.")
    assert read_tree(tmp_path) == original | {"slurm-1.out": b"from another program"}
