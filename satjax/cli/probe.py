"""satjax probe"""

import argparse
import json

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "probe",
        help="score an encoder's features by kNN and a linear probe",
        description="kNN at several scales and a linear probe, beside pixel statistics and the untrained encoder.",
    )
    parser.add_argument("model", metavar="MODEL", help="a workdir, a model folder, a weight file or hf:OWNER/NAME")
    parser.add_argument("train", metavar="TRAIN", help="labelled images to learn from: class folders or a CSV list")
    parser.add_argument("test", metavar="TEST", help="labelled images to score")
    parser.add_argument("--size", type=int, help="pixels a side at full scale (default: the model's input size)")
    parser.add_argument("--scales", type=float, nargs="+", help="default: 1 0.5 0.25")
    parser.add_argument("--data-statistics", action="store_true", help="normalise by TRAIN's statistics")
    parser.add_argument("--multi-label", action="store_true", help="an image may have no label, or a row for each")
    options.add_running(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.inference.probing import probe
    from satjax.messages import aligned

    own = options.given(args, "size", "scales", "model_bands", "data_statistics", "multi_label")
    results = probe(args.model, args.train, args.test, **own, **options.running(args))
    if args.json:
        print(json.dumps(results, indent=2))
        return 0
    smaller = {f"  at scale {scale}": {"knn": knn} for scale, knn in results["knn_by_scale"].items() if scale != "1"}
    features = {f"The model, at {results['size']} pixels": results, **smaller}
    features |= {"The untrained encoder": results["untrained"], "Pixel statistics": results["pixel_statistics"]}
    rows = [
        [name, *(f"{own[key]:.2%}" if key in own else "" for key in ("knn", "linear"))]
        for name, own in features.items()
    ]
    metric = results["metric"].replace("_", " ").title()
    print(f"{metric} on {results['test_images']:,} images, learning from {results['train_images']:,}.\n")
    print(aligned([["Features", "kNN", "Linear"], *rows]))
    return 0
