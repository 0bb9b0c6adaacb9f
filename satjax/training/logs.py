"""metrics.jsonl, and the same numbers as TensorBoard events."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from satjax import storage
from satjax.training import processes


class Log:
    """Opens at `step`, dropping later lines: a resumed run takes those steps again. Only the first process writes."""

    def __init__(self, workdir: Path, step: int, synthetic: bool):
        self.lines: list[dict[str, Any]] = []
        self._path = workdir / "metrics.jsonl"
        self._marks = {"synthetic": True} if synthetic else {}
        self._events = None
        if not processes.is_first():
            return
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        whole_lines = text.split("\n")[:-1]  # A killed run may leave half a line.
        self.lines = [line for line in map(json.loads, filter(None, whole_lines)) if line["step"] <= step]
        storage.write_text(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))
        # Not TensorBoard's threaded writer, which would hide a full disk.
        name = f"events.out.tfevents.{time.time():.6f}.{'synthetic' if synthetic else 'satjax'}"
        self._events = RecordWriter((workdir / name).open("wb"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        if not self._events:
            return
        self.lines.append({"step": step, **values, **self._marks})
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.lines[-1]) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._add_event(step=step, summary=Summary(value=scalars))
        self._events.flush()

    def _add_event(self, **fields: Any) -> None:
        assert self._events
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        if self._events:
            self._events.close()
