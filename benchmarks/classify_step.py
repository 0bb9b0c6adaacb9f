"""The fine-tuning step of a ViT and of a Swin classifier, satjax against tuned timm, timed in turns.

    python -m benchmarks.classify_step [--cases vit-b/16:224:16 ...] [--json]

The defaults take about 15 minutes on two cores, most of it in torch.compile.
"""

import argparse
import json
from collections.abc import Callable

from ml_collections import ConfigDict

from benchmarks.pretrain_step import BASELINE_VARIANTS, add_options, race, recipe, show


def with_table(spec: str, name: str, size: int) -> ConfigDict:
    """As timm has the encoder: with a position table, and no GSD encoding."""
    keys = {"name": name, "input_size": size, "gsd_encoding": False, "position_table": True, "pad_first": False}
    plain = {"drop_path": "0"} if name.startswith("resnet") else {}
    return recipe(spec, {f"model.{key}": str(value) for key, value in keys.items()} | plain)


def classifier(name: str, size: int) -> ConfigDict:
    return with_table("classify", name, size)


def race_cases(config: Callable[[str, int], ConfigDict], cases: list[str], bands: int, description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=cases, metavar="MODEL:SIZE:BATCH")
    parser.add_argument("--bands", type=int, default=bands)
    add_options(parser, BASELINE_VARIANTS)
    args, rows = parser.parse_args(), []
    for name, size, batch in (case.split(":") for case in args.cases):
        rows += race(config(name, int(size)), args.bands, int(batch), args.peers, args.repeats)
        if not args.json:
            show(rows[-2:])
    if args.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    race_cases(classifier, ["vit-s/16:96:32", "vit-b/16:224:8", "swin-t:224:8"], 3, __doc__)
