"""A training run, from a config to a model and a report."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from satjax import initial, storage
from satjax.config import inherit_min_area, open_keys, samples_at_once, settle
from satjax.data import records
from satjax.data.batches import Loader
from satjax.data.dataset import Dataset
from satjax.errors import RunError, UserError
from satjax.geo.class_weights import class_weights
from satjax.inference.periodic import PeriodicProbe
from satjax.messages import aligned, counted, first_line, say, share_table
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_tuning import enable_kernels, tune_kernels
from satjax.outputs import Outputs
from satjax.storage import PathLike
from satjax.tasks.build import Target, build_task, settle_crop_size
from satjax.teaching import Teacher
from satjax.threads import usable_cores
from satjax.training import costs, hardware, processes, sharding
from satjax.training.checkpoints import Checkpoints, saved_steps
from satjax.training.logs import Log
from satjax.training.loop import Loop
from satjax.training.optimiser import adamw
from satjax.training.rollback import roll_back_on_refusal
from satjax.training.step import Program, state_shapes
from satjax.training.workdir import (
    claim,
    default_workdir,
    mark_record,
    read_record,
    refuse_changes,
    report_changes,
    write_record,
)
from satjax.weights.pretrained import Pretrained

_CHECKPOINTS_IN_A_RUN = 10  # Unless checkpoint_every is set.
_LEAST_SPREAD_DEGREES = 0.01


class Result(NamedTuple):
    workdir: Path
    step: int
    signal: int | None  # The signal that stopped the run before its last step, if one did.


def train(config: ConfigDict, workdir: PathLike | None = None) -> Result:
    """Trains in `workdir`, or resumes the run that is there. Each process of a run makes the same call."""
    if workdir is not None:
        storage.resolve_output_path(workdir, "--workdir")
    free_keys, config = open_keys(config), settle(config)
    _settle_data_keys(config)
    folder = default_workdir(config) if workdir is None else Path(workdir).expanduser()
    with processes.joined(), storage.needing_space(folder), _needing_memory(), contextlib.ExitStack() as stack:
        with processes.together():
            # Only the first process writes there, so the others need a folder that they are known to share with it.
            hardware.keep_compiled_programs(folder.absolute() / "compiled" if jax.process_count() > 1 else None)
            compute = Compute.for_device(jax.local_devices()[0], config.precision, config.remat)
            resumed = _resumed_record(folder)
            inherit_min_area(config, resumed)
            weights, teacher = initial.follow(config, free_keys, resumed), None if resumed else Teacher.open(config)
            taught = resumed["dataset"]["teacher"] if resumed else teacher and teacher.describe()
            settle_crop_size(config, build_task(config, (), compute, Target(teacher=taught or None)))
        dataset = _open(config, folder, weights, teacher, stack)
        program, loader, flops = _assemble(config, dataset, compute)
        checkpoints = Checkpoints(folder / "checkpoints", config.keep_checkpoints)
        stack.enter_context(contextlib.closing(checkpoints))
        state = checkpoints.restore(program.shapes) if checkpoints.latest_step else program.initialise(config.seed)
        with processes.together():
            state = initial.load(state, weights, config, dataset) if weights else state
            state = teacher.load(state, dataset) if teacher else state
        del weights, teacher
        start = checkpoints.latest_step
        log = stack.enter_context(contextlib.closing(Log(folder, start, dataset.synthetic)))
        with processes.together():
            probe = PeriodicProbe.open(config, dataset, program, is_resumed=start > 0)
        outputs = Outputs(folder, config, dataset, program, log, probe)
        # Also on a resume: the last run may have been killed between its checkpoint and its model.
        last = processes.by_first(lambda: log.lines[-1] if log.lines else {})
        scores = {name: value for name, value in last.items() if name.startswith("val_")}
        if start == config.steps:
            say("This run is complete. Raise steps to train on.")
            outputs.publish(start, state, scores)
            return Result(folder, start, None)
        if start:
            say(f"Resuming at step {start:,}.")
        if scores:
            outputs.save_if_best(start, state, scores)
        batches = loader.batches(start * config.batch_size, config.steps * config.batch_size)
        ideal_rate = (config.peak_tflops or 0) * 1e12 * jax.device_count() or hardware.peak_flops(compute)
        loop = Loop(
            program, config, checkpoints, log, outputs.validate, outputs.publish, ideal_rate / flops, folder / "profile"
        )
        return Result(folder, *loop.run(state, start, batches, loader.empty()))


@contextlib.contextmanager
def _needing_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"A device ran out of memory ({first_line(error)}). Lower micro_batch_size, or set remat=true or "
            "sharding=fsdp. Only the first can change a result, through BatchNorm. satjax plan shows what should fit."
        ) from error


def _settle_data_keys(config: ConfigDict) -> None:
    config.data.threads = config.data.threads or usable_cores()
    holders = {
        key: config.data
        for key in ("path", "val_path", "labels", "val_labels", "unlabelled_path")
        if key in config.data
    }
    holders |= dict.fromkeys(config.get("probe", ()), config.get("probe"))
    for key, holder in holders.items():
        if holder[key] and holder[key].strip() and not holder[key].startswith(records.PREFIX):
            holder[key] = str(Path(holder[key]).expanduser().absolute())


def _resumed_record(folder: Path) -> dict[str, Any] | None:
    return read_record(folder) if saved_steps(folder / "checkpoints") else None


def _open(
    config: ConfigDict, folder: Path, weights: Pretrained | None, teacher: Teacher | None, stack: contextlib.ExitStack
) -> Dataset:
    """Claims `folder` and opens the data. The first process leads, so the others find its index and its record."""
    mark = processes.by_first(lambda: uuid.uuid4().hex)
    digests = processes.gather(storage.digest(config.to_dict() | {"data": dict(config.data) | {"threads": 0}}))
    with processes.together(), storage.needing_space(folder):
        if len(set(digests)) > 1:
            raise UserError("The processes were given different configs. Start all with the same arguments.")
        if processes.is_first():
            stack.enter_context(claim(folder))
            stack.enter_context(roll_back_on_refusal(folder))
            dataset = _open_as_first(config, folder, weights, teacher, mark)
    with processes.together():
        if not processes.is_first():
            record = read_record(folder)
            if not record or record["launch"] != mark:
                raise UserError(f"{folder} is not the folder that process 0 sees. Put --workdir on a shared disk.")
            config.steps, config.checkpoint_every = record["steps"], record["checkpoint_every"]
            dataset = Dataset.open(
                config, folder, record["dataset"]["initial_weights"], record["dataset"], measure=False
            )
    return dataset


def _open_as_first(
    config: ConfigDict, folder: Path, weights: Pretrained | None, teacher: Teacher | None, mark: str
) -> Dataset:
    """Checks the config and the data against the run in `folder`, fills in `config.steps`, and writes the record."""
    start = max(saved_steps(folder / "checkpoints"), default=0)
    if not start and (folder / "model").exists():
        raise UserError(f"{folder} holds a model, but no checkpoint to resume from. Choose another --workdir.")
    record = read_record(folder) if start else None
    if record:
        refuse_changes(folder, record, config)
    origin = record["dataset"]["initial_weights"] if record else weights and initial.describe(weights, config)
    dataset = Dataset.open(
        config, folder, origin or None, record and record["dataset"], teacher=teacher.describe() if teacher else None
    )
    config.steps = config.steps or -(-config.epochs * dataset.train.epoch // config.batch_size)
    config.checkpoint_every = config.checkpoint_every or -(-config.steps // _CHECKPOINTS_IN_A_RUN)
    if config.steps * config.batch_size >= 2**32:
        raise UserError(f"{config.steps:,} steps of {config.batch_size:,} exceed 2^32 samples. Lower epochs or steps.")
    if record:
        dataset = dataset.resumed(record["dataset"], config.data.allow_changes)
        if config.steps < start:
            raise UserError(
                f"The run in {folder} is at step {start}, past steps={config.steps}. Raise steps or epochs."
            )
        if config.steps == record["steps"] == start:
            mark_record(folder, mark)
            return dataset
        report_changes(record, config)
    dataset = initial.read_as(dataset, weights, config) if weights else dataset
    dataset = teacher.reading(dataset) if teacher else dataset
    write_record(folder, config, dataset.record(), mark)
    dataset.write_file_states(folder)
    return dataset


def _assemble(config: ConfigDict, dataset: Dataset, compute: Compute) -> tuple[Program, Loader, int]:
    """Lays the run out on the devices, and says how. The number is one sample's FLOPs."""
    # For shapes and FLOPs alone. cuDNN would hide attention's products from the count.
    source, target = dataset.train, _target(config, dataset)
    task = build_task(config, dataset.bands, dataclasses.replace(compute, cudnn=False), target)
    loader = Loader(source, config.batch_size, (0,), dataset.ground, config.seed, config.data.threads)
    example, optimiser = loader.empty(), adamw(config, task)
    shapes = state_shapes(task, optimiser, example)
    devices, machines = hardware.survey()
    with processes.together():
        group, layout = sharding.choose_group(config, (shapes, shapes.variables.params), machines)
    mesh = sharding.make_mesh(devices, group)
    rows = sharding.Rows(config.batch_size, samples_at_once(config), mesh.size)

    _describe_data(config, dataset)
    weights = sum(leaf.size for leaf in jax.tree.leaves(shapes.variables.weights))
    parts = f", in {rows.micro_batches} parts," if rows.micro_batches > 1 else ""
    spread = f" of {jax.process_count()} processes" if jax.process_count() > 1 else ""
    say(
        f"Model: {config.task} {config.model.name}, {weights:,} parameters; {counted(config.steps, 'step')} of "
        f"{config.batch_size}{parts} in {np.dtype(compute.dtype)} on "
        f"{counted(mesh.size, f'{compute.platform.upper()} device')}{spread}."
    )
    if teacher := dataset.teacher:
        kind = "frozen" if config.teacher.frozen else "learning beside the student"
        say(f"Teacher: {teacher['model']['name']} at {teacher['input_size']} pixels, {kind}.")
    if mesh.size > 1:
        say(layout)
    compute = enable_kernels(compute, config.kernels, processes.gather)
    placed = build_task(config, dataset.bands, dataclasses.replace(compute, mesh=mesh), target)
    program = Program(placed, optimiser, example, rows.micro_batches, shapes)
    trace = functools.partial(program.trace_loss, example, rows.per_device * mesh.size)
    tune_kernels(compute.kernels, trace, differentiate=True, gather=processes.gather)
    loader = dataclasses.replace(loader, rows=rows.local_samples(mesh))
    return program, loader, costs.training_flops(task, shapes.variables, example)


def _target(config: ConfigDict, dataset: Dataset) -> Target:
    source, target = dataset.train, Target(new_bands=dataset.new_bands, teacher=dataset.teacher)
    if source.masks:
        weights = class_weights(config.loss.class_weights, source.masks.legend, source.class_pixels)
        return target._replace(classes=len(source.class_pixels), class_weights=weights)
    if source.coordinates:
        places = np.array([source.coordinates[raster.header.path] for raster in source.rasters])
        target = target._replace(coordinates=(tuple(places.mean(0)), tuple(places.std(0).clip(_LEAST_SPREAD_DEGREES))))
    labels = source.labels
    return target._replace(classes=len(labels.classes), multi_label=labels.multi_label) if labels else target


def _describe_data(config: ConfigDict, dataset: Dataset) -> None:
    source, reference = dataset.train, dataset.ground.reference
    crops = "" if source.labels else f"{counted(len(source.sampler), 'crop')} an epoch, "
    files = counted(len({raster.header.path for raster in source.rasters}), "file")
    say(
        f"Data: {files}, {crops}{source.dtype} {','.join(source.names)}; "
        f"reference GSD {f'{reference:.3g} m' if reference else 'unknown'}."
    )
    if source.labels:
        say(f"Classes, {'any number' if source.labels.multi_label else 'one'} an image: {source.labels}.")
    if source.masks:
        parts = {
            name: own.class_pixels.tolist() for name, own in (("Training", source), ("Validation", dataset.val)) if own
        }
        names = [" ".join(dict.fromkeys([str(each.code), each.name])) for each in source.masks.legend.classes]
        say(aligned(share_table(names, parts)))
    if source.is_labelled and not dataset.val:
        say("Nothing is validated, and the last model is kept.")
    if source.is_labelled and not config.init:
        say("Training from scratch. Pretrained weights, given as init, usually do much better.")
