"""A loop with collectives of the user's own between its passes."""

import torch.distributed as dist

from support.reference import PLAIN
from support.training import Run


def barrier(ctx):
    if ctx is not PLAIN:
        dist.barrier(ctx.group)


def with_barriers(ctx, model, rule, steps, **options):
    """A rank that still needed the others after its pass would hang in these barriers."""
    run = Run(ctx, model, rule, **options)
    for _ in range(steps):
        batches = run.deal()
        for batch in batches:
            loss = run.model(batch)
            barrier(ctx)
            loss.backward()
            barrier(ctx)
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()
