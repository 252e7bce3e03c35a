"""Stage 3 replays a pass that keeps repeating, and a change costs time but never a bit."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.barriers import barrier, with_barriers
from support.checks import assert_close, assert_matches, assert_same_bits, reference
from support.models import Tower
from support.profiling import ranges_in
from support.reference import PLAIN
from support.training import WINDOW, Rule, Run

SGD = Rule("SGD", lr=0.1)
STEPS = 6
# Every pass is being replayed by the time of this step, on up to 3 ranks.
CHANGED = range(3 * WINDOW, 4 * WINDOW)


@dataclass(frozen=True)
class Path:
    blocks: tuple[int, ...] = (0, 1, 2, 3)
    detaches_after: int | None = None
    borrows_from: int | None = None
    reentrant: bool | None = None


class Changing(Tower):
    def __init__(self, usual, changes):
        super().__init__(depth=4)
        self.usual, self.changes = usual, changes

    def body(self, x, batch):
        path = self.changes.get(batch, self.usual)
        if path.borrows_from is not None:
            x = x * self.blocks[path.borrows_from].norm.weight
        for number in path.blocks:
            if path.reentrant is None:
                x = self.blocks[number](x)
            else:
                x = checkpoint(self.blocks[number], x, use_reentrant=path.reentrant)
            if number == path.detaches_after:
                x = x.detach()
        return x


def train_with_barriers(ctx, model, steps=STEPS, **options):
    return with_barriers(ctx, model, SGD, steps, **options)


def assert_bits_of_one_rank(ranks, scenario, *args, **options):
    outcomes = ranks.run(3, scenario, *args, stage=3, **options)
    options.pop("reshard_after", None)
    assert_close(outcomes, reference(scenario, *args, **options))
    (alone,) = ranks.run(1, scenario, *args, stage=0, **options)
    assert_same_bits(outcomes[0].masters, alone.masters)


CHANGES = {
    "skips": (Path(), Path(blocks=(0, 3))),
    "adds": (Path(blocks=(0, 3)), Path()),
    "reorders": (Path(), Path(blocks=(2, 1, 0, 3))),
    "repeats": (Path(), Path(blocks=(0, 1, 2, 3, 3, 0))),
    "runs_none": (Path(), Path(blocks=())),
    "borrows": (Path(), Path(borrows_from=3)),
    "ends_backward_early": (Path(), Path(detaches_after=1)),
    "ends_backward_late": (Path(detaches_after=1), Path()),
    "stops_recomputing": (Path(reentrant=False), Path()),
    "starts_recomputing": (Path(), Path(reentrant=False)),
}


@pytest.mark.parametrize("batches", [CHANGED, CHANGED[3:4], CHANGED[4:5]], ids=["all", "0", "1"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_graph_gives_the_same_bits(ranks, change, batches):
    usual, changed = CHANGES[change]
    model = Changing(usual, dict.fromkeys(batches, changed))
    assert_bits_of_one_rank(ranks, train_with_barriers, model)


@pytest.mark.parametrize("reshard_after", ["forward", "backward", "step"])
@pytest.mark.parametrize("seed", range(4))
def test_rare_changes_at_random(ranks, seed, reshard_after):
    draw = random.Random(seed)
    paths = [path for pair in CHANGES.values() for path in pair]
    changes = {batch: draw.choice(paths) for batch in draw.sample(range(12 * WINDOW), 4)}
    model = Changing(draw.choice(paths), changes)
    options = {"reshard_after": reshard_after, "shared_memory": seed > 0}
    assert_bits_of_one_rank(ranks, train_with_barriers, model, steps=12, **options)


@pytest.mark.parametrize("usual", [None, True], ids=["starts", "stops"])
def test_reentrant_checkpointing_on_one_rank(ranks, usual):
    changed = Path(reentrant=None if usual else True)
    model = Changing(Path(reentrant=usual), {CHANGED[4]: changed})
    assert_bits_of_one_rank(ranks, train_with_barriers, model)


def train_with_all_forwards_first(ctx, model, **options):
    run = Run(ctx, model, SGD, **options)
    for _ in range(STEPS):
        losses = [run.model(batch) for batch in run.deal()]
        for loss in losses:
            loss.backward()
        run.opt.step(micro_batches=len(losses))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize("change", ["reorders", "repeats"])
def test_a_change_in_a_forward_pass_before_the_last_backward_pass(ranks, change):
    model = Changing(Path(), {CHANGED[4] + WINDOW: CHANGES[change][1]})
    assert_bits_of_one_rank(ranks, train_with_all_forwards_first, model)


def train_with_collectives_in_the_model(ctx, where, **options):
    """Rank 0 reads a weight between its passes, and rank 1 later runs more units."""
    model = Changing(Path(blocks=(0, 3)), {CHANGED[4]: Path()})

    def synchronise(_module, _inputs, output):
        barrier(ctx) if where == "forward" else output.register_hook(lambda _: barrier(ctx))

    # As the head is in the root, it runs before any rank asks for a block in the backward pass.
    watched = model.head if where == "backward" else model.blocks[3].up
    watched.register_forward_hook(synchronise)
    run = Run(ctx, model, SGD, **options)
    for step in range(STEPS):
        batches = run.deal()
        for batch in batches:
            loss = run.model(batch)
            if step == STEPS - 1:
                reads_a_weight_alone(run, loss)
            loss.backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_model_with_collectives_of_its_own_is_not_replayed(ranks, where):
    assert_bits_of_one_rank(ranks, train_with_collectives_in_the_model, where)


def reads_a_weight_alone(run, _loss):
    if run.ctx.rank == 0:
        run.model.blocks[1].up.weight.detach().norm().item()


def evaluates_alone(run, _loss):
    if run.ctx.rank == run.ctx.size - 1:
        with torch.no_grad():
            run.model(0)


def takes_gradients_without_accumulating(run, loss):
    torch.autograd.grad(loss, [run.model.embed.weight], retain_graph=True)


def fails_in_backward(run, _loss):
    def fail(_gradient):
        raise MemoryError

    def watch(_module, _inputs, output):
        output.register_hook(fail)

    run.opt.zero_grad()
    with run.model.blocks[2].register_forward_hook(watch), pytest.raises(MemoryError):
        run.model(0).backward()
    run.opt.zero_grad()


def unfreezes(run, _loss):
    run.model.blocks[1].requires_grad_()


def train_with_interlude(ctx, interlude, **options):
    model = Tower(depth=4)
    model.blocks[1].requires_grad_(False)
    run = Run(ctx, model, SGD, **options).train(3)
    batches = run.deal()
    if interlude in (fails_in_backward, unfreezes):
        interlude(run, None)
    for batch in batches:
        loss = run.model(batch)
        if batch == batches[0] and interlude not in (fails_in_backward, unfreezes):
            interlude(run, loss)
        loss.backward()
    run.opt.step(micro_batches=len(batches))
    run.opt.zero_grad()
    return run.train(2).outcome()


@pytest.mark.parametrize(
    "interlude",
    [
        reads_a_weight_alone,
        evaluates_alone,
        takes_gradients_without_accumulating,
        fails_in_backward,
        unfreezes,
    ],
)
def test_something_else_comes_between_the_passes(ranks, interlude):
    assert_bits_of_one_rank(ranks, train_with_interlude, interlude)


def train_with_a_short_window(ctx, **options):
    return Run(ctx, Tower(), SGD, **options).train(3).train(1, window=4).train(2).outcome()


def test_a_rank_without_a_micro_batch_serves_the_others(ranks):
    assert_bits_of_one_rank(ranks, train_with_a_short_window)


def distil(ctx, **options):
    teacher = Tower(seed=1).requires_grad_(False)
    if ctx is not PLAIN:
        ctx.shard(teacher, None, stage=3)
    run = Run(ctx, Tower(), SGD, **options)
    for _ in range(STEPS):
        batches = run.deal()
        for batch in batches:
            weight = 1 if batch == CHANGED[4] else teacher(batch) / 4
            (run.model(batch) * weight).backward()
        run.opt.step(micro_batches=len(batches))
        run.opt.zero_grad()
    return run.outcome()


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_leaves_out_a_second_model(ranks, stage):
    assert_matches(ranks, 3, distil, stage=stage)


def exchanges_by_step(ctx, model, steps):
    run = Run(ctx, model, SGD, stage=3)
    return [ranges_in(lambda: run.train(window=ctx.size))["control"] for _ in range(steps)]


@pytest.mark.parametrize("depth", [2, 8])
def test_a_steady_step_has_five_exchanges_however_deep_the_model(ranks, depth):
    """Each pass has one at its start and one at its end, and the step has one."""
    for counts in ranks.run(3, exchanges_by_step, Tower(depth), steps=5):
        assert counts[0] > 2 * depth
        assert counts[3:] == [5, 5]


def test_replay_resumes_after_a_change(ranks):
    model = Changing(Path(), {3 * 4 + 1: Path(blocks=(3, 0))})
    for counts in ranks.run(3, exchanges_by_step, model, steps=12):
        assert counts[3] == counts[-1] == 5 < counts[4]
