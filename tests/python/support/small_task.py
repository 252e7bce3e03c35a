"""A regression for the tests of training frameworks, and its run in plain PyTorch."""

import torch
from torch import nn

BATCH, BATCHES = 6, 5
"""An epoch has 5 batches, so that it ends inside an accumulation window of 2."""


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))


def samples():
    return 2 * torch.randn(BATCH * BATCHES, 6, generator=torch.Generator().manual_seed(1))


def loss(model, batch):
    return (model(batch[:, :5]) - batch[:, 5:]).square().mean()


def optimizer(rule, parameters):
    if rule == "sgd":
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    if rule == "rmsprop":  # It is not built in.
        return torch.optim.RMSprop(parameters, lr=0.02, eps=1e-3)
    return torch.optim.AdamW(parameters, lr=0.05, eps=1e-3)


def scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def plain_run(rule="sgd", epochs=3, clip=None, by_value=False):
    """Returns the weights and the loss after each epoch."""
    model, after = network(), []
    opt = optimizer(rule, model.parameters())
    schedule = scheduler(opt)
    for _ in range(epochs):
        for window in samples().split(2 * BATCH):
            for batch in window.split(BATCH):
                (loss(model, batch) / 2).backward()
            if by_value:
                nn.utils.clip_grad_value_(model.parameters(), clip)
            elif clip:
                assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
            opt.step()
            opt.zero_grad()
            schedule.step()
        after.append((weights(model), loss(model, samples()).item()))
    return after
