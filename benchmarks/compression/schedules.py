"""Computed traffic of published BERT schedules, against Adam on 16-bit gradients."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

import shardwise as sw

# The bits per element of an exact step, by `exchange_bits`. At 8, each block has a scale too.
_WIDTHS = {32: 32, 16: 16, 8: 8 + 16 / 128}


@dataclass(frozen=True)
class Schedule:
    title: str
    rule: str
    options: dict[str, Any]
    steps: int


# The options are those of DeepSpeed's examples, whose configs do not give the length of the run.
_ZERO_ONE = {"var_freeze_step": 12_500, "local_step_scaler": 32_678}
_SCHEDULES = [
    Schedule("1-bit Adam, SQuAD", "OneBitAdam", {"freeze_step": 400}, 1_850),
    # This is the phase at 128 tokens. The next resumes its step count, and freezes at 6,100.
    Schedule("1-bit LAMB, pre-training", "OneBitLamb", {"freeze_step": 1_000}, 5_993),
    Schedule("0/1 Adam, pre-training", "ZeroOneAdam", _ZERO_ONE, 150_000),
]


def run() -> None:
    for schedule in _SCHEDULES:
        phases = _phases(schedule)
        savings = (
            f"{16 * schedule.steps / (width * phases['exact'] + phases['frozen']):.1f}x at {bits}"
            for bits, width in _WIDTHS.items()
        )
        print(
            f"{schedule.title}: {schedule.steps:,} steps, {phases['exact']:,} exact, "
            f"{phases['frozen']:,} compressed, {phases['local']:,} local; "
            f"less by {', '.join(savings)} bits"
        )


def _phases(schedule: Schedule) -> Counter[str]:
    """From the optimizer itself. With one worker, a step that would be compressed is "frozen"."""
    model = torch.nn.Linear(1, 1, bias=False)
    rule = getattr(sw.optim, schedule.rule)(model.parameters(), **schedule.options)
    optimizer = sw.shard(model, rule, verbose=False)
    phases: Counter[str] = Counter()
    for _ in range(schedule.steps):
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        assert optimizer.last_step
        phases[optimizer.last_step.phase] += 1
    optimizer.close()
    return phases
