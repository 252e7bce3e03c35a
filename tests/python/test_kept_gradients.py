"""On one rank a step's only gradient stands for its own sum, and nobody can tell."""

import weakref

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import assert_matches, assert_same_bits
from support.models import Net
from support.training import ADAMW, EVERY_RULE, LAMB, SGD, Run, train

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def train_pruned(ctx, model, rule, windows, **options):
    """Masking leaves zeros of both signs, in the weights and in their gradients."""
    for parameter in model.parameters():
        mask = (torch.arange(parameter.numel()) % 3 > 0).view_as(parameter)
        parameter.data.mul_(mask)
        parameter.register_hook(mask.mul)
    run = Run(ctx, model, rule, clip_norm=0.05, loss_scale=8, **options)
    return run.outcome([run.train(window=window).opt.last_step.grad_norm for window in windows])


def assert_as_on_two_ranks(ranks, *args, **options):
    [kept] = ranks.run(1, train_pruned, *args, **options)
    summed, _ = ranks.run(2, train_pruned, *args)
    assert kept.notes == summed.notes
    assert_same_bits(kept.masters, summed.masters)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", [*EVERY_RULE, SGD], ids=repr)
def test_same_bits_as_a_sum(ranks, rule, dtype):
    assert_as_on_two_ranks(ranks, Net().to(dtype), rule, [1, 1, 1])


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_same_bits_when_accumulation_starts_and_stops(ranks, stage):
    assert_as_on_two_ranks(ranks, Net().bfloat16(), LAMB, [1, 3, 1], stage=stage)


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_same_bits_with_offload_as_on_three_ranks(ranks, tmp_path, stage, offload):
    options = {"offload": offload, "offload_dir": tmp_path if offload == "disk" else None}
    args = (Net().bfloat16(), LAMB, [1, 1, 1])
    [kept] = ranks.run(1, train_pruned, *args, stage=stage, **options)
    for summed in ranks.run(3, train_pruned, *args):
        assert_same_bits(kept.masters, summed.masters)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("rule", [SGD, ADAMW], ids=repr)
def test_same_maths_as_torch(ranks, rule, stage):
    assert_matches(ranks, 1, train, Net().bfloat16(), rule, window=1, stage=stage)


@pytest.fixture
def watched():
    """A layer, its optimizer, and a function that counts the gradients that are still in memory."""
    model, storages = nn.Linear(4, 4, bias=False), []
    model.weight.register_post_accumulate_grad_hook(
        lambda weight: storages.append(weakref.ref(weight.grad.untyped_storage()))
    )
    optimizer = sw.shard(model, sw.optim.SGD(model.parameters(), lr=1), verbose=False)
    yield model, optimizer, lambda: sum(storage() is not None for storage in storages)
    optimizer.close()


@pytest.mark.parametrize("steps", [False, True])
def test_a_kept_gradient_is_freed_when_it_is_cleared(watched, steps):
    model, optimizer, alive = watched
    model.weight.square().sum().backward()
    if steps:
        optimizer.step()
    assert alive() == 1
    optimizer.zero_grad()
    assert alive() == 0


def test_accumulation_never_holds_a_gradient_beside_its_sum(watched):
    model, optimizer, alive = watched
    counts = []
    for _ in range(2):
        for _ in range(2):
            model.weight.square().sum().backward()
            counts.append(alive())
        optimizer.step()
    assert counts == [1, 0, 0, 0]


def test_a_kept_gradient_is_shown_and_rescaled(watched):
    model, optimizer, alive = watched
    before = model.weight.detach().clone()
    (model.weight * 6).sum().backward()
    assert optimizer.full_gradients()["weight"].equal(torch.full((4, 4), 6.0))
    assert alive() == 1
    model.weight.grad.div_(2)
    optimizer.step()
    assert model.weight.equal(before - 3)


def passed_in(weight):
    gradient = torch.ones(16)
    (weight.view(16) + 1).backward(gradient)
    return gradient


def from_numpy(weight):
    array = torch.ones(4, 4).numpy()
    weight.register_hook(lambda _: torch.from_numpy(array))
    weight.sum().backward()
    return array


def assigned(weight):
    weight.grad = torch.ones(4, 4)
    return weight.grad


@pytest.mark.parametrize("give", [passed_in, from_numpy, assigned])
def test_memory_that_the_user_still_has_is_not_kept(watched, give):
    model, optimizer, _ = watched
    before, theirs = model.weight.detach().clone(), give(model.weight)
    optimizer.full_gradients()
    theirs *= 5
    optimizer.step()
    assert model.weight.equal(before - 1)


def test_a_gradient_that_a_hook_has_put_aside_is_not_kept():
    model, aside = nn.Linear(4, 4, bias=False), []
    model.weight.register_post_accumulate_grad_hook(lambda weight: aside.append(weight.grad))
    optimizer = sw.shard(model, sw.optim.SGD(model.parameters(), lr=1), verbose=False)
    before = model.weight.detach().clone()
    model.weight.sum().backward()
    aside[0].mul_(5)
    optimizer.step()
    assert model.weight.equal(before - 1)


def test_the_gradients_of_common_layers_are_kept():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    model[3].weight, storages = model[0].weight, []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: storages.append(weakref.ref(p.grad.untyped_storage()))
        )
    optimizer = sw.shard(model, sw.optim.SGD, verbose=False)
    model(torch.arange(5)).square().sum().backward()
    assert [storage() is not None for storage in storages] == [True] * 6
    optimizer.close()
