"""The demo's model, text and schedule, under each contender."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.optim import Optimizer

import shardwise as sw
from shardwise.demo.settings import BATCH_SIZE, CLIP_NORM, RECIPES, Recipe, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus

STEPS = Settings().steps


def _like(plain: str, rule: str, **options: Any) -> Recipe:
    """With the rate, decay and betas of the demo's uncompressed recipe."""
    recipe = RECIPES[plain]
    return Recipe(rule, recipe.lr, recipe.weight_decay, {**recipe.options, **options})


CONTENDERS = {
    "AdamW": RECIPES["adamw"],
    "1-bit Adam": _like("adamw", "OneBitAdam", freeze_step=STEPS // 5),
    "0/1 Adam": _like(
        "adamw",
        "ZeroOneAdam",
        var_freeze_step=60,
        var_update_scaler=64,
        local_step_scaler=130,
        local_step_clipper=4,
    ),
    "LAMB": RECIPES["lamb"],
    "1-bit LAMB": _like("lamb", "OneBitLamb", freeze_step=STEPS // 5),
}


class Loss(nn.Module):
    """DDP sees only what goes through `forward`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model()

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        return self.model.loss(sequences)


# Returns the module to call, the optimizer to step, and what to do between the two.
Parallelism = Callable[[Loss, Optimizer], tuple[nn.Module, Optimizer, Callable[[], object]]]


def sharded(
    loss: Loss, optimizer: Optimizer, **options: Any
) -> tuple[nn.Module, Optimizer, Callable[[], None]]:
    ours = sw.shard(loss, optimizer, stage=0, clip_norm=CLIP_NORM, verbose=False, **options)
    return loss, ours, lambda: None


def with_ddp(
    add_hook: Callable[[nn.parallel.DistributedDataParallel], None] | None,
    loss: Loss,
    optimizer: Optimizer,
) -> tuple[nn.Module, Optimizer, Callable[[], object]]:
    # PowerSGD starts collectives from callbacks, which Gloo lets overtake another bucket's.
    one_bucket = 1024 if add_hook is use_power_sgd else None
    module = nn.parallel.DistributedDataParallel(loss, bucket_cap_mb=one_bucket)
    if add_hook:
        add_hook(module)
    return module, optimizer, lambda: nn.utils.clip_grad_norm_(loss.parameters(), CLIP_NORM)


def use_fp16(module: nn.parallel.DistributedDataParallel) -> None:
    module.register_comm_hook(None, default_hooks.fp16_compress_hook)


def use_power_sgd(module: nn.parallel.DistributedDataParallel) -> None:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=10)
    module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


@dataclass
class Curve:
    """Rank 0's validation loss along a run. The time leaves validation out."""

    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def train(
    recipe: Recipe,
    parallelism: Parallelism = sharded,
    *,
    seed: int = 0,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    points: int = 10,
) -> Curve:
    task = Task(Settings(steps=steps, seed=seed), Corpus.python_reference())
    loss = Loss(task)
    module, optimizer, before_step = parallelism(loss, task.optimizer(loss.parameters(), recipe))
    schedule = task.schedule(optimizer)
    curve, elapsed = Curve(), 0.0
    for point in range(points):
        dist.barrier()
        start = time.perf_counter()
        for step in range(steps * point // points, steps * (point + 1) // points):
            batch = task.corpus.training_batch(batch_size, seed=seed, step=step)
            module(torch.from_numpy(batch).long().chunk(2)[dist.get_rank()]).backward()
            before_step()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        elapsed += time.perf_counter() - start
        curve.steps.append(step + 1)
        curve.seconds.append(elapsed)
        curve.losses.append(task.validation_loss(loss.model))
    return curve
