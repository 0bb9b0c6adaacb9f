"""Finds the pixel labels of a set of images, in whatever form the user has them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from satjax.data import deepsat, records
from satjax.errors import UserError
from satjax.geo import labels
from satjax.geo.class_tables import listed, read_table
from satjax.geo.classes import Labels, read_directory_classes
from satjax.geo.file_kinds import check_local_path, is_list, is_vector, located
from satjax.geo.files import find_mask_files
from satjax.geo.footprints import shared_ground
from satjax.geo.header import Header
from satjax.geo.index import load_headers
from satjax.geo.label_lists import has_label_column, listed_labels
from satjax.geo.legend import Legend, interpret
from satjax.geo.mask_layers import Layer, MaskFile
from satjax.geo.masks import Masks, Survey
from satjax.geo.places import Place, differ
from satjax.geo.raster import Options, Raster, apply_options
from satjax.messages import counted, say

Layers = dict[str, list[Layer]]  # By the image's path.


@dataclasses.dataclass(frozen=True)
class Labelling:
    """What the user says of their labels. `prefix` is how the options are spelt in messages."""

    classes: object = None
    ignore: object = None
    unscored: object = None
    column: str | None = None
    background: str | None = None
    prefix: str = "data."

    def layers(self, path: str, rasters: Sequence[Raster], where: str | None) -> Layers:
        """Those of the images at `path`: in `where`, or else beside them. Empty if none are found beside them."""
        images = {raster.header.path: raster.header for raster in rasters}
        check_local_path(where or "")
        if where is None and deepsat.names_deepsat(path):
            return {}
        if where is None and records.names_records(path):
            return {image: [layer] for image, layer in records.open_masks(path).items()}
        if where is None:
            files = labels.masks_beside(path, list(images), all(own.place for own in images.values()), self.column)
        elif is_vector(where):
            files = dict.fromkeys(images, str(Path(where).expanduser()))
        elif not (files := labels.masks_by_name(list(images), find_mask_files(where, images))):
            return self._by_ground(rasters, where)
        layers: Layers = {}
        if vectors := [(images[image], file) for image, file in files.items() if is_vector(file)]:
            from satjax.geo.vectors import shapes_by_image  # It loads a GDAL of its own.

            found = shapes_by_image(vectors, self.column, self.background, self.prefix)
            layers |= {image: [shapes] for image, shapes in found.items()}
        masks = {image: file for image, file in files.items() if not is_vector(file)}
        headers = load_headers(sorted(set(masks.values())), ("masks", located(path), where))
        by_path = {header.path: MaskFile(header) for header in headers}
        check_pairs([(images[image], by_path[file]) for image, file in masks.items()])
        return layers | {image: [by_path[file]] for image, file in masks.items()}

    def masks(self, sets: Sequence[tuple[str, Sequence[Raster], Layers]], model: Legend | None = None) -> Masks:
        """One legend for all the sets, each of which is a path with its rasters and their layers."""
        for path, rasters, layers in sets:
            if not layers:
                raise UserError(
                    f"Found no masks for {path}. Keep them in a folder such as masks, beside the images' folder and "
                    f"under the same names; or list image and mask in a CSV; or give {self.prefix}labels."
                )
            if bare := [raster.header.path for raster in rasters if raster.header.path not in layers]:
                say(f"No labels for {counted(len(bare), 'image')} of {len(rasters):,}, such as {bare[0]}.")
        joined = {image: own for *_, layers in sets for image, own in layers.items()}
        unplaced = [{own[0].path for own in layers.values() if _is_unplaced(own[0])} for *_, layers in sets]
        if twice := set.intersection(*unplaced) if len(sets) > 1 else None:
            raise UserError(
                f"{min(twice)} would label images of both {sets[0][0]} and {sets[1][0]}. Set data.val_labels."
            )
        packed = records.read_description(sets[0][0]) if records.names_records(sets[0][0]) else {}
        has_polygons = any(is_vector(image_layers[0].path) for image_layers in joined.values())
        if self.background not in (None, "", packed.get("background")) and not model and not has_polygons:
            raise UserError(
                f"{self.prefix}background is for polygons. For masks, name its code in data.classes. "
                "For packed polygons, pack them again with --background."
            )
        survey = Survey(joined, [(str(located(path)), min(layers.items())[1][0].path) for path, _, layers in sets])
        key = f"{self.prefix}classes"
        table = model or (None if self.classes is None else Legend.of(read_table(self.classes, key), key))
        if not table and packed.get("legend"):
            table = Legend.from_description(packed["legend"])
        ignore = packed.get("ignore") if self.ignore is None and not model else self.ignore
        seen = survey.seen([raster for _, rasters, _ in sets for raster in rasters])
        legend, numbers = interpret(seen, table, ignore, self.prefix, fixed=bool(model))
        if names := [name for name in listed(self.unscored) if name.lower() != "none"]:
            unscored = (legend.names[legend.number(name, f"{self.prefix}unscored")] for name in names)
            legend = dataclasses.replace(legend, unscored=tuple(unscored))
        return Masks(survey, legend, numbers)

    def _by_ground(self, rasters: Sequence[Raster], where: str) -> Layers:
        headers = load_headers(find_mask_files(where, {r.header.path for r in rasters}), ("masks", located(where)))
        if len(rasters) == len(headers) == 1:
            check_pairs([(rasters[0].header, MaskFile(headers[0]))])
            return {rasters[0].header.path: [MaskFile(headers[0])]}
        layers: Layers = {}
        masks = list(map(MaskFile, headers))
        for image, mask in sorted(shared_ground(rasters, _as_rasters(headers)).T.tolist()):
            layers.setdefault(rasters[image].header.path, []).append(masks[mask])
        if not layers:
            raise UserError(
                f"No mask in {where} has the name of an image, such as {rasters[0].header.path}, or lies on one. "
                "Give a CSV list of image and mask."
            )
        return layers


def read_image_labels(path: str, column: str | None, multi_label: bool) -> Labels | None:
    """Return the classes that a list or DeepSat gives whole images. With `multi_label`, rows may repeat an image."""
    if deepsat.names_deepsat(path):
        names_by_image = deepsat.read_classes(path)
    else:
        names_by_image = listed_labels(located(path), column, multi_label, ()) if is_list(located(path)) else {}
    return Labels.number(path, names_by_image, True) if names_by_image else None


def read_labels_beside_masks(path: str) -> Labels | None:
    """Return the classes in a list that also has masks. Only a title marks them, as other columns are metadata."""
    has_labels = is_list(located(path)) and has_label_column(located(path))
    return read_image_labels(path, None, multi_label=True) if has_labels else None


def read_directory_labels(path: str, rasters: Sequence[Raster]) -> Labels | None:
    """Return the classes that a classifier would take from the directories, or None if it would refuse them."""
    try:
        return Labels.number(path, read_directory_classes(path, [raster.header.path for raster in rasters]), False)
    except UserError:
        return None


def _is_unplaced(layer: Layer) -> bool:
    return isinstance(layer, MaskFile) and not layer.header.place


def _as_rasters(headers: list[Header]) -> list[Raster]:
    return apply_options(headers, Options())


def check_pairs(pairs: list[tuple[Header, MaskFile]]) -> None:
    for image, mask in pairs:
        mask.check_fits(image)
    if apart := [(image, mask.header) for image, mask in pairs if _lie_otherwise(image.place, mask.header.place)]:
        meeting = shared_ground(_as_rasters([pair[0] for pair in apart]), _as_rasters([pair[1] for pair in apart]))
        # One mask may serve many images, and need not cover them all.
        met = {apart[first][1].path for first, second in meeting.T.tolist() if first == second}
        if stray := next(((image, mask) for image, mask in apart if mask.path not in met), None):
            raise UserError(f"{stray[1].path} does not lie on {stray[0].path}. Check the georeferencing of both.")


def _lie_otherwise(one: Place | None, other: Place | None) -> bool:
    return bool(one and other and (one[1:] != other[1:] or differ(one.crs, other.crs)))
