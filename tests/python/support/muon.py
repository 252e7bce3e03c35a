"""Muon for scenarios, and its reference: the formula in fp64, through the singular values."""

import torch

import shardwise as sw


def orthogonalized(matrix, coefficients=(3.4445, -4.775, 2.0315), steps=5):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(steps):
        values = sum(c * values ** (2 * i + 1) for i, c in enumerate(coefficients))
    return left @ values.diag() @ right


def scale(rows, columns, adjust):
    if adjust == "match_rms_adamw":
        return 0.2 * max(rows, columns) ** 0.5
    return (rows / columns if adjust == "spectral_unclamped" else max(1, rows / columns)) ** 0.5


def direction(update, group):
    flatten = update.ndim > 3 if group.get("flatten") is None else group["flatten"]
    stack = update.flatten(1)[None] if flatten else update.reshape(-1, *update.shape[-2:])
    polynomial = group["ns_coefficients"], group["ns_steps"]
    parts = [
        scale(*part.shape, group["adjust_lr_fn"]) * orthogonalized(part, *polynomial)
        for matrix in stack
        for part in matrix.split(group.get("split") or len(matrix))
    ]
    return torch.cat(parts).view(update.shape)


class ExactMuon(torch.optim.Optimizer):
    """Takes the groups of a `sw.optim.Muon`, which say what each is for."""

    def __init__(self, groups):
        super().__init__([dict(group) for group in groups], {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, gradient = self.state[p], p.grad.double()

                def average(name, sample, keep, state=state):
                    state[name] = keep * state.get(name, 0) + (1 - keep) * sample
                    return state[name]

                if group["use_muon"]:
                    keep = group["momentum"]
                    ahead = average("m", gradient, keep)
                    if group["nesterov"]:
                        ahead = keep * ahead + (1 - keep) * gradient
                    step = direction(ahead, group)
                else:
                    t = state["t"] = state.get("t", 0) + 1
                    first, second = group["betas"]
                    square = average("v", gradient**2, second) / (1 - second**t)
                    step = average("m", gradient, first) / (1 - first**t)
                    step = step / (square.sqrt() + group["eps"])
                p.copy_((1 - group["lr"] * group["weight_decay"]) * p - group["lr"] * step)


class Muon:
    """Ours on the ranks, and the exact one in a reference run."""

    def __init__(self, groups=None, **options):
        self.groups, self.options = groups, {"lr": 0.02} | options

    def __call__(self, optim, model):
        ours = sw.optim.Muon(self.groups(model) if self.groups else model, **self.options)
        return ours if optim is sw.optim else ExactMuon(ours.param_groups)
