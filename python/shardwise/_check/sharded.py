"""What each rank does in a check."""

import torch
import torch.distributed as dist

from shardwise._api.shard import shard
from shardwise._check.problem import MICRO_BATCHES, Setup, Weights
from shardwise._probe.isolation import isolated


def train_sharded(setup: Setup, group: "dist.ProcessGroup | None" = None) -> Weights:
    """Collective. The weights that this rank ends with, at stage 2."""
    torch.set_num_threads(1)  # Sums round differently on another count.
    size = dist.get_world_size(group)
    batches = range(dist.get_rank(group), MICRO_BATCHES, size)
    most = len(range(0, MICRO_BATCHES, size))
    with isolated():
        model, optimizer = setup.build()
        names, parameters = zip(*model.named_parameters(), strict=True)

        def backward(step: int) -> None:
            for batch in batches:
                pairs = zip(names, parameters, strict=True)
                gradients = [model.gradient(name, p, step, batch) for name, p in pairs]
                torch.autograd.backward(parameters, gradients)
            # A closure discards the gradient, which takes equally many passes on all ranks.
            for _ in range(most - len(batches) if setup.needs_closure else 0):
                torch.autograd.backward(parameters, [torch.zeros_like(p) for p in parameters])

        sharded = shard(model, optimizer, stage=2, group=group, timeout=120, verbose=False)
        try:
            setup.train(model, sharded, backward, micro_batches=len(batches))
        finally:
            sharded.close()
    return model.weights()
