"""An optimizer's step alone, in one process, against torch, timm and plain formulas."""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter, ParameterList
from torch.optim import Optimizer

import shardwise as sw
from benchmarks.plain_rangerlars import PlainRangerLars
from benchmarks.report import Comparison, Samples, Target, share, speedup
from benchmarks.stream import Stream
from benchmarks.timing import time_interleaved
from shardwise.cli.arguments import whole_number

Factory = Callable[[list[Parameter]], Any]
Shape = tuple[int, ...]

THREADS = 2
OURS = "shardwise"
SHARDED, TORCH, STREAM = "shardwise, after shard()", "torch fused", "bare streaming pass"
SHAPE = (1000, 1000)
SMALL_COUNT, SMALL_SHAPE = 10_000, (100,)


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--millions",
        type=whole_number(1),
        default=64,
        metavar="N",
        help="millions of parameters (default: %(default)s)",
    )
    group.add_argument(
        "--repeats",
        type=whole_number(1),
        default=21,
        metavar="N",
        help="timed steps of each optimizer (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    from timm.optim.lamb import Lamb

    torch.set_num_threads(THREADS)
    count, repeats = args.millions, args.repeats
    fused = {TORCH: partial(torch.optim.AdamW, fused=True)}
    times = _time({OURS: sw.optim.AdamW, **fused, STREAM: Stream}, count, SHAPE, repeats)
    targets = [speedup(times, OURS, fused, 1.1), share(times, OURS, STREAM, 1.1)]
    yield _comparison("AdamW", count, SHAPE, times, targets)

    # shardwise's Lamb does not clip, so timm's must not pay for clipping either.
    timm = {
        f"timm foreach={foreach}": partial(Lamb, max_grad_norm=None, foreach=foreach)
        for foreach in (True, False)
    }
    times = _time({OURS: sw.optim.Lamb, **timm, STREAM: Stream}, count, SHAPE, repeats)
    targets = [speedup(times, OURS, timm, 3), share(times, OURS, STREAM, 1.4)]
    yield _comparison("LAMB", count, SHAPE, times, targets)

    plain = {"plain PyTorch": PlainRangerLars}
    times = _time({OURS: sw.optim.RangerLars, **plain}, count, SHAPE, repeats, PlainRangerLars.K)
    yield _comparison("RangerLars", count, SHAPE, times, [speedup(times, OURS, plain, 3)])

    ours = {OURS: sw.optim.AdamW, SHARDED: _ShardedAdamW}
    times = _time(ours | fused, SMALL_COUNT, SMALL_SHAPE, repeats)
    targets = [replace(speedup(times, name, fused, 1), label=f"{name}: speed") for name in ours]
    yield _comparison("AdamW", SMALL_COUNT, SMALL_SHAPE, times, targets)


class _ShardedAdamW:
    """On one rank. Its step consumes the gradients, so the time includes putting them back."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self._pairs = [(parameter, parameter.grad) for parameter in parameters]
        self._optimizer = sw.shard(ParameterList(parameters), sw.optim.AdamW, verbose=False)

    def step(self) -> None:
        for parameter, gradient in self._pairs:
            parameter.grad = gradient
        self._optimizer.step()


def _time(
    factories: Mapping[str, Factory], count: int, shape: Shape, repeats: int, period: int = 1
) -> Samples:
    """A sample is the mean of `period` steps, or the median would leave out periodic work."""
    optimizers = {name: make(_parameters(count, shape)) for name, make in factories.items()}
    actions = {name: partial(_take_steps, o, period) for name, o in optimizers.items()}
    periods = time_interleaved(actions, max(5, math.ceil(repeats / period)))
    return {name: [sample / period for sample in samples] for name, samples in periods.items()}


def _comparison(
    rule: str, count: int, shape: Shape, times: Samples, targets: list[Target]
) -> Comparison:
    size = " x ".join(map(str, shape))
    title = f"{rule} step: {count:,} fp32 tensors of {size}, {THREADS} threads"
    return Comparison(title, "ms per step", times, targets)


def _take_steps(optimizer: Optimizer, count: int) -> None:
    for _ in range(count):
        optimizer.step()


def _parameters(count: int, shape: Shape) -> list[Parameter]:
    """Fresh memory with the same values for every contender, gradients in place."""
    torch.manual_seed(0)
    parameters = [Parameter(torch.randn(shape) * 0.02) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn(shape) * 1e-3
    return parameters
