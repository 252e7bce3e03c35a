"""What one process can learn about an optimizer, with no sharding involved."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise._base import optimizer_introspection
from shardwise._base.errors import InvalidInput
from shardwise._check.problem import MICRO_BATCHES, STEPS, Model, Setup, Weights, distance
from shardwise._probe.probe import brief

# Within no common period, so that a forgotten count or slow weight shows.
_RESUME_AT = 17
# Shampoo and its kin would make a preconditioner of this size squared.
_LONGEST_SLICE = 64
_IN_ORDER = tuple(range(MICRO_BATCHES))


@dataclass(frozen=True)
class Baseline:
    """A run in one process."""

    setup: Setup
    name: str
    weights: Weights
    state_bytes_per_parameter: float


def find_baseline(make: Callable[[Model], torch.optim.Optimizer]) -> Baseline:
    """In the plainest loop that the optimizer accepts. Raises InvalidInput if there is none."""
    failures = []
    for matrices_only in (False, True):
        for needs_closure in (False, True):
            try:
                return _baseline(Setup(make, matrices_only, needs_closure))
            except Exception as error:
                failures.append(error)
    raise InvalidInput(f"it fails in a plain training loop: {brief(failures[0])}") from failures[0]


def _baseline(setup: Setup) -> Baseline:
    model, optimizer = setup.build()
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"it makes a {type(optimizer).__name__}, not a torch.optim.Optimizer")
    start = model.weights()
    setup.train(model, optimizer, partial(_backward, model))
    weights = model.weights()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ArithmeticError("the weights became infinite or NaN")
    if distance(start, weights) == 0:
        raise ArithmeticError("no weight changed")
    elements = sum(weight.numel() for weight in weights.values())
    return Baseline(
        setup,
        type(optimizer).__name__,
        weights,
        optimizer_introspection.state_bytes(optimizer) / elements,
    )


def _backward(model: Model, step: int, order: Sequence[int] = _IN_ORDER) -> None:
    for name, parameter in model.named_parameters():
        parameter.grad = model.mean_gradient(name, parameter, step, order)


def spread(baseline: Baseline) -> float:
    """How far a second run ends up, with another seed and its gradients summed in another order."""
    model, optimizer = baseline.setup.build()
    backward = partial(_backward, model, order=_IN_ORDER[::-1])
    baseline.setup.train(model, optimizer, backward, seed=1)
    return distance(model.weights(), baseline.weights)


def resumed_distance(baseline: Baseline) -> float | None:
    """Of a run that a new optimizer takes up from `state_dict`. None if that raises."""
    setup = baseline.setup
    model, optimizer = setup.build()
    setup.train(model, optimizer, partial(_backward, model), range(_RESUME_AT))
    try:
        file = io.BytesIO()
        torch.save((model.state_dict(), optimizer.state_dict()), file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        model, optimizer = setup.build()
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        setup.train(model, optimizer, partial(_backward, model), range(_RESUME_AT, STEPS))
    except Exception:
        return None
    return distance(model.weights(), baseline.weights)


def flat_distance(baseline: Baseline) -> float | None:
    """Of a run in which the optimizer sees one flat slice of each tensor. None if that raises."""
    setup = baseline.setup
    losses = _losses(setup) if setup.needs_closure else {}
    model, optimizer = setup.build()
    full_weights = model.weights()
    shapes = {full.shape for full in full_weights.values()}
    for tensor in (*model.parameters(), *optimizer_introspection.state_tensors(optimizer)):
        if tensor.shape in shapes:
            tensor.data = _slice(tensor.data).clone()

    def backward(step: int) -> None:
        for name, parameter in model.named_parameters():
            _slice(full_weights[name]).copy_(parameter.data)
            parameter.grad = _slice(model.mean_gradient(name, full_weights[name], step, _IN_ORDER))

    try:
        setup.train(model, optimizer, backward, loss=losses.__getitem__)
    except Exception:
        return None
    return distance(model.weights(), {name: _slice(w) for name, w in baseline.weights.items()})


def _slice(full: Tensor) -> Tensor:
    return full.flatten()[: min(full.numel() // 2, _LONGEST_SLICE)]


def _losses(setup: Setup) -> dict[int, Tensor]:
    """Of the full model by step, which a slice of it cannot compute."""
    model, optimizer = setup.build()
    losses: dict[int, Tensor] = {}

    def record(step: int) -> Tensor:
        loss = model.loss()
        losses.setdefault(step, loss)
        return loss

    setup.train(model, optimizer, partial(_backward, model), loss=record)
    return losses
