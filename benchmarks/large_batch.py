"""The demo's model at 1, 8 and 32 times the batch, for the same amount of text.

Sharded LAMB, AdamW, and LAMB as an optimizer that is handed flat slices computes it. Each gets the
best of a few rates at each batch. Draws docs/results/large-batch.svg.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import shardwise as sw
from benchmarks.charts import new_figure, save_figure
from shardwise._distributed.launch import run_on_ranks
from shardwise.demo.model import ByteGPT
from shardwise.demo.settings import CLIP_NORM, RECIPES, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus

RANKS = 2
BATCH, STEPS = 2, 1600  # at 1x: sequences per step, and steps
MULTIPLES = (1, 8, 32)
FLAT = "LAMB on flat slices"
# The rule, and the rate at 1x from which the search starts.
CONTENDERS = {"LAMB": ("lamb", 1e-2), "AdamW": ("adamw", 2e-3), FLAT: ("lamb", 1e-2)}

Results = dict[str, dict[int, tuple[float, float]]]


def run() -> None:
    results = run_on_ranks(_study, RANKS)[0]
    print("\nValidation loss at the best rate")
    for name, by_multiple in results.items():
        cells = (f"{m}x: {loss:.3f} at {rate:.2g}" for m, (loss, rate) in by_multiple.items())
        print(f"{name:22}{'   '.join(cells)}")

    figure = new_figure(6, 3.4)
    panel = figure.subplots()
    for name, by_multiple in results.items():
        panel.plot(MULTIPLES, [loss for loss, _ in by_multiple.values()], "o-", label=name)
    panel.set(xscale="log", xlabel="sequences per step", ylabel="validation loss, nats per byte")
    panel.minorticks_off()
    panel.set_xticks(MULTIPLES, [f"{BATCH * m} ({m}x)" for m in MULTIPLES])
    panel.legend()
    save_figure(figure, "large-batch")


def _study() -> Results:
    results: Results = {name: {} for name in CONTENDERS}
    for name, (_, rate) in CONTENDERS.items():
        for multiple in MULTIPLES:
            results[name][multiple] = _search(lambda lr, n=name, m=multiple: _train(n, m, lr), rate)
            rate = results[name][multiple][1]
    return results


def _search(train: Callable[[float], float], rate: float) -> tuple[float, float]:
    """Doubles or halves the rate until both of its neighbours are worse."""
    loss_at = cache(train)
    while (best := min(rate, rate * 2, rate / 2, key=loss_at)) != rate:
        rate = best
    return loss_at(rate), rate


def _train(name: str, multiple: int, rate: float) -> float:
    settings = Settings(optimizer=CONTENDERS[name][0], steps=STEPS // multiple)
    task, recipe = Task(settings, Corpus.python_reference()), RECIPES[settings.optimizer]
    model = task.model()
    optimizer = task.optimizer(model.parameters(), replace(recipe, lr=rate))
    if name == FLAT:
        optimizer = _FlatSlices(optimizer, type(optimizer))
    # At stage 0 with needs="all", each rank steps every slice, from the same mean gradient.
    options = {"stage": 0, "needs": "all"} if name == FLAT else {"stage": 2}
    optimizer = sw.shard(model, optimizer, clip_norm=CLIP_NORM, verbose=False, **options)
    loss = _run(task, model, optimizer, BATCH * multiple)
    optimizer.close()
    if dist.get_rank() == 0:
        print(f"{name}, {multiple}x, rate {rate:.2g}: {loss:.3f}", flush=True)
    return loss if math.isfinite(loss) else math.inf


def _run(task: Task, model: ByteGPT, optimizer: Optimizer, batch_size: int) -> float:
    schedule = task.schedule(optimizer)
    for step in range(task.settings.steps):
        batch = task.corpus.training_batch(batch_size, seed=0, step=step)
        model.loss(torch.from_numpy(batch).long().chunk(RANKS)[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return task.validation_loss(model)


class _FlatSlices(Optimizer):
    """Each group laid end to end and cut into one slice per rank, each with one trust ratio."""

    def __init__(self, whole: Optimizer, make: Callable[..., Optimizer]) -> None:
        super().__init__(whole.param_groups, whole.defaults)
        self._make = make
        self._inner: Optimizer | None = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        flats = [nn.utils.parameters_to_vector(group["params"]) for group in groups]
        if self._inner is None:
            slices = ([piece.clone() for piece in flat.chunk(RANKS)] for flat in flats)
            self._inner = self._make(
                [g | {"params": s} for g, s in zip(groups, slices, strict=True)]
            )
        for group, inner in zip(groups, self._inner.param_groups, strict=True):
            inner["lr"] = group["lr"]
            gradient = nn.utils.parameters_to_vector(p.grad for p in group["params"])
            for piece, values in zip(inner["params"], gradient.chunk(RANKS), strict=True):
                piece.grad = values
        self._inner.step()
        for group, inner in zip(groups, self._inner.param_groups, strict=True):
            pieces = torch.cat(inner["params"]).split([p.numel() for p in group["params"]])
            for parameter, values in zip(group["params"], pieces, strict=True):
                parameter.copy_(values.view_as(parameter))
