"""The small ViT of Slimani et al. (2024), from scratch, for DeepSat's SAT-4 and SAT-6.

    python -m satjax.main --config=configs/sat6_vit.py --config.data.path=sat-6-full.mat
    satjax evaluate runs/sat6_vit sat-6-full.mat@test

data.path may also be X_train_sat6.csv, or any labelled chips. Without it the config runs a short demo on synthetic
scenes. `:small` takes minutes on a 2-core CPU, and `:tiny` ends in seconds.
"""

from ml_collections import ConfigDict

from satjax.config import recipe_config, with_size

PAPER = {
    "model.name": "sat-vit/6",
    "model.input_size": 28,
    "model.head": "mlp",
    "batch_size": 16,
    "epochs": 100,
    "learning_rate": 1e-3,
    "weight_decay": 1e-4,
    "dropout": 0.2,
    "data.min_area": 1.0,
    "data.flip": False,
    "data.turn": False,
    "drop_path": 0.0,
    "loss.label_smoothing": 0.0,
}
OURS = {"warmup": 0.01, "log_every": 2000}
SMALL = {"batch_size": 128, "steps": 2000, "warmup": 0.05, "log_every": 50}
TINY = {"batch_size": 8, "steps": 20, "log_every": 5, "checkpoint_every": 10}
DEMO = SMALL | {"batch_size": 32, "steps": 400, "checkpoint_every": 200}


def get_config(size: str = "") -> ConfigDict:
    return with_size(recipe_config("classify", "sat6_vit", PAPER | OURS), size, {"small": SMALL, "tiny": TINY}, DEMO)
