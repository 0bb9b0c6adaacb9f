"""Each mistake gives status 2 and a short message, before anything is compiled."""

import os

import pytest

from satjax.cli.app import main
from satjax.training.step import Program
from tests.helpers import noise, run_python, write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.data.path=cut", "b.tif is truncated"),
        ("--config.data.path=empty", "No rasters in"),
        ("--config.data.path=nowhere", "nowhere does not exist"),
        ("--config.data.path=", "path is empty"),
        ("--config.data.path=four", "has 4 bands"),
        ("--config.data.path=five --config.data.bands red,green,blue", "has 5 bands, but data.bands names 3"),
        ("--config.data.path=five --config.data.bands=a,b,c,d,d", "distinct names"),
        ("--config.data.path=five --config.data.use_bands=red,swir", "lacks swir"),
        ("--config.data.path=five --config.data.val_path=five/a.tif", "in both"),
        ("--config.data.path=five --config.data.nodata=black", "a number, or none"),
        ("--config.data.val_path=five", "data.path is not"),
        ("--config.learning_rat=1", "Did you mean learning_rate?"),
        ("--config.path=five", "Did you mean data.path?"),
        ("--config.batch_size=many", "whole number"),
        ("--config.batch_size=0", "above 0"),
        ("--config.learning_rate=nan", "above 0"),
        ("--config.steps", "has no value"),
        ("--config.model.name=vit-xl/16", "vit-SIZE/PATCH"),
        ("--config.model.name=vit-pico/2", "multiple of 4"),
        ("--config.model.input_size=30", "multiple of the patch size"),
        ("--config.model.mask_ratio=1", "visible"),
        ("--config.model.name=swin-t --config.model.mask_size=12", "model.mask_size (12)"),
        ("--config.init=nowhere", "nowhere does not exist"),
        ("--config.init=empty", "holds no model"),
        ("--config.init=five/a.tif", "not a weight file"),
        ("--config.init=hf:nobody", "hf:OWNER/NAME"),
        ("--config=classify:tiny --config.data.path=five", "only the class five"),
        ("--config=classify:tiny --config.freeze_encoder=true", "Set init"),
        ("--config=scalemae_5band:huge", "no size 'huge'"),
        ("--config=scalemae", "no config 'scalemae'"),
        ("--workdir=theirs", "not a satjax run"),
        ("--workdir=five/a.tif", "Cannot write"),
    ],
)
def test_short_error(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Program, "__init__", lambda *args: pytest.fail("it got as far as the model"))
    write(tmp_path / "five/a.tif", noise(64, 64, 5))
    write(tmp_path / "four/a.tif", noise(64, 64, 4))
    write(tmp_path / "cut/a.tif", noise(64, 64, 5))
    os.truncate(write(tmp_path / "cut/b.tif", noise(64, 64, 5)), 15_000)
    (tmp_path / "empty").mkdir()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.json").write_text("{}")
    assert main(["train", "--config=scalemae_5band:tiny", *arguments.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_help_and_inspect_do_not_start_jax(tmp_path):
    path = write(tmp_path / "a.tif", noise(8, 8, 1))
    script = (
        f"import sys; from satjax.cli.app import main; main(['inspect', {str(path)!r}]); print('jax' in sys.modules)"
    )
    output = run_python("-c", script).stdout
    assert "100.0% valid" in output and output.endswith("False\n")
