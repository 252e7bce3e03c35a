"""Find out what an optimizer needs under sharding, and measure it on two ranks."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pkgutil import resolve_name
from typing import Any

import shardwise as sw
from shardwise.cli.arguments import checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "optimizer",
        metavar="package.module:Optimizer",
        help="a class, or a function from parameters to an optimizer",
    )
    parser.add_argument(
        "--kwargs",
        type=checked(json.loads, lambda v: isinstance(v, dict), "expected a JSON object, got {}"),
        default={},
        metavar="JSON",
        help="""its keyword arguments, such as '{"lr": 0.01}'""",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> None:
    sys.path.insert(0, "")  # A console script would not find the user's file here otherwise.
    report = sw.check(partial(_load(args.optimizer), **args.kwargs))
    print(json.dumps(asdict(report), indent=2) if args.json else report)
    if not report.matches:
        raise sw.Error(f"{report.optimizer} differs from one process")


def _load(name: str) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise sw.InvalidInput(f"cannot load {name!r}: {error}") from error
    if not callable(found):
        raise sw.InvalidInput(f"{name!r} is not an optimizer; write package.module:Optimizer")
    return found
