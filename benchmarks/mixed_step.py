"""bf16 weights on one rank, from finished gradients to new weights: check, clip, AdamW, copy."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import shardwise as sw
from benchmarks.optimizer_step import OURS, SHAPE, THREADS
from benchmarks.report import Comparison, speedup
from benchmarks.timing import milliseconds, take_turns
from benchmarks.trainers import ADAMW, CLIP_NORM, DeepSpeed
from shardwise._distributed.launch import run_on_ranks

TORCH, DEEPSPEED = "torch, fp32 masters", "DeepSpeed 2, CPUAdam"
WARM_UP = 2

# Runs a backward pass on the loss, and then a step.
Contender = tuple[Callable[[Tensor], object], Callable[[], object]]


def run(args: argparse.Namespace) -> Iterator[Comparison]:
    [times] = run_on_ranks(partial(_measure, args.millions, args.repeats), 1)
    yield Comparison(
        f"Mixed-precision step: {args.millions}M bf16 parameters, one rank, {THREADS} threads",
        "ms per step",
        times,
        [speedup(times, OURS, [TORCH], 2), speedup(times, OURS, [DEEPSPEED], 5)],
    )


class _Finished(torch.autograd.Function):
    """A backward pass that computes nothing, so that the time is that of taking its gradients."""

    @staticmethod
    def forward(ctx, gradients: list[Tensor], *_weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _loss: Tensor) -> tuple[Tensor | None, ...]:
        # As from a real pass, nobody else holds them.
        return None, *(ctx.gradients.pop(0) for _ in range(len(ctx.gradients)))


def _measure(millions: int, repeats: int) -> dict[str, list[float]]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    gradients = [torch.randn(SHAPE).bfloat16() * 1e-3 for _ in range(millions)]
    actions = {}
    for name, prepare in {OURS: _shardwise, TORCH: _by_hand, DEEPSPEED: _deepspeed}.items():
        model = nn.ParameterList(torch.randn(SHAPE).bfloat16() * 0.02 for _ in gradients)
        actions[name] = partial(step_on, model, *prepare(model))
    times: dict[str, list[float]] = {name: [] for name in actions}
    for name in take_turns(list(actions), WARM_UP + repeats):
        fresh = [gradient.clone() for gradient in gradients]
        times[name].append(milliseconds(partial(actions[name], fresh)))
    return {name: samples[WARM_UP:] for name, samples in times.items()}


def step_on(
    model: nn.Module,
    backward: Callable[[Tensor], object],
    step: Callable[[], object],
    gradients: list[Tensor],
) -> None:
    backward(_Finished.apply(gradients, *model.parameters()))
    step()


def _shardwise(model: nn.Module) -> Contender:
    adamw = sw.optim.AdamW(model.parameters(), **ADAMW)
    optimizer = sw.shard(model, adamw, clip_norm=CLIP_NORM, threads=THREADS, verbose=False)
    return Tensor.backward, optimizer.step


def _by_hand(model: nn.Module) -> Contender:
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = torch.optim.AdamW(masters, fused=True, **ADAMW)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], [w.grad for w in weights])
        model.zero_grad()
        if nn.utils.clip_grad_norm_(masters, CLIP_NORM).isfinite():
            optimizer.step()
            torch._foreach_copy_(weights, masters)

    return Tensor.backward, step


def _deepspeed(model: nn.Module) -> Contender:
    trainer = DeepSpeed(stage=2, adam="offload")
    trainer.load()
    engine = trainer.engine_for(model, bf16={"enabled": True})
    torch.set_num_threads(THREADS)
    return engine.backward, engine.step
