"""The Laplacian heads' last layers on selected patches: a gather, GELU, a linear layer, GELU and a linear layer.

The hidden layer is never stored. The backward pass computes it again.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from satjax.ops import linear
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelConfig
from satjax.ops.kernels import launch
from satjax.ops.kernels.gelu import compute_gelu, compute_gelu_and_derivative

_WIDTHS = (16, 32, 64, 128, 256)  # Both weights stay in shared memory.
_MAX_OUTPUT_COUNT = 64


@triton.jit
def _get_offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _locate_tile(
    tile: tl.tensor,
    indices_ptr: tl.tensor,
    PATCHES: tl.constexpr,
    SELECTED: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Returns the tile's first pixel in the input and in the output, and a mask of its rows."""
    TILES_PER_PATCH: tl.constexpr = (PIXELS + BLOCK_M - 1) // BLOCK_M
    output_patch, first_pixel = tile // TILES_PER_PATCH, tile % TILES_PER_PATCH * BLOCK_M
    input_patch = output_patch // SELECTED * PATCHES + tl.load(indices_ptr + output_patch)
    mask = (first_pixel + tl.arange(0, BLOCK_M)[:, None] < PIXELS) | (PIXELS % BLOCK_M == 0)
    return input_patch.to(tl.int64) * PIXELS + first_pixel, tl.cast(output_patch, tl.int64) * PIXELS + first_pixel, mask


@triton.jit
def _pixel_mlp_forward(
    x_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    y_ptr: tl.tensor,
    TILES: tl.constexpr,
    PATCHES: tl.constexpr,
    SELECTED: tl.constexpr,
    PIXELS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    PART: tl.constexpr = HIDDEN // PARTS
    outputs = tl.arange(0, BLOCK_O)
    w1, b1, w2 = (), (), ()
    for part in tl.static_range(PARTS):
        w1 += (tl.load(w1_ptr + part * PART * INPUTS + _get_offsets(PART, INPUTS, INPUTS)),)
        b1 += (tl.load(b1_ptr + part * PART + _get_offsets(1, PART, PART)),)
        w2 += (tl.load(w2_ptr + part * PART + _get_offsets(BLOCK_O, PART, HIDDEN), outputs[:, None] < OUTPUTS, 0.0),)
    b2 = tl.load(b2_ptr + outputs, outputs < OUTPUTS, 0.0)
    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        source, target, mask = _locate_tile(tile, indices_ptr, PATCHES, SELECTED, PIXELS, BLOCK_M)
        x = tl.load(x_ptr + source * INPUTS + _get_offsets(BLOCK_M, INPUTS, INPUTS), mask, 0.0)
        activation = compute_gelu(x.to(tl.float32)).to(x.dtype)
        y = tl.zeros((BLOCK_M, BLOCK_O), tl.float32)
        for part in tl.static_range(PARTS):
            y = tl.dot(compute_gelu(tl.dot(activation, w1[part].T) + b1[part]).to(x.dtype), w2[part].T, y)
        offsets = _get_offsets(BLOCK_M, BLOCK_O, OUTPUTS)
        tl.store(y_ptr + target * OUTPUTS + offsets, y + b2[None, :], mask & (outputs[None, :] < OUTPUTS))


@triton.jit
def _pixel_mlp_backward(
    x_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    is_selected_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    db1_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    dw1_ptr: tl.tensor,
    activation_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    TILES: tl.constexpr,
    PATCHES: tl.constexpr,
    SELECTED: tl.constexpr,
    PIXELS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_O: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """The hidden axis comes first in each product, so that BLOCK_M may be smaller than a tensor core's tile."""
    PART: tl.constexpr = HIDDEN // PARTS
    outputs = tl.arange(0, BLOCK_O)
    w1, b1, w2, dw1, db1, dw2 = (), (), (), (), (), ()
    for part in tl.static_range(PARTS):
        w1 += (tl.load(w1_ptr + part * PART * INPUTS + _get_offsets(PART, INPUTS, INPUTS)),)
        b1 += (tl.load(b1_ptr + part * PART + _get_offsets(PART, 1, 1)),)
        w2 += (tl.load(w2_ptr + part * PART + _get_offsets(BLOCK_O, PART, HIDDEN), outputs[:, None] < OUTPUTS, 0.0),)
        dw1 += (tl.zeros((PART, INPUTS), tl.float32),)
        db1 += (tl.zeros((PART,), tl.float32),)
        dw2 += (tl.zeros((PART, BLOCK_O), tl.float32),)
    input_offsets = _get_offsets(BLOCK_M, INPUTS, INPUTS)
    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        source, target, mask = _locate_tile(tile, indices_ptr, PATCHES, SELECTED, PIXELS, BLOCK_M)
        x = tl.load(x_ptr + source * INPUTS + input_offsets, mask, 0.0)
        dy_offsets = _get_offsets(BLOCK_M, BLOCK_O, OUTPUTS)
        dy = tl.load(dy_ptr + target * OUTPUTS + dy_offsets, mask & (outputs[None, :] < OUTPUTS), 0.0)
        activation, x_derivative = compute_gelu_and_derivative(x.to(tl.float32))
        activation, x_derivative = activation.to(x.dtype), x_derivative.to(x.dtype)
        dx = tl.zeros((INPUTS, BLOCK_M), tl.float32)
        next_dw1, next_db1, next_dw2 = (), (), ()
        for part in tl.static_range(PARTS):
            hidden, derivative = compute_gelu_and_derivative(tl.dot(w1[part], activation.T) + b1[part])
            next_dw2 += (tl.dot(hidden.to(x.dtype), dy, dw2[part]),)
            dz = tl.dot(w2[part].T, dy.T) * derivative
            next_db1 += (db1[part] + tl.sum(dz, 1),)
            dz = dz.to(x.dtype)
            if dw1_ptr is not None:
                next_dw1 += (tl.dot(dz, activation, dw1[part]),)
            else:
                tl.store(dz_ptr + target * HIDDEN + part * PART + _get_offsets(BLOCK_M, PART, HIDDEN), dz.T, mask)
            dx = tl.dot(w1[part].T, dz, dx)
        db1, dw2 = next_db1, next_dw2
        if dw1_ptr is not None:
            dw1 = next_dw1
        else:
            tl.store(activation_ptr + target * INPUTS + input_offsets, activation, mask)
        tl.store(dx_ptr + source * INPUTS + input_offsets, dx.to(x.dtype).T * x_derivative, mask)
    for part in tl.static_range(PARTS):
        first_unit = tl.program_id(0) * HIDDEN + part * PART
        tl.store(db1_ptr + first_unit + tl.arange(0, PART), db1[part])
        tl.store(dw2_ptr + first_unit * BLOCK_O + _get_offsets(PART, BLOCK_O, BLOCK_O), dw2[part])
        if dw1_ptr is not None:
            tl.store(dw1_ptr + first_unit * INPUTS + _get_offsets(PART, INPUTS, INPUTS), dw1[part])
    TILES_PER_PATCH: tl.constexpr = (PIXELS + BLOCK_M - 1) // BLOCK_M
    for patch in range(tl.program_id(0), TILES // TILES_PER_PATCH // SELECTED * PATCHES, tl.num_programs(0)):
        if tl.load(is_selected_ptr + patch) == 0:
            for first_pixel in range(0, PIXELS, BLOCK_M):
                start = (tl.cast(patch, tl.int64) * PIXELS + first_pixel) * INPUTS
                is_pixel = first_pixel + tl.arange(0, BLOCK_M)[:, None] < PIXELS
                tl.store(dx_ptr + start + input_offsets, tl.zeros((BLOCK_M, INPUTS), tl.float32), is_pixel)


def list_configs(x: Any, indices: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> list[KernelConfig]:
    if not set(w1.shape) <= set(_WIDTHS) or w2.shape[0] > _MAX_OUTPUT_COUNT:
        return []
    part_count = max(w1.shape[0] // 128, 1)
    warps_4 = {"BLOCK_M": 64, "PARTS": part_count, "programs_per_core": 2, "num_warps": 4, "num_stages": 3}
    warps_8 = warps_4 | {"programs_per_core": 1, "num_warps": 8}
    warps_16 = warps_8 | {"PARTS": 1, "num_warps": 16, "num_stages": 2}
    # Accumulating the first weight's gradient in registers saves three passes over memory, and spills a little.
    return [
        KernelConfig(warps_4, warps_16 | {"BLOCK_M": 32, "accumulates_weight": True}),
        KernelConfig(warps_4 | {"num_stages": 2}, warps_8 | {"BLOCK_M": 32, "accumulates_weight": True}),
        KernelConfig(warps_8 | {"BLOCK_M": 128}, warps_16 | {"accumulates_weight": False}),
    ]


def apply_kernel(config: KernelConfig, compute: Compute, *arrays: Any) -> Array:
    """Computes `fused_heads.apply_pixel_mlp`."""
    (output_count, hidden_width), input_width = arrays[4].shape, arrays[0].shape[-1]

    def get_launch_options(x: Array, indices: Array, tiles: dict[str, Any]) -> tuple[tuple[int], int, dict[str, Any]]:
        """Returns the grid, the number of selected pixels, and the constants."""
        pixel_count = math.prod(x.shape[2:-1])
        constants = dict(tiles, PATCHES=x.shape[1], SELECTED=indices.shape[1], PIXELS=pixel_count, INPUTS=input_width)
        constants |= {"HIDDEN": hidden_width, "OUTPUTS": output_count}
        constants |= {"BLOCK_O": max(triton.next_power_of_2(output_count), 16)}
        constants |= {"TILES": indices.size * triton.cdiv(pixel_count, tiles["BLOCK_M"])}
        grid = (launch.get_program_count(constants.pop("programs_per_core"), constants["TILES"], compute),)
        return grid, indices.size * pixel_count, constants

    def launch_forward(x: Array, indices: Array, *weights: Array) -> Array:
        grid, row_count, constants = get_launch_options(x, indices, config.forward)
        outputs = (jax.ShapeDtypeStruct((*indices.shape, *x.shape[2:-1], output_count), x.dtype),)
        flop_count = 2 * row_count * hidden_width * (input_width + output_count)
        inputs = x, indices, *weights
        return launch.launch_kernel(_pixel_mlp_forward, inputs, outputs, grid, compute, flop_count, **constants)[0]

    def launch_backward(x: Array, indices: Array, *others: Array) -> tuple[Any, ...]:
        grid, row_count, constants = get_launch_options(x, indices, config.backward)
        accumulates_weight = constants.pop("accumulates_weight")
        is_selected = (indices[:, None, :] == jnp.arange(x.shape[1])[:, None]).any(-1).astype(jnp.int32)
        shapes = (hidden_width,), (hidden_width, constants["BLOCK_O"]), (hidden_width, input_width)
        *sums, dw1 = (jax.ShapeDtypeStruct((*grid, *shape), jnp.float32) for shape in shapes)
        operands = [jax.ShapeDtypeStruct((row_count, width), x.dtype) for width in (input_width, hidden_width)]
        outputs = (x, *sums, dw1, None, None) if accumulates_weight else (x, *sums, None, *operands)
        flop_count = 2 * row_count * hidden_width * ((2 + accumulates_weight) * input_width + 2 * output_count)
        inputs = x, indices, is_selected, *others
        return launch.launch_kernel(_pixel_mlp_backward, inputs, outputs, grid, compute, flop_count, **constants)

    def run_forward(_: bool, x: Array, indices: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> tuple[Array, Any]:
        weights = linear.cast_weight(w1, compute), b1, linear.cast_weight(w2, compute)
        return compute.map_shards(launch_forward, (x, indices), (*weights, b2)), (x, indices, weights)

    def run_backward(residuals: Any, dy: Array) -> tuple[Any, ...]:
        x, indices, weights = residuals
        dx, db1, dw2, dw1, activation, dz = compute.map_shards(launch_backward, (x, indices, dy), weights)
        dw1 = linear.compute_gradients(activation, weights[0], dz, compute)[1] if dw1 is None else dw1.sum(0)
        db2 = dy.reshape(-1, output_count).sum(0, jnp.float32)
        return dx, None, dw1, db1.sum(0), dw2.sum(0).T[:output_count], db2

    return launch.define_vjp(run_forward, run_backward)(*arrays)
