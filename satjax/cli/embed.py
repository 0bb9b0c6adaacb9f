"""satjax embed"""

import argparse

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "embed",
        help="write an encoder's features, for each image or each patch",
        description="Features with their coordinates. MODEL may also be a weight file or hf:OWNER/NAME.",
    )
    options.add_mapping(parser, "FEATURES.parquet for a row an image, or FEATURES.tif or a folder for a pixel a patch")
    parser.add_argument("--picture", metavar="FILE.png", help="also draw their principal components")
    parser.add_argument("--data-statistics", action="store_true", help="normalise by PATH's statistics")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.model import load

    model = load(args.model, args.precision, args.batch_size, args.kernels, model_bands=args.model_bands)
    print(
        "Wrote", model.embed(args.path, args.out, **options.given(args, "picture", "data_statistics", *options.MAPPING))
    )
    return 0
