"""Every kind of optimizer at every stage and offload. The manual's table is what this finds."""

import copy
import itertools
from pathlib import Path

import torch

import shardwise as sw
from support import compressed
from support.checks import assert_close, assert_in_step, distance, reference, scratch_files
from support.models import Tower
from support.muon import Muon
from support.optimizers import Clipping, Layerwise, Own, PlainLookahead
from support.training import LAMB, Rule, train

PAGE = Path(__file__).parents[2] / "docs/guides/optimizers.md"
STAGES, OFFLOADS, RANKS = range(4), (None, "cpu", "disk"), 2
ADAMW = Rule("AdamW", lr=0.02, eps=1e-3)


def lookahead(optim, model):
    wrapper = sw.optim.Lookahead if optim is sw.optim else PlainLookahead
    return wrapper(ADAMW(optim, model), alpha=0.5, k=2)


class Both(torch.optim.Optimizer):
    def __init__(self, optimizers):
        super().__init__([group for one in optimizers for group in one.param_groups], {})
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class ClippingWithState(Clipping):
    def direction(self, p, state, group):
        state["velocity"] = 0.9 * state.get("velocity", 0) + super().direction(p, state, group)
        return state["velocity"]


def listed(optim, model):
    both = [Layerwise(model.blocks.parameters(), lr=0.02), optim.SGD(model.head.parameters(), 0.1)]
    return both if optim is sw.optim else Both(both)


def against_torch(rule, check=assert_close):
    expected = reference(train, Tower(), rule)
    return (train, Tower(), rule), {}, lambda outcomes: check(outcomes, expected)


def near(outcomes, expected):
    assert_in_step(outcomes)
    assert distance(outcomes[0].masters, expected.masters, expected.start) < 1e-4


def against_its_workers(rule):
    simulated = compressed.simulate(compressed.Bowl(), rule, RANKS, steps=8)
    options = {"steps": 8, "shard_group_size": 1}
    job = compressed.train, compressed.Bowl(), rule
    return job, options, lambda outcomes: compressed.assert_follows(outcomes, simulated)


def kinds():
    return {
        "Element-wise, such as `AdamW`": against_torch(ADAMW),
        "Layer-wise, such as `Lamb`": against_torch(Rule("Lamb", **LAMB.options, eps=1e-3)),
        "`Lookahead`": against_torch(lookahead),
        "`Muon`": against_torch(Muon(ns_fp32=True, adamw_eps=1e-3), near),
        "Compressed, such as `OneBitAdam`": against_its_workers(compressed.ONE_BIT_ADAM),
        "Custom, on whole tensors": against_torch(Own(Layerwise, lr=0.02)),
        "Custom, on all tensors": against_torch(Own(ClippingWithState)),
        "A list of custom and built-in": against_torch(listed),
    }


def attempt(ctx, scenario, model, rule, **options):
    try:
        outcome = scenario(ctx, copy.deepcopy(model), rule, **options)
    except sw.InvalidInput:
        return None
    if folder := options["offload_dir"]:
        files = scratch_files(folder)
        assert any(file.stat().st_size for file in files), "nothing has reached the disk"
    return outcome


def test_the_table_of_kinds_stages_and_offloads(ranks, tmp_path):
    rows = [["Optimizer", *(f"Stage {stage}" for stage in STAGES)], ["---"] * (len(STAGES) + 1)]
    for kind, (job, options, check) in kinds().items():
        working = {stage: [] for stage in STAGES}
        for stage, offload in itertools.product(STAGES, OFFLOADS):
            place = {"stage": stage, "offload": offload}
            place["offload_dir"] = tmp_path if offload == "disk" else None
            outcomes = ranks.run(RANKS, attempt, *job, **options, **place)
            if outcomes[0] is not None:
                check(outcomes)
            working[stage].append("refused" if outcomes[0] is None else offload or "none")
        rows.append([kind, *(", ".join(cells) for cells in working.values())])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert "refused" not in table, table
    assert table in PAGE.read_text(encoding="utf-8"), f"{PAGE.name} should have:\n{table}"
