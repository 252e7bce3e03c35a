"""A model with split tensors trains as the whole model does in one process."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from support.checks import TOLERANCE, assert_same_bits, distance
from support.models import fill, randn
from support.muon import Muon
from support.optimizers import Clipping, Layerwise, Own
from support.pool import Pool
from support.reference import PLAIN
from support.split import AllToAll, Ways, error_of, joined, meshes, place, train
from support.training import ADAMW, LAMB, Rule

SGD = Rule("SGD", lr=0.1)


def blocks_for_muon(model):
    """In a pipeline, the first stage's last layer would pass for the head."""
    inside = {p for p in model.blocks.parameters() if p.ndim > 1}
    parts = {use: [p for p in model.parameters() if (p in inside) == use] for use in (True, False)}
    return [{"params": part, "use_muon": use} for use, part in parts.items()]


# Each has a rule, its options and its tolerance. Muon's products are in fp32 here.
RULES = {
    "SGD": (SGD, {}, TOLERANCE),
    "AdamW": (ADAMW, {}, TOLERANCE),
    "LAMB": (LAMB, {"clip_norm": 0.1}, TOLERANCE),
    "Muon": (Muon(blocks_for_muon, ns_fp32=True), {}, 1e-4),
}


def at_every_stage(ctx, rule, ways, **options):
    return [train(ctx, rule, ways, stage=stage, **options) for stage in range(4)]


def assert_trains_as_whole(pool, ways, names=RULES, **options):
    for name in names:
        rule, own, tolerance = RULES[name]
        by_rank = pool.run(ways.size, at_every_stage, rule, ways, **own, **options)
        first, *others = zip(*by_rank, strict=True)
        assert error_of(first, rule, **own, **options) < tolerance, name
        for results in others:
            assert_same_bits(joined(results), joined(first))


@pytest.mark.parametrize("name", RULES)
def test_two_by_two_ranks(name, four_ranks):
    assert_trains_as_whole(four_ranks, Ways(dp=2, tp=2), [name])


@pytest.mark.parametrize("name", RULES)
def test_experts_on_four_ranks_of_which_two_get_no_tokens(name, four_ranks):
    assert_trains_as_whole(four_ranks, Ways(dp=4, ep=4), [name], experts=True)


@pytest.mark.parametrize("ways", [Ways(dp=4, ep=2), Ways(dp=2, tp=2, ep=4)], ids=str)
@pytest.mark.slow
def test_experts_with_replicas_or_beside_tensor_parallelism(ways, four_ranks):
    assert_trains_as_whole(four_ranks, ways, ["SGD", "Muon"], experts=True)


@pytest.mark.slow
def test_three_by_two_ranks():
    with Pool(6) as pool:
        assert_trains_as_whole(pool, Ways(dp=3, tp=2), window=3)


@pytest.mark.slow
def test_data_tensor_and_pipeline_parallelism_on_eight_ranks():
    with Pool(8, timeout=120) as pool:
        assert_trains_as_whole(pool, Ways(dp=2, tp=2, pp=2), tie=True)


class Steered(nn.Module):
    """All of a rank's tokens go to the `target` expert. `late` runs after the experts."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.late = nn.Linear(32, 32), nn.Linear(32, 32)
        self.experts = nn.ParameterDict({"stack": nn.Parameter(torch.empty(2, 32, 32 * 8))})
        self.reentrant, self.group = reentrant, None
        fill(self)

    def forward(self, x, target):
        x = self.first(x)
        x = (
            checkpoint(self.moe, x, target, use_reentrant=True)
            if self.reentrant
            else self.moe(x, target)
        )
        return self.late(x).square().mean()

    def moe(self, x, target):
        stack = self.experts["stack"]
        if self.group is None:
            return (x @ stack[target])[:, :32]
        sent = [len(x) * (target == rank) for rank in range(2)]
        received = [len(x) * (target == self.group.rank())] * 2
        x = AllToAll.apply(x, sent, received, self.group)
        x = (x @ stack.to_local()[0])[:, :32] if len(x) else x
        return AllToAll.apply(x, received, sent, self.group)


def skip_experts(ctx, reentrant, **options):
    model, columns = Steered(reentrant), range(4)
    if ctx is not PLAIN:
        mesh, ep = meshes(Ways(dp=4, ep=2))
        place(model.experts, "stack", ep, Shard(0))
        model.group, columns, options["group"] = ep.get_group(), [ctx.rank], mesh["dp"]
    opt = ctx.shard(model, SGD(ctx.optim, model), bucket_size=512, timeout=10, **options)
    for step in range(2):
        for turn in range(3):
            with opt.no_sync() if turn == 0 else nullcontext():
                for column in columns:
                    model(
                        randn((3, 32), 10 * turn + column), (column // 2 + turn + step) % 2
                    ).backward()
        opt.step(micro_batches=3 * len(columns))
        opt.zero_grad()
    return opt.full_parameters()


@pytest.mark.parametrize("reentrant", [False, True])
def test_ranks_that_skip_their_experts_hold_up_no_other(reentrant, stage, four_ranks):
    """The idle ranks of the two expert groups hold different experts, of many buckets each."""
    results = four_ranks.run(4, skip_experts, reentrant, stage=stage)
    start = Steered(reentrant).state_dict()
    assert distance(joined(results), skip_experts(PLAIN, reentrant), start) < TOLERANCE


@pytest.mark.parametrize("ways", [Ways(dp=2, tp=2), Ways(dp=4, ep=2)], ids=str)
@pytest.mark.parametrize("name", ["LAMB", "Muon"])
def test_hybrid_sharding_counts_each_element_once(name, ways, four_ranks):
    rule, own, tolerance = RULES[name]
    own = own | {"experts": ways.ep > 1}
    results = four_ranks.run(4, train, rule, ways, stage=3, shard_group_size=ways.dp // 2, **own)
    assert error_of(results, rule, **own) < tolerance


def test_the_bits_do_not_depend_on_the_data_parallel_size(four_ranks):
    with Pool(2) as pool:
        narrow = pool.run(2, train, LAMB, Ways(tp=2), dtype=torch.bfloat16)
    wide = four_ranks.run(4, train, LAMB, Ways(dp=2, tp=2), dtype=torch.bfloat16)
    assert_same_bits(joined(narrow), joined(wide))


def placed_anywhere(ctx, rule, folder, **options):
    places = [
        {"stage": 0, "offload": "cpu"},
        {"stage": 1, "offload": "disk", "offload_dir": folder},
        {"stage": 2},
        {"stage": 3, "offload": "disk", "offload_dir": folder},
    ]
    ways = Ways(dp=2, tp=2, ep=2)
    return [train(ctx, rule, ways, experts=True, steps=2, **place, **options) for place in places]


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (LAMB, {"dtype": torch.float16, "loss_scale": 128}),
        (ADAMW, {"param_dtype": torch.bfloat16, "state_bits": 8, "master_bits": 24}),
        (Muon(), {"dtype": torch.bfloat16}),
        (Own(Layerwise, lr=0.02), {"param_dtype": torch.bfloat16}),
    ],
    ids=["fp16", "compact", "Muon", "custom"],
)
@pytest.mark.slow
def test_stage_and_offload_change_no_bit_of_a_16_bit_model(rule, options, four_ranks, tmp_path):
    by_rank = four_ranks.run(4, placed_anywhere, rule, tmp_path, **options)
    first, *others = zip(*by_rank, strict=True)
    for results in others:
        assert_same_bits(joined(results), joined(first))
    # This is the error of 16-bit activations, and of a token that they send to another expert.
    assert error_of(first, rule, experts=True, steps=2) < 0.3


def torchs_adagrad(_optim, model):
    return torch.optim.Adagrad(model.parameters(), lr=0.02, initial_accumulator_value=0.1)


@pytest.mark.parametrize(
    "rule", [Own(Layerwise, lr=0.02), Own(Clipping), torchs_adagrad], ids=["tensor", "all", "state"]
)
def test_a_custom_optimizer_sees_whole_tensors(rule, four_ranks):
    for stage in (0, 2, 3):
        options = {"experts": True, "steps": 2, "window": 2}
        results = four_ranks.run(4, train, rule, Ways(dp=2, tp=2, ep=4), stage=stage, **options)
        assert error_of(results, rule, **options) < TOLERANCE


@pytest.mark.slow
def test_the_example_learns():
    script = Path(__file__).parents[2] / "examples" / "mixture_of_experts.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    output = subprocess.check_output(
        [*launcher, "--local-addr=127.0.0.1", script, "--steps=10"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        text=True,
        timeout=300,
    )
    first, last = (float(line.split()[-1]) for line in output.splitlines())
    assert last < 0.7 * first
