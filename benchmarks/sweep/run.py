"""The sweep itself: each optimizer alone, then all of them on ranks that stay alive."""

import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

import shardwise as sw
from benchmarks.sweep.catalogue import Entry
from shardwise._check import conclude, examine
from shardwise._check.alone import Baseline
from shardwise._check.problem import Setup, Weights
from shardwise._check.sharded import train_sharded
from shardwise._distributed.launch import run_on_ranks
from shardwise._probe.probe import Finding, brief

RANK_COUNTS = (2, 3)

Item = TypeVar("Item")


@dataclass
class Results:
    reports: dict[Entry, sw.CheckReport]
    left_out: dict[Entry, str]
    """Those that do not run in a plain loop."""
    failed: dict[Entry, str]
    """Those that do, but raised on the ranks."""


def sweep(entries: Sequence[Entry]) -> Results:
    results = Results({}, {}, {})
    examined = {}
    for entry, outcome in zip(entries, _in_parallel("one process", _examine, entries), strict=True):
        if isinstance(outcome, str):
            results.left_out[entry] = outcome
        else:
            examined[entry] = outcome

    setups = [baseline.setup for baseline, _ in examined.values()]
    # A launch for each count, not subgroups: some optimizers communicate on the default group.
    ranks = [rank for n in RANK_COUNTS for rank in run_on_ranks(partial(_train_all, setups), n)]
    trained = {}
    for entry, *outcomes in zip(examined, *ranks, strict=True):
        if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            results.failed[entry] = errors[0]
        else:
            trained[entry] = (*examined[entry], outcomes)
    reports = _in_parallel("flat and resumed", _conclude, trained.values())
    results.reports = dict(zip(trained, reports, strict=True))
    return results


def _in_parallel(phase: str, function: Callable[[Any], Item], items: Iterable[Any]) -> list[Item]:
    # Forked, since importing the libraries takes longer than thirty optimizers do. Pickled here,
    # since torch would keep a file open for each tensor that a pool passes on.
    calls = (pickle.dumps(partial(function, item)) for item in items)
    with multiprocessing.get_context("fork").Pool() as pool:
        return [pickle.loads(result) for result in _shown(phase, pool.imap(_call, calls))]


def _call(pickled: bytes) -> bytes:
    return pickle.dumps(pickle.loads(pickled)())


def _conclude(measured: tuple[Baseline, Finding, list[Weights]]) -> sw.CheckReport:
    return conclude(*measured)


def _examine(entry: Entry) -> tuple[Baseline, Finding] | str:
    try:
        return examine(entry)
    except sw.InvalidInput as error:
        return str(error)


def _train_all(setups: Sequence[Setup]) -> list[Weights | str]:
    """For each setup, this rank's weights or the error."""
    phase = f"{dist.get_world_size()} ranks"
    return [_train(setup) for setup in (_shown(phase, setups) if dist.get_rank() == 0 else setups)]


def _train(setup: Setup) -> Weights | str:
    try:
        return train_sharded(setup)
    except sw.CommunicationError:
        raise
    except Exception as error:  # Raised on every rank, so they can go on together.
        print(f"{setup.make}: {brief(error)}", file=sys.stderr, flush=True)
        return brief(error)


def _shown(phase: str, items: Iterable[Item]) -> Iterator[Item]:
    for done, item in enumerate(items, start=1):
        yield item
        if done % 50 == 0:
            print(f"{phase}: {done} done", file=sys.stderr, flush=True)
