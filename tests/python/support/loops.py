"""A loop as it is written for DDP, and the one process of plain torch that it must match."""

import contextlib
import tempfile
import warnings

import torch

from support.checks import TOLERANCE, distance
from support.models import Tower
from support.optimizers import Layerwise
from support.training import weights_of

RANKS = 3

# Adam and clipping both hide a gradient of the wrong size, so the first two are kinds of SGD.
OPTIMIZERS = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9),
    "custom": lambda model: Layerwise(model.parameters(), lr=0.05),
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3),
}

# Every stage with a built-in and a custom optimizer, and every offload.
PLACEMENTS = [
    *((name, {"stage": stage}) for name in ("SGD", "custom") for stage in range(4)),
    ("AdamW", {"stage": 2, "offload": "disk"}),
    ("AdamW", {"stage": 3, "offload": "cpu"}),
    ("custom", {"stage": 1, "offload": "cpu"}),
]


def label(placement):
    name, options = placement
    return "-".join(map(str, [name, *options.values()]))


class Several:
    """What a script does with a list of plain optimizers."""

    def __init__(self, optimizers):
        self.optimizers = optimizers

    @property
    def param_groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none=True):
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)


class Loop:
    """Without a `ctx` it is plain torch, which takes the mean over all ranks' micro-batches."""

    def __init__(self, ctx, optimizer="SGD", model=None, size=RANKS, **options):
        warnings.filterwarnings("ignore", "a p.grad was gathered")
        self.ctx, self.seen, self.dealt = ctx, [], 0
        self.rank, self.size = (ctx.rank, ctx.size) if ctx else (0, size)
        self.model = Tower(depth=2) if model is None else model
        self.start = weights_of(self.model)
        self.plain = self.opt = OPTIMIZERS.get(optimizer, optimizer)(self.model)
        if ctx and options.get("offload") == "disk":
            options["offload_dir"] = ctx.enter_context(tempfile.TemporaryDirectory())
        if ctx:
            self.opt = ctx.shard(self.model, self.plain, **{"bucket_size": 768} | options)
        elif isinstance(self.plain, list):
            self.opt = Several(self.plain)

    @property
    def parameters(self):
        return list(self.model.parameters())

    def backward(self, scale=lambda loss: loss):
        first, self.dealt = self.dealt, self.dealt + self.size
        if self.ctx:
            scale(self.model(first + self.rank)).backward()
        else:
            scale(sum(map(self.model, range(first, self.dealt))) / self.size).backward()

    def no_sync(self):
        return self.opt.no_sync() if self.ctx else contextlib.nullcontext()

    def see(self, *values):
        self.seen += [torch.as_tensor(value).clone() for value in values]

    def train(self, steps=3, before_step=None, after_step=None):
        for _ in range(steps):
            self.backward()
            if before_step:
                before_step(self)
            self.opt.step()
            if after_step:
                after_step(self)
            self.opt.zero_grad()
        return self

    def result(self):
        weights = self.opt.full_parameters() if self.ctx else weights_of(self.model)
        return self.start, weights, self.seen


def assert_same_result(results, expected):
    """A rank that has seen nothing is one that does not log."""
    start, weights, seen = expected
    assert len(results[0][2]) == len(seen)
    for _, actual, actually_seen in results:
        assert distance(actual, weights, start) < TOLERANCE
        for ours, theirs in zip(actually_seen, seen, strict=bool(actually_seen)):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-6, equal_nan=True)


def assert_as_in_torch(ranks, scenario, *args, size=RANKS, **options):
    results = ranks.run(size, scenario, *args, **options)
    assert_same_result(results, scenario(None, *args, **options, size=size))
