"""sar_swin:small against a plain threshold, learning from one half of a flood chip and scored on the other.

    python -m benchmarks.flood IMAGE LABELS [--out runs/flood]

IMAGE is VV and VH in decibels, and LABELS has 1 for water, 0 for land and -1 for neither, as in Sen1Floods11.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil

import satjax

_GAP = 8  # Pixels left out on each side of the cut.


def water_iou(found: np.ndarray, truth: np.ndarray) -> float:
    return float(np.sum(found & (truth == 1)) / np.sum(found & (truth == 0) | (truth == 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/flood"))
    args = parser.parse_args()
    (filtered,) = satjax.sar(args.image, args.out / "filtered.tif", "db", bands="vv,vh", overwrite=True)
    with rasterio.open(args.image) as given, rasterio.open(filtered) as file, rasterio.open(args.labels) as labels:
        versions, truth = {"raw": given.read(), "filtered": file.read()}, labels.read(1)
    half = truth.shape[1] // 2
    columns = {"west": slice(0, half - _GAP), "east": slice(half + _GAP, truth.shape[1])}
    for name, span in columns.items():
        window = f"{span.start},0,{span.stop - span.start},{len(truth)}"
        rasterio.shutil.copy(f"vrt://{filtered}?srcwin={window}", args.out / f"{name}.vrt", driver="VRT")
    for train, test in itertools.permutations(columns):
        keys = {"data.path": args.out / f"{train}.vrt", "data.labels": args.labels, "data.val_share": 0.0}
        workdir = satjax.train(satjax.load_config("sar_swin:small", keys), args.out / train).workdir
        scores = {
            "swin": satjax.evaluate(workdir, args.out / f"{test}.vrt", labels=args.labels)["per_class"]["1"]["iou"]
        }
        for version, bands in versions.items():
            rules = [band < limit for band in bands for limit in np.arange(-35, -5, 0.25)]
            best = max(rules, key=lambda rule, own=columns[train]: water_iou(rule[:, own], truth[:, own]))  # type: ignore[misc]
            scores[f"threshold on {version}"] = water_iou(best[:, columns[test]], truth[:, columns[test]])
        print(json.dumps({"trained on": train, "scored on": test, **scores}), flush=True)


if __name__ == "__main__":
    main()
