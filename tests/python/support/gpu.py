"""The device of the GPU tests, and their models.

SHARDWISE_TEST_DEVICE=cuda requires a GPU, so that no test passes by skipping, and =cpu runs the
same bodies without one.
"""

import os

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from shardwise._base.native import core
from support.models import Tower, fill, randn
from support.training import LAMB, Run

IS_CHOSEN = "SHARDWISE_TEST_DEVICE" in os.environ
_FOUND = "cuda" if core.cuda_support().devices and torch.cuda.is_available() else "cpu"
DEVICE = os.environ.get("SHARDWISE_TEST_DEVICE", _FOUND).replace("simulated", "cpu")


class Slope(nn.Module):
    """Its gradient is a seeded tensor, the same on any device."""

    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self, seed):
        slope = randn(self.weight.shape, seed).clamp(-2, 2).to(self.weight)
        return (self.weight * slope).float().sum()


class Slopes(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Slope, [(137, 190), (5,), (0, 8), (3, 129)]))
        fill(self)

    def forward(self, batch):
        return sum(block(10 * batch + i) for i, block in enumerate(self.blocks))


class LanguageModel(Tower):
    """On the device of its weights. With `reentrant` true or false, it checkpoints its blocks."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, batch):
        generator = torch.Generator().manual_seed(batch)
        pair = torch.randint(self.vocabulary, (2, 8), generator=generator)
        tokens, targets = pair.to(self.embed.weight.device)
        x = self.embed(tokens)
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return cross_entropy(self.head(x).float(), targets)


def use_own_gpu(ctx, device):
    if device == "cuda":
        torch.cuda.set_device(ctx.rank % torch.cuda.device_count())


def start(ctx, device, dtype=torch.bfloat16, rule=LAMB, **options):
    use_own_gpu(ctx, device)
    return Run(ctx, Slopes().to(device, dtype), rule, loss_scale=1, clip_norm=1, **options)


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def masters_of(run):
    return on_cpu(run.opt.full_parameters())


def train(ctx, *args, steps=4, **options):
    return masters_of(start(ctx, *args, **options).train(steps))


def train_language_model(ctx, rule, dtype=torch.float32, steps=4, reentrant=None, **options):
    """A scenario for `checks.assert_matches`, whose reference runs on the device too."""
    use_own_gpu(ctx, DEVICE)
    model = LanguageModel(reentrant).to(DEVICE, dtype)
    outcome = Run(ctx, model, rule, clip_norm=0.5, **options).train(steps).outcome()
    for name in ("start", "weights", "masters"):
        setattr(outcome, name, on_cpu(getattr(outcome, name)))
    return outcome
