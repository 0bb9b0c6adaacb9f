"""satjax pack"""

import argparse

from satjax.cli import options

_OPTIONS = (
    *("bands", "gsd", "nodata", "tile", "overwrite"),
    *("labels", "classes", "ignore", "label_column", "background", "multi_label"),
)


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "pack",
        help="pack rasters into a TFDS data set",
        description="Packs rasters, with their bands, GSD, valid pixels and labels, into a few large files. "
        "--labels none packs no labels.",
    )
    parser.add_argument("path", metavar="PATH", help="a raster, folder, glob or CSV list")
    parser.add_argument("--out", required=True, metavar="DIR", help="the data set's folder")
    options.add_reading(parser)
    parser.add_argument("--tile", type=int, default=512, help="a side over twice this is cut into tiles (default: 512)")
    options.add_labelling(parser)
    parser.add_argument("--multi-label", action="store_true", help="a list has a row for each label of an image")
    parser.add_argument("--overwrite", action="store_true", help="replace packed data at DIR")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.data.packing import pack
    from satjax.messages import counted

    packed = pack(args.path, args.out, **options.given(args, *_OPTIONS))
    label_kinds = [counted(packed.masks, "mask")] if packed.masks else []
    label_kinds += [f"{len(packed.classes)} classes"] if packed.classes else []
    labels = " and ".join(label_kinds) or "no labels"
    print(f"Packed {counted(packed.tiles, 'tile')}, with {labels}. Train with --config.data.path=tfds:{packed.folder}")
    return 0
