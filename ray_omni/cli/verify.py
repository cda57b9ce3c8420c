"""Run a few prompts here and in the model's reference, and report where they differ."""

import argparse
import warnings

from ray_omni.cli.options import CommandError, add_model, local_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")


def run(options: argparse.Namespace) -> None:
    args = local_args(options)
    from ray_omni.verify import verify

    # What transformers says of how it is called is nothing that a user can act on.
    warnings.filterwarnings("ignore", module="transformers")
    differing = 0
    for found in verify(args, options.device):
        print(f"{found.prompt:<7}{found.part:<11}{'ok' if found.agrees else 'DIFFERS':<9}{found.detail}", flush=True)
        differing += not found.agrees
    if differing:
        raise CommandError(f"{differing} of these differ from the reference")
    print("All agree with the reference.")
