"""The config keys that the documentation names exist in the configs that it names them for."""

import functools
import re

import pytest

import satjax
from satjax.config import flatten
from satjax.shipped import shipped_configs
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The configs that must accept every key of a table, by the page and the table's first heading.
TABLE_CONFIGS = {
    ("finetuning.md", "Key"): ["classify", "segment_upernet"],
    ("finetuning.md", "Classifier key"): ["classify"],
    ("segmentation.md", "Key"): ["segment_upernet", "segment_flair"],
    ("scenes.md", "Key"): ["distill_etgsnet"],
    ("training.md", "Key"): ["scalemae_5band"],
}


@functools.cache
def get_config_keys(spec):
    return set(flatten(satjax.load_config(spec).to_dict()))


def parse_first_cell(row):
    """Returns the keys in a row's first cell, where a bare name may be in the section of the first key."""
    first_key, *other_keys = re.findall(r"`([\w.]+)`", row.split("|")[1])
    section = first_key.rpartition(".")[0]
    return [first_key, *(f"{section}.{key}" if section and "." not in key else key for key in other_keys)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_keys_exist(page):
    text = page.read_text(encoding="utf-8")
    for heading, rows in re.findall(r"(?m)^\| (Key|\w+ key) \|.*\n\|-.*\n((?:\|.*\n)+)", text):
        keys = {key for row in rows.splitlines() for key in parse_first_cell(row)}
        for name in TABLE_CONFIGS.get((page.name, heading), shipped_configs()):
            assert keys - get_config_keys(name) == set(), name
    for spec, arguments in re.findall(r"--config=(?:configs/)?([a-z][\w.:,]+)(?= )((?:.|(?<=\\)\n)*)", text):
        assert set(re.findall(r"--config\.([a-z][\w.]+)=", arguments)) - get_config_keys(spec) == set(), spec
    mentioned_keys = re.findall(r"(?:`|--config\.)((?:data|model|loss|teacher|probe)\.\w+)[`=]", text)
    all_keys = set().union(*map(get_config_keys, shipped_configs()))
    other_names = {
        f"model.{name}" for name in ("bands", "classes", "safetensors", "onnx", "py")
    }  # Attributes and files.
    assert set(mentioned_keys) - all_keys - other_names == set()
