"""The training step of a ViT with STDL's neck and UperNet, satjax against tuned PyTorch, timed in turns.

    python -m benchmarks.segment_step [--cases vit-b/16:512:2 ...] [--json]

The heads are as wide as the encoder. Two copies of ViT-L at 512 pixels need about 30 GB of memory.
"""

from ml_collections import ConfigDict

from benchmarks.classify_step import race_cases, with_table


def segmenter(name: str, size: int) -> ConfigDict:
    return with_table("segment_flair", name, size)


if __name__ == "__main__":
    race_cases(segmenter, ["vit-b/16:512:2", "vit-s/16:224:4"], 5, __doc__)
