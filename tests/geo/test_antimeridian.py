"""Footprints, labels and mosaics across 180 degrees of longitude and around the poles."""

import itertools

import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st

from satjax.geo.bands import Naming
from satjax.geo.footprints import Footprints, get_center_coordinates, get_geographic_footprint, shared_ground
from satjax.geo.gsd import grid_gsd
from satjax.geo.header import Header
from satjax.geo.longitudes import get_x_period
from satjax.geo.mosaic import Mosaic
from satjax.geo.places import Place
from satjax.geo.raster import Raster
from satjax.geo.splits import Rules, divide
from tests.geo.test_masks import NONE, codes_of, write_shapes
from tests.helpers import noise, open_raster, write

SIZE = 40
# The CRS, the center's longitude and latitude, and the pixel size of images that straddle the antimeridian.
STRADDLING_GRIDS = [
    ("EPSG:4326", 180, -17, 0.001),
    ("EPSG:4326", -180, -17, 0.001),
    ("EPSG:32760", 180, -17, 100),
    ("EPSG:32701", 180, -17, 100),
    ("EPSG:3832", 180, -17, 100),
    ("EPSG:3857", 180, -17, 100),
]
WIDE_GRIDS = [(crs, longitude, latitude, 20 * step) for crs, longitude, latitude, step in STRADDLING_GRIDS]


def mark_some_slow(grids):
    return [pytest.param(grid, marks=[pytest.mark.slow] * (index not in (0, 2))) for index, grid in enumerate(grids)]


def create_transform(crs, longitude, latitude, step):
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(longitude, latitude)
    return rasterio.Affine(step, 0, x - step * SIZE / 2, 0, -step, y + step * SIZE / 2)


def create_raster(crs, longitude, latitude, step):
    """Returns a raster without a file, centered on the given position."""
    transform = create_transform(crs, longitude, latitude, step)
    gsd = grid_gsd(rasterio.CRS.from_string(crs), transform, SIZE, SIZE)
    header = Header(f"{crs} {longitude} {latitude}", (0, 0), 0, SIZE, SIZE, gsd, None, Place.of(crs, transform))
    return Raster(header, Naming((), (), None), gsd, None)


def write_image(path, crs, longitude, latitude, step):
    """Returns the longitudes, from 0 to 360, and the latitudes of the written pixels."""
    transform = create_transform(crs, longitude, latitude, step)
    write(path, noise(SIZE, SIZE, 3), crs=crs, transform=transform)
    rows, columns = np.indices((SIZE, SIZE)) + 0.5
    longitudes, latitudes = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(
        *transform @ (columns, rows)
    )
    return longitudes % 360, latitudes


def project_geometry(geometry, crs):
    transformer = pyproj.Transformer.from_crs(4326, crs, always_xy=True)
    return shapely.transform(geometry, transformer.transform, interleaved=False)


def test_only_geographic_and_cylindrical_systems_are_periodic():
    periods = [get_x_period(crs) for crs in ("EPSG:4326", "EPSG:4807", "EPSG:3832", "EPSG:32660", "EPSG:3031", "")]
    assert periods == pytest.approx([360, 400, 2 * np.pi * 6_378_137, 0, 0, 0])


@pytest.mark.parametrize(("grid", "other_grid"), list(itertools.combinations(STRADDLING_GRIDS, 2)))
def test_overlap_is_found_in_any_pair_of_systems(grid, other_grid):
    crs, _, latitude, step = other_grid
    others = [create_raster(crs, longitude, latitude, step) for longitude in (179.97, -179.97, 179.9, -179.9)]
    assert sorted(shared_ground([create_raster(*grid)], others)[1]) == [0, 1]


@given(st.sampled_from([(180, 180), (180, -180), (-180, 180), (0, 360), (270, -90)]), st.floats(0.001, 0.02))
def test_distance_is_measured_across_the_seam(longitudes, gap):
    west = create_raster("EPSG:4326", longitudes[0] - 0.02 - gap / 2, 0, 0.001)
    east = create_raster("EPSG:4326", longitudes[1] + 0.02 + gap / 2, 0, 0.001)
    scattered = [create_raster("EPSG:4326", longitude, 30, 0.001) for longitude in (-120, 10, 100)]
    footprints = Footprints.of([west, east, *scattered])
    distance = (gap + 0.0005) * 111_320
    pairs = [footprints.near(np.array([0]), np.arange(1, 5), factor * distance).tolist() for factor in (0.97, 1.03)]
    assert pairs == [[[], []], [[0], [1]]]


@pytest.mark.parametrize("with_both_poles", [False, True])
def test_a_raster_that_contains_a_pole_overlaps_its_neighbors(with_both_poles):
    tiles = [create_raster("EPSG:3976", longitude, -89.5, 100) for longitude in (0, 90, 180, -100)]
    tiles.append(create_raster("EPSG:3976", 0, -85, 100))
    tiles += [create_raster("EPSG:3413", 0, 90, 5000)] * with_both_poles
    assert sorted(shared_ground([create_raster("EPSG:3031", 0, -90, 5000)], tiles)[1]) == [0, 1, 2, 3]


@pytest.mark.parametrize("longitudes", [(179.98, -179.98), (179.98, -179.98, -60, 60)])
def test_splits_keep_their_buffer_across_the_antimeridian(longitudes):
    rasters = [create_raster("EPSG:4326", x, 0.04 * row, 0.001) for x in longitudes for row in range(4)]
    geod = pyproj.Geod(ellps="WGS84")

    def count_pixels(pieces):
        return np.array([[piece.header.height * piece.header.width] for piece in pieces])

    def get_corners(pieces):
        return shapely.get_coordinates([get_geographic_footprint(piece).segmentize(0.002) for piece in pieces])

    for seed in range(3):
        splits = divide(rasters, count_pixels, Rules((0.5, 0.5), tile=16, block=3000, buffer=500, seed=seed))
        train, val = map(get_corners, splits.parts)
        train, val = train[train[:, 0] > 179.99], val[val[:, 0] < -179.99]
        distances = geod.inv(*np.repeat(train, len(val), 0).T, *np.tile(val, (len(train), 1)).T)[2]
        assert distances.min(initial=np.inf) > 440


WEST, SOUTH, EAST, NORTH = 179.9903, -17.0107, 180.0052, -16.9951
SPLIT_BOXES = [shapely.box(WEST, SOUTH, 180, NORTH), shapely.box(-180, SOUTH, EAST - 360, NORTH)]
UNSPLIT_BOX = shapely.box(WEST, SOUTH, EAST - 360, NORTH)
DISTANT_BOX = shapely.box(87, -17.01, 93, -16.99)  # At the same latitude, and outside of the domain of UTM zone 60.


@pytest.mark.parametrize("grid", mark_some_slow(STRADDLING_GRIDS))
@pytest.mark.parametrize(
    ("geometries", "crs"),
    [
        ([*SPLIT_BOXES, DISTANT_BOX], "EPSG:4326"),
        ([shapely.MultiPolygon(SPLIT_BOXES)], "EPSG:4326"),
        ([UNSPLIT_BOX], "EPSG:4326"),
        ([shapely.box(WEST, SOUTH, EAST, NORTH)], "EPSG:4326"),
        ([UNSPLIT_BOX], "EPSG:32701"),
        ([UNSPLIT_BOX, DISTANT_BOX], "EPSG:3857"),
    ],
)
def test_polygons_are_drawn_on_both_sides(tmp_path, grid, geometries, crs):
    longitudes, latitudes = write_image(tmp_path / "image.tif", *grid)
    geometries = [project_geometry(geometry, crs) for geometry in geometries]
    path = write_shapes(tmp_path / "labels.geojson", geometries, crs, code=[1] * len(geometries))
    expected = shapely.contains_xy(shapely.box(WEST, SOUTH, EAST, NORTH), longitudes, latitudes)
    np.testing.assert_equal(codes_of(tmp_path / "image.tif", path, background="2"), [np.where(expected, 1, 2)])


def test_an_unsplit_polygon_keeps_its_hole_and_stays_off_the_rest_of_the_globe(tmp_path):
    longitudes, latitudes = write_image(tmp_path / "images/a.tif", "EPSG:4326", -180, -17, 0.001)
    write_image(tmp_path / "images/b.tif", "EPSG:4326", 0, -17, 0.001)
    write_image(tmp_path / "images/c.tif", "EPSG:4326", 0, 40, 0.001)
    hole = shapely.box(-179.999, -17.005, -179.996, -17)
    polygons = [shapely.Polygon(UNSPLIT_BOX.exterior, [hole.exterior]), shapely.box(-100, 30, 100, 50)]
    path = write_shapes(tmp_path / "labels.gpkg", polygons, "EPSG:4326", code=[1, 3])
    expected = shapely.contains_xy(shapely.box(WEST, SOUTH, EAST, NORTH), longitudes, latitudes)
    expected &= ~shapely.contains_xy(hole, longitudes - 360, latitudes)
    straddling, distant, wide = codes_of(tmp_path / "images", path, background="2")
    np.testing.assert_equal(straddling, np.where(expected, 1, 2))
    assert (distant == 2).all() and (wide == 3).all()


def test_points_and_lines_reach_a_raster_in_longitudes_from_0_to_360(tmp_path):
    image = write(tmp_path / "image.tif", noise(18, 36, 3), crs="EPSG:4326", step=10, origin=(0, 90))
    points = write_shapes(tmp_path / "points.gpkg", shapely.points([(-85, 45), (15, -5)]), "EPSG:4326", code=[1, 2])
    assert np.argwhere(codes_of(image, points)[0] != NONE).tolist() == [[4, 27], [9, 1]]
    lines = [shapely.LineString([(165, 5), (-165, 5)]), shapely.LineString([(-5, 15), (5, 15)])]
    (codes,) = codes_of(image, write_shapes(tmp_path / "lines.gpkg", lines, "EPSG:4326", code=[1, 2]))
    assert np.flatnonzero(codes[8] == 1).tolist() == [16, 17, 18, 19]
    assert np.flatnonzero(codes[7] == 2).tolist() == [0, 35]


@pytest.mark.parametrize(
    "polygon", [shapely.box(-180, -90, 180, -89.3), shapely.Polygon([(x, -89.3) for x in range(-170, 180, 20)])]
)
def test_a_polar_cap_is_drawn_around_the_pole(tmp_path, polygon):
    _, latitudes = write_image(tmp_path / "image.tif", "EPSG:3031", 0, -90, 5000)
    path = write_shapes(tmp_path / "cap.geojson", [polygon], "EPSG:4326", code=[1])
    np.testing.assert_equal(codes_of(tmp_path / "image.tif", path, background="2"), [np.where(latitudes < -89.3, 1, 2)])


@pytest.mark.parametrize(
    "grid", [*mark_some_slow(WIDE_GRIDS), ("EPSG:3031", 0, -90, 5000), ("EPSG:32631", 0, 50, 3000)]
)
@pytest.mark.parametrize("west", [-180, 0])
def test_a_global_mask_is_read_across_its_seam(tmp_path, grid, west):
    longitudes, latitudes = write_image(tmp_path / "images/a.tif", *grid)
    mask = noise(180, 360, 1) % 5 + 1
    write(tmp_path / "masks/a.tif", mask, crs="EPSG:4326", step=1, origin=(west, 90))
    expected = mask[(90 - latitudes).astype(int), ((longitudes - west + 1e-6) % 360).astype(int), 0]
    assert np.sum(codes_of(tmp_path)[0] != expected) <= 1  # A pixel's center may lie on an edge of the mask.


@pytest.mark.parametrize("grid", mark_some_slow(WIDE_GRIDS))
def test_mask_tiles_on_both_sides_label_one_image(tmp_path, grid):
    longitudes, _ = write_image(tmp_path / "image.tif", *grid)
    for code, west in enumerate((179, -180, 20), 1):
        pixels = np.full((10, 10, 1), code, np.uint8)
        write(tmp_path / f"truth/{code}.tif", pixels, crs="EPSG:4326", step=0.1, origin=(west, -16.5))
    np.testing.assert_equal(codes_of(tmp_path / "image.tif", tmp_path / "truth"), [np.where(longitudes < 180, 1, 2)])


@pytest.mark.parametrize("order", [1, -1])
def test_a_mosaic_joins_tiles_on_both_sides(tmp_path, order):
    pixels = noise(8, 16, 3)
    paths = [
        write(tmp_path / "west.tif", pixels[:, :8], crs="EPSG:4326", step=0.125, origin=(179, 0)),
        write(tmp_path / "east.tif", pixels[:, 8:], crs="EPSG:4326", step=0.125, origin=(-180, 0)),
    ]
    mosaic = Mosaic.of([open_raster(path) for path in paths[::order]], lambda _, bands: bands)
    assert mosaic.shape == (8, 16) and mosaic.place.x == 179
    np.testing.assert_equal(mosaic.read(0, 0, 8, 16)[0], pixels)


def test_written_longitudes_are_between_minus_180_and_180():
    assert get_center_coordinates([create_raster("EPSG:4326", 270, 5, 0.001)]).tolist() == [pytest.approx([-90, 5])]
    footprint = get_geographic_footprint(create_raster("EPSG:4326", 270, 5, 0.001))
    assert footprint.bounds == pytest.approx((-90.02, 4.98, -89.98, 5.02))
    for grid in STRADDLING_GRIDS:
        footprint = get_geographic_footprint(create_raster(*grid))
        assert len(footprint.geoms) == 2 and footprint.bounds[::2] == (-180, 180) and footprint.area < 0.002
    cap = get_geographic_footprint(create_raster("EPSG:3031", 0, -90, 5000))
    assert cap.is_valid and cap.contains(shapely.box(-180, -90, 180, -89.1)) and cap.bounds[3] < -88.6
