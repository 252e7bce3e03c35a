"""A small training problem on which ranks and one process get the very same gradients.

So a correct sharded run is at distance 0, and even a faint coupling between tensors shows. It
shares no tensor, gradient or length with the start-up probe, whose finding it puts to the test.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._probe.trial import start_training

STEPS = 32
MICRO_BATCHES = 3

# By name: the shape, and how steep the loss is. The first is large enough to be factored.
_TENSORS = {
    "wide": ((144, 130), 0.01),
    "wide_bias": ((144,), 1.0),
    "first": ((24, 40), 0.3),
    "second": ((24, 40), 1e-4),
    "up": ((30, 24), 0.03),
    "filters": ((8, 4, 3, 3), 0.1),
    "head": ((5, 7), 3.0),
    "head_bias": ((5,), 0.01),
}
# Gradients that jump and collapse wake up clipping and spike detection.
_SURGES = {9: 30.0, 15: 1e-3, 26: 100.0}

Weights = dict[str, Tensor]


@cache
def _noise(name: str, draw: int) -> Tensor:
    seed = draw * len(_TENSORS) + list(_TENSORS).index(name)
    return torch.randn(_TENSORS[name][0], generator=torch.Generator().manual_seed(seed))


class Model(nn.Module):
    """Each weight is pulled towards a noisy target of its own."""

    def __init__(self, matrices_only: bool) -> None:
        super().__init__()
        for name, (shape, _) in _TENSORS.items():
            if len(shape) == 2 or not matrices_only:
                self.register_parameter(name, nn.Parameter(0.2 * _noise(name, 0)))

    def weights(self) -> Weights:
        return {name: p.detach().clone() for name, p in self.named_parameters()}

    def gradient(self, name: str, weight: Tensor, step: int, micro_batch: int) -> Tensor:
        """Bounded, so that no rate makes it overflow."""
        noise = _noise(name, 2 + step * MICRO_BATCHES + micro_batch)
        pull = (weight.detach() - _noise(name, 1)).clamp_(-2, 2).add_(noise)
        return pull.mul_(_TENSORS[name][1] * _SURGES.get(step, 1.0))

    def mean_gradient(self, name: str, weight: Tensor, step: int, order: Sequence[int]) -> Tensor:
        first, *others = (self.gradient(name, weight, step, batch) for batch in order)
        return sum(others, first) * (1 / MICRO_BATCHES)

    def loss(self) -> Tensor:
        """What the gradients descend, but for their noise."""
        terms = [
            nn.functional.huber_loss(p.detach(), _noise(name, 1), reduction="sum", delta=2)
            * _TENSORS[name][1]
            for name, p in self.named_parameters()
        ]
        return torch.stack(terms).sum()


@dataclass(frozen=True)
class Setup:
    """An optimizer, and the way in which it has to be used."""

    make: Callable[[Model], torch.optim.Optimizer]
    matrices_only: bool = False
    needs_closure: bool = False

    def build(self) -> tuple[Model, torch.optim.Optimizer]:
        _seed(0)
        model = Model(self.matrices_only)
        return model, self.make(model)

    def train(
        self,
        model: Model,
        optimizer: torch.optim.Optimizer,
        backward: Callable[[int], None],
        steps: range = range(STEPS),
        seed: int = 0,
        loss: Callable[[int], Tensor] | None = None,
        **step_options: Any,
    ) -> None:
        def closure(step: int) -> Tensor:
            optimizer.zero_grad()
            backward(step)
            return model.loss() if loss is None else loss(step)

        start_training(optimizer)
        for step in steps:
            _seed(seed * STEPS + step)
            optimizer.zero_grad()
            backward(step)
            arguments: list[Any] = [partial(closure, step)] if self.needs_closure else []
            optimizer.step(*arguments, **step_options)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def distance(weights: Weights, reference: Weights) -> float:
    """`|w - w_ref| / |w_ref - w_start|` for the tensor that is worst off, so that none hides.

    The tensors may be flat slices from their start.
    """
    shares = [0.0]
    for name, expected in reference.items():
        if not torch.equal(weights[name], expected):
            start = 0.2 * _noise(name, 0).flatten()[: expected.numel()]
            travelled = (expected.double().flatten() - start).norm()
            share = (weights[name].double() - expected).norm() / travelled
            shares.append(float(share.nan_to_num(torch.inf, torch.inf)))
    return max(shares)
