"""Turn a DeepSpeed checkpoint of stage 1, 2 or 3 into one that loads here."""

import argparse
from pathlib import Path

from shardwise._base.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the folder that was given to save_checkpoint")
    parser.add_argument(
        "folder", type=Path, help="the folder to give to load_checkpoint; it may be the source"
    )
    parser.add_argument("--tag", help="which checkpoint (default: the one that 'latest' names)")
    parser.add_argument(
        "--rule",
        choices=("adam", "adamw"),
        help="L2 or decoupled decay, where the checkpoint does not say",
    )


def run(args: argparse.Namespace) -> None:
    from shardwise.deepspeed._import import import_checkpoint

    for line in import_checkpoint(args.source, args.folder, args.tag, args.rule):
        print(printable(line))
