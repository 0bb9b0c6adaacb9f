"""segment_flair:small against a per-pixel random forest, leaving out one département at a time.

    python -m benchmarks.flair_folds FOLDER --out runs/folds [--bands red,green,blue ...]

FOLDER holds FLAIR's domains, such as D004_2021, with their masks. Both methods learn from all other domains, and are
scored on every pixel of the one left out. Scores are from the sum of the folds' confusion matrices.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import confusion_matrix

import satjax
from satjax.config import DEFAULT_BANDS
from satjax.data.band_matching import open_alike
from satjax.data.labelling import Labelling
from satjax.geo.files import find_rasters
from satjax.geo.labels import masks_beside
from satjax.geo.raster import Options
from satjax.inference.scores import pixel_scores

_CONFIG = "segment_flair:small"
_FOREST_PIXELS = 200_000


def labelled_pixels(listing: Path, bands: str) -> tuple[np.ndarray, np.ndarray]:
    rasters, _ = open_alike(str(listing), Options.parse(DEFAULT_BANDS, None, None, "--"))
    labelling = Labelling(satjax.load_config(_CONFIG).data.classes)
    masks = labelling.masks([(str(listing), rasters, labelling.layers(str(listing), rasters, None))])
    chosen = [DEFAULT_BANDS.split(",").index(band) for band in bands.split(",")]
    windows = [(raster, (0, 0, raster.header.height, raster.header.width)) for raster in rasters]
    pixels = [raster.read(*window)[0][..., chosen].reshape(-1, len(chosen)) for raster, window in windows]
    return np.concatenate(pixels), np.concatenate([masks.read(raster, *window).ravel() for raster, window in windows])


def forest(train: Path, test: Path, bands: str, classes: int) -> np.ndarray:
    (pixels, labels), (others, truth) = labelled_pixels(train, bands), labelled_pixels(test, bands)
    sample = np.random.default_rng(0).choice(len(labels), _FOREST_PIXELS, replace=False)
    model = RandomForestClassifier(100, min_samples_leaf=5, n_jobs=-1, random_state=0).fit(
        pixels[sample], labels[sample]
    )
    return confusion_matrix(truth, model.predict(others), labels=range(classes))


def compare(folder: Path, out: Path, bands: str, seed: int) -> dict[str, Any]:
    domains = sorted(folder.resolve().glob("*/"))
    pairs = {domain: masks_beside(str(domain), find_rasters(str(domain))) for domain in domains}
    ours, theirs, seconds = [], [], []
    for domain in domains:
        fold = out / f"{domain.name}_{bands.count(',') + 1}_bands_seed_{seed}"
        fold.mkdir(parents=True, exist_ok=True)
        train, test = fold / "train.csv", fold / "test.csv"
        for listing, own in ((train, [each for each in domains if each != domain]), (test, [domain])):
            with listing.open("w", newline="") as file:
                csv.writer(file).writerows(pair for each in own for pair in pairs[each].items())
        keys = {"data.path": train, "data.use_bands": bands, "data.val_share": 0.0, "seed": seed}
        began = time.perf_counter()
        workdir, _, signal = satjax.train(satjax.load_config(_CONFIG, keys), fold / "run")
        if signal:
            raise SystemExit(128 + signal)
        seconds.append(round(time.perf_counter() - began))
        scores = satjax.evaluate(workdir, test)
        ours.append(np.array(scores["confusion_matrix"]))
        theirs.append(forest(train, test, bands, len(scores["classes"])))

    def pooled(folds: list[np.ndarray]) -> dict[str, Any]:
        whole = pixel_scores(np.sum(folds, 0), scores["classes"], ["other"])
        by_fold = {domain.name: round(own.trace() / own.sum(), 4) for domain, own in zip(domains, folds, strict=True)}
        return {
            "accuracy": whole["accuracy"],
            "miou": whole["miou"],
            "classes": len(whole["averaged_classes"]),
            "folds": by_fold,
        }

    return {"bands": bands, "satjax": pooled(ours), "forest": pooled(theirs), "training_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/folds"))
    parser.add_argument("--bands", nargs="+", default=[DEFAULT_BANDS, "red,green,blue"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for bands in args.bands:
        print(json.dumps(compare(args.folder, args.out, bands, args.seed)), flush=True)


if __name__ == "__main__":
    main()
