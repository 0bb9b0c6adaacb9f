"""STDL's recipe for FLAIR #1: segment_upernet with FLAIR's 13 classes, scored on the first 12.

    python -m satjax.main --config=configs/segment_flair.py --config.init=PRETRAINED \\
        --config.data.path=train.csv --config.data.val_path=val.csv

It has the sizes of segment_upernet.
"""

from ml_collections import ConfigDict

from satjax.config import load_config

# IGN's codes, names and colours.
CLASSES = (
    (1, "building", "#db0e9a"),
    (2, "pervious surface", "#938e7b"),
    (3, "impervious surface", "#f80c00"),
    (4, "bare soil", "#a97101"),
    (5, "water", "#1553ae"),
    (6, "coniferous", "#194a26"),
    (7, "deciduous", "#46e483"),
    (8, "brushwood", "#f3a60d"),
    (9, "vineyard", "#660082"),
    (10, "herbaceous vegetation", "#55ff00"),
    (11, "agricultural land", "#fff30d"),
    (12, "plowed land", "#e4df7c"),
    ("13-19", "other", "#000000"),
)
FULL = {"steps": 160_000, "warmup": 1_500 / 160_000, "checkpoint_every": 2_000}


def get_config(size: str = "") -> ConfigDict:
    config = load_config(f"segment_upernet:{size}")
    config.name = "segment_flair"
    config.data.update(classes=CLASSES, unscored="other")
    if not config.size:
        config.update(FULL)
        config.demo = tuple((key, config[key], value) for key, _, value in config.demo)
    return config
