"""Imported weights against the libraries that published them: tiny random models, and (slow) the real files."""

import jax
import numpy as np
import pytest
from flax import traverse_util

from satjax.config import load_config, open_keys, settle
from satjax.initial import follow
from satjax.models.classifier import Classifier
from satjax.models.named import named_encoder
from satjax.models.patches import gsd_encoding
from satjax.models.training import STATE
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.tasks.masked import Views
from satjax.tasks.task import Variables
from satjax.weights.adapt import fit
from satjax.weights.model_folder import from_tensors
from satjax.weights.pretrained import open_pretrained
from satjax.weights.tensor_files import download

torch = pytest.importorskip("torch")
RGB, ONES, BOUND = ("red", "green", "blue"), np.ones(2, np.float32), 1e-4


def images(height, width):
    return np.random.default_rng(0).uniform(-1, 1, (2, height, width, 3)).astype(np.float32)


def channels_first(x):
    return torch.from_numpy(x).permute(0, 3, 1, 2)


def assert_close(ours, theirs, name):
    theirs = theirs.detach().numpy()
    error, largest = np.abs(np.reshape(ours, theirs.shape) - theirs).max(), np.abs(theirs).max()
    print(f"{name}: off by {error:.1e}, among values up to {largest:.3g}")
    assert error < BOUND * max(largest, 1), name


def loaded(weights, network, *example):
    like = jax.eval_shape(network.init, jax.random.key(0), *example)["params"]
    fitted = fit(weights, like, RGB, also=".*")
    assert not fitted.new
    assert set(fitted.unused) <= {"decoder_pos_embed"}
    return traverse_util.unflatten_dict(fitted.tensors)


def classify(spec, x, input_size=224):
    weights = open_pretrained(str(spec))
    encoder = named_encoder(compute=Compute(), input_size=input_size, **weights.model)
    network = Classifier(encoder, len(weights.tensors["head.bias"]))

    @jax.jit
    def run(params):
        return network.apply({"params": params}, x, ONES), encoder.bind({"params": params["encoder"]}).features(x, ONES)

    return run(loaded(weights, network, x, ONES))


def check_hugging_face_vit(spec, size, shape):
    peer, x = pytest.importorskip("transformers").ViTForImageClassification.from_pretrained(spec), images(*shape)
    logits, features = classify(spec, x, size)
    assert_close(logits, peer(channels_first(x), interpolate_pos_encoding=True).logits, "logits")
    tokens = peer.vit(channels_first(x), interpolate_pos_encoding=True).last_hidden_state
    assert_close(features.pyramid[-1], tokens[:, 1:], "tokens")


def check_hugging_face_swin(spec, shape):
    peer, x = pytest.importorskip("transformers").SwinForImageClassification.from_pretrained(spec), images(*shape)
    logits, features = classify(spec, x)
    assert_close(logits, peer(channels_first(x)).logits, "logits")
    assert_close(features.pyramid[-1], peer.swin(channels_first(x)).last_hidden_state, "tokens")


def check_hugging_face_mae(spec, size, normalise):
    peer = pytest.importorskip("transformers").ViTMAEForPreTraining.from_pretrained(spec, norm_pix_loss=normalise)
    keys = {"data.path": "unread", "init": str(spec), "model.input_size": size, "loss.normalise_patches": normalise}
    config = load_config("mae", keys)
    free, config = open_keys(config), settle(config)
    weights = follow(config, free, None)
    task, x = build_task(config, weights.bands, Compute()), images(size, size)
    noise = np.random.default_rng(1).random((2, task.grid**2), np.float32)
    visible, hidden = (np.sort(part) for part in np.split(noise.argsort(), [task.grid**2 // 4], axis=1))
    params, theirs = loaded(weights, task.model, x, ONES, visible), peer(channels_first(x), torch.from_numpy(noise))
    assert_close(jax.jit(task.model.apply)({"params": params}, x, ONES, visible), theirs.logits, "pixels")
    loss = jax.jit(task.objective)(params, Views(x, x, np.ones_like(x[..., :1]), ONES, visible, hidden)).loss
    assert_close(loss.sum / loss.count, theirs.loss, "loss")


def saved(folder, kind, **options):
    """A small Hugging Face model whose every tensor matters, the biases and norms too."""
    kind = getattr(pytest.importorskip("transformers"), kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**options))
    for name, weight in model.named_parameters():
        if "decoder_pos_embed" not in name:
            weight.data += 0.2 * torch.randn_like(weight)
        else:  # A new model may leave it at zero, where published ones have sines and cosines.
            weight.data[0, 1:] = torch.tensor(np.array(gsd_encoding(np.arange(16)[None], 4, 16, ONES[:1])[0]))
    model.save_pretrained(folder)
    return folder


PICO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
PICO |= {"image_size": 32, "patch_size": 8, "layer_norm_eps": 1e-2}


def test_a_vit_equals_hugging_faces_on_an_oblong_image(tmp_path):
    check_hugging_face_vit(saved(tmp_path, "ViTForImageClassification", **PICO), 32, (24, 56))


def test_a_swin_equals_hugging_faces_where_windows_and_merges_need_padding(tmp_path):
    sizes = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8], "window_size": 3}
    check_hugging_face_swin(saved(tmp_path, "SwinForImageClassification", **sizes), (100, 116))


def test_an_mae_and_its_loss_equal_hugging_faces(tmp_path):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    saved(tmp_path, "ViTMAEForPreTraining", **PICO, **decoder, decoder_intermediate_size=64)
    check_hugging_face_mae(tmp_path, 32, normalise=True)


def real(name):
    try:
        return download(f"hf:{name}")
    except Exception as error:
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(224, 224), (96, 160)])
def test_googles_vit(shape):
    check_hugging_face_vit(real("google/vit-base-patch16-224"), 224, shape)
    weights = open_pretrained("hf:google/vit-base-patch16-224")
    assert (weights.bands[0].mean, weights.bands[0].std, weights.origin["licence"]) == (127.5, 127.5, "apache-2.0")


@pytest.mark.slow
@pytest.mark.parametrize("normalise", [False, True])
def test_facebooks_mae(normalise):
    check_hugging_face_mae(real("facebook/vit-mae-base"), 224, normalise)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(224, 224), (256, 300)])
def test_microsofts_swin(shape):
    check_hugging_face_swin(real("microsoft/swin-tiny-patch4-window7-224"), shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit_small_patch16_224.augreg_in21k_ft_in1k", 224),
        ("swin_tiny_patch4_window7_224.ms_in22k_ft_in1k", 224),
        ("swin_tiny_patch4_window7_224.ms_in22k_ft_in1k", 256),
    ],
)
def test_timms_models(name, size):
    folder, x = real(f"timm/{name}"), images(size, size)
    peer = pytest.importorskip("timm").create_model(name, pretrained=True, img_size=size).eval()
    logits, features = classify(folder, x)
    assert_close(logits, peer(channels_first(x)), "logits")
    tokens = peer.forward_features(channels_first(x))
    assert_close(features.pyramid[-1], tokens[:, 1:] if tokens.ndim == 3 else tokens, "tokens")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(224, 224), (75, 130)])
def test_the_published_resnet18(shape):
    spec, x = "timm/resnet18.a1_in1k", images(*shape)
    peer, weights = (
        pytest.importorskip("timm").create_model(f"hf-hub:{spec}", True).eval(),
        open_pretrained(f"hf:{spec}"),
    )
    network = Classifier(named_encoder(compute=Compute(), **weights.model), 1000)
    like = jax.eval_shape(network.init, jax.random.key(0), x, ONES)
    variables = Variables(like["params"], like[STATE], {})
    variables = variables.filled(from_tensors(weights.tensors, variables.saved))
    logits = jax.jit(network.apply)({"params": variables.params, STATE: variables.state}, x, ONES)
    error = np.abs(logits - peer(channels_first(x)).detach().numpy()).max()
    print(f"logits: off by {error:.1e}")
    assert error < BOUND
