"""A `state_dict` resumes wherever it holds what a rank needs, whichever optimizer loads it."""

import io
import warnings

import pytest
import torch

import shardwise as sw
from support.checks import assert_close, assert_same_bits, message_of, reference
from support.models import Bag, Tower
from support.optimizers import Layerwise, Own, PlainLookahead
from support.pool import Rank
from support.training import ADAMW, LAMB, Rule, Run, train

TORCH_ADAMW = Own(torch.optim.AdamW, lr=0.02)
TORCH_SGD = Own(torch.optim.SGD, lr=0.3, momentum=0.9)
RMSPROP = Own(torch.optim.RMSprop, lr=0.01)


def wrapped(params):
    return PlainLookahead(torch.optim.SGD(params, lr=0.3, momentum=0.9), k=3)


def as_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def first_half(ctx, model, rule, from_original=False, **options):
    run = Run(ctx, model, rule, **options).train(2)
    saver = run.opt.unwrapped if from_original else run.opt
    with run.opt.gathered():
        return as_bytes((run.model.state_dict(), saver.state_dict()))


def second_half(ctx, model, rule, files, before_shard=True, **options):
    weights, state = from_bytes(files[ctx.rank])
    model.load_state_dict(weights)
    optimizer = rule(ctx.optim, model)
    if before_shard:
        optimizer.load_state_dict(state)
    run = Run(ctx, model, lambda *_: optimizer, **options)
    if not before_shard:
        optimizer.load_state_dict(state)
    run.dealt = 12
    return run.train(2).outcome()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", [TORCH_ADAMW, TORCH_SGD, LAMB, RMSPROP], ids=repr)
@pytest.mark.parametrize(("saved_on", "stage"), [(1, 2), (2, 0)])
def test_a_whole_state_dict_resumes_exactly_on_any_ranks(ranks, rule, dtype, saved_on, stage):
    (unbroken,) = ranks.run(1, train, Bag(dtype=dtype), rule)
    file = ranks.run(saved_on, first_half, Bag(dtype=dtype), rule, stage=stage)[0]
    for n, new_stage in [(1, 2), (2, 0), (3, 3)]:
        outcomes = ranks.run(n, second_half, Bag(dtype=dtype), rule, [file] * n, stage=new_stage)
        assert_same_bits(outcomes[-1].masters, unbroken.masters)


@pytest.mark.parametrize("bucket_size", [256, 100_000])
def test_a_whole_state_dict_resumes_with_other_buckets(ranks, bucket_size):
    (unbroken,) = ranks.run(1, train, Tower(), TORCH_ADAMW)
    files = ranks.run(1, first_half, Tower(), TORCH_ADAMW, bucket_size=384)
    (outcome,) = ranks.run(1, second_half, Tower(), TORCH_ADAMW, files, bucket_size=bucket_size)
    assert_same_bits(outcome.masters, unbroken.masters)


@pytest.mark.parametrize("before_shard", [True, False])
@pytest.mark.parametrize("rule", [TORCH_ADAMW, ADAMW, Own(Layerwise), Own(wrapped)], ids=repr)
def test_each_rank_resumes_from_its_own_through_the_plain_optimizer(ranks, rule, before_shard):
    files = ranks.run(3, first_half, Tower(), rule, from_original=True)
    outcomes = ranks.run(3, second_half, Tower(), rule, files, before_shard)
    assert_close(outcomes, reference(train, Tower(), rule))


def refused_resume(ctx, rule, files, stage):
    model = Tower()
    message = message_of(sw.InvalidInput, second_half, ctx, model, rule, files, stage=stage)
    return message, model(0).item()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rule", [TORCH_ADAMW, RMSPROP, Own(wrapped)], ids=repr)
def test_shard_refuses_rank_0s_part_on_all_ranks_and_leaves_the_model_whole(ranks, rule, stage):
    file = ranks.run(2, first_half, Tower(), rule, stage=stage)[0]
    for message, loss in ranks.run(2, refused_resume, rule, [file] * 2, stage):
        assert "on rank 1" in message
        assert "one rank's part" in message
        assert loss > 0


def resume_on_rank_0_only(ctx, file):
    model = Tower()
    optimizer = TORCH_ADAMW(None, model)
    if ctx.rank == 0:
        optimizer.load_state_dict(from_bytes(file)[1])
    early = message_of(sw.InvalidInput, ctx.shard, model, optimizer)
    run = Run(ctx, Tower(), TORCH_ADAMW)
    if ctx.rank == 0:
        run.opt.load_state_dict(from_bytes(file)[1])
    return early, message_of(sw.InvalidInput, run.train)


def test_ranks_that_did_not_all_load_are_refused(ranks):
    (file,) = ranks.run(1, first_half, Tower(), TORCH_ADAMW)
    for early, late in ranks.run(2, resume_on_rank_0_only, file):
        assert "state_dict" in early
        assert "optimizer state at step 2" in late


@pytest.mark.parametrize("rule", [TORCH_ADAMW, TORCH_SGD, ADAMW], ids=repr)
def test_without_shard_the_optimizer_does_not_start_anew(rule):
    with Rank() as ctx:
        state = from_bytes(first_half(ctx, Tower(), rule))[1]
    model = Tower()
    optimizer = rule(sw.optim, model)
    optimizer.load_state_dict(state)
    model(0).backward()
    with pytest.raises((sw.InvalidInput, AttributeError)):
        optimizer.step()


def test_a_compressed_optimizer_resumes_on_its_own_layout_only(ranks):
    rule = Rule("ZeroOneAdam", lr=0.01, var_update_scaler=1)
    unbroken = ranks.run(2, train, Bag(), rule, shard_group_size=1)
    files = ranks.run(2, first_half, Bag(), rule, shard_group_size=1)
    resumed = ranks.run(2, second_half, Bag(), rule, files, shard_group_size=1)
    assert_same_bits(resumed[1].masters, unbroken[1].masters)
    with Rank() as ctx, pytest.raises(sw.InvalidInput, match="each worker has its own"):
        second_half(ctx, Bag(), rule, files)


def warnings_after_saving(ctx, takers, savers, **options):
    run = Run(ctx, **{"rule": ADAMW} | options).train()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = run.opt.state_dict() if ctx.rank in takers else None
        if ctx.rank in savers:
            as_bytes(state)
        run.train(2)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("rule", [ADAMW, RMSPROP], ids=repr)
@pytest.mark.parametrize(("takers", "savers"), [([0], []), ([0], [0]), ([0, 1, 2], [0])])
def test_saving_one_ranks_part_warns_at_the_next_step(ranks, rule, takers, savers):
    for (message,) in ranks.run(3, warnings_after_saving, takers, savers, rule=rule):
        assert "on rank 0 only" in message
        assert "opt.save" in message


def test_saving_all_of_the_state_does_not_warn(ranks):
    assert ranks.run(2, warnings_after_saving, [0, 1], [0, 1]) == [[], []]
    assert ranks.run(2, warnings_after_saving, [0], [0], stage=0) == [[], []]


def mixed_halves(ctx, rule, route):
    old = from_bytes(first_half(ctx, Tower(), rule))[1]
    model = Tower()
    optimizer = rule(ctx.optim, model)
    if route == "before shard":
        optimizer.load_state_dict(optimizer.state_dict() | {"state": old["state"]})
        return message_of(sw.InvalidInput, ctx.shard, model, optimizer)
    run = Run(ctx, model, lambda *_: optimizer)
    mixed = run.opt.state_dict() | {"state": old["state"]}
    if route == "sharded":
        return message_of(sw.InvalidInput, run.opt.load_state_dict, mixed)
    optimizer.load_state_dict(mixed)
    return message_of(sw.InvalidInput, run.train)


@pytest.mark.parametrize("route", ["before shard", "sharded", "original"])
@pytest.mark.parametrize("rule", [TORCH_ADAMW, TORCH_SGD], ids=repr)
def test_saved_state_with_todays_groups_is_refused(ranks, rule, route):
    for message in ranks.run(2, mixed_halves, rule, route):
        assert "without its values" in message


def shown_after_resuming(ctx):
    model = Tower()
    optimizer = TORCH_ADAMW(None, model)
    optimizer.load_state_dict(from_bytes(first_half(ctx, Tower(), TORCH_ADAMW))[1])
    state = Run(ctx, model, lambda *_: optimizer).opt.state[model.embed.weight]
    return state["step"].item(), state["exp_avg"].shape


def test_the_loaded_state_shows_straight_after_shard(ranks):
    assert ranks.run(2, shown_after_resuming) == [(2, (29, 24))] * 2
