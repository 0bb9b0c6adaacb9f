"""How soon `scalemae_5band:fast` reaches the published recipe's kNN accuracy, on EuroSAT's chips.

    python -m benchmarks.time_to_knn TRAIN TEST [--out runs] [--figure knn.png] [--json]

The model is a `vit-nano/4`, with a decoder and heads of half its width, like ViT-L's. Complete runs in --out are
kept. Times come from short runs at the end: satjax's read the files, and the peer's steps are bare.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import satjax
from benchmarks.pretrain_step import PEERS, add_options, recipe
from benchmarks.worker import Worker

SIZE: dict[str, Any] = {
    "model.name": "vit-nano/4",
    "model.input_size": 32,
    "model.pooling": "mean",
    "batch_size": 32,
    "data.gsd": 10,
}
SIZE |= {"model.decoder_width": 64, "model.decoder_heads": 2, "model.head_width": 64, "learning_rate": 1.5e-3}
RECIPES = {"published": ("scalemae_5band", 8000), "fast": ("scalemae_5band:fast", 5000)}
_SEEDS, _PROBES_IN_A_RUN = 3, 4
_TIMED_STEPS = 800  # Past the first pass over the files, which decodes them.

Clock = Callable[[Any], Any]  # From steps to seconds.


def curve(name: str, seed: int, train: str, test: str, out: Path) -> list[tuple[int, float]]:
    """Steps, each with its kNN accuracy in percent."""
    spec, steps = RECIPES[name]
    keys = {"data.path": train, "probe.train_path": train, "probe.test_path": test, "seed": seed, "steps": steps}
    config = satjax.load_config(spec, SIZE | keys | {"checkpoint_every": steps // _PROBES_IN_A_RUN})
    log = satjax.train(config, out / f"{name}{seed}").workdir / "metrics.jsonl"
    lines = map(json.loads, log.read_text(encoding="utf-8").splitlines())
    return [(line["step"], 100 * line["knn"]) for line in lines if "knn" in line]


def _clock(log: list[dict[str, float]]) -> Clock:
    """What the timed run took, and its last rate from there on."""
    each = SIZE["batch_size"] / np.array([line["images_per_second"] for line in log])
    taken, last = np.diff([0, *(line["step"] for line in log)]) @ each, np.median(each[-4:])
    return lambda steps: taken + (steps - _TIMED_STEPS) * last


def clocks(train: str, peers: list[str], repeats: int) -> dict[str, Clock]:
    """The peers are timed before, between and after satjax's runs."""
    config, found, seconds = recipe("scalemae_5band", SIZE), dict[str, Clock](), dict[str, list[float]]()
    keys = SIZE | {"data.path": train, "steps": _TIMED_STEPS, "log_every": 50, "checkpoint_every": _TIMED_STEPS}
    with Worker("benchmarks.satjax_step:SatjaxStep", config, 3) as ours, contextlib.ExitStack() as stack:
        setup = ours.call("describe")
        sides = {
            kind: stack.enter_context(Worker(PEERS["scalemae"], config, 3, setup, kind == "compiled")) for kind in peers
        }
        for side in sides.values():
            side.call("prepare", config.batch_size)
            side.call("time", 3)

        def time_peers() -> None:
            for kind, side in sides.items():
                seconds.setdefault(kind, []).extend(side.call("time", 5) for _ in range(repeats))

        time_peers()
        for name, (spec, _) in RECIPES.items():
            found[name] = _clock(ours.call("train", spec, keys))
            time_peers()
    step = min(map(statistics.median, seconds.values()))
    return found | {"peer": lambda steps: steps * step}


def draw(curves: dict[str, np.ndarray], seconds: dict[str, Clock], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes, titles = figure.subplots(), {"fast": "satjax, :fast", "published": "satjax, published recipe"}
    for name, title in (titles | {"peer": "The published recipe's scores, at PyTorch's step time"}).items():
        steps, scores = curves.get(name, curves["published"]).transpose(2, 0, 1)
        minutes = seconds[name](steps[0]) / 60
        axes.plot(minutes, scores.mean(0), "o--" if name == "peer" else "o-", label=title, markersize=4)
        axes.fill_between(minutes, scores.min(0), scores.max(0), alpha=0.15)
    axes.axhline(curves["published"][:, -1, 1].mean(), color="grey", linewidth=0.8)
    axes.set(xlabel="minutes of training", ylabel="kNN accuracy, %", xlim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend(fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--figure", type=Path)
    add_options(parser)
    args = parser.parse_args()
    curves = {
        name: np.array([curve(name, seed, args.train, args.test, args.out) for seed in range(_SEEDS)])
        for name in RECIPES
    }
    seconds, goal = clocks(args.train, args.peers, args.repeats), curves["published"][:, -1, 1].mean()
    steps, scores = curves["fast"].mean(0).T
    reached = steps[np.minimum.accumulate(scores[::-1])[::-1] >= goal]  # And the mean over the seeds stays there.
    own, peer = seconds["fast"](reached[0]) if reached.size else None, seconds["peer"](RECIPES["published"][1])
    row: dict[str, Any] = {"case": f"Time to a kNN accuracy of {goal:.1f}%", "satjax": own, "peer": peer, "unit": "s"}
    row["ratio"] = own and peer / own
    row["whole_run_seconds"] = {name: seconds[name](length) for name, (_, length) in RECIPES.items()}
    row["accuracies"] = {name: each[..., 1].round(2).tolist() for name, each in curves.items()}
    print(json.dumps([row], indent=2) if args.json else "\n".join(f"{key}: {value}" for key, value in row.items()))
    if args.figure:
        draw(curves, seconds, args.figure)


if __name__ == "__main__":
    main()
