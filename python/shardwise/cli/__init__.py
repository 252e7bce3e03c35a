"""The ``shardwise`` command.

A subcommand is a module in ``COMMANDS`` with ``add_arguments(parser)`` and ``run(args)``; its
docstring is its help. It imports torch only inside ``run``, so that ``--help`` answers at once.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import shardwise
from shardwise._base.text import printable
from shardwise.cli import check, demo, doctor, explain, export, import_, inspect, run
from shardwise.cli.arguments import Parser

COMMANDS = {
    "demo": demo,
    "check": check,
    "inspect": inspect,
    "export": export,
    "run": run,
    "explain": explain,
    "import": import_,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr, since a path may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        print(f"\nshardwise {args.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left (`| head`). Python's last flush of stdout would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if args.traceback:
            raise
        print(f"shardwise {args.command}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="shardwise", description="A sharded optimizer that keeps the maths.")
    parser.add_argument("--version", action="version", version=f"shardwise {shardwise.__version__}")
    # The `deepspeed` launcher puts this before a program's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    return parser


def _one_line(error: Exception) -> str:
    message = " ".join(printable(error).split())
    if isinstance(error, shardwise.Error):
        return message
    return f"{type(error).__name__}: {message} (--traceback shows where)"
