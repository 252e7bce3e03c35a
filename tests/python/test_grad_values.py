"""`p.grad` is what DDP would hold: scripts read it, clip it, unscale it and edit it."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

import shardwise as sw
from support.checks import assert_matches, assert_same_bits, message_of
from support.loops import PLACEMENTS, Loop, assert_as_in_torch, label
from support.models import Bag, Branching, randn
from support.pool import Rank
from support.training import Run

everywhere = pytest.mark.parametrize("placement", PLACEMENTS, ids=label)


def clip(loop):
    loop.see(clip_grad_norm_(loop.parameters, 0.2))


def clip_one_by_one(loop):
    loop.see(clip_grad_norm_(loop.parameters, 0.2, foreach=False))


def clip_in_two_parts(loop):
    loop.see(clip_grad_norm_(loop.parameters[:3], 0.05), clip_grad_norm_(loop.parameters[3:], 0.1))


def clip_by_other_orders(loop):
    for order in (0.5, 1, 2.7, 3, math.inf):
        limit = 0.9 * get_total_norm([p.grad for p in loop.parameters], order)
        loop.see(clip_grad_norm_(loop.parameters, limit, order))


def clip_values(loop):
    clip_grad_value_(loop.parameters, 0.01)


def clip_values_then_norm(loop):
    for p in loop.parameters:
        p.grad.mul_(-2)
    clip_grad_value_(loop.parameters, 0.02, foreach=False)
    clip(loop)
    loop.parameters[1].grad.clamp_(min=0.001)
    loop.see(loop.parameters[1].grad)


def log_norms_on_rank_0(loop):
    for p in loop.parameters if loop.rank == 0 else ():
        loop.see(p.grad.norm(), p.grad.detach().norm(1), p.grad.data.norm(math.inf))
        loop.see(torch.linalg.vector_norm(p.grad, keepdim=True))


def log_on_rank_0_around_a_clip(loop):
    log_values_on_rank_0(loop)
    clip_grad_norm_(loop.parameters, 0.2)
    log_norms_on_rank_0(loop)
    clip_grad_value_(loop.parameters, 0.005)
    log_values_on_rank_0(loop)


def log_values_on_rank_0(loop):
    for p in loop.parameters[:5] if loop.rank == 0 else ():
        loop.see(p.grad.abs().mean(), p.grad.norm(dim=0), p.grad.numpy(), p.grad.tolist())
        loop.see(copy.deepcopy(p.grad), p.grad.double().float())


def mask(loop):
    for i, p in enumerate(loop.parameters):
        p.grad.mul_(randn(p.shape, i) > 0)


def edit_in_many_ways(loop):
    embed, first, second, third, fourth, fifth, *_ = loop.parameters
    embed.grad[:5] = 0
    flat = third.grad.view(-1)
    first.grad += 0.01
    second.grad.data.add_(randn(second.shape, 1), alpha=0.01)
    fourth.grad = fourth.grad.sign() * 0.01
    fifth.grad.data = fifth.grad.data * 2
    flat[::2] = 0
    clip(loop)
    loop.see(flat)
    flat[1] = 0.5


def average_by_hand(loop):
    for p in loop.parameters[:3] if loop.ctx else ():
        dist.all_reduce(p.grad, group=loop.ctx.group)
        p.grad /= loop.size


USES = [
    clip,
    clip_one_by_one,
    clip_in_two_parts,
    clip_by_other_orders,
    clip_values,
    clip_values_then_norm,
    log_norms_on_rank_0,
    log_on_rank_0_around_a_clip,
    mask,
    edit_in_many_ways,
    average_by_hand,
]


def before_each_step(ctx, use, optimizer, **options):
    return Loop(ctx, optimizer, **options).train(before_step=use).result()


@everywhere
@pytest.mark.parametrize("use", USES)
def test_a_use_before_the_step_acts_as_in_torch(ranks, use, placement):
    optimizer, options = placement
    assert_as_in_torch(ranks, before_each_step, use, optimizer, **options)


@pytest.mark.parametrize("use", USES)
def test_it_does_on_one_rank(ranks, use):
    assert_as_in_torch(ranks, before_each_step, use, "SGD", size=1)


def between_passes(ctx, use, unsynced, **options):
    loop = Loop(ctx, **options)
    for _ in range(2):
        with loop.no_sync() if unsynced else torch.enable_grad():
            loop.backward()
        use(loop)
        loop.train(1, before_step=clip)
    return loop.result()


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("unsynced", [False, True])
@pytest.mark.parametrize("use", [clip, clip_values, mask])
def test_a_use_between_passes_acts_on_the_sum_so_far(ranks, use, unsynced, stage):
    assert_as_in_torch(ranks, between_passes, use, unsynced, stage=stage)


@pytest.mark.parametrize("use", USES)
def test_hybrid_sharding_adds_up_the_replicas_first(four_ranks, use):
    options = {"size": 4, "shard_group_size": 2}
    assert_as_in_torch(four_ranks, before_each_step, use, "SGD", **options)
    if "rank_0" not in use.__name__:
        assert_as_in_torch(four_ranks, between_passes, use, False, **options)


def log_after_each_pass(ctx, **options):
    loop = Loop(ctx, **options)
    for _ in range(2):
        loop.backward()
        log_norms_on_rank_0(loop)
        loop.train(1)
    return loop.result()


@pytest.mark.parametrize("stage", range(4))
def test_ranks_that_have_gone_on_to_their_next_pass_serve_a_read(ranks, stage):
    assert_as_in_torch(ranks, log_after_each_pass, stage=stage)


def uneven_accumulation(ctx, use, **options):
    loop = Loop(ctx, **options)
    for step in range(2):
        for rank in [loop.rank] if ctx else range(loop.size):
            for turn in range(rank + 1):
                with loop.no_sync() if turn < rank else torch.enable_grad():
                    loss = loop.model(100 * step + 10 * rank + turn)
                    (loss if ctx else loss / loop.size).backward()
        if ctx:
            dist.barrier(ctx.group)
        use(loop)
        loop.opt.step()
        loop.opt.zero_grad()
    return loop.result()


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("use", [clip, clip_values])
def test_ranks_may_run_unequally_many_passes_under_no_sync(ranks, use, stage):
    assert_as_in_torch(ranks, uneven_accumulation, use, stage=stage)


def log_after_the_step(ctx, optimizer, **options):
    def log(loop):
        log_norms_on_rank_0(loop)
        log_values_on_rank_0(loop)

    return Loop(ctx, optimizer, **options).train(before_step=clip_quietly, after_step=log).result()


def clip_quietly(loop):
    clip_grad_norm_(loop.parameters, 0.2)


@everywhere
def test_it_can_be_read_after_the_step_on_one_rank(ranks, placement):
    optimizer, options = placement
    assert_as_in_torch(ranks, log_after_the_step, optimizer, **options)


def log_before_a_barrier(ctx, **options):
    def log(loop):
        loop.see(*(p.grad.norm() for p in loop.parameters if loop.rank == 0))
        if ctx:
            dist.barrier(ctx.group)

    return Loop(ctx, **options).train(after_step=log).result()


def test_norms_after_the_step_need_no_other_rank(ranks):
    assert_as_in_torch(ranks, log_before_a_barrier)


def written_without_clearing(ctx, **options):
    loop = Loop(ctx, model=Bag(), **options)
    loop.backward()
    for step in range(4):
        loop.opt.step()
        for p, values in zip(
            loop.parameters, loop.model.gradients(step // 2).values(), strict=True
        ):
            p.grad.copy_(values)
    return loop.result()


def test_what_is_written_into_it_after_the_step_is_the_next_gradient(ranks):
    assert_as_in_torch(ranks, written_without_clearing)


def test_after_the_step_it_is_what_the_step_used():
    with Rank() as ctx:
        run = Run(ctx, Bag(), clip_norm=0.1, loss_scale=64)
        count = run.backward()
        held = run.model.p[0].grad
        torch.testing.assert_close(held.double(), count * run.model.exact_mean(count)["p.0"])
        run.opt.step(micro_batches=count)
        grads = [held, *(p.grad for p in run.model.p[1:])]
        assert get_total_norm(grads).item() == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize("read", [torch.norm, torch.sum])
def test_a_gradient_that_is_gone_never_passes_for_zero(read):
    with Rank() as ctx:
        run = Run(ctx)
        run.backward()
        held = run.model.first.weight.grad
        run.opt.step()
        run.opt.full_gradients()
        assert "clone()" in message_of(sw.InvalidInput, read, held)
        run.opt.zero_grad()
        run.backward()
        assert "clone()" in message_of(sw.InvalidInput, read, held)
        run.opt.close()
        assert "clone()" in message_of(sw.InvalidInput, read, held)


def with_grad_scaler(ctx, optimizer, unscales, **options):
    loop = Loop(ctx, optimizer, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, growth_interval=2)
    for step in range(6):
        overflows = step == 2 and (loop.rank == 1 or not ctx)
        loop.backward(lambda loss, by=math.inf if overflows else 1: scaler.scale(loss * by))
        if unscales:
            scaler.unscale_(loop.opt)
            loop.see(clip_grad_norm_(loop.parameters, 0.2).nan_to_num(0, posinf=0))
        scaler.step(loop.opt)
        scaler.update()
        loop.opt.zero_grad()
        loop.see(scaler.get_scale())
    return loop.result()


@everywhere
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_and_scales_as_in_torch(ranks, unscales, placement):
    optimizer, options = placement
    assert_as_in_torch(ranks, with_grad_scaler, optimizer, unscales, **options)


def test_clipping_an_infinite_gradient_does_not_hide_it():
    with Rank() as ctx:
        run = Run(ctx, Bag())
        run.model.loss_for({"p.0": math.inf, "p.1": 1.0}).backward()
        assert clip_grad_norm_(run.model.parameters(), 1.0).isinf()
        run.opt.step()
        assert run.opt.last_step.skipped


def clamped_overflow(ctx, **options):
    run = Run(ctx, Bag(), loss_scale=sw.DynamicLossScale(initial=1024), **options)
    skipped = []
    for slope in (math.inf if ctx.rank == 1 else 1.0, 1.0):
        run.opt.scale(run.model.loss_for({"p.0": slope, "p.1": 1.0})).backward()
        clip_grad_value_(run.model.parameters(), 100.0)
        run.opt.step()
        run.opt.zero_grad()
        skipped.append(run.opt.last_step.skipped)
    return skipped


def test_without_a_loss_scale_a_clamp_makes_an_infinite_gradient_finite_as_in_torch():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    with Rank() as ctx:
        opt = ctx.shard(model, torch.optim.SGD(model.parameters(), lr=1))
        model(torch.tensor([math.inf, 0.25])).sum().backward()
        clip_grad_value_(model.parameters(), 0.5)
        opt.step()
        assert model.weight.tolist() == [[-0.5, -0.25]]


def test_a_clamp_does_not_hide_an_overflow_from_the_loss_scale(ranks, stage):
    assert ranks.run(3, clamped_overflow, stage=stage) == [[True, False]] * 3


def with_kept_gradients(ctx, assigns):
    run, kept = Run(ctx, Bag()), None
    for _ in range(3):
        (run.model(0) / 2).backward()
        if assigns or kept is None:
            kept = [p.grad for p in run.model.parameters()]
        if assigns:
            kept[0].data = torch.ones(kept[0].shape)
        torch._foreach_mul_(kept, 0.1)
        run.opt.step()
        run.opt.zero_grad(set_to_none=False)
    return run.outcome()


@pytest.mark.parametrize("assigns", [False, True])
def test_edits_of_a_gradient_that_the_script_has_kept_count(ranks, assigns):
    assert_matches(ranks, 3, with_kept_gradients, assigns)


def with_own_signs(ctx):
    run = Run(ctx, Bag())
    run.backward()
    run.model.p[0].grad.mul_(torch.full(run.model.p[0].shape, (-1.0) ** ctx.rank))
    return message_of(sw.InvalidInput, run.opt.step)


def test_edits_that_differ_only_in_their_signs_are_refused(ranks):
    assert all("edited them differently" in text for text in ranks.run(2, with_own_signs))


def lone_read_under_no_sync(ctx):
    run, message = Run(ctx, Bag(), stage=1), None
    with run.opt.no_sync():
        run.model(ctx.rank).backward()
    if ctx.rank == 0:
        message = message_of(sw.InvalidInput, run.model.p[0].grad.norm)
    run.train()
    return message


def test_a_lone_read_does_not_pass_later_gradients_off_as_earlier_ones(ranks):
    assert "on every rank" in ranks.run(2, lone_read_under_no_sync)[0]


def keep_only(keep, p):
    p.grad.mul_(keep)


def with_hooks(ctx, optimizer, **options):
    loop = Loop(ctx, optimizer, **options)
    for i, p in enumerate(loop.parameters):
        keep = randn(p.shape, i) > 0
        p.register_hook(lambda gradient: 2 * gradient)
        p.register_post_accumulate_grad_hook(partial(keep_only, keep))
    return loop.train().result()


@everywhere
def test_hooks_that_are_added_after_shard_edit_the_gradient(ranks, placement):
    optimizer, options = placement
    assert_as_in_torch(ranks, with_hooks, optimizer, **options)


def test_a_hook_is_told_that_it_sees_one_pass_and_cannot_read_other_gradients():
    with Rank() as ctx:
        run = Run(ctx)
        first, second = run.model.first.weight, run.model.second.weight
        first.register_post_accumulate_grad_hook(lambda _: None)
        with pytest.warns(RuntimeWarning, match="this backward pass alone"):
            run.backward(2)
        run.opt.zero_grad()
        first.register_post_accumulate_grad_hook(lambda _: second.grad.norm())
        assert "during a backward pass" in message_of(sw.InvalidInput, run.backward, 1)


def decay_by_hand(loop):
    loop.see([p.grad is None for p in loop.parameters])
    for p in loop.parameters:
        if p.grad is not None:
            p.grad.add_(0.01)


def with_a_rare_branch(ctx, optimizer, set_to_none, **options):
    loop = Loop(ctx, optimizer, Branching(used_in={4}), **options)
    for _ in range(4):
        loop.backward()
        decay_by_hand(loop)
        loop.opt.step()
        loop.model.zero_grad(set_to_none)
    return loop.result()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("optimizer", ["SGD", "custom"])
def test_a_parameter_that_no_rank_used_has_no_gradient(ranks, optimizer, set_to_none, stage):
    assert_as_in_torch(ranks, with_a_rare_branch, optimizer, set_to_none, stage=stage)


def masked_in_bf16(ctx):
    run = Run(ctx, Bag(dtype=torch.bfloat16))
    count = run.backward()
    with pytest.warns(RuntimeWarning, match="slow") as notices:
        for p in run.model.p:
            p.grad[:2] = 0
    assert len(notices) == 1
    assert run.model.p[0].grad.norm().dtype == torch.float32
    return run.opt.full_gradients(micro_batches=count)


def test_an_edit_of_a_16_bit_gradient_leaves_the_rest_in_fp32(ranks):
    expected = Bag(dtype=torch.bfloat16).exact_mean(6)
    for gradients in ranks.run(3, masked_in_bf16):
        for name, gradient in gradients.items():
            expected[name][:2] = 0
            torch.testing.assert_close(gradient.double(), expected[name], rtol=1e-6, atol=1e-8)


def test_norms_of_every_kind_of_order():
    with Rank() as ctx:
        run = Run(ctx, Bag())
        run.backward(1)
        for name, expected in run.model.gradients(0).items():
            for order in (-math.inf, -1.5, 0, 0.3, 1, 2, 4, 7.25, math.inf):
                actual = torch.linalg.vector_norm(run.model.get_parameter(name).grad, order)
                exact = torch.linalg.vector_norm(expected.double(), order)
                assert actual.item() == pytest.approx(exact.item(), rel=1e-5), order


def traffic(ctx, use):
    loop = Loop(ctx, model=Bag(shapes=[(300, 300)] * 4), bucket_size=None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return loop.train(2, before_step=use).opt.last_step.bytes_sent


def log_every_norm(loop):
    loop.see(*(p.grad.norm() for p in loop.parameters))


@pytest.mark.parametrize("use", [clip, log_every_norm, clip_values])
def test_norms_and_clamps_gather_nothing(ranks, use):
    plain, with_use = (ranks.run(3, traffic, u)[0] for u in (None, use))
    assert 0 <= with_use - plain < 500


def clip_with(ctx, stage):
    run = Run(ctx, Bag(), stage=stage)
    for _ in range(3):
        count = run.backward()
        clip_grad_norm_(run.model.parameters(), 1.0)
        run.opt.step(micro_batches=count)
        run.opt.zero_grad()
    return run.outcome().masters


def test_a_clip_has_the_same_bits_at_every_stage(ranks):
    expected = ranks.run(3, clip_with, 0)[0]
    for stage in (1, 2, 3):
        assert_same_bits(ranks.run(3, clip_with, stage)[0], expected)


def edit_on_one_rank(ctx, use):
    loop = Loop(ctx)
    loop.backward()
    if ctx.rank == 1:
        use(loop)
    return message_of(sw.InvalidInput, loop.opt.step), loop.result()


@pytest.mark.parametrize("use", [clip, clip_values, mask])
def test_an_edit_on_one_rank_only_is_an_error_on_all(ranks, use):
    for message, (start, weights, _) in ranks.run(3, edit_on_one_rank, use):
        assert "alike on every rank" in message
        assert_same_bits(weights, start)


def test_a_gradient_that_was_read_cannot_be_assigned_under_a_loss_scale():
    with Rank() as ctx:
        run = Run(ctx, loss_scale=64)
        run.backward()
        run.model.first.weight.grad = run.model.first.weight.grad * 2
        assert "loss scale" in message_of(sw.InvalidInput, run.opt.step)


def compressed(ctx, shard_group_size):
    model = Bag()
    optimizer = sw.optim.OneBitAdam(model.parameters(), freeze_step=2)
    ctx.shard(model, optimizer, shard_group_size=shard_group_size)
    model(ctx.rank).backward()
    try:
        return model.p[0].grad.norm().item()
    except sw.InvalidInput as refusal:
        return str(refusal)


def test_a_compressed_optimizer_has_a_mean_gradient_only_with_one_worker(ranks):
    expected = Bag().exact_mean(3)["p.0"].norm().item()
    assert ranks.run(3, compressed, 3) == pytest.approx([expected] * 3, rel=1e-6)
    assert all("clip_norm=" in message for message in ranks.run(3, compressed, 1))


@pytest.mark.parametrize("optimizer", ["AdamW", "custom"])
def test_the_plain_optimizer_cannot_step_by_itself(optimizer):
    with Rank() as ctx:
        loop = Loop(ctx, optimizer)
        loop.backward()
        assert "what shard() returned" in message_of(sw.InvalidInput, loop.plain.step)


def without_gradient_after_no_sync(ctx, stage):
    run = Run(ctx, Branching(used_in=()), stage=stage)
    with run.opt.no_sync():
        run.backward()
    run.backward()
    return [name for name, p in run.model.named_parameters() if p.grad is None]


def test_an_unused_parameter_has_no_gradient_after_a_pass_under_no_sync(ranks, stage):
    expected = ["extra.weight", "extra.bias"]
    assert ranks.run(3, without_gradient_after_no_sync, stage) == [expected] * 3
