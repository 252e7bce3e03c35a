"""A model whose gradients are small multiples of 1/64, so that every dtype sums them exactly.

Plain PyTorch in fp32 is then the exact reference for fp32 masters of 16-bit weights.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.models import randn

SHAPES = [(19, 15), (4, 3, 5, 5), (130,), (7, 21)]
BLOCKS = len(SHAPES)
LATE = BLOCKS - 1  # This block joins the optimizer only through add_param_group.


def coarse(shape, seed):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)) / 64


@dataclass(frozen=True)
class Batch:
    seed: int
    blocks: tuple[int, ...] = tuple(range(BLOCKS))  # In the order in which they run.
    biases: tuple[int, ...] = tuple(range(BLOCKS))  # The blocks that use theirs.
    reentrant: bool | None = None  # None: no activation checkpointing.
    factor: float = 1


class Block(nn.Module):
    def __init__(self, shape, seed):
        super().__init__()
        self.weight = nn.Parameter(0.2 * randn(shape, seed))
        self.bias = nn.Parameter(0.2 * randn(3, seed + 1))
        self.rounds_to = torch.float32

    def forward(self, x, seed, with_bias):
        for number, p in enumerate([self.weight, self.bias][: 1 + with_bias]):
            x = x + (p.to(self.rounds_to).float() * coarse(p.shape, seed + number)).sum()
            if self.rounds_to == torch.float32:  # Here a gradient can depend on its weight too.
                x = x + (p * p).sum() / 32
        return x


class Model(nn.Module):
    """With `masters`, the parameters are fp32 but start at, and compute with, rounded values."""

    def __init__(self, dtypes, seed=0, masters=False):
        super().__init__()
        self.gain = nn.Parameter(0.2 * randn(5, seed))
        self.blocks = nn.ModuleList(Block(s, 100 * seed + 2 * i + 1) for i, s in enumerate(SHAPES))
        for block, dtype in zip(self.blocks, dtypes, strict=True):
            block.rounds_to = dtype
            block.to(dtype).to(
                torch.float32 if masters else dtype, memory_format=torch.channels_last
            )

    def forward(self, batch):
        x = (self.gain * coarse((5,), batch.seed)).sum()
        if not x.requires_grad and torch.is_grad_enabled():
            x.requires_grad_()
        for turn, number in enumerate(batch.blocks):
            arguments = x, 100 * batch.seed + 10 * turn, number in batch.biases
            if batch.reentrant is None or not torch.is_grad_enabled():
                x = self.blocks[number](*arguments)
            else:
                x = checkpoint(self.blocks[number], *arguments, use_reentrant=batch.reentrant)
        return x * batch.factor
