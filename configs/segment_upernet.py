"""Semantic segmentation with UperNet, from masks, polygons or points. The recipe is STDL's, for fewer steps.

    python -m satjax.main --config=configs/segment_upernet.py --config.init=PRETRAINED --config.data.path=TILES

The encoder is that of `init`. Without data.path it runs a short demo on synthetic scenes. `:small` downloads an
ImageNet ViT and fine-tunes it on a 2-core CPU, and `:tiny` ends in seconds.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from satjax.config import finetuning_config, with_size

SMALL = {
    "init": "hf:timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "model.name": "vit-s/16",
    "model.input_size": 128,
    "model.head_width": 64,
    "data.turn": True,
    "data.photometric": 0.4,
    "loss.hard_threshold": 1.0,
    "drop_path": 0.1,
    "batch_size": 16,
    "steps": 600,
    "learning_rate": 1e-3,
    "layer_decay": 0.7,
    "warmup": 0.05,
    "log_every": 20,
}
TINY = {
    "model.name": "vit-pico/16",
    "model.input_size": 64,
    "model.head_width": 16,
    "batch_size": 4,
    "steps": 20,
    "learning_rate": 5e-3,
    "warmup": 0.1,
    "log_every": 5,
    "checkpoint_every": 10,
}
DEMO = TINY | {
    "model.name": "vit-nano/8",
    "model.head_width": 32,
    "batch_size": 8,
    "steps": 400,
    "learning_rate": 2e-3,
    "log_every": 20,
    "checkpoint_every": 200,
}


def get_config(size: str = "") -> ConfigDict:
    config = finetuning_config("segment_upernet", task="segment")
    del config.data.min_area
    config.data.update(labels=placeholder(str), val_labels=placeholder(str), background=placeholder(str))
    config.data.update(classes=placeholder(object), ignore=placeholder(object), unscored=placeholder(object))
    config.data.update(min_scale=0.5, max_scale=2.0, max_class_share=0.75, turn=False)
    config.model.update(input_size=512, head="upernet", head_width=placeholder(int))
    config.loss.update(auxiliary_weight=0.4, hard_threshold=0.7, hard_share=15_000 / 512**2, dice_weight=0.0)
    config.loss.class_weights = placeholder(object)
    config.update(batch_size=16, steps=20_000, base_learning_rate=3.2e-4, warmup=0.05, schedule="linear")
    config.update(layer_decay=1.0, drop_path=0.0, keep_lowest_loss=False)
    return with_size(config, size, {"small": SMALL, "tiny": TINY}, DEMO)
