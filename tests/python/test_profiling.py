"""A user can see where a step's time goes."""

import time

import pytest
import torch.distributed as dist

from support.models import Tower
from support.profiling import ranges_in
from support.training import LAMB, Run


def ranges_of_a_step(ctx, stage):
    return ranges_in(Run(ctx, Tower(), LAMB, stage=stage).train)


@pytest.mark.parametrize("stage", [2, 3])
def test_every_phase_has_a_range(ranks, stage):
    expected = {"reduce", "control", "wait", "step", "grad_norm", "update", "trust_ratios"}
    if stage == 3:
        expected |= {"unshard the model's root", *(f"unshard 'blocks.{i}'" for i in range(3))}
    else:
        expected.add("all_gather")
    for ranges in ranks.run(2, ranges_of_a_step, stage):
        assert ranges.keys() == expected
        assert ranges["step"] == ranges["update"] == 1


def wait_for_a_straggler(ctx, shared_memory):
    run = Run(ctx, shared_memory=shared_memory).train()
    dist.barrier(ctx.group)
    time.sleep(3 if ctx.rank == 1 else 0)
    return [run.train().opt.last_step.wait_seconds for _ in range(2)]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_ranks_that_wait_for_a_slow_one_report_that(ranks, shared_memory):
    (first, next_step), (slow, _), (last, _) = ranks.run(3, wait_for_a_straggler, shared_memory)
    assert min(first, last) > 1.5 > max(slow, next_step) > 0


def test_one_rank_waits_for_nobody(ranks):
    assert ranks.run(1, wait_for_a_straggler, True) == [[0, 0]]
