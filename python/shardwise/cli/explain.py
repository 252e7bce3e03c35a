"""Say what a DeepSpeed config will run, and what that costs each rank."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from shardwise.cli.arguments import checked, whole_number

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_MOST_PARAMETERS = 1e13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = whole_number(1, 2**20)
    parser.add_argument("config", type=Path, help="a DeepSpeed JSON file")
    parser.add_argument(
        "--ranks", type=count, metavar="N", help="default: what fits the batch sizes"
    )
    parser.add_argument(
        "--hosts", type=count, default=1, metavar="N", help="the number of nodes (default: 1)"
    )
    parser.add_argument(
        "--params", type=_parameters, metavar="N", help="the model's, as 7e9 or 7B (default: 1e9)"
    )
    parser.add_argument(
        "--root-params",
        type=_parameters,
        default=0,
        metavar="N",
        help="those that stage 3 gathers only once: outside the blocks, or in the last",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> None:
    from shardwise.deepspeed._config import Config
    from shardwise.deepspeed._explain import Job, explain
    from shardwise.deepspeed._explain.text import as_text

    job = Job(args.ranks, args.hosts, args.params, args.root_params)
    explanation = explain(Config(args.config), job)
    text = json.dumps(asdict(explanation), indent=2) if args.json else as_text(explanation)
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("→", "->")
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _parameters(text: str) -> int:
    mistake = "expected a count from 1 to 1e13, such as 7e9, got {!r}"
    return round(checked(_with_suffix, lambda n: 1 <= n <= _MOST_PARAMETERS, mistake)(text))


def _with_suffix(text: str) -> float:
    factor = _SUFFIXES.get(text[-1:].lower())
    return float(text[:-1]) * factor if factor else float(text)
