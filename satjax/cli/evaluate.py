"""satjax evaluate"""

import argparse
import json
from pathlib import Path

from satjax.cli import options

_MOST_CLASSES_IN_A_MATRIX = 25


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="score a classifier or a segmenter on labelled images",
        description="Scores what predict writes: accuracy, each class's scores, the confusion matrix and the mIoU.",
    )
    parser.add_argument("model", metavar="MODEL", help="a workdir or a model folder")
    parser.add_argument("path", metavar="PATH", help="a raster, a folder, a glob, a CSV list or tfds:NAME")
    parser.add_argument("--labels", help="masks, polygons or points, if they do not lie beside the images")
    parser.add_argument("--ignore", help="more codes, colours or classes to leave out, such as 0,255")
    parser.add_argument("--background", help="the class of ground without a polygon, or none (default: as in training)")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page, with example predictions")
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --report")
    parser.add_argument("--mosaic", action="store_true", help="score one map of all files, not a map of each file")
    options.add_overlap(parser)
    options.add_augment(parser)
    options.add_any_range(parser)
    options.add_running(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.storage import output_file

    report = args.report and output_file(args.report, args.overwrite, "--report")

    from satjax.inference.evaluation import run_model
    from satjax.inference.scores import format_confusion_table, headline, score_table
    from satjax.messages import aligned
    from satjax.model import load

    model = load(args.model, args.precision, args.batch_size, args.kernels, model_bands=args.model_bands)
    scoring_options = options.given(args, "labels", "label_column", "ignore", "background", "mosaic")
    prediction_options = options.given(args, "overlap", "augment", "any_range", "bands", "gsd", "nodata")
    evaluation = run_model(model, args.path, **scoring_options, **prediction_options)
    scores = evaluation.scores
    if args.json:
        print(json.dumps(scores, indent=2))
    else:
        print(headline(scores), aligned(score_table(scores)), sep="\n\n")
    if not (args.json or scores.get("multi_label")) and len(scores["classes"]) <= _MOST_CLASSES_IN_A_MATRIX:
        print("", aligned(format_confusion_table(scores)), sep="\n")
    if report:
        from satjax.report import maps, page

        page.write_report(report, model.network.description, [], maps.sections(evaluation, f"On {args.path}"))
    return 0
