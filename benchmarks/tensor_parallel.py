"""A training step on 2 x 2 data by tensor ranks, against FSDP2 over the same split model."""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwise as sw
from benchmarks.machine import confine_to_one_core, peak_resident_bytes, reset_peak, resident_bytes
from benchmarks.models import MODELS
from benchmarks.report import Comparison, share
from benchmarks.timing import take_turns
from benchmarks.trainers import ADAMW, CLIP_NORM
from benchmarks.training_step import TOKENS, WARM_UP_STEPS, Measurement, warn_unless_equal
from shardwise._distributed.launch import run_on_ranks

MODEL, FSDP2, LAUNCHES = MODELS["llama"], "fsdp2", 2
STAGES = {"shardwise-2": 2, "shardwise-3": 3}


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    names = [*STAGES, FSDP2]
    times: dict[str, list[float]] = {name: [] for name in names}
    peaks: dict[str, list[float]] = {name: [] for name in names}
    losses = {}
    for name in take_turns(names, LAUNCHES):
        print(f"running {name}", file=sys.stderr)
        ranks = run_on_ranks(partial(_measure, name), 4)
        times[name] += map(fmean, zip(*(rank.milliseconds for rank in ranks), strict=True))
        peaks[name].append(max(rank.peak_bytes_per_parameter for rank in ranks))
        losses[name] = ranks[0].last_loss
    warn_unless_equal(losses)
    title = f"{MODEL.title}, fp32, AdamW with clipping, 2 x 2 ranks, {TOKENS} tokens for each pair"
    time_target = share(times, "shardwise-3", FSDP2, at_most=1)
    yield Comparison(f"Training step: {title}", "ms per step", times, [time_target])
    yield Comparison(
        f"Peak resident memory of the fullest rank in training: {title}",
        "bytes per parameter",
        peaks,
        [share(peaks, "shardwise-3", FSDP2, at_most=1, what="Peak")],
    )


def _split(model: Any, mesh: DeviceMesh) -> None:
    from torch.distributed.tensor import Replicate, parallel

    column, row = parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {
        "model.embed_tokens": row(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": column(),
        "model.layers.*.self_attn.o_proj": row(),
        "model.layers.*.mlp.[gu]*_proj": column(),
        "model.layers.*.mlp.down_proj": row(),
        "lm_head": column(output_layouts=Replicate()),
    }
    parallel.parallelize_module(model, mesh, plan)


def _fsdp2_step(model: Any, mesh: DeviceMesh) -> Any:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    # Neither the fused step nor the norm takes tensors of two meshes in one call.
    by_mesh: dict[DeviceMesh, list[Any]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
    adamw = torch.optim.AdamW(
        [{"params": group} for group in by_mesh.values()], fused=True, **ADAMW
    )

    def step() -> None:
        norms: list[Any] = [nn.utils.get_total_norm([p.grad for p in g]) for g in by_mesh.values()]
        total = torch.stack([norm.full_tensor() for norm in norms]).norm()
        for group in by_mesh.values():
            nn.utils.clip_grads_with_norm_(group, CLIP_NORM, total)
        adamw.step()

    return step


def _measure(name: str) -> Measurement:
    """Runs on each rank."""
    import_module("torch.distributed.fsdp")  # Libraries' code does not count as training memory.

    _ = MODEL.load(), sw.optim, sw.shard
    confine_to_one_core(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    idle = resident_bytes()

    torch.manual_seed(0)
    model = MODEL.build()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    _split(model, mesh["tp"])
    if name == FSDP2:
        step = _fsdp2_step(model, mesh["dp"])
    else:
        adamw = sw.optim.AdamW(model.parameters(), **ADAMW)
        options: dict[str, Any] = {"clip_norm": CLIP_NORM, "threads": 1, "verbose": False}
        step = sw.shard(model, adamw, stage=STAGES[name], group=mesh["dp"], **options).step
    reset_peak()  # Both began with the whole model, which a large one would not.

    torch.manual_seed(mesh.get_local_rank("dp"))
    tokens, ends = torch.randint(model.config.vocab_size, (1, TOKENS)), []
    for _ in range(WARM_UP_STEPS + MODEL.timed_steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        step()
        model.zero_grad()
        ends.append(time.perf_counter())
    milliseconds = [(end - start) * 1e3 for start, end in pairwise(ends[WARM_UP_STEPS - 1 :])]
    return Measurement(milliseconds, (peak_resident_bytes() - idle) / parameters, loss.item())
