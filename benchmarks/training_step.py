"""A whole training step of GPT-2 small on 2 ranks, against DDP, FSDP2 and DeepSpeed's ZeRO."""

import argparse
import math
import os
import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.machine import confine_to_one_core, peak_resident_bytes, resident_bytes
from benchmarks.report import Comparison, Samples, Target, share, speedup
from benchmarks.timing import take_turns
from benchmarks.trainers import TRAINERS, DeepSpeed, Trainer
from shardwise._distributed.launch import run_on_ranks
from shardwise.cli.arguments import whole_number

RANKS = 2
TOKENS = 64  # per rank
WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
OURS = "shardwise"
OURS_AT_3 = "shardwise-3"
OURS_CLIPPING = "shardwise-clip_grad_norm_"
DEFAULT_CONTENDERS = (
    OURS,
    OURS_CLIPPING,
    "ddp",
    "shardwise-3",
    "fsdp2",
    "deepspeed-1-torch",
    "deepspeed-2-torch",
    "deepspeed-2-fused",
    "deepspeed-3-torch",
)


@dataclass(frozen=True)
class Measurement:
    """One rank's figures from one launch."""

    milliseconds: list[float]
    peak_bytes_per_parameter: float
    last_loss: float


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--contenders",
        nargs="+",
        choices=[*TRAINERS, "all"],
        default=DEFAULT_CONTENDERS,
        metavar="NAME",
        help=f"'all', or any of {', '.join(TRAINERS)} (default: {' '.join(DEFAULT_CONTENDERS)})",
    )
    group.add_argument(
        "--launches",
        type=whole_number(1),
        default=2,
        metavar="N",
        help="turns that each contender gets, on fresh ranks (default: %(default)s)",
    )
    group.add_argument(
        "--steps",
        type=whole_number(1),
        default=3,
        metavar="N",
        help="timed steps in each launch (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    names = [name for name in TRAINERS if name in args.contenders or "all" in args.contenders]
    times: dict[str, list[float]] = {name: [] for name in names}
    peaks: dict[str, list[float]] = {name: [] for name in names}
    losses: dict[str, float] = {}
    # Whole launches take turns: a peak needs fresh processes, and all at once would not fit.
    for name in take_turns(names, args.launches):
        print(f"running {name}", file=sys.stderr)
        ranks = run_on_ranks(partial(_measure, TRAINERS[name], args.steps), RANKS)
        times[name] += map(max, zip(*(rank.milliseconds for rank in ranks), strict=True))
        peaks[name].append(max(rank.peak_bytes_per_parameter for rank in ranks))
        losses[name] = ranks[0].last_loss
    _warn_unless_equal(losses)

    yield Comparison(
        f"Training step: GPT-2 small, fp32, AdamW with clipping, {RANKS} ranks of one core, "
        f"{TOKENS} tokens each",
        "ms per step",
        times,
        list(_speed_targets(times)),
    )
    yield Comparison(
        "Peak resident memory of the fuller rank above the idle process, set-up included",
        "bytes per parameter",
        peaks,
        list(_memory_targets(peaks)),
    )


def _deepspeeds(names: Iterable[str], stages: Container[int]) -> list[str]:
    trainers = ((name, TRAINERS[name]) for name in names)
    return [name for name, t in trainers if isinstance(t, DeepSpeed) and t.stage in stages]


def _speed_targets(times: Samples) -> Iterator[Target]:
    if OURS in times and "ddp" in times:
        yield share(times, OURS, "ddp", at_most=0.9)
    if OURS in times and OURS_CLIPPING in times:
        target = share(times, OURS_CLIPPING, OURS, at_most=1.03)
        yield replace(target, label=f"With clip_grad_norm_: {target.label}")
    if OURS in times and (rivals := _deepspeeds(times, (1, 2, 3))):
        yield speedup(times, OURS, rivals, at_least=1.8)
    for rivals, bound in ((times.keys() & {"fsdp2"}, 1.4), (_deepspeeds(times, (3,)), 1.8)):
        if OURS_AT_3 in times and rivals:
            target = speedup(times, OURS_AT_3, rivals, bound)
            yield replace(target, label=f"Stage 3: {target.label}")


def _memory_targets(peaks: Samples) -> Iterator[Target]:
    if OURS in peaks:
        yield Target("Highest peak", max(peaks[OURS]), 14.5, " B", at_most=True)
    rivals = [*peaks.keys() & {"fsdp2"}, *_deepspeeds(peaks, (3,))]
    if OURS_AT_3 in peaks and rivals:
        bound = round(min(min(peaks[name]) for name in rivals), 1)
        yield Target("Stage 3: Highest peak", max(peaks[OURS_AT_3]), bound, " B", at_most=True)


def _measure(trainer: Trainer, steps: int) -> Measurement:
    """Runs on each rank."""
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep libraries' chatter out of the tables
    trainer.load()
    confine_to_one_core(dist.get_rank())
    idle = resident_bytes()

    torch.manual_seed(0)
    config = GPT2Config(use_cache=False)
    model = GPT2LMHeadModel(config)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    step = trainer.wrap(model)

    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    milliseconds = []
    for _ in range(WARM_UP_STEPS + steps):
        dist.barrier()
        start = time.perf_counter()
        loss = step(tokens).item()
        milliseconds.append((time.perf_counter() - start) * 1e3)
    peak = peak_resident_bytes() - idle
    return Measurement(milliseconds[WARM_UP_STEPS:], peak / parameters, loss)


def _warn_unless_equal(losses: Mapping[str, float]) -> None:
    """All start from the same weights and tokens, so another loss means other work was timed."""
    (first, expected), *others = losses.items()
    for name, loss in others:
        if not math.isclose(loss, expected, rel_tol=1e-3):
            print(f"warning: {name} ended at loss {loss:.4f}, but {first} at {expected:.4f}")
