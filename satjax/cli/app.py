"""The `satjax` command. Subcommands import their libraries only when they run, so that --help is instant."""

import argparse
import signal
import sys

from satjax import __version__
from satjax.cli import embed, evaluate, export, inspect, options, pack, plan, predict, probe, sar, split, stack, train
from satjax.errors import RunError, SharedError, UserError

_MODEL_COMMANDS = ("train", "evaluate", "probe", "predict", "embed")


def main(argv: list[str] | None = None) -> int:
    """Run a command. Only without `argv` is the process satjax's own, whose malloc settings it may change."""
    parser = argparse.ArgumentParser(prog="satjax", description="Vision transformers for Earth imagery.")
    parser.add_argument("--version", action="version", version=f"satjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (stack, sar, inspect, split, train, evaluate, probe, predict, embed, export, plan, pack):
        module.add_command(commands)
    is_command_line = argv is None
    argv = sys.argv[1:] if argv is None else argv
    try:
        argv, overrides = options.split_overrides(argv) if argv[:1] in (["train"], ["plan"]) else (argv, {})
        args = parser.parse_args(argv, argparse.Namespace(overrides=overrides))
        if is_command_line and args.command in _MODEL_COMMANDS:
            from satjax.training.allocator import keep_freed_memory

            keep_freed_memory()
        status = args.run(args)
        print(end="", flush=True)  # Standard output may be a file on a full disk.
        return status
    except UserError as error:
        from satjax import messages

        if not (messages.silent and isinstance(error, SharedError)):
            print(f"satjax: error: {error}", file=sys.stderr)
        return error.status
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except OSError as error:
        from satjax.storage import disk_full_words

        if not (reason := disk_full_words(str(error))):
            raise
        if is_command_line:
            sys.stdout = None  # Python would try to flush it again at exit.
        print(f"satjax: error: Cannot write {error.filename or 'the output'}: {reason}.", file=sys.stderr)
        return RunError.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
