"""Bytes per step at one host's network interface, for a GPT of 4.8M parameters on 2 hosts."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import shardwise as sw
from benchmarks.hosts import bytes_transmitted, run_on_two_hosts
from shardwise.demo.model import ByteGPT

_STEPS = 10
_BASELINE = "fp32 allreduce"
_TARGET = 28

# Each freezes after two steps. 0/1 Adam never skips a synchronisation here.
_SHORT = {"betas": (0.9, 0.9), "lr": 1e-4}
_OPTIMIZERS = {
    "OneBitAdam": partial(sw.optim.OneBitAdam, freeze_step=2, **_SHORT),
    "OneBitLamb": partial(sw.optim.OneBitLamb, freeze_step=2, **_SHORT),
    "ZeroOneAdam": partial(sw.optim.ZeroOneAdam, var_freeze_step=2, **_SHORT),
}


def run() -> None:
    sent = run_on_two_hosts(_measure)[0]
    for name, count in sent.items():
        ratio = sent[_BASELINE] / count
        verdict = f", target {_TARGET}x: {'met' if ratio >= _TARGET else 'missed'}"
        print(f"{name:16}{count:12,.0f} B{ratio:7.1f}x{'' if name == _BASELINE else verdict}")


def _model() -> ByteGPT:
    return ByteGPT(context=16, width=256, depth=6)


def _measure() -> dict[str, float]:
    flat = torch.zeros(sum(p.numel() for p in _model().parameters()))
    sent = {_BASELINE: _bytes_per_call(lambda: dist.all_reduce(flat))}
    for name, factory in _OPTIMIZERS.items():
        model = _model()
        optimizer = sw.shard(model, factory, stage=0, clip_norm=1.0, threads=1, verbose=False)
        sent[name] = _bytes_per_call(partial(_step, model, optimizer))
        assert optimizer.last_step and optimizer.last_step.phase == "compressed"
        optimizer.close()
    return sent


def _step(model: ByteGPT, optimizer: sw.ShardedOptimizer) -> None:
    model.loss(torch.randint(256, (1, 17))).backward()
    optimizer.step()


def _bytes_per_call(action: Callable[[], object]) -> float:
    for _ in range(4):
        action()
    dist.barrier()
    before = bytes_transmitted()
    for _ in range(_STEPS):
        action()
    dist.barrier()
    return (bytes_transmitted() - before) / _STEPS
