"""10,000 steps with saves, loads, skipped steps and evaluation. Memory and files must stay flat."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._distributed.launch import run_on_ranks
from shardwise.demo.model import ByteGPT

STEPS, CONTEXT = 10_000, 8
SETTLED = 0.2  # The share of the run after which the allocators have found their level.
MOST_GROWTH = 2 << 20

SETUPS = {
    "LAMB, stage 2, disk offload": (sw.optim.Lamb, {"stage": 2, "offload": "disk"}),
    "Adafactor, stage 3": (torch.optim.Adafactor, {"stage": 3}),
}


def run() -> None:
    is_flat = True
    for name in SETUPS:
        with tempfile.TemporaryDirectory() as folder:
            results = run_on_ranks(partial(_soak, name, Path(folder)), 2)
        for rank, (samples, skipped) in enumerate(results):
            memory, files = zip(*samples[int(len(samples) * SETTLED) :], strict=True)
            growth = max(memory) - memory[0]
            is_flat &= growth <= MOST_GROWTH and len(set(files)) == 1
            print(
                f"{name}, rank {rank}: {skipped} steps skipped; resident {memory[0] / 2**20:.0f} "
                f"MiB, grown by at most {growth / 2**20:.2f}; {min(files)} to {max(files)} files"
            )
    sys.exit(0 if is_flat else "memory or open files grew")


def _soak(name: str, folder: Path) -> tuple[list[tuple[int, int]], int]:
    warnings.simplefilter("ignore")
    make, options = SETUPS[name]
    if "offload" in options:
        options = options | {"offload_dir": folder}
    torch.manual_seed(dist.get_rank())
    model = ByteGPT(CONTEXT, width=16, depth=2).bfloat16()
    optimizer = sw.shard(model, make, clip_norm=1.0, verbose=False, **options)
    process, samples, skipped = psutil.Process(), [], 0
    for step in range(1, STEPS + 1):
        batch = torch.randint(256, (1, CONTEXT + 1))
        overflows = step % 37 == 0 and dist.get_rank() == 1
        (model.loss(batch) * (torch.inf if overflows else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        skipped += bool(optimizer.last_step and optimizer.last_step.skipped)
        if step % 10 == 0:
            with torch.no_grad():
                model.loss(batch)
        if step % 50 == 0:
            optimizer.save(folder / "checkpoint", {"step": step})
        if step % 100 == 0:
            optimizer.load(folder / "checkpoint")
            with optimizer.gathered():
                model.state_dict()
            samples.append((process.memory_info().rss, process.num_fds()))
    return samples, skipped
