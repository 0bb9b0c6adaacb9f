"""Each kernel against the plain form, in Triton's interpreter, on shapes that do not divide its tiles."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from satjax.ops import fused, fused_heads, kernel_tuning, resampling
from satjax.ops.compute_config import Compute
from satjax.ops.kernel_selection import KernelRequest, KernelSelection
from satjax.ops.windows import WindowLayout

COMPUTE = Compute(platform="gpu", kernels=KernelSelection(90, core_count=2, use_defaults=True))


def create_request(operation, *shapes, **options):
    structs = [jax.ShapeDtypeStruct(shape, jnp.float32) if isinstance(shape, tuple) else shape for shape in shapes]
    return KernelRequest(operation, tuple(structs), options, COMPUTE)


def create_norm_request(shape, has_stream=True, has_scale=False, has_bias=False, returns_sum=True):
    width = shape[-1:]
    optional = shape if has_stream else None, shape, shape[:1] if has_scale else None, width if has_bias else None
    return create_request(fused._layer_norm, *optional, width, width, epsilon=1e-6, returns_sum=returns_sum)


def create_mlp_request(shape, hidden_width, has_bias):
    width = shape[-1]
    weights = (hidden_width, width), (hidden_width,), (width, hidden_width), (width,) if has_bias else None
    return create_request(fused._mlp, shape, *weights)


def create_attention_request(shape, head_size, windows=None, bias_window_count=0, has_qkv_bias=True):
    token_count = np.prod(windows.window) if windows else shape[1]
    bias = (bias_window_count, 2, token_count, token_count) if bias_window_count else None
    weights = (6 * head_size, shape[-1]), (6 * head_size,) if has_qkv_bias else None
    return create_request(fused._attention, shape, *weights, bias, head_count=2, windows=windows)


def create_conv_request(shape, group_count, factor=0):
    upsampling = ((factor**2 * group_count, shape[-1]), (group_count,)) * 2 if factor else ()
    return create_request(fused_heads._paired_conv, shape, (group_count, 2, 3, 3), (group_count,), *upsampling)


def create_pixel_mlp_request(shape, selected_count, hidden_width, output_count):
    indices = jax.ShapeDtypeStruct((shape[0], selected_count), jnp.int32)
    weights = (hidden_width, shape[-1]), (hidden_width,), (output_count, hidden_width), (output_count,)
    return create_request(fused_heads._pixel_mlp, shape, indices, *weights)


def create_resample_request(dtype, tap_count, has_transpose, **options):
    pixels, valid = jax.ShapeDtypeStruct((3, 23, 23, 7), dtype), jax.ShapeDtypeStruct((3, 23, 23), bool)
    taps = jax.ShapeDtypeStruct((3, tap_count, 19), jnp.int32), (3, tap_count, 19)
    is_transposed = jax.ShapeDtypeStruct((3,), bool) if has_transpose else None
    return create_request(resampling._resample, pixels, valid, *taps, *taps, is_transposed, (7,), (7,), **options)


REQUESTS = {
    "resample-cubic": create_resample_request(jnp.uint8, 4, has_transpose=False, propagate_invalid=True),
    "resample-box": create_resample_request(jnp.float32, 3, has_transpose=True, propagate_invalid=False),
    "norm-residual": create_norm_request((3, 47, 96), has_scale=True, has_bias=True),
    "norm-residual-unscaled": create_norm_request((2, 3, 5, 1100)),
    "norm-alone": create_norm_request((3, 7, 20), has_stream=False, returns_sum=False),
    "norm-first-block": create_norm_request((3, 7, 20), has_stream=False),
    "mlp": create_mlp_request((3, 47, 96), 272, has_bias=False),
    "mlp-odd-width": create_mlp_request((2, 3, 5, 40), 24, has_bias=True),
    "attention-short": create_attention_request((5, 50, 24), 16),
    "attention-few-tokens": create_attention_request((2, 5, 24), 32, has_qkv_bias=False),
    "attention-flash": create_attention_request((2, 133, 24), 16),
    "attention-windows": create_attention_request((3, 6, 3, 8), 16, WindowLayout((6, 3), (3, 3), (0, 0), True), 1),
    "attention-padded": create_attention_request((2, 9, 7, 8), 16, WindowLayout((9, 7), (5, 5), (2, 2), True), 4),
    "attention-rolled": create_attention_request((2, 9, 7, 8), 16, WindowLayout((9, 7), (5, 5), (2, 2), False), 4),
    "conv": create_conv_request((2, 1, 5, 2, 2, 12), 6),
    "conv-tall": create_conv_request((1, 29, 1, 2, 2, 4), 2),
    "conv-upsampled": create_conv_request((1, 1, 1, 2, 2, 2, 2, 8), 4, factor=2),
    "conv-odd-factor": create_conv_request((1, 1, 2, 2, 2, 8), 4, factor=3),
    "pixel-mlp": create_pixel_mlp_request((2, 5, 3, 3, 3, 3, 16), 3, 32, 20),
    "pixel-mlp-wide": create_pixel_mlp_request((1, 3, 8, 8, 128), 2, 256, 12),
}


FULL_SIZE_REQUESTS = {
    "resample": create_resample_request(jnp.uint16, 4, has_transpose=False, propagate_invalid=True),
    "norm": create_norm_request((128, 50, 1024), has_scale=True, has_bias=True),
    "mlp": create_mlp_request((128, 50, 1024), 4096, has_bias=False),
    "attention-windows": create_attention_request((8, 14, 14, 64), 32, WindowLayout((14, 14), (7, 7), (3, 3), True), 4),
    "attention-flash": create_attention_request((8, 197, 128), 64),
    "conv": create_conv_request((64, 14, 14, 2, 2, 2, 2, 512), 128, factor=4),
    "pixel-mlp": create_pixel_mlp_request((64, 196, 16, 16, 128), 147, 256, 20),
}
SHARED_MEMORY_BYTES = {80: 166_912, 90: 232_448}


@pytest.mark.parametrize("compute_capability", [90, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FULL_SIZE_REQUESTS)
def test_default_config_compiles_in_bfloat16_and_fits_shared_memory(name, compute_capability, monkeypatch):
    """Calls Triton's compiler directly, so that it also runs where jax-triton is not available."""
    triton = pytest.importorskip("triton")
    from satjax.ops.kernels import launch

    def compile_kernel(kernel, inputs, outputs, grid, compute, flop_count=0, **constants):
        options = {option: constants.pop(option) for option in launch.BACKEND_OPTIONS if option in constants}
        arrays = dict(zip(kernel.arg_names, (*inputs, *outputs), strict=False))
        constants |= {parameter: None for parameter, x in arrays.items() if x is None}
        types = {"bfloat16": "*bf16", "float32": "*fp32", "int32": "*i32", "uint16": "*u16", "bool": "*i1"}
        signature = {p: "constexpr" if p in constants else types[arrays[p].dtype.name] for p in kernel.arg_names}
        alignments = {(index,): [["tt.divisibility", 16]] for index, x in enumerate(arrays.values()) if x is not None}
        source = triton.compiler.ASTSource(kernel, signature, constants, alignments)
        target = triton.backends.compiler.GPUTarget("cuda", compute_capability, 32)
        shared_memory_sizes.append(triton.compile(source, target, options).metadata.shared)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tuple(outputs))

    shared_memory_sizes = []
    monkeypatch.setattr(launch, "launch_kernel", compile_kernel)
    request = FULL_SIZE_REQUESTS[name]
    shapes = list(request.shapes)
    if name != "resample":
        shapes[name == "norm"] = jax.ShapeDtypeStruct(shapes[0].shape, jnp.bfloat16)
    request = request._replace(shapes=tuple(shapes), compute=dataclasses.replace(COMPUTE, dtype=jnp.bfloat16))
    inputs = jax.eval_shape(functools.partial(kernel_tuning.create_inputs, request, True), 0)
    jax.eval_shape(functools.partial(kernel_tuning.run_request, request, request.list_configs()[0]), *inputs)
    assert max(shared_memory_sizes) <= SHARED_MEMORY_BYTES[compute_capability]


@pytest.mark.parametrize("config_count", [1, pytest.param(None, marks=pytest.mark.slow)], ids=["default", "all"])
@pytest.mark.parametrize("name", REQUESTS)
def test_kernel_matches_plain_form_in_values_and_gradients(name, config_count, launched_kernels):
    request = REQUESTS[name]
    arrays, cotangent = jax.jit(functools.partial(kernel_tuning.create_inputs, request, True))(0)
    plain = request._replace(compute=dataclasses.replace(COMPUTE, plain=True))
    expected = jax.jit(functools.partial(kernel_tuning.run_request, plain, None))(arrays, cotangent)
    for config in request.list_configs()[:config_count]:
        actual = jax.jit(functools.partial(kernel_tuning.run_request, request, config))(arrays, cotangent)
        assert jax.jit(kernel_tuning.compute_error)(actual, expected) < 1e-3, config
    assert launched_kernels
    if cotangent is not None:
        forward_only = kernel_tuning.run_request(request, config, arrays, None)
        assert jax.jit(kernel_tuning.compute_error)(forward_only, expected[0]) < 1e-3
