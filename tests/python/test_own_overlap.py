"""A custom optimizer's gradients and weights travel beside its work, and no bit changes."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._base import torch_compat
from shardwise._distributed.transport import Transport
from support.checks import assert_close, assert_same_bits, message_of, reference
from support.models import Bag, Tower
from support.optimizers import Averaging, Clipping, Layerwise, Own, Rebinding, Sam, Simple
from support.reference import PLAIN
from support.training import Outcome, Run, train, weights_of

# The first two travel from and to where they lie, and the others through buffers.
SHAPES = ((400, 500), (300, 500), (5,), (300,), (20, 7), (0,))
OVERLAP = {"overlap_step": True, "shared_memory": False}

pytestmark = pytest.mark.usefixtures("nothing_compiled")


def three_kinds(optim, model):
    return [Layerwise(model.p[:1]), optim.AdamW(model.p[1:3]), Rebinding(model.p[3:])]


@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [
        (Own(torch.optim.NAdam, foreach=True), torch.float32, {"stage": 1}),
        (Own(Layerwise), torch.bfloat16, {"shared_memory": True}),
        (Own(Rebinding), torch.float32, {"offload": "disk"}),
        (Own(Clipping), torch.float16, {"stage": 0}),
        (three_kinds, torch.bfloat16, {}),
    ],
    ids=["foreach", "shared-memory", "disk", "replicated", "list"],
)
def test_it_changes_no_bit(ranks, tmp_path, rule, dtype, options):
    model, common = Bag(SHAPES, dtype), {"steps": 3, "window": 3, "bucket_size": 300_000}
    options = OVERLAP | options | ({"offload_dir": tmp_path} if "offload" in options else {})
    [alone] = ranks.run(1, train, model, rule, **common)
    for outcome in ranks.run(3, train, model, rule, **common, **options):
        assert_same_bits(outcome.weights, alone.weights)
        assert_same_bits(outcome.masters, alone.masters)


def use_closures_and_methods(ctx, rule):
    model = Tower()
    start, optimizer = weights_of(model), rule(ctx.optim, model)
    opt = optimizer if ctx is PLAIN else ctx.shard(model, optimizer, **OVERLAP)
    for _ in range(3):
        model(0).backward()
        opt.step(*[lambda: model(1).backward()] * (rule.make is Sam))
        opt.zero_grad()
        getattr(opt, "swap", list)()
    return Outcome(start, weights_of(model), weights_of(model), None)


@pytest.mark.parametrize("rule", [Own(Sam), Own(Averaging)], ids=repr)
def test_closures_and_methods_match_torch(ranks, rule):
    outcomes = ranks.run(2, use_closures_and_methods, rule)
    assert_close(outcomes, reference(use_closures_and_methods, rule))


class Counting(Simple):
    """Notes how many of its gradients are still on their way when it has used one."""

    def direction(self, p, state, group):
        direction = 2 * p.grad
        state["waiting"] = sum(type(q.grad) is not torch.Tensor for _, q in self.stepped())
        return direction


def count_what_is_in_flight(ctx):
    run = Run(ctx, Bag([(30, 30)] * 6), Own(Counting), **OVERLAP).train(2)
    weights = sum(type(p) is not nn.Parameter for p in run.model.p)
    return [state["waiting"] for state in run.opt.state.values()], weights


def test_gradients_and_weights_are_waited_for_at_their_first_use(ranks):
    assert ranks.run(2, count_what_is_in_flight) == [([2, 1, 0], 6)] * 2


class Unseen(Simple):
    """Reads gradients by what is no operator, as an extension does."""

    def direction(self, p, state, group):
        with torch_compat.no_subclass_hooks():
            return p.grad.clone()


def train_and_describe(ctx, rule):
    run = Run(ctx, Bag(), rule, **OVERLAP).train(3)
    return run.outcome(getattr(run.opt, "describe", str)())


def test_an_optimizer_whose_reads_are_not_seen_waits_for_all_gradients(ranks):
    outcomes = ranks.run(2, train_and_describe, Own(Unseen))
    assert "waits for all its gradients" in outcomes[0].notes
    assert_close(outcomes, reference(train_and_describe, Own(Unseen)))


class UnseenLater(Unseen):
    def direction(self, p, state, group):
        return super().direction(p, state, group) if state["step"] > 4 else p.grad


def test_auto_guards_no_gradient(ranks):
    job, options = (train, Bag(), Own(UnseenLater), 6), OVERLAP | {"overlap_step": "auto"}
    assert_close(ranks.run(2, *job, **options), reference(*job))


def fail_and_load(ctx, folder):
    run = Run(ctx, Bag(SHAPES), Own(Layerwise), bucket_size=300_000, **OVERLAP).train(2, 2)
    run.opt.save(folder, run.dealt)
    with mock.patch.object(Layerwise, "direction", side_effect=[ValueError("no step")]):
        assert "no step" in message_of(sw.Error, run.train, 1, 2)
    run.dealt = run.opt.load(folder)
    return run.train(1, 2).outcome()


def test_a_step_that_fails_leaves_nothing_in_flight(ranks, tmp_path):
    expected = reference(train, Bag(SHAPES), Own(Layerwise), steps=3, window=2)
    assert_close(ranks.run(2, fail_and_load, tmp_path), expected)


def count_broadcasts(ctx):
    run = Run(ctx, Bag([(300, 300)] + [(30,)] * 40), Own(Layerwise), shared_memory=False).train(
        1, 2
    )
    with mock.patch.object(Transport, "broadcast", autospec=True) as broadcast:
        broadcast.side_effect = lambda self, *args: self._host.broadcast(*args)
        run.train(1, 2)
    return broadcast.call_count


def test_an_owners_small_weights_share_a_message(ranks):
    assert ranks.run(2, count_broadcasts) == [3, 3]
