"""Shares one GPU among benchmark jobs that compile concurrently, but must be timed one at a time.

A job is a thread that controls child processes. Compilation needs no permission. Work that needs much device memory
runs inside `Job.reserve_memory`, and timing inside `Job.run_exclusively`, which pauses all other jobs' processes.
"""

import contextlib
import dataclasses
import math
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from benchmarks.worker import ProcessGroup, Worker, WorkerError, WorkerTimeoutError

_POLL_SECONDS = 0.5
_UNRESERVED_FRACTION = 0.25  # Of device memory, for the contexts, weights and autotuning of compiling processes.
_MIN_FREE_HOST_FRACTION = 0.15  # No process starts below this.
_URGENT_TIME_FRACTION = 0.3  # With less of the time limit left, a job that may evict does not wait for others to end.
_EVICTION_DELAY_SECONDS = 6.0
_EVICTION_INTERVAL_SECONDS = 2.0
_MEMORY_TIMEOUT_SECONDS = 30.0  # After it a request proceeds regardless, since its memory need is an estimate.

Process = TypeVar("Process", bound=ProcessGroup)


class EvictedError(WorkerError):
    """The job's processes were killed to free device memory. It may start again."""


class DeviceMemory(NamedTuple):
    free_bytes: float
    total_bytes: float


def query_device_memory() -> DeviceMemory:
    """Returns the memory of the first visible GPU, or infinite memory if nvidia-smi does not report it."""
    device_id = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    query = ["--query-gpu=memory.free,memory.total", "--format=csv,noheader,nounits", f"--id={device_id}"]
    try:
        output = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=5, check=True).stdout
        free_mebibytes, total_mebibytes = map(float, output.split(","))
    except (OSError, ValueError, subprocess.SubprocessError):
        return DeviceMemory(math.inf, math.inf)
    return DeviceMemory(free_mebibytes * 2**20, total_mebibytes * 2**20)


def _has_free_host_memory() -> bool:
    with contextlib.suppress(OSError, KeyError):
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
        return sizes["MemAvailable"] > _MIN_FREE_HOST_FRACTION * sizes["MemTotal"]
    return True


@dataclasses.dataclass(eq=False)
class _Request:
    job: "Job"
    kind: Literal["reservation", "exclusive"]
    memory_bytes: float
    stall_start_time: float = dataclasses.field(default_factory=time.monotonic)
    granted: bool = False
    has_evicted: bool = False


class Scheduler:
    """Grants requests in order of job priority, as free device memory allows, until `deadline` (time.monotonic).

    A request of a job that is not `evictable` may evict jobs of lower priority that are. An exclusive section that
    exceeds `max_exclusive_seconds` is aborted. A context manager: on exit it kills all processes.
    """

    def __init__(
        self,
        deadline: float,
        max_exclusive_seconds: float,
        query_memory: Callable[[], DeviceMemory] = query_device_memory,
    ):
        self.deadline = deadline
        self.max_exclusive_seconds = max_exclusive_seconds
        self.start_time = time.monotonic()
        self._query_memory = query_memory
        self._condition = threading.Condition()
        self._jobs: list[Job] = []
        self._requests: list[_Request] = []
        self._paused_processes: list[ProcessGroup] = []
        self._exclusive_start_time = 0.0
        self._last_eviction_time = 0.0
        self._dispatcher = threading.Thread(target=self._dispatch_requests, daemon=True)

    def __enter__(self) -> "Scheduler":
        self._dispatcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._condition:
            self.deadline = -math.inf
            for job in self._jobs:
                for process in job.processes:
                    process.kill()
            self._condition.notify_all()

    @property
    def remaining_seconds(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def create_job(self, evictable: bool) -> "Job":
        """Returns a job whose priority is lower than that of all earlier ones."""
        with self._condition:
            self._jobs.append(Job(self, len(self._jobs), evictable))
            return self._jobs[-1]

    def start_process(self, job: "Job", create_process: Callable[[], Process]) -> Process:
        def can_start() -> bool:
            if any(other.granted and other.kind == "exclusive" for other in self._requests):
                return False
            if job.evictable and any(other.has_evicted for other in self._requests):
                return False
            return not job.evictable or _has_free_host_memory()

        with self._condition:
            self._wait_until(job, can_start)
            process = create_process()
            job.processes.append(process)
            return process

    def close_processes(self, job: "Job") -> None:
        with self._condition:
            processes, job.processes = job.processes, []
        for process in processes:
            process.close()

    @contextlib.contextmanager
    def acquire(
        self, job: "Job", kind: Literal["reservation", "exclusive"], memory_bytes: float, phase: str
    ) -> Iterator[None]:
        request = _Request(job, kind, memory_bytes)
        try:
            with job.mark_blocked(f"waiting for the device before {phase}"), self._condition:
                self._requests.append(request)
                self._condition.notify_all()
                self._wait_until(job, lambda: request.granted)
            job.set_phase(phase)
            yield
        except BaseException:
            self.close_processes(job)  # Their memory must be free before other jobs continue.
            raise
        finally:
            with self._condition:
                self._requests.remove(request)
                if request.granted and kind == "exclusive":
                    self._resume_other_jobs(job)
                self._condition.notify_all()

    def _wait_until(self, job: "Job", predicate: Callable[[], bool]) -> None:
        while True:
            if not self.remaining_seconds:
                raise WorkerTimeoutError("The time limit expired.")
            if job.evicted:
                raise EvictedError
            if predicate():
                return
            self._condition.wait(_POLL_SECONDS)

    def _dispatch_requests(self) -> None:
        with self._condition:
            while self.remaining_seconds:
                if self._grant_next_request():
                    self._condition.notify_all()
                else:
                    self._condition.wait(_POLL_SECONDS)
            self._condition.notify_all()

    def _grant_next_request(self) -> bool:
        waiting = sorted((other for other in self._requests if not other.granted), key=lambda other: other.job.priority)
        granted = [other for other in self._requests if other.granted]
        if not waiting or any(other.kind == "exclusive" for other in granted):
            return False
        memory = self._query_memory()
        for request in waiting:
            reservations = [other for other in granted if other.job is not request.job]
            now = time.monotonic()
            if self._expects_memory_release(request.job, reservations):
                request.stall_start_time = now
            stall_seconds = now - request.stall_start_time
            required_bytes = request.memory_bytes if stall_seconds < _MEMORY_TIMEOUT_SECONDS else 0
            if self._try_grant(request, required_bytes, memory, reservations):
                request.granted = True
                return True
            if stall_seconds > _EVICTION_DELAY_SECONDS:
                self._evict_job(request)
        return False

    def _expects_memory_release(self, job: "Job", reservations: list[_Request]) -> bool:
        """Returns whether `job` should wait for another job that is making progress, and that it cannot evict."""
        if any(not self._can_evict(job, other.job) for other in reservations):
            return True
        if not job.evictable and self.remaining_seconds < _URGENT_TIME_FRACTION * (self.deadline - self.start_time):
            return False
        return any(
            other.processes and not (other is job or other.blocked or other.long_running or self._can_evict(job, other))
            for other in self._jobs
        )

    def _try_grant(
        self, request: _Request, required_bytes: float, memory: DeviceMemory, reservations: list[_Request]
    ) -> bool:
        if required_bytes > memory.free_bytes:
            return False
        if request.kind == "reservation":
            reserved_bytes = sum(other.memory_bytes for other in reservations)
            reservable_bytes = (1 - _UNRESERVED_FRACTION) * memory.total_bytes
            return not reservations or reserved_bytes + required_bytes <= reservable_bytes
        self._pause_other_jobs(request.job)
        if required_bytes and required_bytes > self._query_memory().free_bytes:  # It may have changed until the pause.
            self._resume_other_jobs(request.job)
            return False
        return True

    def _pause_other_jobs(self, job: "Job") -> None:
        self._exclusive_start_time = time.monotonic()
        self._paused_processes = [process for other in self._jobs if other is not job for process in other.processes]
        for process in self._paused_processes:
            process.pause()

    def _resume_other_jobs(self, job: "Job") -> None:
        paused_seconds = time.monotonic() - self._exclusive_start_time
        for process in self._paused_processes:
            process.resume()
        for other in self._jobs:
            if other is not job:
                other.paused_seconds += paused_seconds
        for request in self._requests:  # Waiting for an exclusive section is not a lack of memory.
            request.stall_start_time = min(request.stall_start_time + paused_seconds, time.monotonic())

    def _can_evict(self, job: "Job", other: "Job") -> bool:
        return not job.evictable and other.evictable and other.priority > job.priority

    def _evict_job(self, request: _Request) -> None:
        candidates = [
            job for job in self._jobs if job.processes and not job.evicted and self._can_evict(request.job, job)
        ]
        if candidates and time.monotonic() - self._last_eviction_time > _EVICTION_INTERVAL_SECONDS:
            self._last_eviction_time = time.monotonic()
            request.has_evicted = True
            candidates[-1].evicted = True
            for process in candidates[-1].processes:
                process.kill()


@dataclasses.dataclass(eq=False)
class Job:
    """One measurement's access to the device. A lower `priority` value is served first.

    Other jobs do not wait for the memory of a job that is `blocked` or `long_running`.
    """

    scheduler: Scheduler
    priority: int
    evictable: bool
    processes: list[ProcessGroup] = dataclasses.field(default_factory=list)
    evicted: bool = False
    blocked: bool = False
    long_running: bool = False
    paused_seconds: float = 0.0
    phase: str = "queued"
    timeline: list[str] = dataclasses.field(default_factory=list)
    _exclusive_deadline: float = math.inf

    @property
    def timeout(self) -> float:
        """The seconds until the time limit, or until the current exclusive section is aborted."""
        return max(min(self.scheduler.remaining_seconds, self._exclusive_deadline - time.monotonic()), 0.0)

    def get_active_time(self) -> float:
        """Returns a clock, in seconds, that excludes the completed pauses of this job."""
        return time.monotonic() - self.paused_seconds

    def set_phase(self, phase: str) -> None:
        self.phase = phase
        self.timeline.append(f"{time.monotonic() - self.scheduler.start_time:.0f} s: {phase}")

    def start_process(self, create_process: Callable[[], Process]) -> Process:
        return self.scheduler.start_process(self, create_process)

    def close_processes(self) -> None:
        self.scheduler.close_processes(self)

    def call(self, worker: Worker, method: str, *args: Any) -> Any:
        return worker.call(method, *args, timeout=self.timeout)

    @contextlib.contextmanager
    def mark_blocked(self, phase: str) -> Iterator[None]:
        self.set_phase(phase)
        self.blocked = True
        try:
            yield
        finally:
            self.blocked = False

    def reserve_memory(self, memory_bytes: float, phase: str) -> contextlib.AbstractContextManager[None]:
        """Waits until the device has `memory_bytes` free and unreserved. Other jobs keep running."""
        return self.scheduler.acquire(self, "reservation", memory_bytes, phase)

    @contextlib.contextmanager
    def run_exclusively(self, memory_bytes: float, phase: str) -> Iterator[None]:
        """Pauses all other jobs once the device has `memory_bytes` free. Release that memory before leaving."""
        with self.scheduler.acquire(self, "exclusive", memory_bytes, phase):
            self._exclusive_deadline = time.monotonic() + self.scheduler.max_exclusive_seconds
            try:
                yield
            finally:
                self._exclusive_deadline = math.inf
