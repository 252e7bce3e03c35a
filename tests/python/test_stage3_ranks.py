"""At stage 3 ranks may run different units, and several sharded models."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise as sw
from support.barriers import with_barriers
from support.checks import (
    TOLERANCE,
    assert_matches,
    assert_same_bits,
    distance,
    is_in_memory,
    message_of,
)
from support.models import Block, Tower, randn
from support.optimizers import Layerwise, Own
from support.pool import Rank
from support.reference import PLAIN
from support.training import Rule, Run, train, weights_of

SGD = Rule("SGD", lr=0.1)
OWN = Own(Layerwise, lr=0.02)


class Routed(Tower):
    """Each micro-batch takes its own path through the blocks."""

    paths = ((0, 1, 2), (), (2, 0), (1, 1, 0), (0, 2), (2, 1, 0), (1,))

    def body(self, x, batch):
        for index in self.paths[batch % len(self.paths)]:
            x = self.blocks[index](x)
        return x


def routed_with_barriers(ctx, rule, **options):
    return with_barriers(ctx, Routed(), rule, 4, **options)


@pytest.mark.parametrize("units", [None, [Block, nn.Linear]], ids=["blocks", "nested"])
@pytest.mark.parametrize("rule", [SGD, OWN], ids=["SGD", "own"])
@pytest.mark.parametrize("n", [2, 3])
def test_ranks_run_different_blocks(ranks, n, rule, units):
    assert_matches(ranks, n, train, Routed(), rule, window=5, stage=3, units=units)
    assert_matches(ranks, n, routed_with_barriers, rule, stage=3, units=units)


def frozen(ctx, model, **options):
    if ctx is not PLAIN:
        sw.shard(model, None, stage=3, group=ctx.group, verbose=False, timeout=30, **options)
        gc.collect()
    return model


def distil(ctx, stage):
    teacher = frozen(ctx, Routed(seed=3).requires_grad_(False))
    run = Run(ctx, Routed(), SGD, stage=stage)
    for _ in range(3):
        batches = run.deal(5)
        for batch in batches:
            x = randn((4, 24), batch)
            with torch.no_grad():
                target = teacher.body(x, batch + 1) * teacher(batch)
            # The gradient also flows through the teacher.
            guess = teacher.body(run.model.body(x, batch), batch + 2)
            (0.01 * (guess - target).square().mean() + run.model(batch)).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("n", [2, 3])
def test_a_sharded_teacher_beside_a_student(ranks, n, stage):
    assert_matches(ranks, n, distil, stage)


def adversaries(ctx, stage):
    maker, critic = Run(ctx, Routed(), SGD, stage=stage), Run(ctx, Routed(seed=2), SGD, stage=stage)
    for _ in range(3):
        for trained, sign in ((critic, 0.05), (maker, -0.05)):
            maker.opt.zero_grad()
            critic.opt.zero_grad()
            batches = trained.deal(5)
            for batch in batches:
                made = maker.model.body(randn((4, 24), batch).requires_grad_(), batch)
                (sign * critic.model.body(made, batch + 1).square().mean()).backward()
            trained.opt.step(micro_batches=len(batches))
    critic.outcome()
    return maker.outcome()


@pytest.mark.parametrize("stage", [2, 3])
def test_two_optimizers_whose_ranks_differ_in_passes_and_blocks(ranks, stage):
    assert_matches(ranks, 3, adversaries, stage)


def by_loop(average, model):
    for mean, p in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.mul_(0.9).add_(p.data, alpha=0.1)


@torch.no_grad()
def by_foreach(average, model):
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)


def by_torch(average, model):
    average.update_parameters(model)


def averaged(ctx, update, stage):
    run = Run(ctx, Tower(), SGD, stage=stage)
    average = copy.deepcopy(run.model)
    if update is by_torch:
        average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    if ctx is PLAIN:
        for _ in range(3):
            update(average, run.train().model)
        return weights_of(average)
    handle = ctx.shard(average, None, stage=3, bucket_size=768)
    for _ in range(3):
        update(average, run.train().model)
        assert not any(map(is_in_memory, average.parameters()))
    return handle.full_parameters(), handle.memory


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("update", [by_loop, by_foreach, by_torch])
@pytest.mark.parametrize("n", [2, 3])
def test_an_average_of_the_weights_is_updated_shard_by_shard(ranks, n, update, stage):
    expected = averaged(PLAIN, update, stage)
    start = dict(zip(expected, weights_of(Tower()).values(), strict=True))
    for weights, memory in ranks.run(n, averaged, update, stage):
        assert distance(weights, expected, start) < TOLERANCE
        assert memory.weights < 1.3 * sum(w.nbytes for w in expected.values()) / n
        assert (memory.state, memory.gradients) == (0, 0)


def save_and_load_untrained(ctx, seed, path):
    handle = ctx.shard(Tower(seed=seed), None, stage=3)
    handle.load(path) if seed else handle.save(path)
    return handle.full_parameters()


def test_a_model_without_an_optimizer_saves_and_loads(ranks, tmp_path):
    ranks.run(2, save_and_load_untrained, 0, tmp_path)
    assert_same_bits(ranks.run(3, save_and_load_untrained, 1, tmp_path)[2], weights_of(Tower()))


def test_inputs_are_still_cast_once_the_handle_is_dropped():
    model = frozen(Rank(), nn.Linear(4, 2), param_dtype=torch.bfloat16)
    assert model(torch.ones(4)).dtype == torch.bfloat16


def test_what_needs_an_optimizer_is_refused_without_one():
    model = Tower()
    assert "only stage 3" in message_of(sw.InvalidInput, sw.shard, model, None)
    assert "clip_norm" in message_of(sw.InvalidInput, sw.shard, model, None, stage=3, clip_norm=1)
    with Rank() as ctx:
        handle = ctx.shard(model, None, stage=3)
        assert "no optimizer" in handle.describe()
        assert "cannot be stepped" in message_of(sw.InvalidInput, handle.step)
        group = {"params": model.head.bias}
        assert "no groups" in message_of(sw.InvalidInput, handle.add_param_group, group)
    assert_same_bits(weights_of(model), weights_of(Tower()))
