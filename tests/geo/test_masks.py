import json

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import rasterio.shutil
import rasterio.warp
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import satjax
from satjax.data.labelling import Labelling
from satjax.data.opening import open_rasters
from satjax.data.windows import Jitter, JitterSampler, WindowSampler
from satjax.errors import UserError
from satjax.geo.class_tables import read_table
from satjax.geo.class_weights import class_weights
from satjax.geo.legend import Legend
from satjax.geo.raster import Options
from tests.helpers import noise, write

NONE = -999
COLOURS = np.array([[60, 16, 152], [132, 41, 246], [110, 193, 228]], np.uint8)


def open_masks(path, labels=None, model=None, **options):
    rasters, labelling = open_rasters(str(path), Options()), Labelling(**options)
    return rasters, labelling.masks(
        [(str(path), rasters, labelling.layers(str(path), rasters, labels and str(labels)))], model
    )


def codes_of(path, labels=None, **options):
    """Each image's labels as the codes of their classes."""
    rasters, masks = open_masks(path, labels, **options)
    codes = np.array([each.code for each in masks.legend.classes] + [NONE] * 256)
    return [codes[masks.read(raster, 0, 0, raster.header.height, raster.header.width)] for raster in rasters]


def stripes(*codes, dtype=np.int16, side=12):
    return np.resize(np.array(codes, dtype), (side + 1, side + 1))[:side, :side]


def pair(folder, mask, name="a", **profile):
    write(folder / f"images/{name}.tif", noise(*mask.shape[:2], 3))
    write(folder / f"masks/{name}.tif", np.atleast_3d(mask), **profile)
    return folder


@pytest.mark.parametrize(("ignored", "dtype"), [(-100, np.int16), (255, np.uint8), (-1, np.float32)])
def test_the_usual_ignore_values_never_become_classes(tmp_path, ignored, dtype):
    mask = stripes(0, 1, 2, ignored, dtype=dtype)
    np.testing.assert_equal(codes_of(pair(tmp_path, mask)), [np.where(mask == ignored, NONE, mask.astype(int))])


@pytest.mark.parametrize("codes", [(0, 255), (0, 127, 255), (-1, 1)])
def test_a_value_that_may_be_a_class_is_asked_about(tmp_path, codes):
    mask = stripes(*codes)
    with pytest.raises(UserError, match=r"a class in .*a.tif, or does it mean no label"):
        codes_of(pair(tmp_path, mask))
    np.testing.assert_equal(codes_of(tmp_path, ignore="none"), [mask])
    np.testing.assert_equal(codes_of(tmp_path, classes=",".join(f"{code}=c{code}" for code in codes)), [mask])


def test_a_table_does_not_turn_a_binary_masks_255_into_nothing(tmp_path):
    with pytest.raises(UserError, match="Is 255 a class"):
        codes_of(pair(tmp_path, stripes(0, 255)), classes="0=land,1=water")


def test_declared_nodata_is_ignored_unless_the_table_names_it(tmp_path):
    mask = stripes(0, 10, 20)
    np.testing.assert_equal(codes_of(pair(tmp_path, mask, nodata=0)), [np.where(mask, mask, NONE)])
    np.testing.assert_equal(codes_of(tmp_path, classes="0=a,10=b,20=c"), [mask])
    with pytest.raises(UserError, match="other masks declare it as nodata"):
        codes_of(pair(tmp_path, mask, "b"))


def test_codes_merge_and_an_unknown_one_is_refused_by_name(tmp_path):
    pair(tmp_path, stripes(1, 13, 19, 40, 7))
    with pytest.raises(UserError, match=r"hold 7, 40, as in .*a.tif.*data.ignore"):
        codes_of(tmp_path, classes="1=building,13-19=other")
    (found,) = codes_of(tmp_path, classes="1=building,13-19=other,40=Building", ignore="7")
    np.testing.assert_equal(found, stripes(1, 13, 13, 1, NONE))


def palette_png(path, numbers, colours):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(numbers)
    picture.putpalette(np.array(colours, np.uint8).tobytes())
    picture.save(path)


def test_a_stray_colour_is_refused_rather_than_read_by_its_index(tmp_path):
    write(tmp_path / "images/a.tif", noise(12, 12, 3))
    palette_png(tmp_path / "masks/a.png", stripes(0, 1, dtype=np.uint8), [(0, 0, 0), (255, 0, 0)])
    with pytest.raises(UserError, match="hold #000000"):
        codes_of(tmp_path, classes=[(0, "roof", "#ff0000"), (1, "tree", "#00ff00")])


def test_masks_go_only_to_their_own_images(tmp_path):
    plain = {"crs": None, "transform": None}
    for folder in ("images", "test", "val/images"):
        write(tmp_path / folder / "0.tif", noise(12, 12, 3), **plain)
    write(tmp_path / "masks/0.tif", stripes(1, 2)[..., None], **plain)
    assert [codes.max() for codes in codes_of(tmp_path)] == [2, NONE, NONE]
    with pytest.raises(UserError, match="Found no masks"):
        codes_of(tmp_path / "test")
    sets = [(str(tmp_path / name), open_rasters(str(tmp_path / name), Options())) for name in ("images", "val")]
    with pytest.raises(UserError, match=r"data\.val_labels"):
        Labelling().masks([(*own, Labelling().layers(*own, str(tmp_path / "masks"))) for own in sets])


def test_a_lists_mask_column_is_the_one_named_or_titled_so(tmp_path):
    write(pair(tmp_path, stripes(1, 2)) / "cloud.tif", stripes(0, 1)[..., None])
    for header, column in (("image,cloud_mask,label", None), ("image,cloud_mask,cover_mask", "cover_mask")):
        (tmp_path / "a.csv").write_text(f"{header}\nimages/a.tif,cloud.tif,masks/a.tif")
        np.testing.assert_equal(codes_of(tmp_path / "a.csv", column=column), [stripes(1, 2)])
    with pytest.raises(UserError, match="in cloud_mask or cover_mask"):
        codes_of(tmp_path / "a.csv")


def test_a_models_class_that_is_ignored_leaves_the_mean(tmp_path):
    model = Legend.of(read_table("1=a,2=b,3+4=water", "key"), "key")
    for ignore in ("Water", "3,4"):
        rasters, masks = open_masks(pair(tmp_path, stripes(1, 2, 3, 4)), model=model, ignore=ignore)
        assert masks.legend.unscored == ("water",) and masks.tally(rasters)[0, 2] == 0


def test_labels_on_nodata_are_not_counted_and_edits_beneath_a_vrt_are(tmp_path):
    pixels = noise(12, 12, 3)
    pixels[:6] = 0
    image = write(tmp_path / "a.tif", pixels, nodata=0)
    for codes, expected in (((1, 2), [36, 36]), ((1, 2, 2), [24, 48])):
        write(tmp_path / "m.tif", stripes(*codes)[..., None])
        if not (tmp_path / "m.vrt").exists():
            rasterio.shutil.copy(tmp_path / "m.tif", tmp_path / "m.vrt", driver="VRT")
        rasters, masks = open_masks(image, tmp_path / "m.vrt")
        assert masks.tally(rasters).tolist() == [expected]


def test_palettes_in_any_order_and_rgb_give_the_same_classes(tmp_path):
    numbers = stripes(0, 1, 2, 2, dtype=np.uint8)
    for name, order in {"a": [0, 1, 2], "b": [2, 0, 1], "c": None}.items():
        write(tmp_path / name / "images/1.tif", noise(12, 12, 3))
        (tmp_path / name / "masks").mkdir()
        picture = Image.fromarray(np.argsort(order).astype(np.uint8)[numbers] if order else COLOURS[numbers])
        if order:
            picture.putpalette(COLOURS[order].tobytes())
        picture.save(tmp_path / name / "masks/1.png")
    expected = np.array([1, 3, 2])[numbers]
    np.testing.assert_equal(codes_of(tmp_path), [expected] * 3)
    np.testing.assert_equal(codes_of(tmp_path / "[ab]/images"), [expected] * 2)
    model = open_masks(tmp_path / "a")[1].legend
    assert [each.colour for each in model.classes] == ["#3c1098", "#8429f6", "#6ec1e4"]
    for name in "abc":
        np.testing.assert_equal(codes_of(tmp_path / name, model=model), [numbers])
        np.testing.assert_equal(codes_of(tmp_path / name, ignore="#8429F6")[0] == NONE, numbers == 1)


def test_blended_masks_and_measurements_are_refused(tmp_path):
    with pytest.raises(UserError, match="JPEG"):
        codes_of(pair(tmp_path / "a", noise(12, 12, 3)))
    with pytest.raises(UserError, match="has 2 bands"):
        codes_of(pair(tmp_path / "c", noise(12, 12, 2) % 3))
    with pytest.raises(UserError, match="not class codes"):
        codes_of(pair(tmp_path / "b", stripes(0, 0.5, 1, dtype=np.float32)))


@pytest.mark.parametrize(
    "grid",
    [
        {"origin": (500_000.6, 9_999.4)},
        {"origin": (499_999.133, 10_000.273), "step": 0.07},
        {"origin": (499_998.03, 10_001.03), "step": 0.5},
        {"origin": (333_957.5, 10_071.3), "step": 0.3, "crs": "EPSG:3857"},
        {"transform": rasterio.Affine(0.2, 0, 500_000, 0, 0.2, 9_990)},
    ],
)
def test_a_mask_on_another_grid_is_aligned_as_gdal_aligns_it(tmp_path, grid):
    image = write(tmp_path / "images/a.tif", noise(70, 90, 3))
    mask = write(tmp_path / "masks/a.tif", noise(60, 60, 1) % 5 + 1, **grid)
    with rasterio.open(image) as target, rasterio.open(mask) as source:
        xs, ys = target.xy(*np.indices(target.shape).reshape(2, -1))
        points = zip(*rasterio.warp.transform(target.crs, source.crs, xs, ys), strict=True)
        expected = np.reshape([value or NONE for (value,) in source.sample(points)], target.shape)
    assert np.mean(expected != NONE) > 0.05 and np.mean(codes_of(tmp_path)[0] == expected) > 0.999


def test_masks_that_cannot_be_aligned_are_refused(tmp_path):
    with pytest.raises(UserError, match="does not lie on"):
        codes_of(pair(tmp_path, stripes(1, 2), origin=(600_000, 10_000)))
    with pytest.raises(UserError, match="does not lie on"):
        codes_of(pair(tmp_path, stripes(1, 2), crs="EPSG:32632"))
    (tmp_path / "masks/a.tif").unlink()
    Image.fromarray(stripes(1, 2, dtype=np.uint8, side=11)).save(tmp_path / "masks/a.png")
    with pytest.raises(UserError, match="is 11 x 11 pixels"):
        codes_of(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "path", "labels"),
    [
        ("train/images/{}.tif", "train/masks/{}.tif", "train", None),
        ("train/images/{}.tif", "train/masks/{}.tif", "train/images", None),
        (
            "flair_1_aerial_test/D1/Z/img/IMG_{}.tif",
            "flair_1_labels_test/D1/Z/msk/MSK_{}.tif",
            "flair_1_aerial_test/D1",
            None,
        ),
        ("a/{}/img/IMG_1.tif", "elsewhere/b/{}/msk/MSK_1.tif", "a", "elsewhere"),
        ("a/{}.tif", "b/{}.tif", "list.csv", None),
    ],
)
def test_masks_are_found_in_the_usual_layouts(tmp_path, image, mask, path, labels):
    for number in (1, 2):
        write(tmp_path / image.format(number), noise(12, 12, 3))
        write(tmp_path / mask.format(number), stripes(number, 5)[..., None])
    (tmp_path / "list.csv").write_text("".join(f"{image.format(n)},{mask.format(n)}\n" for n in (2, 1)))
    np.testing.assert_equal(codes_of(tmp_path / path, labels and tmp_path / labels), [stripes(1, 5), stripes(2, 5)])


def test_tiles_under_one_mask_and_one_image_under_tiles_of_masks(tmp_path):
    whole = noise(20, 20, 1) % 3 + 1
    for name, pixels in (("images", noise(20, 20, 3)), ("truth", whole)):
        write(tmp_path / f"{name}.tif", pixels)
        for left in (0, 10):
            write(
                tmp_path / name / f"{name}{left}x.tif", pixels[:, left : left + 10], origin=(500_000 + left / 5, 10_000)
            )
    np.testing.assert_equal(np.hstack(codes_of(tmp_path / "images", tmp_path / "truth.tif")), whole[..., 0])
    np.testing.assert_equal(codes_of(tmp_path / "images.tif", tmp_path / "truth"), [whole[..., 0]])


def write_shapes(path, shapes, crs="EPSG:32631", layer=None, **columns):
    cells = [np.array(own, object if isinstance(own[0], str) else None) for own in columns.values()]
    kind = shapes[0].geom_type
    pyogrio.raw.write(path, shapely.to_wkb(shapes), cells, list(columns), layer=layer, geometry_type=kind, crs=crs)
    return path


def traced(mask, crs, target):
    with rasterio.open(mask) as file:
        found = list(rasterio.features.shapes(file.read(1), transform=file.transform))
    shapes = [shapely.geometry.shape(rasterio.warp.transform_geom(crs, target, shape)) for shape, _ in found]
    return shapes, [int(code) for _, code in found]


@pytest.mark.parametrize(("name", "crs"), [("a.gpkg", "EPSG:2154"), ("a.shp", "EPSG:3857"), ("a.geojson", "EPSG:4326")])
def test_polygons_traced_from_a_flair_mask_give_its_labels(real_data, tmp_path, name, crs):
    zone = real_data / "flair/train/D007_2020/Z36_UU"
    shapes, codes = traced(zone / "msk/MSK_004753.tif", "EPSG:2154", crs)
    table = satjax.load_config("segment_flair").data.classes
    drawn = codes_of(zone / "img", write_shapes(tmp_path / name, shapes, crs, CODE=codes), classes=table)
    np.testing.assert_equal(drawn, codes_of(zone / "img", classes=table))
    assert len(np.unique(drawn)) > 5


def test_ground_without_a_feature_is_ignored_or_background_and_small_features_lie_on_top(tmp_path):
    image = write(tmp_path / "a.tif", noise(10, 10, 3), step=1)
    boxes = [shapely.box(500_002, 9_996, 500_004, 9_998), shapely.box(500_000, 9_994, 500_006, 10_000)]
    file = write_shapes(tmp_path / "a.gpkg", boxes, layer="cover", id=[7, 8], Class=["Pond", "park "])
    expected = np.full((10, 10), NONE)
    expected[:6, :6], expected[2:4, 2:4] = 1, 2
    np.testing.assert_equal(codes_of(image, file), [expected])
    named = codes_of(image, file, background="other", classes="1=Park,2=pond,9=other")
    np.testing.assert_equal(named, [np.where(expected == NONE, 9, expected)])
    write_shapes(file, shapely.points([(500_001.5, 9_992.5), (500_008.2, 9_999.9)]), layer="trees", a=[4, 5], b=[1, 1])
    with pytest.raises(UserError, match="layers cover, trees"):
        codes_of(image, file)
    with pytest.raises(UserError, match=r"It has a, b. Name it with data.label_column"):
        codes_of(image, f"{file}:trees")
    (points,) = codes_of(image, f"{file}:trees", column="A")
    assert (points[7, 1], points[0, 8], np.sum(points != NONE)) == (4, 5, 2)


def test_a_file_of_footprints_for_each_image_gives_one_class_and_may_be_empty(tmp_path):
    for number in range(3):
        write(tmp_path / f"{number}.tif", noise(10, 10, 3), step=1)
        write_shapes(tmp_path / f"{number}.geojson", [shapely.box(500_002, 9_996, 500_004, 9_998)])
    (tmp_path / "2.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    (tmp_path / "a.csv").write_text("".join(f"{number}.tif,{number}.geojson\n" for number in range(3)))
    rasters, masks = open_masks(tmp_path / "a.csv", column="none", background="open")
    assert masks.legend.names == ["feature", "open"] and masks.tally(rasters).tolist() == [[4, 96], [4, 96], [0, 100]]


def test_features_elsewhere_or_without_a_class_are_refused(tmp_path):
    image, boxes = (
        write(tmp_path / "a.tif", noise(10, 10, 3), step=1),
        [shapely.box(500_002, 9_996, 500_004, 9_998)] * 2,
    )
    with pytest.raises(UserError, match="No feature of"):
        codes_of(image, write_shapes(tmp_path / "a.gpkg", boxes, "EPSG:32632", label=["a", "b"]))
    with pytest.raises(UserError, match="feature 2 has None as its label"):
        codes_of(image, write_shapes(tmp_path / "b.gpkg", boxes, label=["a", None]))


def test_packed_masks_read_like_their_files(tmp_path):
    pytest.importorskip("tensorflow_datasets")
    pair(tmp_path / "in", stripes(0, 10, 20), nodata=0, origin=(500_000.6, 10_000))
    packed = satjax.pack(tmp_path / "in", tmp_path / "out", "red,green,blue").folder
    np.testing.assert_equal(codes_of(packed), codes_of(tmp_path / "in"))
    np.testing.assert_equal(*(codes_of(path, classes="0=a,10=b,20=c") for path in (packed, tmp_path / "in")))
    assert satjax.audit([packed, tmp_path / "in"])["leaks"]
    description = json.loads((packed / "1.0.0/satjax.json").read_text())
    older = {key: value for key, value in description.items() if key != "crs"}
    older |= {"format_version": 1, "records": [row[:4] for row in description["records"]]}
    (packed / "1.0.0/satjax.json").write_text(json.dumps(older))
    np.testing.assert_equal(codes_of(packed), codes_of(tmp_path / "in"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "code,name,colour\n1,Roof,#FF0000\n3,tree,#00ff00\n4,Tree,\n0,ignore,\n"),
        (
            "a.csv",
            '\ufeffLegend;;\n\n Class Name ; Pixel value;Color\nRoof;1.0;"255;0;0"\n;;\ntree;3-4;00FF00\nIgnore;0;\n',
        ),
        (
            "a.tsv",
            "class\tname\tR\tG\tB\tmerge\n1\tRoof\t255\t0\t0\n3\ttree\t0\t255\t0\n4\toak\t\t\t\ttree\n0\tignore",
        ),
        ("a.txt", "1,Roof,#ff0000\n3+4,tree,#00ff00\n0,ignore"),
        (
            "a.json",
            '{"1": {"name": "Roof", "color": [255, 0, 0]}, "3 4": {"name": "tree", "color": "#00ff00"}, "0": "ignore"}',
        ),
        (
            "a.json",
            '{"classes": [[1, "Roof", "#ff0000"], {"id": [3, 4], "title": "tree", "color": "#00FF00"}, [0, "ignore"]]}',
        ),
    ],
)
def test_class_tables_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    legend = Legend.of(read_table(tmp_path / name, "key"), "key")
    assert [each[:3] for each in legend.classes] == [(1, "Roof", "#ff0000"), (3, "tree", "#00ff00")]
    assert [legend.numbers()[code] for code in (1, 3, 4, 0)] == [0, 1, 1, 255]
    assert Legend.from_description(json.loads(json.dumps(legend.description()))) == legend


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("code,name\n1,a\n1,b\n2,c", "code 1 to both a and b"),
        ("code,name\n1,a\n13-Jan,b", "line 3: '13-Jan' is not a code"),
        ("code,name\n1,a\n2,b, wet", "more cells than the header"),
        ("code,name,colour\n1,a,reddish\n2,b,", "not a colour"),
    ],
)
def test_doubtful_class_tables_are_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        Legend.of(read_table(tmp_path / "a.csv", "key"), "key")


def test_class_weights():
    legend, pixels = Legend.of(read_table("5=a,6=b,7=c", "key"), "key"), np.array([60, 30, 10])
    assert class_weights("balanced", legend, pixels) == pytest.approx(100 / (3 * pixels))
    assert class_weights("B=2, 7=0", legend, pixels) == class_weights((1, 2, 0), legend, pixels) == (1, 2, 0)
    with pytest.raises(UserError, match="none of the classes"):
        class_weights("d=2", legend, pixels)


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    """Each pixel's first band is its class."""
    folder, mask = tmp_path_factory.mktemp("coded"), noise(530, 75, 1) % 3
    write(folder / "images/a.tif", mask.repeat(3, 2))
    write(folder / "masks/a.tif", mask)
    return *open_masks(folder), mask


@given(st.integers(20, 600))
def test_windows_score_every_pixel_once(coded, window):
    rasters, masks, mask = coded
    sampler = WindowSampler(rasters, masks, window)
    crops = [sampler.crop(slot) for slot in range(len(sampler))]
    assert all((crop.mask == crop.pixels[..., 0])[crop.mask != 255].all() for crop in crops)
    counts = sum(np.bincount(crop.mask.ravel(), minlength=256)[:3] for crop in crops)
    np.testing.assert_equal(counts, np.bincount(mask.ravel()))


def test_crops_find_sparse_labels_and_prefer_a_mix_of_classes(tmp_path):
    sparse = np.zeros((1500, 1500, 1), np.uint8)
    sparse[1200, 700], sparse[30, 1490] = 1, 2
    mostly = np.ones((128, 128, 1), np.uint8)
    mostly[:, 100:] = 2

    def crops(name, mask, share):
        write(tmp_path / name / "images/a.tif", mask)
        write(tmp_path / name / "masks/a.tif", mask)
        sampler = JitterSampler(*open_masks(tmp_path / name, ignore="0"), 32, Jitter(0.5, 2, share))
        return list(sampler.stream(0)[:40])

    found = crops("sparse", sparse, 0.75)
    assert all(crop.pixels[crop.mask != 255].ravel().tolist() == [crop.mask.min() + 1] for crop in found)
    assert {crop.mask.min() for crop in found} == {0, 1} and {16 <= crop.span <= 64 for crop in found} == {True}
    mixed = [
        np.mean([0.25 < crop.mask.mean() < 0.75 for crop in crops("mostly", mostly, share)]) for share in (1, 0.75)
    ]
    assert mixed[0] < 0.3 and mixed[1] > 0.55
