"""Turn a checkpoint into a model.safetensors that loads without shardwise."""

import argparse
from pathlib import Path

from shardwise._base.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="the folder that save() wrote")
    parser.add_argument("folder", type=Path, help="where to write; made if it is missing")
    parser.add_argument(
        "--fp32", action="store_true", help="write 16-bit weights as their float32 masters"
    )
    parser.add_argument(
        "--optimizer",
        action="store_true",
        help="also write optimizer.pt, the state_dict of the optimizer in one process",
    )


def run(args: argparse.Namespace) -> None:
    from shardwise._checkpoint.export import export

    for path in export(args.checkpoint, args.folder, widen=args.fp32, optimizer=args.optimizer):
        print(f"wrote {printable(path)}")
