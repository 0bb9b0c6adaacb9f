"""What a ResNet-18 gains from a ViT teacher, when few images have labels.

    python -m benchmarks.distillation TRAIN VAL TEST --labelled TENTH0 TENTH1 TENTH2 [--out runs] [--json]

Each labelled list is a share of TRAIN, and gives one seed. Each distilled student has one beside it that takes as
many steps alone.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import satjax

_SHORT, _LONG = ({"steps": steps, "checkpoint_every": steps // 4} for steps in (800, 2000))


def arms(train: str, teacher: Path) -> dict[str, tuple[str, dict[str, object]]]:
    student = satjax.load_config("distill_etgsnet:small")
    keys = "init", "model.name", "model.input_size", "learning_rate", "layer_decay", "drop_path"
    alone, frozen = {key: student[key] for key in keys}, {"teacher.init": str(teacher), "data.unlabelled_path": train}
    return {
        "teacher": ("classify:small", {"epochs": 8, "checkpoint_every": 135}),
        "alone": ("classify:small", alone | _SHORT),
        "joint": ("distill_etgsnet:small", dict(_SHORT)),
        "alone_longer": ("classify:small", alone | _LONG),
        "frozen": ("distill_etgsnet:frozen,small", frozen | _LONG),
    }


def images_a_second(workdir: Path, images: str) -> float:
    """From the files to labels, once the model is compiled and the images are indexed."""
    model = satjax.load(workdir)
    count, began = len(model.predict(images)), time.perf_counter()
    model.predict(images)
    return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "val", "test"):
        parser.add_argument(name)
    parser.add_argument("--labelled", nargs="+", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--json", action="store_true")
    args, scores = parser.parse_args(), dict[str, list[float]]()
    for seed, labelled in enumerate(args.labelled):
        for arm, (spec, keys) in arms(args.train, args.out / f"teacher{seed}").items():
            config = satjax.load_config(spec, keys | {"data.path": labelled, "data.val_path": args.val, "seed": seed})
            workdir = satjax.train(config, args.out / f"{arm}{seed}").workdir
            scores.setdefault(arm, []).append(100 * satjax.evaluate(workdir, args.test)["accuracy"])
    rows = [
        {"arm": arm, "accuracy": own, "images_per_second": images_a_second(args.out / f"{arm}0", args.test)}
        for arm, own in scores.items()
    ]
    for row, own in zip(rows, scores.values(), strict=True):
        each = ", ".join(f"{score:.1f}" for score in own)
        line = f"{row['arm']}: {statistics.mean(own):.2f}% ({each}), {row['images_per_second']:.0f} images/s"
        print(json.dumps(row) if args.json else line)


if __name__ == "__main__":
    main()
