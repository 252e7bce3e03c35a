"""Show what this install can do or, under a launcher, check all hosts of the job."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import shardwise as sw
from shardwise._base.text import counted
from shardwise.cli.arguments import checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage",
        type=checked(str, bool, "expected a folder, got {!r}"),
        metavar="FOLDER",
        help="also check that all ranks can save a checkpoint to this folder, which must exist",
    )
    parser.add_argument(
        "--timeout",
        type=checked(float, lambda s: 0 < s <= 86400, "expected seconds, up to a day, got {!r}"),
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for a rank, a connection or the folder (default: 60)",
    )
    parser.add_argument(
        "--local",
        action="store_true",
        help="examine this install alone, even where a launcher's variables are set",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> None:
    from shardwise._distributed.discovery import discover
    from shardwise.cli._doctor import examine

    if args.local and args.storage:
        raise sw.InvalidInput("--storage checks a folder from all ranks, so leave --local out")
    if not args.local and "WORLD_SIZE" not in os.environ:
        os.environ.update(discover())
    if not args.local and ("WORLD_SIZE" in os.environ or args.storage):
        _run_as_rank(args)
        return
    findings = examine()
    lines = (f"{name:12}{text}" for name, text in findings.items())
    print(json.dumps(findings, indent=2) if args.json else "\n".join(lines))


def _run_as_rank(args: argparse.Namespace) -> None:
    from shardwise.cli._doctor.cluster import examine
    from shardwise.cli._doctor.job import Job

    with _stdout_to_stderr(), _unwinding_on_sigterm():
        job = Job.join(args.timeout)
        report = examine(job, Path(args.storage) if args.storage else None)
    try:
        if job.rank == 0:
            print(json.dumps(asdict(report), indent=2) if args.json else report, flush=True)
    finally:
        job.leave(len(report.ranks))
    if report.problems and job.rank == 0:
        raise sw.Error(f"found {counted(len(report.problems), 'problem')}")
    if report.problems:
        sys.exit(1)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo and NCCL write notices to stdout, which would spoil the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """A rank that its launcher ends must still delete its file."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
