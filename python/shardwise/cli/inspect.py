"""Show what a checkpoint holds, and check it."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="the folder that save() wrote")
    parser.add_argument("--tensors", action="store_true", help="list every tensor of the model")
    parser.add_argument(
        "--verify", action="store_true", help="read every byte, and compare it with its checksum"
    )


def run(args: argparse.Namespace) -> None:
    from shardwise._base.native import core

    checkpoint = core.Checkpoint(args.checkpoint)
    print(checkpoint.summary(), end="", flush=True)
    if args.tensors:
        print(f"\n{checkpoint.tensor_list()}", end="", flush=True)
    if args.verify:
        checkpoint.verify_all()
        print("\nEvery byte matches its checksum.")
