"""A user's optimizer resumes on other ranks, wherever it keeps its state."""

import enum
import json
import random
import threading
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import shardwise as sw
from support.checks import assert_same_bits, message_of
from support.models import Bag, Net, fill
from support.pool import Rank
from support.training import WINDOW, Run


class Mode(enum.Enum):
    WARM = 1
    RUNNING = 2


class Bounds(NamedTuple):
    low: float
    high: torch.Tensor


@dataclass(slots=True)
class Preconditioner:
    squares: torch.Tensor
    bounds: Bounds
    mode: Mode = Mode.WARM


class Scattered(torch.optim.Optimizer):
    """Keeps a tensor's state in every place that optimizers are known to."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.count = 0
        self.by_id = {}
        self.by_position = [None] * len(self.param_groups[0]["params"])
        self.dice = random.Random(0)
        self.noise = torch.Generator().manual_seed(0)
        self.shape = lambda update: update.tanh()

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        jitter = 1 + self.dice.random() + torch.rand((), generator=self.noise)
        group = self.param_groups[0]
        for position, p in enumerate(group["params"]):
            if p.grad is None:
                continue
            state = self.state[p]
            if not state:
                state["both"] = torch.zeros(2, *p.shape)
                state["first"] = state["both"][0]
                state["helper"] = Preconditioner(torch.ones_like(p), Bounds(-1.0, torch.ones(())))
                self.by_id[id(p)] = torch.zeros_like(p)
                self.by_position[position] = torch.zeros_like(p)
            helper = state["helper"]
            helper.squares += p.grad**2 * helper.mode.value
            helper.mode = Mode.RUNNING
            state["first"].lerp_(p.grad, 0.5)
            self.by_id[id(p)].lerp_(p.grad, 0.3)
            self.by_position[position].lerp_(p.grad, 0.1)
            update = state["both"].sum(0) + self.by_id[id(p)] + self.by_position[position]
            update = self.shape(update / helper.squares.sqrt()).clamp(helper.bounds.low)
            p -= group["lr"] * jitter / self.count * update * helper.bounds.high


def make(name, model):
    params = list(model.parameters())
    if name == "scattered":
        return Scattered(params)
    if name == "adafactor":
        return torch.optim.Adafactor(params, lr=0.05)
    if name == "muon":
        return torch.optim.Muon([p for p in params if p.dim() == 2], lr=0.02)
    if name == "lbfgs":
        return torch.optim.LBFGS(params, lr=0.1, max_iter=2, history_size=3)
    if name == "own-lookahead":
        return sw.optim.Lookahead(torch.optim.RMSprop(params), k=3)

    import pytorch_optimizer as third_party  # takes seconds

    if name == "lookahead":
        return third_party.Lookahead(third_party.LARS(params, lr=1.0, momentum=0.9), k=3)
    if name == "soap":
        return third_party.SOAP(params, lr=0.01, precondition_frequency=2)
    if name == "shampoo":
        return third_party.ScalableShampoo(
            params, lr=0.05, start_preconditioning_step=1, preconditioning_compute_steps=2
        )
    if name == "prodigy":
        return third_party.Prodigy(params, d0=1e-3)
    return third_party.ScheduleFreeAdamW(params, lr=0.02, warmup_steps=6)


def segment(ctx, name, dtype, steps, load=None, save=None, **options):
    model = Net(seed=3 if load else 0).to(dtype)
    if name == "muon":
        for p in model.parameters():
            p.requires_grad_(p.dim() == 2)
    needs = "tensor" if name == "scattered" else None
    run = Run(ctx, model, lambda _, model: make(name, model), needs=needs, **options)
    if load:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            run.dealt = run.opt.load(load)
    elif name == "schedule-free":
        run.opt.train()
    for _ in range(steps):
        if name == "lbfgs":
            step_with_closure(run)
        else:
            run.train()
    if save:
        run.opt.save(save, run.dealt)
    if name == "schedule-free":
        run.opt.eval()
    return run.outcome(notes=run.opt.memory.state)


def step_with_closure(run):
    batches = run.deal()

    def closure():
        run.opt.zero_grad()
        losses = [run.model(batch) for batch in batches]
        for loss in losses:
            loss.backward()
        return sum(losses).detach() / len(losses)

    run.opt.step(closure, micro_batches=len(batches))


NAMES = "lookahead own-lookahead adafactor muon soap shampoo prodigy lbfgs schedule-free scattered"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in NAMES.split()]
    + [(name, torch.bfloat16) for name in ("lookahead", "adafactor", "scattered")],
    ids=str,
)
def test_a_run_goes_on_with_the_same_bits_on_2_then_3_then_1_ranks(ranks, tmp_path, name, dtype):
    if name == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    unbroken = ranks.run(3, segment, name, dtype, 7)
    ranks.run(2, segment, name, dtype, 4, save=tmp_path)
    resumed = ranks.run(3, segment, name, dtype, 1, load=tmp_path, save=tmp_path, stage=1)
    [last] = ranks.run(1, segment, name, dtype, 2, load=tmp_path, stage=0)
    assert_same_bits(last.masters, unbroken[0].masters)
    if name in ("adafactor", "muon", "soap", "lookahead"):
        # Each rank has loaded the state of what it owns, and no more.
        assert [outcome.notes for outcome in resumed] == [outcome.notes for outcome in unbroken]


def roll_back(ctx, path, name):
    run = Run(ctx, Net(), lambda _, model: make(name, model), needs="tensor")
    run.opt.save(path)
    expected = run.train(4).outcome()
    run.opt.load(path)
    run.dealt = 0
    return run.train(4).outcome(), expected


@pytest.mark.parametrize("name", ["own-lookahead", "scattered"])
def test_state_from_after_the_save_is_forgotten(ranks, tmp_path, name):
    for again, expected in ranks.run(2, roll_back, tmp_path, name):
        assert_same_bits(again.masters, expected.masters)


class Fragile(torch.optim.SGD):
    broken = False

    def step(self, closure=None):
        super().step()
        if self.broken:
            raise FloatingPointError("halfway")


def recover(ctx, path):
    rule = lambda _, model: Fragile(model.parameters(), lr=0.5, momentum=0.9)  # noqa: E731
    run = Run(ctx, Net().bfloat16(), rule).train(2)
    run.opt.save(path)
    expected = run.train(1).outcome()

    Fragile.broken = ctx.rank == 1
    assert "halfway" in message_of(sw.Error, run.train)
    Fragile.broken = False
    assert "cannot go on" in message_of(sw.Error, run.opt.save, path)
    assert "no checkpoint" in message_of(sw.InvalidInput, run.opt.load, path / "missing")
    assert "cannot go on" in message_of(sw.Error, run.opt.full_parameters)

    run.opt.load(path)
    run.dealt = 2 * WINDOW
    return run.train(1).outcome(), expected


def test_a_load_revives_an_optimizer_whose_step_raised(ranks, tmp_path):
    for revived, expected in ranks.run(2, recover, tmp_path):
        assert_same_bits(revived.masters, expected.masters)


class Tallying(torch.optim.SGD):
    def step(self, closure=None):
        self.seen = sum(p.numel() for p in self.param_groups[0]["params"] if p.grad is not None)
        super().step()


def tally(ctx, path, save):
    run = Run(ctx, Bag(), lambda _, model: Tallying(model.parameters()), needs="tensor")
    if save:
        run.train(1).opt.save(path)
        return run.opt.seen, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.opt.load(path)
    return run.opt.seen, [str(warning.message) for warning in caught]


def test_notes_that_differ_by_rank_come_back_or_are_reported(ranks, tmp_path):
    saved = ranks.run(2, tally, tmp_path, save=True)
    assert saved[0] != saved[1]
    assert ranks.run(2, tally, tmp_path, save=False) == saved
    [(_, [warning])] = ranks.run(1, tally, tmp_path, save=False)
    assert 'different values for Tallying["seen"]' in warning


def save_with_lock(ctx, path):
    run = Run(ctx, Bag(), lambda _, model: torch.optim.RMSprop(model.parameters())).train(1)
    for state in run.opt.state.values() if ctx.rank == 1 else ():
        state["lock"] = threading.Lock()
    return message_of(sw.InvalidInput, run.opt.save, path)


def test_state_that_would_need_pickle_is_refused_by_name_before_any_writing(ranks, tmp_path):
    for message in ranks.run(2, save_with_lock, tmp_path / "new"):
        assert message.startswith("on rank 1: RMSprop.state[p.")
        assert "['lock'] cannot be saved: it is a _thread.lock" in message
    assert not (tmp_path / "new").exists()


def test_a_checkpoint_cannot_name_a_class_from_outside_the_optimizers_package(
    tmp_path, monkeypatch
):
    with Rank() as ctx:
        run = Run(ctx, Bag(), lambda _, model: Scattered(model.parameters()), needs="all").train(1)
        dumps = json.dumps
        monkeypatch.setattr(
            json,
            "dumps",
            lambda *a, **k: dumps(*a, **k).replace(f"{__name__}:Preconditioner", "pathlib:Path"),
        )
        run.opt.save(tmp_path)
        monkeypatch.undo()
        with pytest.raises(sw.InvalidInput, match="pathlib:Path, which is no class of this"):
            run.opt.load(tmp_path)


def test_another_optimizer_inside_the_same_wrapper_is_refused(tmp_path):
    def around(inner):
        return lambda _, model: sw.optim.Lookahead(inner(model.parameters()))

    with Rank() as ctx:
        Run(ctx, Bag(), around(torch.optim.RMSprop)).opt.save(tmp_path)
        other = Run(ctx, fill(Bag(), seed=1), around(torch.optim.Adadelta))
        with pytest.raises(
            sw.InvalidInput, match="around RMSprop, but this is Lookahead around Ad"
        ):
            other.opt.load(tmp_path)
        assert_same_bits(other.outcome().weights, other.start)
