"""Against the official Scale-MAE code's values, through the step that trains."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from benchmarks import parity
from satjax.ops.compute_config import Compute
from satjax.training.sharding import make_mesh

TWO_SAMPLES = 2 * 112 * 112 * 12  # Of the high head's largest activation.


def run(devices, precision, copies, group=1, micro_batches=1, **changes):
    compute = Compute.for_mesh(make_mesh(jax.devices()[:devices], group), precision)
    return parity.run(dataclasses.replace(compute, chunk_elements=TWO_SAMPLES, **changes), copies, micro_batches)


def collectives(program):
    """The kind and the shape of each array that passes between devices."""
    found = re.findall(r"= (.*) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", program)
    return [
        (kind, tuple(int(size) for size in shape.split(",") if size))
        for results, kind in found
        for shape in re.findall(r"\w\[([\d,]*)\]", results)
    ]


def above(errors, bound):
    return {name: error for name, error in errors.items() if not error < bound}


@pytest.mark.parametrize("plain", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_device(plain):
    errors, _ = run(1, "float32", copies=2, plain=plain)
    assert sum(name.startswith("out/") for name in errors) == 7
    assert not above(errors, 1e-4)


@pytest.mark.slow
def test_two_devices_exchange_nothing_but_sums():
    errors, program = run(2, "float32", copies=3)  # Three samples a device, so the last chunk is padded.
    assert not above(errors, 1e-4)
    assert {kind for kind, _ in collectives(program)} == {"all-reduce"}
    # An all-reduce can gather too, so what is summed must be no more than the gradients and a few metrics.
    summed = sum(np.prod(shape) for _, shape in collectives(program))
    assert summed < 1.05 * sum(tensor.size for tensor in parity.golden.section("grads").values())


@pytest.mark.slow
def test_fsdp_with_accumulation_and_remat_gathers_weights_alone():
    errors, program = run(2, "float32", copies=14, group=2, micro_batches=2, remat=True)
    assert not above(errors, 1e-4)
    moved = collectives(program)
    assert "all-gather" in {kind for kind, _ in moved}
    # A device has 7 samples at a time. No axis of a weight is a multiple of 7, and every activation has one.
    assert [(kind, shape) for kind, shape in moved if np.prod(shape) % 7 == 0] == []


def test_bfloat16_error_is_bounded():
    errors, program = run(1, "bfloat16", copies=1)
    assert "bf16" in program
    assert not above(errors, parity.BOUNDS["bfloat16"])
    assert errors["out/loss"] < 1e-3
    assert np.median(list(errors.values())) < 0.015
