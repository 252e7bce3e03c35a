"""Stage 3 with its weights on disk, against the same with them in memory. Linux only."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from multiprocessing import get_context

import torch
from torch import nn

import shardwise as sw
from benchmarks.arguments import add_disk_arguments
from benchmarks.disk import disk_traffic
from benchmarks.machine import (
    describe_machine,
    import_optimizers,
    peak_resident_bytes,
    reset_peak,
)
from benchmarks.report import Comparison, Target, print_comparison
from benchmarks.timing import milliseconds

SIDE = 4096
TOKENS = 16


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.eye_(module.weight)


def _measure(
    args: argparse.Namespace, trains: bool, on_disk: bool
) -> tuple[list[float], int, list[int]]:
    """Returns the seconds of each turn, the growth of the peak, and one turn's disk traffic."""
    import_optimizers()
    at_rest = reset_peak()
    with torch.device("meta"):
        layers = range(math.ceil(args.millions * 10**6 / SIDE**2))
        model = nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in layers)).bfloat16()
    opt = sw.shard(
        model,
        partial(sw.optim.AdamW, lr=1e-6) if trains else None,
        stage=3,
        offload="disk" if trains else None,
        offload_weights="disk" if on_disk else "cpu",
        offload_dir=args.folder if trains or on_disk else None,
        init_fn=_initialise,
        max_skipped_steps=1,  # A skipped step would pass for a fast one.
        verbose=False,
    )

    def turn() -> None:
        with torch.set_grad_enabled(trains):
            loss = model(torch.ones(TOKENS, SIDE, dtype=torch.bfloat16)).sum()
        if trains:
            loss.backward()
            opt.step()
            opt.zero_grad()

    turn()  # It learns the order of the units, and finds state of zeros without reading it.
    before = disk_traffic()
    seconds = [milliseconds(turn) / 1e3 for _ in range(args.repeats)]
    moved = [(new - old) // args.repeats for new, old in zip(disk_traffic(), before, strict=True)]
    growth = peak_resident_bytes() - at_rest
    opt.close(keep_weights=False)
    return seconds, growth, moved


def compare(args: argparse.Namespace) -> Iterator[Comparison]:
    for trains, title in ((False, "Forward pass, no optimizer"), (True, "AdamW, state on disk")):
        times, peaks = {}, []
        for on_disk in (False, True):
            # Each has a process to itself, so that its peak is its own.
            with get_context("spawn").Pool(1) as process:
                seconds, growth, moved = process.apply(_measure, (args, trains, on_disk))
            name = (
                f"weights {'on disk' if on_disk else 'in memory'}: peak {growth / 1e6:.0f} MB, "
                f"reads {moved[0] / 1e9:.1f} GB, writes {moved[1] / 1e9:.1f} GB"
            )
            times[name] = seconds
            peaks.append(growth / 1e6)
        yield Comparison(
            f"{title}: {args.millions}M bf16 parameters, {TOKENS} tokens",
            "seconds",
            times,
            [] if trains else [Target("Peak resident on disk", peaks[1], 512, " MB", at_most=True)],
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.disk_weights", description=__doc__)
    add_disk_arguments(parser, bytes_per_parameter=14)
    args = parser.parse_args()
    print(describe_machine(), flush=True)
    for comparison in compare(args):
        print_comparison(comparison)


if __name__ == "__main__":
    main()
