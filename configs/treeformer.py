"""TreeFormers: an ImageNet ViT that names the driver of forest loss, in ForestNet's four merged classes.

    python -m satjax.main --config=configs/treeformer.py \\
        --config.data.path=ForestNetDataset/train.csv --config.data.val_path=ForestNetDataset/val.csv

It flips and turns its images. `:augmented` adds grey scale, colour jitter and perspective, and `:plain` varies nothing.
Those words combine with `:small`, for a 2-core CPU, and with `:tiny`. Without data.path it runs a short demo.
"""

from ml_collections import ConfigDict

from satjax.config import Changes, recipe_config, with_size

PAPER = {
    "init": "hf:timm/vit_base_patch16_224.augreg_in21k",
    "model.name": "vit-b/16",
    "data.label_column": "merged_label",
    "data.min_area": 1.0,
    "batch_size": 32,
    "epochs": 150,
    "learning_rate": 5e-5,
    "layer_decay": 1.0,
    "drop_path": 0.0,
    "loss.label_smoothing": 0.0,
    "keep_lowest_loss": True,
    "checkpoint_every": 50,  # About an epoch, since the lowest loss comes early.
}
TINY = {
    "init": None,
    "model.name": "vit-pico/8",
    "model.input_size": 32,
    "batch_size": 8,
    "steps": 20,
    "learning_rate": 2e-3,
    "log_every": 5,
    "checkpoint_every": 10,
}
WORDS: dict[str, Changes] = {
    "plain": {"data.flip": False, "data.turn": False},
    "augmented": {"data.grey": 0.2, "data.photometric": 0.3, "data.perspective": 0.3},
    "small": {
        "init": "hf:timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
        "model.name": "vit-s/16",
        "model.input_size": 96,
        "epochs": 5,
        "learning_rate": 1e-4,
    },
    "tiny": TINY,
}
DEMO = TINY | {"model.name": "vit-nano/8", "batch_size": 32, "steps": 300, "learning_rate": 5e-4}
DEMO |= {"log_every": 20, "checkpoint_every": 100}


def get_config(size: str = "") -> ConfigDict:
    return with_size(recipe_config("classify", "treeformer", PAPER), size, WORDS, DEMO, ("small", "tiny"))
