"""Runs an object or a command in a process of its own, so that each side has its own threads and peak memory."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import operator
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from satjax.training import allocator

SATJAX = [sys.executable, "-c", "from satjax.cli.app import main; exit(main())"]
_CREATE_OBJECT = "__init__"
_MAX_MESSAGE_LENGTH = 800


class WorkerError(Exception):
    pass


class WorkerTimeoutError(WorkerError):
    pass


@dataclasses.dataclass(frozen=True)
class ProcessOptions:
    """`environment` is added to the parent's. With `log_path`, stdout and stderr are appended to that file."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    niceness: int = 0
    log_path: Path | None = None
    configure_malloc: bool = True  # `satjax train` does this by itself, so by default every side gets it.


class ProcessGroup:
    """A child process that leads its own group, so that signals reach its children too. A context manager."""

    def __init__(self, process_id: int):
        self._process_id = process_id
        self._lock = threading.Lock()
        self._pause_count = 0
        self._killed = False

    def pause(self) -> None:
        """Stops the group until `resume` has been called as often as `pause`."""
        with self._lock:
            self._pause_count += 1
            self._send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        with self._lock:
            self._pause_count -= 1
            if not self._pause_count:
                self._send_signal(signal.SIGCONT)

    def kill(self) -> None:
        with self._lock:
            self._send_signal(signal.SIGKILL)
            self._killed = True

    def close(self) -> None:
        """Kills the group, and waits until its leader has exited."""
        self.kill()
        self._wait_for_exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for_exit(self) -> None:
        raise NotImplementedError

    def _is_running(self) -> bool:
        raise NotImplementedError

    def _send_signal(self, signal_number: int) -> None:
        if self._killed:
            return
        try:
            os.killpg(self._process_id, signal_number)
        except ProcessLookupError:  # The child has not created its group yet, or has exited.
            if self._is_running():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process_id, signal_number)


class Worker(ProcessGroup):
    """Serves an instance of `target`, which is "module:Class".

    If `target` is only a module, the process imports it, and `create_object` supplies the class later.
    """

    def __init__(self, target: str, *args: Any, options: ProcessOptions | None = None):
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_pipe, target, args, options or ProcessOptions()))
        self._process.start()
        child_pipe.close()
        assert self._process.pid
        super().__init__(self._process.pid)

    def create_object(self, target: str, *args: Any, timeout: float | None = None) -> None:
        self.call(_CREATE_OBJECT, target, *args, timeout=timeout)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Calls `method`, which may be "attribute.method". After `timeout` seconds, it kills the process."""
        try:
            self._pipe.send((method, args))
            if not self._pipe.poll(timeout):
                self.close()
                raise WorkerTimeoutError(f"{method} did not return within {timeout:.0f} s.")
            error_message, value = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"The process exited with code {self._process.exitcode} during {method}.") from None
        if error_message:
            raise WorkerError(error_message)
        return value

    def _wait_for_exit(self) -> None:
        self._process.join()

    def _is_running(self) -> bool:
        return self._process.is_alive()


class Command(ProcessGroup):
    """Runs `arguments`. `options.log_path` is required."""

    def __init__(self, arguments: Sequence[str], options: ProcessOptions):
        assert options.log_path
        with options.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                ["nice", "-n", str(options.niceness), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env={**os.environ, **options.environment},
                process_group=0,
            )
        super().__init__(self.process.pid)

    def _wait_for_exit(self) -> None:
        self.process.wait()

    def _is_running(self) -> bool:
        return self.process.poll() is None


def timed(*command: Any) -> tuple[float, float]:
    """Seconds, and the peak memory in GB."""
    began, process = time.perf_counter(), subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1e6


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _serve(pipe: Connection, target: str, args: tuple[Any, ...], options: ProcessOptions) -> None:
    os.setpgid(0, 0)
    os.nice(options.niceness)
    os.environ.update(options.environment)
    if options.log_path:
        with options.log_path.open("ab") as log_file:
            os.dup2(log_file.fileno(), sys.stdout.fileno())
            os.dup2(log_file.fileno(), sys.stderr.fileno())
    if options.configure_malloc:
        allocator.keep_freed_memory()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    served_object = None
    creation_error = None
    try:
        served_object = _create_object(target, *args)
    except Exception as error:
        creation_error = _format_error(error)
    while True:
        method, args = pipe.recv()
        try:
            if creation_error:
                pipe.send((creation_error, None))
            elif method == _CREATE_OBJECT:
                served_object = _create_object(*args)
                pipe.send((None, None))
            else:
                pipe.send((None, operator.attrgetter(method)(served_object)(*args)))
        except Exception as error:
            pipe.send((_format_error(error), None))


def _create_object(target: str, *args: Any) -> Any:
    module_name, _, class_name = target.partition(":")
    module = importlib.import_module(module_name)
    return getattr(module, class_name)(*args) if class_name else module


def _format_error(error: Exception) -> str:
    """Prints the traceback of `error`, and returns its shortened message."""
    traceback.print_exception(error)
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_MESSAGE_LENGTH]


def _exit_with_parent() -> None:
    """A signal to the parent's group does not reach this one, which would otherwise keep the device's memory."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
