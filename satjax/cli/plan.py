"""satjax plan"""

import argparse
import json

from satjax.cli import options


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "plan",
        allow_abbrev=False,
        help="work out a config's FLOPs and memory on N GPUs",
        description="Parameters, FLOPs and memory for each GPU. It needs neither the GPUs nor the data.",
        epilog="Example: satjax plan --config=scalemae_5band --devices 16 --config.batch_size=1024",
    )
    options.add_config(parser)
    parser.add_argument("--devices", type=int, default=1, help="GPUs in all (default: 1)")
    parser.add_argument("--devices-per-host", type=int, default=8, help="default: 8, or all if there are fewer")
    parser.add_argument("--memory", type=float, default=80, metavar="GB", help="of one GPU (default: 80)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    config = options.config(args)

    import jax

    jax.config.update("jax_platforms", "cpu")  # Planning must not take a busy GPU's memory.
    from satjax.planning import plan

    facts = plan(config, args.devices, args.devices_per_host, args.memory)
    if args.json:
        print(json.dumps(facts, indent=2))
        return 0

    def gigabytes(kind: str) -> str:
        return f"{facts[f'{kind}_bytes_per_device'] / 1e9:.3g} GB"

    largest = facts["estimated_largest_micro_batch"]
    verdict = (
        "This config should fit."
        if facts["estimated_fit"]
        else f"This config may not fit. Set micro_batch_size={largest}, or remat=true."
        if largest
        else "Not one sample may fit. Set remat=true, or use more devices with sharding=fsdp."
    )
    lines = {
        "Model": f"{facts['model']} on {','.join(facts['bands'])}, in {facts['precision']}",
        "Parameters": f"{facts['parameters']:,}",
        "FLOPs": f"{facts['flops_per_image'] / 1e9:.4g} G an image, {facts['flops_per_step'] / 1e12:.4g} T a step",
        "Devices": f"{facts['devices']}, with {gigabytes('usable')} usable on each. {facts['layout']}",
        "Batch": "{batch_size}, as {micro_batches} x {rows_per_device} on each device".format(**facts),
        "State a device": f"{gigabytes('state')} ({facts['state_bytes_per_device']:,} bytes, exact)",
        "Gradient a device": f"{gigabytes('gradient')} (exact)",
        "Activations a device": f"{gigabytes('estimated_activation')} (estimate)",
        "Largest micro-batch": f"{largest:,} over all devices (estimate)",
    }
    print("\n".join(f"{name:<22}{text}" for name, text in lines.items()), verdict, sep="\n")
    return 0
