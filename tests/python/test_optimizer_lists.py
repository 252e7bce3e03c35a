"""A list of optimizers acts as one, and each does what it does alone."""

import copy
import io

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import shardwise as sw
from shardwise.cli import main
from support.checks import assert_same_bits, message_of
from support.loops import Loop, assert_as_in_torch, assert_same_result
from support.models import Bag, Tower
from support.optimizers import Averaging, Clipping, Layerwise, Sam, Shampoo
from support.pool import Rank


def matrices(model):
    return [p for p in model.blocks.parameters() if p.dim() == 2]


def vectors(model):
    return [p for p in model.blocks.parameters() if p.dim() == 1]


def rest(model):
    return [model.embed.weight, model.head.bias]


def adamw(params):
    return torch.optim.AdamW(params, lr=0.02, eps=1e-3)


def two_built_in(model):
    groups = [{"params": vectors(model), "weight_decay": 0}, {"params": rest(model)}]
    return [torch.optim.SGD(matrices(model), lr=0.3, momentum=0.9), adamw(groups)]


def custom_and_built_in(model):
    return [Shampoo(matrices(model), lr=0.1), adamw(vectors(model) + rest(model))]


def built_in_between_custom(model):
    return [Clipping(rest(model)), adamw(vectors(model)), Averaging(matrices(model), lr=0.05)]


LISTS = [two_built_in, custom_and_built_in, built_in_between_custom]
each_list = pytest.mark.parametrize("make", LISTS)


def scheduled(ctx, make, clips_in_step=False, **options):
    loop = Loop(ctx, make, **options, **({"clip_norm": 0.2} if clips_in_step else {}))
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 - 0.2 * number)
        for number, optimizer in enumerate(loop.plain)
    ]

    def clip(loop):
        if not (ctx and clips_in_step):
            clip_grad_norm_(loop.parameters, 0.2)

    def schedule(loop):
        for scheduler in schedulers:
            scheduler.step()
        loop.see([group["lr"] for group in loop.opt.param_groups])

    return loop.train(4, before_step=clip, after_step=schedule).result()


@each_list
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("clips_in_step", [False, True])
def test_one_clip_and_each_ones_scheduler(ranks, make, stage, clips_in_step):
    assert_as_in_torch(ranks, scheduled, make, clips_in_step, stage=stage)


@pytest.mark.parametrize(("make", "offload"), [(two_built_in, "disk"), (LISTS[2], "cpu")])
def test_with_offload(ranks, make, offload):
    assert_as_in_torch(ranks, scheduled, make, offload=offload)


@each_list
def test_with_hybrid_sharding(four_ranks, make):
    assert_as_in_torch(four_ranks, scheduled, make, size=4, shard_group_size=2)


def test_muon_and_adamw_under_one_clip(ranks):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    # Muon rounds to bf16, so it gets gradients that are summed exactly.
    assert_as_in_torch(ranks, with_muon, size=2, stage=3)


def with_muon(ctx, **options):
    def make(model):
        return [torch.optim.Muon([model.p[0], model.p[3]], lr=0.02), adamw(list(model.p[1:3]))]

    loop = Loop(ctx, make, Bag(), **options)
    return loop.train(
        before_step=lambda loop: loop.see(clip_grad_norm_(loop.parameters, 9))
    ).result()


def resumed(ctx, make, route, folder, **options):
    loop = Loop(ctx, make, **options).train(2)
    if not ctx:
        return loop.train(2).result()
    with loop.opt.gathered():
        weights = copy.deepcopy(loop.model.state_dict())
    saved = {
        "checkpoint": lambda: loop.opt.save(folder),
        "state_dict": loop.opt.state_dict,
        "full_state_dict": loop.opt.full_state_dict,
        "each one's": lambda: [optimizer.state_dict() for optimizer in loop.plain],
    }[route]()
    torch.save(saved, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    loop.opt.close()

    model = Tower(depth=2, seed=1)
    if route != "checkpoint":
        model.load_state_dict(weights)
    if route in ("checkpoint", "full_state_dict"):
        options["stage"] = 3 - options["stage"]
    later = Loop(ctx, make, model, **options)
    later.start, later.dealt = loop.start, loop.dealt
    if route == "checkpoint":
        later.opt.load(folder)
    elif route == "each one's":
        for optimizer, own in zip(later.plain, saved, strict=True):
            optimizer.load_state_dict(own)
    else:
        later.opt.load_state_dict(saved)
    return later.train(2).result()


@each_list
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("route", ["checkpoint", "state_dict", "full_state_dict", "each one's"])
def test_a_run_resumes(ranks, make, route, stage, tmp_path):
    assert_as_in_torch(ranks, resumed, make, route, tmp_path, stage=stage)


def in_half(ctx, dtype, load=None, save=None, steps=2, **options):
    def make(model):
        return [Layerwise(model.p[:2].parameters()), sw.optim.AdamW(model.p[2:].parameters())]

    loop = Loop(ctx, make, Bag(dtype=dtype), **options)
    for step in range(loop.opt.load(load) if load else 0, steps):
        for batch in range(6 * step + ctx.rank, 6 * step + 6, ctx.size):
            loop.opt.scale(loop.model(batch)).backward()
        loop.opt.step(micro_batches=6 // ctx.size)
    if save:
        loop.opt.save(save, steps)
    return loop.opt.full_parameters()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_and_the_loss_scale_move_to_another_rank_count(ranks, dtype, tmp_path, capsys):
    ranks.run(3, in_half, dtype, save=tmp_path / "run", stage=3)
    unbroken = ranks.run(1, in_half, dtype, steps=4)[0]
    assert_same_bits(ranks.run(2, in_half, dtype, load=tmp_path / "run", steps=4)[0], unbroken)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--optimizer"]) != 0
    assert "full_state_dict()" in capsys.readouterr().err


def from_plain(ctx, make, saved, weights, **options):
    model = Tower(depth=2)
    model.load_state_dict(weights)
    loop = Loop(ctx, make, model, **options)
    loop.opt.load_state_dict(saved)
    loop.dealt = 6
    return loop.train(2).result()


@each_list
def test_a_list_of_the_plain_optimizers_dicts_loads(ranks, make):
    plain = Loop(None, make).train(2)
    saved = [optimizer.state_dict() for optimizer in plain.plain]
    results = ranks.run(3, from_plain, make, saved, plain.model.state_dict())
    assert_same_result(results, plain.train(2).result())


def changed(ctx, **options):
    def make(model):
        return [Averaging(matrices(model), lr=0.05), adamw(vectors(model))]

    loop = Loop(ctx, make, **options).train(2)
    (loop.opt if ctx else loop.plain[1]).add_param_group({"params": rest(loop.model), "lr": 0.01})
    loop.model.zero_grad()
    (loop.opt if ctx else loop.plain[0]).swap()
    first = vectors(loop.model)[0]
    state = (loop.opt if ctx else loop.plain[1]).state
    loop.see(state[first]["exp_avg"], state[first]["step"])
    del state[first]
    return loop.train(2).result()


@pytest.mark.parametrize("stage", [1, 3])
def test_new_groups_methods_and_state_reach_the_right_optimizer(ranks, stage):
    assert_as_in_torch(ranks, changed, stage=stage)


def test_each_optimizer_has_state_for_its_own_parameters_only():
    model = Bag(shapes=[(1000, 100), (128,)] * 3)
    with Rank() as ctx:
        optimizers = [sw.optim.SGD(model.p[::2]), sw.optim.AdamW(model.p[1::2])]
        opt = ctx.shard(model, optimizers)
        assert opt.memory.state == 3 * 128 * 8
        assert "optimizer 1: Adam" in opt.describe()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: [adamw(p[:2]), adamw(p[1:])], "in group 0 and again in group 1"),
        (lambda p: [adamw(p[:2]), sw.optim.OneBitAdam(p[2:])], "compressed optimizer cannot be"),
        (lambda p: [adamw(p), None], "cannot hold a NoneType"),
        (lambda p: [], "a list of them"),
    ],
)
def test_a_bad_list_is_refused(make, cause):
    with Rank() as ctx:
        assert cause in message_of(sw.InvalidInput, ctx.shard, Bag(), make)


def test_bad_use_names_the_optimizer():
    with Rank() as ctx:
        model = Bag()
        opt = ctx.shard(model, lambda p: [Sam(p[:2]), adamw(p[2:])])
        assert "Sam evaluates" in message_of(sw.InvalidInput, opt.step, lambda: model(0).backward())
        opt.param_groups[1]["lr"] = -1
        assert "optimizer 1 of the list" in message_of(sw.InvalidInput, opt.step)
