"""satjax stack"""

import argparse
import json

from satjax.cli import options

_MOST_FILES_SHOWN = 30


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "stack",
        help="put imagery and LiDAR heights on one grid, as named bands",
        description="Named bands and an nDSM on the first image's grid. If it is stopped, the same command goes on.",
        epilog="Example: satjax stack --image rgb/:red,green,blue --image irc/:nir,-,- --lidar laz/ --out tiles/",
    )
    add = parser.add_argument
    add(
        "--image",
        dest="images",
        action="append",
        metavar="PATH[:NAMES]",
        help="a file, directory or VRT; - drops a band, and NAME@categorical keeps its codes from being interpolated",
    )
    add(
        "--lidar",
        action="extend",
        nargs="+",
        metavar="PATH",
        help="classified LAS, LAZ or COPC: files, folders or a glob",
    )
    add("--dsm", metavar="PATH", help="a surface model, in place of --lidar")
    add("--dtm", metavar="PATH", help="its terrain model")
    add("--dsm-offset", type=float, metavar="METRES", help="added to the DSM, in place of a vertical datum conversion")
    add("--out", required=True, metavar="PATH", help="STACK.tif for one COG, or a folder for tiles")
    add("--resolution", type=float, help="metres a pixel (default: the first image's)")
    add(
        "--heights",
        choices=("auto", "steps", "metres"),
        help="auto: 0.2 m steps beside 8-bit imagery, widened to 16 bits above 51 m, else float metres; "
        "steps: clipped at 51 m",
    )
    add("--tile", type=int, help="a tile's side in pixels (default: 512)")
    add(
        "--nodata",
        help="the nodata value, or none, for rasters that do not say; for one input, append :nodata=VALUE to it",
    )
    add("--image-crs", metavar="CRS", help="for rasters with none, or a wrong one")
    add("--lidar-crs", metavar="CRS", help="for points with none, or a wrong one")
    add("--lidar-unit", metavar="UNIT", help="of the points' x and y, if not their CRS's: m, ft or us-ft")
    add("--z-unit", metavar="UNIT", help="of heights, for the files that declare none; if all declare one, for all")
    add(
        "--unclassified",
        choices=("auto", "keep", "drop"),
        help="auto keeps them; if the survey classifies both trees and buildings, only where there are no other points",
    )
    add("--mask-gaps", action="store_true", help="also mask water and small voids without returns")
    add("--threads", type=int, help="default: the cores, up to 16")
    add("--overwrite", action="store_true", help="replace what is at --out")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.prepare.stack import stack
    from satjax.prepare.stacking import summary_lines

    result = stack(**options.given(args, *(vars(args).keys() - {"command", "run", "overrides", "json"})))
    if args.json:
        print(json.dumps(result, indent=2))
        return 0
    print(f"Wrote {result['path']}", *summary_lines(result), sep="\n")
    for file, reason in list(result["skipped"].items())[:_MOST_FILES_SHOWN]:
        print(f"  {file}: {reason}")
    print(f"Preview{', and all files that were skipped' if result['skipped'] else ''}: {result['preview']}")
    return 0
