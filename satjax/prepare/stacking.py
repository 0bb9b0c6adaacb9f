"""Computes a stack square by square, so that memory is bounded and a stopped run goes on."""

import dataclasses
import functools
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import shapely

from satjax import storage
from satjax.errors import UserError
from satjax.geo import cog
from satjax.geo.lidar import Lidar
from satjax.geo.places import Box
from satjax.geo.warping import Warped
from satjax.messages import counted, progress
from satjax.prepare.elevation_models import ElevationModels
from satjax.prepare.encoding import NOISE_METRES, StackEncoding
from satjax.prepare.grid import Grid
from satjax.threads import ahead

TILE_TAG_VALUE = "stack"  # Under `cog.JOB_TAG`, it marks the tiles that --overwrite may replace.
_UNIT_SIDE, _UNIT_METRES, _PREVIEW_SIDE = 1024, 2048, 900
_COUNTS = "valid_pixels", "gap_pixels", "uncovered_pixels", "clipped_pixels", "below_pixels", "above_pixels"


def preview_of(path: Path) -> Path:
    """Not a raster, so that a folder that holds it can still be trained on."""
    return path.with_name(f"{path.name}.html")


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() in cog.SUFFIXES


def list_output_paths(path: Path) -> list[Path]:
    return [*(cog.list_raster_files(path) if is_single_file(path) else [path]), preview_of(path)]


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """A grid, and the inputs on it."""

    name: str  # Empty for a stack's only scene.
    grid: Grid
    imagery: list[Warped]
    surface: Lidar | ElevationModels | None

    def list_boxes(self, size_multiple: int) -> list[Box]:
        """Returns the squares that the first input reaches, without visiting the empty ones between its files."""
        _, height, width = self.grid
        max_size = min(_UNIT_SIDE, _UNIT_METRES / self.grid.gsd) if isinstance(self.surface, Lidar) else _UNIT_SIDE
        size = size_multiple * max(int(max_size) // size_multiple, 1)
        source = self.imagery[0] if self.imagery else self.surface
        assert source
        bounds = shapely.bounds(source.outlines if isinstance(source, Warped) else source.boxes)
        corners: set[tuple[int, int]] = set()
        for left, top, right, bottom in bounds.clip(0, (width - 1, height - 1) * 2).astype(int).tolist():
            corners.update(
                itertools.product(range(top - top % size, bottom + 1, size), range(left - left % size, right + 1, size))
            )
        boxes = ((top, left, min(size, height - top), min(size, width - left)) for top, left in sorted(corners))
        return list(filter(source.reaches, boxes))


class _Square(NamedTuple):
    scene: Scene
    box: Box


@dataclasses.dataclass(frozen=True)
class Stacking:
    path: Path
    scenes: list[Scene]
    encoding: StackEncoding
    tile: int
    mask_gaps: bool
    allow_low_surface: bool

    @functools.cached_property
    def _largest_scene(self) -> Scene:
        return max(self.scenes, key=lambda scene: scene.grid.height * scene.grid.width)

    @property
    def _thinning(self) -> int:
        return -(-max(self._largest_scene.grid[1:]) // _PREVIEW_SIDE)

    def run(self, identity: str, threads: int, skipped: dict[str, str], overwrite: bool) -> dict[str, Any]:
        from satjax.report.stacks import write_preview

        size_multiple = 16 if is_single_file(self.path) else self.tile
        squares = [_Square(scene, box) for scene in self.scenes for box in scene.list_boxes(size_multiple)]
        with cog.resumable(self.path, identity) as store:
            self._compute_squares(store, squares, threads)
            preview, result = self._summary(store, squares, skipped)
            if not result["valid_pixels"]:
                cause = next((f" {file}: {reason}" for file, reason in result["skipped"].items()), "")
                raise UserError(f"No pixel has all of its bands, so nothing was written.{cause}")
            if result.pop("below_pixels") > result.pop("above_pixels") and not self.allow_low_surface:
                raise UserError(
                    "The surface lies mostly below the terrain. Check --dsm and --dtm, and their units and datums. "
                    "If they are right, give --dsm-offset=0."
                )
            layer = self._create_layer(result["dtype"])
            if not is_single_file(self.path):
                result["tiles"] = len(list((store.folder / "tiles").glob("*.tif")))
                if layer.dtype != self.encoding.min_dtype:
                    jobs = ahead(functools.partial(self._widen_tiles, store, layer), squares, threads)
                    list(progress(jobs, total=len(squares), desc=f"Widening to {layer.dtype}", delay=2))
            with storage.publish_outputs(list_output_paths(self.path), overwrite) as staging_directory:
                preview_path = staging_directory / preview_of(self.path).name
                write_preview(preview_path, preview, layer, summary_lines(result), result["skipped"])
                if is_single_file(self.path):
                    place, height, width = self.scenes[0].grid
                    profile = {"height": height, "width": width, "crs": place.crs, "transform": place.grid}
                    store.write_cogs(staging_directory, [layer], profile, threads)
                else:
                    shutil.rmtree(store.folder / "notes")  # They would vouch for tiles that have left.
                    (store.folder / "tiles").rename(staging_directory / self.path.name)
        return result

    def _compute_squares(self, store: cog.Store, squares: list[_Square], thread_count: int) -> None:
        for name in ("notes", "tiles"):
            (store.folder / name).mkdir(exist_ok=True)
            storage.remove_partial_files(store.folder / name)
        pending_squares = [square for square in squares if not self._note(store, square).exists()]
        for scene, scene_squares in itertools.groupby(pending_squares, lambda square: square.scene):
            if isinstance(scene.surface, Lidar):
                boxes = filter(scene.surface.reaches, (square.box for square in scene_squares))
                scene.surface.plan(boxes, store.folder / f"points_{scene.name}")
        jobs = ahead(lambda square: self._unit(store, square), pending_squares, thread_count)
        list(progress(jobs, total=len(pending_squares), desc="Stacking", unit=" squares", delay=2))

    def _create_layer(self, dtype: str) -> cog.Layer:
        nodata = np.nan if np.dtype(dtype).kind == "f" else None
        tags = None if is_single_file(self.path) else {cog.JOB_TAG: TILE_TAG_VALUE}
        return cog.Layer(self.path, dtype, nodata, self.encoding.get_bands(dtype), tags=tags, overviews="average")

    def _note(self, store: cog.Store, square: _Square) -> Path:
        """It is written last, and so marks the square as done."""
        return store.folder / "notes" / f"{square.scene.name}_{square.box[0]}_{square.box[1]}.npz"

    def _unit(self, store: cog.Store, square: _Square) -> None:
        """Stores `square` in the narrowest dtype that holds it. The stack's dtype is known only after the last one."""
        scene, box = square
        top, left, height, width = box
        valid = np.ones((height, width), bool)
        planes: list[np.ndarray] = []
        for warped in scene.imagery:
            image, is_valid = warped.read(box) or (np.zeros((height, width, len(warped.is_categorical))), np.False_)
            valid &= is_valid
            planes.extend(np.moveaxis(image, -1, 0))
        facts: dict[str, Any] = {"skipped": {}, "highest": 0.0, "stored_range": [0, 0], **dict.fromkeys(_COUNTS, 0)}
        if scene.surface:
            stored_heights, valid, height_facts = self._read_heights(scene.surface, box, valid)
            planes.append(stored_heights)
            facts |= height_facts
        layer = self._create_layer(self.encoding.select_dtype(*facts["stored_range"]))
        pixels = np.zeros((len(planes), height, width), layer.dtype)
        for band_pixels, plane in zip(pixels, planes, strict=True):
            values = np.where(valid, plane, 0)
            band_pixels[...] = values.round() if values.dtype.kind == "f" != pixels.dtype.kind else values
        block = cog.with_validity(pixels, valid, layer)
        if not is_single_file(self.path):
            for tile_path, row, column in self._list_tiles(store, square):
                window = np.s_[..., row : row + self.tile, column : column + self.tile]
                if valid[window].any():
                    tile_place = scene.grid.place.shifted(top + row, left + column)
                    cog.write_tile(layer._replace(path=tile_path), block[window], tile_place)
        elif valid.any():
            store.keep(f"{top}_{left}", [cog.Block(top, left, [block])])
        thinned = np.s_[..., -top % self._thinning :: self._thinning, -left % self._thinning :: self._thinning]
        preview = np.where(valid[thinned], pixels[thinned], np.nan) if scene is self._largest_scene else np.zeros(0)
        with storage.atomic(self._note(store, square)) as partial:
            facts["valid_pixels"] = int(valid.sum())
            np.savez(partial, preview=preview.astype(np.float32), facts=json.dumps(facts))

    def _read_heights(
        self, surface: Lidar | ElevationModels, box: Box, image_valid: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns the stored heights in `box`, where both they and the imagery are valid, and their statistics."""
        if not surface.reaches(box):
            return np.zeros(box[2:]), np.zeros(box[2:], bool), {"uncovered_pixels": int(image_valid.sum())}
        heights = surface.read(box)
        valid = image_valid & np.isfinite(heights.metres) & ~(heights.gaps & self.mask_gaps)
        metres = np.where(valid, heights.metres, 0)
        stored_heights, clipped_count = self.encoding.encode_heights(metres)
        statistics = {
            "skipped": heights.skipped,
            "highest": float(metres.max()),
            "stored_range": [float(stored_heights.min()), float(stored_heights.max())],
            "gap_pixels": int((heights.gaps & valid).sum()),
            "uncovered_pixels": int((image_valid & ~valid).sum()),
            "clipped_pixels": clipped_count,
            "below_pixels": int((metres < -NOISE_METRES).sum()),
            "above_pixels": int((metres > NOISE_METRES).sum()),
        }
        return stored_heights, valid, statistics

    def _list_tiles(self, store: cog.Store, square: _Square) -> Iterator[tuple[Path, int, int]]:
        """Yields the path of each tile, with its first row and column within `square`."""
        scene, (top, left, height, width) = square
        for row, column in itertools.product(range(0, height, self.tile), range(0, width, self.tile)):
            stem = f"tile_{(top + row) // self.tile:04}_{(left + column) // self.tile:04}"
            if scene.name:
                stem = scene.name if max(scene.grid[1:]) <= self.tile else f"{scene.name}_{stem}"
            yield store.folder / "tiles" / f"{stem}.tif", row, column

    def _widen_tiles(self, store: cog.Store, layer: cog.Layer, square: _Square) -> None:
        """Rewrites those tiles of `square` that were stored in a narrower dtype than that of `layer`."""
        for tile_path, row, column in self._list_tiles(store, square):
            if not tile_path.exists():
                continue
            with rasterio.open(tile_path) as dataset:
                if dataset.dtypes[0] == layer.dtype:
                    continue
                block = cog.with_validity(dataset.read(out_dtype=layer.dtype), dataset.read_masks(1) > 0, layer)
            tile_place = square.scene.grid.place.shifted(square.box[0] + row, square.box[1] + column)
            cog.write_tile(layer._replace(path=tile_path), block, tile_place)

    def _summary(
        self, store: cog.Store, squares: list[_Square], skipped: dict[str, str]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        step, grid, notes = self._thinning, self._largest_scene.grid, []
        names = [band.name for band in self.encoding.get_bands(self.encoding.min_dtype)]
        preview = np.full((len(names), -(-grid.height // step), -(-grid.width // step)), np.nan, np.float32)
        for square in squares:
            with np.load(self._note(store, square)) as note:
                notes.append(json.loads(str(note["facts"])))
                if square.scene is self._largest_scene:
                    part, top, left = note["preview"], -(-square.box[0] // step), -(-square.box[1] // step)
                    preview[:, top : top + part.shape[1], left : left + part.shape[2]] = part
        stored_limits = [0, *(limit for note in notes for limit in note["stored_range"])]
        return preview, {
            "path": str(self.path),
            "preview": str(preview_of(self.path)),
            "bands": names,
            "dtype": self.encoding.select_dtype(min(stored_limits), max(stored_limits)),
            "height": grid.height,
            "width": grid.width,
            "gsd": grid.gsd,
            "scenes": len(self.scenes),
            "total_pixels": sum(scene.grid.height * scene.grid.width for scene in self.scenes),
            **{key: sum(note[key] for note in notes) for key in _COUNTS},
            "highest": max((note["highest"] for note in notes), default=0) if self.encoding.height_format else None,
            "skipped": dict(
                sorted((skipped | {file: why for note in notes for file, why in note["skipped"].items()}).items())
            ),
        }


def summary_lines(result: dict[str, Any]) -> list[str]:
    gsd = result["gsd"]
    prefix = f"{counted(result['scenes'], 'scene')} of up to " if result["scenes"] > 1 else ""
    lines = [
        f"{prefix}{result['width']:,} x {result['height']:,} pixels of {gsd:.3g} m, {result['dtype']} "
        f"{','.join(result['bands'])}; {result['valid_pixels']:,} valid "
        f"({result['valid_pixels'] / result['total_pixels']:.1%})."
    ]
    if result["highest"] is not None:
        lines.append(f"The highest point is {result['highest']:.1f} m above the ground.")
    remarks = {
        "gap_pixels": "have no returns: they lie on water, or in small voids that were filled from their rim",
        "uncovered_pixels": "have no known height, and are masked",
        "clipped_pixels": "were clipped to the range of --heights steps, 0 to 51 m",
    }
    return lines + [
        f"{result[key]:,} pixels ({result[key] * gsd**2:,.0f} m²) {text}."
        for key, text in remarks.items()
        if result[key]
    ]
