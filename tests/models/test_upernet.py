import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st

from satjax.models import upernet
from satjax.models.segmenter import enlarged, named_segmenter
from satjax.models.training import STATE, Training
from satjax.models.upernet import Level
from satjax.ops import convolution
from satjax.ops.compute_config import Compute
from satjax.weights.model_folder import to_tensors

KEY = jax.random.key(0)
# From mmsegmentation's names to transformers'.
RENAMES = ((r"\.bn\.", ".batch_norm."), ("conv_seg", "classifier"))


def drawn(shapes, seed=0):
    """Random weights and running statistics, none at its neutral value."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        values = rng.standard_normal(leaf.shape, np.float32) / np.sqrt(np.prod(leaf.shape[1:]) if leaf.ndim > 1 else 9)
        return (1 + np.abs(values) if leaf.ndim == 1 and path[-1].endswith(("var", "weight")) else values).astype("f4")

    return traverse_util.path_aware_map(draw, shapes)


def maps_of(*shapes):
    rng = np.random.default_rng(1)
    return [rng.standard_normal((3, *shape), np.float32) for shape in shapes]


def load_into(module, variables):
    torch = pytest.importorskip("torch")
    tensors = {}
    for name, tensor in (to_tensors(variables["params"]) | to_tensors(variables.get(STATE, {}))).items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = torch.tensor(tensor)
    missing, unused = module.load_state_dict(tensors, strict=False)
    assert not unused and all(name.endswith("num_batches_tracked") for name in missing)
    return module


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("sides", [((56, 40), (28, 20), (14, 10), (7, 5)), ((13, 18), (7, 9), (4, 5), (2, 3))])
def test_both_heads_equal_transformers(sides, training):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from benchmarks.torch_upernet import heads

    widths = [6, 10, 12, 20]
    maps = maps_of(*((*side, width) for side, width in zip(sides, widths, strict=True)))
    mode = Training(jnp.ones(3), None) if training else None
    calls = {
        upernet.UperNet(16, 5, Compute()): lambda maps: [Level(x, x.shape[1:3]) for x in maps],
        upernet.AuxiliaryHead(4, 5, Compute()): lambda maps: maps[-1],
    }
    for (ours, inputs), theirs in zip(calls.items(), heads(widths, 16, 5), strict=True):
        variables = drawn(jax.eval_shape(lambda o=ours, i=inputs: o.init(KEY, i(maps), None)))
        logits, changed = jax.jit(lambda v, m, o=ours, i=inputs: o.apply(v, i(m), mode, mutable=[STATE]))(
            variables, maps
        )
        expected = load_into(theirs, variables).train(training)([torch.tensor(x).permute(0, 3, 1, 2) for x in maps])
        expected = torch.nn.functional.interpolate(expected, (61, 50), mode="bilinear").detach()
        assert expected.std() > 0.1
        np.testing.assert_allclose(enlarged(logits, 61, 50), expected, atol=1e-4)
        for name, kept in to_tensors(changed[STATE]).items():
            np.testing.assert_allclose(kept, theirs.state_dict()[name.replace(".bn.", ".batch_norm.")], atol=1e-5)


def test_the_neck_equals_its_layers_in_pytorch_on_an_odd_grid():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from benchmarks.torch_upernet import Neck

    maps, neck = maps_of(*[(7, 4, 6)] * 4), upernet.Neck(8, Compute())
    variables = drawn(jax.eval_shape(lambda: neck.init(KEY, maps)))
    ours = jax.jit(lambda: [level.computed(Compute()) for level in neck.apply(variables, maps)])()
    theirs = load_into(Neck(6, 8), variables)([torch.tensor(x).permute(0, 3, 1, 2) for x in maps])
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other.detach().permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("name", ["vit-pico/16", pytest.param("swin-pico", marks=pytest.mark.slow)])
def test_the_rearranged_model_equals_the_plain_one_with_its_gradients_and_padding_changes_nothing(name):
    images, weight = maps_of((80, 48, 2))[0], np.float32([1, 1, 0])
    fast, plain = (
        named_segmenter(3, Compute(plain=each), name=name, head="upernet", head_width=8) for each in (False, True)
    )
    variables = drawn(jax.eval_shape(lambda: fast.init(KEY, images, weight, Training(weight, None))))

    def results(model, rows):
        def loss(params):
            inputs = images[:rows], weight[:rows], Training(weight[:rows], None)
            logits, state = model.apply(variables | {"params": params}, *inputs, mutable=[STATE])
            return sum(jnp.sin(x[:2]).mean() for x in logits), ([x[:2] for x in logits], state)

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(variables["params"]))

    for one, other in zip(results(fast, 3), results(plain, 2), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * max(np.abs(other).max(), 0.01))


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=2, max_size=3), st.sampled_from(["cpu", "gpu"])
)
def test_convolving_resized_maps_is_exact_at_any_sizes(sides, platform):
    size, maps = sides[0], maps_of(*((*side, 2) for side in sides))
    weight = np.random.default_rng(0).standard_normal((3, 2 * len(maps), 3, 3), np.float32)
    forms = Compute(platform=platform), Compute(plain=True)
    np.testing.assert_allclose(
        *jax.jit(lambda: [convolution.convolve(maps, weight, size, each) for each in forms])(), atol=1e-4
    )


@pytest.mark.parametrize(("dtype", "bound"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_winograds_convolution_and_its_gradients_equal_the_plain_one(dtype, bound):
    (x,), weight = maps_of((13, 16, 128)), np.random.default_rng(0).standard_normal((5, 128, 3, 3), np.float32)

    def results(compute):
        y, pull = jax.vjp(lambda *both: convolution.convolve(both[:1], both[1], (13, 16), compute), x, weight)
        return y, *pull(x[..., :5].astype(y.dtype))

    assert "optimization_barrier" in str(jax.make_jaxpr(lambda: results(Compute()))())
    for one, other in zip(*jax.jit(lambda: (results(Compute(dtype)), results(Compute(plain=True))))(), strict=True):
        assert np.linalg.norm(np.float32(one) - other) < bound * np.linalg.norm(other)


def test_the_published_model_has_its_published_sizes():
    model = named_segmenter(13, Compute(), name="vit-l/16", head="upernet", head_width=None)
    shapes = jax.eval_shape(
        lambda: model.init(KEY, jnp.zeros((2, 64, 64, 5)), jnp.ones(2), Training(jnp.ones(2), None))
    )
    millions = {
        part: round(sum(x.size for x in jax.tree.leaves(own)) / 1e6, 1) for part, own in shapes["params"].items()
    }
    assert [millions[part] for part in ("neck", "decode_head", "auxiliary_head")] == [42.0, 120.6, 2.4]
    assert "norm" not in shapes["params"]["encoder"]
