"""Where caches live, and how outputs are checked, locked and replaced."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import types
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from satjax.errors import RunError, UserError

_PARTIAL = ".satjax-partial-"
_TRANSACTION_PREFIX = ".satjax-staging-"
_JOURNAL_NAME = "journal.json"
# One slash is enough, since `Path` has already collapsed the two of a URL.
_URL_PATTERN = re.compile(r"[A-Za-z][\w+.:-]+:/|/vsi\w+/")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

PathLike = str | os.PathLike[str]


def cache_folder(kind: str) -> Path:
    cache_root = os.environ.get("SATJAX_CACHE_DIR") or platformdirs.user_cache_dir("satjax")
    directory = resolve_output_path(cache_root, "SATJAX_CACHE_DIR") / kind
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make {directory}: {error.strerror}. Set SATJAX_CACHE_DIR to a writable folder."
        ) from error
    return directory


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def resolve_output_path(path: PathLike, option: str = "--out") -> Path:
    """Return the absolute form of `path`, the value of `option`. Refuse a URL, which would become a local directory."""
    if _URL_PATTERN.match(os.fspath(path)):
        raise UserError(
            f"{option} is {path}, which is a URL. satjax writes only to a file system: give a local path and copy "
            "the result, or mount the bucket."
        )
    absolute_path = Path(path).expanduser().absolute()
    return absolute_path.resolve() if absolute_path.name == ".." else absolute_path


def output_file(path: PathLike, overwrite: bool, option: str = "--out") -> Path:
    """Return `path` resolved. Refuse a file that cannot be written or may not be replaced. Create nothing."""
    file = resolve_output_path(path, option)
    if os.path.lexists(file) and file.is_dir():
        raise UserError(f"{option} is {path}, which is a directory. Name a file.")
    check_outputs([file], overwrite, option)
    return file


def check_outputs(paths: Iterable[Path], overwrite: bool, option: str = "--out") -> None:
    """Refuse `paths` that cannot be written, or that exist without `overwrite`. An empty directory counts as absent."""
    parent_directories = set()
    for path in paths:
        if not overwrite and os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists. Choose another {option}, or pass --overwrite.")
        parent_directories.add(path.parent)
    for directory in parent_directories:
        with _translate_creation_errors(directory, option):
            tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (directory, *directory.parents)))).close()


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary file path that replaces `path` only if the block succeeds."""
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}.{path.name}")
    with needing_space(path.parent), _create_directories(path.parent):
        try:
            yield partial
            _sync_file(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_array(path: Path, array: np.ndarray) -> None:
    """Write `array` as a .npy file, through a Python file object: NumPy's own C stream ignores a failed close."""
    with atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array(types.SimpleNamespace(write=file.write), array, allow_pickle=False)


@contextlib.contextmanager
def publish_outputs(
    paths: Sequence[Path], overwrite: bool, option: str = "--out", output_directory: Path | None = None
) -> Iterator[Path]:
    """Replace a group of files and directories, all or none. Yield the staging directory to write them in.

    The staging directory stands for `output_directory`, which contains all `paths` and defaults to the parent of the
    first. If the block succeeds, each path is replaced by its staged counterpart, or removed if it has none.
    `paths[0]` appears last.
    """
    output_directory = output_directory or paths[0].parent
    transaction_directory = output_directory / f"{_TRANSACTION_PREFIX}{digest(paths[0].name)}"
    staging_directory = transaction_directory / "new"
    with needing_space(output_directory), lock_scratch_directory(transaction_directory, paths[0], option):
        _end_transaction(transaction_directory)  # That of a killed process.
        try:
            check_outputs(paths, overwrite, option)
            staging_directory.mkdir()
            yield staging_directory
            for staged_file in filter(Path.is_file, staging_directory.rglob("*")):
                _sync_file(staged_file)
            check_outputs(paths, overwrite, option)  # Another program may have created one since.
            with _translate_creation_errors(output_directory, option):
                _commit_transaction(transaction_directory, [str(path.relative_to(output_directory)) for path in paths])
        finally:
            _end_transaction(transaction_directory)


def _commit_transaction(transaction_directory: Path, names: list[str]) -> None:
    """Move all old outputs out before any new one moves in, so that a kill never leaves a mixture of the two."""
    output_directory = transaction_directory.parent
    staged_names = [name for name in names if (transaction_directory / "new" / name).exists()]
    for name in staged_names:
        if (output_directory / name).is_dir() and (transaction_directory / "new" / name).is_file():
            raise IsADirectoryError(errno.EISDIR, f"{name} is a directory")
    write_text(transaction_directory / _JOURNAL_NAME, json.dumps({"names": names, "staged_names": staged_names}))
    for name in names:
        if os.path.lexists(output_directory / name):
            _move_path(output_directory / name, transaction_directory / "old" / name)
    for name in reversed(staged_names):
        _move_path(transaction_directory / "new" / name, output_directory / name)
    (transaction_directory / _JOURNAL_NAME).unlink()


def _end_transaction(transaction_directory: Path) -> None:
    """Roll back a commit that did not finish, then delete the staged files and the replaced ones."""
    output_directory = transaction_directory.parent
    journal_path = transaction_directory / _JOURNAL_NAME
    if journal_path.exists():
        journal = json.loads(journal_path.read_text(encoding="utf-8"))
        for name in journal["staged_names"]:
            if not (transaction_directory / "new" / name).exists() and (output_directory / name).exists():
                _move_path(output_directory / name, transaction_directory / "new" / name)
        for name in reversed(journal["names"]):
            if os.path.lexists(transaction_directory / "old" / name):
                _move_path(transaction_directory / "old" / name, output_directory / name)
        journal_path.unlink()
    for name in ("new", "old"):  # On NFS, a file that a reader holds open cannot be deleted yet.
        shutil.rmtree(transaction_directory / name, ignore_errors=True)
    remove_partial_files(transaction_directory)


def _move_path(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def _sync_file(path: Path) -> None:
    """Flush `path` to the disk. Network file systems and quotas may report a failed write only now."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove_partial_files(directory: Path) -> None:
    """Undo what `atomic` and `publish_outputs` left in `directory` in a killed process. The caller holds its lock."""
    for path in filter(Path.is_file, directory.glob(f"{_PARTIAL}*")):
        path.unlink()
    for transaction_directory in directory.glob(f"{_TRANSACTION_PREFIX}*"):
        with contextlib.suppress(UserError), lock_scratch_directory(transaction_directory, directory, "--out"):
            _end_transaction(transaction_directory)


@contextlib.contextmanager
def claimed(lock_file: Path, output_path: Path, option: str) -> Iterator[None]:
    """Lock `output_path` for this process. On exit, remove `lock_file` and any new directory that is still empty."""
    lock = filelock.FileLock(lock_file, timeout=0)
    with contextlib.ExitStack() as stack:
        with _translate_creation_errors(output_path, option):
            stack.enter_context(_create_directories(lock_file.parent))
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise UserError(
                    f"Another run is using {output_path}: it holds {lock_file}. "
                    f"Wait for it, or choose another {option}."
                ) from None
        # Unlinked while locked, so that no other process can lock a file that is about to lose its name.
        stack.callback(lock_file.unlink, missing_ok=True)
        yield


@contextlib.contextmanager
def lock_scratch_directory(directory: Path, output_path: Path, option: str) -> Iterator[None]:
    """Create and lock `directory`, which holds work in progress for `output_path`. On exit, remove it if empty."""
    with contextlib.ExitStack() as stack:
        with _translate_creation_errors(output_path, option):
            stack.enter_context(_create_directories(directory.parent))
        # Only after the lock file is closed: until then, NFS keeps it in the directory under another name.
        stack.callback(_remove_empty_directories, [directory])
        stack.enter_context(claimed(directory / "lock", output_path, option))
        yield


@contextlib.contextmanager
def _create_directories(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove those that were missing and are still empty."""
    missing_directories = list(itertools.filterfalse(os.path.lexists, (directory, *directory.parents)))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        _remove_empty_directories(missing_directories)


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


@contextlib.contextmanager
def _translate_creation_errors(path: Path, option: str) -> Iterator[None]:
    try:
        with needing_space(path):
            yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another {option}.") from error


def disk_full_words(text: str) -> str | None:
    """Each library reports a full disk by a type of its own, but with the system's words."""
    return next((message for message in map(os.strerror, _DISK_FULL_ERRNOS) if message in text), None)


@contextlib.contextmanager
def needing_space(directory: Path) -> Iterator[None]:
    """Turn a full disk, an exceeded quota or a file size limit into a `RunError` that names `directory`."""
    try:
        yield
    except Exception as error:
        reason = disk_full_words(f"{error} {error.__cause__} {error.__context__}")
        if not reason or isinstance(error, UserError):
            raise
        raise RunError(
            f"Cannot write to {directory}: {reason}. What was saved before is intact. "
            "Free some space, and run the same command again."
        ) from error
