"""Options that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any

from satjax.errors import UserError
from satjax.shipped import shipped_configs

if TYPE_CHECKING:
    from ml_collections import ConfigDict

MAPPING = "overlap", "overwrite", "any_range", "bands", "gsd", "nodata"


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bands", help="names in file order, such as red,green,blue,nir,ndsm@0.2m; - drops one")
    parser.add_argument("--gsd", type=float, help="ground metres a pixel, for files that do not say")
    parser.add_argument("--nodata", help="the nodata value, or none, for files that do not say")


def add_labelling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", help="masks, polygons or points, if they do not lie beside the images")
    parser.add_argument("--classes", help="the table of classes: a CSV or JSON file, or 1=building,2=road")
    parser.add_argument("--ignore", help="codes, colours or classes to leave out")
    parser.add_argument("--label-column", help="the column of labels in a list or a vector file")
    parser.add_argument("--background", help="the class of ground without a polygon")


def add_any_range(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--any-range", action="store_true", help="accept values far from those of training")


def add_overlap(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overlap", type=float, help="the fraction of a window that the next repeats (default: 1/3)")


def add_augment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--augment", choices=("none", "flips", "turns"), help="average 4 flips, or 8 flips and turns")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_reading(parser)
    parser.add_argument("--model-bands", help="names for MODEL's bands in its order, as for --bands; - drops one")
    parser.add_argument("--batch-size", type=int, help="images or windows at a time")
    parser.add_argument("--precision", default="auto", choices=("auto", "bfloat16", "float32"))
    parser.add_argument("--kernels", default="auto", choices=("auto", "off"), help="Triton kernels on a GPU")


def add_running(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--label-column", help="the column of labels in a list or a vector file, if its title does not say so"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_mapping(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir or a model folder")
    parser.add_argument("path", metavar="PATH", help="a raster, a VRT, a folder, a glob or a CSV list")
    parser.add_argument("--out", required=True, metavar="PATH", help=out)
    add_overlap(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace what is at --out")
    add_any_range(parser)
    add_model_options(parser)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that have a value. The others keep the defaults of the Python function."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def running(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, "bands", "gsd", "nodata", "label_column", "batch_size", "precision", "kernels")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config",
        help=f"a config file, or one of {', '.join(shipped_configs())}; add :small for a CPU",
    )


def config(args: argparse.Namespace) -> "ConfigDict":
    from satjax.config import load_config

    if args.config and args.name:
        raise UserError(f"Unexpected argument {args.name!r}. Write overrides as --config.KEY=VALUE, and quote globs.")
    if not (spec := args.config or args.name):
        raise UserError("Name a config, such as --config=scalemae_5band.")
    return load_config(spec, args.overrides)


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each --config.KEY=VALUE, since argparse cannot know those keys."""
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith("--config."):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix("--config.").partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = value
    return rest, overrides
