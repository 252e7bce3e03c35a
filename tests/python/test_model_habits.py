"""Models that compute, change or wrap their own weights."""

import itertools
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import assert_matches, message_of
from support.models import Block, Tower, fill, randn
from support.pool import Rank
from support.training import Run, train


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(parametrizations.spectral_norm(nn.Linear(16, 16)), nn.Tanh())
        fill(self)  # So that the power iteration has far to go.

    def forward(self, batch):
        return self.layers(randn((4, 16), batch)).square().mean()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_shard_runs_no_power_iteration(ranks, stage):
    assert_matches(ranks, 1, train_normed, stage)


def train_normed(ctx, stage):
    return train(ctx, Normed(), steps=2, window=1, stage=stage)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def start_parametrized_on_meta(ctx):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(300, 300, bias=False))
        parametrize.register_parametrization(model[0], "weight", Doubled())

    def init(module):
        for p in module.parameters(recurse=False):
            p.fill_(0.5)

    ctx.shard(model, sw.optim.SGD, stage=3, init_fn=init)
    return model(torch.ones(300)).tolist()


def test_a_parametrized_model_starts_on_the_meta_device(ranks):
    assert ranks.run(2, start_parametrized_on_meta) == [[300] * 300] * 2


def subclass_without_its_attributes(base):
    class Own(base):
        def __init__(self):
            nn.Module.__init__(self)
            self.packed = nn.Parameter(torch.ones(3))

        def __getattr__(self, name):
            assert name == "packed", f"shard read {name}"
            return super().__getattr__(name)

        def forward(self):
            return self.packed.sum()

    return Own()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("base", [nn.Linear, nn.Embedding, nn.MultiheadAttention])
def test_shard_assumes_nothing_of_a_subclass(base, stage):
    model = subclass_without_its_attributes(base)
    with Rank() as ctx:
        opt = ctx.shard(model, sw.optim.SGD(model.parameters(), lr=0.25), stage=stage)
        model().backward()
        opt.step()
        assert opt.full_parameters()["packed"].tolist() == [0.75] * 3


class Clamping(Block):
    limit, in_place = 10, False

    def forward(self, x):
        if self.in_place:
            self.up.weight.data.clamp_(-self.limit, self.limit)
        else:
            self.up.weight.data = self.up.weight.data.clamp(-self.limit, self.limit)
        return super().forward(x)


def clamping(limit, in_place=False):
    model = Tower()
    model.blocks[1] = fill(Clamping(model.width))
    model.blocks[1].limit, model.blocks[1].in_place = limit, in_place
    return model


@pytest.mark.parametrize(("limit", "in_place"), [(10, False), (0.1, False), (0.1, True)])
def test_stage_3_trains_a_weight_that_forward_clamps(ranks, limit, in_place):
    assert_matches(ranks, 2, train, clamping(limit, in_place), stage=3)


def wrap_afterwards(ctx, stage):
    run = Run(ctx, Tower(), stage=stage)
    wrap = DistributedDataParallel
    message = message_of(
        sw.InvalidInput, lambda: wrap(run.model, process_group=ctx.group)(0).backward()
    )
    run.opt.close()
    wrap(run.model, process_group=ctx.group)(0).backward()
    return message


@pytest.mark.parametrize("stage", [2, 3])
def test_ddp_around_a_sharded_model_is_refused_by_name(ranks, stage):
    for message in ranks.run(2, wrap_afterwards, stage):
        assert "DistributedDataParallel cannot wrap a model that is already sharded" in message


class Deep(Tower):
    def body(self, x, batch):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


def python_calls_per_pass(depth):
    calls = itertools.count()
    with Rank() as ctx:
        run = Run(ctx, Deep(depth), stage=3).train(window=1)
        run.backward(1)
        sys.setprofile(lambda *_: next(calls))
        try:
            run.backward(1)
        finally:
            sys.setprofile(None)
    return next(calls)


def test_the_work_of_a_stage_3_pass_grows_no_faster_than_its_units():
    assert python_calls_per_pass(40) < 4.1 * python_calls_per_pass(10)
