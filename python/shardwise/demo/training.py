"""What each rank does: an ordinary training loop around ``shardwise.shard``."""

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.demo import saving
from shardwise.demo.progress import training_progress
from shardwise.demo.reference import Opening
from shardwise.demo.settings import CLIP_NORM, RECIPES
from shardwise.demo.task import Task

_SAMPLE_BYTES = 240


@dataclass(frozen=True)
class Outcome:
    """What one rank brings back."""

    first_validation_loss: float
    last_validation_loss: float
    sample: bytes
    state_bytes: int
    skipped_steps: int
    opening: Opening
    steps: int
    losses: list[float]  # as in `saving.History`


def train(task: Task) -> Outcome:
    settings, rank = task.settings, dist.get_rank()
    model = task.model()
    optimizer = task.optimizer(model.parameters())
    optimizer = sw.shard(model, optimizer, stage=settings.stage, clip_norm=CLIP_NORM)
    schedule = task.schedule(optimizer)

    folder = settings.checkpoint
    history = saving.resume(folder, task, optimizer, schedule) if folder else None
    if history is None:
        history = saving.History(first_validation_loss=task.validation_loss(model))
    elif rank == 0:
        print(f"resuming after step {history.steps} from {folder}", file=sys.stderr, flush=True)

    compared_steps = min(RECIPES[settings.optimizer].compared_steps, settings.steps)
    loss_scales = []
    with training_progress(settings.steps, history.steps, visible=rank == 0) as show_step:
        for step in range(history.steps, settings.steps):
            if step < compared_steps:
                loss_scales.append(optimizer.loss_scale)

            loss = task.training_loss(model, step, rank)
            optimizer.scale(loss).backward()  # the scale is 1 except in fp16
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

            total = loss.detach().clone()
            dist.all_reduce(total)
            history.losses.append((total / settings.ranks).item())
            history.steps += 1
            if optimizer.last_step and optimizer.last_step.skipped:
                history.skipped_steps += 1
            if history.steps == compared_steps:
                history.opening = Opening(
                    optimizer.full_parameters(),
                    loss_scales,
                    torch.get_num_threads(),
                    settings.ranks,
                )
            is_due = history.steps % saving.SAVE_EVERY == 0 or history.steps == settings.steps
            if folder and is_due and history.opening:
                saving.save(folder, task, optimizer, schedule, history)
            show_step(history.losses[-1])

    assert history.opening is not None
    state_bytes = optimizer.memory.state
    optimizer.close()  # At stage 3 the weights are whole again, which makes sampling faster.
    return Outcome(
        first_validation_loss=history.first_validation_loss,
        last_validation_loss=task.validation_loss(model),
        sample=model.generate(b"\n", _SAMPLE_BYTES, seed=settings.seed),
        state_bytes=state_bytes,
        skipped_steps=history.skipped_steps,
        opening=history.opening,
        steps=history.steps,
        losses=history.losses,
    )
