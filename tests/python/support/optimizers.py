"""Optimizers as users write them, each with one habit that sharding could break."""

import contextlib
import copy
import math

import torch
from torch.optim import Optimizer


class Own:
    """Stands in for `training.Rule`: the same optimizer, on the ranks and in the reference."""

    def __init__(self, make, groups=None, **options):
        self.make, self.groups, self.options = make, groups, options

    def __call__(self, optim, model):
        return self.make(self.groups(model) if self.groups else model.parameters(), **self.options)

    def __repr__(self):
        return self.make.__name__


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


class Simple(Optimizer):
    """Subclasses say what to do with one tensor. This one is SGD."""

    def __init__(self, params, lr=0.1, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    def stepped(self):
        return [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for group, p in self.stepped():
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            p.sub_(group["lr"] * self.direction(p, state, group))

    def direction(self, p, state, group):
        return p.grad


class Layerwise(Simple):
    """Momentum with a LARS-like ratio. A group may have a "boost"."""

    def direction(self, p, state, group):
        state["velocity"] = 0.9 * state.get("velocity", 0) + p.grad
        ratio = (p.norm() + 0.1) / (state["velocity"].norm() + 0.1)
        return group.get("boost", 1) * ratio * state["velocity"]


class Lion(Simple):
    def direction(self, p, state, group):
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(p)
        direction = state["momentum"].lerp(p.grad, 0.1).sign_()
        state["momentum"].lerp_(p.grad, 0.01)
        return direction


class Shampoo(Simple):
    def direction(self, p, state, group):
        g = p.grad.reshape(len(p), -1)
        state["left"] = state.get("left", torch.eye(g.shape[0])) + g @ g.T
        state["right"] = state.get("right", torch.eye(g.shape[1])) + g.T @ g
        return (self.root(state["left"]) @ g @ self.root(state["right"])).view_as(p)

    @staticmethod
    def root(matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values**-0.25 @ vectors.T


class Rebinding(Simple):
    """Replaces `p.data`, and keeps the last gradient without a copy."""

    def step(self, closure=None):
        for group, p in self.stepped():
            p.data = p.data - group["lr"] * (p.grad + self.state[p].get("last", 0))
            self.state[p]["last"] = p.grad


class Prepared(Simple):
    """Makes its state in `__init__`, partly in a table of its own."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.sums = {p: torch.ones_like(p) for g in self.param_groups for p in g["params"]}
        for p in self.sums:
            self.state[p]["mean"] = torch.zeros_like(p)

    def direction(self, p, state, group):
        return state["mean"].lerp_(p.grad, 0.5) / self.sums[p].add_(p.grad**2).sqrt()


class Averaging(Layerwise):
    """Has methods that exchange the weights with their running average."""

    def direction(self, p, state, group):
        state["average"] = torch.lerp(state.get("average", p), p, 0.3)
        return super().direction(p, state, group)

    @torch.no_grad()
    def swap(self):
        for p, state in self.state.items():
            average, state["average"] = state["average"], p.clone()
            p.copy_(average)
        return "swapped"

    @contextlib.contextmanager
    def averaged(self):
        self.swap()
        yield
        self.swap()


class Clipping(Simple):
    """From step `start` on, limits the norm of all gradients together."""

    def __init__(self, params, lr=0.1, limit=0.05, start=0):
        super().__init__(params, lr, limit=limit, start=start)

    def together(self, group):
        return [p.grad for _, p in self.stepped()]

    def direction(self, p, state, group):
        norm = math.hypot(*(gradient.norm() for gradient in self.together(group)))
        active = state["step"] > group["start"] and norm > group["limit"]
        return p.grad * (group["limit"] / norm if active else 1)


class Noisy(Simple):
    def direction(self, p, state, group):
        return p.grad + 0.01 * torch.randn_like(p)


class Polyak(Simple):
    """Takes its rate from the loss."""

    def step(self, closure):
        self.loss = float(closure().detach())
        super().step()

    def direction(self, p, state, group):
        return self.loss * p.grad


class Sam(Optimizer):
    """Steps with the gradient of a nearby, worse point. The first gradient is the caller's."""

    def __init__(self, params, lr=0.1):
        self.inner = torch.optim.SGD(params, lr=lr, momentum=0.9)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    @torch.no_grad()
    def first_step(self):
        params = self.param_groups[0]["params"]
        norm = math.hypot(*(p.grad.norm() for p in params))
        for p in params:
            self.state[p]["origin"] = p.clone()
            p.add_(p.grad, alpha=0.05 / norm)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p]["origin"])
        self.inner.step()
        self.zero_grad()

    def step(self, closure):
        self.first_step()
        with torch.enable_grad():
            closure()
        self.second_step()


class PlainLookahead(Optimizer):
    """The published formulas, wrapped the usual way: no `super().__init__`, a table of its own."""

    def __init__(self, inner, alpha=0.5, k=6):
        self.inner, self.alpha, self.k = inner, alpha, k
        self.defaults, self.state = inner.defaults, {}
        self.steps = 0

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        for p in self._parameters():
            if self.steps % self.k == 0 and p.grad is not None:
                slow = self.state.get(p, p)
                self.state[p] = slow + self.alpha * (p - slow)
                p.copy_(self.state[p])

    def _parameters(self):
        return [p for group in self.param_groups for p in group["params"]]

    def state_dict(self):
        slow = [self.state.get(p) for p in self._parameters()]
        return {"inner": self.inner.state_dict(), "slow": slow, "steps": self.steps}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])
        slow = zip(self._parameters(), copy.deepcopy(state_dict["slow"]), strict=True)
        self.state = {p: values for p, values in slow if values is not None}
        self.steps = state_dict["steps"]


class PlainRalamb(Simple):
    """The published formulas."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0):
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def direction(self, p, state, group):
        (beta1, beta2), t, lr = group["betas"], state["step"], group["lr"]
        m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * p.grad
        v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * p.grad**2
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        a = m / (1 - beta1**t)
        if rho >= 5:
            r = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            a = a * r * math.sqrt(1 - beta2**t) / (v.sqrt() + group["eps"])
        p.mul_(1 - lr * group["weight_decay"])
        size, candidate = p.norm().clamp(max=10), (p - lr * a).norm()
        return a * (size / candidate if size > 0 and candidate > 0 else 1)
