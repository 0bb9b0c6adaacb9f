"""Every benchmark that needs no labelled data, as one table.

    python -m benchmarks.all [--cases NAME ...] [--tiles FLAIR_TILES] [--out benchmark_results] [--json]

It takes about an hour on two cores. Each case's rows are kept in --out, and a case that has them is not run again.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.pretrain_step import BASELINE_VARIANTS, add_options
from satjax.messages import aligned, say

# A module and its arguments. The odd batches and the band counts other than five were never tuned for.
RACES = {
    "pretrain": "pretrain_step",
    "pretrain_13_bands": "pretrain_step --set model.name=vit-b/16 --bands 13 --batch 5",
    "pretrain_small": "pretrain_step --config scalemae_5band:small --bands 3 --batch 33",
    "segment": "segment_step --cases vit-b/16:512:2",
    "segment_small": "segment_step --cases vit-s/16:224:3 --bands 13",
    "vit": "classify_step --cases vit-b/16:224:7 --bands 13",
    "vit_small": "classify_step --cases vit-s/16:96:32",
    "swin": "classify_step --cases swin-t:224:8",
    "resnet": "classify_step --cases resnet18:224:16 resnet18:64:32",
    "sat_epoch": "sat_epoch",
    "map": "predict --cases vit-b/16:512:1194",
    "map_small": "predict --cases vit-s/16:224:1000",
}
OTHERS = {
    "starts": "commands --cases starts",
    "files": "commands --cases files",
    "input": "input_pipeline",
    "ndsm": "prepare --cases ndsm",
    "sar": "prepare --cases sar",
}


def run(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    kept, (module, *options) = args.out / f"{name}.json", (RACES | OTHERS)[name].split()
    options += ["--repeats", str(args.repeats), "--peers", *args.peers] if name in RACES else []
    options += {"input": [args.tiles], "files": ["--tiles", args.tiles]}.get(name, []) if args.tiles else []
    if not kept.exists():
        if (name == "input" and not args.tiles) or (name == "ndsm" and not shutil.which("pdal")):
            say(f"Skipping {name}, which needs {'--tiles' if name == 'input' else 'pdal'}.")
            return []
        say(name)
        command = [sys.executable, "-m", f"benchmarks.{module}", *options, "--json"]
        kept.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(kept.read_bytes())


def cells(row: dict[str, Any]) -> list[str]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"

    memory = " and ".join(f"{each / 1e9:.1f}" for each in row.get("peak_bytes", ()))
    shares = " and ".join(f"{each:.0%}" for each in row.get("share_of_matmul_rate", {}).values())
    return [row["case"], row["unit"], *(number(row[key]) for key in ("satjax", "peer", "ratio")), memory, shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=RACES | OTHERS, default=list(RACES | OTHERS))
    parser.add_argument("--tiles", help="real five-band tiles of at least 448 pixels")
    parser.add_argument("--out", type=Path, default=Path("benchmark_results"))
    add_options(parser, BASELINE_VARIANTS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = [row for name in args.cases for row in run(name, args)]
    header = ["Case", "Unit", "satjax", "Peer", "Ratio", "Peak GB", "Of the matrix rate"]
    shown = [cells(row) for row in rows if not row["case"].endswith("peak memory")]
    print(json.dumps(rows, indent=2) if args.json else aligned([header, *shown]))


if __name__ == "__main__":
    main()
