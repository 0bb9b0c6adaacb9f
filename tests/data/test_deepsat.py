import numpy as np
import pytest

import satjax
from benchmarks.sat_epoch import write_mat
from satjax.data.source import Source
from satjax.errors import UserError
from satjax.geo.raster import Options
from tests.helpers import batches

IMAGES = np.random.default_rng(0).integers(1, 256, (13, 28, 28, 4), np.uint8)
LABELS = np.arange(13) * 5 % 6
NAMES = ["building", "barren_land", "trees", "grassland", "road", "water"]
TICKS = np.eye(6, dtype=int)[LABELS]


def read(path):
    source = Source.open(str(path), Options(), 28, None).labelled(None, None)
    (batch,) = batches(source, len(source.rasters), seed=None, reference=1.0)
    assert source.names == ("red", "green", "blue", "nir") and set(batch.gsd) == {1}
    return batch.pixels, [source.labels.classes[number] for number in batch.label.argmax(1)]


def write_csvs(folder, spell=lambda rows: "\n".join(",".join(map(str, row)) for row in rows), ticks=TICKS):
    (folder / "X_train_sat6.csv").write_text(spell(IMAGES.reshape(13, -1).tolist()), newline="")
    (folder / "y_train_sat6.csv").write_text(spell(ticks.tolist()), newline="")
    return folder / "X_train_sat6.csv"


def test_a_mat_file_gives_each_splits_chips_under_its_own_class_names(tmp_path):
    notes = np.array([["".join(map(str, code)), f"kind {n}"] for n, code in enumerate(np.eye(6, dtype=int))], object)
    test = {"test_x": np.moveaxis(IMAGES[:6:-1], 0, -1), "test_y": TICKS[:6:-1].T}
    path = write_mat(tmp_path / "sat-6-full.mat", IMAGES, LABELS, annotations=notes[::-1], **test)
    np.testing.assert_equal(read(path), (IMAGES, [f"kind {n}" for n in LABELS]))
    np.testing.assert_equal(read(f"{path}@test"), (IMAGES[:6:-1], [f"kind {n}" for n in LABELS[:6:-1]]))
    np.testing.assert_equal(
        read(write_mat(path, IMAGES // 2 + 1, LABELS)), (IMAGES // 2 + 1, [NAMES[n] for n in LABELS])
    )
    with pytest.raises(UserError, match="has no val_x"):
        read(f"{path}@val")
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(UserError, match="Cannot read"):
        read(path)


SPELLINGS = {
    "plain": lambda rows: "\n".join(",".join(map(str, row)) for row in rows),
    "from a spreadsheet": lambda rows: "\ufeffTitle\r\n" + "\r\n\r\n".join(";".join(map(str, row)) for row in rows),
    "with points and a last comma": lambda rows: "\n".join("".join(f"{x:.1f}," for x in row) for row in rows),
    "from pandas": lambda rows: "\n".join(
        ",".join(map(str, [n if n >= 0 else "", *row])) for n, row in enumerate([range(len(rows[0])), *rows], -1)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_csv_files_give_the_same_however_they_are_saved(tmp_path, spelling):
    np.testing.assert_equal(read(write_csvs(tmp_path, SPELLINGS[spelling])), (IMAGES, [NAMES[n] for n in LABELS]))


def test_annotations_beside_the_csv_files_name_the_classes(tmp_path):
    lines = [f"kind {n}," + ",".join(map(str, code)) for n, code in enumerate(np.eye(6, dtype=int))]
    (tmp_path / "sat6annotations.csv").write_text("\n".join(lines[::-1]))
    assert read(write_csvs(tmp_path))[1] == [f"kind {n}" for n in LABELS]


@pytest.mark.parametrize(("ticks", "cause"), [(TICKS[1:], "labels 12 chips"), (TICKS | np.roll(TICKS, 1), "single 1")])
def test_labels_that_do_not_fit_are_refused(tmp_path, ticks, cause):
    with pytest.raises(UserError, match=cause):
        read(write_csvs(tmp_path, ticks=ticks))


def test_the_same_chips_in_two_files_share_ground_and_packing_keeps_their_labels(tmp_path):
    paths = write_mat(tmp_path / "a.mat", IMAGES[5:], LABELS[5:]), write_csvs(tmp_path)
    assert satjax.audit(paths)["leaks"][0]["tiles"] == [8, 8]
    np.testing.assert_equal(read(satjax.pack(paths[1], tmp_path / "packed").folder), read(paths[1]))
