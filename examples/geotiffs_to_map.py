"""From labelled GeoTIFFs to a land-cover map, in Python.

    python examples/geotiffs_to_map.py LABELLED_TILES IMAGE OUT_FOLDER [segment_upernet:small]

LABELLED_TILES holds images and masks, and IMAGE is a raster or a folder of adjoining tiles.
"""

import sys
from pathlib import Path

import satjax


def main(tiles: str, image: str, out: str, recipe: str = "segment_upernet:small") -> None:
    lists = Path(out, "lists")
    satjax.split(tiles, lists, fractions=(0.6, 0.2, 0.2), overwrite=True)
    config = satjax.load_config(recipe, {"data.path": lists / "train.csv", "data.val_path": lists / "val.csv"})
    workdir = satjax.train(config, Path(out, "run")).workdir

    scores = satjax.evaluate(workdir, lists / "test.csv")
    print(f"On the test tiles: accuracy {scores['accuracy']:.1%}, mIoU {scores['miou']:.1%}")

    model = satjax.load(workdir)
    print("Wrote", model.predict(image, Path(out, "map.tif"), overwrite=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
