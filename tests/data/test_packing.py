import json
import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image

import satjax
from satjax.data import packing
from satjax.errors import UserError
from tests.helpers import FIVE, batches, noise, open_source, read_all, run_python, write

tfds = pytest.importorskip("tensorflow_datasets")


def examples(folder):
    """As TFDS itself decodes them."""
    return list(tfds.builder_from_directory(folder / "1.0.0").as_data_source("train"))


@pytest.mark.parametrize(("dtype", "nodata"), [(np.uint8, 0), (np.int16, -9999), (np.float32, np.nan)])
def test_packed_data_gives_the_batches_of_its_files(tmp_path, monkeypatch, dtype, nodata):
    for number in range(7):
        pixels = noise(20 + 9 * number, 60, 5, number, dtype)
        pixels[:4, :9] = nodata
        write(tmp_path / f"in/{number}.tif", pixels, FIVE[:: (-1) ** number], step=0.2 + number, nodata=nodata)
    monkeypatch.setattr(packing, "_SHARD_BYTES", 30_000)
    satjax.pack(tmp_path / "in", tmp_path / "out")
    assert len(list(tmp_path.glob("out/*/*array_record*"))) > 1
    files, packed = open_source(tmp_path / "in"), open_source(f"tfds:{tmp_path}/out")
    np.testing.assert_equal(batches(packed, 8, count=3, threads=4), batches(files, 8, count=3))
    assert packed.measure_bands(2) == files.measure_bands(2)


def test_a_large_raster_is_cut_with_its_mask_and_its_place(tmp_path):
    pixels = noise(70, 40, 5)
    pixels[:16, :16] = 0
    write(tmp_path / "in/img/IMG_1.tif", pixels, FIVE, nodata=0)
    write(tmp_path / "in/msk/MSK_1.tif", pixels[..., :1].astype(np.int16) - 100, nodata=-99)
    assert satjax.pack(tmp_path / "in", tmp_path / "out", tile=16).tiles == 5 * 3 - 1
    covered, labelled = np.zeros((70, 40), bool), np.zeros((70, 40), int)
    for example in examples(tmp_path / "out"):
        _, _, x, _, _, y = example["transform"]
        top, left = round((10_000 - y) / 0.2), round((x - 500_000) / 0.2)
        place = np.s_[top : top + 16, left : left + 16]
        np.testing.assert_equal(example["image"], pixels[place])
        np.testing.assert_equal(example["mask"], pixels[place][..., :1].astype(int) - 100)
        labelled[place] += example["mask_valid"]
        assert example["crs"] == b"EPSG:32631" and example["gsd"] == pytest.approx([0.2, 0.2], rel=1e-3)
        covered[place] |= example["valid"]
    np.testing.assert_equal(covered, pixels.any(-1))
    np.testing.assert_equal(labelled, covered & (pixels[..., 0] != 1))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("aerial_train/Z/img/IMG_{}.tif", "labels_train/Z/msk/MSK_{}.tif"),
        ("images/{}.tif", "masks/{}.tif"),
        ("{}_sat.tif", "{}_mask.tif"),
        ("train/{}.tif", "train_masks/{}.tif"),
        ("S1Hand/{}_S1Hand.tif", "LabelHand/{}_LabelHand.tif"),
    ],
)
def test_masks_stay_with_their_images(tmp_path, image, mask):
    for number in (1, 2, 3):
        write(tmp_path / "in" / image.format(number), np.full((8, 8, 5), number, np.uint8))
        if number != 2:
            write(tmp_path / "in" / mask.format(number), np.full((8, 8, 1), 10 * number, np.uint8))
    rows = [f"{mask.format(number) if number != 2 else ''};{image.format(number)}" for number in (1, 2, 3)]
    (tmp_path / "in/list.csv").write_text("\n".join(["Mask;Image", *rows]))
    for source in ("in", "in/list.csv"):
        satjax.pack(tmp_path / source, tmp_path / "out", overwrite=True)
        found = [(e["image"].max(), e["mask"].max(), e["mask_valid"].all()) for e in examples(tmp_path / "out")]
        assert found == [(1, 10, True), (2, 0, False), (3, 30, True)]


def test_class_folders_become_labels(tmp_path):
    for number, name in enumerate(["River", "Forest"]):
        write(tmp_path / f"in/{name}/a.tif", np.full((8, 8, 5), number + 1, np.uint8))
    assert satjax.pack(tmp_path / "in", tmp_path / "out").classes == ["Forest", "River"]
    assert [(e["label"], e["image"].max()) for e in examples(tmp_path / "out")] == [(0, 2), (1, 1)]


def test_a_failed_pack_leaves_the_old_data_and_nothing_else_is_replaced(tmp_path):
    write(tmp_path / "in/img/1.tif", noise(8, 8, 5))
    satjax.pack(tmp_path / "in", tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        satjax.pack(tmp_path / "in", tmp_path / "out")
    with pytest.raises(UserError, match="something other"):
        satjax.pack(tmp_path / "in", tmp_path / "in", overwrite=True)
    write(tmp_path / "in/msk/1.tif", noise(8, 8, 1), origin=(500_060, 10_000))
    with pytest.raises(UserError, match="does not lie on"):
        satjax.pack(tmp_path / "in", tmp_path / "out", overwrite=True)
    assert len(examples(tmp_path / "out")) == 1 and not list(tmp_path.glob(".satjax-partial*"))


def test_damage_is_named(tmp_path):
    write(tmp_path / "in/1.tif", noise(64, 64, 5))
    satjax.pack(tmp_path / "in", tmp_path / "out")
    (shard,) = tmp_path.glob("out/*/*array_record*")
    content = bytearray(shard.read_bytes())
    content[10_000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match="Cannot read record"):
        read_all(open_source(tmp_path / "out").rasters[0])
    shard.unlink()
    with pytest.raises(UserError, match="is missing"):
        open_source(tmp_path / "out")


@pytest.mark.parametrize("shape", [(12, 12, 3), (None, None, 3)])
def test_a_data_set_that_tfds_prepared_is_read_by_name_and_split(tmp_path, monkeypatch, shape):
    images = [noise(shape[0] or 10 + number, 12, 3, number) for number in range(6)]
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.png")

    class Scenes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(shape=shape), "label": tfds.features.ClassLabel(num_classes=6)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(range(4)), "test": self._generate_examples(range(4, 6))}

        def _generate_examples(self, numbers):
            return ((n, {"image": str(tmp_path / f"{n}.png"), "label": n}) for n in numbers)

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    builder = Scenes(data_dir=tmp_path / "home", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "home"))

    def pixels(source):
        return sorted(read_all(raster)[0].tobytes() for raster in open_source(source).rasters)

    assert open_source("tfds:scenes").names == ("red", "green", "blue")
    assert pixels("tfds:scenes") == sorted(image.tobytes() for image in images[:4])
    assert pixels("tfds:scenes:2.0.0@test") == sorted(image.tobytes() for image in images[4:])
    assert sorted(pixels("tfds:scenes@train[:75%]") + pixels("tfds:scenes@train[75%:]")) == pixels("tfds:scenes")
    for source, message in (("tfds:scenes@val", "one of"), ("tfds:eurosat", "downloads none")):
        with pytest.raises(UserError, match=message):
            open_source(source)


def test_flair_packs_and_inspects_without_tensorflow(real_data, tmp_path):
    script = "import sys; from satjax.cli.app import main; sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    assert run_python("-c", script, "pack", real_data / "flair", f"--out={tmp_path}/flair").returncode == 0
    moved = shutil.move(tmp_path / "flair", tmp_path / "me@work/flair")
    found = json.loads(run_python("-c", script, "inspect", f"tfds:{moved}", "--json").stdout)
    assert len(found) == 29 and all(tuple(tile["bands"]) == FIVE for tile in found)
    labelled = [example for example in examples(moved) if example["mask_valid"].any()]
    assert len(labelled) == 13
    for example in labelled:
        name = example["name"].decode().replace("img/IMG", "msk/MSK")
        with rasterio.open(real_data / "flair" / name) as dataset:
            np.testing.assert_equal(example["mask"][..., 0], dataset.read(1))
