"""From a backward pass until it is cleared, a gradient fares as it does in torch."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import assert_matches, assert_same_bits, distance, message_of, reference
from support.models import Bag, Branching, Net, Tower, fill, randn
from support.optimizers import Own, Simple
from support.pool import Pool, Rank
from support.reference import PLAIN
from support.training import ADAMW, SGD, Run, weights_of

ALL_STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])


class WithMethods(Simple):
    def train(self):
        """A schedule-free optimizer's does nothing if it is training already."""

    def double_the_first(self):
        for _, p in self.stepped():
            if p is self.param_groups[0]["params"][0]:
                p.grad.data.mul_(2)

    def drop_the_first(self):
        self.param_groups[0]["params"][0].grad = None


class Lora(nn.Module):
    """In the first step, the gradient of `a` is all zeros. On 2 ranks, one owns nothing else."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(randn((4, 16), 0)), nn.Parameter(torch.zeros(16, 4))

    def forward(self, batch):
        x = randn((8, 16), batch)
        return (x @ self.a.T @ self.b.T - x).square().mean()


def call_between(ctx, model, method, **options):
    run = Run(ctx, model, Own(WithMethods), **options)
    for _ in range(3):
        count = run.backward()
        getattr(run.opt.inner if ctx is PLAIN else run.opt, method)()
        count += run.backward()
        run.opt.step(micro_batches=count)
        run.opt.zero_grad()
    return run.outcome()


@ALL_STAGES
def test_a_method_does_not_take_gradients_of_zero_for_cleared_ones(ranks, stage):
    assert_matches(ranks, 2, call_between, Lora(), "train", stage=stage)


@ALL_STAGES
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("method", ["double_the_first", "drop_the_first"])
def test_what_a_method_does_to_a_gradient_is_kept(ranks, n, method, stage):
    assert_matches(ranks, n, call_between, Tower(), method, stage=stage)


def test_what_a_method_does_to_a_gradient_is_kept_under_hybrid_sharding(four_ranks):
    assert_matches(four_ranks, 4, call_between, Tower(), "double_the_first", shard_group_size=2)


def look_then_step(ctx, stage):
    run = Run(ctx, Tower(), stage=stage)
    for _ in range(2):
        run.backward(1)
        run.opt.full_gradients()
        run.opt.step()
        run.opt.zero_grad()
    return run.outcome()


@ALL_STAGES
def test_one_rank_can_look_at_a_lone_gradient(ranks, stage):
    assert_matches(ranks, 1, look_then_step, stage)


def zero_then_skip(ctx, first, second, stage):
    run = Run(ctx, Branching(used_in=[1]), ADAMW, stage=stage, **units_for(stage))
    for _ in range(3):
        run.opt.step(micro_batches=run.backward())
        for target, set_to_none in (first, second):
            getattr(run, target).zero_grad(set_to_none=set_to_none)
    return run.outcome()


def units_for(stage):
    return {"units": [nn.Embedding]} if stage == 3 else {}


ZEROINGS = [("model", False), ("opt", False), ("model", True), ("opt", True)]


@pytest.mark.parametrize("second", ZEROINGS, ids=str)
@pytest.mark.parametrize("first", ZEROINGS, ids=str)
def test_a_skipped_layer_decays_if_its_gradient_was_only_zeroed(ranks, first, second):
    assert_matches(ranks, 3, zero_then_skip, first, second, ZEROINGS.index(first))


def test_after_a_step_a_gradient_is_not_taken_for_none_and_the_model_can_move():
    with Rank() as ctx:
        run = Run(ctx, Branching(used_in=[]))
        run.opt.step(micro_batches=run.backward())
        assert run.model.extra.weight.grad is None
        assert run.model.first.weight.grad.norm() > 0
        trained = weights_of(run.model)
        run.model.cpu().double().share_memory()
        assert run.model.first.weight.grad.dtype == torch.float64
        assert_same_bits(weights_of(run.model.float()), trained)


def add_to_zeros(ctx):
    run = Run(ctx, Bag())
    for _ in range(3):
        batches = run.deal()
        for batch in batches:
            for name, gradient in run.model.gradients(batch).items():
                p = run.model.get_parameter(name)
                p.grad = gradient if p.grad is None else p.grad.add_(gradient)
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad(set_to_none=False)
        assert not run.model.p[0].grad.any()
    return run.outcome()


def test_a_zeroed_gradient_can_be_read_and_added_to(ranks):
    assert_matches(ranks, 2, add_to_zeros)


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = fill(nn.Conv2d(8, 8, 3)).to(memory_format=torch.channels_last)

    def forward(self, batch):
        return self.conv(randn((2, 8, 4, 4), batch)).square().mean()


def freeze_before_the_step(ctx, rule, stage):
    run = Run(ctx, Convolving(), rule, stage=stage)
    count = run.backward()
    run.model.conv.weight.requires_grad_(False)
    run.opt.step(micro_batches=count)
    return run.outcome()


@ALL_STAGES
@pytest.mark.parametrize("rule", [SGD, Own(Simple)], ids=repr)
def test_a_strided_weight_that_is_frozen_after_backward_is_still_stepped(ranks, rule, stage):
    assert_matches(ranks, 2, freeze_before_the_step, rule, stage)


class Recomputing(Net):
    """From micro-batch 7 on, the second of three ranks uses `extra`, and `first` twice."""

    def __init__(self):
        super().__init__()
        self.extra = fill(nn.Linear(self.width, self.width), seed=7)

    def body(self, x, batch):
        more = [self.extra, self.first] if batch >= 7 and batch % 3 == 1 else []
        for layer in (self.first, *more, self.second):
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return x


def log_the_loss(ctx, stage):
    run = Run(ctx, Recomputing(), stage=stage, **units_for(stage), timeout=10)
    for _ in range(3):
        count = run.backward()
        if ctx.size > 1:
            dist.all_reduce(torch.ones(1), group=ctx.group)
        run.opt.step(micro_batches=count)
        run.opt.zero_grad()
    return run.outcome()


@ALL_STAGES
def test_a_collective_can_follow_a_pass_in_which_one_rank_sent_late_gradients(ranks, stage):
    assert_matches(ranks, 3, log_the_loss, stage)


def two_models(ctx, reentrant=False):
    backbone, head = fill(nn.Linear(8, 8)).half(), fill(nn.Linear(8, 1))
    scale = {"loss_scale": 64}
    first = ctx.shard(backbone, torch.optim.SGD(backbone.parameters(), lr=0.1), **scale)
    second = ctx.shard(head, torch.optim.SGD(head.parameters(), lr=0.1))

    def loss():
        features = backbone(randn((4, 8), 0).half()).float()
        return (
            checkpoint(head, features, use_reentrant=True) if reentrant else head(features)
        ).sum()

    return head, first, second, loss


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_gradient_that_carries_another_optimizers_loss_scale_is_refused(reentrant):
    with Rank() as ctx:
        head, first, second, loss = two_models(ctx, reentrant)
        start = weights_of(head)
        first.scale(loss()).backward()
        assert "loss scale of 64" in message_of(sw.InvalidInput, second.step)
        assert_same_bits(weights_of(head), start)


def alternate(ctx, set_to_none):
    """As a GAN does: the head's share of the backbone's loss is thrown away."""
    head, first, second, loss = two_models(ctx)
    start, features = weights_of(head), randn((4, 8), 1)
    first.scale(loss()).backward()
    head.zero_grad(set_to_none)
    backbone = first.param_groups[0]["params"][0]
    (first.scale(backbone.float().sum()) + head(features).sum()).backward()
    second.step()
    return start, weights_of(head)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_another_optimizers_loss_scale_is_harmless_where_it_is_cleared_or_apart(set_to_none):
    with Rank() as ctx:
        start, end = alternate(ctx, set_to_none)
    assert distance(end, reference(alternate, set_to_none)[1], start) < 1e-6


def shard_two_models(ctx):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ctx.shard(Net(), sw.optim.SGD)
        ctx.shard(Net(), sw.optim.SGD)
    return [str(warning.message) for warning in caught]


def on_two_groups(ctx):
    pair = dist.new_group([0, 1])
    ctx.shard(Net(), sw.optim.SGD)
    if ctx.rank < 2:
        with pytest.warns(RuntimeWarning, match="equally many backward passes"):
            ctx.shard(Net(), sw.optim.SGD, group=pair)


def test_a_second_sharded_optimizer_warns_only_if_it_has_other_ranks():
    with Pool(3) as ranks:  # A trainer of another test may have left its optimizer open.
        assert ranks.run(2, shard_two_models) == [[], []]
        ranks.run(3, on_two_groups)


@pytest.mark.parametrize("convert", [lambda m: m.to("meta"), lambda m: m.to_empty(device="cpu")])
def test_a_model_can_be_put_away_after_its_last_step(convert):
    with Rank() as ctx:
        run = Run(ctx, Net(), SGD)
        run.opt.step(micro_batches=run.backward())
        for parameter in convert(run.model).parameters():
            assert parameter.grad.device == parameter.device


def converted_and_back(ctx):
    run = Run(ctx, Net(), SGD)
    for _ in range(3):
        run.opt.step(micro_batches=run.backward())
        run.model.double()
        run.model.zero_grad()
        run.model.float()
    return run.outcome()


def test_a_model_converted_and_back_between_steps_trains_on(ranks):
    assert_matches(ranks, 2, converted_and_back)


class Reporting(Simple):
    def largest_gradient(self):
        return max(p.grad.abs().max().item() for _, p in self.stepped())

    def flip_the_first(self):
        gradient = self.param_groups[0]["params"][0].grad
        if gradient is not None:
            gradient.data.copy_(gradient.flip(0))


def test_a_method_that_reads_a_consumed_gradient_warns_and_training_goes_on():
    with Rank() as ctx:
        run = Run(ctx, Net(), Own(Reporting))
        run.opt.step(micro_batches=run.backward())
        with pytest.warns(RuntimeWarning, match="consumes gradients"):
            assert run.opt.largest_gradient() == 0
        assert run.train().opt.last_step.grad_norm > 0


def flipped_between(ctx):
    run = Run(ctx, Net(), Own(Reporting))
    count = run.backward()
    getattr(run.opt, "inner", run.opt).flip_the_first()
    run.opt.step(micro_batches=count)
    return run.outcome()


def test_a_method_may_reorder_a_gradients_elements(ranks):
    assert_matches(ranks, 2, flipped_between)
