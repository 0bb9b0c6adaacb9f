import numpy as np
import pytest

from satjax.errors import UserError
from satjax.weights.model_folder import from_tensors, load_model, save_model, to_tensors

PARAMS = {"encoder": {"blocks.0": {"attn.qkv": {"weight": np.arange(6, dtype=np.float32).reshape(2, 3).T}}}}


def test_weights_come_back_under_timms_names(tmp_path):
    save_model(tmp_path, to_tensors(PARAMS), {"synthetic": False})
    tensors, description = load_model(tmp_path)
    assert (list(tensors), description["format_version"]) == (["blocks.0.attn.qkv.weight"], 4)
    np.testing.assert_equal(from_tensors(tensors, PARAMS), PARAMS)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_no_tensor_is_skipped_in_silence():
    with pytest.raises(UserError, match=r"1 missing \(blocks.0.attn.qkv.weight\); 1 unused \(other\)"):
        from_tensors({"other": np.ones(1)}, PARAMS)
    with pytest.raises(UserError, match="another shape"):
        from_tensors({"blocks.0.attn.qkv.weight": np.ones(1)}, PARAMS)


def test_a_newer_format_is_refused(tmp_path):
    save_model(tmp_path, to_tensors(PARAMS), {"synthetic": False, "format_version": 5})
    with pytest.raises(UserError, match="Upgrade"):
        load_model(tmp_path)
