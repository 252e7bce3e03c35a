"""A training step on 2 x 2 data by tensor ranks, against FSDP2 over the same split model."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwise as sw
from benchmarks.launches import Measurement, launch_in_turns, measure_steps
from benchmarks.machine import confine_to_one_core, reset_peak, resident_bytes
from benchmarks.models import MODELS
from benchmarks.report import Comparison, share
from benchmarks.trainers import ADAMW, CLIP_NORM
from benchmarks.training_step import TOKENS
from shardwise._distributed.launch import run_on_ranks

MODEL, FSDP2, LAUNCHES = MODELS["llama"], "fsdp2", 2
STAGES = {"shardwise-2": 2, "shardwise-3": 3}


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    times, peaks = launch_in_turns(
        lambda name: run_on_ranks(partial(_measure, name), 4), [*STAGES, FSDP2], LAUNCHES
    )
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
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))

    def train() -> torch.Tensor:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        step()
        model.zero_grad()
        return loss

    return measure_steps(train, MODEL.timed_steps, idle, parameters)
