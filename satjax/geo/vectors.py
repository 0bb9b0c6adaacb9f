"""Polygons, lines and points with a class each, drawn on the grid of an image."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import rasterio.features
import rasterio.warp
import shapely
from rasterio.windows import Window

from satjax.errors import UserError
from satjax.geo.class_tables import parse_key
from satjax.geo.dataset_paths import get_file_version
from satjax.geo.header import Header
from satjax.geo.longitudes import (
    MIN_CROSSING_FRACTION,
    clip_with_wrap,
    get_compact_offsets,
    get_x_period,
    list_wrap_offsets,
    unwrap_geometries,
)
from satjax.geo.mask_layers import Patch, Value
from satjax.geo.places import Place, differ, is_geographic, projected
from satjax.geo.vector_files import VectorLayer, list_vector_files, parse_vector_source
from satjax.messages import counted, say

_ONLY_CLASS = "feature"
# A longer edge is divided before it is reprojected, since it is straight only in the CRS of its file.
_MAX_EDGE_METRES = 1000
_METRES_PER_DEGREE = 111_320


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The features of one file that lie on some images, in those images' CRS."""

    path: str
    identity: object
    files: list[str]
    tree: shapely.STRtree  # The largest come first, so that smaller ones are drawn over them.
    numbers: np.ndarray  # Each feature's place in `values`.
    values: list[Value | None]  # The first is for ground without a feature.

    def touches(self, image: Header) -> bool:
        assert image.place
        return bool(self.tree.query(_outline(image.place, image.height, image.width), "intersects").size)

    def read(self, image: Header, window: Window) -> Patch:
        assert image.place
        place, shape = image.place.shifted(window.row_off, window.col_off), (window.height, window.width)
        outline = _outline(place.shifted(-2, -2), shape[0] + 4, shape[1] + 4)
        found = np.sort(self.tree.query(outline))
        # A whole forest's outline would otherwise be copied for each window.
        clipped = shapely.clip_by_rect(self.tree.geometries[found], *outline.bounds)
        drawn = [pair for pair in zip(clipped, self.numbers[found].tolist(), strict=True) if not pair[0].is_empty]
        if not drawn:
            return Patch(shape, self.values[:1], np.zeros(1, int), np.array([shape[0] * shape[1]]))
        patch, distinct = Patch.of(rasterio.features.rasterize(drawn, shape, transform=place.grid, dtype="int32"))
        return patch._replace(values=[self.values[number] for number in distinct])


def shapes_by_image(
    pairs: Sequence[tuple[Header, str]], column: str | None, background: str | None, prefix: str
) -> dict[str, Shapes]:
    """Each pair is an image and a file, or FILE:LAYER. With a `background`, images without a feature count too."""
    images_by_source = collections.defaultdict(list)
    for image, source in pairs:
        if image.control_grid:
            raise UserError(
                f"{image.path} has only control points or RPCs, which do not locate each pixel, so {source} cannot "
                "be drawn on it. Rectify the image with gdalwarp, or use masks on its own pixels."
            )
        if not image.place:
            raise UserError(f"{image.path} has no georeferencing, so {source} cannot be drawn on it. Use masks.")
        images_by_source[source].append(image)
    reader = _ShapeReader(column, background, prefix)
    shapes_by_path: dict[str, Shapes] = {}
    for source, images in images_by_source.items():
        shapes_by_path |= reader.read_source(source, images)
    touched_paths = {image.path for image, _ in pairs if shapes_by_path[image.path].touches(image)}
    if not touched_paths:
        raise _create_no_overlap_error(*pairs[0])
    for note in reader.notes.values():
        say(note)
    if background and (untouched_count := len(shapes_by_path) - len(touched_paths)):
        say(f"{counted(untouched_count, 'image')} without any feature will count as all {background}.")
    return {path: shapes for path, shapes in shapes_by_path.items() if background or path in touched_paths}


@dataclasses.dataclass(frozen=True)
class _ShapeReader:
    column: str | None
    background: str | None
    prefix: str
    notes: dict[str, str] = dataclasses.field(default_factory=dict)  # One of each kind, for any number of files.

    def read_source(self, source: str, images: list[Header]) -> dict[str, Shapes]:
        """Returns the features of `source` for each of `images`, by the image's path."""
        path, layer_name = parse_vector_source(source)
        files = list_vector_files(path)
        version = get_file_version(path, files[1:])  # Before reading, so that an edit in between is noticed later.
        layer = VectorLayer.open(path, layer_name)
        # GeoJSON without a CRS reads as degrees, whatever its numbers are.
        if is_geographic(layer.crs) and layer.bounds is not None and np.abs(layer.bounds).max() > 361:
            layer = dataclasses.replace(layer, crs="")
        outlines_by_crs: dict[str, dict[str, shapely.Polygon]] = collections.defaultdict(dict)
        for image in images:
            assert image.place
            outlines_by_crs[image.place.crs][image.path] = _outline(image.place, image.height, image.width)
            if not (layer.crs and image.place.crs):
                path_without_crs = image.path if layer.crs else path
                self.notes["crs"] = f"{path_without_crs} has no usable CRS. Both are taken to have the same."
        shapes_by_path: dict[str, Shapes] = {}
        # A VRT may be a piece of the image that `source` labels, and so lie beside all features.
        is_pairing_valid = layer.bounds is None or any(image.path.lower().endswith(".vrt") for image in images)
        for crs, outlines in outlines_by_crs.items():
            image_bounds = shapely.bounds(list(outlines.values()))
            search_bounds = _get_search_bounds(layer, crs, image_bounds)
            is_pairing_valid |= bool(_list_query_boxes(layer, crs, search_bounds))
            title, geometries, value_indices, values = self._read_features(layer, crs, image_bounds, search_bounds)
            identity = files, version, layer.name, title, self.background
            shapes = Shapes(source, identity, files, shapely.STRtree(geometries), value_indices, values)
            shapes_by_path |= dict.fromkeys(outlines, shapes)
        if not is_pairing_valid:
            raise _create_no_overlap_error(images[0], source)
        return shapes_by_path

    def _read_features(
        self, layer: VectorLayer, crs: str, image_bounds: np.ndarray, search_bounds: np.ndarray
    ) -> tuple[str | None, np.ndarray, np.ndarray, list[Value | None]]:
        """Returns the class column's title, the geometries in `crs` and in drawing order, and their values."""
        value_indices: dict[Value | None, int] = {_value(self.background): 0}
        boxes = _list_query_boxes(layer, crs, search_bounds)
        if not boxes:
            return None, np.empty(0, object), np.empty(0, int), list(value_indices)
        features = layer.read_features(boxes, self.column, self.prefix)
        layer_period = get_x_period(layer.crs or crs)
        geometries = _repair_geometries(unwrap_geometries(features.geometries, layer_period))
        areas = np.nan_to_num(shapely.area(geometries))
        geometries, feature_indices = clip_with_wrap(geometries, search_bounds, layer_period)
        if differ(layer.crs, crs):
            geometries = _reproject_geometries(geometries, layer.crs, crs)
        if period := get_x_period(crs or layer.crs):
            geometries, indices = clip_with_wrap(geometries, _get_padded_bounds(image_bounds), period)
            feature_indices = feature_indices[indices]
        order = np.argsort(-areas[feature_indices], kind="stable")
        feature_indices = feature_indices[order].tolist()
        if features.column:
            self.notes[features.column] = f"Classes are in the column {features.column} of {layer.path}."
        cells = [features.cells[index] if features.column else _ONLY_CLASS for index in feature_indices]
        indices_by_cell = {}
        for cell, feature_index in dict(zip(cells, feature_indices, strict=True)).items():
            if not (value := _value(cell)):
                raise UserError(
                    f"In {layer.path}, feature {features.ids[feature_index]} has {cell!r} as its {features.column}. "
                    "Give it a class, or remove it."
                )
            indices_by_cell[cell] = value_indices.setdefault(value, len(value_indices))
        geometry_values = np.array([indices_by_cell[cell] for cell in cells], int)
        return features.column, _repair_geometries(geometries[order]), geometry_values, list(value_indices)


def _get_search_bounds(layer: VectorLayer, crs: str, image_bounds: np.ndarray) -> np.ndarray:
    """Returns a box in the CRS of `layer`, with continuous x, around all `image_bounds` [images, 4] in `crs`."""
    image_period = get_x_period(crs or layer.crs)
    layer_period = get_x_period(layer.crs or crs)
    offsets = get_compact_offsets(image_bounds[:, ::2].mean(1), image_period)
    compact_bounds = image_bounds + offsets[:, None] * [1, 0, 1, 0]
    bounds = np.concatenate([compact_bounds[:, :2].min(0), compact_bounds[:, 2:].max(0)])
    if differ(layer.crs, crs):
        bounds = _transform_bounds(bounds, crs, layer)
    bounds = _get_padded_bounds(bounds[None])
    if layer_period:  # A wider box would yield some ground twice.
        bounds[2] = min(bounds[2], bounds[0] + layer_period)
    if is_geographic(layer.crs or crs):
        bounds[1::2] = bounds[1::2].clip(-layer_period / 4, layer_period / 4)
    return bounds


def _transform_bounds(bounds: np.ndarray, crs: str, layer: VectorLayer) -> np.ndarray:
    """Returns a box in the CRS of `layer`, with continuous x, around `bounds` in `crs`."""
    layer_period = get_x_period(layer.crs)
    if 0 < get_x_period(crs) < 8 * (bounds[2] - bounds[0]) and layer.bounds is not None:
        # A box over 45 degrees wide may not be convertible, and would exclude little.
        return np.array([-0.5, -1, 0.5, 1]) * layer_period if layer_period else layer.bounds + np.array([-1, -1, 1, 1])
    if not layer_period:
        return np.array(rasterio.warp.transform_bounds(crs, layer.crs, *bounds))
    # GDAL allows for the antimeridian and the poles only in a geographic CRS.
    geographic_crs = layer.crs if is_geographic(layer.crs) else "EPSG:4326"
    full_turn = get_x_period(geographic_crs)
    west, south, east, north = rasterio.warp.transform_bounds(crs, geographic_crs, *bounds)
    width = layer_period * ((east - west) / full_turn % 1 or 1)
    (left, _), (bottom, top) = projected(np.array([west, west]), np.array([south, north]), geographic_crs, layer.crs)
    return np.array([left, bottom, left + width, top])


def _list_query_boxes(layer: VectorLayer, crs: str, search_bounds: np.ndarray) -> list[np.ndarray]:
    """Returns boxes in the stored coordinates of `layer` that select all features within `search_bounds`."""
    if layer.bounds is None or not np.isfinite(search_bounds).all():
        return []
    period = get_x_period(layer.crs or crs)
    offsets = list_wrap_offsets(search_bounds[::2], layer.bounds[::2], period)
    boxes = [search_bounds + np.array([offset, 0, offset, 0]) for offset in offsets]
    boxes = [box for box in boxes if shapely.box(*box).envelope.intersects(shapely.box(*layer.bounds).envelope)]
    left, bottom, right, top = layer.bounds
    if 0 < MIN_CROSSING_FRACTION * period <= right - left:
        # GDAL reads an edge across the antimeridian as going around the globe, and thus through the layer's center.
        center_x = (left + right) / 2
        boxes.append(np.array([center_x, bottom - 1, center_x + 1e-9 * period, top + 1]))
    return boxes


def _get_padded_bounds(boxes: np.ndarray) -> np.ndarray:
    """Returns the box around `boxes` [count, 4], with a margin of 1%."""
    minimum = boxes[:, :2].min(0)
    maximum = boxes[:, 2:].max(0)
    margin = (maximum - minimum) / 100
    return np.concatenate([minimum - margin, maximum + margin])


def _reproject_geometries(geometries: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    parsed_crs = rasterio.CRS.from_user_input(source_crs)
    metres_per_unit = _METRES_PER_DEGREE if parsed_crs.is_geographic else parsed_crs.units_factor[1]
    max_edge_length = _MAX_EDGE_METRES / metres_per_unit
    geometries = geometries.copy()
    is_long = shapely.length(geometries) > max_edge_length
    geometries[is_long] = shapely.segmentize(geometries[is_long], max_edge_length)
    geometries = shapely.transform(
        geometries, lambda xy: np.stack(projected(xy[:, 0], xy[:, 1], source_crs, target_crs), 1)
    )
    return _repair_geometries(unwrap_geometries(geometries, get_x_period(target_crs)))


def _repair_geometries(geometries: np.ndarray) -> np.ndarray:
    repaired = geometries.copy()
    is_invalid = ~shapely.is_valid(geometries)
    repaired[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure", keep_collapsed=False)
    return repaired


def _create_no_overlap_error(image: Header, source: str) -> UserError:
    return UserError(
        f"No feature of {source} lies on {image.path}, or on any other image that it labels. Check the CRS of both."
    )


def _value(cell: object) -> Value | None:
    """None for an empty cell, or a measurement."""
    text = "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell).strip()
    key = parse_key(text)
    return (
        Value(code=key) if isinstance(key, int) else Value(name=text) if text and not isinstance(cell, float) else None
    )


def _outline(place: Place, height: int, width: int) -> shapely.Polygon:
    return shapely.Polygon([place.grid @ corner for corner in ((0, 0), (width, 0), (width, height), (0, height))])
