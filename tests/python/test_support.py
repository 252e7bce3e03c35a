"""The harness must be able to fail, or every other test proves nothing."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from support.checks import assert_same_bits, distance, reference
from support.models import Bag, Net
from support.pool import Pool, RankError
from support.selection import short_run
from support.training import WINDOW, train, weights_of


def sum_of_ranks(ctx):
    total = torch.tensor(ctx.rank + 1)
    dist.all_reduce(total, group=ctx.group)
    return ctx.rank, total.item()


def raises(ctx):
    return 1 / (1 - ctx.rank)


def dies(ctx):
    if ctx.rank == 1:
        os._exit(7)


def hangs(ctx):
    time.sleep(600 * ctx.rank)


def test_pool_runs_on_the_first_ranks(ranks):
    assert ranks.run(2, sum_of_ranks) == [(0, 3), (1, 3)]
    assert ranks.run(3, sum_of_ranks) == [(0, 6), (1, 6), (2, 6)]


@pytest.mark.parametrize(
    ("scenario", "report"),
    [
        (raises, "(?s)Traceback.*ZeroDivision"),
        (dies, "died with code 7"),
        (hangs, "(?s)no answer.* in hangs"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_pool_reports_a_broken_rank_and_recovers(scenario, report, monkeypatch):
    with Pool(2) as pool:
        pool.run(2, sum_of_ranks)
        with monkeypatch.context() as patch:
            patch.setattr(pool, "timeout", 0.5 if scenario is hangs else pool.timeout)
            with pytest.raises(RankError, match=report):
                pool.run(2, scenario)
        assert pool.run(2, sum_of_ranks) == [(0, 3), (1, 3)]


CASES = """
import pytest

@pytest.fixture(params=range(4))
def stage(request): ...

@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)])
def test_crossed(stage, a, b): ...

def test_plain(): ...

@pytest.mark.slow
def test_slow(): ...
"""


def test_a_short_run_keeps_every_row_and_every_value(pytester):
    pytester.makeini("[pytest]\nmarkers = slow")
    *crossed, plain = short_run(pytester.getitems(CASES))
    assert plain.name == "test_plain"
    cases = [case.callspec.params for case in crossed]
    assert len(cases) == len({(case["a"], case["b"]) for case in cases}) == 5
    assert {case["stage"] for case in cases} == {0, 1, 2, 3}


def test_distance_is_relative_to_the_way_travelled():
    start, expected, actual = ({"w": torch.tensor([100.0, x])} for x in (1.0, 3.0, 3.5))
    assert distance(actual, expected, start) == 0.25


def test_same_bits_tells_the_zeros_apart():
    with pytest.raises(AssertionError, match="1 of 1"):
        assert_same_bits({"w": torch.tensor([0.0])}, {"w": torch.tensor([-0.0])})


def test_reference_is_a_plain_loop_over_the_mean_loss():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        torch.stack([model(step * WINDOW + i) for i in range(WINDOW)]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    outcome = reference(train)
    assert distance(outcome.masters, weights_of(model), outcome.start) < 2e-6


def test_reference_keeps_16_bit_models_in_fp32():
    model = Bag(dtype=torch.bfloat16)
    exact = {
        name: w.double() - 0.5 * sum(model.gradients(i)[name].double() for i in range(24)) / WINDOW
        for name, w in weights_of(model).items()
    }
    outcome = reference(train, model)
    assert distance(outcome.masters, exact, outcome.start) < 2e-6
