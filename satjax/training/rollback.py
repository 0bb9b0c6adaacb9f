"""Leaves a workdir as it was when a run is refused after it has started to write there."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from satjax import storage
from satjax.errors import UserError
from satjax.training.checkpoints import saved_steps

# What a run writes before its first step. Other files in the workdir are not satjax's to delete.
_METADATA_NAMES = ("config.json", "data_files.json")
_SETUP_PATTERNS = (
    *_METADATA_NAMES,
    "metrics.jsonl",
    "events.out.tfevents.*",
    "checkpoints",
    "compiled",
    "synthetic_data",
)


@contextlib.contextmanager
def roll_back_on_refusal(workdir: Path) -> Iterator[None]:
    """Undo the block's writes to `workdir` if it refuses the user's input before it logs or saves a step."""
    initial_paths = _list_setup_paths(workdir)
    initial_texts = {path: path.read_text(encoding="utf-8") for path in initial_paths if path.name in _METADATA_NAMES}
    initial_step, initial_metrics_size = _get_progress(workdir)
    try:
        yield
    except UserError as error:
        saved_step, metrics_size = _get_progress(workdir)
        has_progressed = saved_step > initial_step or metrics_size > initial_metrics_size
        if error.status == UserError.status and not has_progressed:
            for path in _list_setup_paths(workdir) - initial_paths:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink()
            for path, text in initial_texts.items():
                if path.read_text(encoding="utf-8") != text:
                    storage.write_text(path, text)
        raise


def _list_setup_paths(workdir: Path) -> set[Path]:
    return {path for pattern in _SETUP_PATTERNS for path in workdir.glob(pattern)}


def _get_progress(workdir: Path) -> tuple[int, int]:
    """Return the step of the newest checkpoint, and the size of the metrics in bytes."""
    metrics_path = workdir / "metrics.jsonl"
    metrics_size = metrics_path.stat().st_size if metrics_path.exists() else 0
    return max(saved_steps(workdir / "checkpoints"), default=0), metrics_size
