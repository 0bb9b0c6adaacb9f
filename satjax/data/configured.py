"""Opens a config's training and validation data, and holds out a share where it names none for validation."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from satjax.data import demo
from satjax.data.band_matching import open_alike
from satjax.data.labelling import Labelling
from satjax.data.sampling import CropSampler, ImageSampler
from satjax.data.source import Source
from satjax.data.windows import Jitter, JitterSampler, WindowSampler
from satjax.errors import UserError
from satjax.geo.bands import parse_names
from satjax.geo.common_names import get_common_names
from satjax.geo.conversion import harmonize_rasters
from satjax.geo.files import single_scenes
from satjax.geo.footprints import shared_ground
from satjax.geo.index import load_headers
from satjax.geo.legend import Legend
from satjax.geo.raster import Options, Raster
from satjax.geo.splits import Rules, Tally, divide
from satjax.messages import counted, say

_SMALLEST_USUAL_PIECE = 512
_LEAST_VALID_SHARE = 0.25  # Of an unlabelled window.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens any path by a config's reading keys. `reading` is how a model's training files were read."""

    config: ConfigDict
    reading: dict[str, Any] | None

    def rasters(self, path: str, names: tuple[str, ...] | None) -> tuple[list[Raster], tuple[str, ...]]:
        return open_alike(path, self._options, names, self._default_bands, self.reading)

    def source(self, path: str, crop: int, min_valid: float | None, names: tuple[str, ...] | None) -> Source:
        return Source.open(path, self._options, crop, min_valid, names, self._default_bands, self.reading)

    @property
    def _options(self) -> Options:
        data = self.config.data
        return Options.parse(data.bands, data.gsd, data.nodata, "data.")

    @property
    def _default_bands(self) -> tuple[str, ...]:
        return parse_names(self.config.data.default_bands, "data.default_bands") or ()


def open_sources(
    config: ConfigDict,
    workdir: Path,
    reading: dict[str, Any] | None,
    val_share: float,
    teacher: dict[str, Any] | None,
    class_names: Sequence[str] = (),
) -> tuple[Source, Source | None]:
    """`teacher` describes a model whose classes are to be learned. `class_names` are a resumed classifier's."""
    data, reader = config.data, Reader(config, reading or teacher)
    write_demo = demo.write_chips if config.task == "classify" else demo.write_scenes
    path, val_path = (
        map(str, write_demo(workdir / "synthetic_data")) if data.path is None else (data.path, data.val_path)
    )
    names = parse_names(data.use_bands, "data.use_bands")
    if config.task == "segment":
        train, val = _with_masks(reader, path, val_path, names, val_share, teacher)
    else:
        train, val = reader.source(path, data.crop_size, data.get("min_valid"), names), None
        if val_path is not None:
            val = reader.source(val_path, data.crop_size, data.get("min_valid"), train.names)
            harmonize_rasters([*train.rasters, *val.rasters], train.names)
    if config.task == "classify":
        train, val = _with_classes(reader, train, val, val_share, teacher, class_names)
    if data.get("unlabelled_share") and not data.unlabelled_path:
        raise UserError("data.unlabelled_share is set, but data.unlabelled_path is not. Give the images too.")
    if data.get("grey") and not {"red", "green", "blue"} <= set(get_common_names(train.names)):
        raise UserError(f"data.grey needs red, green and blue, and the bands are {','.join(train.names)}. Set it to 0.")
    return _with_unlabelled(reader, train, val) if data.get("unlabelled_path") else train, val


def _with_classes(
    reader: Reader,
    train: Source,
    val: Source | None,
    val_share: float,
    teacher: dict[str, Any] | None,
    class_names: Sequence[str],
) -> tuple[Source, Source | None]:
    data, model = reader.config.data, reader.config.model
    label_options = (
        (teacher["multi_label"], [class_info["name"] for class_info in teacher["classes"]])
        if teacher
        else (data.multi_label, class_names)
    )
    if data.multi_label not in (None, label_options[0]):
        raise UserError(
            "The student takes one label an image, or several, as its teacher does. Unset data.multi_label."
        )
    train = train.labelled(data.label_column, *label_options).located(model)
    labels = train.labels
    assert labels
    if val:
        val = val.labelled(data.label_column, labels.multi_label, labels.classes).located(model)
    else:
        parts = _held_out(train.rasters, labels.truth, val_share, [None], folders_are_scenes=False)
        train, val = train.among(parts[0], data.crop_size), train.among(parts[1], data.crop_size) if parts[1] else None
    groups = collections.defaultdict(list)
    for number, raster in enumerate(train.rasters if data.balance else ()):
        for label in labels.of[raster.header.path] or [-1]:
            groups[label].append(number)
    scenes = _scenes(train) if data.random_scene else ()
    sampler = ImageSampler(train.rasters, data.crop_size, list(groups.values()), scenes)
    return dataclasses.replace(train, sampler=sampler), val


def _scenes(train: Source) -> list[list[Raster]]:
    paths = [single_scenes(raster.header.path) for raster in train.rasters]
    if not any(paths):
        raise UserError(
            f"data.random_scene is true, but no image of {train.path} is a composite with scenes beside it."
        )
    headers = load_headers(sorted(path for scene_paths in paths for path in scene_paths), ("scenes", train.path))
    headers_by_path, scenes = {header.path: header for header in headers}, []
    for raster, scene_paths in zip(train.rasters, paths, strict=True):
        for header in map(headers_by_path.__getitem__, scene_paths):
            if any(getattr(header, key) != getattr(raster.header, key) for key in ("height", "width", "layout")):
                raise UserError(f"{header.path} differs from its composite in size, bands or type. Remove it.")
        scenes.append(
            [
                dataclasses.replace(raster, header=headers_by_path[path], _kept=None, _verified_status=None)
                for path in scene_paths
            ]
        )
    say(f"Drawing among the composites and their {counted(sum(map(len, scenes)), 'scene')}.")
    return scenes


def _with_unlabelled(reader: Reader, train: Source, val: Source | None) -> Source:
    """The path may hold all images. Those that training or validation has are left out."""
    data, path = reader.config.data, reader.config.data.unlabelled_path
    rasters = reader.rasters(path, train.names)[0]
    harmonize_rasters([*train.rasters, *train.scenes, *(val.rasters if val else ()), *rasters], train.names)
    held_out = set(shared_ground(rasters, val.rasters)[0].tolist()) if val else set()
    scenes = {scene for raster in (val.rasters if val else ()) for scene in single_scenes(raster.header.path)}
    held_out |= {number for number, raster in enumerate(rasters) if raster.header.path in scenes}
    labelled = {raster.header.path for raster in train.rasters} if train.labels else set()
    kept = [raster for n, raster in enumerate(rasters) if n not in held_out and raster.header.path not in labelled]
    if not kept:
        raise UserError(f"Every image of data.unlabelled_path, {path}, is labelled or lies on the validation data.")
    left = f" Left out: {len(held_out):,} that share ground with the validation data." if held_out else ""
    say(f"Unlabelled: {counted(len(kept), 'file')}.{left}")
    if isinstance(train.sampler, JitterSampler):
        unlabelled = Source(path, train.names, CropSampler(kept, train.sampler.window, _LEAST_VALID_SHARE, path))
    else:
        unlabelled = Source(path, train.names, ImageSampler(kept, data.crop_size)).located(reader.config.model)
    return dataclasses.replace(train, unlabelled=unlabelled, unlabelled_share=data.unlabelled_share)


def _with_masks(
    reader: Reader,
    path: str,
    val_path: str | None,
    names: tuple[str, ...] | None,
    val_share: float,
    teacher: dict[str, Any] | None,
) -> tuple[Source, Source | None]:
    data, (train, names) = reader.config.data, reader.rasters(path, names)
    classes, unscored = (demo.CLASS_TABLE, None) if data.path is None else (data.classes, data.unscored)
    if teacher and (data.classes or data.unscored):
        raise UserError("The student learns its teacher's classes. Leave data.classes and data.unscored unset.")
    labelling = Labelling(classes, data.ignore, unscored, data.label_column, data.background)
    sets, val = [(path, train, labelling.layers(path, train, data.labels))], None
    if val_path is not None:
        val = reader.rasters(val_path, names)[0]
        harmonize_rasters([*train, *val], names)
        sets.append((val_path, val, labelling.layers(val_path, val, data.val_labels or data.labels)))
    elif data.val_labels:
        raise UserError("data.val_labels is set, but data.val_path is not. Give the validation images too.")
    masks = labelling.masks(sets, Legend.from_description(teacher) if teacher else None)
    window = min(data.crop_size, max(max(raster.header.height, raster.header.width) for raster in train))
    train, val = masks.labelled(train, path), val and masks.labelled(val, str(val_path))
    if (masks.tally(train).sum(0) > 0).sum() < 2:
        raise UserError(f"The labels of {path} hold only one of the classes. Check data.classes and data.ignore.")
    if val is None:
        train, val = _held_out(
            train, masks.tally, val_share, dict.fromkeys([max(window, _SMALLEST_USUAL_PIECE), window])
        )
    jitter = Jitter(data.min_scale, data.max_scale, data.max_class_share)
    return (
        Source(path, names, JitterSampler(train, masks, window, jitter), masks=masks),
        Source(val_path or path, names, WindowSampler(val, masks, window), masks=masks) if val else None,
    )


def _held_out(
    rasters: list[Raster], tally: Tally, share: float, tiles: Iterable[int | None], folders_are_scenes: bool = True
) -> tuple[list[Raster], list[Raster] | None]:
    """With little data it cuts finer, and then does without a buffer. The run's seed plays no part, so runs compare."""
    if not share:
        return rasters, None
    classes = tally(rasters).any(0)
    for tile, buffer in ((tile, buffer) for buffer in (None, 0) for tile in tiles):
        splits = divide(rasters, tally, Rules((1 - share, share), tile, None, buffer, folders_are_scenes))
        if splits and tally(splits.parts[0]).any(0).sum() >= min(classes.sum(), 2):
            (train, val), whole = splits.parts, tally(rasters).sum()
            lost = 1 - tally([*train, *val]).sum() / whole
            say(
                f"Without data.val_path, {counted(len(val), 'tile')} with {tally(val).sum() / whole:.0%} of the labels "
                f"{'is' if len(val) == 1 else 'are'} held out, {splits}."
                + (f" The buffer takes {lost:.0%}." if lost >= 0.005 else "")
                + " data.val_share sets the share."
            )
            return train, val
    say("There is too little data to hold any out.")
    return rasters, None
