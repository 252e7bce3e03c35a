"""Whole runs of the demo on 2 hosts, with 15% of warm-up: bytes at the interfaces, and loss."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean

import torch.distributed as dist

from benchmarks.compression.training import (
    CONTENDERS,
    STEPS,
    Curve,
    sharded,
    train,
    use_fp16,
    with_ddp,
)
from benchmarks.hosts import bytes_transmitted, run_on_two_hosts

_SEEDS = range(2)
_NAMES = ("1-bit Adam", "1-bit LAMB")
_WARM_UP = STEPS * 15 // 100
# By `exchange_bits`, how many times fewer bytes than a 16-bit allreduce a run is to send.
_TARGETS = {16: 4.5, 8: 7}
_LOSS_TARGET = 0.01


def run() -> None:
    run_on_two_hosts(_compare)


def _compare() -> None:
    # Its traffic does not depend on the batch, and its loss is not used.
    ddp = partial(train, CONTENDERS["AdamW"], partial(with_ddp, use_fp16), batch_size=2)
    baseline, _ = _metered(ddp)
    _print(f"DDP with the fp16 hook: {baseline:,} B")
    runs = defaultdict(list)
    for seed, name, bits in product(_SEEDS, _NAMES, (32, *_TARGETS)):
        recipe = CONTENDERS[name]
        recipe = replace(recipe, options={**recipe.options, "freeze_step": _WARM_UP})
        parallelism = partial(sharded, exchange_bits=bits)
        sent, loss = _metered(partial(train, recipe, parallelism, seed=seed))
        runs[name, bits].append((sent, loss))
        _print(f"seed {seed}, {name}, {bits:2} bits: {sent:,} B, loss {loss:.4f}")
    losses = {key: mean(loss for _, loss in results) for key, results in runs.items()}
    for (name, bits), results in runs.items():
        saving = baseline / max(sent for sent, _ in results)
        line = f"{name}, {bits:2} bits: {saving:.2f}x less, mean loss {losses[name, bits]:.3f}"
        if bits in _TARGETS:
            excess = losses[name, bits] / losses[name, 32] - 1
            met = saving >= _TARGETS[bits] and excess <= _LOSS_TARGET
            line += f", {excess:+.2%}; target {_TARGETS[bits]}x: {'met' if met else 'missed'}"
        _print(line)


def _metered(training: Callable[..., Curve]) -> tuple[int, float]:
    """Returns what both hosts transmit from the set-up to the last step, and the final loss."""
    dist.barrier()
    before = bytes_transmitted()
    curve = training(points=1)
    dist.barrier()
    counts = [0, 0]
    dist.all_gather_object(counts, bytes_transmitted() - before)
    return sum(counts), curve.losses[-1]


def _print(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
