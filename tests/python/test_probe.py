"""The start-up probe: what it finds, and that it leaves no trace."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch

from shardwise._probe.probe import probe
from support.models import Bag
from support.optimizers import (
    Averaging,
    Clipping,
    Layerwise,
    Noisy,
    PlainLookahead,
    Polyak,
    Prepared,
    Rebinding,
    Sam,
    Shampoo,
    Simple,
)


def parameters():
    return list(Bag([(200, 150), (5,), (300,), (3, 129), (40, 40)]).parameters())


class Floored(Clipping):
    """Looks across tensors only while gradients are tiny."""

    def direction(self, p, state, group):
        return p.grad / min(1.0, max(gradient.norm() for gradient in self.together(group)))


class ClippingLargeOnes(Clipping):
    def together(self, group):
        return [
            g for g in super().together(group) if (g.ndim == 2 and len(g) >= 128) or g.numel() > 256
        ]


class ClippingByGroup(Clipping):
    def together(self, group):
        return [p.grad for p in group["params"] if p.grad is not None]


def in_three_groups(params):
    return ClippingByGroup(
        [{"params": params[:1]}, {"params": params[1:2]}, {"params": params[2:]}]
    )


class Gathering(Simple):
    """Adds up all gradients, and uses the sum once it is huge."""

    total = 0.0

    def direction(self, p, state, group):
        self.total += float(p.grad.norm())
        return p.grad / max(1.0, self.total / 1e12)


class Counting(Simple):
    """Counts a step only if it had a gradient, which an owner may not."""

    steps = 0

    def step(self, closure=None):
        self.steps += bool(self.stepped())
        super().step()

    def direction(self, p, state, group):
        return p.grad / self.steps


class Drawing(Simple):
    def __init__(self, params, draw):
        super().__init__(params)
        self.draw = draw

    def direction(self, p, state, group):
        return p.grad * self.draw()


class SelfSeeded(Simple):
    def __init__(self, params):
        super().__init__(params)
        self.generator = random.Random(1)

    def direction(self, p, state, group):
        return p.grad * self.generator.random()


class Redrawing(Simple):
    """Draws rarely, and then expects state for every tensor."""

    def direction(self, p, state, group):
        if state["step"] % 500 == 0:
            for other in group["params"]:
                self.state[other]["phase"] = random.random() * self.state[other]["step"]
        return p.grad


class Insistent(Simple):
    def step(self, closure=None):
        assert self.stepped(), "no gradients"
        super().step()


class Demanding(Simple):
    def step(self, closure=None):
        assert len(self.stepped()) == len(self.param_groups[0]["params"]), "a gradient is missing"
        super().step()


class Sized(Simple):
    """Remembers the shapes that it was made with."""

    def __init__(self, params):
        super().__init__(params)
        self.shapes = {p: tuple(p.shape) for p in self.param_groups[0]["params"]}

    def direction(self, p, state, group):
        return p.grad.view(self.shapes[p])


class Locked(Simple):
    def __init__(self, params):
        super().__init__(params)
        self.lock = threading.Lock()


class Idle(Simple):
    def direction(self, p, state, group):
        return 0


def with_a_patched_step(params):
    optimizer = Layerwise(params)
    step = optimizer.step
    optimizer.step = lambda: step()
    return optimizer


def wrapped_twice(params):
    return PlainLookahead(PlainLookahead(Prepared(params), k=2), k=3)


@pytest.mark.parametrize(
    "make",
    [
        Layerwise,
        Rebinding,
        Prepared,
        Averaging,
        Polyak,
        Sized,
        wrapped_twice,
        torch.optim.Adafactor,
    ],
)
def test_independent_tensors_get_owners(make):
    assert probe(make(parameters())).needs == "tensor"


COUPLED = {
    "large gradients": (partial(Clipping, limit=100.0), "depends on the others"),
    "small gradients": (Floored, "depends on the others"),
    "after a warm-up": (partial(Clipping, start=5000), "depends on the others"),
    "at rate zero": (partial(Clipping, lr=0.0), "depends on the others"),
    "large tensors": (ClippingLargeOnes, "depends on the others"),
    "within a group": (in_three_groups, "depends on the others"),
    "inside a wrapper": (lambda p: PlainLookahead(Clipping(p)), "depends on the others"),
    "a count": (Counting, "depends on the others"),
    "a dormant sum": (Gathering, "gathers 'total'"),
    "torch's generator": (Noisy, "random numbers"),
    "Python's generator": (partial(Drawing, draw=lambda: random.random()), "random numbers"),
    "numpy's generator": (partial(Drawing, draw=lambda: np.random.rand()), "random numbers"),
    "a rare draw": (lambda p: Redrawing([*p, *parameters()]), "random numbers"),
    "its own generator": (SelfSeeded, "depends on the others"),
    "no empty step": (Insistent, "fails on some tensors alone: AssertionError: no gradients"),
    "a second pass": (Sam, "evaluates the loss again"),
    "no missing gradient": (Demanding, "a gradient is missing"),
    "not copyable": (Locked, "could not tell"),
    "patched": (with_a_patched_step, "could not tell"),
    "no effect": (Idle, "could not tell"),
}


@pytest.mark.parametrize(("make", "reason"), COUPLED.values(), ids=COUPLED)
def test_anything_else_is_replicated_with_the_reason(make, reason):
    finding = probe(make(parameters()))
    assert finding.needs == "all"
    assert reason in finding.reason


def step(optimizer, params):
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.step()


def test_a_late_failure_is_not_taken_for_a_need_of_second_derivatives():
    assert not probe(Demanding(parameters()[:2])).conclusive


def test_state_that_cannot_be_cut_down_is_no_obstacle():
    params = list(Bag([(40, 30), (20, 50)]).parameters())
    optimizer = Shampoo(params)
    step(optimizer, params)
    assert probe(optimizer).needs == "tensor"


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("make", [Prepared, wrapped_twice, Noisy, torch.optim.Adafactor])
def test_the_optimizer_and_random_state_are_untouched(make, capsys):
    def run(between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        params = parameters()
        optimizer, calls = make(params), []
        innermost = getattr(getattr(optimizer, "inner", None), "inner", optimizer)
        innermost.register_step_post_hook(lambda *_: calls.append(1))
        step(optimizer, params)
        between(optimizer)
        gradients = [p.grad.clone() for p in params]
        for _ in range(6):
            step(optimizer, params)
        return params, gradients, calls, draws()

    torch.testing.assert_close(run(probe), run(lambda optimizer: None), rtol=0, atol=0)
    assert capsys.readouterr() == ("", "")
