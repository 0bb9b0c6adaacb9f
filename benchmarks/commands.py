"""Whole commands from a cold and from a warm start, and a training run from files against its bare step.

    python -m benchmarks.commands [--cases starts files] [--json]

A cold start has an empty cache folder, and so no index and no compiled program.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.pretrain_step import recipe, title
from benchmarks.worker import SATJAX, Worker, timed
from satjax.data import demo

Rows = list[dict[str, Any]]
_WARM_UP_STEPS, _TURNS, _STEPS_A_TURN, _STEPS_AROUND_A_SAVE = 3, 5, 3, 10


@contextlib.contextmanager
def training(spec: str, workdir: Path, keys: dict[str, Any]) -> Iterator[tuple[subprocess.Popen, Iterator[float]]]:
    """A run, and the seconds from its start to the end of each step. It is stopped on leaving."""
    log, began = workdir / "metrics.jsonl", time.perf_counter()
    options = [f"--config.{key}={value}" for key, value in (keys | {"log_every": 1}).items()]

    def logged() -> int:
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def ends(count: int) -> Iterator[float]:
        while process.poll() is None:
            time.sleep(0.02)
            if logged() > count:
                count += 1
                yield time.perf_counter() - began
        raise SystemExit("The run ended early.")

    with subprocess.Popen(
        [*SATJAX, "train", f"--config={spec}", f"--workdir={workdir}", *options], stdout=sys.stderr
    ) as process:
        try:
            yield process, ends(logged())
        finally:
            process.terminate()


@contextlib.contextmanager
def paused(process: subprocess.Popen) -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def starts(folder: Path, args: argparse.Namespace) -> Rows:
    (scenes, held_out), model, seconds = demo.write_scenes(folder), folder / "run", dict[str, list[float]]()
    keys = {
        "data.path": scenes,
        "data.val_share": 0,
        "init": "none",
        "model.name": "vit-nano/8",
        "model.input_size": 64,
    }
    commands: dict[str, list[Any]] = {
        "--help": [],
        "inspect": [scenes],
        "evaluate": [model, held_out],
        "predict": [model, min(held_out.iterdir()), "--out", folder / "map.tif", "--overwrite"],
        "embed": [model, held_out, "--out", folder / "features.parquet", "--overwrite"],
        "export": [model, "--format=onnx", "--out", folder / "model.onnx", "--overwrite"],
    }
    for name in ("train", *commands):
        os.environ["SATJAX_CACHE_DIR"] = str(folder / f"cache_{name}")
        for _start in ("cold", "warm"):
            if name == "train":
                with training("segment_upernet:small", model, keys) as (_, ends):
                    seconds.setdefault("train, to its first step", []).append(next(ends))
            else:
                seconds.setdefault(name, []).append(timed(*SATJAX, name, *commands[name])[0])
    return [
        {"case": f"satjax {name}, {start}", "satjax": own, "peer": None, "unit": "s", "ratio": None}
        for name, both in seconds.items()
        for start, own in zip(("cold", "warm"), both, strict=True)
    ]


def files(folder: Path, args: argparse.Namespace) -> Rows:
    """The run logs each step, and is paused for the bare step's turns. A save's delay is shared among its steps."""
    config, own, bare_seconds = recipe(args.config), list[float](), list[float]()
    keys = {"data.path": args.tiles or demo.write_scenes(folder)[0], "batch_size": args.batch, "steps": 10_000}
    saved = _WARM_UP_STEPS + _TURNS * (1 + _STEPS_A_TURN) + 2
    with training(args.config, folder / "run", keys | {"checkpoint_every": saved}) as (process, ends):
        list(itertools.islice(ends, _WARM_UP_STEPS))
        with Worker("benchmarks.satjax_step:SatjaxStep", config, 5) as bare:
            with paused(process):
                bare.call("prepare", args.batch)
                bare.call("time", _WARM_UP_STEPS)
            for _ in range(_TURNS):
                times = list(itertools.islice(ends, 1 + _STEPS_A_TURN))  # The first of them was interrupted.
                own.append((times[-1] - times[0]) / _STEPS_A_TURN)
                with paused(process):
                    bare_seconds.append(bare.call("time", _STEPS_A_TURN))
        times = list(itertools.islice(ends, _STEPS_AROUND_A_SAVE + 1))
    delay = times[-1] - times[0] - _STEPS_AROUND_A_SAVE * statistics.median(own)
    rate = args.batch / (statistics.median(own) + delay / config.checkpoint_every)
    bare_rate = args.batch / statistics.median(bare_seconds)
    row = {"case": f"{title(config)}, batch {args.batch}: from files, against its own bare step", "satjax": rate}
    row |= {"peer": bare_rate, "unit": "images/s", "ratio": rate / bare_rate}
    return [row | {"save_delay_seconds": delay, "step_seconds": {"run": own, "bare": bare_seconds}}]


def main() -> None:
    cases = {case.__name__: case for case in (starts, files)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--config", default="scalemae_5band", help="for the run from files")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tiles", help="five-band tiles (default: generated scenes)")
    parser.add_argument("--json", action="store_true")
    args, rows = parser.parse_args(), []
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows += cases[name](Path(folder), args)
    print(json.dumps(rows, indent=2) if args.json else "\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    main()
