import itertools

import laspy
import numpy as np
import pytest
import rasterio
import rasterio.warp
from rio_cogeo.cogeo import cog_validate

import satjax
from benchmarks import terrain
from benchmarks.random_model import save_random_model
from benchmarks.terrain import CRS, SOUTH, WEST, write_cloud
from satjax.cli.app import main
from satjax.data.types import Band
from satjax.errors import UserError
from satjax.prepare import stacking
from tests.helpers import FIVE, noise, open_raster, read_all, write

RGB = FIVE[:3]


def read(path):
    """[height, width, bands] as satjax reads it, with NaN where it is invalid."""
    pixels, valid = read_all(open_raster(path))
    return np.where(valid[..., None], pixels, np.nan)


def heights_of(out, lidar, resolution=0.2, **options):
    result = satjax.stack(out, lidar=lidar, resolution=resolution, overwrite=True, **options)
    return read(out)[..., 0], result


def scatter(west, east, south, north, density=12, seed=0):
    count = round(density * (east - west) * (north - south))
    return np.random.default_rng(seed).uniform([[west], [south]], [[east - 0.01], [north - 0.01]], (2, count))


def photo(path, height, width, north, west=0, names=RGB, **profile):
    return write(path, noise(height, width, len(names)), names, crs=CRS, origin=(WEST + west, SOUTH + north), **profile)


def test_a_slope_is_no_height_and_a_box_across_two_tiles_has_no_step_or_spike(tmp_path):
    for number in (0, 1):
        x, y = scatter(30 * number, 30 * number + 30, 0, 30, seed=number)
        on_box = (np.abs(x - 30) < 8) & (np.abs(y - 15) < 8)
        z, classes, withheld = np.tan(np.radians(30)) * x + 10 * on_box, np.where(on_box, 6, 2), np.zeros(len(x), bool)
        z[:4] += 80
        classes[:4], withheld[3] = (7, 18, 5, 6), True  # The third is noise that nobody marked.
        write_cloud(tmp_path / f"in/{number}.laz", x, y, z, classes, withheld)
    heights, _ = heights_of(tmp_path / "a.tif", tmp_path / "in")
    assert heights.shape == (150, 300) and heights.min() == 0 and heights.max() < 10.05
    assert np.abs(heights[40:110, 115:185] - 10).max() < 0.05 and max(heights[:30].max(), heights[:, :105].max()) < 0.05


def test_heights_on_known_terrain_are_within_one_step_in_every_square(tmp_path, monkeypatch):
    monkeypatch.setattr(stacking, "_UNIT_SIDE", 128)
    heights, _ = heights_of(tmp_path / "a.tif", terrain.write_tile(tmp_path / "a.laz", 0, 100, 15))
    assert terrain.errors(heights, WEST, SOUTH + 100, 0.2).max() < 0.2 and heights.max() > 14


def test_ground_is_carried_under_a_roof_far_wider_than_a_squares_margin(tmp_path, monkeypatch):
    monkeypatch.setattr(stacking, "_UNIT_SIDE", 64)
    x, y = scatter(0, 200, 0, 200, density=2)
    on_roof = np.maximum(np.abs(x - 100), np.abs(y - 100)) < 80
    cloud = write_cloud(tmp_path / "a.las", x, y, 0.2 * x + 9 * on_roof, np.where(on_roof, 6, 2))
    assert np.abs(heights_of(tmp_path / "a.tif", cloud, 1)[0][25:175, 25:175] - 9).max() < 0.05


def test_water_is_0_and_ground_without_usable_points_is_masked_and_all_is_reported(tmp_path, capsys):
    for number, kind in enumerate((2, 9, None, 1, 2)):
        x, y = scatter(20 * number, 20 * number + 20, 0, 20)
        kept = (np.hypot(x - 10, y - 10) > 5) & (kind is not None)
        write_cloud(tmp_path / f"in/{number}.laz", x[kept], y[kept], 0 * x[kept] + 50, np.full(kept.sum(), kind or 0))
    (tmp_path / "in/4.laz").write_bytes((tmp_path / "in/4.laz").read_bytes()[:-3000])
    image = photo(tmp_path / "photo.tif", 100, 500, 20)
    assert main(["stack", f"--image={image}", "--lidar", str(tmp_path / "in"), f"--out={tmp_path}/a.tif"]) == 0
    printed, heights = capsys.readouterr().out, read(tmp_path / "a.tif")[..., 3]
    assert (heights[:, :200] == 0).all() and np.isnan(heights[:, 210:]).all() and "have no returns" in printed
    for line in (
        "1.laz: It has no ground",
        "2.laz: It has no points",
        "3.laz: It has no ground",
        "4.laz: It cannot be read",
    ):
        assert line in printed and line[7:] in (tmp_path / "a.tif.html").read_text()


def test_a_stray_point_or_a_sparse_file_elsewhere_closes_no_street(tmp_path):
    x, y = scatter(0, 30, 0, 30)
    z = 10.0 * (np.abs(x - 15) > 1)
    classes = np.where(z, 6, 2)
    x[0], classes[0] = 900, 7
    write_cloud(tmp_path / "in/a.las", x, y, z, classes)
    far = scatter(5000, 9000, 0, 4000, 1e-4)
    write_cloud(tmp_path / "in/b.las", *far, 0 * far[0], np.full(len(far[0]), 2))
    satjax.stack(tmp_path / "a.tif", photo(tmp_path / "photo.tif", 150, 150, 30), tmp_path / "in")
    assert read(tmp_path / "a.tif")[:, 75, 3].max() == 0


def test_decibels_are_averaged_as_power_and_codes_not_at_all(tmp_path):
    pattern = np.indices((8, 8)).sum(0)[..., None] % 2
    images = [
        write(tmp_path / f"{name}.tif", np.float32(values)[pattern], [name])
        for name, values in (("vv", (-20, -10)), ("scl", (4, 9)))
    ]
    satjax.stack(tmp_path / "a.tif", images, resolution=0.4)
    found = read(tmp_path / "a.tif")
    assert np.allclose(found[..., 0], 10 * np.log10(0.055)) and set(found[..., 1].ravel()) <= {4, 9}


def test_two_dates_of_a_product_are_not_mixed(tmp_path):
    for name in ("jan_B04", "jul_B04", "jul_B08"):
        write(tmp_path / f"in/{name}.tif", noise(8, 8, 1))
    with pytest.raises(UserError, match="one date at a time"):
        satjax.stack(tmp_path / "a.tif", tmp_path / "in")


def test_tiles_equal_the_one_file_and_a_stopped_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(stacking, "_UNIT_SIDE", 128)
    inputs = {
        "images": photo(tmp_path / "a.tif", 250, 250, 50),
        "lidar": terrain.write_tile(tmp_path / "a.laz", 0, 50, 15),
    }
    satjax.stack(tmp_path / "whole.tif", **inputs)
    assert cog_validate(tmp_path / "whole.tif", strict=True)[0]
    done, unit = [], stacking.Stacking._unit

    def counted(job, store, box):
        if len(done) == 2 == stop_at:
            raise KeyboardInterrupt
        done.append(unit(job, store, box))

    monkeypatch.setattr(stacking.Stacking, "_unit", counted)
    stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        satjax.stack(tmp_path / "tiles", **inputs, tile=64, threads=1)
    stop_at = None
    assert satjax.stack(tmp_path / "tiles", **inputs, tile=64)["tiles"] == 16 and len(done) == 4
    rows = [np.hstack([read(tmp_path / f"tiles/tile_{i:04}_{j:04}.tif") for j in range(4)]) for i in range(4)]
    np.testing.assert_equal(np.vstack(rows), read(tmp_path / "whole.tif"))
    assert sorted(each.name for each in tmp_path.iterdir() if each.is_dir()) == ["tiles"]
    with pytest.raises(UserError, match="something other"):
        satjax.stack(tmp_path, **inputs, overwrite=True)


def test_images_of_any_grid_are_resampled_without_seams(tmp_path):
    def ramp(path, side, step, crs, origin):
        grid = rasterio.Affine(step, 0, origin[0], 0, -step, origin[1])
        centres = grid @ tuple(np.indices((side, side))[::-1].reshape(2, -1) + 0.5)
        east, north = rasterio.warp.transform(crs, CRS, *centres)
        values = (np.array(east) - WEST + 2 * (np.array(north) - SOUTH)).reshape(side, side, 1).astype(np.float32)
        return write(path, values, [path.parent.name], step=step, crs=crs, origin=origin)

    first = ramp(tmp_path / "first/a.tif", 60, 1, CRS, (WEST, SOUTH + 60))
    for x, y in itertools.product((0, 1), repeat=2):
        ramp(tmp_path / f"coarse/{x}{y}.tif", 20, 2.5, CRS, (WEST - 20.3 + 50 * x, SOUTH + 80.7 - 50 * y))
    (x,), (y,) = rasterio.warp.transform(CRS, "EPSG:3857", [WEST - 9], [SOUTH + 70])
    ramp(tmp_path / "fine/a.tif", 400, 0.3, "EPSG:3857", (x, y))
    satjax.stack(tmp_path / "a.tif", [first, tmp_path / "coarse", tmp_path / "fine"])
    found = read(tmp_path / "a.tif")
    assert open_raster(tmp_path / "a.tif").naming.names == ("first", "coarse", "fine")
    np.testing.assert_allclose(found, found[..., :1].repeat(3, -1), atol=0.15, equal_nan=False)


def test_a_surface_and_a_terrain_model_in_their_declared_units(tmp_path):
    surface = np.full((20, 20, 1), 130, np.float32)
    surface[:5], surface[15:] = -9999, 400
    place = {"crs": CRS, "origin": (WEST, SOUTH + 20), "nodata": -9999}
    with rasterio.open(write(tmp_path / "dsm.tif", surface, step=1, **place), "r+") as file:
        file.units = ["ft"]
    pair = {
        "dsm": tmp_path / "dsm.tif",
        "dtm": write(tmp_path / "dtm.tif", np.full((5, 4, 1), 30.48, np.float32), step=4, **place),
    }
    result = satjax.stack(
        tmp_path / "a.tif", photo(tmp_path / "photo.tif", 20, 20, 20, step=1), **pair, heights="steps"
    )
    np.testing.assert_equal(read(tmp_path / "a.tif")[[0, 10, 19, 10], [0, 0, 0, 19], 3], [np.nan, 45, 255, np.nan])
    assert (result["gap_pixels"], result["clipped_pixels"], result["uncovered_pixels"]) == (0, 80, 160)
    with pytest.raises(UserError, match="below the terrain"):
        satjax.stack(tmp_path / "c.tif", dsm=pair["dtm"], dtm=pair["dsm"])
    satjax.stack(tmp_path / "b.tif", tmp_path / "photo.tif", **pair, heights="metres")
    with rasterio.open(tmp_path / "a.tif") as steps, rasterio.open(tmp_path / "b.tif") as metres:
        assert (steps.units[3], steps.scales[3], metres.scales[3], metres.read(4)[10, 0]) == (
            "m",
            0.2,
            1,
            pytest.approx(9.144),
        )


def test_inputs_that_do_not_go_together_are_refused(tmp_path):
    image = photo(tmp_path / "a.tif", 20, 20, 20)
    with pytest.raises(UserError, match="Two inputs have the band red"):
        satjax.stack(tmp_path / "out.tif", [image, image])
    with pytest.raises(UserError, match="does not overlap"):
        satjax.stack(tmp_path / "out.tif", image, terrain.write_tile(tmp_path / "a.laz", 500, 10, 5))
    with pytest.raises(UserError, match="which is an input"):
        satjax.stack(image, image, overwrite=True)
    with pytest.raises(UserError, match="--nodata"):
        satjax.stack(
            tmp_path / "out.tif", write(tmp_path / "b.tif", noise(40, 40, 3) * np.tri(40, dtype="u1")[..., None], RGB)
        )


def test_ign_files_become_a_tile_that_a_flair_model_reads(real_data, tmp_path):
    folder = real_data / "lidar_ign"
    images = [f"{folder}/ortho/rgb.tif:red,green,blue", f"{folder}/ortho/irc.tif:nir,-,-"]
    result = satjax.stack(tmp_path / "a.tif", images, folder / "laz")
    assert result["bands"] == list(FIVE) and result["highest"] == pytest.approx(18.4, abs=0.5)
    cloud, found = laspy.read(folder / "laz/77055_627760_LA93_IGN69.laz"), read(tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as ours, rasterio.open(folder / "ortho/rgb.tif") as given:
        assert ours.transform == given.transform and np.nanmax(np.abs(found[..., 0] - given.read(1))) == 0
        metres = 0.2 * found[*rasterio.transform.rowcol(ours.transform, np.array(cloud.x), np.array(cloud.y)), 4]
    assert np.nanmedian(metres[cloud.classification == 6]) == pytest.approx(6.3, abs=0.4)
    assert np.nanmedian(metres[cloud.classification == 2]) == 0
    like_flair = [Band(name, 100, 50) for name in FIVE]
    model = save_random_model(
        tmp_path / "model", satjax.load_config("segment_flair:tiny", {"model.head": "linear"}), like_flair, range(1, 14)
    )
    flair_model = satjax.load(model, model_bands="red,green,blue,nir,ndsm@0.2m")
    assert flair_model.predict(tmp_path / "a.tif").shape == (252, 252)


def test_four_ign_tiles_give_the_heights_of_one_merged_cloud(real_data, tmp_path):
    parts = [laspy.read(path) for path in sorted((real_data / "lidar_ign/laz").iterdir())]
    x, y, z, classes = (
        np.concatenate([np.array(part[key]) for part in parts]) for key in ("x", "y", "z", "classification")
    )
    merged = write_cloud(tmp_path / "merged.laz", x - WEST, y - SOUTH, z, classes)
    one, four = (heights_of(tmp_path / "a.tif", path)[0] for path in (merged, real_data / "lidar_ign/laz"))
    np.testing.assert_allclose(one, four, atol=1e-3)
    assert np.isnan(four).sum() < 10  # The shadow of a building, at the survey's edge.


def test_autzen_in_feet_gives_metres(real_data, tmp_path):
    heights, result = heights_of(tmp_path / "a.tif", real_data / "lidar_autzen", 1)
    assert np.nanmax(heights) == pytest.approx(33, abs=0.5) and (result["width"], result["gsd"]) == (
        360,
        pytest.approx(1, abs=0.002),
    )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mvk-thin.las", {}, (1525, 31)),
        ("autzen-dd.las", {}, (1005, 45)),
        ("1.2-with-color.copc.laz", {}, "outside the area of their CRS.*--lidar-unit"),
        ("1.2-with-color.copc.laz", {"lidar_unit": "ft"}, (1030, 45)),
        ("simple1_1.las", {}, "has no CRS"),
        ("simple1_1.las", {"lidar_crs": "EPSG:2994"}, (1030, 45)),
        ("ign_no_crs_unclassified.laz", {"lidar_crs": CRS}, "no ground points"),
    ],
)
def test_odd_clouds_give_their_width_and_top_in_metres_or_the_cause(real_data, tmp_path, name, options, expected):
    arguments = tmp_path / "a.tif", real_data / "lidar_misc" / name, 5
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            heights_of(*arguments, **options)
        assert not list(tmp_path.iterdir())
    else:
        heights, _ = heights_of(*arguments, **options)
        assert (5 * heights.shape[1], np.nanmax(heights)) == pytest.approx(expected, rel=0.02)


def test_a_product_with_a_file_for_each_band(real_data, tmp_path):
    product = real_data / "bigearthnet/S2/S2A_MSIL2A_20170613T101031_87_48"
    result = satjax.stack(
        tmp_path / "a.tif", [product, real_data / "bigearthnet/S1/S1A_IW_GRDH_1SDV_20170613T165043_33UUP_87_48"]
    )
    assert ",".join(result["bands"]) == "b01,b02,b03,b04,b05,b06,b07,b08,b8a,b09,b11,b12,vh,vv"
    found = read(tmp_path / "a.tif")
    np.testing.assert_equal(found[..., 3], read(next(product.glob("*B04.tif")))[..., 0])
    assert found[..., 0].mean() == pytest.approx(read(next(product.glob("*B01.tif"))).mean(), rel=0.005)
    assert satjax.stack(tmp_path / "b.tif", f"{product}:b04=red,b08=nir")["bands"] == ["red", "nir"]


def test_the_inspect_page_has_footprints_classes_histograms_and_tiles(tmp_path):
    for number in range(3):
        photo(tmp_path / f"<b>/images/{number}.tif", 20, 20, 20, 4 * number)
        write(
            tmp_path / f"<b>/masks/{number}.tif",
            np.tri(20, dtype="u1")[..., None],
            crs=CRS,
            origin=(WEST + 4 * number, SOUTH + 20),
        )
    assert main(["inspect", str(tmp_path / "<b>"), f"--report={tmp_path}/a.html", "--classes=0=field,1=road"]) == 0
    page = (tmp_path / "a.html").read_text()
    assert "<td>road</td><td>52.5%" in page and page.count("<img") == 3 and "<b>" not in page
