"""The whole Scale-MAE training step, satjax against tuned PyTorch, timed in turns.

    python -m benchmarks.pretrain_step [--json]

The ViT-L default needs about 20 GB of memory, and 10 to 15 minutes on two cores.
"""

import argparse
import json
import math
import platform
import statistics
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict

from benchmarks.worker import Worker
from satjax.config import load_config, settle
from satjax.messages import say

PEERS = {
    "scalemae": "benchmarks.torch_step:ScaleMAEStep",
    "classify": "benchmarks.torch_step:ClassifierStep",
    "segment": "benchmarks.torch_step:SegmenterStep",
}
# Each variant's `compiled` and `mode` arguments of a baseline's class, in ascending order of compilation time.
BASELINE_VARIANTS = {
    "eager": (False, "default"),
    "compiled": (True, "default"),
    "gemm-autotune": (True, "gemm-autotune"),
    "max-autotune": (True, "max-autotune"),
}
MIN_GPU_TIMED_STEPS = 20
_DEFAULT_VARIANTS = ("eager", "compiled")
_WARM_UP_STEPS = 3


def recipe(spec: str, overrides: dict[str, str] | None = None) -> ConfigDict:
    """The config as a run on real data would have it."""
    return settle(load_config(spec, {"data.path": "unread", "steps": 10_000, **(overrides or {})}))


def title(config: ConfigDict) -> str:
    kind, model = {"scalemae": "Scale-MAE", "classify": "Classifier", "segment": "UperNet"}[config.task], config.model
    return f"{kind} {model.name}" + ("" if config.task == "scalemae" else f" at {model.input_size}")


def summarize_values(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def race(config: ConfigDict, bands: int, batch: int, peers: list[str], repeats: int) -> list[dict[str, Any]]:
    """The rows for the step and its memory, against whichever peer does best."""
    heats = []
    with Worker("benchmarks.satjax_step:SatjaxStep", config, bands) as ours:
        ours.call("select_kernels", batch)
        setup, compile_seconds = ours.call("describe"), ours.call("prepare", batch)
        ours.call("time", _WARM_UP_STEPS)
        step_count = math.ceil(MIN_GPU_TIMED_STEPS / repeats) if setup["platform"] == "gpu" else 1
        for name in peers:  # One at a time: three copies of ViT-L's state would not fit.
            with Worker(PEERS[config.task], config, bands, setup, *BASELINE_VARIANTS[name]) as peer:
                facts, first_step = peer.call("describe"), peer.call("prepare", batch)
                peer.call("time", _WARM_UP_STEPS - 1)
                turns = []
                for _ in range(repeats):
                    turns.append([batch / side.call("time", step_count) for side in (ours, peer)])
                    say(f"satjax {turns[-1][0]:.3f}, {name} PyTorch {turns[-1][1]:.3f} images/s")
                rates = [summarize_values(list(side)) for side in zip(*turns, strict=True)]
                heats.append(
                    {
                        "peer": name,
                        "ratio": rates[0]["median"] / rates[1]["median"],
                        "satjax_rate": rates[0],
                        "peer_rate": rates[1],
                        "peer_first_step_seconds": first_step,
                        "peer_forms": peer.call("get_forms"),
                        "peer_peak_bytes": peer.call("peak_bytes"),
                    }
                )
        peak = ours.call("peak_bytes")
    best = min(heats, key=lambda heat: heat["ratio"])
    case = f"{title(config)}, {bands} bands, batch {batch}, {setup['precision']}"
    rate, peer_rate = best["satjax_rate"]["median"], best["peer_rate"]["median"]
    limit = facts["matmul_flops_per_second"] / facts["flops_per_image"]
    details = {
        "peer_kind": best["peer"],
        "compile_seconds": compile_seconds,
        "share_of_matmul_rate": {"satjax": rate / limit, "peer": peer_rate / limit},
        "peak_bytes": [peak, best["peer_peak_bytes"]],
        "heats": heats,
        "setup": {**setup, **facts, "python": platform.python_version()},
    }
    peer_peak = best["peer_peak_bytes"]
    return [
        {
            "case": f"{case}: step",
            "satjax": rate,
            "peer": peer_rate,
            "unit": "images/s",
            "ratio": best["ratio"],
            **details,
        },
        {
            "case": f"{case}: peak memory",
            "satjax": peak / 1e9,
            "peer": peer_peak / 1e9,
            "unit": "GB",
            "ratio": peer_peak / peak,
        },
    ]


def add_options(parser: argparse.ArgumentParser, variants: Iterable[str] = _DEFAULT_VARIANTS) -> None:
    parser.add_argument("--peers", nargs="+", choices=list(variants), default=list(_DEFAULT_VARIANTS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")


def show(rows: list[dict[str, Any]]) -> None:
    """The rows of one race."""
    for row in rows:
        print("{case}: satjax {satjax:.3g}, PyTorch {peer:.3g} {unit}; ratio {ratio:.2f}".format(**row))
    shares = "satjax {satjax:.0%}, PyTorch {peer:.0%}".format(**rows[0]["share_of_matmul_rate"])
    print(f"The better peer was {rows[0]['peer_kind']}. Share of the matrix-product rate: {shares}.")
    print(f"satjax compiled in {rows[0]['compile_seconds']:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="scalemae_5band")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    parser.add_argument("--bands", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8)
    add_options(parser, BASELINE_VARIANTS)
    args = parser.parse_args()
    config = recipe(args.config, dict(change.split("=", 1) for change in args.set))
    rows = race(config, args.bands, args.batch, args.peers, args.repeats)
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        show(rows)


if __name__ == "__main__":
    main()
