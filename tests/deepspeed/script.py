"""A DeepSpeed script. The tests run it with nothing changed but its import.

Its argument is a JSON list of jobs, so that one launch serves many tests.
"""

import argparse
import json
import sys
from pathlib import Path

import deepspeed
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """With a tied head, a frozen layer, a buffer, and sizes that no rank count divides."""

    def __init__(self, vocabulary=13, width=7):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.lm_head = nn.Linear(width, vocabulary)
        self.lm_head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        x = self.frozen(x + self.shift.to(x.dtype))
        for block in self.blocks:
            x = block(x)
        return cross_entropy(self.lm_head(x).float().flatten(0, 1), tokens[:, 1:].flatten())


def full_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().float().clone() for name, p in model.named_parameters()}


def debugging_views(model):
    views = {}
    for name, p in model.named_parameters():
        if p.requires_grad:
            views[f"{name}/master"] = deepspeed.utils.safe_get_full_fp32_param(p).clone()
            # DeepSpeed finds only the first group's state.
            is_matrix = name.endswith("weight") and "norm" not in name
            for key in ("exp_avg", "exp_avg_sq") if is_matrix else ():
                views[f"{name}/{key}"] = deepspeed.utils.safe_get_full_optimizer_state(
                    p, key
                ).clone()
    return views


def start(job):
    torch.manual_seed(job.get("seed", 0))
    model = Model()
    first = {name: p.detach().clone() for name, p in model.named_parameters()}
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = scheduler = None
    if job.get("client") == "torch":
        optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    elif job.get("client") == "cpu_adam":
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, lr=0.01, weight_decay=0.1)
    data = TensorDataset(torch.randint(13, (240, 6), generator=torch.Generator().manual_seed(1)))
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        model_parameters=groups,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        training_data=data if job.get("loader") else None,
        config=job["config"],
    )
    if loader is None:  # DeepSpeed's forks workers, which can hang once a process has threads.
        loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    return engine, list(loader), first


def run(job):
    engine, batches, first = start(job)
    result = {"start": first, "log": []}
    if "load" in job:
        _, result["client_state"] = engine.load_checkpoint(job["load"])
        if job.get("views"):
            result["loaded_views"] = debugging_views(engine.module)

    per_step = engine.gradient_accumulation_steps()
    for (tokens,) in batches[engine.global_steps * per_step : job["steps"] * per_step]:
        loss = engine.backward(engine(tokens))
        boundary = engine.is_gradient_accumulation_boundary()
        if boundary and job.get("views"):
            gradient = deepspeed.utils.safe_get_full_grad(engine.module.blocks[0].up.weight)
            result["gradient"] = gradient.clone()
        engine.step()
        counters = engine.global_steps, engine.global_samples, engine.skipped_steps
        result["log"].append((loss.item(), boundary, *counters, *engine.get_lr()))
        if boundary and engine.global_steps == job.get("save_at"):
            state = {"epoch": 3, "args": argparse.Namespace()} if job.get("odd") else {"epoch": 3}
            engine.save_checkpoint(job["save"], client_state=state)
            if job.get("views"):
                result["saved_views"] = debugging_views(engine.module)

    result["norm"] = float(engine.get_global_grad_norm() or 0)
    result["weights"] = full_weights(engine.module)
    if engine.global_rank == 0:
        torch.save(result, job["result"])
    engine.destroy()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(job)
