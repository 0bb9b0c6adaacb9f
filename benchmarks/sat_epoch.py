"""An epoch of the SAT ViT: `satjax train` from a .mat file, against tuned PyTorch with its data in memory, in turns.

    python -m benchmarks.sat_epoch [--chips 8000] [--batches 16 128] [--json]

satjax's rate is the one that its run logs, so it includes reading and logging. Neither side's includes compiling.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from benchmarks.pretrain_step import BASELINE_VARIANTS, PEERS, add_options, recipe
from benchmarks.satjax_step import CLASSES
from benchmarks.worker import Worker


def write_mat(path: Path, images: np.ndarray, labels: np.ndarray, **others: Any) -> Path:
    """In DeepSat's layout."""
    ticks = np.eye(labels.max() + 1, dtype=np.uint8)[labels].T
    scipy.io.savemat(path, {"train_x": np.moveaxis(images, 0, -1), "train_y": ticks, **others})
    return path


def race(chips: int, batch: int, peers: list[str], repeats: int) -> dict[str, Any]:
    images = np.random.default_rng(0).integers(1, 256, (chips, 28, 28, 4), np.uint8)
    labels, config, heats = np.arange(chips) % CLASSES["classify"], recipe("sat6_vit"), []
    with tempfile.TemporaryDirectory() as folder, Worker("benchmarks.satjax_step:SatjaxStep", config, 4) as ours:
        keys = {"data.path": write_mat(Path(folder, "sat.mat"), images, labels), "data.val_share": 0.0, "epochs": 1}
        keys |= {"batch_size": batch, "checkpoint_every": 10**9, "log_every": 10**9}
        for kind in peers:
            with Worker(PEERS["classify"], config, 4, ours.call("describe"), *BASELINE_VARIANTS[kind]) as peer:
                peer.call("prepare", batch)
                peer.call("epoch", images[: 4 * batch], labels[: 4 * batch])
                turns = [
                    (
                        ours.call("train", "sat6_vit", keys)[-1]["images_per_second"],
                        chips / peer.call("epoch", images, labels),
                    )
                    for _ in range(repeats)
                ]
            rate, peer_rate = map(statistics.median, zip(*turns, strict=True))
            heats.append(
                {"satjax": rate, "peer": peer_rate, "ratio": rate / peer_rate, "peer_kind": kind, "turns": turns}
            )
    best = min(heats, key=lambda heat: heat["ratio"])
    return {"case": f"SAT ViT, an epoch of {chips:,} chips, batch {batch}", "unit": "images/s", **best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chips", type=int, default=8000)
    parser.add_argument("--batches", nargs="+", type=int, default=[16, 128])
    add_options(parser, BASELINE_VARIANTS)
    args = parser.parse_args()
    rows = [race(args.chips, batch, args.peers, args.repeats) for batch in args.batches]
    line = "{case}: satjax {satjax:.0f}, {peer_kind} PyTorch {peer:.0f} {unit}; ratio {ratio:.2f}"
    print(json.dumps(rows, indent=2) if args.json else "\n".join(line.format(**row) for row in rows))


if __name__ == "__main__":
    main()
