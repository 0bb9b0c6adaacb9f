from pathlib import Path

import pytest

from satjax.errors import UserError
from satjax.geo.files import find_rasters


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(source, root):
    return [Path(path).relative_to(root).as_posix() for path in find_rasters(str(source))]


def test_folders_leave_out_masks_and_clutter(tmp_path):
    images = ["7_sat.jpg", "Z1/img/IMG_1.tif", "cloud_mask.tif", "no_labels/a.TIF", "unlabelled/b.tiff"]
    touch(tmp_path, *images, "7_mask.png", "Z1/msk/MSK_1.tif", "LabelHand/a.tif", "._a.tif", "a.tif.aux.xml")
    (tmp_path / "Z1/loop").symlink_to(tmp_path)
    assert found(tmp_path, tmp_path) == images
    assert found(tmp_path / "Z1/msk", tmp_path) == ["Z1/msk/MSK_1.tif"]
    assert found(tmp_path / "Z*", tmp_path) == ["Z1/img/IMG_1.tif"]
    assert found(tmp_path / "**/*_1.tif", tmp_path) == ["Z1/img/IMG_1.tif", "Z1/msk/MSK_1.tif"]


@pytest.mark.parametrize(
    "text",
    [
        "img/a b.tif,msk/a.tif\nimg/c.tif,msk/c.tif\n",
        "\ufeffImage;Mask\r\nimg/a b.tif;msk/a.tif\r\n;\r\n\r\nimg/c.tif;msk/c.tif",
        'Tiles, 2026\n\nid\tmask\timage\n1\tmsk/a.tif\t"img/a b.tif"\n2\tmsk/c.tif\t img\\c.tif \n',
        "img/c.tif\nimg/a b.tif\nimg/c.tif\n",
        "share;path\n0,5;img/a b.tif\n0,25;img/c.tif\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    touch(tmp_path, "img/a b.tif", "img/c.tif", "msk/a.tif", "msk/c.tif")
    (tmp_path / "list.CSV").write_bytes(text.encode())
    assert found(tmp_path / "list.CSV", tmp_path) == ["img/a b.tif", "img/c.tif"]


def test_a_listed_file_that_is_missing_is_named_with_its_line(tmp_path):
    touch(tmp_path, "a.tif")
    (tmp_path / "list.csv").write_text("image\na.tif\nb.tif\n")
    with pytest.raises(UserError, match=r"line 3: 'b\.tif'"):
        find_rasters(str(tmp_path / "list.csv"))
