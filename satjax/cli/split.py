"""satjax split"""

import argparse
import json
from typing import Any

from satjax.cli import options
from satjax.errors import UserError

_OPTIONS = (
    "fractions",
    "block",
    "buffer",
    "tile",
    "seed",
    "bands",
    "gsd",
    "nodata",
    "labels",
    "classes",
    "ignore",
    "label_column",
    "background",
    "multi_label",
)


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "split",
        help="divide data into lists that share no ground, or audit lists",
        usage="satjax split PATH --out DIR [options]\n       satjax split --audit PATH PATH...",
        description="Deals spatial blocks out to train.csv, val.csv and test.csv, with a buffer between them.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a raster, folder, glob or CSV list")
    parser.add_argument("--out", metavar="DIR", help="the folder for the lists")
    parser.add_argument("--audit", action="store_true", help="look for ground that two PATHs share; exit with 1 if any")
    parser.add_argument("--fractions", help="of the labels, for training, validation and test (default: 0.6,0.2,0.2)")
    parser.add_argument(
        "--block", type=float, help="a block's side in metres (default: the largest that fits the fractions)"
    )
    parser.add_argument("--buffer", type=float, help="the least gap in metres (default: a quarter of a tile; audit: 0)")
    parser.add_argument("--tile", type=int, help="a raster of twice this many pixels may be cut (default: 512)")
    parser.add_argument("--seed", type=int)
    options.add_reading(parser)
    options.add_labelling(parser)
    parser.add_argument("--multi-label", action="store_true", help="a list has a row for each label of an image")
    parser.add_argument(
        "--allow-unlocated",
        action="store_true",
        help="with --audit: compare files without georeferencing by content only",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the lists in DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.splitting import audit, split

    if args.audit == bool(args.out) or (args.out and len(args.paths) > 1):
        raise UserError("Give one PATH (quote a glob) and --out DIR, or --audit and the lists to compare.")
    given = options.given(args, *_OPTIONS)
    if args.audit:
        result = audit(args.paths, args.buffer or 0, args.allow_unlocated)
    else:
        result = split(args.paths[0], args.out, **given, overwrite=args.overwrite)
    print(json.dumps(result, indent=2) if args.json else _audit_text(result) if args.audit else _split_text(result))
    return int(bool(result.get("leaks")))


def _split_text(result: dict[str, Any]) -> str:
    from satjax.messages import aligned, share_table

    splits = result["splits"]
    rows = [
        [own["list"], f"{own['tiles']:,}", f"{own['asked']:.1%}", f"{own['fraction']:.1%}"] for own in splits.values()
    ]
    lost = f"The buffer takes {result['lost_to_buffer']:.1%}."
    lost += " For less, lower --buffer, or raise --block." if result["lost_to_buffer"] > 0.3 else ""
    parts = [
        f"Split {result['method']}: {result['blocks']:,} blocks. {lost}",
        aligned([["List", "Tiles", "Asked", "Got"], *rows]),
    ]
    if classes := list(splits["train"]["class_shares"]):
        parts.append(
            aligned(share_table(classes, {name: list(own["class_shares"].values()) for name, own in splits.items()}))
        )
    return "\n\n".join(parts)


def _audit_text(result: dict[str, Any]) -> str:
    from satjax.messages import counted

    lines = []
    for leak in result["leaks"]:
        sides = (
            f"{counted(count, 'tile')} of {path}" for count, path in zip(leak["tiles"], leak["between"], strict=True)
        )
        lines += [f"Shared ground: {' and '.join(sides)}.", *(f"  {one}  {other}" for one, other in leak["examples"])]
    if unlocated_count := result["without_georeferencing"]:
        lines = lines or ["No shared ground or exact copy was found."]
        lines.append(f"Of {counted(unlocated_count, 'tile')} without georeferencing, only exact copies can be found.")
    lines = lines or [f"No ground is shared among these {result['tiles']:,} tiles."]
    return "\n".join(lines)
