"""A whole training step on 2 ranks, by model and link, against DDP, FSDP2 and DeepSpeed's ZeRO."""

import argparse
import os
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

from benchmarks.launches import Measurement, launch_in_turns, measure_steps
from benchmarks.links import LINKS, RANKS
from benchmarks.machine import confine_to_one_core, resident_bytes
from benchmarks.models import MODELS, Model
from benchmarks.report import Comparison, Samples, Target, share, speedup
from benchmarks.trainers import TRAINERS, DeepSpeed, Job, Trainer
from shardwise.cli.arguments import whole_number

TOKENS = 64  # per rank and micro-batch
OURS = "shardwise"
OURS_AT_3 = "shardwise-3"
OURS_CLIPPING = "shardwise-clip_grad_norm_"
OURS_OVERLAPPING = "shardwise-overlap_step"
DDP = "ddp"
ALONE = "forward-backward"


@dataclass(frozen=True)
class Case:
    """What one table of times is about."""

    model: str
    link: str
    micro_batches: int = 1

    @property
    def title(self) -> str:
        batches = f"{self.micro_batches} micro-batches of " if self.micro_batches > 1 else ""
        return (
            f"{MODELS[self.model].title}, fp32, AdamW with clipping, {RANKS} ranks of one core, "
            f"{batches}{TOKENS} tokens each; {LINKS[self.link].title}"
        )


HEADLINE = Case("gpt2", "shared-memory")
USUAL_CONTENDERS = (OURS, OURS_OVERLAPPING, DDP, OURS_AT_3, ALONE)
DEFAULT_CASES: dict[Case, Sequence[str]] = {
    HEADLINE: (
        OURS,
        OURS_CLIPPING,
        DDP,
        OURS_AT_3,
        "fsdp2",
        "deepspeed-1-torch",
        "deepspeed-2-torch",
        "deepspeed-2-fused",
        "deepspeed-3-torch",
        ALONE,
    ),
    Case("llama", "shared-memory"): USUAL_CONTENDERS,
    Case("llama", "shared-memory", micro_batches=4): (OURS, DDP),
    Case("llama", "gloo"): (OURS, DDP, OURS_AT_3),
    Case("llama", "1gbit"): (OURS, OURS_OVERLAPPING, DDP),
    Case("overhead", "gloo"): (OURS, DDP, OURS_AT_3, ALONE),
}
# In each of these cases, one contender may take at most this multiple of DDP's time.
TARGETS_AGAINST_DDP = {
    HEADLINE: (OURS, 0.85),
    Case("llama", "shared-memory"): (OURS, 0.85),
    Case("llama", "1gbit"): (OURS_OVERLAPPING, 0.9),
    Case("overhead", "gloo"): (OURS_AT_3, 2.0),
}


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--model",
        nargs="+",
        choices=MODELS,
        help="with this, --link or --micro-batches, every combination runs in place of the "
        f"default tables, and what is left out is {HEADLINE.model}, {HEADLINE.link} and 1",
    )
    group.add_argument("--link", nargs="+", choices=LINKS, help="1gbit needs root and iproute2")
    group.add_argument(
        "--micro-batches",
        nargs="+",
        type=whole_number(1),
        metavar="N",
        help="backward passes per step, of which DDP runs all but the last under no_sync",
    )
    group.add_argument(
        "--contenders",
        nargs="+",
        choices=[*TRAINERS, "all"],
        metavar="NAME",
        help=f"'all', or any of {', '.join(TRAINERS)} (default: a few for each table)",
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
        metavar="N",
        help="timed steps in each launch (default: 3 to 30, by model)",
    )


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    for case, usual in _cases(args).items():
        if not LINKS[case.link].is_available():
            print(f"\nSkipped, since its link needs root and iproute2: {case.title}")
            continue
        wanted = args.contenders or usual
        names = [name for name in TRAINERS if name in wanted or "all" in wanted]
        yield from _compare(case, names, args.launches, args.steps)


def _cases(args: argparse.Namespace) -> Mapping[Case, Sequence[str]]:
    if not (args.model or args.link or args.micro_batches):
        return DEFAULT_CASES
    chosen = product(
        args.model or [HEADLINE.model], args.link or [HEADLINE.link], args.micro_batches or [1]
    )
    return {Case(*fields): USUAL_CONTENDERS for fields in chosen}


def _compare(
    case: Case, names: list[str], launches: int, steps: int | None
) -> Iterator[Comparison]:
    model, link = MODELS[case.model], LINKS[case.link]
    job = Job(case.micro_batches, link.shared_memory)
    timed = steps or model.timed_steps

    def launch(name: str) -> list[Measurement]:
        return link.run(partial(_measure, TRAINERS[name], model, job, timed))

    times, peaks = launch_in_turns(launch, names, launches, untrained=ALONE)

    is_headline = case == HEADLINE
    yield Comparison(
        f"Training step: {case.title}",
        "ms per step",
        times,
        [*_target_against_ddp(case, times), *(_speed_targets(times) if is_headline else ())],
        is_charted=is_headline,
    )
    if case.model != "overhead":  # Its weights are lost among the libraries' own allocations.
        yield Comparison(
            "Peak resident memory of the fuller rank above the idle process, set-up included: "
            + case.title,
            "bytes per parameter",
            peaks,
            list(_memory_targets(peaks)) if is_headline else [],
            is_charted=is_headline,
        )


def _target_against_ddp(case: Case, times: Samples) -> Iterator[Target]:
    if case in TARGETS_AGAINST_DDP:
        ours, bound = TARGETS_AGAINST_DDP[case]
        if ours in times and DDP in times:
            target = share(times, ours, DDP, at_most=bound)
            yield replace(target, label=f"{ours}: {target.label}")


def _deepspeeds(names: Iterable[str], stages: Container[int]) -> list[str]:
    trainers = ((name, TRAINERS[name]) for name in names)
    return [name for name, t in trainers if isinstance(t, DeepSpeed) and t.stage in stages]


def _speed_targets(times: Samples) -> Iterator[Target]:
    if OURS in times and OURS_CLIPPING in times:
        target = share(times, OURS_CLIPPING, OURS, at_most=1.03)
        yield replace(target, label=f"With clip_grad_norm_: {target.label}")
    if OURS in times and (rivals := _deepspeeds(times, (1, 2, 3))):
        yield speedup(times, OURS, rivals, at_least=1.8)
    for rivals, bound in (([*times.keys() & {"fsdp2"}], 1.4), (_deepspeeds(times, (3,)), 1.8)):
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


def _measure(trainer: Trainer, model: Model, job: Job, steps: int) -> Measurement:
    """Runs on each rank."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep libraries' chatter out of the tables
    model.load()
    trainer.load()
    confine_to_one_core(dist.get_rank())
    idle = resident_bytes()

    torch.manual_seed(0)
    module = model.build()
    parameters = sum(parameter.numel() for parameter in module.parameters())
    step = trainer.wrap(module, job)

    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(module.config.vocab_size, (job.micro_batches, TOKENS))
    dist.barrier()
    return measure_steps(partial(step, tokens), steps, idle, parameters)
