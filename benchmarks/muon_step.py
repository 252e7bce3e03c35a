"""Muon's step on GPT-2 small, beside torch's Muon and AdamW under DDP."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from benchmarks.models import MODELS
from benchmarks.report import Comparison, share
from benchmarks.timing import milliseconds, take_turns
from shardwise._distributed.launch import run_on_ranks

RANKS, TOKENS, WARM_UP, STEPS = 2, 64, 1, 3
OURS, THEIRS = "shardwise, stage 2", "torch's Muon and fused AdamW under DDP"


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    by_rank = run_on_ranks(_measure, RANKS)
    times = {name: list(map(max, *(times[name] for times in by_rank))) for name in (THEIRS, OURS)}
    title = f"The optimizer's step on GPT-2 small, {RANKS} ranks"
    yield Comparison(title, "ms per step", times, [share(times, OURS, THEIRS, 0.6)])


def _measure() -> dict[str, list[float]]:
    torch.set_num_threads(1)
    gpt2 = MODELS["gpt2"]
    contenders = {OURS: _shardwise(gpt2.build()), THEIRS: _torch(gpt2.build())}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    torch.manual_seed(dist.get_rank())
    for name in take_turns(list(contenders), WARM_UP + STEPS):
        model, optimizers = contenders[name]
        tokens = torch.randint(50257, (1, TOKENS))
        model(tokens, labels=tokens).loss.backward()
        dist.barrier()
        times[name].append(milliseconds(partial(_step, optimizers)))
    return {name: samples[WARM_UP:] for name, samples in times.items()}


def _shardwise(model: nn.Module) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    return model, [sw.shard(model, sw.optim.Muon(model), verbose=False)]


def _torch(model: nn.Module) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    matrices, rest = (group["params"] for group in sw.optim.Muon(model).param_groups)
    optimizers = [torch.optim.Muon(matrices), torch.optim.AdamW(rest, fused=True)]
    return DistributedDataParallel(model), optimizers


def _step(optimizers: list[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
