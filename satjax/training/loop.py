"""The one training loop."""

import collections
import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from satjax.data.types import Batch
from satjax.errors import SharedError
from satjax.messages import progress, say
from satjax.tasks.task import Mean
from satjax.training import allocator, processes, sharding
from satjax.training.checkpoints import Checkpoints
from satjax.training.logs import Log
from satjax.training.optimiser import learning_rate
from satjax.training.step import Program, State, was_skipped

# The host may run this far ahead, which keeps the device busy without piling batches into its memory.
_STEPS_IN_FLIGHT = 2
_MOST_SKIPS_IN_A_ROW = 10
_PROFILED_STEPS = 3
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"


@dataclasses.dataclass
class Loop:
    """`validate` scores a state, and `publish` writes what users read of it. Both run at each checkpoint.

    `ideal_rate` is the images a second at which the model's arithmetic would use all of the devices' peak.
    """

    program: Program
    config: ConfigDict
    checkpoints: Checkpoints
    log: Log
    validate: Callable[[State], dict[str, float]]
    publish: Callable[[int, State, dict[str, float]], None]
    ideal_rate: float
    profile_folder: Path
    _skips_in_a_row: int = 0

    def run(self, state: State, start: int, batches: Iterator[Batch], example: Batch) -> tuple[int, int | None]:
        """Trains from step `start`. Returns the last step, and the signal that stopped the run, if one did.

        `batches` holds this process's rows on the host. It is iterated on a background thread, and closed at the end.
        """
        config, pulse = self.config, processes.Pulse(self.program.mesh)
        sweeper = allocator.Sweeper(jax.block_until_ready)
        began = time.perf_counter()
        take_step = self.program.step.lower(state, self.program.place(example)).compile()
        processes.gather(None)  # Collectives give up on a peer that is still compiling.
        say(f"Compiled the step in {time.perf_counter() - began:.0f} s.")
        pending: list[dict[str, Mean]] = []
        since, waited = time.perf_counter(), 0.0
        with (
            _stop_requests() as signals,
            progress(total=config.steps, initial=start, bar_format=_BAR, smoothing=0.05) as bar,
            contextlib.ExitStack() as profiling,
            contextlib.closing(sharding.prefetch_to_devices(batches, self.program.mesh)) as device_batches,
        ):
            for step in range(start + 1, config.steps + 1):
                if config.profile_step:
                    self._profile(step, state, profiling)
                asked = time.perf_counter()
                batch = next(device_batches)
                stop, wait = pulse.beat(max(signals, default=0), time.perf_counter() - asked)
                state, metrics = take_step(state, batch)
                pending.append(metrics)
                waited += wait
                if len(pending) > _STEPS_IN_FLIGHT:
                    sweeper.sweep_after(pending[-1 - _STEPS_IN_FLIGHT])
                last = bool(stop) or step == config.steps
                scheduled = step == config.steps or step % config.checkpoint_every == 0
                saving = last or scheduled
                if saving or step == 1 or step % config.log_every == 0:
                    sweeper.sweep_after(*pending[-_STEPS_IN_FLIGHT:])
                    line = self._training_line(step, pending, since, waited, last)
                    speed = f"{line['images_per_second']:.4g} images/s"
                    bar.set_postfix_str(f"loss {line.get('loss', np.nan):.4f}, {speed}", refresh=False)
                    # Weights that give no finite loss may be ruined, and must not displace a good checkpoint.
                    saving &= last or not self._skips_in_a_row
                    # A stop falls on a random step, and must not change which model is judged best.
                    scores = self.validate(state) if saving and scheduled else {}
                    self.log.write(step, line | scores)
                    if saving:
                        self.checkpoints.save(step, state)
                        self.publish(step, state, scores)
                    pending, since, waited = [], time.perf_counter(), 0.0
                bar.update()
                if last:
                    break
            self.checkpoints.wait()  # While a signal still cannot cut it short.
        return step, int(stop) if step < config.steps else None

    def _profile(self, step: int, state: State, profiling: contextlib.ExitStack) -> None:
        if processes.is_first() and step - self.config.profile_step in (0, _PROFILED_STEPS):
            jax.block_until_ready(state)
            profiling.close()
            if step == self.config.profile_step:
                profiling.enter_context(jax.profiler.trace(self.profile_folder, create_perfetto_trace=True))
                say(f"Tracing {_PROFILED_STEPS} steps into {self.profile_folder}.")

    def _training_line(
        self, step: int, pending: list[dict[str, Mean]], since: float, waited: float, last: bool
    ) -> dict[str, float]:
        """Fetches the steps since the last line. It comes before every save."""
        fetched = jax.device_get(pending)
        self.checkpoints.check()
        seconds, skipped = time.perf_counter() - since, []
        for number, metrics in enumerate(fetched, step - len(fetched) + 1):
            self._skips_in_a_row = self._skips_in_a_row + 1 if was_skipped(metrics) else 0
            skipped += [number] if was_skipped(metrics) else []
        if self._skips_in_a_row >= (2 if last else _MOST_SKIPS_IN_A_ROW):
            self.checkpoints.wait()
            saved = self.checkpoints.latest_step
            raise SharedError(
                2,
                f"The loss or its gradient has not been finite since step {step - self._skips_in_a_row + 1}. "
                + (f"The checkpoint of step {saved} is intact. " if saved else "Nothing was saved. ")
                + "Lower learning_rate, or look for extreme values with satjax inspect.",
            )
        if skipped:
            say(f"Skipped step {', '.join(map(str, skipped[:20]))}: the loss or its gradient was not finite.")
        speed = len(pending) * self.config.batch_size / seconds
        return {
            **averages(fetched),
            "images_per_second": speed,
            "mfu": speed / self.ideal_rate,
            "input_wait": min(waited / seconds, 1.0),
            "skipped_steps": len(skipped),
            "learning_rate": learning_rate(self.config, step - 1).item(),
        }


def averages(parts: Iterable[dict[str, Mean]]) -> dict[str, float]:
    """A value with no count is left out, since 0 would pass for a perfect loss."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for part in parts:
        for name, mean in part.items():
            totals[name] += mean
    return {name: float(total / count) for name, (total, count) in totals.items() if count}


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the loop can save first. A second Ctrl-C acts at once.

    A second SIGTERM does not, since a scheduler and a launcher may each pass on the same request.
    """
    received: list[int] = []
    previous: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        previous.update({number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)})
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
