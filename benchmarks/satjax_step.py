"""satjax's side of the step benchmarks: the step that `satjax train` runs."""

import collections
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import satjax
from benchmarks.worker import peak_host_bytes
from satjax.data.types import Band, Batch
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_tuning import enable_kernels, tune_kernels
from satjax.tasks.build import Target, build_task
from satjax.training import allocator, sharding
from satjax.training.optimiser import adamw
from satjax.training.step import Program, was_skipped

CLASSES = {"classify": 10, "segment": 13}


class SatjaxStep:
    """Starts from stored crops, so its time includes the normalising and resizing that the peer is spared."""

    def __init__(self, config: ConfigDict, bands: int, compute: Compute | None = None):
        """With `compute`, its mesh is used in place of the first device."""
        if compute is None:
            mesh = sharding.make_mesh(jax.devices()[:1])
            compute = enable_kernels(Compute.for_mesh(mesh, config.precision, config.remat), config.kernels)
        self._compute = compute
        self._task, self._classes = config.task, CLASSES.get(config.task, 0)
        named = [Band(f"band{index}", 128, 74) for index in range(bands)]
        task: Any = build_task(config, named, self._compute, Target(self._classes))
        self._encoder = task.model.encoder
        self._crop = ((1 if self._classes else task.enlargement) * task.input_size,) * 2 + (bands,)
        self._step: Any = None
        self._sweeper = allocator.Sweeper(jax.block_until_ready)
        self._program = Program(task, adamw(config, task), self._random_batch(1))

    def describe(self) -> dict[str, Any]:
        device, encoder = jax.devices()[0], self._encoder
        return {
            "jax": jax.__version__,
            "device": device.device_kind,
            "platform": device.platform,
            "precision": np.dtype(self._compute.dtype).name,
            "cudnn_attention": self._compute.cudnn,
            "encoder": (encoder.width, getattr(encoder, "depths", encoder.block_count), getattr(encoder, "heads", 0)),
            "classes": self._classes,
            "patch": encoder.patch,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(self._program.shapes.variables.params)),
        }

    def lower(self, batch_size: int) -> jax.stages.Lowered:
        """Lowers the step from shapes alone, so that no device is needed."""
        return self._program.step.lower(self._program.shapes, self._get_batch_shapes(batch_size))

    def select_kernels(self, batch_size: int) -> list[dict[str, Any]]:
        """Runs the kernel check as `satjax train` does, and returns a record for each operation that it decides."""
        selection, batch = self._compute.kernels, self._get_batch_shapes(batch_size)
        if selection is None:
            return []
        results = tune_kernels(selection, lambda: self._program.trace_loss(batch, batch_size), differentiate=True)
        return [
            dict(zip(("operation", "shapes"), key.split(" ", 1), strict=True), config=selection.configs[key])
            | {name: getattr(result, name) for name in ("xla_ms", "kernel_ms", "error", "failures")}
            for key, result in results.items()
        ]

    def _get_batch_shapes(self, batch_size: int) -> Batch:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), self._random_batch(1))

    def compile(self, size: int) -> float:
        """Compiles for a batch size, and returns the seconds taken."""
        self.select_kernels(size)
        began, self._batch = time.perf_counter(), self._program.place(self._random_batch(size))
        self._step = self._program.step.lower(self._program.shapes, self._batch).compile()
        seconds, self._initialise = time.perf_counter() - began, self._program.initialise.lower(0).compile()
        return seconds

    def prepare(self, size: int) -> float:
        """Gets ready to step, and returns the seconds taken to compile."""
        seconds = 0.0 if self._step else self.compile(size)
        self._state = self._initialise(0)
        return seconds

    def time(self, steps: int) -> float:
        """Seconds a step."""
        began, pending = time.perf_counter(), []
        for _ in range(steps):
            self._state, metrics = self._step(self._state, self._batch)
            pending.append(metrics)
        self._sweeper.sweep_after(*pending)
        jax.block_until_ready(self._state)
        seconds = (time.perf_counter() - began) / steps
        if was_skipped(metrics):
            raise FloatingPointError("The loss is not finite.")
        return seconds

    def train(self, spec: str, keys: dict[str, Any]) -> list[dict[str, float]]:
        """The log of a whole run."""
        with tempfile.TemporaryDirectory() as folder:
            satjax.train(satjax.load_config(spec, keys), folder)
            return list(map(json.loads, Path(folder, "metrics.jsonl").read_text(encoding="utf-8").splitlines()))

    def peak_bytes(self) -> int:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_host_bytes()

    def profile(self) -> list[dict[str, Any]]:
        """One step's operations, the longest first. Those of one kind, shape and origin are added up."""
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                self.time(1)
            trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        on_gpu = self._compute.platform == "gpu"
        described = _describe_operations(self._step.as_text())
        times, calls = collections.Counter[str](), collections.Counter[str]()
        lines = (line for plane in trace.planes for line in plane.lines if ("GPU" in plane.name) == on_gpu)
        for line in lines:
            if line.name.startswith("Stream" if on_gpu else "tf_XLA"):
                for event in line.events:
                    if not event.name.startswith(("end: ", "Thread", "Thunk", "while")):
                        name = described.get(event.name.replace(".", "_"), event.name[:100])
                        times[name] += int(event.duration_ns)
                        calls[name] += 1
        return [{"operation": name, "calls": calls[name], "ms": ns / 1e6} for name, ns in times.most_common(200)]

    def _random_batch(self, size: int) -> Batch:
        pixels = np.random.default_rng(0).integers(0, 256, (size, *self._crop), np.uint8)
        ones, sides = np.ones(size, np.float32), np.full(size, self._crop[0], np.int32)
        batch = Batch(pixels, np.ones(pixels.shape[:3], bool), sides, ones, np.arange(size, dtype=np.uint32), ones)
        if self._task == "segment":
            return batch._replace(width=sides, mask=pixels[..., 0] % self._classes)
        if self._task == "classify":
            return batch._replace(width=sides, label=np.eye(self._classes, dtype=bool)[np.arange(size) % self._classes])
        return batch


def _describe_operations(program: str) -> dict[str, str]:
    """For each operation's name, its kind, its result's shape and the end of its path in the model."""
    described = {}
    for name, shape, rest in re.findall(r"^ +(?:ROOT )?%(\S+) = (.+?) [\w-]+\((.*)$", program, re.MULTILINE):
        origin = re.search(r'op_name="([^"]*)"', rest)
        path = re.sub(r"\.\d+", "", origin[1])[-70:] if origin else ""
        kind, result = name.rstrip("0123456789."), re.sub(r"\{.*?\}", "", shape)[:80]
        described[name.replace(".", "_")] = f"{kind} {result} {path}"
    return described
