"""Reading, editing, filling and saving weights that are sharded."""

import copy
import gc

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import (
    FREED,
    TOLERANCE,
    assert_in_step,
    assert_matches,
    assert_same_bits,
    distance,
    message_of,
)
from support.models import Block, Tower, fill
from support.optimizers import Layerwise, Own, Prepared
from support.pool import Rank
from support.reference import PLAIN
from support.training import ADAMW, LAMB, Rule, Run, train, weights_of

OWN = Own(Layerwise, lr=0.02)


def test_a_released_weight_still_describes_itself():
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        weight = model.blocks[0].up.weight
        assert isinstance(weight, nn.Parameter)
        assert (weight.shape, weight.dtype, weight.numel()) == ((48, 24), torch.float32, 48 * 24)
        assert "[48, 24]" in repr(weight)
        assert model.to("cpu").float().blocks[0].up.weight is weight


def test_autograd_takes_released_weights_as_inputs():
    plain = Tower()
    expected = torch.autograd.grad(plain(0), list(plain.parameters()))
    with Rank() as ctx:
        model = Run(ctx, Tower(), stage=3).model
        actual = torch.autograd.grad(model(0), list(model.parameters()))
    assert_same_bits(dict(enumerate(actual)), dict(enumerate(expected)))


def test_a_view_that_outlives_the_forward_raises():
    with Rank() as ctx:
        model, views = Run(ctx, Tower(), stage=3).model, []
        model.blocks[0].up.register_forward_hook(lambda m, *_: views.append(m.weight.t()))
        model(0).backward()
        assert FREED in message_of(RuntimeError, views[0].sum)


def edit(ctx, rule, dtype, **options):
    run = Run(ctx, Tower().to(dtype), rule, **options).train(2)
    model = run.model
    with run.opt.gathered(model.blocks[1]), torch.no_grad():
        if ctx.rank == 0:
            model.blocks[1].up.weight[3].zero_()
        with run.opt.gathered([model.embed.weight, model.blocks[1].norm.bias]):
            model.embed.weight.data = model.embed.weight.data * 0.5
        model.blocks[1].down.bias.data.add_(0.25)
    with run.opt.gathered():
        state, array = model.state_dict(), model.head.bias.detach().float().numpy()
    run.train(2)
    return run.outcome((state, array.sum()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", [LAMB, OWN], ids=["Lamb", "own"])
def test_edits_in_gathered_are_kept_and_copies_outlive_it(ranks, rule, dtype):
    [expected] = ranks.run(1, edit, rule, dtype, stage=0)
    outcomes = ranks.run(3, edit, rule, dtype, stage=3)
    assert_in_step(outcomes)
    assert_same_bits(outcomes[0].masters, expected.masters)
    state, _ = outcomes[2].notes
    assert not state["blocks.1.up.weight"][3].any()
    assert state["blocks.1.up.weight"][4].all()


def penalised(ctx, **options):
    run = Run(ctx, Tower(), Rule("SGD", lr=0.1), **options)
    for _ in range(2):
        batches = run.deal(3)
        for batch in batches:
            with run.opt.gathered(run.model.blocks[0]):
                (run.model(batch) + run.model.blocks[0].up.weight.square().sum()).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


def test_a_penalty_inside_gathered(ranks):
    assert_matches(ranks, 3, penalised, stage=3)


def misuse_gathered(ctx):
    run = Run(ctx, Tower(), ADAMW, stage=3)

    def look(module):
        with run.opt.gathered(module):
            pass

    messages = [message_of(sw.InvalidInput, look, run.model.blocks[ctx.rank])]
    messages.append(message_of(sw.InvalidInput, look, "blocks"))
    with run.opt.gathered():
        messages.append(message_of(sw.InvalidInput, run.opt.step))
    return run.train(4).outcome(messages)


def test_misuse_of_gathered_is_refused_and_changes_nothing(ranks):
    outcomes = ranks.run(2, misuse_gathered)
    different, not_a_module, step = outcomes[1].notes
    assert "'blocks.0'" in different
    assert "'blocks.1'" in different
    assert "parameters or modules" in not_a_module
    assert "inside gathered()" in step
    assert_same_bits(outcomes[0].masters, ranks.run(1, train, Tower(), ADAMW)[0].masters)


def close_and_go_on(ctx, **options):
    run = Run(ctx, Tower(), ADAMW, **options).train(2)
    run.opt.close()
    assert type(run.model.embed.weight) is nn.Parameter
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in run.model.modules())
    return train(ctx, run.model, ADAMW, **options)


def test_close_gives_the_model_its_weights_back(ranks):
    [expected] = ranks.run(1, close_and_go_on, stage=0)
    assert_same_bits(ranks.run(3, close_and_go_on, stage=3)[2].weights, expected.weights)


def drop_and_shard_again(ctx, stage):
    model = Tower()
    for number, next_stage in enumerate((3, stage)):
        optimizer = ctx.optim.SGD(model.parameters(), lr=0.1)
        if ctx is not PLAIN:
            options = {"stage": next_stage, "group": ctx.group, "timeout": 30, "verbose": False}
            optimizer = sw.shard(model, optimizer, **options)
            assert "close()" in message_of(sw.InvalidInput, ctx.shard, model, sw.optim.SGD)
        # Part of a cycle, as it is with a scheduler.
        optimizer.itself = optimizer
        model(number).backward()
        optimizer.step()
        optimizer.zero_grad()
        if number == 0:
            del optimizer
    if ctx is not PLAIN:
        optimizer.close()
    return weights_of(model)


@pytest.mark.parametrize("stage", [2, 3])
def test_shard_takes_over_the_weights_of_an_optimizer_that_was_dropped(ranks, stage):
    expected = drop_and_shard_again(PLAIN, stage)
    for weights in ranks.run(3, drop_and_shard_again, stage):
        assert distance(weights, expected, weights_of(Tower())) < TOLERANCE


def test_a_model_still_runs_once_its_optimizer_is_dropped():
    model = Tower()
    sw.shard(model, sw.optim.AdamW, stage=3, verbose=False)
    gc.collect()
    assert model(0).item() == Tower()(0).item()
    assert_same_bits(weights_of(model), weights_of(Tower()))
    sw.shard(model, sw.optim.SGD, verbose=False).close()
    assert_same_bits(weights_of(model), weights_of(Tower()))


def test_weights_that_were_not_kept_say_so():
    model = Tower()
    sw.shard(model, sw.optim.AdamW, stage=3, verbose=False).close(keep_weights=False)
    assert "were freed" in message_of(sw.InvalidInput, model, 0)
    assert "were freed" in message_of(sw.InvalidInput, sw.shard, model, sw.optim.AdamW)


def test_a_copy_made_in_gathered_is_a_plain_model():
    with Rank() as ctx:
        run = Run(ctx, Tower(), stage=3)
        with run.opt.gathered():
            twin = copy.deepcopy(run.model)
        run.train()
        assert twin(0).item() == Tower()(0).item()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stage": 2, "units": [Block]}, "units are for stage 3"),
        ({"stage": 3, "units": [nn.Conv2d]}, "no such module"),
        ({"stage": 3, "units": [nn.ModuleList]}, "no forward"),
        ({"stage": 3, "units": "Block"}, "module classes"),
        ({"stage": 3, "init_fn": print}, "meta device"),
        ({"stage": 3, "clip_norm": -1}, "clip_norm"),
    ],
    ids=str,
)
def test_bad_options_leave_the_model_whole(options, words):
    model = Tower()
    assert words in message_of(sw.InvalidInput, Run, Rank(), model, **options)
    assert_same_bits(weights_of(model), weights_of(Tower()))


def initialise(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter, std=0.2)
    if isinstance(module, Tower):
        module.noise.uniform_()


def tower(device):
    model = Tower()
    model.register_buffer("noise", torch.zeros(3))
    model.blocks[0].requires_grad_(False)
    if device == "meta":
        model.to(device)
        model.head.weight = model.embed.weight
    return model


def from_meta(ctx, rule, device, **options):
    model = tower(device)
    torch.manual_seed(ctx.rank)
    if device == "cpu":
        model.apply(initialise)
    run = Run(ctx, model, rule, init_fn=initialise if device == "meta" else None, **options)
    return run.train(2).outcome(model.noise.tolist())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "own"])
def test_init_fn_gives_what_apply_gives_on_rank_0(ranks, rule, stage):
    [expected] = ranks.run(1, from_meta, rule, "cpu", stage=0)
    for outcome in ranks.run(3, from_meta, rule, "meta", stage=stage):
        assert_same_bits(outcome.masters, expected.masters)
        assert outcome.notes == expected.notes


def test_init_fn_never_has_two_blocks_in_memory():
    model, counts = tower("meta"), []

    def counting(module):
        initialise(module)
        counts.append(sum(type(block.up.weight) is nn.Parameter for block in model.blocks))

    with Rank() as ctx:
        Run(ctx, model, stage=3, init_fn=counting)
    assert max(counts) == 1


def forgetful(module):
    if not isinstance(module, nn.LayerNorm):
        initialise(module)


def bad_init(ctx, stage):
    def failing(module):
        assert ctx.rank != 1 or not isinstance(module, Block), "no luck"
        initialise(module)

    return [
        message_of(sw.InvalidInput, Run, ctx, tower("meta"), stage=stage, init_fn=init_fn)
        for init_fn in (forgetful, failing)
    ]


@pytest.mark.parametrize("stage", [2, 3])
def test_an_init_fn_that_fails_does_so_on_all_ranks(ranks, stage):
    for forgot, failed in ranks.run(3, bad_init, stage):
        assert "left 'blocks.0.norm.weight' without values" in forgot
        assert "no luck" in failed


def second_try(ctx, stage):
    model = tower("meta")
    for mistake in ({"clip_norm": -1}, {"init_fn": forgetful}):
        message_of(sw.InvalidInput, Run, ctx, model, stage=stage, **mistake)
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    torch.manual_seed(ctx.rank)
    return Run(ctx, model, ADAMW, stage=stage, init_fn=initialise).train(2).outcome()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_meta_model_that_was_refused_does_not_pass_for_filled(ranks, stage):
    [expected] = ranks.run(1, from_meta, ADAMW, "cpu", stage=0)
    for outcome in ranks.run(2, second_try, stage):
        assert_same_bits(outcome.masters, expected.masters)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("closes", [False, True])
def test_a_meta_model_that_was_never_loaded_does_not_become_zeros(stage, closes):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
    optimizer = sw.shard(model, sw.optim.SGD, stage=stage, verbose=False)
    if closes:
        optimizer.close()
    del optimizer
    optimizer = sw.shard(model, sw.optim.SGD, stage=stage, verbose=False)
    assert "no values yet" in message_of(sw.InvalidInput, model, torch.ones(2))
    optimizer.close()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_meta_model_and_its_hooks_outlast_an_interrupted_init_fn(stage):
    def interrupted(_module):
        raise KeyboardInterrupt

    with torch.device("meta"):
        model, seen = nn.Linear(2, 1, bias=False), []
    model.weight.register_hook(lambda gradient: seen.append(gradient.tolist()))
    model.weight.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    with pytest.raises(KeyboardInterrupt):
        sw.shard(model, sw.optim.SGD, stage=stage, init_fn=interrupted)
    optimizer = sw.shard(model, sw.optim.SGD, stage=stage, init_fn=nn.Linear.reset_parameters)
    model(torch.ones(2)).backward()
    assert seen == [[[1, 1]], "accumulated"]
    assert "held by shardwise" in repr(model.weight.grad)
    optimizer.close()


class HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum() / 2

    @staticmethod
    def backward(ctx, _loss):
        return ctx.saved_tensors[0].detach()


def test_a_gradient_may_be_the_weight_itself():
    class Penalty(nn.Linear):
        def forward(self):
            return HalfSquare.apply(self.weight)

    model = Penalty(512, 512)
    before = model.weight.detach().clone()
    optimizer = sw.shard(model, sw.optim.SGD(model.parameters(), lr=0.5), stage=3, verbose=False)
    model().backward()
    optimizer.step()
    optimizer.close()
    assert model.weight.equal(before / 2)


def test_what_cannot_start_on_the_meta_device_is_refused():
    model = tower("meta")
    assert "makes its state" in message_of(
        sw.InvalidInput, Run, Rank(), model, Own(Prepared), stage=3, init_fn=initialise
    )
    model.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    assert "'mask'" in message_of(sw.InvalidInput, Run, Rank(), model, stage=3)


def session(ctx, rule, dtype, load=None, save=None, steps=2, device="cpu", **options):
    model = tower(device).to(dtype)
    if load and device == "cpu":
        fill(model, seed=5)
    run = Run(ctx, model, rule, clip_norm=0.1, **options)
    if device == "meta":
        assert "opt.load()" in message_of(sw.InvalidInput, model, 0)
        assert "opt.load()" in message_of(sw.InvalidInput, run.opt.step)
    if load:
        run.dealt = run.opt.load(load)
    for _ in range(steps):
        model.blocks[0].up.requires_grad_(run.dealt > 0)
        run.train()
    if save:
        run.opt.save(save, run.dealt)
    return run.outcome()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", [LAMB, OWN], ids=["Lamb", "own"])
def test_checkpoints_move_between_stages_and_fill_a_meta_model(ranks, tmp_path, rule, dtype):
    [unbroken] = ranks.run(1, session, rule, dtype, steps=8, stage=0)
    ranks.run(2, session, rule, dtype, save=tmp_path, stage=3)
    ranks.run(3, session, rule, dtype, tmp_path, tmp_path, stage=1, device="meta")
    ranks.run(3, session, rule, dtype, tmp_path, tmp_path, stage=3, device="meta")
    [resumed] = ranks.run(1, session, rule, dtype, tmp_path, stage=3)
    assert_same_bits(resumed.masters, unbroken.masters)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_meta_model_runs_once_the_user_has_filled_all_of_it(stage):
    with Rank() as ctx:
        run = Run(ctx, tower("meta"), stage=stage)
        with run.opt.gathered():
            run.model.blocks.load_state_dict(tower("cpu").blocks.state_dict())
        assert "no values yet" in message_of(sw.InvalidInput, run.model, 0)
        with run.opt.gathered():
            run.model.load_state_dict(tower("cpu").state_dict())
        assert run.model(0).item() == tower("cpu")(0).item()


def state_dict_round_trip(ctx, rule):
    run = Run(ctx, Tower().bfloat16(), rule, stage=3).train(2)
    with run.opt.gathered():
        weights = copy.deepcopy(run.model.state_dict())
    state, dealt = copy.deepcopy(run.opt.state_dict()), run.dealt
    expected = run.train(2).outcome()
    with run.opt.gathered():
        run.model.load_state_dict(weights)
    run.opt.load_state_dict(state)
    run.dealt = dealt
    assert_same_bits(run.train(2).outcome().masters, expected.masters)


@pytest.mark.parametrize("rule", [ADAMW, OWN], ids=["AdamW", "own"])
def test_state_dict_round_trip(ranks, rule):
    ranks.run(3, state_dict_round_trip, rule)
