"""State moves between plain PyTorch and shardwise, and `opt.state` shows and takes values."""

import copy
import io

import pytest
import torch

import shardwise as sw
from support.checks import assert_same_bits, message_of
from support.loops import (
    OPTIMIZERS,
    PLACEMENTS,
    Loop,
    assert_as_in_torch,
    assert_same_result,
    label,
)
from support.models import Bag, Tower
from support.optimizers import Layerwise
from support.pool import Rank
from support.training import Run

everywhere = pytest.mark.parametrize("placement", PLACEMENTS, ids=label)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def go_on(ctx, optimizer, weights, state, first_step, **options):
    model = Tower(depth=2, seed=5)
    model.load_state_dict(weights | {"head.weight": weights["embed.weight"]})
    loop = Loop(ctx, optimizer, model, **options)
    loop.opt.load_state_dict(through_a_file(state))
    loop.dealt = 3 * first_step
    loop.train(3)
    return loop.result()[1], loop.opt.full_state_dict() if ctx else None


def amsgrad(model):
    return torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-3, amsgrad=True)


def looking_ahead(model):
    return sw.optim.Lookahead(sw.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3), k=4)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=1e-2, momentum=0.5)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [*PLACEMENTS, ("AdamW", {"stage": 3})]
    + [(make, {}) for make in (amsgrad, looking_ahead, rmsprop)],
)
def test_a_run_moves_from_plain_torch_to_3_ranks_and_back(ranks, optimizer, options):
    first = Loop(None, optimizer).train(3)
    weights, state = first.model.state_dict(), first.opt.state_dict()
    weights, state = ranks.run(3, go_on, optimizer, weights, state, 3, **options)[2]
    weights, _ = go_on(None, optimizer, weights, state, 6)
    assert_same_result([(None, weights, [])], first.train(6).result())


def saved_on_rank_0(ctx, optimizer, **options):
    loop, states = Loop(ctx, optimizer, **options), []
    for _ in range(3):
        if loop.rank == 0:
            states.append(
                loop.opt.full_state_dict() if ctx else copy.deepcopy(loop.opt.state_dict())
            )
        loop.train(1)
    return states


@everywhere
def test_rank_0_alone_gets_what_torch_would_have(ranks, placement):
    optimizer, options = placement
    actual = ranks.run(3, saved_on_rank_0, optimizer, **options)[0]
    for ours, theirs in zip(actual, saved_on_rank_0(None, optimizer), strict=True):
        assert ours.keys() == theirs.keys()
        assert ours["param_groups"] == theirs["param_groups"]
        torch.testing.assert_close(ours["state"], theirs["state"])


def in_bf16(ctx, make, saved=None, **options):
    model = Bag(dtype=torch.bfloat16)
    if saved:
        model.load_state_dict(saved[0])
    run = Run(ctx, model, lambda _, model: make(model.parameters()), **options)
    if saved:
        run.opt.load_state_dict(saved[1])
        run.dealt = 12
    run.train(2)
    halfway = run.outcome().weights, through_a_file(run.opt.full_state_dict())
    return halfway, (run if saved else run.train(2)).outcome().masters


@pytest.mark.parametrize("make", [torch.optim.AdamW, sw.optim.Lamb, Layerwise])
@pytest.mark.parametrize("stage", [0, 3])
def test_masters_keep_their_bits_on_another_rank_count(ranks, make, stage):
    halfway, unbroken = ranks.run(3, in_bf16, make)[0]
    assert_same_bits(ranks.run(2, in_bf16, make, halfway, stage=stage)[0][1], unbroken)


def looked_at_and_edited(ctx, **options):
    loop = Loop(ctx, "AdamW", **options).train(2)
    first, second, third, fourth = (loop.opt.state[p] for p in loop.parameters[:4])
    held = first["exp_avg"]
    first["exp_avg"].mul_(0.5)
    if loop.rank == 0:
        loop.see(held, first["exp_avg_sq"].sqrt().mean(), first["step"], held.detach().norm())
    second["exp_avg"].add_(0.01).clamp_(max=0.012)
    third["exp_avg_sq"].view(-1)[:3] = 1
    third["exp_avg_sq"].mul_(2)
    fourth["exp_avg"] = fourth["exp_avg"].sign() * 0.01
    loop.opt.state[loop.parameters[4]] = {}
    loop.train(2)
    if loop.rank == 0:
        loop.see(held, copy.deepcopy(second)["exp_avg"])
    return loop.result()


@pytest.mark.parametrize(
    "options", [{"stage": 0}, {"stage": 2}, {"stage": 3}, {"offload": "disk"}], ids=str
)
def test_a_built_in_rules_state_can_be_read_and_edited(ranks, options):
    assert_as_in_torch(ranks, looked_at_and_edited, **options)


def test_so_it_can_under_hybrid_sharding(four_ranks):
    assert_as_in_torch(four_ranks, looked_at_and_edited, size=4, shard_group_size=2)


@pytest.mark.parametrize("source", ["SGD", "lion", "wider"])
def test_the_state_of_something_else_is_refused_and_nothing_changes(source):
    makes = OPTIMIZERS | {"lion": lambda model: sw.optim.Lion(model.parameters())}
    other = Loop(None, makes.get(source, "AdamW")).train(1).opt.state_dict()
    if source == "wider":
        other["state"][1]["exp_avg"] = torch.zeros(7, 7)
    with Rank() as ctx:
        loop = Loop(ctx, "AdamW").train(1)
        message = message_of(sw.InvalidInput, loop.opt.load_state_dict, other)
        assert ("shape" if source == "wider" else "another optimizer") in message
        assert_same_result([loop.train(1).result()], Loop(None, "AdamW", size=1).train(2).result())


def test_state_for_a_weight_that_was_frozen_from_the_start_is_not_dropped():
    state = Loop(None, "AdamW").train(1).opt.state_dict()
    model = Tower(depth=2)
    model.head.bias.requires_grad_(False)
    with Rank() as ctx:
        load = Loop(ctx, "AdamW", model).opt.load_state_dict
        assert "before shard()" in message_of(sw.InvalidInput, load, state)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop])
def test_the_master_of_a_weight_that_was_frozen_from_the_start_is_not_dropped(optimizer):
    def start(ctx, is_frozen):
        model = torch.nn.Linear(3, 3).bfloat16()
        model.bias.requires_grad_(not is_frozen)
        return model, ctx.shard(model, optimizer(model.parameters(), lr=1e-3))

    with Rank() as ctx:
        trained, opt = start(ctx, is_frozen=False)
        untrained = opt.full_state_dict()
        trained(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
        opt.step()
        state, masters = opt.full_state_dict(), opt.full_parameters()
        assert not masters["bias"].equal(trained.bias.float())

        _, opt = start(ctx, is_frozen=True)
        assert "'bias'" in message_of(sw.InvalidInput, opt.load_state_dict, state)
        assert not opt.full_state_dict()["state"]
        opt.load_state_dict(untrained)

        model, opt = start(ctx, is_frozen=False)
        model.bias.requires_grad_(False)
        model.load_state_dict(trained.state_dict())
        opt.load_state_dict(state)
        assert_same_bits(opt.full_parameters(), masters)


def test_a_compressed_optimizer_takes_its_plain_state_but_gives_none():
    def make(model):
        return sw.optim.OneBitLamb(model.parameters(), betas=(0.9, 0.5), freeze_step=2)

    plain = Loop(None, make, size=1).train(3)
    with Rank() as ctx:
        loop = Loop(ctx, make, copy.deepcopy(plain.model))
        loop.opt.load_state_dict(plain.opt.state_dict())
        loop.dealt = 3
        assert_same_result([loop.train(2).result()], plain.train(2).result())
        assert "save()" in message_of(sw.InvalidInput, loop.opt.full_state_dict)


def read_then_change(ctx, optimizer, change):
    model = Tower()
    opt = ctx.shard(model, optimizer(model.parameters()))

    def step():
        model(ctx.rank).backward()
        opt.step()

    step()
    earlier, message = copy.deepcopy(opt.full_state_dict()), None
    step()
    if ctx.rank == 0:
        message = message_of(sw.InvalidInput, opt.full_state_dict)
    opt.load_state_dict(earlier) if change == "load" else opt.state.clear()
    step()
    return message


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [(torch.optim.AdamW, "load"), (torch.optim.RMSprop, "load"), (torch.optim.RMSprop, "clear")],
)
def test_a_lone_reader_is_told_if_the_others_have_changed_their_state(ranks, optimizer, change):
    assert "read it on every rank" in ranks.run(3, read_then_change, optimizer, change)[0]


def read_in_backward(ctx, alone):
    model, seen = Tower(), []
    opt = ctx.shard(model, torch.optim.AdamW(model.parameters()), bucket_size=768)
    weight = model.blocks[1].up.weight
    for step in range(2):
        if step == 1 and (ctx.rank == 0 or not alone):
            weight.register_hook(lambda _: seen.append(opt.state[weight]["exp_avg"].clone()))
        if step == 1:
            seen.append(opt.state[weight]["exp_avg"].clone())
        model(ctx.rank).backward()
        opt.step()
    return seen, opt.full_parameters()


def test_one_rank_may_read_the_state_in_a_backward_hook(ranks):
    (before, inside), weights = ranks.run(3, read_in_backward, True)[0]
    assert before.any()
    assert inside.equal(before)
    torch.testing.assert_close(weights, ranks.run(3, read_in_backward, False)[0][1])
