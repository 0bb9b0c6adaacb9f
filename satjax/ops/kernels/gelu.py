"""GELU inside kernels. The normal CDF is fitted with one tanh, and GELU is within 3e-5 of its erf form."""

import triton
import triton.language as tl


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def _compute_fit(x: tl.tensor) -> tl.tuple:
    """Returns 2 * CDF(x) - 1, and the square of x, clamped to where the polynomial is increasing."""
    square = tl.minimum(x * x, 49.0)
    return compute_tanh(x * (0.7975078843 + square * (0.0370056460 - 0.0003515168 * square))), square


@triton.jit
def compute_gelu(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return half + half * _compute_fit(x)[0]


@triton.jit
def compute_gelu_and_derivative(x: tl.tensor) -> tl.tuple:
    fit, square = _compute_fit(x)
    cdf = 0.5 + 0.5 * fit
    value = x * cdf
    return value, cdf + value * (1 - fit) * (0.7975078843 + square * (0.111016938 - 0.001757584 * square))
