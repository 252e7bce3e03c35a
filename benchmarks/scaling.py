"""The sharded step from 10M to 1B parameters, stage 3 by depth, and the plan for 1,024 ranks."""

import argparse
import gc
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from torch import nn

import shardwise as sw
from benchmarks.machine import (
    available_bytes,
    import_optimizers,
    peak_resident_bytes,
    reset_peak,
)
from benchmarks.optimizer_step import SHAPE, THREADS
from benchmarks.report import Comparison, Samples, Target
from benchmarks.timing import milliseconds
from shardwise._base.native import core
from shardwise._distributed.launch import run_on_ranks

MILLIONS = (10, 100, 1000)
UNITS = (250, 1000, 4000)
BYTES_PER_PARAMETER = 18
FLAT = 1.25  # The largest model's cost per parameter, as a multiple of the cheapest's.


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    times, peaks = {}, {}
    for millions in MILLIONS:
        if millions * 1e6 * BYTES_PER_PARAMETER * 1.1 > available_bytes():
            print(f"{millions}M parameters are left out: they do not fit this machine's memory")
            continue
        # In a new process, where no memory that was freed before can hide a part of the peak.
        [measured] = run_on_ranks(partial(_measure, millions), 1)
        times[f"{millions}M"], peaks[f"{millions}M"] = measured
    for title, unit, samples in (
        ("Time", "ms per billion", times),
        ("Peak memory", "bytes per parameter", peaks),
    ):
        yield _flat(f"{title} by model size: bf16, AdamW with clipping, one rank", unit, samples)

    passes = {f"{units:,}": _microseconds_per_unit(units) for units in UNITS}
    title = "A forward and backward pass at stage 3 by number of units, one rank"
    yield _flat(title, "µs per unit", passes)

    plans = {"shardwise": [milliseconds(_plan) for _ in range(5)]}
    yield Comparison(
        "Laying out a transformer of 70B parameters on 1,024 ranks",
        "ms on each rank",
        plans,
        [Target("Slowest", max(plans["shardwise"]), 1000, " ms", at_most=True)],
    )


def _flat(title: str, unit: str, samples: Samples) -> Comparison:
    medians = [median(values) for values in samples.values()]
    growth = Target("Largest over cheapest", medians[-1] / min(medians), FLAT, "x", at_most=True)
    return Comparison(title, unit, samples, [growth])


def _microseconds_per_unit(units: int) -> list[float]:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(units)))
    opt = sw.shard(model, sw.optim.SGD, stage=3, verbose=False)
    times = [milliseconds(lambda: model(torch.ones(4)).sum().backward()) for _ in range(6)]
    opt.close(keep_weights=False)
    return [1000 * time / units for time in times[1:]]


def _measure(millions: int) -> tuple[list[float], list[float]]:
    torch.set_num_threads(THREADS)
    import_optimizers()
    gradient = torch.randn(SHAPE).bfloat16() * 1e-3  # Shared, to leave the memory to the model.
    gc.collect()
    idle = reset_peak()
    model = nn.ParameterList(torch.full_like(gradient, 0.02) for _ in range(millions))
    optimizer = sw.shard(model, sw.optim.AdamW, clip_norm=1.0, threads=THREADS, verbose=False)

    def step() -> None:
        for parameter in model:
            parameter.grad = gradient
        optimizer.step()

    times = [milliseconds(step) * 1000 / millions for _ in range(7)][2:]
    peak = (peak_resident_bytes() - idle) / (millions * 1e6)
    optimizer.close()
    return times, [peak]


def _plan() -> None:
    width, inner, vocabulary = 8192, 28672, 128256
    layer = [width * width, width * 1024, width * 1024, width * width, *[width * inner] * 3]
    sizes = [vocabulary * width, *[*layer, width, width] * 80, width, vocabulary * width]
    core.count_buckets(sizes, ranks=1024)
