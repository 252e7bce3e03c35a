"""The training problem, built the same way by the ranks and by the one-process reference."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import shardwise as sw
from shardwise.demo.model import ByteGPT
from shardwise.demo.settings import BATCH_SIZE, CONTEXT, DTYPES, RECIPES, Recipe, Settings
from shardwise.demo.text import Corpus

_VALIDATION_SEQUENCES = 128


@dataclass(frozen=True)
class Task:
    settings: Settings
    corpus: Corpus

    def model(self) -> ByteGPT:
        torch.manual_seed(self.settings.seed)
        dtype: torch.dtype = getattr(torch, DTYPES[self.settings.dtype])
        return ByteGPT(CONTEXT).to(dtype)

    def optimizer(self, parameters: Iterable[Tensor], recipe: Recipe | None = None) -> Optimizer:
        recipe = recipe or RECIPES[self.settings.optimizer]
        parameters = list(parameters)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.ndim == 2], "weight_decay": recipe.weight_decay},
            {"params": [p for p in parameters if p.ndim != 2], "weight_decay": 0.0},
        ]
        if recipe.rule == "Muon":
            embedding = groups[0]["params"].pop(0)
            groups.append(groups[0] | {"params": [embedding], "use_muon": False})
        optimizer: Optimizer = getattr(sw.optim, recipe.rule)(
            groups, lr=recipe.lr, **recipe.options
        )
        return optimizer

    def schedule(self, optimizer: Optimizer) -> LambdaLR:
        """A linear warm-up over the first tenth of the run, under a cosine decay."""
        steps = self.settings.steps

        def factor(step: int) -> float:
            warm_up = min(1.0, (step + 1) / (steps / 10))
            return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

        return LambdaLR(optimizer, factor)

    def training_loss(self, model: ByteGPT, step: int, rank: int) -> Tensor:
        """The loss on one rank's part of a batch. Its mean over ranks is the whole batch's."""
        batch = self.corpus.training_batch(BATCH_SIZE, seed=self.settings.seed, step=step)
        part = torch.from_numpy(batch).long().tensor_split(self.settings.ranks)[rank]
        # Parts differ in size where the rank count does not divide the batch.
        return model.loss(part) * (len(part) * self.settings.ranks / BATCH_SIZE)

    @torch.no_grad()
    def validation_loss(self, model: ByteGPT) -> float:
        batch = self.corpus.validation_batch(_VALIDATION_SEQUENCES)
        return float(model.loss(torch.from_numpy(batch).long()))
