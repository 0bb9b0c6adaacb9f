"""The check on the device, with stand-in kernels and a stand-in clock."""

import types

import jax
import jax.numpy as jnp
import pytest

from satjax.config import load_config, settle
from satjax.errors import UserError
from satjax.ops import kernel_tuning
from satjax.ops.compute_config import Compute
from satjax.ops.fused_heads import get_chunk_elements
from satjax.ops.kernel_selection import FusedOperation, KernelConfig, KernelSelection

X = jnp.ones((4, 64, 64))


def scale_gradient(factor):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (factor * dy * jnp.cos(x),))
    return function


def raise_error(x):
    raise RuntimeError("RESOURCE_EXHAUSTED")


KERNELS = {
    "correct": jnp.sin,
    "wrong_element": lambda x: jnp.sin(x).at[-1, -1, -1].set(2),
    "nan": lambda x: jnp.sin(x).at[0, 0, 0].set(jnp.nan),
    "wrong_gradient": scale_gradient(1.1),
    "raises": raise_error,
}


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Returns a function that tunes sin(x) and returns the selected index. Times are those of XLA and each kernel."""
    monkeypatch.setenv("SATJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_tuning, "_get_version", lambda: ("test",))

    def tune_operation(names, milliseconds, differentiate=True, x=X, **options):
        module = types.SimpleNamespace(
            list_configs=lambda x: [KernelConfig({"index": index}, {}) for index in range(len(names))],
            apply_kernel=lambda config, compute, x: KERNELS[names[config.forward["index"]]](x),
        )
        times = iter(milliseconds)
        monkeypatch.setattr(FusedOperation, "import_kernel", lambda self: module)
        monkeypatch.setattr(kernel_tuning, "_time_program", lambda *_: next(times))
        operation, compute = FusedOperation("sine", lambda _, x: jnp.sin(x), 1), Compute(kernels=KernelSelection(90))
        kernel_tuning.tune_kernels(compute.kernels, lambda: operation(compute, x), differentiate, **options)
        (config,) = compute.kernels.configs.values()
        return config and config.forward["index"]

    return tune_operation


def test_fastest_agreeing_config_is_selected(tune, capsys):
    assert tune(["correct", "nan", "correct"], [3, 2, 1]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Triton for 1 of 1" in line


def test_kernel_slower_than_xla_is_rejected(tune):
    assert tune(["correct"], [1, 2]) is None


@pytest.mark.parametrize("name", ["wrong_element", "nan", "wrong_gradient", "raises"])
def test_faulty_kernel_is_rejected_and_reported(name, tune, capsys):
    assert tune([name], [2, 1]) is None
    assert "1 failed the check" in capsys.readouterr().err


def test_outcome_is_cached_by_shape_and_by_direction(tune, capsys):
    assert tune(["wrong_gradient"], [2, 1], differentiate=False) == 0
    assert tune(["wrong_gradient"], [], differentiate=False) == 0
    assert "(cached)" in capsys.readouterr().err
    assert tune(["wrong_gradient"], [2, 1]) is None
    assert tune(["wrong_gradient"], [1, 2], differentiate=False, x=X[:2]) is None


def test_transient_failure_and_corrupt_file_are_cache_misses(tune, tmp_path):
    assert tune(["raises"], [2]) is None
    assert tune(["correct"], [2, 1]) == 0
    (path,) = tmp_path.glob("kernels/*.json")
    path.write_text("{")
    assert tune(["correct"], [1, 2]) is None


def test_rejected_head_kernel_restores_the_xla_chunk_size():
    compute = Compute(kernels=KernelSelection(90))
    assert get_chunk_elements(compute) == 4 * compute.chunk_elements
    compute.kernels.configs["paired_conv bfloat16[1,2,2,4]"] = None
    assert get_chunk_elements(compute) == compute.chunk_elements


@pytest.mark.parametrize(("other_accepted", "expected"), [([0, 1], 1), ([0], 0), ([], None)])
def test_config_must_be_accepted_by_every_process(other_accepted, expected, tune):
    def gather(accepted):
        return [accepted, dict.fromkeys(accepted, other_accepted)]

    assert tune(["correct", "correct"], [3, 2, 1], gather=gather) == expected


def test_unchecked_shapes_take_the_xla_form():
    operation = FusedOperation("no_such_module", lambda _, x: x + 1, 1)
    assert (operation(Compute(kernels=KernelSelection(90)), X) == 2).all()


def test_kernels_stay_off_on_a_cpu_and_an_unknown_mode_is_refused():
    assert kernel_tuning.enable_kernels(Compute(), "auto").kernels is None
    with pytest.raises(UserError, match="kernels is 'on'"):
        settle(load_config("mae:tiny", {"kernels": "on"}))
