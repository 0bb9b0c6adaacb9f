"""Makes writes fail at a chosen byte offset, and checks what a writer leaves behind."""

import contextlib
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

from satjax.errors import RunError


@contextlib.contextmanager
def limit_file_size(byte_count: int) -> Iterator[None]:
    """Fail every write past `byte_count` bytes of a file. Tests need `capsys`, since pytest captures into a file."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def read_tree(directory: Path, include_resume_state: bool = True) -> dict[str, bytes | None]:
    """Return the content of every file under `directory`, and None for each directory, by relative path."""
    names = {str(path.relative_to(directory)): path for path in directory.rglob("*")}
    return {
        name: path.read_bytes() if path.is_file() else None
        for name, path in names.items()
        if include_resume_state or ".satjax-unfinished" not in name
    }


def check_write_failures(write: Callable[[Path, int], object], directory: Path, offset_count: int = 8) -> None:
    """Check `write(directory, version)`, which replaces the outputs in `directory`, under many file size limits.

    Each failure must be reported and keep version 0 intact. A retry must then give version 1, and nothing else.
    """
    write(directory, 1)
    expected = read_tree(directory)
    write(directory, 0)
    original = read_tree(directory)
    assert original != expected
    sizes = sorted({len(content) for content in expected.values() if content})
    limits = {sizes[-1] * index // offset_count for index in range(offset_count)}
    limits |= {size - 1 for size in sizes[:2] + sizes[-2:]} | {
        max(sizes[-1] - shortfall, 0) for shortfall in (100, 4000)
    }
    for limit in sorted(limits):
        try:
            with limit_file_size(limit):
                write(directory, 1)
        except RunError as error:
            assert "File too large" in str(error)
        else:
            raise AssertionError(f"No error with a limit of {limit} bytes, for files of {sizes}")
        assert read_tree(directory, include_resume_state=False) == original, limit
    write(directory, 1)
    assert read_tree(directory) == expected
