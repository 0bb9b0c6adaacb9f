"""Runs a memory-hungry function on a few samples at a time, within each device's share of the batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from satjax.ops.compute_config import Compute
from satjax.ops.primitives import in_order
from satjax.tasks.task import Tree


def map_chunks(function: Callable[[Tree, Tree], Tree], weights: Tree, rows: Tree, size: int, compute: Compute) -> Tree:
    """`function(weights, rows)`, where all of `rows` and of the result have the batch as their first axis."""
    return _scan(lambda *both: (None, function(*both)), weights, rows, size, compute)[1]


def sum_chunks(
    function: Callable[[Tree, Tree, Tree], tuple[Array, Tree]],
    weights: Tree,
    inputs: Tree,
    targets: Tree,
    size: int,
    compute: Compute,
) -> tuple[Array, Tree]:
    """`function(weights, inputs, targets)`, which gives a scalar loss and extras, all summed over samples.

    The loss is differentiable in `weights` and `inputs`. Each chunk's gradient is taken right after its
    value, so activations are neither kept for the whole batch nor computed twice. A sample whose targets are
    all zeros must add nothing.
    """
    if compute.plain:
        return function(weights, inputs, targets)

    @jax.custom_vjp
    def total(weights: Tree, inputs: Tree, targets: Tree) -> tuple[Array, Tree]:
        return _scan(lambda w, rows: (function(w, *rows), None), weights, (inputs, targets), size, compute)[0]

    def with_gradient(weights: Tree, rows: Tree) -> tuple[Tree, Tree]:
        value, (d_weights, d_inputs) = jax.value_and_grad(function, (0, 1), has_aux=True)(weights, *rows)
        return (value, d_weights), d_inputs

    def forward(weights: Tree, inputs: Tree, targets: Tree) -> tuple[Any, Tree]:
        (value, d_weights), d_inputs = _scan(with_gradient, weights, (inputs, targets), size, compute)
        return value, (d_weights, d_inputs)

    def backward(gradients: Tree, cotangents: tuple[Array, Tree]) -> Tree:
        return *jax.tree.map(lambda gradient: (gradient * cotangents[0]).astype(gradient.dtype), gradients), None

    total.defvjp(forward, backward)
    loss, extras = total(weights, inputs, targets)
    return loss, jax.lax.stop_gradient(extras)


def _scan(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]],
    weights: Tree,
    rows: Tree,
    size: int,
    compute: Compute,
) -> tuple[Tree, Tree]:
    """Sums the function's first result over the chunks, and joins its second."""
    local = functools.partial(_local_scan, function, size, compute)
    if compute.mesh is None or compute.mesh.size == 1:
        return local(weights, rows)
    axes = compute.mesh.axis_names

    # A scan over the sharded batch axis itself would gather it onto every device.
    def on_each_device(weights: Tree, rows: Tree) -> tuple[Tree, Tree]:
        summed, joined = local(weights, rows)
        return jax.lax.psum(summed, axes), joined

    specs = PartitionSpec(), PartitionSpec(axes)
    return jax.shard_map(on_each_device, mesh=compute.mesh, in_specs=specs, out_specs=specs, check_vma=False)(
        weights, rows
    )


def _local_scan(
    function: Callable[[Tree, Tree], tuple[Tree, Tree]], size: int, compute: Compute, weights: Tree, rows: Tree
) -> tuple[Tree, Tree]:
    count = len(jax.tree.leaves(rows)[0])
    chunks = -(-count // max(size, 1))
    if chunks == 1:
        return function(weights, rows)
    size = -(-count // chunks)

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, size, *x.shape[1:])

    # Jitted so that finding the shapes and scanning share one trace.
    function, weights = jax.jit(function), jax.tree.map(lambda x: in_order(x, compute), weights)

    def body(sums: Tree, chunk: Tree) -> tuple[Tree, Tree]:
        summed, joined = function(weights, chunk)
        return jax.tree.map(jnp.add, sums, summed), joined

    stacked = jax.tree.map(split, rows)
    shapes = jax.eval_shape(function, weights, jax.tree.map(lambda x: x[0], stacked))[0]
    sums, joined = jax.lax.scan(body, jax.tree.map(jnp.zeros_like, shapes), stacked)
    return sums, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], joined)
