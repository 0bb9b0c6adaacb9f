"""The processes of one run: joining them, and keeping them of one mind. With one process, all of it is trivial."""

import atexit
import collections
import contextlib
import ipaddress
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from orbax.checkpoint import multihost

from satjax import messages
from satjax.errors import RunError, SharedError, UserError
from satjax.training import sharding

_SECONDS_TO_MISS_A_PEER = 60
_LONGEST_WAIT_MS = 24 * 3600 * 1000  # A first index can take hours. Heartbeats find a dead peer long before.
_rounds = itertools.count()


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Joins the run that the environment names, if it names one. It never looks for a cluster."""
    if os.environ.get("SATJAX_COORDINATOR") and not jax.distributed.is_initialized():
        _connect(os.environ["SATJAX_COORDINATOR"])
    messages.silent = not is_first()
    try:
        yield
    except SharedError:
        raise
    except BaseException as error:
        if jax.process_count() == 1:
            raise
        # JAX's own exit hook would wait for the others, while they wait for this process's next step.
        atexit.register(_leave, getattr(error, "status", 1))
        if not isinstance(error, UserError) and re.search("Gloo|NCCL|UNAVAILABLE|[Cc]oordination", str(error)):
            raise RunError(
                f"Process {jax.process_index()} lost contact with another ({messages.first_line(error)}). "
                "The same command resumes from the newest checkpoint."
            ) from error
        raise


def _connect(address: str) -> None:
    try:
        count, index = int(os.environ["SATJAX_PROCESS_COUNT"]), int(os.environ["SATJAX_PROCESS_ID"])
    except (KeyError, ValueError):
        count = index = 0
    if not 0 <= index < count or not re.fullmatch(r".+:\d+", address):
        raise UserError(
            "To join a run, set SATJAX_COORDINATOR to HOST:PORT, SATJAX_PROCESS_COUNT, and SATJAX_PROCESS_ID "
            "(from 0). The scripts in launch/ do so."
        )
    # That service takes over SIGTERM from the start, and knows nothing of Ctrl-C. `Pulse` carries both.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if _is_loopback(address.rpartition(":")[0]) else None,
        heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_PEER,
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _leave(status: int) -> None:
    sys.stderr.flush()
    os._exit(status)


def is_first() -> bool:
    """The first process alone writes logs, models and reports."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in order. It travels as JSON, by the coordinator and not by the devices."""
    if jax.process_count() == 1:
        return [value]
    client, name = multihost.get_jax_distributed_client(), f"satjax/{next(_rounds)}"
    client.key_value_set(f"{name}/{jax.process_index():06}", json.dumps(value))
    client.wait_at_barrier(name, _LONGEST_WAIT_MS)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(name))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all processes at the block's end. A `UserError` in any of them is raised in all."""
    if jax.process_count() == 1:
        yield
        return
    fault = None
    try:
        yield
    except UserError as error:
        fault = error.status, str(error) if is_first() else f"In process {jax.process_index()}: {error}"
    if fault := next(filter(None, gather(fault)), None):
        raise SharedError(*fault)


def by_first(function: Callable[[], Any]) -> Any:
    """Calls `function` in the first process alone, and gives its result to all."""
    with together():
        result = function() if is_first() else None
    return gather(result)[0]


def to_host(tree: Any) -> Any:
    """Whole arrays in the first process's memory. Split ones are joined one at a time, so no device holds them all."""

    def fetch(leaf: jax.Array) -> np.ndarray | None:
        local = leaf.is_fully_addressable or leaf.is_fully_replicated
        whole = leaf if local else multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(whole) if is_first() else None

    return jax.tree.map(fetch, tree)


class Pulse:
    """Tells every process the largest of each of a few numbers, at the same step, without stalling the devices."""

    def __init__(self, mesh: Mesh):
        self._mesh = mesh
        self._largest = jax.jit(lambda rows: rows.max(0), out_shardings=sharding.replicated(mesh))
        self._sent: collections.deque[jax.Array] = collections.deque()

    def beat(self, *values: float) -> list[float]:
        """Among several processes the answer is that of the call before, and at first it is zeros."""
        if jax.process_count() == 1:
            return list(values)
        rows = np.tile(np.array(values, np.float32), (len(self._mesh.local_devices), 1))
        self._sent.append(self._largest(sharding.place(rows, self._mesh)))
        return np.asarray(self._sent.popleft()).tolist() if len(self._sent) > 1 else [0.0] * len(values)
