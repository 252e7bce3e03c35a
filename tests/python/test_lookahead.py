"""RAdam, Ralamb, RangerLars and Lookahead, against torch and the published formulas."""

import copy
from functools import partial

import pytest
import timm.optim
import torch

import shardwise as sw
from benchmarks.plain_rangerlars import PlainRangerLars
from support.checks import TOLERANCE, assert_close, assert_same_bits, distance, reference
from support.models import Bag, Branching
from support.optimizers import Layerwise, Own, PlainLookahead, PlainRalamb
from support.pool import Rank
from support.training import WINDOW, Run, train, weights_of

STEPS = 13  # RAdam adapts from the sixth, and Lookahead first pulls back in the twelfth.
DECAYED = {"lr": 0.2, "betas": (0.8, 0.99), "weight_decay": 0.1}


class Around:
    """`wrap(inner(params, **options), **outer)`, which pickles."""

    def __init__(self, wrap, inner, options, **outer):
        self.wrap, self.inner, self.options, self.outer = wrap, inner, options, outer

    def __call__(self, params):
        return self.wrap(self.inner(params, **self.options), **self.outer)


def both(ours, plain, **options):
    return Own(ours, **options), Own(plain, **options)


def around(ours, plain, options, **outer):
    return (
        Own(Around(sw.optim.Lookahead, ours, options, **outer)),
        Own(Around(PlainLookahead, plain, options, **outer)),
    )


PLAIN_RANGER = Around(PlainLookahead, PlainRalamb, DECAYED)
FUSED = {
    "radam": both(sw.optim.RAdam, torch.optim.RAdam, **DECAYED),
    "radam-decoupled": both(
        sw.optim.RAdam, torch.optim.RAdam, **DECAYED, decoupled_weight_decay=True, maximize=True
    ),
    "ralamb": both(sw.optim.Ralamb, PlainRalamb, **DECAYED),
    "rangerlars": (Own(sw.optim.RangerLars, **DECAYED), Own(PLAIN_RANGER)),
    "around-ours": around(sw.optim.Adam, torch.optim.Adam, {"lr": 0.02}, alpha=0.8, k=3),
    "around-lamb": around(
        sw.optim.Lamb, partial(timm.optim.Lamb, max_grad_norm=None), DECAYED | {"lr": 0.02}, k=3
    ),
    "around-torch": around(torch.optim.SGD, torch.optim.SGD, {"lr": 1, "momentum": 0.9}, k=2),
}
CUSTOM = {
    "around-own": around(Layerwise, Layerwise, {}, k=3),
    "around-rangerlars": around(
        Around(sw.optim.Lookahead, sw.optim.Ralamb, DECAYED), PLAIN_RANGER, {}, k=4
    ),
}
EVERY = pytest.mark.parametrize(("ours", "plain"), (FUSED | CUSTOM).values(), ids=FUSED | CUSTOM)


def bag(dtype=torch.float32):
    """The first tensor's norm is above Ralamb's limit of 10."""
    return Bag([(70, 61), (5,), (300,)], dtype)


def step_alone(model, optimizer, steps):
    for step in steps:
        (sum(model(step * WINDOW + batch) for batch in range(WINDOW)) / WINDOW).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


@EVERY
def test_alone_and_resumed_from_a_state_dict(ours, plain):
    model = bag()
    first = ours(None, model)
    step_alone(model, first, range(8))
    second = ours(None, model)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    expected = reference(train, bag(), plain, STEPS)
    weights = step_alone(model, second, range(8, STEPS))
    assert distance(weights, expected.masters, expected.start) < TOLERANCE


@EVERY
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sharded(ranks, ours, plain, dtype):
    outcomes = ranks.run(3, train, bag(dtype), ours, STEPS, window=3)
    assert_close(outcomes, reference(train, bag(dtype), plain, STEPS, window=3))


def shard_midway(ctx, rule):
    model = bag()
    start, optimizer = weights_of(model), rule(None, model)
    step_alone(model, optimizer, range(8))
    run = Run(ctx, model, lambda optim, model: optimizer)
    run.start, run.dealt = start, 8 * WINDOW
    return run.train(STEPS - 8).outcome()


@EVERY
def test_existing_state_survives_shard(ranks, ours, plain):
    assert_close(ranks.run(2, shard_midway, ours), reference(train, bag(), plain, STEPS))


@pytest.mark.parametrize("name", ["around-ours", "around-own"])
def test_a_tensor_without_a_gradient_misses_the_synchronisation(ranks, name):
    ours, plain = (FUSED | CUSTOM)[name]
    model = Branching(used_in=[0, 3, 6, 11, 16])  # In steps 1, 2, 4, 6 and 9; not in 3.
    expected = reference(train, model, plain, 9, window=2)
    assert_close(ranks.run(2, train, model, ours, 9, window=2), expected)


@pytest.mark.parametrize("name", ["radam", "ralamb", "rangerlars"])
def test_same_bits_on_any_ranks_and_stage(ranks, name):
    arguments = (train, bag(torch.bfloat16), FUSED[name][0], STEPS, 3)
    (expected,) = ranks.run(1, *arguments, stage=0, clip_norm=0.5)
    for n, stage, bucket_size in [(2, 1, 300), (3, 2, 2000)]:
        outcomes = ranks.run(n, *arguments, stage=stage, bucket_size=bucket_size, clip_norm=0.5)
        assert_same_bits(outcomes[-1].masters, expected.masters)


@pytest.mark.parametrize("name", FUSED | CUSTOM)
def test_built_in_rules_are_fused(name):
    with Rank() as ctx:
        plan = Run(ctx, bag(), (FUSED | CUSTOM)[name][0]).opt.describe()
    assert ("run by its own code" in plan) == (name in CUSTOM)


@pytest.mark.parametrize(
    "options", [{"alpha": 1.5}, {"alpha": -0.1}, {"k": 0}, {"k": 2.5}], ids=str
)
def test_bad_settings_are_named(options):
    (name,) = options
    with pytest.raises(sw.InvalidInput, match=name):
        sw.optim.Lookahead(Layerwise(bag().parameters()), **options)
    with pytest.raises(sw.InvalidInput, match=name):
        sw.optim.RangerLars(bag().parameters(), **options)


def test_lookahead_goes_inside_shard():
    with Rank() as ctx, pytest.raises(sw.InvalidInput, match="then shard"):
        sw.optim.Lookahead(ctx.shard(bag(), Layerwise))


def test_the_benchmark_compares_like_with_like():
    ours, plain = (Own(kind) for kind in (sw.optim.RangerLars, PlainRangerLars))
    # Small weights, or their rounding would be large beside steps at the default rate.
    models = [bag(), bag()]
    for parameter in (p for model in models for p in model.parameters()):
        parameter.data /= 1000
    start = weights_of(models[0])
    first, second = (
        step_alone(model, rule(None, model), range(STEPS))
        for model, rule in zip(models, (ours, plain), strict=True)
    )
    assert distance(first, second, start) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_slow_weights_of_16_bit_weights_are_fp32_even_after_a_load(dtype):
    weight = torch.nn.Parameter(torch.ones(4, dtype=dtype))
    pull = torch.tensor([0.0, 0.125, 0.25, 0.5])

    def make():
        return sw.optim.Lookahead(torch.optim.SGD([weight], lr=1), alpha=2**-12, k=1)

    opt, slow = make(), None
    for step in range(40):
        if step == 20:
            saved, opt = copy.deepcopy(opt.state_dict()), make()
            opt.load_state_dict(saved)
        fast = (weight.detach() - pull.to(dtype)).double()
        slow = fast if slow is None else slow + 2**-12 * (fast - slow)
        weight.grad = pull.to(dtype)
        opt.step()
    torch.testing.assert_close(opt.state[weight]["lookahead_slow"], slow.float())
    assert slow[3] < 0.5 - 0.004
