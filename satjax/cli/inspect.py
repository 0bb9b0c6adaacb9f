"""satjax inspect"""

import argparse
import collections
import json
from typing import Any

from satjax.cli import options
from satjax.errors import UserError
from satjax.geo.band_info import BandInfo

_MOST_FILES_SHOWN = 30


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show how satjax reads rasters",
        description="Shows each raster's bands, ground GSD, valid share and statistics, and refreshes the index.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a raster, folder, glob, CSV list or tfds:NAME")
    options.add_reading(parser)
    parser.add_argument(
        "--report", metavar="FILE.html", help="also write a page with footprints, histograms and samples"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --report")
    options.add_labelling(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list, with every file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.data.opening import open_rasters
    from satjax.geo.inspection import band_labels, describe_all
    from satjax.geo.raster import Options
    from satjax.messages import counted
    from satjax.storage import output_file

    given = Options.parse(args.bands, args.gsd, args.nodata, prefix="--")
    if args.report and not args.report.lower().endswith((".html", ".htm")):
        raise UserError(f"--report is {args.report}. Name an .html file.")
    report = args.report and output_file(args.report, args.overwrite, "--report")
    sets = {path: open_rasters(path, given, refresh=True) for path in args.paths}
    rasters = [raster for own in sets.values() for raster in own]
    if report:
        from satjax.data.labelling import Labelling
        from satjax.report.survey import write_survey
        from satjax.splitting import class_amounts

        labelling = Labelling(args.classes, args.ignore, None, args.label_column, args.background, "--")
        classes = {path: class_amounts(path, own, labelling, args.labels) for path, own in sets.items()}
        write_survey(report, sets, {path: own for path, own in classes.items() if own})
    if args.json:
        print(json.dumps(describe_all(rasters), indent=2))
        return 0
    shown = rasters[:: -(-len(rasters) // _MOST_FILES_SHOWN)]
    print("\n\n".join(map(_paragraph, describe_all(shown))))
    if len(rasters) > 1:
        some = f", of which {len(shown)} are shown above (--json lists all)" if len(shown) < len(rasters) else ""
        print(f"\n{counted(len(rasters), 'file')}{some}:")
        kinds = collections.defaultdict(list)
        for raster in rasters:
            kinds[f"{raster.header.layout.dtype} {','.join(band_labels(raster))}"].append(raster.mean_gsd)
        for kind, gsds in kinds.items():
            known = list(filter(None, gsds))
            span = (
                " to ".join(dict.fromkeys(f"{gsd:.3g}" for gsd in (min(known), max(known)))) + " m"
                if known
                else "unknown"
            )
            print(f"  {len(gsds):>7,}  {kind}  GSD {span}")
    return 0


def _paragraph(facts: dict[str, Any]) -> str:
    gsd = "{:.4g} x {:.4g} m".format(*facts["gsd"]) if facts["gsd"] else "unknown"
    lines = [
        facts["path"],
        f"{facts['width']} x {facts['height']} {facts['dtype']}, GSD {gsd}, {facts['valid_fraction']:.1%} valid",
    ]
    columns = (facts[key] for key in ("bands", "mean", "std", "unit", "scale", "offset", "categorical"))
    for name, mean, std, unit, scale, offset, is_categorical in zip(*columns, strict=True):
        band = BandInfo(name, unit=unit, scale=scale, offset=offset)
        statistics = "no valid pixels" if mean is None else f"mean {mean:<10.5g} std {std:<10.5g}"
        meaning = f"stored as {band.format_encoding(facts['dtype'])}" if band.is_declared else ""
        lines.append(f"{name:<8} {statistics} {'categorical' if is_categorical else meaning}".rstrip())
    return "\n  ".join(lines + facts["notes"])
