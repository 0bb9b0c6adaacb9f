"""ResNet, T2T-ViT and the SAT ViT, against the same layers in PyTorch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satjax.models.classifier import named_classifier
from satjax.models.named import named_encoder
from satjax.models.training import STATE, Training, dropout_gains
from satjax.ops.compute_config import Compute
from satjax.ops.convolution import soft_split
from satjax.weights.model_folder import to_tensors
from tests.models.test_upernet import drawn

KEY, ONES = jax.random.key(0), jnp.ones(3)


def images(height, width, bands=3):
    return np.random.default_rng(0).standard_normal((3, height, width, bands), np.float32)


def classifier(name, head="linear", classes=5):
    return named_classifier(classes, Compute(), head=head, coordinates="none", name=name, input_size=28)


def torch_tensors(variables):
    torch = pytest.importorskip("torch")
    return {name: torch.tensor(x) for tree in variables.values() for name, x in to_tensors(tree).items()}


@pytest.mark.parametrize(("name", "millions"), [("t2t-vit-14", 21.5), ("t2t-vit-7", 4.3), ("resnet18", 11.7)])
def test_the_published_parameter_counts(name, millions):
    shapes = jax.eval_shape(classifier(name, classes=1000).init, KEY, images(224, 224), ONES)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) / 1e6 == pytest.approx(millions, abs=0.051)


@settings(max_examples=8)
@given(st.integers(7, 20), st.integers(7, 20), st.sampled_from([(7, 4, 2), (3, 2, 1), (1, 2, 0), (3, 1, 1)]))
def test_the_soft_split_is_pytorchs_unfold(height, width, split):
    torch, x = pytest.importorskip("torch"), images(height, width)
    expected = torch.nn.functional.unfold(torch.tensor(x).permute(0, 3, 1, 2), split[0], 1, split[2], split[1])
    found = jax.jit(soft_split, static_argnums=(1, 2, 3))(x, *split)
    np.testing.assert_array_equal(found.reshape(3, -1, found.shape[-1]), expected.mT)


def test_t2t_equals_its_description_in_pytorch():
    torch, x, network = pytest.importorskip("torch"), images(48, 48), classifier("t2t-vit-pico")
    variables, F = drawn(jax.eval_shape(network.init, KEY, x, ONES)), torch.nn.functional
    w = torch_tensors(variables)

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    def block(name, x, heads, scale, keeps_width):
        q, k, v = (
            linear(f"{name}.attn.qkv", norm(f"{name}.norm1", x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)
        x = (x if keeps_width else v[:, 0]) + linear(f"{name}.attn.proj", mixed)
        return x + linear(f"{name}.mlp.fc2", F.gelu(linear(f"{name}.mlp.fc1", norm(f"{name}.norm2", x))))

    y = F.unfold(torch.tensor(x).permute(0, 3, 1, 2), 7, 1, 2, 4).mT
    for number, side in ((1, 12), (2, 6)):
        y = block(f"tokens_to_token.attention{number}", y, 1, y.shape[-1] ** -0.5, False)
        y = F.unfold(y.mT.unflatten(2, (side, side)), 3, 1, 1, 2).mT
    waves = [[(np.sin, np.cos)[n % 2](place / 10_000 ** (n // 2 / 16)) for n in range(32)] for place in range(10)]
    y = (
        torch.cat([w["cls_token"].expand(3, -1, -1), linear("tokens_to_token.project", y)], 1)
        + torch.tensor(waves).float()
    )
    for number in range(2):
        y = block(f"blocks.{number}", y, 4, None, True)
    assert "blocks.0.attn.qkv.bias" not in w
    np.testing.assert_allclose(
        jax.jit(network.apply)(variables, x, ONES), linear("head", norm("norm", y)[:, 0]), atol=1e-4
    )


def test_t2t_sees_nothing_of_hidden_squares():
    encoder, x = named_encoder("t2t-vit-pico", Compute()), images(32, 32)
    shown = np.broadcast_to(np.eye(2, dtype=bool), (3, 2, 2))
    variables = drawn(jax.eval_shape(lambda: encoder.init(KEY, x, ONES, shown=shown, method="features")))
    pooled = jax.jit(lambda x: encoder.apply(variables, x, ONES, shown=shown, method="features").pooled)
    hidden = ~shown.repeat(16, 1).repeat(16, 2)[..., None]
    np.testing.assert_array_equal(pooled(x), pooled(x + hidden))
    assert not np.allclose(pooled(x), pooled(x + ~hidden))


def test_the_sat_vit_equals_its_peer():
    torch = pytest.importorskip("torch")
    from benchmarks.torch_sat_vit import SatViT

    network, x = classifier("sat-vit/6", "mlp"), images(28, 28, 4)
    variables = drawn(jax.eval_shape(network.init, KEY, x, ONES))
    peer = SatViT(4, 28, {"encoder": (64, 8, 4), "patch": 6, "classes": 5}, 0.2, True).eval()
    peer.load_state_dict(torch_tensors(variables))
    expected = peer(torch.tensor(x).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(jax.jit(network.apply)(variables, x, ONES), expected, atol=1e-4 * expected.abs().max())


def test_a_resnet_in_training_equals_transformers_with_its_gradients_and_ignores_padding():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    encoder, x = named_encoder("resnet-pico", Compute()), images(70, 45, 5)
    variables = drawn(jax.eval_shape(lambda: encoder.init(KEY, x, ONES, method="features")))
    sizes = {"hidden_sizes": [8, 16, 32, 64], "depths": [1] * 4, "layer_type": "basic", "num_channels": 5}
    peer = transformers.ResNetModel(transformers.ResNetConfig(**sizes)).train()

    def theirs(name):
        name = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", name).replace("downsample.0", "shortcut.conv")
        name = re.sub(
            r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", name.replace("downsample.1", "shortcut.bn")
        )
        name = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", name)
        return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    assert not peer.load_state_dict({theirs(n): x for n, x in torch_tensors(variables).items()}, False).unexpected_keys
    expected = peer(torch.tensor(x[:2]).permute(0, 3, 1, 2)).pooler_output.flatten(1)
    expected.sin().sum().backward()

    def loss(params):
        training = Training(jnp.array([1.0, 1, 0]))
        pooled, state = encoder.apply(
            variables | {"params": params}, x, ONES, training, method="pooled", mutable=[STATE]
        )
        return jnp.sin(pooled[:2]).sum(), (pooled[:2], state[STATE])

    gradient, (pooled, state) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    np.testing.assert_allclose(pooled, expected.detach(), atol=1e-4)
    for name, kept in to_tensors(state).items():
        np.testing.assert_allclose(kept, peer.state_dict()[theirs(name)], atol=1e-4)
    for name, own in to_tensors(gradient).items():
        other = peer.get_parameter(theirs(name)).grad
        np.testing.assert_allclose(own, other, atol=1e-3 * other.abs().max(), err_msg=name)


def test_dropout_keeps_the_mean_and_differs_by_sample():
    gains = np.asarray(dropout_gains(Training(ONES, jax.random.split(KEY, 3), dropout=0.2), Compute(), 5, 2001))
    assert (gains == 0).mean() == pytest.approx(0.2, abs=0.01) and gains.mean() == pytest.approx(1, abs=0.01)
    assert np.corrcoef(gains.reshape(3, -1))[0, 1:] == pytest.approx(0, abs=0.03)
