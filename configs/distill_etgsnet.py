"""ET-GSNet (Xu et al. 2022): a ViT teacher and a ResNet-18 student learn together. The saved model is the student.

    python -m satjax.main --config=configs/distill_etgsnet.py --config.data.path=TRAIN --config.data.val_path=VAL
    python -m satjax.main --config=configs/distill_etgsnet.py:frozen --config.teacher.init=runs/classify \\
        --config.data.path=TRAIN --config.data.val_path=VAL --config.data.unlabelled_path=MORE

With `:frozen` the teacher is a finished satjax classifier, and with `:segment` a finished segmenter. Those words
combine with `:small`, for a 2-core CPU, and with `:tiny`. Without data.path it runs a short demo. The paper's settings
were not available, so all numbers here are ours.
"""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from satjax.config import recipe_config, with_size

STUDENT = {
    "init": "hf:timm/resnet18.a1_in1k",
    "model.name": "resnet18",
    "layer_decay": 1.0,
    "drop_path": 0.0,
    "learning_rate": 1e-3,
}
SEGMENTER = {"model.head": "narrow", "model.head_width": 128}
SMALL_SEGMENTER = {"model.input_size": 128, "model.head_width": 64, "batch_size": 8, "steps": 600, "warmup": 0.05}
SMALL: dict[str, Any] = {"model.input_size": 64, "batch_size": 32, "epochs": 10}
SMALL_TEACHER = {"teacher.init": "hf:timm/vit_small_patch16_224.augreg_in21k_ft_in1k", "teacher.input_size": 96}
TINY = SMALL | {"init": None, "model.name": "resnet-pico", "batch_size": 8, "steps": 20, "learning_rate": 2e-3}
TINY |= {"log_every": 5, "checkpoint_every": 10}
TINY_TEACHER = {
    "teacher.init": None,
    "teacher.name": "vit-pico/8",
    "teacher.input_size": 32,
    "teacher.learning_rate": 2e-3,
}
DEMO = {"batch_size": 32, "steps": 300, "log_every": 20, "checkpoint_every": 100}


def get_config(size: str = "") -> ConfigDict:
    words = {word.strip().lower() for word in size.split(",")}
    is_frozen, is_segmenter = bool(words & {"frozen", "segment"}), "segment" in words
    base, own = ("segment_upernet", SEGMENTER) if is_segmenter else ("classify", {})
    config = recipe_config(base, "distill_etgsnet", STUDENT | own)
    config.data.update(unlabelled_path=placeholder(str), unlabelled_share=placeholder(float))
    config.teacher = {"init": placeholder(str), "frozen": is_frozen, "temperature": 4.0, "weight": 1.0}
    config.teacher.init_bands = placeholder(object)
    if not is_frozen:
        config.teacher.update(init="hf:timm/vit_base_patch16_224.augreg2_in21k_ft_in1k")
        config.teacher.update(name=placeholder(str), input_size=placeholder(int))
        config.teacher.update(learning_rate=3e-4, fade=0.7, layer_decay=0.85, drop_path=0.1)
    small, tiny = (SMALL_SEGMENTER, TINY | {"model.head_width": 16}) if is_segmenter else (SMALL, TINY)
    small, tiny = (small, tiny) if is_frozen else (small | SMALL_TEACHER, tiny | TINY_TEACHER)
    sizes = {"frozen": {}, "segment": {}, "small": small, "tiny": tiny}
    return with_size(config, size, sizes, tiny | DEMO, ("small", "tiny"))
