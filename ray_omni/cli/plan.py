"""Show where each stage would go and what it needs, with no GPU and no weights."""

import argparse
import math

from ray_omni.cli.options import add_model, local_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--gpu-memory",
        type=sizes,
        metavar="GIB,GIB...",
        help="each card's size, such as 22.5,79.6 (default: those of the running Ray cluster, or of this machine)",
    )


def run(options: argparse.Namespace) -> None:
    args = local_args(options)
    from rich.console import Console

    from ray_omni.cluster.planner import plan_on_cluster
    from ray_omni.config import parse_config
    from ray_omni.models.registry import open_family
    from ray_omni.placement.plan_table import plan_table
    from ray_omni.placement.planner import plan_on_cards

    config = parse_config(args)
    family = open_family(config)
    cards = options.gpu_memory
    plan = plan_on_cards(family, cards) if cards else plan_on_cluster(family, config.ingress)
    family.with_gpus(plan.gpus(family)).check()
    Console(width=120, markup=False).print(plan_table(plan, list(family.pools)))
    if plan.nodes and not any(node.cards for node in plan.nodes):
        print("No GPU was found, or none is wanted. To plan for some, give their sizes with --gpu-memory.")


def sizes(text: str) -> list[float]:
    found = [float(size) for size in text.split(",")]
    if not all(size > 0 and math.isfinite(size) for size in found):
        raise ValueError(text)
    return found
