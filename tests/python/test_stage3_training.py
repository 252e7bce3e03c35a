"""Sharded weights give the bits of whole ones."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import assert_in_step, assert_matches, assert_same_bits
from support.models import Bag, Block, Branching, Tower, fill, randn
from support.optimizers import Clipping, Layerwise, Noisy, Own, PlainLookahead, Shampoo
from support.reference import PLAIN
from support.training import ADAMW, EVERY_RULE, LAMB, SGD, Rule, Run, train, weights_of


def assert_stage_0s_bits(ranks, n, scenario, *args, **options):
    plain = {key: value for key, value in options.items() if key != "units"}
    [expected] = ranks.run(1, scenario, *args, stage=0, **plain)
    outcomes = ranks.run(n, scenario, *args, stage=3, **options)
    assert_in_step(outcomes)
    assert_same_bits(outcomes[0].masters, expected.masters)
    return outcomes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "rule", [*EVERY_RULE, Rule("RangerLars", lr=0.05, k=2)], ids=lambda rule: rule.name
)
def test_stage_0s_bits(ranks, rule, dtype):
    for n in (1, 2, 3):
        assert_stage_0s_bits(ranks, n, train, Tower().to(dtype), rule, steps=3, clip_norm=0.05)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_the_gradient_has_its_true_size(ranks, n):
    assert_matches(ranks, n, train, Tower(), Rule("SGD", lr=0.1), stage=3)


def test_mixed_dtypes_empty_and_tiny_tensors(ranks):
    dtypes = [torch.float16, torch.float32, torch.bfloat16, torch.float32]
    assert_matches(ranks, 3, train, Bag([(37, 19), (0, 8), (1,), (7,)], dtypes), LAMB, stage=3)


@pytest.mark.parametrize("window", [1, 2, 4, 5])
def test_ranks_that_have_finished_serve_the_others(ranks, window):
    assert_stage_0s_bits(ranks, 3, train, Tower(), ADAMW, window=window)


def test_ranks_may_differ_inside_a_unit(ranks):
    assert_stage_0s_bits(ranks, 3, train, Branching(used_in=[1, 2, 3, 5, 13]), ADAMW)


@pytest.mark.parametrize("reduce", ["ordered", "native"])
@pytest.mark.parametrize("rule", [LAMB, Own(Layerwise)], ids=repr)
def test_hybrid_sharding(four_ranks, rule, reduce):
    options = {"stage": 3, "shard_group_size": 2, "reduce": reduce}
    assert_matches(four_ranks, 4, train, Tower(), rule, clip_norm=0.1, **options)


@pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"])
def test_compressed_rules_give_stage_2s_weights(four_ranks, name):
    freeze = {"var_freeze_step" if name == "ZeroOneAdam" else "freeze_step": 3}
    rule, options = Rule(name, lr=1e-3, **freeze), {"steps": 7, "shard_group_size": 2}
    expected, actual = (
        four_ranks.run(4, train, Tower(), rule, stage=stage, **options)[0] for stage in (2, 3)
    )
    assert_same_bits(actual.masters, expected.masters)


def in_lookahead(params):
    return PlainLookahead(Layerwise(params, lr=0.02), k=2)


@pytest.mark.parametrize(
    "rule",
    [Own(Layerwise, lr=0.02), Own(Shampoo), Own(Clipping, lr=0.5), Own(in_lookahead)],
    ids=repr,
)
def test_a_users_optimizer(ranks, rule):
    for n in (1, 2, 3):
        assert_matches(ranks, n, train, Tower(), rule, stage=3)
    model = Bag(dtype=[torch.bfloat16, torch.float32, torch.float16, torch.bfloat16])
    assert_matches(ranks, 3, train, model, rule, stage=3)


def with_own_seeds(ctx, **options):
    torch.manual_seed(ctx.rank)
    return train(ctx, Tower(), Own(Noisy), **options)


def test_an_optimizer_that_draws_random_numbers_follows_rank_0(ranks):
    assert_stage_0s_bits(ranks, 3, with_own_seeds)


class Recomputed(Tower):
    def __init__(self, spans, reentrant):
        super().__init__()
        self.spans, self.reentrant = spans, reentrant

    def body(self, x, batch):
        for span in self.spans:
            x = checkpoint(self.through, x, span, use_reentrant=self.reentrant)
        return x

    def through(self, x, span):
        for index in span:
            x = self.blocks[index](x)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spans", [[[0], [1], [2]], [[0, 1], [2]], [[0], [1], [0], [2]]], ids=str)
def test_activation_checkpointing(ranks, spans, reentrant):
    model = Recomputed(spans, reentrant)
    assert_matches(ranks, 3, train, model, Rule("SGD", lr=0.1), stage=3, window=5)


class Awkward(Tower):
    """Each part does something to its weights or its output that gathering could trip over."""

    class Positions(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.table = nn.Parameter(torch.empty(20, width))

        def forward(self, length):
            return {"rows": self.table[:length]}

    def __init__(self):
        super().__init__()
        self.positions = self.Positions(self.width)
        self.attention = nn.MultiheadAttention(self.width, 2)
        self.viewed = nn.Sequential(nn.Linear(self.width, self.width), nn.ReLU(inplace=True))
        self.blocks[2].up.weight = self.blocks[0].up.weight
        fill(self)

    def body(self, x, batch):
        x = x + self.positions(len(x))["rows"]
        x = x + self.attention(x, x, x)[0]
        x = self.viewed(x.view(2, 4, -1)).view_as(x)
        return self.blocks[1](super().body(x, batch))


@pytest.mark.parametrize(
    "units",
    [None, [nn.Linear, Awkward.Positions], [Block, nn.Linear, nn.LayerNorm, nn.MultiheadAttention]],
    ids=["default", "leaves", "nested"],
)
def test_tied_reused_viewed_and_uncalled_weights(ranks, units):
    assert_stage_0s_bits(ranks, 3, train, Awkward(), ADAMW, units=units)


class Assorted(Tower):
    """Layers that reach their weights in ways of their own, under autocast."""

    def __init__(self):
        super().__init__(depth=1)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(self.width, self.width))
        self.extra = nn.ModuleList([nn.LSTM(self.width, self.width), normed])
        fill(self)

    def body(self, x, batch):
        x = self.extra[0](x)[0]
        with torch.autocast("cpu", torch.bfloat16):
            return super().body(self.extra[1](x).float(), batch).float()


def test_recurrent_and_parametrized_layers_and_autocast(ranks):
    assert_stage_0s_bits(ranks, 2, train_assorted)


def train_assorted(ctx, **options):
    return train(ctx, Assorted(), ADAMW, **options)  # A parametrized module cannot be pickled.


def overflow(ctx, **options):
    run = Run(ctx, Tower().half(), ADAMW, loss_scale=sw.DynamicLossScale(initial=2**20), **options)
    skipped = [run.train().opt.last_step.skipped for _ in range(8)]
    return run.outcome(skipped)


def test_overflows_are_skipped_until_the_scale_fits(ranks):
    skipped = assert_stage_0s_bits(ranks, 3, overflow)[0].notes
    assert skipped[0]
    assert not skipped[-1]


def two_losses(ctx, **options):
    run = Run(ctx, Tower(), SGD, **options)
    for _ in range(2):
        batches = run.deal(3)
        for batch in batches:
            first, second = run.model(batch), run.model(batch + 100)
            (0.1 * first + 0.1 * second).backward(retain_graph=True)
            with run.opt.no_sync():
                (0.1 * first**2).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


def test_two_forwards_and_a_retained_graph(ranks):
    assert_matches(ranks, 3, two_losses, stage=3)


def thaw(ctx, rule, **options):
    model = Tower()
    model.blocks[1].requires_grad_(False)
    model.blocks[2].up.requires_grad_(False)
    outside = list(model.blocks[0].parameters())
    rule = copy.copy(rule)
    rule.groups = lambda m: [p for p in m.parameters() if all(p is not q for q in outside)]
    model.blocks[0].requires_grad_(False)
    run = Run(ctx, model, rule, **options).train(2)
    model.blocks[1].down.requires_grad_(True)
    run.train(2)
    model.blocks[0].requires_grad_(True)
    run.opt.add_param_group({"params": outside, "lr": 0.01})
    return run.train(2).outcome()


@pytest.mark.parametrize("rule", [ADAMW, Own(Layerwise, lr=0.02)], ids=["AdamW", "own"])
def test_frozen_weights_thaw_and_join_later(ranks, rule):
    assert_stage_0s_bits(ranks, 3, thaw, rule)


def evaluate_between_steps(ctx, **options):
    run, losses = Run(ctx, Tower(), ADAMW, **options), []
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        count = run.backward()
        with mode():
            losses.append(run.model(77).item())
        run.opt.step(micro_batches=count)
    return run.outcome(losses)


def test_evaluation_sees_the_latest_weights(ranks):
    outcomes = assert_stage_0s_bits(ranks, 3, evaluate_between_steps)
    assert outcomes[2].notes == ranks.run(1, evaluate_between_steps, stage=0)[0].notes


def compiled(ctx, wrapped, **options):
    model = Tower()
    blocks = model.blocks
    if ctx is not PLAIN and wrapped:
        model.blocks = nn.ModuleList(torch.compile(block, backend="aot_eager") for block in blocks)
    run = Run(ctx, model, Rule("SGD", lr=0.1), **options)
    for block in blocks if ctx is not PLAIN and not wrapped else ():
        block.compile(backend="aot_eager")
    run.train(3)
    model.blocks, run.start = blocks, weights_of(Tower())
    return run.outcome()


@pytest.mark.parametrize("wrapped", [False, True])
def test_blocks_compiled_one_by_one(ranks, wrapped):
    assert_matches(ranks, 2, compiled, wrapped, stage=3)


def whole_at_once(ctx, model):
    """The most blocks that had memory at any one time, in a step after the first."""
    storages = {}
    run = Run(ctx, model, ADAMW, stage=3)
    counts = []

    def look(*_):
        counts.append(sum(storage.nbytes() > 0 for storage in storages.values()))

    def remember(block, *_):
        storages[block] = block.up.weight.untyped_storage()

    for block in model.blocks:
        block.register_forward_pre_hook(remember)
        block.up.register_forward_hook(look)
        block.up.weight.register_hook(look)
    run.train(2)
    most = max(counts)
    look()
    return most, counts[-1]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_blocks_are_released_after_use(ranks, reentrant):
    model = Tower() if reentrant is None else Recomputed([[0], [1], [2]], reentrant)
    assert ranks.run(2, whole_at_once, model) == [(2 if reentrant else 1, 0)] * 2


def traffic_and_memory(ctx, frozen):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    model[0].requires_grad_(not frozen)
    opt = ctx.shard(model, sw.optim.AdamW(model.parameters()), stage=3)
    for _ in range(3):
        model(randn((2, 256), 0)).sum().backward()
        opt.step()
    return opt.last_step.bytes_sent, opt.memory, opt.describe()


def test_weights_and_state_are_split_and_each_is_gathered_twice(four_ranks):
    layer = 256 * 256 * 4
    for n in (2, 4):
        sent, memory, plan = four_ranks.run(n, traffic_and_memory, False)[0]
        assert (memory.weights, memory.state) == (4 * layer / n, 8 * layer / n)
        # The last layer stays for its backward, and all four gradients travel.
        assert sent == pytest.approx((4 + 3 + 4) * layer * (n - 1) / n, rel=0.01)
        assert "the root and 4 more" in plan
    _, memory, _ = four_ranks.run(4, traffic_and_memory, True)[0]
    assert (memory.weights, memory.state) == (layer, 6 * layer / 4)
