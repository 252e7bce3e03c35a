"""Say which settings fit a model into memory, or what a DeepSpeed config will run and cost."""

import argparse
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

from shardwise._base.errors import InvalidInput
from shardwise._base.text import printable
from shardwise._sizing import models
from shardwise._sizing.job import OPTIMIZERS, Job, Model
from shardwise.cli.arguments import checked, whole_number

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_MOST_PARAMETERS = 1e13
_USUAL_RANKS_PER_HOST = 8
_SEARCH_FLAGS = (
    "cpu_memory",
    "device",
    "dtype",
    "optimizer",
    "state_bytes",
    "micro_batches",
    "block_params",
    "all",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = whole_number(1, 2**20)
    parser.add_argument(
        "config",
        type=Path,
        nargs="?",
        help="a DeepSpeed JSON file; with --memory, a Hugging Face config.json or model folder",
    )
    parser.add_argument(
        "--ranks",
        type=count,
        metavar="N",
        help="on all nodes (default: 8 a node, or what fits a DeepSpeed config's batch sizes)",
    )
    parser.add_argument(
        "--hosts", type=count, default=1, metavar="N", help="the number of nodes (default: 1)"
    )
    parser.add_argument(
        "--params",
        type=_parameters,
        metavar="N",
        help="the model's, as 7e9 or 7B (default for a DeepSpeed config: 1e9)",
    )
    parser.add_argument(
        "--root-params",
        type=_parameters,
        metavar="N",
        help="those that stage 3 gathers only once: outside the blocks, or in the last",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    search = parser.add_argument_group("what fits")
    search.add_argument(
        "--memory", type=_bytes, metavar="SIZE", help="each rank's device's, as 80GB or 24GiB"
    )
    search.add_argument(
        "--cpu-memory", type=_bytes, metavar="SIZE", help="each node's, for offload (default: any)"
    )
    search.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda")
    search.add_argument(
        "--dtype", choices=("bf16", "fp16", "fp32"), help="default: the config's, or else bf16"
    )
    optimizer = search.add_mutually_exclusive_group()
    optimizer.add_argument(
        "--optimizer",
        type=str.lower,
        choices=OPTIMIZERS,
        metavar="NAME",
        help=f"one of {', '.join(OPTIMIZERS)} (default: adamw)",
    )
    optimizer.add_argument(
        "--state-bytes",
        type=checked(float, lambda n: 0 <= n <= 1024, "expected 0 to 1024, got {!r}"),
        metavar="N",
        help="for any other optimizer, its state per parameter, such as 4 for a momentum",
    )
    search.add_argument("--micro-batches", type=count, metavar="N", help="per step (default: 1)")
    search.add_argument(
        "--block-params", type=_parameters, metavar="N", help="those of the largest block"
    )
    search.add_argument(
        "--all", action="store_true", default=None, help="list the settings that others beat too"
    )


def run(args: argparse.Namespace) -> None:
    text = _of_deepspeed_config(args) if args.memory is None else _what_fits(args)
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("→", "->")
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _of_deepspeed_config(args: argparse.Namespace) -> str:
    from shardwise.deepspeed import _explain
    from shardwise.deepspeed._config import Config
    from shardwise.deepspeed._explain.text import as_text

    ask = "to see what fits, give each device's --memory, such as 80GB"
    if args.config is None:
        raise InvalidInput(f"{ask}, and a model or its --params; or name a DeepSpeed config")
    if flag := _first_given(args, *_SEARCH_FLAGS):
        raise InvalidInput(f"{flag} is not for a DeepSpeed config; {ask}")
    try:
        config = Config(args.config)
    except InvalidInput:
        if models.is_model(args.config):
            raise InvalidInput(f"'{printable(args.config)}' is a model; {ask}") from None
        raise
    job = _explain.Job(args.ranks, args.hosts, args.params, args.root_params or 0)
    explanation = _explain.explain(config, job)
    return json.dumps(asdict(explanation), indent=2) if args.json else as_text(explanation)


def _what_fits(args: argparse.Namespace) -> str:
    from shardwise._sizing.report import Report

    assumptions: list[str] = []
    model, dtype = _model(args, assumptions)
    if args.ranks is None:
        assumptions.append(f"{_USUAL_RANKS_PER_HOST} ranks a node (--ranks gives another number)")
    if args.dtype is None:
        origin = f"{dtype}, as in the config" if dtype else "bf16"
        assumptions.append(f"the weights are {origin} (--dtype gives another)")
    job = Job(
        model,
        memory=args.memory,
        cpu_memory=args.cpu_memory,
        ranks=args.ranks or _USUAL_RANKS_PER_HOST * args.hosts,
        hosts=args.hosts,
        device=args.device or "cuda",
        dtype=args.dtype or dtype or "bf16",
        optimizer=(args.optimizer or "adamw") if args.state_bytes is None else None,
        state_bytes=args.state_bytes,
        micro_batches=args.micro_batches or 1,
    )
    report = Report(job, assumptions, lists_all=bool(args.all))
    return json.dumps(report.as_json(), indent=2) if args.json else report.as_text()


def _model(args: argparse.Namespace, assumptions: list[str]) -> tuple[Model, str | None]:
    """Also returns the dtype that its config names, if any."""
    if args.config is None:
        if args.params is None:
            raise InvalidInput("name a model's config.json or folder, or give its --params")
        counts = args.params, args.root_params, args.block_params
        return models.from_counts(*counts, assumptions), None
    if flag := _first_given(args, "params", "root_params", "block_params"):
        raise InvalidInput(
            f"with --memory, '{printable(args.config)}' is taken as the model, so {flag} cannot "
            "be given too; for a DeepSpeed config, leave out --memory"
        )
    return models.from_config(args.config, assumptions)


def _first_given(args: argparse.Namespace, *names: str) -> str | None:
    given = (name for name in names if getattr(args, name) is not None)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def _parameters(text: str) -> int:
    mistake = "expected a count from 1 to 1e13, such as 7e9, got {!r}"
    return round(checked(_with_suffix, lambda n: 1 <= n <= _MOST_PARAMETERS, mistake)(text))


def _with_suffix(text: str) -> float:
    factor = _SUFFIXES.get(text[-1:].lower())
    return float(text[:-1]) * factor if factor else float(text)


def _bytes(text: str) -> int:
    mistake = "expected a size with its unit, such as 80GB or 24GiB, got {!r}"
    return round(checked(_with_unit, lambda n: 1 <= n < 2**60, mistake)(text))


def _with_unit(text: str) -> float:
    match = re.fullmatch(r"([\d.]+) *([kmgt])(i?)b?", text.strip().lower())
    if match is None:
        raise ValueError(text)
    number, prefix, is_binary = match.groups()
    return float(number) * (1024.0 if is_binary else 1000.0) ** ("kmgt".index(prefix) + 1)
