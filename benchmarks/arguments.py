"""The arguments that several benchmarks' commands have."""

import argparse
from collections.abc import Collection
from pathlib import Path

from shardwise.cli.arguments import whole_number


def add_names(parser: argparse.ArgumentParser, known: Collection[str]) -> None:
    # Before Python 3.12, `choices` refuses an empty list of names.
    def checked(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return name

    meaning = f"any of {', '.join(known)} (default: all)"
    parser.add_argument("names", nargs="*", type=checked, default=list(known), help=meaning)


def add_disk_arguments(parser: argparse.ArgumentParser, bytes_per_parameter: int) -> None:
    parser.add_argument("--millions", type=whole_number(1), default=500, help="of parameters")
    parser.add_argument("--repeats", type=whole_number(1), default=5, help="timed steps")
    room = f"on the disk to measure, with {bytes_per_parameter} bytes free per parameter"
    parser.add_argument("--folder", type=Path, default=Path(), help=f"{room} (default: here)")
