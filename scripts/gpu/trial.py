"""Usage: trial.py DEVICE. Says what the built package sees, and fails if the device is lacking.

A wrong trial step is only printed: the tests that follow tell more about it.
"""

import sys

import torch

from shardwise._base.native import core
from shardwise.cli._doctor import examine


def main() -> None:
    for name, finding in examine().items():
        print(f"{name:<12}{finding}")
    support = core.cuda_support()
    if sys.argv[1] == "cpu":
        print("This is a rehearsal on the CPU. Nothing in it runs on a GPU, or calls NCCL.")
    elif not support.devices or not torch.cuda.is_available():
        sys.exit(f"This needs a GPU: {support.problem or 'PyTorch sees none'}")


if __name__ == "__main__":
    main()
