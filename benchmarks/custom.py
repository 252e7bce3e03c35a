"""What a custom optimizer's state on disk, transfers and owners cost. Linux only."""

import argparse
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from benchmarks.links import LINKS, Link
from benchmarks.machine import describe_machine, peak_resident_bytes, reset_peak
from benchmarks.report import Comparison, print_comparison
from benchmarks.timing import milliseconds, time_interleaved
from shardwise._distributed.launch import run_on_ranks
from shardwise.cli.arguments import whole_number


class Lion(torch.optim.Optimizer):
    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        super().__init__(params, {"lr": 1e-4})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[p]):
                    state["momentum"] = torch.zeros_like(p)
                p.sub_(state["momentum"].lerp(p.grad, 0.1).sign_(), alpha=group["lr"])
                state["momentum"].lerp_(p.grad, 0.01)


def soap(params: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    from pytorch_optimizer import SOAP

    optimizer: torch.optim.Optimizer = SOAP(params)
    return optimizer


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Lion": Lion,
    "Adafactor": torch.optim.Adafactor,
    "SOAP": soap,
}


def weights_of(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> nn.ParameterList:
    return nn.ParameterList(torch.empty(s, dtype=dtype).uniform_(-0.1, 0.1) for s in shapes)


def backward(model: nn.ParameterList) -> None:
    for weight in model:
        weight.grad = torch.rand_like(weight)


def measure_disk(name: str, shapes: list[tuple[int, ...]], folder: Path | None) -> list[float]:
    """Returns the megabytes of state, the process's peak megabytes, and the last step's seconds."""
    model = weights_of(shapes, torch.bfloat16)
    offload: dict[str, Any] = {"offload": "disk", "offload_dir": folder} if folder else {}
    opt = sw.shard(model, OPTIMIZERS[name], verbose=False, **offload)
    reset_peak()
    for _ in range(3):
        backward(model)
        seconds = milliseconds(opt.step) / 1e3
        opt.zero_grad()
    return [opt.memory.state / 1e6, peak_resident_bytes() / 1e6, seconds]


def disk(args: argparse.Namespace) -> list[Comparison]:
    shapes: list[tuple[int, ...]] = [(args.side, args.side)] * args.tensors
    tables = []
    for name in args.optimizers:
        # Each has a process of its own, so that it finds no heap that another has grown.
        runs = {
            label: run_on_ranks(partial(measure_disk, name, shapes, folder), 1)[0]
            for label, folder in (("in memory", None), ("on disk", args.folder))
        }
        title = (
            f"{name} on {args.tensors} bf16 tensors of {args.side} x {args.side}, with "
            f"{runs['on disk'][0]:.0f} MB of masters and state"
        )
        for column, unit in ((1, "peak resident MB"), (2, "seconds per step")):
            tables.append(Comparison(title, unit, {k: [run[column]] for k, run in runs.items()}))
    return tables


def measure_overlap(name: str, shared_memory: bool, rounds: int) -> dict[str, list[float]]:
    def iterate(model: nn.Module, opt: sw.ShardedOptimizer) -> None:
        # Each turn ends with its weights in place, so that none travel during the other's.
        model(batch).square().mean().backward()
        opt.step()
        opt.zero_grad()
        with torch.no_grad():
            model(batch)

    batch, actions = torch.randn(1024, 256), {}
    for overlap in (False, True):
        layers = (m for _ in range(24) for m in (nn.Linear(256, 256), nn.LayerNorm(256)))
        model = nn.Sequential(*layers)
        options: dict[str, Any] = {"overlap_step": overlap, "shared_memory": shared_memory}
        opt = sw.shard(model, OPTIMIZERS[name], bucket_size=1 << 18, verbose=False, **options)
        actions[f"overlap_step={overlap}"] = partial(iterate, model, opt)
    return time_interleaved(actions, rounds)


def overlap(args: argparse.Namespace) -> list[Comparison]:
    # On a faster link, the cores that would compute are busy with its packets.
    links = {"shared-memory": LINKS["shared-memory"], "100mbit": Link("", rate="100mbit")}
    return [
        Comparison(
            f"{name} on 24 layers of 256 x 256, on 2 ranks: {key}",
            "ms for a step and the next forward pass",
            link.run(partial(measure_overlap, name, link.shared_memory, args.rounds))[0],
        )
        for name in args.optimizers
        for key, link in links.items()
        if link.is_available()
    ]


def measure_owners(name: str, rounds: int) -> dict[str, list[float]]:
    """Returns this rank's CPU time, which waiting for a core does not change."""
    block = [(1152, 384), (384, 384), (1024, 384), (384, 1024)]
    samples: dict[str, list[float]] = {}
    for label in ("by shape and size", "by measured cost"):
        unmeasured = mock.patch("shardwise._updates.custom.update.measure_costs", return_value={})
        model = weights_of([(32_000, 384), *block * 3], torch.float32)
        with unmeasured if "size" in label else nullcontext():
            opt = sw.shard(model, OPTIMIZERS[name], verbose=False)
        for _ in range(1 + rounds):
            backward(model)
            dist.barrier()
            start = time.process_time()
            opt.step()
            samples.setdefault(label, []).append(1e3 * (time.process_time() - start))
            opt.zero_grad()
    return {label: [sum(times[1:]) / rounds] for label, times in samples.items()}


def owners(args: argparse.Namespace) -> list[Comparison]:
    tables = []
    for name in args.optimizers:
        ranks = run_on_ranks(partial(measure_owners, name, args.rounds), 2)
        busiest = {label: max(rank[label] for rank in ranks) for label in ranks[0]}
        title = f"{name} on an embedding of 32,000 x 384 and 3 blocks, on 2 ranks"
        tables.append(Comparison(title, "mean CPU ms per step on the busiest rank", busiest))
    return tables


def main() -> None:
    parts = {"disk": disk, "overlap": overlap, "owners": owners}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.custom", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--tensors", type=whole_number(1), default=64, help="for disk")
    parser.add_argument("--side", type=whole_number(1), default=1024, help="of those tensors")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--rounds", type=whole_number(1), default=10, help="timed steps")
    args = parser.parse_args()
    print(describe_machine(), flush=True)
    for comparison in parts[args.part](args):
        print_comparison(comparison)


if __name__ == "__main__":
    # The ranks look these functions up by their module, which must not be `__main__`.
    import_module("benchmarks.custom").main()
