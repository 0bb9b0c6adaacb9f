"""Scene classification, with one label an image or several, from class folders or a CSV list.

    python -m satjax.main --config=configs/classify.py --config.init=PRETRAINED \\
        --config.data.path=TRAIN --config.data.val_path=VAL

The encoder is that of `init`. Without data.path it runs a short demo on synthetic scenes. `:small` downloads an
ImageNet ViT-S/16 and fine-tunes it on a 2-core CPU, and `:tiny` ends in seconds.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from satjax.config import finetuning_config, with_size

SMALL = {
    "init": "hf:timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "model.name": "vit-s/16",
    "model.input_size": 96,
    "batch_size": 32,
    "epochs": 4,
    "learning_rate": 3e-4,
    "layer_decay": 0.85,
}
TINY = {
    "model.name": "vit-pico/8",
    "model.input_size": 32,
    "batch_size": 8,
    "steps": 20,
    "learning_rate": 2e-3,
    "log_every": 5,
    "checkpoint_every": 10,
}
DEMO = TINY | {
    "model.name": "vit-nano/8",
    "batch_size": 32,
    "steps": 300,
    "learning_rate": 5e-4,
    "checkpoint_every": 100,
}


def get_config(size: str = "") -> ConfigDict:
    config = finetuning_config("classify", task="classify")
    config.data.update(multi_label=placeholder(bool), grey=0.0, perspective=0.0, balance=False, random_scene=False)
    config.model.update(head="linear", coordinates="none")
    config.dropout = 0.0
    config.loss.label_smoothing = 0.1
    config.keep_lowest_loss = False
    return with_size(config, size, {"small": SMALL, "tiny": TINY}, DEMO)
