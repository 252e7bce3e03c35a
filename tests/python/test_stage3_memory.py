"""Autocast and torch.compile leave stage 3 its savings."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import assert_matches, assert_same_bits
from support.models import Tower, fill, randn
from support.pool import Rank
from support.reference import PLAIN
from support.training import Rule, Run

SGD = Rule("SGD", lr=0.1)


class WatchCasts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.shape == (64, 64):
            self.storages.append(StorageWeakRef(result.untyped_storage()))
        return result

    def held(self):
        alive = (torch.UntypedStorage._new_with_weak_ptr(weak.cdata) for weak in self.storages)
        return sum(storage is not None and storage.nbytes() > 0 for storage in alive)


def stack():
    return fill(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))))


@pytest.mark.parametrize("mode", ["training", "no_grad", "checkpointing"])
def test_autocast_keeps_no_copy_of_the_model(mode):
    model, x = stack(), randn((2, 64), 0).requires_grad_()
    with Rank() as ctx, torch.autocast("cpu", torch.bfloat16), WatchCasts() as casts:
        ctx.shard(model, sw.optim.SGD, stage=3)
        with torch.set_grad_enabled(mode != "no_grad"):
            y = checkpoint(model, x, use_reentrant=False) if mode == "checkpointing" else model(x)
        assert len(casts.storages) == 6
        assert casts.held() <= 1
        del y


def twice_under_autocast(ctx, **options):
    model = stack()
    opt = ctx.shard(model, torch.optim.SGD(model.parameters(), lr=0.01), **options)
    x, slopes = randn((2, 64), 0).requires_grad_(), {}
    for step in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            first, second = model(x).sum(), model(2 * x).sum()
            later = model(3 * x).sum()
        (first + second).backward()
        opt.step()
        # This graph has the casts of the weights from before the step.
        [slopes[str(step)]] = torch.autograd.grad(later, x)
        opt.zero_grad()
    return opt.full_parameters() | slopes


def test_casts_that_were_freed_come_back_with_their_bits(ranks):
    [expected] = ranks.run(1, twice_under_autocast, stage=0)
    assert_same_bits(ranks.run(2, twice_under_autocast, stage=3)[1], expected)


class Reading(Tower):
    def body(self, x, batch):
        return super().body(x, batch) * self.blocks[0].norm.weight.data + self.blocks[1].norm.bias

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens), 0)).square().mean()


def compiled_whole(ctx, **options):
    torch._dynamo.reset()
    run, graphs = Run(ctx, Reading(depth=12), Rule("SGD", lr=1e-3), **options), []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model = run.model if ctx is PLAIN else torch.compile(run.model, backend=backend)
    frames = torch._dynamo.utils.counters["frames"]
    frames.clear()
    counts = []
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for _ in range(3):
            batches = run.deal(2)
            for batch in batches:
                model(torch.tensor([batch, 7])).backward()
            run.opt.step(micro_batches=len(batches))
            run.opt.zero_grad()
            counts.append(frames["total"])
    return run.outcome((len(graphs), counts))


def test_compiling_the_whole_model_compiles_each_kind_of_block_once(ranks):
    graphs, frames = assert_matches(ranks, 2, compiled_whole, stage=3)[0].notes
    assert 1 <= graphs < 12
    assert frames[0] == frames[-1] < 24
