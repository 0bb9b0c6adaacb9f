"""Plain MAE pretraining, on the same encoder and the same data as Scale-MAE.

    python -m satjax.main --config=configs/mae.py --config.data.path=TILES

Without data.path it runs a short demo on synthetic scenes. `:small` learns from real tiles on a 2-core CPU in
minutes, and `:tiny` ends in seconds.
"""

from ml_collections import ConfigDict

from satjax.config import pretraining_config, with_size

SMALL = {
    "model.name": "vit-nano/8",
    "model.input_size": 64,
    "model.decoder_width": 64,
    "model.decoder_depth": 2,
    "model.decoder_heads": 4,
    "batch_size": 32,
    "steps": 3000,
    "learning_rate": 2e-3,
    "checkpoint_every": 500,
}
TINY = SMALL | {
    "model.name": "vit-pico/8",
    "model.input_size": 32,
    "model.decoder_width": 16,
    "model.decoder_depth": 1,
    "data.val_crops": 16,
    "batch_size": 8,
    "steps": 20,
    "log_every": 5,
    "checkpoint_every": 10,
}
DEMO = SMALL | {"steps": 600, "log_every": 10, "checkpoint_every": 300, "data.val_crops": 64}


def get_config(size: str = "") -> ConfigDict:
    config = pretraining_config("mae", task="mae")
    config.model.gsd_encoding = False
    config.loss.normalise_patches = True
    return with_size(config, size, {"small": SMALL, "tiny": TINY}, DEMO)
