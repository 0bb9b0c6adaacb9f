"""What a config would need of N GPUs, worked out without them and without its data."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from satjax import initial
from satjax.config import open_keys, samples_at_once, settle
from satjax.data.types import Band, blank_batch, takes_coordinates
from satjax.errors import UserError
from satjax.geo.bands import parse_bands
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task, settle_crop_size
from satjax.teaching import Teacher
from satjax.training import costs, sharding
from satjax.training.optimiser import adamw
from satjax.training.step import state_shapes

_USABLE_MEMORY = 0.9  # launch/process.sh lets JAX take this share.
_MOST_ROWS = 4096


def plan(config: ConfigDict, devices: int = 1, devices_per_host: int = 8, memory_gb: float = 80) -> dict[str, Any]:
    """Parameters, FLOPs and memory on each of `devices` GPUs that have bfloat16. Keys say which are estimates."""
    per_host = min(devices, devices_per_host)
    if per_host < 1 or devices % per_host or not 0 < memory_gb < 1e6:
        raise UserError(
            f"Cannot plan for {devices} devices of {memory_gb:g} GB, {per_host} to a host. "
            "All must be above 0, and --devices-per-host must divide --devices."
        )
    config = config.copy_and_resolve_references()
    config.data.path = config.data.path or "unread"  # Without one, the demo's small model would be planned.
    free_keys, config, memory = open_keys(config), settle(config), _USABLE_MEMORY * memory_gb * 1e9
    initial.follow(config, free_keys, None)
    key = next(key for key in ("use_bands", "bands", "default_bands") if config.data[key] is not None)
    names = [
        band.name for band in parse_bands(config.data[key], f"data.{key}") or () if band.name not in ("-", "alpha")
    ]
    compute = Compute.for_platform("gpu", True, config.precision, config.remat)
    # Tracing cuDNN's attention needs a GPU. XLA's keeps more, so the estimate errs on the safe side.
    bands, teacher = [Band(name, 0, 1) for name in names], Teacher.open(config)
    target = Target(teacher=teacher.describe() if teacher else None)
    task = build_task(config, bands, dataclasses.replace(compute, cudnn=False), target)
    settle_crop_size(config, task)
    kinds = int(config.task == "classify"), config.task == "segment", takes_coordinates(config.model)
    example = blank_batch(1, config.data.crop_size, len(names), "uint8", *kinds)
    shapes = state_shapes(task, adamw(config, task), example)
    params = shapes.variables.params
    group, layout = sharding.choose_group(config, (shapes, params), sharding.Hardware(devices, per_host, memory))
    rows = sharding.Rows(config.batch_size, samples_at_once(config), devices)
    state, gradient = sharding.device_bytes(shapes, group), sharding.device_bytes(params, group)

    def activations(count: int) -> int:
        return costs.working_bytes(task, shapes.variables, example, count)

    now = activations(rows.per_device)
    # The sum over micro-batches is a second gradient.
    room = memory - state - 2 * gradient
    flops = costs.training_flops(task, shapes.variables, example)
    return {
        "model": f"{config.task} {config.model.name}",
        "bands": names,
        "precision": np.dtype(compute.dtype).name,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(shapes.variables.weights)),
        "flops_per_image": flops,
        "flops_per_step": flops * config.batch_size,
        "devices": devices,
        "fsdp_group": group,
        "layout": layout,
        "batch_size": config.batch_size,
        "micro_batches": rows.micro_batches,
        "rows_per_device": rows.per_device,
        "usable_bytes_per_device": int(memory),
        "state_bytes_per_device": state,
        "gradient_bytes_per_device": gradient,
        "estimated_activation_bytes_per_device": now,
        "estimated_fit": now <= room,
        "estimated_largest_micro_batch": devices * _most_rows(activations, room, rows.per_device, now),
    }


def _most_rows(activations: Any, room: float, rows: int, needed: int) -> int:
    """Memory grows no faster than the rows, so scaling up stays within the room. A few rounds come close."""
    best = 0
    for _ in range(5):
        best = max(best, rows) if needed <= room else best
        guess = min(int(rows * room / needed), _MOST_ROWS)
        if best and guess <= 1.1 * best:
            break
        rows = guess if needed <= room else min(guess, rows // 2)
        if rows < 1:
            break
        needed = activations(rows)
    return max(best, rows) if needed <= room else best
