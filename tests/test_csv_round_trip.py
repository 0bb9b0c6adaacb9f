"""What satjax writes as CSV reads back equal, and no row of a user's list is dropped."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import satjax
from satjax.csv_files import read_csv, write_csv
from satjax.errors import UserError
from satjax.geo.class_tables import read_table
from satjax.geo.classes import Labels, read_classes
from satjax.geo.coordinates import listed_coordinates
from satjax.geo.files import find_listed_masks, find_rasters
from satjax.geo.label_cells import format_label_cells
from satjax.inference.tables import write_labels
from tests.helpers import noise, open_raster, write

AWKWARD_NAMES = [
    *("NA", "nan", "-1", "1", "01", "1.0", "1e+0", "Ab", "AB", "a_b", "a b", "a", "b", " a", "a ", "a.", "_", "test"),
    *("crop;fallow", "a|b", "a,b", "b, a", "=SUM(1)", "+1", "@x", "'=1", "'t Zand", "#REF!", "#1", "[a]", '["a"]'),
    *("{a", "b}", 'say "a"', "two\nlines", "tab\t", "a.tif", "a.zip", "label", "forêt", "<script>'$(b)"),
]
SYNTAX_TEXT = st.text("ab1 ,;|\t\r\n\"'=+-@#/\\[]é", max_size=6)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for name in (*(f"{index}.tif" for index in range(8)), "a.tif", "b.tif", "#c.tif", "# d.tif", "e,f;g.tif", "h.dat"):
        (directory / name).touch()
    return directory


def write_list(directory, text):
    (directory / "list.csv").write_text(text, newline="")
    return str(directory / "list.csv")


def read_label_sets(source):
    """Return each image's class names, by the image's absolute path."""
    labels = Labels.number(str(source), read_classes(str(source), find_rasters(str(source)), None, False), True)
    return {image: {labels.classes[index] for index in indexes} for image, indexes in labels.of.items()}


@given(st.lists(st.lists(SYNTAX_TEXT.map(str.rstrip), min_size=2, max_size=2).filter(any), max_size=4))
@example([["-3.5", "-1+1"], ["'-3", "\t=1"]])
def test_cells_read_back_equal_and_are_never_formulas(image_directory, rows):
    path = image_directory / "cells.csv"
    write_csv(path, [["key", "value"], *rows])
    table = read_csv(path, lambda cells: cells == ["key", "value"])
    assert [row.cells for row in table.rows[1:]] == rows
    with path.open(newline="") as file:
        for cell in (cell for row in csv.reader(file) for cell in row if cell.lstrip()[:1] in tuple("=+-@")):
            assert float(cell) <= 0


@settings(max_examples=50)
@given(st.lists(st.sets(st.sampled_from(AWKWARD_NAMES) | SYNTAX_TEXT.filter(bool), max_size=3), max_size=8).filter(any))
@example([{"a"}, {"b"}, {"a b"}])
@example([{"{a", "b}"}])
def test_any_class_names_read_back_equal_from_a_list(image_directory, label_sets):
    images = [str(image_directory / f"{index}.tif") for index in range(len(label_sets))]
    cells = format_label_cells([sorted(names) for names in label_sets], sorted(set().union(*label_sets)))
    write_csv(image_directory / "list.csv", [["image", "label"], *zip(images, cells, strict=True)])
    assert read_label_sets(image_directory / "list.csv") == dict(zip(images, label_sets, strict=True))


def test_ordinary_class_names_are_written_plainly():
    label_sets = [["Sea lake"], ["01", "Beaches, dunes"], []]
    assert format_label_cells(label_sets, ["Sea lake", "01", "Beaches, dunes"]) == ["Sea lake", "01;Beaches, dunes", ""]


@pytest.mark.parametrize("subdirectory", ["", "2026/"])
def test_class_directories_keep_their_names_through_split(tmp_path, subdirectory):
    for index, name in enumerate(AWKWARD_NAMES):
        write(tmp_path / "in" / name / f"{subdirectory}0.tif", noise(4, 4, 3), origin=(500_000 + 100 * index, 10_000))
    expected = read_label_sets(tmp_path / "in")
    assert set().union(*expected.values()) == set(AWKWARD_NAMES)
    satjax.split(tmp_path / "in", tmp_path / "out", "0.5,0.5")
    assert read_label_sets(tmp_path / "out/train.csv") | read_label_sets(tmp_path / "out/val.csv") == expected


def test_predicted_labels_read_back_as_a_list(tmp_path):
    classes = ["NA", "crop;fallow", "=1+1", "Ab", "AB"]
    rasters = [open_raster(write(tmp_path / f"{index}.tif", noise(4, 4, 3))) for index in range(len(classes))]
    write_labels(tmp_path / "labels.csv", zip(rasters, np.eye(len(classes)), strict=True), classes, False, True)
    assert list(read_label_sets(tmp_path / "labels.csv").values()) == [{name} for name in classes]


def test_split_keeps_masks_labels_and_coordinates_together(tmp_path):
    lines = ["image,mask,label,lat,lon"]
    for index in range(4):
        origin = 500_000 + 100 * index, 10_000
        write(tmp_path / f"{index}.tif", noise(4, 4, 3), origin=origin)
        write(tmp_path / f"m{index}.tif", noise(4, 4, 1) % 2, origin=origin)
        lines.append(f"{index}.tif,m{index}.tif,{'ab'[index % 2]},{-index / 3 if index else ''},{index}")
    source = write_list(tmp_path, "\n".join(lines))
    satjax.split(source, tmp_path / "out", "0.5,0.5")
    for read_column in (find_listed_masks, read_label_sets, lambda path: listed_coordinates(path, allow_missing=True)):
        actual = read_column(str(tmp_path / "out/train.csv")) | read_column(str(tmp_path / "out/val.csv"))
        np.testing.assert_equal(actual, read_column(source))


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("#c.tif\n# d.tif\na.tif", ["# d.tif", "#c.tif", "a.tif"]),
        ("#,image\n#7,a.tif\n# 8,b.tif", ["a.tif", "b.tif"]),
        ("# Cut from scene.tif\na.tif\n# A remark, with a comma\n#b.tif\n", ["a.tif"]),
        ("e,f;g.tif\na.tif", ["a.tif", "e,f;g.tif"]),
        ("image,label\nh.dat,x\na.tif,y", ["a.tif", "h.dat"]),
        ('sep=;\nremark;image\n"1,b.tif\n2";a.tif', ["a.tif"]),
        ('"a.tif" , "x" \rb.tif,y', ["a.tif", "b.tif"]),
    ],
)
def test_every_data_row_of_a_list_is_read(image_directory, text, expected_names):
    assert [Path(path).name for path in find_rasters(write_list(image_directory, text))] == expected_names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.tif,x\n#missing.tif,y", "line 2: '#missing.tif'.* is not a file"),
        ("image,label\nno suffix,x\na.tif,x\nb.tif,y", "line 2: 'no suffix'.* is not a file"),
        ('0.tif,x\na.tif,"x\nb.tif,y\n', "line 2, is not valid CSV"),
        ('a.tif,"x\nb.tif,"y"\n', "line 1, is not valid CSV"),
        ("a.tif,EU\nb.tif,NA", "line 2: is 'NA' a class or a missing label"),
        ("image,x,x,y\na.tif,1,0,0\nb.tif,0,1,1", "two columns titled 'x'"),
        ("a.tif,x\nhttps://example.invalid/b.tif,y", "line 2: .* is a URL"),
    ],
)
def test_a_row_that_cannot_be_read_is_an_error(image_directory, text, message):
    with pytest.raises(UserError, match=message):
        read_label_sets(write_list(image_directory, text))


def test_conflicting_rows_of_one_image_are_an_error(image_directory):
    with pytest.raises(UserError, match=r"line 3.*another mask"):
        find_listed_masks(write_list(image_directory, "image,mask\na.tif,0.tif\na.tif,1.tif"))
    with pytest.raises(UserError, match=r"line 3.*other coordinates"):
        listed_coordinates(write_list(image_directory, "image,lat,lon\na.tif,1,2\na.tif,1,3"))


def test_a_class_named_like_a_column_title_is_not_a_header(tmp_path):
    (tmp_path / "names.txt").write_text("water\ngreen\ngroup\n")
    assert [entry.name for entry in read_table(tmp_path / "names.txt", "key")] == ["water", "green", "group"]
    (tmp_path / "codes.csv").write_text('code,name\n1,"two\nlines"\n2,b')
    assert [entry.name for entry in read_table(tmp_path / "codes.csv", "key")] == ["two\nlines", "b"]
