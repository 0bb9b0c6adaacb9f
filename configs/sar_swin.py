"""A Swin on radar, such as the output of `satjax sar`, with added speckle as augmentation.

    python -m satjax.main --config=configs/sar_swin.py:pretrain --config.data.path=SCENES
    python -m satjax.main --config=configs/sar_swin.py --config.init=runs/sar_swin_pretrain --config.data.path=TILES

It segments, as segment_upernet does. With `:pretrain` it is simmim_swin, and with `:classify` it is classify. Those
words combine with `:small`, which learns from scratch on a 2-core CPU, and with `:tiny`.
"""

from ml_collections import ConfigDict

from satjax.config import Changes, recipe_config, with_size

TASKS = {"pretrain": "simmim_swin", "classify": "classify", "segment": "segment_upernet"}
FULL: dict[str, Changes] = {
    "pretrain": {"model.name": "swin-t"},
    "classify": {"model.name": "swin-t", "model.gsd_encoding": False},
    "segment": {
        "model.name": "swin-t",
        "model.gsd_encoding": False,
        "model.head": "narrow",
        "base_learning_rate": 1e-3,
    },
}
SHORT = {"batch_size": 8, "warmup": 0.05, "learning_rate": 1e-3, "log_every": 10, "checkpoint_every": None}
SMALL = SHORT | {"model.name": "swin-nano", "model.input_size": 64, "model.window": 4, "steps": 600}
TINY = SMALL | {"model.name": "swin-pico", "steps": 20, "checkpoint_every": 10}


def get_config(size: str = "") -> ConfigDict:
    words = [word.strip().lower() for word in size.split(",")]
    task = next((word for word in words if word in TASKS), "segment")
    config = recipe_config(TASKS[task], "sar_swin", FULL[task])
    # Radar looks sideways, so a turned image shows shadows and layover where none can be.
    config.data.update(default_bands="vv,vh", speckle=10.0, **{} if task == "pretrain" else {"turn": False})
    own = {"model.head_width": 32} if task == "segment" else {"model.mask_size": 16} if task == "pretrain" else {}
    sizes = {"small": SMALL | own, "tiny": TINY | own, **{key: {} for key in TASKS}}
    return with_size(config, size, sizes, TINY | own | {"steps": 200}, ("small", "tiny"))
