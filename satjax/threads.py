"""Work on several cores."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def own_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Up to 16, past which Python's lock and the disks set the pace."""
    return min(own_cores(), 16)


def ahead(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """The results in order. No more than `threads` are computed ahead of the one that is asked for."""
    pending: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
