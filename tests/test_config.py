import runpy

import pytest

from satjax.config import load_config, settle
from satjax.errors import UserError
from satjax.training.workdir import default_workdir
from tests.helpers import ROOT


def settled(spec="scalemae_5band", **overrides):
    return settle(load_config(spec, overrides))


def test_with_data_the_recipe_is_the_published_one():
    config = settled(**{"data.path": "tiles"})
    assert (config.model.name, config.model.input_size, config.epochs, config.steps) == ("vit-l/16", 224, 800, None)
    assert config.learning_rate == 1.5e-4 * config.batch_size / 256


def test_without_data_it_shrinks_but_the_users_keys_stand():
    assert settled().model.name == "vit-nano/8"
    assert settled(**{"model.name": "vit-l/16"}).model.name == "vit-l/16"
    config = runpy.run_path(str(ROOT / "configs/scalemae_5band.py"))["get_config"]()
    config.batch_size = 3
    assert (settle(config).batch_size, settle(config).model.name) == (3, "vit-nano/8")


@pytest.mark.parametrize("spec", ["scalemae_5band", "scalemae_5band:small"])
def test_a_size_does_not_outrank_the_users_epochs_or_base_rate(spec):
    config = settled(spec, epochs="3", base_learning_rate="1e-3", batch_size="512")
    assert (config.steps, config.epochs, config.learning_rate) == (None, 3, 2e-3)


def test_each_kind_of_run_has_its_own_workdir():
    runs = [settled(), settled("mae:tiny"), settled("configs/mae.py:Small", **{"data.path": "tiles"})]
    assert [default_workdir(run).name for run in runs] == ["scalemae_5band_demo", "mae_tiny_demo", "mae_small"]


def test_a_size_for_a_config_without_sizes_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config(): ...")
    with pytest.raises(UserError, match="has no sizes"):
        load_config(f"{tmp_path}/mine.py:small")


def test_none_unsets_the_weights_and_the_teachers_name():
    config = settled("distill_etgsnet:tiny", **{"init": "", "teacher.name": "None", "teacher.init": "runs/teacher"})
    assert (config.init, config.teacher.name, config.teacher.init) == (None, None, "runs/teacher")
