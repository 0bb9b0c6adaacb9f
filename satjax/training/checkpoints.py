"""Asynchronous checkpoints of the whole training state, through Orbax."""

import functools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array
from orbax.checkpoint import v1 as ocp

from satjax.errors import SharedError
from satjax.messages import first_line, say
from satjax.storage import disk_full_words
from satjax.training import processes
from satjax.training.step import State

# Each of Orbax's threads would bury the run's one message about a full disk under a traceback of its own.
logging.getLogger("absl").addFilter(lambda record: not disk_full_words(f"{record.getMessage()} {record.exc_info}"))


class Checkpoints:
    """Every process makes the same calls, in the same order."""

    def __init__(self, folder: Path, keep: int):
        self._folder, self._keep = folder.resolve(), keep
        self._steps: list[int] = processes.by_first(lambda: saved_steps(folder))
        self._saving: tuple[int, Future[bool]] | None = None
        self._watcher = ThreadPoolExecutor(1)

    @property
    def latest_step(self) -> int:
        """Of the checkpoints known to be whole; 0 if there is none."""
        return max(self._steps, default=0)

    @functools.cached_property
    def _checkpointer(self) -> ocp.training.Checkpointer:
        """Made at the first save, when damaged checkpoints are out of its sight and do not count as kept."""
        return ocp.training.Checkpointer(
            self._folder,
            # The loop decides when to save.
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=ocp.training.preservation_policies.LatestN(self._keep),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, state: State) -> None:
        """Returns once the state is copied to the host. Older checkpoints go only when this one is whole."""
        parts = {"state": state, "check": {"checksum": int(_checksum(state))}}
        self.wait()
        response = self._checkpointer.save_checkpointables_async(step, parts, force=True)
        self._saving = step, self._watcher.submit(response.result)  # type: ignore[union-attr]
        if not self._steps:  # A model without any checkpoint would look like another run's, and block the resume.
            self.wait()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it has one."""
        if self._saving:
            (step, outcome), self._saving = self._saving, None
            outcome.result()
            self._steps.append(step)

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that goes on."""
        if self._saving and self._saving[1].done():
            self.wait()

    def restore(self, like: State) -> State:
        """The newest state that is whole, with the shardings of `like`. Its step becomes `latest_step`."""
        faults: dict[int, str] = {}
        for step in reversed(self._steps):
            state, fault = self._load(step, like)
            if state is not None:
                # Only now: a fault that all checkpoints share lies with the machine, and nothing should move.
                processes.by_first(lambda: self._set_aside(faults))
                self._steps = [kept for kept in self._steps if kept not in faults]
                return state
            faults[step] = fault
        listed = "".join(f"\n  step {step}: {fault}" for step, fault in faults.items())
        raise SharedError(2, f"Cannot restore any checkpoint in {self._folder}. Nothing was changed.{listed}")

    def _load(self, step: int, like: State) -> tuple[State | None, str]:
        # Each process reads by itself. Orbax's own barrier would hang those whose part is sound.
        alone = ocp.Context()
        alone.multiprocessing.active_processes = {jax.process_index()}
        alone.multiprocessing.primary_host = jax.process_index()
        fault = None
        try:
            with alone:
                parts = ocp.load_checkpointables(self._folder / str(step), {"state": like, "check": None})
            state, checksum = parts["state"], parts["check"]["checksum"]
        except Exception as error:  # Damage surfaces as any of several types, from Orbax, TensorStore or JSON.
            fault = first_line(error)
        if fault := next(filter(None, processes.gather(fault)), None):
            return None, fault
        return (state, "") if int(_checksum(state)) == checksum else (None, "its values are not those that were saved")

    def _set_aside(self, faults: dict[int, str]) -> None:
        for step, fault in faults.items():
            aside = self._folder.with_name("damaged_checkpoints") / f"{step}_{time.time_ns()}"
            aside.parent.mkdir(exist_ok=True)
            (self._folder / str(step)).rename(aside)
            say(f"The checkpoint of step {step} is damaged ({fault}). Moved it to {aside}; an older one is whole.")

    def close(self) -> None:
        """Waits for the save in progress."""
        self._watcher.shutdown()
        self.wait()
        if "_checkpointer" in self.__dict__:
            self._checkpointer.close()


def saved_steps(folder: Path) -> list[int]:
    """A checkpoint gets its bare number as a name only once it is whole."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


@jax.jit
def _checksum(state: State) -> Array:
    """The sum of all bits, which is the same on any devices. Stored arrays have no check of their own."""
    leaves = jax.tree.leaves(state._replace(key=jax.random.key_data(state.key)))
    return sum((leaf.view(f"uint{8 * leaf.itemsize}").sum(dtype=jnp.uint32) for leaf in leaves), jnp.uint32(0))
