"""What a script does to an optimizer's state, groups and options has its effect, or raises."""

import copy
from collections import defaultdict

import pytest
import torch

import shardwise as sw
from support.checks import assert_matches, assert_same_bits, message_of
from support.models import Bag, Tower
from support.optimizers import Layerwise, Own, PlainLookahead, Simple
from support.pool import Rank
from support.training import Rule, Run

ADAMW = Own(torch.optim.AdamW, lr=0.02)
RMSPROP = Own(torch.optim.RMSprop, lr=0.01)


def inner(run):
    return getattr(run.opt, "unwrapped", None) or run.opt.inner


def clear(run):
    inner(run).state.clear()


def replace_the_table(run):
    inner(run).state = defaultdict(dict)


def remove_one(run):
    del inner(run).state[run.model.blocks[1].up.weight]


def zero_moments(run):
    for state in inner(run).state.values():
        state["exp_avg"].zero_()


def restart_the_warm_up(run):
    for state in inner(run).state.values():
        state["exp_avg"] = torch.zeros_like(state["exp_avg"])
        state["exp_avg_sq"].mul_(0.25)
        state["step"].zero_()


def assign_values(run):
    weight = run.model.embed.weight
    inner(run).state[weight]["exp_avg"] = torch.linspace(-1, 1, weight.numel()).view(weight.shape)


def move_to_the_cpu(run):
    table = inner(run).state
    for parameter, state in table.items():
        table[parameter] = {name: value.to("cpu", copy=True) for name, value in state.items()}


def load_without_state(run):
    opt = run.opt if hasattr(run.opt, "unwrapped") else run.opt.inner
    opt.load_state_dict(opt.state_dict() | {"state": {}})


def edited(ctx, edit, **options):
    run = Run(ctx, Tower(), **{"rule": ADAMW} | options).train(2)
    edit(run)
    return run.train(2).outcome()


EDITS = [
    clear,
    replace_the_table,
    remove_one,
    zero_moments,
    restart_the_warm_up,
    assign_values,
    move_to_the_cpu,
    load_without_state,
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_built_in_rules_state_acts_as_in_torch(ranks, edit, tmp_path):
    assert_matches(ranks, 3, edited, edit, stage=EDITS.index(edit) % 4)
    assert_matches(ranks, 1, edited, edit, offload="disk", offload_dir=tmp_path)


def edited_on_one_rank(ctx, edit):
    run = Run(ctx, Tower(), ADAMW).train(2)
    if ctx.rank == 1:
        edit(run)
    count = run.backward()
    message = message_of(sw.InvalidInput, run.opt.step, micro_batches=count)
    if ctx.rank != 1:
        edit(run)
    run.opt.step(micro_batches=count)
    return run.train().outcome(message)


@pytest.mark.parametrize("edit", [clear, zero_moments])
def test_an_edit_of_the_state_on_one_rank_is_refused_until_all_have_made_it(ranks, edit):
    expected = assert_matches(ranks, 2, edited, edit)
    for outcome in ranks.run(2, edited_on_one_rank, edit):
        assert "optimizer state" in outcome.notes
        assert_same_bits(outcome.masters, expected[0].masters)


def halved_twice(ctx):
    run = Run(ctx, Tower(), ADAMW, stage=0).train(2)
    for _ in range(2):
        for state in inner(run).state.values():
            state["exp_avg"].mul_(0.5)
        if ctx.rank == 0:
            inner(run).state_dict()
    return run.train().outcome()


def test_ranks_may_pass_the_same_edits_on_at_different_times(ranks):
    assert_matches(ranks, 2, halved_twice)


def edited_in_the_closure(optimizer, model):
    def closure():
        model(0).backward()
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.state.pop(model.embed.weight, None)

    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(closure)
    return dict(model.named_parameters())


def test_an_edit_inside_the_closure_counts_for_that_step():
    plain, model = Tower(), Tower()
    with Rank() as ctx:
        actual = edited_in_the_closure(ctx.shard(model, ADAMW(None, model)), model)
    torch.testing.assert_close(actual, edited_in_the_closure(ADAMW(None, plain), plain))


def test_a_copy_of_the_original_optimizer_cannot_start_anew():
    with Rank() as ctx:
        run = Run(ctx, Tower(), ADAMW).train()
        model, optimizer = copy.deepcopy((run.model.head, run.opt.unwrapped))
        assert "without its values" in message_of(sw.InvalidInput, ctx.shard, model, optimizer)


def test_the_state_shows_steps_and_shapes_and_refuses_another_shape():
    with Rank() as ctx:
        run = Run(ctx, Tower(), ADAMW).train()
        state = run.opt.state[run.model.embed.weight]
        run.train(2)
        assert (state["step"], state["exp_avg"].shape) == (3, run.model.embed.weight.shape)
        state["exp_avg"] = torch.zeros(3)
        assert "shape [29, 24]" in message_of(sw.InvalidInput, run.train)


def test_a_compressed_optimizers_state_cannot_be_edited():
    with Rank() as ctx:
        run = Run(ctx, Bag(), Rule("OneBitAdam")).train()
        run.opt.state.clear()
        assert "compressed" in message_of(sw.InvalidInput, run.train)
        assert len(run.opt.state) == 4


def all_but_the_head(model):
    return [p for p in model.parameters() if p is not model.head.bias]


def append(run):
    run.opt.param_groups[0]["params"].append(run.model.head.bias)


def remove(run):
    del run.opt.param_groups[0]["params"][1]


def members_changed(ctx, edit, make, on):
    run = Run(ctx, Tower(), Own(make, all_but_the_head, lr=0.01))
    if ctx.rank in on:
        edit(run)
    return run.outcome(message_of(sw.InvalidInput, run.train))


@pytest.mark.parametrize(
    ("edit", "make", "on", "words"),
    [
        (append, torch.optim.AdamW, [0, 1], "add_param_group"),
        (remove, torch.optim.AdamW, [0, 1], "requires_grad_"),
        (append, torch.optim.RMSprop, [0, 1], "add_param_group"),
        (remove, torch.optim.RMSprop, [1], "list of 18 parameters in group 0"),
    ],
)
def test_a_change_of_a_groups_parameters_is_refused(ranks, edit, make, on, words):
    for outcome in ranks.run(2, members_changed, edit, make, on):
        assert words in outcome.notes
        assert_same_bits(outcome.weights, outcome.start)


def test_a_users_optimizer_stops_training_a_parameter_that_all_ranks_remove(ranks):
    assert_matches(ranks, 3, edited, remove, rule=RMSPROP)


def looking_ahead(params, k=6):
    return PlainLookahead(Simple(params), k=k)


DIFFERING = {
    "weight_decay": lambda rank: Own(torch.optim.RMSprop, weight_decay=0.1 * rank),
    "betas": lambda rank: Own(torch.optim.Adamax, betas=(0.9, 0.99 - 0.1 * rank)),
    "lr": lambda rank: Own(torch.optim.RMSprop, lr=torch.tensor(0.01 + rank)),
    "centered": lambda rank: Own(torch.optim.RMSprop, centered=rank == 1),
    "k": lambda rank: Own(looking_ahead, k=2 + rank),
}


def shard_differently(ctx, name):
    return message_of(sw.InvalidInput, Run, ctx, Tower(), DIFFERING[name](ctx.rank))


@pytest.mark.parametrize("name", DIFFERING)
def test_shard_refuses_ranks_that_give_a_users_optimizer_different_options(ranks, name):
    for message in ranks.run(2, shard_differently, name):
        assert f"{name}=" in message


def set_later(ctx, late_rank):
    run = Run(ctx, Tower(), Own(Layerwise)).train()
    count = run.backward()
    if ctx.rank != late_rank:
        run.opt.param_groups[0]["boost"] = 2
    if late_rank is not None and ctx.size > 1:
        assert "boost=2 in group 0" in message_of(sw.InvalidInput, run.opt.step)
        run.opt.param_groups[0]["boost"] = 2
    run.opt.step(micro_batches=count)
    run.opt.zero_grad()
    return run.train().outcome()


def test_an_option_that_one_rank_missed_is_refused_until_it_is_set(ranks):
    assert_matches(ranks, 3, set_later, late_rank=1)
