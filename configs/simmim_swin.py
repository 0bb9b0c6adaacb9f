"""SimMIM pretraining of a Swin: the published 100-epoch Swin-B recipe, on any bands.

    python -m satjax.main --config=configs/simmim_swin.py --config.data.path=TILES

Without data.path it runs a short demo on synthetic scenes. `:small` learns from real tiles on a 2-core CPU in
minutes, and `:tiny` ends in seconds.
"""

from ml_collections import ConfigDict

from satjax.config import pretraining_config, with_size

SMALL = {
    "model.name": "swin-nano",
    "model.input_size": 64,
    "model.window": 4,
    "model.mask_size": 8,
    "batch_size": 32,
    "steps": 3000,
    "learning_rate": 1e-3,
    "checkpoint_every": 500,
}
TINY = SMALL | {
    "model.name": "swin-pico",
    "model.input_size": 32,
    "data.val_crops": 16,
    "batch_size": 8,
    "steps": 20,
    "log_every": 5,
    "checkpoint_every": 10,
}
DEMO = SMALL | {"steps": 500, "log_every": 10, "checkpoint_every": 250, "data.val_crops": 64}


def get_config(size: str = "") -> ConfigDict:
    config = pretraining_config("simmim_swin", task="simmim")
    del config.model.decoder_width, config.model.decoder_depth, config.model.decoder_heads
    config.model.update(name="swin-b", input_size=192, window=6, gsd_encoding=False, mask_ratio=0.6, mask_size=32)
    config.data.min_area = 0.67
    config.update(epochs=100, base_learning_rate=1e-4, warmup=0.1, beta2=0.999, clip_norm=5.0)
    return with_size(config, size, {"small": SMALL, "tiny": TINY}, DEMO)
