import numpy as np
import pytest

from satjax.data.source import Source
from satjax.data.types import Ground
from satjax.geo.raster import Options
from satjax.inference.attention import Looker
from satjax.inference.evaluation import ImageEvaluation
from satjax.inference.network import Network
from satjax.report import classes
from satjax.weights.pretrained import open_pretrained
from tests.helpers import FIVE, noise, write
from tests.inference.test_maps import BANDS, folder_of
from tests.test_finetune import chips


def maps(tmp_path, network, pixels):
    source = Source.open(str(write(tmp_path / "a.tif", pixels, FIVE)), Options(), len(pixels), None)
    return Looker(network, tuple(BANDS), Ground(0.2)).maps(source)[0]


def test_the_rollout_is_the_product_of_transformers_attention(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_channels=5, initializer_range=0.25)
    torch.manual_seed(0)
    peer = transformers.ViTForImageClassification._from_config(config, attn_implementation="eager").eval()
    peer.save_pretrained(tmp_path / "peer")
    keys = {"model.gsd_encoding": False, "model.position_table": True}
    weights = open_pretrained(str(folder_of(tmp_path / "model", "classify:tiny", (0, 1), keys)))
    weights.tensors.update(open_pretrained(str(tmp_path / "peer"), ",".join(FIVE)).tensors)
    pixels = noise(32, 32, 5)
    shares = peer(torch.tensor((pixels - 64.0) / 36).float().permute(2, 0, 1)[None], output_attentions=True).attentions
    first, second = ((own[0].mean(0) + torch.eye(17)).detach() / 2 for own in shares)
    expected = (second @ first)[0, 1:].reshape(4, 4)
    assert expected.std() > 0.01
    np.testing.assert_allclose(maps(tmp_path, Network(weights), pixels), expected, atol=3e-3)


def test_without_attention_a_map_shows_where_the_evidence_lies(tmp_path):
    weights = open_pretrained(
        str(folder_of(tmp_path / "model", "classify:tiny", keys={"model.name": "resnet-pico", "model.input_size": 160}))
    )
    weights.tensors["head.weight"] = np.abs(weights.tensors["head.weight"])
    pixels = np.full((160, 160, 5), 64, np.uint8)
    pixels[20:44, 84:108] = 2 * noise(24, 24, 5)
    found = maps(tmp_path, Network(weights), pixels)
    assert np.unravel_index(found.argmax(), (160, 160)) == pytest.approx((32, 96), abs=12)


def test_the_report_shows_the_surest_mistakes_first(tmp_path, monkeypatch):
    source = Source.open(chips(tmp_path, 6, 0), Options(), 32, None).labelled(None, None)
    logits = np.array([[9, 0, 0], [0, 90, 0], [0, 0, 1], [60, 0, 0], [0, 0, 9], [99, 98, 0]], np.float32)
    shown, examples = [], classes._examples
    monkeypatch.setattr(classes, "_examples", lambda *given: shown.append(given[2]) or examples(*given))
    classes.sections(ImageEvaluation(source, logits), "")
    assert sorted(shown[0]) == [0, 4] and shown[1] == [1, 3, 5, 2]
