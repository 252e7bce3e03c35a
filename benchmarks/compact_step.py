"""bf16 AdamW with fewer bits: the time of a step, and the memory that it holds."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import shardwise as sw
from benchmarks.machine import resident_bytes
from benchmarks.mixed_step import WARM_UP, step_on
from benchmarks.optimizer_step import SHAPE, THREADS
from benchmarks.report import Comparison, Target, share
from benchmarks.timing import milliseconds, take_turns
from benchmarks.trainers import ADAMW, CLIP_NORM
from shardwise._base.heap import return_free_heap
from shardwise._distributed.launch import run_on_ranks

PLAIN, OURS, LEAST, TORCHAO = "32 and 32 bits", "24 and 8", "16 and 8", "torchao AdamW8bit"
BITS = {PLAIN: (32, 32), OURS: (24, 8), LEAST: (16, 8), "16 and 16": (16, 16)}


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    [(times, held)] = run_on_ranks(partial(_measure, args.millions, args.repeats), 1)
    yield Comparison(
        f"Step by master_bits and state_bits: {args.millions}M parameters, {THREADS} threads",
        "ms per step",
        times,
        [share(times, OURS, PLAIN, 1.1)],
    )
    yield Comparison(
        "Weights and state: by opt.memory, and by resident size",
        "bytes per parameter",
        held,
        [
            Target(f"With {name}", max(held[name]), most, " bytes", at_most=True)
            for name, most in ((OURS, 5.2), (LEAST, 4.2))
        ],
    )


def _measure(millions: int, repeats: int) -> tuple[dict[str, list[float]], ...]:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    gradients = [torch.randn(SHAPE).bfloat16() * 1e-3 for _ in range(millions)]
    count, actions, held = sum(map(Tensor.numel, gradients)), {}, {}
    _start(PLAIN, gradients[:1])  # This imports and compiles what the others would be charged for.
    for name in [*BITS, TORCHAO]:
        return_free_heap()
        before = resident_bytes()
        actions[name], optimizer = _start(name, gradients)
        return_free_heap()
        if name != TORCHAO:
            memory = optimizer.memory.weights + optimizer.memory.state
            held[name] = [memory / count, (resident_bytes() - before) / count]
    times: dict[str, list[float]] = {name: [] for name in actions}
    for name in take_turns(list(actions), WARM_UP + repeats):
        fresh = [gradient.clone() for gradient in gradients]
        times[name].append(milliseconds(partial(actions[name], fresh)))
    return {name: samples[WARM_UP:] for name, samples in times.items()}, held


def _start(name: str, gradients: list[Tensor]) -> tuple[partial[None], torch.optim.Optimizer]:
    """Returns an optimizer that has taken a step, and what takes the next."""
    model = nn.ParameterList(torch.randn(SHAPE).bfloat16() * 0.02 for _ in gradients)
    if name == TORCHAO:
        from torchao.optim import AdamW8bit

        optimizer = AdamW8bit(model.parameters(), bf16_stochastic_round=True, **ADAMW)
    else:
        bits = dict(zip(("master_bits", "state_bits"), BITS[name], strict=True))
        adamw = sw.optim.AdamW(model.parameters(), **ADAMW)
        options = {"clip_norm": CLIP_NORM, "threads": THREADS, "verbose": False}
        optimizer = sw.shard(model, adamw, **options, **bits)

    def step() -> None:
        if name == TORCHAO:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()

    action = partial(step_on, model, Tensor.backward, step)
    action([gradient.clone() for gradient in gradients])
    return action, optimizer
