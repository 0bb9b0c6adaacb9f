"""Compiles a config's programs for compile-only GPUs. `test_compilation` runs it in a subprocess."""

import dataclasses
import enum
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks.compile_target import CompileTarget
from benchmarks.pretrain_step import recipe
from benchmarks.random_model import save_random_model
from satjax.data.types import Band, Batch, blank_batch
from satjax.inference.network import Network
from satjax.inference.passes import Runner
from satjax.inference.programs import Programs, Recipe
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task, settle_crop_size
from satjax.teaching import Teacher
from satjax.tracing import Trace
from satjax.training import sharding
from satjax.training.optimiser import adamw
from satjax.training.step import Program
from satjax.weights.pretrained import open_pretrained

# A prime that divides no other dimension, so that an array has a batch axis exactly if this divides its size.
SAMPLES_PER_DEVICE = 23
CLASS_COUNT = 3
OPTICAL_BANDS = tuple(Band(name, 128, 64) for name in ("red", "green", "blue", "nir", "ndsm"))
RADAR_BANDS = (Band("vv", -12, 4), Band("vh", -19, 4))


class Stage(enum.Enum):
    """The last stage of compilation. For a tiny step, each takes about 3, 10 and 50 CPU-seconds in total."""

    LOWERING = enum.auto()  # Includes JAX's checks for cuDNN, and Triton's compilation to PTX.
    PARTITIONING = enum.auto()  # XLA's passes up to layout assignment, which include SPMD partitioning.
    CODE_GENERATION = enum.auto()


class CompileRequest(NamedTuple):
    config_spec: str
    overrides: dict[str, Any]
    target: CompileTarget
    stage: Stage
    program_names: tuple[str, ...]
    micro_batch_count: int = 1
    kernels: Literal["auto", "off"] = "off"


class CompiledProgram(NamedTuple):
    text: str  # StableHLO for Stage.LOWERING, otherwise HLO.
    output_sizes: list[int]


class LoweringRunner(Runner):
    def bound(self, function: Callable[[Any, Batch], Any], weights: Any) -> Callable[[Batch], Any]:
        """Returns a function that lowers the per-batch program of `Runner.bound` instead of running it."""

        def lower_program(batch: Batch) -> jax.stages.Lowered:
            trace = Trace.of(function, weights, batch)
            prepared = _create_shapes(jax.eval_shape(trace.prepare, weights), sharding.replicated(self.mesh))
            finish: Any = self.jit(trace.finish)
            return finish.lower(prepared, batch)

        return lower_program


class Compiler:
    def __init__(self) -> None:
        jax.config.update("jax_platforms", "cpu")

    def compile_programs(self, request: CompileRequest) -> dict[str, CompiledProgram]:
        """Compiles `request.program_names`, each of which is "step", "metrics", "predict" or "inference"."""
        with tempfile.TemporaryDirectory() as directory, request.target.patch_device_queries():
            builder = _ProgramBuilder(request, Path(directory))
            programs = {name: _compile_program(builder.lower(name), request.stage) for name in request.program_names}
        jax.clear_caches()
        return programs


@dataclasses.dataclass
class _ProgramBuilder:
    request: CompileRequest
    directory: Path

    @functools.cached_property
    def config(self) -> ConfigDict:
        """A frozen teacher is a saved model, so the request's "teacher." overrides go into that model's config."""
        config_spec, overrides = self.request.config_spec, self.request.overrides
        defaults = recipe(config_spec)
        if "teacher" not in defaults or not defaults.teacher.frozen:
            return recipe(config_spec, overrides)
        teacher_spec = "segment_upernet:tiny" if defaults.task == "segment" else "classify:tiny"
        teacher_keys = [key for key in overrides if key.startswith("teacher.")]
        teacher = recipe(teacher_spec, {key.replace("teacher.", "model."): overrides[key] for key in teacher_keys})
        student_overrides = {key: value for key, value in overrides.items() if key not in teacher_keys}
        return recipe(config_spec, student_overrides | {"teacher.init": str(self._save_model(teacher, "teacher"))})

    @property
    def bands(self) -> tuple[Band, ...]:
        return RADAR_BANDS if self.request.config_spec.startswith("sar_") else OPTICAL_BANDS

    @functools.cached_property
    def compute(self) -> Compute:
        return self.request.target.create_compute(self.config.precision, self.config.remat, self.request.kernels)

    @functools.cached_property
    def training_program(self) -> Program:
        teacher = Teacher.open(self.config)
        dataset_info = Target(CLASS_COUNT, teacher=teacher.describe() if teacher else None)
        task = build_task(self.config, self.bands, self.compute, dataset_info)
        settle_crop_size(self.config, task)
        program = Program(
            task, adamw(self.config, task), self._create_training_batch(1), self.request.micro_batch_count
        )
        assert all(leaf.size % SAMPLES_PER_DEVICE for leaf in jax.tree.leaves(program.shapes))
        return program

    def lower(self, program_name: str) -> jax.stages.Lowered:
        batch_size = SAMPLES_PER_DEVICE * self.request.target.device_count * self.request.micro_batch_count
        if program_name == "inference":
            return self._lower_inference(batch_size)
        program = self.training_program
        batch = _create_shapes(self._create_training_batch(batch_size), sharding.by_sample(program.mesh))
        return getattr(program, program_name).lower(program.shapes, batch)

    def _lower_inference(self, batch_size: int) -> Any:
        """Lowers the logits of a classifier or segmenter with test-time augmentation, or an encoder's features."""
        network = Network(open_pretrained(str(self._save_model(self.config, "model"))))
        runner = LoweringRunner(self.compute, batch_size)
        output, augmentation = ("logits", "flips") if network.task else ("pooled", "none")
        batch = blank_batch(batch_size, network.input_size, len(self.bands), "uint8")
        lower_program = Programs(network, runner)[Recipe(output, self.bands, network.input_size, augmentation)]
        return lower_program(_create_shapes(batch, sharding.by_sample(runner.mesh)))

    def _create_training_batch(self, batch_size: int) -> Batch:
        config = self.config
        class_count = CLASS_COUNT if config.task == "classify" else 0
        has_masks = config.task == "segment"
        batch = blank_batch(batch_size, config.data.crop_size, len(self.bands), "uint8", class_count, has_masks)
        return batch._replace(unlabelled=np.zeros(batch_size, bool)) if "teacher" in config and class_count else batch

    def _save_model(self, config: ConfigDict, name: str) -> Path:
        return save_random_model(self.directory / name, config, self.bands, range(CLASS_COUNT))


def _create_shapes(arrays: Any, array_sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array_sharding), arrays)


def _compile_program(lowered: jax.stages.Lowered, stage: Stage) -> CompiledProgram:
    options: dict[str, str | bool] = {"xla_early_exit_with_layouts": True} if stage is Stage.PARTITIONING else {}
    text = lowered.as_text() if stage is Stage.LOWERING else lowered.compile(options).as_text() or ""
    return CompiledProgram(text, [output.size for output in jax.tree.leaves(lowered.out_info)])
