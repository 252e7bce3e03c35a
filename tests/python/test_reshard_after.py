"""`reshard_after` keeps stage 3's units gathered for longer, and changes no result."""

import pytest
import torch

import shardwise as sw
from support.checks import assert_matches, assert_same_bits, is_in_memory, message_of
from support.models import Tower
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.training import ADAMW, SGD, Run, train

LATER = ["backward", "step"]


@pytest.mark.parametrize("rule", [SGD, Own(Layerwise, lr=0.02)], ids=str)
@pytest.mark.parametrize("reshard_after", LATER)
def test_it_matches_torch(ranks, reshard_after, rule):
    assert_matches(ranks, 3, train, Tower(), rule, stage=3, reshard_after=reshard_after)


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_changes_no_bit(ranks, tmp_path, dtype, offload):
    model = Tower().to(dtype)
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None}
    (alone,) = ranks.run(1, train, model, ADAMW, stage=0, loss_scale=8)
    for when in LATER:
        outcomes = ranks.run(
            3, train, model, ADAMW, stage=3, loss_scale=8, reshard_after=when, **options
        )
        assert_same_bits(outcomes[0].masters, alone.masters)


def blocks_in_memory(ctx, reshard_after):
    run = Run(ctx, Tower(), stage=3, reshard_after=reshard_after)
    counts = []

    def count():
        counts.append(sum(is_in_memory(block.up.weight) for block in run.model.blocks))

    loss = run.model(0)
    count()
    loss.backward()
    count()
    run.opt.step()
    count()
    with torch.no_grad():
        run.model(0)
    count()
    return counts


@pytest.mark.parametrize(
    ("reshard_after", "expected"),
    [("forward", [1, 0, 0, 0]), ("backward", [3, 0, 0, 0]), ("step", [3, 3, 0, 0])],
)
def test_units_are_freed_when_it_says(ranks, reshard_after, expected):
    assert ranks.run(2, blocks_in_memory, reshard_after) == [expected] * 2


def gathers_of_the_model(ctx, reshard_after):
    """Two ranks send half of the weights for each gather, and as much for each reduction."""
    model, micro_batches = Tower(depth=12), 3
    half = sum(p.nbytes for p in model.parameters()) / 2
    run = Run(ctx, model, stage=3, reshard_after=reshard_after, bucket_size=None)
    return run.train(4, window=2 * micro_batches).opt.last_step.bytes_sent / half - micro_batches


def test_it_saves_the_gathers_that_it_promises(ranks):
    sent = [ranks.run(2, gathers_of_the_model, when)[0] for when in ("forward", *LATER)]
    # Padding and control messages add a share that is large in so small a model.
    assert sent[0] - sent[1] > 2.5
    assert sent[1] - sent[2] > 1.9


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stage": 2, "reshard_after": "step"}, "reshard_after is for stage 3, but stage is 2"),
        ({"stage": 3, "reshard_after": False}, "must be 'forward', 'backward' or 'step'"),
    ],
)
def test_a_bad_value_is_refused(options, expected):
    with Rank() as ctx:
        assert expected in message_of(sw.InvalidInput, Run, ctx, Tower(), **options)
