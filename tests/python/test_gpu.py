"""On a real GPU, everything gives the CPU's bits. Gradients here do not depend on the device."""

import gc

import pytest
import torch
from torch import nn

import shardwise as sw
from support.checks import assert_same_bits, distance
from support.gpu import DEVICE, IS_CHOSEN, Slopes, masters_of, start, train
from support.models import Bag
from support.muon import Muon
from support.optimizers import Layerwise, Own, Prepared
from support.pool import Rank
from support.reference import PLAIN
from support.training import ADAMW, EVERY_RULE, Rule, Run

# On the CPU these compare it with itself, which only rehearses them.
pytestmark = pytest.mark.skipif(DEVICE != "cuda" and not IS_CHOSEN, reason="needs a GPU")
cuda_only = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", [*EVERY_RULE, Rule("RangerLars", lr=0.05, k=2)], ids=repr)
def test_alone(rule, dtype):
    def weights_on(device):
        model = Slopes().to(device, dtype)
        opt = rule(sw.optim, model)
        for batch in range(4):
            model(batch).backward()
            opt.step()
            opt.zero_grad()
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    assert_same_bits(weights_on(DEVICE), weights_on("cpu"))


def test_adamw_matches_torchs_fused_kernel():
    def weights_under(make, **options):
        model = Slopes().to(DEVICE)
        opt = make(model.parameters(), lr=0.02, **options)
        for batch in range(4):
            model(batch).backward()
            opt.step()
            opt.zero_grad()
        return model.state_dict()

    fused = weights_under(torch.optim.AdamW, fused=True)
    assert distance(weights_under(sw.optim.AdamW), fused, Slopes().to(DEVICE).state_dict()) < 1e-5


@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("gram", [False, True])
def test_muon_is_near_its_formula(gram, offload):
    """The products are not the CPU's, so neither are the bits."""
    with Rank() as ctx:
        model = Bag(((96, 300), (3, 64, 40), (50,))).to(DEVICE)
        run = Run(ctx, model, Muon(ns_gram=gram), offload=offload)
        for batch in range(4):
            model.loss_for({n: g.to(DEVICE) for n, g in model.gradients(batch).items()}).backward()
            run.opt.step()
            run.opt.zero_grad()
        actual = {name: weight.cpu() for name, weight in run.opt.full_parameters().items()}
    exact = Run(PLAIN, Bag([p.shape for p in model.p]), Muon()).train(4, window=1).outcome()
    assert distance(actual, exact.masters, exact.start) < 0.05


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("n", [1, 3])
def test_sharded(ranks, tmp_path, n, stage, offload):
    [expected] = ranks.run(1, train, "cpu")
    folder = tmp_path if offload == "disk" else None
    for masters in ranks.run(n, train, DEVICE, stage=stage, offload=offload, offload_dir=folder):
        assert_same_bits(masters, expected)


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_compressed(ranks, offload):
    options = {"rule": Rule("OneBitLamb", freeze_step=2, betas=(0.9, 0.5)), "stage": 0}
    expected = ranks.run(2, train, "cpu", **options)[0]
    assert_same_bits(ranks.run(2, train, DEVICE, offload=offload, **options)[0], expected)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rule", [Own(Layerwise), Own(Prepared)], ids=repr)
def test_an_own_optimizer_runs_on_the_cpu_with_offload(ranks, rule, stage, dtype):
    [expected] = ranks.run(1, train, "cpu", dtype, rule)
    masters = ranks.run(2, train, DEVICE, dtype, rule, stage=stage, offload="cpu")[0]
    assert_same_bits(masters, expected)


@pytest.mark.parametrize("rule", [ADAMW, Own(Layerwise)], ids=repr)
@pytest.mark.parametrize(("saved", "loaded"), [("cpu", None), (None, "cpu")])
def test_checkpoints_move(tmp_path, rule, saved, loaded):
    with Rank() as ctx:
        first = start(ctx, DEVICE, rule=rule, offload=saved).train(2)
        first.opt.save(tmp_path, first.dealt)
        halfway = masters_of(first)
        second = start(ctx, DEVICE, rule=rule, offload=loaded)
        second.dealt = second.opt.load(tmp_path)
        assert distance(masters_of(second.train(2)), masters_of(first.train(2)), halfway) < 1e-5


@cuda_only
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_work_follows_the_callers_stream(offload):
    def late(gradient):
        torch.cuda._sleep(10**7)  # Work on any other stream would overtake the copy.
        return gradient.clone()

    with Rank() as ctx:
        expected = train(ctx, "cpu", steps=1)
        with torch.cuda.stream(torch.cuda.Stream()):
            run = start(ctx, DEVICE, offload=offload)
            for weight in run.model.parameters():
                weight.register_hook(late)
            assert_same_bits(masters_of(run.train()), expected)


@cuda_only
def test_state_comes_from_torchs_allocator_unless_it_is_offloaded():
    def growth(offload):
        model = nn.Linear(1024, 1024, device=DEVICE)
        gc.collect()  # Or what earlier tests left may be freed while this one counts.
        before = torch.cuda.memory_allocated()
        with Rank() as ctx:
            opt = ctx.shard(model, sw.optim.AdamW, offload=offload)
            return (torch.cuda.memory_allocated() - before) / opt.memory.state

    assert growth(None) >= 1
    assert growth("cpu") < 0.01
