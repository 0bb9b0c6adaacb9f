"""A run's training and validation data, opened from its config."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from satjax import storage
from satjax.data.configured import open_sources
from satjax.data.file_states import FileState, compare_files, list_source_files
from satjax.data.ranges import check_range
from satjax.data.source import Source, refuse_shared_files
from satjax.data.types import Band, Ground
from satjax.errors import UserError
from satjax.geo.common_names import match_names
from satjax.geo.footprints import shared_ground
from satjax.geo.raster import Raster
from satjax.messages import counted, say

_USUAL_VAL_SHARE = 0.1
_FILE_STATES = "data_files.json"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`bands` and `ground` are what the model reads the data by. They may come with its initial weights."""

    train: Source
    val: Source | None
    measured: list[Band]
    bands: list[Band]
    ground: Ground
    synthetic: bool
    initial_weights: dict[str, Any] | None = None  # Their source and licence.
    val_share: float = 0.0  # To hold out where there are labels, and no data.val_path.
    teacher: dict[str, Any] | None = None  # As `satjax.teaching` describes it.
    reading: dict[str, Any] | None = None  # How the training files of the initial weights were read.
    file_states: dict[str, FileState] = dataclasses.field(default_factory=dict, repr=False)
    file_change: str | None = None  # The first file whose content differs from the last start's.

    @classmethod
    def open(
        cls,
        config: ConfigDict,
        workdir: Path,
        initial: dict[str, Any] | None,
        earlier: dict[str, Any] | None = None,
        measure: bool = True,
        teacher: dict[str, Any] | None = None,
    ) -> "Dataset":
        """`initial` describes the initial weights. `earlier` is the `record` of an earlier start or another process.

        Without `measure`, the files must be those of that record, and its statistics are taken.
        """
        data, synthetic = config.data, config.data.path is None
        val_fraction = (earlier or {}).get(
            "val_share", _USUAL_VAL_SHARE if data.get("val_share") is None else data.val_share
        )
        teacher = earlier["teacher"] if earlier else teacher
        reading, teacher_description = (earlier or initial or {}).get("reading"), (teacher or {}).get("description")
        class_names = ((earlier or {}).get("classes") or {}).get("names", ())
        train, val = open_sources(config, workdir, reading, val_fraction, teacher_description, class_names)
        for source in filter(None, (train, val, train.unlabelled) if earlier else ()):
            source.set_categorical_bands([Band(**band) for band in (earlier or {})["measured_bands"]])
        if earlier and not measure:
            dataset = cls(train, val, [], [], Ground(None), synthetic, None, val_fraction)._as_recorded(earlier)
            if fault := dataset._change_of_files(earlier):
                raise UserError(f"This host and process 0 differ: {fault}. Give every host the same files.")
            return dataset
        if val and data.val_path and not (earlier and earlier["fingerprint"] == train.fingerprint):
            refuse_shared_files(train, val, "data.path and data.val_path")
            if not data.allow_overlap:
                refuse_shared_ground(train.rasters, val.rasters, "data.val_path", "data.path")
        # Measuring refuses undeclared nodata, which would skew the scores. A resumed run cannot change data.nodata.
        measure_bands = functools.partial(Source.measure_bands, threads=data.threads, checks_nodata=not earlier)
        bands, held_out = measure_bands(train), measure_bands(val) if val else []
        if train.is_labelled and data.val_path:
            check_range(bands, held_out, "It is in data.val_path.")
        if train.unlabelled:
            check_range(bands, measure_bands(train.unlabelled), "It is in data.unlabelled_path.")
        unknown = sum(raster.gsd is None for raster in train.rasters)
        if unknown and config.model.gsd_encoding:
            say(
                f"{counted(unknown, 'file')} without a GSD will count as being at the reference GSD. data.gsd sets one."
            )
        ground = Ground(config.model.reference_gsd or train.median_gsd())
        states_file = workdir / _FILE_STATES
        recorded = json.loads(states_file.read_bytes()) if earlier and states_file.exists() else None
        comparison = compare_files(_list_data_files(train, val), recorded)
        return cls(train, val, bands, bands, ground, synthetic, initial, val_fraction, teacher, reading, *comparison)

    def write_file_states(self, workdir: Path) -> None:
        storage.write_text(workdir / _FILE_STATES, json.dumps(self.file_states, separators=(",", ":")))

    def record(self) -> dict[str, Any]:
        return {
            "synthetic": self.synthetic,
            "files": len(self.train.rasters),
            "crops_per_epoch": self.train.epoch,
            "dtype": self.train.dtype,
            "bands": [dataclasses.asdict(band) for band in self.bands],
            "measured_bands": [dataclasses.asdict(band) for band in self.measured],
            "reference_gsd": self.ground.reference,
            "unknown_gsd": self.ground.unknown,
            "classes": self._classes,
            "initial_weights": self.initial_weights,
            "teacher": self.teacher,
            "fingerprint": self.train.fingerprint,
            "reading": self.reading,
            "val_share": self.val_share,
            "val_fingerprint": self._val_fingerprint,
        }

    def resumed(self, record: dict[str, Any], allow_changes: bool) -> "Dataset":
        """This data with a run's own statistics, which other library versions may round differently.

        Refuses data that the run was not trained on. `allow_changes` admits other training files of the same kind.
        """
        bands = [Band(**band) for band in record["measured_bands"]]
        fault, remedy = self._change_of_files(record), "Restore the data, or choose another --workdir."
        if self._classes != record["classes"]:
            raise UserError(f"The run cannot be resumed: the classes, or their number an image, have changed. {remedy}")
        if not _have_same_meaning(bands, self.measured) or self.train.dtype != record["dtype"]:
            raise UserError(f"The run cannot be resumed: the data's bands, units or type have changed. {remedy}")
        if self._val_fingerprint != record["val_fingerprint"]:
            held_out = self.val and self.val.path == self.train.path
            cause = (
                f"{fault}, which changes the share held out"
                if held_out
                else "data.val_path holds other files than it did"
            )
            raise UserError(f"The run cannot be resumed: {cause}. {remedy}")
        pairs = zip(bands, self.measured, strict=True)
        fault = f"{fault}: {self.file_change}" if fault and self.file_change else fault or self.file_change
        if not fault and any(max(abs(a.mean - b.mean), abs(a.std - b.std)) > 1e-3 * a.std for a, b in pairs):
            fault = "the pixels under data.path have changed"
        if fault and not allow_changes:
            raise UserError(
                f"The run cannot be resumed: {fault}. {remedy} To go on with these files, set data.allow_changes=true."
            )
        if fault:
            say(f"Going on with the run's own statistics and a new order of samples, though {fault}.")
        return self._as_recorded(record)

    def _as_recorded(self, record: dict[str, Any]) -> "Dataset":
        return dataclasses.replace(
            self,
            measured=[Band(**band) for band in record["measured_bands"]],
            bands=[Band(**band) for band in record["bands"]],
            ground=Ground(record["reference_gsd"], record["unknown_gsd"]),
            initial_weights=record["initial_weights"],
            teacher=record["teacher"],
        )

    @property
    def _classes(self) -> dict[str, Any] | None:
        labels = self.train.labels
        if self.train.masks:
            return self.train.masks.legend.description()
        return {"names": labels.classes, "multi_label": labels.multi_label} if labels else None

    @property
    def new_bands(self) -> tuple[str, ...]:
        """Those that the initial weights lack."""
        known = self.initial_weights["bands"] if self.initial_weights else self.train.names
        return tuple(name for name in self.train.names if name not in match_names(known, self.train.names))

    @property
    def _val_fingerprint(self) -> str | None:
        return self.val.fingerprint if self.val else None

    def _change_of_files(self, record: dict[str, Any]) -> str | None:
        if self.train.fingerprint != record["fingerprint"]:
            others = "other files or labels" if self.train.is_labelled else "other files"
            if record["teacher"] and record["files"] == len(self.train.rasters):
                return f"data.path or data.unlabelled_path holds {others}"
            return f"data.path holds {others} ({record['files']:,} then, {len(self.train.rasters):,} now)"
        if self._val_fingerprint != record["val_fingerprint"]:
            return "data.val_path holds other files"
        return None


def _have_same_meaning(recorded: list[Band], measured: list[Band]) -> bool:
    """A band that declared nothing may have gained a declaration, which leaves its stored values as they are."""
    return len(recorded) == len(measured) and all(
        old.name == new.name
        and (not old.is_declared or (old.unit, old.scale, old.offset) == (new.unit, new.scale, new.offset))
        for old, new in zip(recorded, measured, strict=True)
    )


def _list_data_files(train: Source, val: Source | None) -> list[str]:
    """Returns the label files, which are the likeliest to be edited, and then the images' files."""
    sources = [source for source in (train, val, train.unlabelled) if source]
    label_files = [file for source in sources if source.masks for file in source.masks.get_label_files(source.rasters)]
    return label_files + list_source_files(
        [*(raster for source in sources for raster in source.rasters), *train.scenes]
    )


def refuse_shared_ground(train: list[Raster], val: list[Raster], val_name: str, train_name: str) -> None:
    if (pairs := shared_ground(val, train)).size:
        one, other = val[pairs[0, 0]].header, train[pairs[1, 0]].header
        fault = (
            "is in both"
            if one.path == other.path
            else f"{'overlaps' if one.place or one.control_grid else 'is a copy of'} {other.path}"
        )
        raise UserError(
            f"{len(set(pairs[0].tolist())):,} of {counted(len(val), 'file')} in {val_name} share ground "
            f"with {train_name}, which flatters scores: {one.path} {fault}. "
            "Divide the data with satjax split, or if this is meant, set data.allow_overlap=true."
        )
