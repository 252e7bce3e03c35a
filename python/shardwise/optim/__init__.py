"""Optimizers on fused kernels. Each works alone, like any of torch's, and under `shardwise.shard`.

Their state is fp32 whatever the weights are, and a 16-bit weight gets an fp32 master copy, even
without `shard`. Their options mean what they do in torch and timm, and can be set per group.
`shard` also runs torch's own `Adam`, `AdamW` and `SGD` on these kernels, but not their subclasses.

Examples:
    >>> import torch
    >>> import shardwise as sw
    >>> model = torch.nn.Linear(4, 2).bfloat16()
    >>> opt = sw.shard(model, sw.optim.Lamb(model.parameters(), lr=1e-2), verbose=False)
"""

from shardwise.optim._compressed import OneBitAdam, OneBitLamb, ZeroOneAdam
from shardwise.optim._elementwise import SGD, Adagrad, Adam, AdamW, Lion, RAdam
from shardwise.optim._layerwise import Lamb, Lars, Ralamb, RangerLars
from shardwise.optim._lookahead import Lookahead
from shardwise.optim._muon import Muon

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lars",
    "Lion",
    "Lookahead",
    "Muon",
    "OneBitAdam",
    "OneBitLamb",
    "RAdam",
    "Ralamb",
    "RangerLars",
    "ZeroOneAdam",
]
