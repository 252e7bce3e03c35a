"""GPTs of two sizes at several batch sizes, for the same amount of text.

LAMB, AdamW, Muon, and LAMB as an optimizer that is handed flat slices computes it. Each gets the
best of a few rates for each model and batch, and then more seeds. Sharding changes none of the
first three, so each core trains runs of its own. Draws docs/results/large-batch.svg.
"""

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import mean

import torch
from torch import nn
from torch.optim import Optimizer

import shardwise as sw
from benchmarks.charts import new_figure, save_figure
from shardwise.demo.model import ByteGPT
from shardwise.demo.settings import CLIP_NORM, CONTEXT, RECIPES, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus

SLICES = 2
BATCH, STEPS = 2, 1600  # at 1x: sequences per step, and steps
SEEDS = range(3)
FLAT = "LAMB on flat slices"
# The rule, and the rate from which the first search starts.
CONTENDERS = {
    "Muon": ("muon", 2.5e-3),
    "LAMB": ("lamb", 1e-2),
    FLAT: ("lamb", 1e-2),
    "AdamW": ("adamw", 1e-3),
}


@dataclass(frozen=True)
class Cell:
    width: int
    depth: int
    multiple: int

    def __str__(self) -> str:
        return f"{12 * self.depth * self.width**2 / 1e6:.1f}M, {self.multiple}x"


# One batch size of the larger model takes longer than all three of the demo's.
CELLS = [Cell(128, 3, 1), Cell(128, 3, 8), Cell(128, 3, 32), Cell(256, 8, 8)]

Row = dict[Cell, tuple[float, list[float]]]  # the best rate, and each seed's loss at it


def run() -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(CONTENDERS, pool.map(_study, CONTENDERS), strict=True))
    print("\nValidation loss at the best rate: the mean, and the range over seeds")
    for name, row in results.items():
        for cell, (rate, losses) in row.items():
            spread = f"{min(losses):.3f} to {max(losses):.3f}"
            print(f"{name:22}{cell!s:12}{mean(losses):.3f} ({spread}) at {rate:.2g}")
    _draw(results)


def _draw(results: dict[str, Row]) -> None:
    figure = new_figure(6, 3.4)
    panel = figure.subplots()
    for number, (name, row) in enumerate(results.items()):
        losses = [losses for _, losses in row.values()]
        spread = [[abs(bound(seeds) - mean(seeds)) for seeds in losses] for bound in (min, max)]
        places = [place + 0.12 * (number - 1.5) for place in range(len(row))]
        panel.errorbar(places, list(map(mean, losses)), spread, fmt="o", label=name)
    panel.set(xlabel="parameters and batch size", ylabel="validation loss, nats per byte")
    panel.set_xticks(range(len(CELLS)), list(map(str, CELLS)))
    panel.legend()
    save_figure(figure, "large-batch")


def _study(name: str) -> Row:
    torch.set_num_threads(1)
    row: Row = {}
    for cell in CELLS:
        # A search starts from the same batch size's best rate, or else from the last one.
        alike = [c for c in row if c.multiple == cell.multiple] or list(row)
        rate = row[alike[-1]][0] if alike else CONTENDERS[name][1]
        loss, rate = _search(partial(_train, name, cell, SEEDS[0]), rate)
        row[cell] = rate, [loss, *(_train(name, cell, seed, rate) for seed in SEEDS[1:])]
    return row


def _search(train: Callable[[float], float], rate: float) -> tuple[float, float]:
    """Doubles or halves the rate until both of its neighbours are worse."""
    loss_at = cache(train)
    while (best := min(rate, rate * 2, rate / 2, key=loss_at)) != rate:
        rate = best
    return loss_at(rate), rate


def _train(name: str, cell: Cell, seed: int, rate: float) -> float:
    settings = Settings(optimizer=CONTENDERS[name][0], steps=STEPS // cell.multiple, seed=seed)
    task, recipe = Task(settings, Corpus.python_reference()), RECIPES[settings.optimizer]
    torch.manual_seed(seed)
    model = ByteGPT(CONTEXT, cell.width, cell.depth)
    optimizer = task.optimizer(model.parameters(), replace(recipe, lr=rate))
    options = {}
    if name == FLAT:
        optimizer, options = _FlatSlices(optimizer, type(optimizer)), {"needs": "all"}
    optimizer = sw.shard(model, optimizer, clip_norm=CLIP_NORM, verbose=False, **options)
    schedule = task.schedule(optimizer)
    for step in range(settings.steps):
        batch = task.corpus.training_batch(BATCH * cell.multiple, seed=seed, step=step)
        model.loss(torch.from_numpy(batch).long()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    optimizer.close()
    loss = task.validation_loss(model)
    print(f"{name}, {cell}, seed {seed}, rate {rate:.2g}: {loss:.4f}", flush=True)
    return loss if math.isfinite(loss) else math.inf


class _FlatSlices(Optimizer):
    """Each group laid end to end and cut as for 2 ranks, with one trust ratio for each slice."""

    def __init__(self, whole: Optimizer, make: Callable[..., Optimizer]) -> None:
        super().__init__(whole.param_groups, whole.defaults)
        self._make = make
        self._inner: Optimizer | None = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        flats = [nn.utils.parameters_to_vector(group["params"]) for group in groups]
        if self._inner is None:
            slices = ([piece.clone() for piece in flat.chunk(SLICES)] for flat in flats)
            self._inner = self._make(
                [g | {"params": s} for g, s in zip(groups, slices, strict=True)]
            )
        for group, inner in zip(groups, self._inner.param_groups, strict=True):
            inner["lr"] = group["lr"]
            gradient = nn.utils.parameters_to_vector(p.grad for p in group["params"])
            for piece, values in zip(inner["params"], gradient.chunk(SLICES), strict=True):
                piece.grad = values
        self._inner.step()
        for group, inner in zip(groups, self._inner.param_groups, strict=True):
            pieces = torch.cat(inner["params"]).split([p.numel() for p in group["params"]])
            for parameter, values in zip(group["params"], pieces, strict=True):
                parameter.copy_(values.view_as(parameter))
