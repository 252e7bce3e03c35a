"""With `overlap_step`, an optimizer starts while its later gradients are still on their way."""

import torch

from shardwise._base.optimizer_introspection import parameters_of
from shardwise._model.in_flight import Arrivals
from shardwise._probe.isolation import isolated
from shardwise._probe.probe import sample_of
from shardwise._probe.trial import Run, Trial

UNSEEN = (
    "with overlap_step, the optimizer read a gradient that was still on its way by what is no "
    "operator, such as torch.tensor(p.grad) or an extension. Pass p.grad.detach(), or shard with "
    "overlap_step=False"
)


def can_wait_at_first_use(optimizer: torch.optim.Optimizer) -> bool:
    """Steps a copy with guarded gradients, which an extension's kernel would trip over."""
    arrivals, sample = Arrivals(UNSEEN), sample_of(optimizer)
    try:
        with isolated():
            guarded, plain = (Run(optimizer, Trial(sample, steps=3), sample) for _ in range(2))
            guarded.before_step = lambda gradient: arrivals.guard(gradient, lambda: None)
            guarded.train()
            plain.train()
    except Exception:
        return False
    finally:
        arrivals.let_all_go()
    pairs = zip(parameters_of(guarded.optimizer), parameters_of(plain.optimizer), strict=True)
    return all(torch.equal(first, second) for first, second in pairs)
