"""Owners are balanced by a count of the optimizer's work, and travel with a rank's state."""

import copy
import ctypes
import functools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise._probe.cost import measure_costs
from shardwise._updates.custom import update
from support.checks import assert_close, assert_matches, message_of, reference
from support.models import Bag, fill
from support.optimizers import Own, Simple
from support.training import Run

# By size, the long one's owner gets none of the matrices, which are all of the work.
SHAPES = [(100_000,), (96, 96), (96, 97), (97, 96), (97, 97)]


class Whitening(Simple):
    """A matrix costs products and a factorization, and a vector next to nothing."""

    def direction(self, p, state, group):
        state["mean"] = state.get("mean", torch.zeros_like(p)).lerp(p.grad, 0.5)
        if p.ndim < 2:
            return state["mean"]
        gram = state["mean"] @ state["mean"].T + torch.eye(len(p))
        for _ in range(4):
            gram = torch.linalg.inv(gram)
        return gram @ state["mean"]


def test_the_count_has_the_true_shapes_and_takes_no_memory():
    side = 200_000
    shapes = [(side, side), (side * side,)]
    weights = [torch.nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    optimizer = Whitening(weights)
    matrix, vector = (measure_costs(optimizer)[0, shape] for shape in shapes)
    # Two products and four inversions, at 16 operations for a byte.
    assert matrix.work == pytest.approx(6 * 2 * side**3 / 16, rel=0.01)
    assert matrix.bytes == vector.bytes == 3 * 4 * side**2
    assert vector.work < matrix.work / 1000 and not optimizer.state


@functools.cache
def ramp(size):
    return torch.linspace(0.5, 1.5, size)


class Caching(Simple):
    def direction(self, p, state, group):
        return p.grad.clone().mul_(ramp(len(p)))


class ByPointer(Simple):
    def direction(self, p, state, group):
        out = torch.empty_like(p)
        ctypes.memmove(out.data_ptr(), p.grad.data_ptr(), p.nbytes)
        return out


def test_a_count_fills_no_cache_and_survives_a_crash():
    weights = [torch.nn.Parameter(torch.ones(600))]
    assert measure_costs(Caching(weights))
    assert not ramp(600).is_meta
    assert measure_costs(ByPointer(weights)) is None


def start(ctx, measures=True, seed=0, make=Whitening, **options):
    """Without `measures`, the owners are those of a release that dealt by shape and size."""
    unmeasured = mock.patch.object(update, "measure_costs", return_value={})
    with nullcontext() if measures else unmeasured:
        model = fill(Bag(SHAPES, torch.bfloat16), seed)
        return Run(ctx, model, Own(make), bucket_size=None, **options)


def matrices_of(run):
    return sum(p.ndim == 2 for p in run.opt.state) if hasattr(run.opt, "describe") else None


def train(ctx, steps=2, **options):
    run = start(ctx, **options).train(steps, 2)
    return run.outcome((matrices_of(run), getattr(run.opt, "describe", str)()))


def test_the_owner_of_a_cheap_giant_takes_over_work(ranks):
    first, second = (outcome.notes for outcome in assert_matches(ranks, 2, train))
    # A second matrix would take it past a tenth more memory.
    assert (first[0], second[0]) == (1, 3)
    assert "balanced by measured cost" in first[1]


class OnValues(Whitening):
    def direction(self, p, state, group):
        return super().direction(p, state, group) * float(p.grad.numpy().any())


@pytest.mark.parametrize("options", [{"needs": "tensor"}, {"make": OnValues}], ids=str)
def test_without_the_probes_word_or_a_count_size_decides(ranks, options):
    first, second = (outcome.notes for outcome in ranks.run(2, train, steps=1, **options))
    assert (first[0], second[0]) == (0, 4)
    assert "dealt by shape and size" in first[1]
    assert ("could not be counted" in first[1]) == ("make" in options)


def train_with_another_count_on_rank_1(ctx):
    return train(ctx, measures=ctx.rank == 0)


def test_the_first_ranks_count_decides(ranks):
    assert_close(ranks.run(2, train_with_another_count_on_rank_1), reference(train))


def resume(ctx, saver_measures, how, folder, **options):
    first = start(ctx, saver_measures, **options).train(1, 2)
    state = copy.deepcopy(first.opt.state_dict())
    assert ("moved_owners" in state["shardwise"]) == saver_measures

    def loaded(params):
        optimizer = Whitening(params)
        optimizer.load_state_dict(state)
        return optimizer

    make = loaded if how == "before shard" else Whitening
    second = start(ctx, not saver_measures, 5, make, **options)
    if how == "checkpoint":
        first.opt.save(folder)
        second.opt.load(folder)
    else:
        second.model.load_state_dict(first.outcome().weights)
    if how == "after shard":
        second.opt.load_state_dict(state)
    second.start, second.dealt = first.start, first.dealt
    return second.train(1, 2).outcome()


@pytest.mark.parametrize("saver_measures", [False, True])
@pytest.mark.parametrize(
    ("how", "stage"), [("before shard", 2), ("after shard", 3), ("checkpoint", 2)]
)
def test_state_loads_under_other_owners(ranks, tmp_path, saver_measures, how, stage):
    outcomes = ranks.run(2, resume, saver_measures, how, tmp_path, stage=stage)
    assert_close(outcomes, reference(train))


def load_wrongly(ctx):
    state = start(ctx, measures=False).train(1, 2).opt.state_dict()
    run = start(ctx).train(1, 2)
    other = state | {"shardwise": state["shardwise"] | {"layout": "other", "signature": ""}}
    assert "another layout" in message_of(sw.InvalidInput, run.opt.load_state_dict, other)
    outcome = run.train(1, 2).outcome()
    if ctx.rank == 1:
        run.opt.load_state_dict(state)
    outcome.notes = message_of(sw.InvalidInput, run.train, 1, 2)
    return outcome


def test_a_refused_load_keeps_the_owners_and_a_lone_one_is_noticed(ranks):
    outcomes = ranks.run(2, load_wrongly)
    assert_close(outcomes, reference(train))
    assert all("the owners of" in outcome.notes for outcome in outcomes)
