"""satjax sar"""

import argparse

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "sar",
        help="multilook and despeckle radar images, into decibels",
        description="Multilooks, despeckles and writes decibels. Calibration and terrain correction come before it.",
    )
    add = parser.add_argument
    add("path", metavar="PATH", help="a raster, folder, glob or CSV list")
    add("--units", required=True, type=str.lower, choices=("db", "power", "amplitude", "complex"), help="of the input")
    add("--out", required=True, metavar="PATH", help="OUT.tif, or a folder for a file of each input")
    add("--multilook", metavar="N[xM]", help="the rows and columns to average (default: 1)")
    add("--filter", choices=("refined-lee", "lee", "none"), help="default: refined-lee")
    add("--size", type=int, help="the side of lee's window (default: 7)")
    add("--looks", type=float, help="the input's number of looks (default: estimated; for lee 5, or 1 if complex)")
    add("--clip", metavar="LOW,HIGH", help="in decibels, as in --clip=-25,0 (default: no clipping)")
    add("--bands", help="names in file order, such as vv,vh; - drops a band")
    add("--nodata", help="the nodata value, or none, for files that do not say")
    add("--threads", type=int, help="default: the cores, up to 16")
    add("--overwrite", action="store_true", help="replace what is at --out")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.prepare.sar import sar

    paths = sar(**options.given(args, *(vars(args).keys() - {"command", "run", "overrides"})))
    print("Wrote", paths[0] if len(paths) == 1 else f"{len(paths):,} files into {args.out}")
    return 0
