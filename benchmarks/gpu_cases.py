"""The training steps that `benchmarks.gpu` times and `benchmarks.gpu_estimate` compiles."""

from typing import NamedTuple

from ml_collections import ConfigDict

from benchmarks.classify_step import classifier
from benchmarks.pretrain_step import recipe
from benchmarks.segment_step import segmenter

BAND_COUNT = 5


class StepCase(NamedTuple):
    config: ConfigDict
    batch_size: int


def get_step_cases(tiny: bool = False) -> dict[str, StepCase]:
    """Returns the cases in ascending order of memory use. With `tiny`, the models are small enough for a CPU."""
    if tiny:
        return {
            "resnet": StepCase(classifier("resnet18", 32), 4),
            "swin": StepCase(classifier("swin-pico", 224), 4),
            "vit": StepCase(classifier("vit-pico/8", 32), 4),
            "upernet": StepCase(segmenter("vit-micro/16", 64), 2),
            "scalemae": StepCase(recipe("scalemae_5band:tiny"), 4),
        }
    return {
        "resnet": StepCase(classifier("resnet18", 224), 256),
        "swin": StepCase(classifier("swin-t", 224), 256),
        "vit": StepCase(classifier("vit-b/16", 224), 256),
        "upernet": StepCase(segmenter("vit-l/16", 512), 16),
        "scalemae": StepCase(recipe("scalemae_5band"), 128),
    }
