"""Scale-MAE pretraining on red, green, blue, near-infrared and height: the published ViT-L recipe.

    python -m satjax.main --config=configs/scalemae_5band.py --config.data.path=TILES

Without data.path it runs a short demo on synthetic scenes. `:small` learns from real tiles on a 2-core CPU in
minutes, `:chips` learns features of small scene chips there in half an hour, and `:tiny` ends in seconds.
`:fast`, alone or with a size, has linear heads, normalised targets and a milder zoom.
"""

from ml_collections import ConfigDict

from satjax.config import pretraining_config, with_size

SMALL = {
    "model.name": "vit-nano/8",
    "model.input_size": 64,
    "model.decoder_width": 64,
    "model.decoder_depth": 2,
    "model.decoder_heads": 4,
    "model.head_width": 32,
    "model.head_depth": 1,
    "batch_size": 16,
    "steps": 5000,
    "learning_rate": 2e-3,
    "warmup": 0.05,
    "checkpoint_every": 1000,
}
TINY = SMALL | {
    "model.name": "vit-pico/8",
    "model.input_size": 32,
    "model.decoder_width": 16,
    "model.decoder_depth": 1,
    "model.head_width": 16,
    "data.val_crops": 16,
    "batch_size": 8,
    "steps": 20,
    "log_every": 5,
    "checkpoint_every": 10,
}
# For chips of about 64 pixels, chosen by kNN accuracy on EuroSAT's validation list.
CHIPS = SMALL | {
    "model.name": "vit-nano/4",
    "model.input_size": 32,
    "model.pooling": "mean",
    "model.mask_ratio": 0.5,
    "model.head_width": 16,
    "model.head_depth": 0,
    "loss.normalise_patches": True,
    "data.min_area": 0.5,
    "batch_size": 32,
    "steps": 30_000,
    "learning_rate": 1.5e-3,
    "checkpoint_every": 5000,
}
FAST = {"model.head": "linear", "loss.normalise_patches": True, "data.min_area": 0.5}
DEMO = SMALL | {"steps": 700, "learning_rate": 1e-3, "log_every": 10, "checkpoint_every": 350, "data.val_crops": 64}


def get_config(size: str = "") -> ConfigDict:
    config = pretraining_config("scalemae_5band", task="scalemae")
    config.model.update(decoder_depth=3, head="laplacian", head_width=512, head_depth=2)
    config.loss.update(high_blur=7, low_blur=0, high_norm="l2", high_weight=1.0, normalise_patches=False)
    config.warmup = 20 / 800
    sizes = {"small": SMALL, "chips": CHIPS, "tiny": TINY}
    return with_size(config, size, sizes | {"fast": FAST}, DEMO, sizes)
