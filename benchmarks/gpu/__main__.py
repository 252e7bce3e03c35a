"""Measure the kernels and whole training steps on a GPU."""

import argparse
import sys

import torch

from benchmarks.arguments import add_names
from benchmarks.gpu import kernels, training
from benchmarks.machine import describe_machine
from benchmarks.report import print_comparison
from shardwise._base.native import core
from shardwise.cli.arguments import whole_number

BENCHMARKS = {
    "kernels": kernels.compare,
    "stages": training.compare_stages,
    "offload": training.compare_offload,
    "disk": training.compare_disk,
    "ranks": training.compare_on_ranks,
}
# On the CPU, a run only shows that the benchmarks work.
SIZES = {
    "cuda": {"millions": 160, "repeats": 9, "width": 1024, "depth": 12, "tokens": 8192},
    "cpu": {"millions": 1, "repeats": 3, "width": 64, "depth": 2, "tokens": 32},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add_names(parser, BENCHMARKS)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    for name, meaning in {
        "millions": "of parameters for the kernels; each takes 60 bytes of GPU memory",
        "repeats": "samples of each contender",
        "width": f"of the transformer, a multiple of {training.HEAD_WIDTH}",
        "depth": "its blocks",
        "tokens": f"per rank and step, in sequences of at most {training.CONTEXT}",
    }.items():
        parser.add_argument(
            f"--{name}", type=whole_number(1), help=f"{meaning} (default: {SIZES['cuda'][name]})"
        )
    parser.set_defaults(**SIZES[parser.parse_args().device])
    args = parser.parse_args()
    if args.width % training.HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {training.HEAD_WIDTH}")
    return args


def main() -> None:
    args = parse_arguments()
    print(describe_machine(), flush=True)
    if args.device == "cuda":
        support = core.cuda_support()
        if not support.devices or not torch.cuda.is_available():
            sys.exit(f"This needs a GPU: {support.problem or 'PyTorch sees none'}")
        print(f"GPU       {support.devices[0]}, CUDA {support.runtime}")
    else:
        print("GPU       none: these figures are of a rehearsal on the CPU")
    for name in args.names:
        for comparison in BENCHMARKS[name](args):
            print_comparison(comparison)


if __name__ == "__main__":
    main()
