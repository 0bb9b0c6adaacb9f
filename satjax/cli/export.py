"""satjax export"""

import argparse
import json

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "export",
        help="write a model for PyTorch, ONNX Runtime, QGIS or StableHLO",
        description="Exports a model, and where its runtime is installed, checks it against the JAX model.",
    )
    parser.add_argument("model", metavar="MODEL", help="a workdir or a model folder")
    parser.add_argument("--format", required=True, choices=("safetensors", "torch", "onnx", "stablehlo"))
    parser.add_argument("--out", required=True, metavar="PATH", help="a file; for safetensors, a folder")
    parser.add_argument(
        "--keys", choices=("timm", "scalemae", "mmseg"), help="for torch (default: timm; a segmenter: mmseg)"
    )
    parser.add_argument("--deepness", action="store_true", help="for onnx: as QGIS's Deepness plugin wants a segmenter")
    parser.add_argument("--overwrite", action="store_true", help="replace what is at --out")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from satjax.model import load

    result = load(args.model).export(args.out, args.format, args.overwrite, **options.given(args, "keys", "deepness"))
    if args.json:
        print(json.dumps(result, indent=2))
        return 0
    print("Wrote", " and ".join(result["files"]))
    if result["difference"] is None:
        print(f"Not checked: {result['runtime']} is not installed.")
    else:
        print(f"In {result['runtime']}, the largest difference from the JAX model is {result['difference']:.1e}.")
    return 0
