"""`--checkpoint`: how far a run has come, saved beside the model and the optimizer."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LRScheduler

import shardwise as sw
from shardwise.demo.reference import Opening
from shardwise.demo.task import Task

SAVE_EVERY = 25  # steps


@dataclass
class History:
    first_validation_loss: float
    steps: int = 0
    skipped_steps: int = 0
    opening: Opening | None = None
    # These are the latest steps' only, if the run began in a release that kept no losses.
    losses: list[float] = field(default_factory=list)


def save(
    folder: Path,
    task: Task,
    optimizer: sw.ShardedOptimizer,
    schedule: LRScheduler,
    history: History,
) -> None:
    extra = {
        "demo": _flags(task),
        "schedule": schedule.state_dict(),
        "history": vars(history)
        | {"opening": vars(history.opening), "losses": torch.tensor(history.losses)},
    }
    optimizer.save(folder, extra)


def resume(
    folder: Path, task: Task, optimizer: sw.ShardedOptimizer, schedule: LRScheduler
) -> History | None:
    """None if the folder has no checkpoint yet."""
    if not (folder / "manifest.json").exists():
        return None
    extra = optimizer.load(folder)
    if not isinstance(extra, dict) or "demo" not in extra:
        raise sw.InvalidInput(f"the checkpoint at '{folder}' is not one of the demo's")
    for flag, value in _flags(task).items():
        if (saved := extra["demo"].get(flag)) != value:
            raise sw.InvalidInput(
                f"the run in '{folder}' had {flag} {saved}, not {value}; "
                "give the same again, or another folder"
            )
    schedule.load_state_dict(extra["schedule"])
    history = extra["history"]
    losses = history["losses"].tolist() if "losses" in history else []
    return History(**history | {"opening": Opening(**history["opening"]), "losses": losses})


def _flags(task: Task) -> dict[str, object]:
    """What makes it the same run, and `load` cannot know of. Ranks and stage may change."""
    return {
        "--optimizer": task.settings.optimizer,
        "--steps": task.settings.steps,
        "--seed": task.settings.seed,
        "--text": f"with CRC {zlib.crc32(task.corpus.training.tobytes()):08x}",
    }
