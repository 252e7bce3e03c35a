"""`broadcast_buffers` gives every rank the buffers that rank 0 has under DDP."""

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import message_of
from support.models import fill, randn


def make_model():
    model = fill(nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)))
    model.register_buffer("large", torch.zeros(200, 200).t())
    return model


def trained(ctx, **options):
    model = forward = make_model()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    if options:
        opt = ctx.shard(model, opt, **options)
    else:
        forward = nn.parallel.DistributedDataParallel(model, process_group=ctx.group)
    for step in range(3):
        forward(randn((4, 5), 10 * step + ctx.rank)).square().mean().backward()
        model.large = model.large + randn((200, 200), ctx.rank)
        opt.step()
        opt.zero_grad()
    return dict(model.named_buffers())


@pytest.mark.parametrize("stage", range(4))
def test_all_ranks_have_rank_0s_buffers_after_a_step(ranks, stage):
    expected = ranks.run(3, trained)[0]
    for buffers in ranks.run(3, trained, stage=stage, broadcast_buffers=True):
        torch.testing.assert_close(buffers, expected)


def test_by_default_they_stay_local(ranks):
    first, second = ranks.run(2, trained, stage=2)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])


def with_unequal_buffers(ctx):
    model = make_model()
    opt = ctx.shard(model, torch.optim.SGD, broadcast_buffers=True)
    model.large = torch.zeros(1 + ctx.rank)
    return message_of(sw.InvalidInput, opt.step)


def test_buffers_of_different_shapes_are_an_error_on_all_ranks(ranks):
    assert all("buffers to broadcast" in text for text in ranks.run(3, with_unequal_buffers))
