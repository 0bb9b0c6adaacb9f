"""satjax train"""

import argparse
import os
import sys

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "train",
        allow_abbrev=False,
        help="train a model, or resume its run",
        usage="satjax train --config=NAME[:SIZE] [--workdir=DIR] [--config.KEY=VALUE ...]",
        description="Trains a model. The same command again resumes. Without data.path, a short demo runs.",
        epilog="Example: satjax train --config=scalemae_5band:small --config.data.path=tiles/",
    )
    options.add_config(parser)
    parser.add_argument("--workdir", help="where the run is kept (default: runs/NAME)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    config = options.config(args)
    demo = config.data.path is None
    if demo and os.environ.get("SATJAX_PROCESS_ID", "0") == "0":
        print("Demo on synthetic data, since data.path is not set.", file=sys.stderr)

    from satjax.run import train
    from satjax.training.processes import is_first

    result = train(config, args.workdir)
    if not is_first():
        return 128 + result.signal if result.signal else 0
    if result.signal:
        print(f"Stopped and saved at step {result.step}. The same command resumes.")
        return 128 + result.signal
    print(f"Model:  {result.workdir / 'model'}\nReport: {result.workdir / 'report.html'}")
    if demo:
        print("That was a demo on synthetic data. For real data:")
        print(f"  satjax train --config={args.config or args.name} --config.data.path=YOUR_TILES")
    return 0
