"""Run a command in whose processes `import deepspeed` and the `deepspeed` launcher are ours."""

import argparse
import os
import signal

from shardwise._base.errors import InvalidInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="COMMAND", help="such as deepspeed or torchrun")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="...", help="its own arguments"
    ).required = False


def run(args: argparse.Namespace) -> None:
    """The command takes this process's place, so signals and the exit status are its own."""
    from shardwise.deepspeed._alias import with_alias

    # Python ignores these two, which the command would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(args.program, [args.program, *args.arguments], with_alias(os.environ))
    except OSError as error:
        advice = "; put python or deepspeed before it" if args.program.endswith(".py") else ""
        raise InvalidInput(f"cannot run {args.program}: {error.strerror}{advice}") from error
