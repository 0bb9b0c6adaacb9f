"""satjax predict"""

import argparse

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "predict",
        help="write a georeferenced map, or a classifier's labels",
        description="Maps a raster or a mosaic of tiles of any size. If it is stopped, the same command goes on.",
    )
    options.add_mapping(parser, "MAP.tif for one map, a folder for a map of each file, or a classifier's LABELS.csv")
    parser.add_argument("--probabilities", action="store_true", help="also write each class's probability")
    options.add_augment(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.model import load

    model = load(args.model, args.precision, args.batch_size, args.kernels, model_bands=args.model_bands)
    print(
        "Wrote", model.predict(args.path, args.out, **options.given(args, "probabilities", "augment", *options.MAPPING))
    )
    return 0
