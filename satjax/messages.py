"""Notes and progress for the person at the terminal. Both go to standard error."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

silent = False  # In all processes of a run but the first.


def say(text: str) -> None:
    if not silent:
        tqdm.write(text, file=sys.stderr)


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A progress bar. In a log file it is redrawn twice a minute, not several times a second."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, mininterval=interval, maxinterval=60, dynamic_ncols=True, disable=silent, **options)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def share_table(classes: Sequence[str], amounts: Mapping[str, Sequence[float]]) -> list[list[str]]:
    """A row a class, with its share of each of the named sets."""

    def share(own: Sequence[float], number: int) -> str:
        return (
            "none"
            if not own[number]
            else f"{100 * own[number] / sum(own):.{1 if own[number] > sum(own) / 1e3 else 3}f}%"
        )

    return [
        ["Class", *amounts],
        *([name, *(share(own, n) for own in amounts.values())] for n, name in enumerate(classes)),
    ]


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
