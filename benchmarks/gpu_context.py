"""The state that the jobs of `benchmarks.gpu` share, and the retry policy of a job."""

import dataclasses
import os
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.gpu_scheduler import Job
from benchmarks.worker import ProcessOptions, Worker, WorkerError, WorkerTimeoutError

Record = dict[str, Any]
Value = TypeVar("Value")
_OUT_OF_MEMORY_MARKERS = ("out of memory", "resource_exhausted", "alloc_failed", "outofmemory")
_MAX_ATTEMPTS = 2
_NICENESS = 10  # Of an evictable job's processes.


class SkippedError(Exception):
    """The measurement cannot be made here. The message gives the reason."""


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    output_directory: Path
    temporary_directory: Path
    rehearse: bool

    @property
    def log_path(self) -> Path:
        return self.output_directory / "workers.log"

    def get_memory_bytes(self, gigabytes: float) -> float:
        """Returns the device memory to request for a full-size need of `gigabytes`."""
        return 0 if self.rehearse else gigabytes * 1e9

    def get_process_options(self, job: Job) -> ProcessOptions:
        """Inductor's and Triton's default cache directories are per user, so all processes share them."""
        core_count = os.cpu_count() or 1
        environment = {
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_CLIENT_MEM_FRACTION": "0.92",
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(core_count // 4, 1) if job.evictable else min(core_count, 16)),
        }
        if not self.rehearse:
            environment["JAX_PLATFORMS"] = "cuda,cpu"  # Fail, and do not fall back to the CPU.
        return ProcessOptions(environment, _NICENESS if job.evictable else 0, self.log_path)

    def start_worker(self, job: Job, target: str, *args: Any, configure_malloc: bool = False) -> Worker:
        """`configure_malloc` matters only to timed work on the host, and makes compiler threads share one arena."""
        options = dataclasses.replace(self.get_process_options(job), configure_malloc=configure_malloc)
        return job.start_process(lambda: Worker(target, *args, options=options))


def wait_for_result(job: Job, future: "Future[Value]", phase: str) -> Value:
    try:
        with job.mark_blocked(phase):
            return future.result(job.timeout)
    except TimeoutError:
        raise WorkerTimeoutError("The time limit expired.") from None


def run_job(job: Job, measure: Callable[[Job, Record], None], record: Record, retry_any_error: bool = False) -> None:
    """Runs `measure(job, record)`, and sets `record["status"]`. It never raises.

    The status is "ok", "skipped", "failed", "out of memory" or "unfinished". An evicted job starts again. A job that
    ran out of memory has a second attempt, and so has any failed job with `retry_any_error`.
    """
    while True:
        job.evicted = False
        try:
            if not job.scheduler.remaining_seconds:
                raise WorkerTimeoutError("The time limit expired.")
            job.set_phase("starting")
            measure(job, record)
            record.setdefault("status", "ok")
        except SkippedError as error:
            record.update(status="skipped", reason=str(error))
        except Exception as error:
            if not job.scheduler.remaining_seconds or isinstance(error, WorkerTimeoutError):
                record.update(status="unfinished", reason=f"timeout in phase: {job.phase}")
            elif job.evicted:
                job.set_phase("evicted")
                continue
            else:
                message = str(error) if isinstance(error, WorkerError) else traceback.format_exc()[-1500:]
                is_out_of_memory = any(marker in message.lower() for marker in _OUT_OF_MEMORY_MARKERS)
                status = "out of memory" if is_out_of_memory else "failed"
                reason = f"{job.phase}: {message}"
                earlier_failures = record.get("earlier_failures", [])
                may_retry = (is_out_of_memory or retry_any_error) and "median" not in record
                if may_retry and len(earlier_failures) + 1 < _MAX_ATTEMPTS:
                    record["earlier_failures"] = [*earlier_failures, reason]
                    continue
                record.update(status=status, reason=reason)
        finally:
            job.close_processes()
        job.set_phase("ended")
        record["timeline"] = job.timeline
        return
