"""An exception from a signal's handler, such as Ctrl-C's, at any line of any call."""

import itertools
import os
import signal
import sys
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from support.checks import TOLERANCE, assert_in_step, assert_same_bits, distance, message_of
from support.models import Bag, Tower
from support.pool import Rank
from support.reference import PLAIN
from support.training import ADAMW, Run

TRACED = (str(Path(sw.__file__).parent), torch.nn.modules.module.__file__)
# The lines of one call that are tried, evenly spread.
TRIALS = int(os.environ.get("SHARDWISE_INTERRUPTS", "8"))


class PreemptedError(RuntimeError):
    pass


@contextmanager
def handling(number, kind):
    def handler(*_):
        raise kind

    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signal_at_line(call, line, kind=KeyboardInterrupt):
    """Returns how many lines ran before the signal was sent, or in all if it was not."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if count == line or not frame.f_code.co_filename.startswith(TRACED):
            return None
        count += event == "line"
        if count == line:
            signal.raise_signal(signal.SIGTERM)
        return trace

    with handling(signal.SIGTERM, kind), pytest.raises(kind) if line > 0 else nullcontext():
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(None)
    return count


def rmsprop(_optim, model):
    return torch.optim.RMSprop(model.parameters(), lr=0.01, eps=1e-3)


class Recomputing(Tower):
    """Its backward pass runs Python code, in which a handler can raise."""

    def body(self, x, batch):
        x = checkpoint(self.blocks[0], x, use_reentrant=True)
        return checkpoint(self.blocks[1], x, use_reentrant=False)


SETUPS = {
    "built in": (lambda: Recomputing(depth=2), ADAMW, {}),
    "own, bf16": (lambda: Bag(dtype=torch.bfloat16), rmsprop, {"needs": "tensor"}),
}


def trained(ctx, setup, steps, **options):
    model, rule, more = SETUPS[setup]
    return Run(ctx, model(), rule, **more, **options).train(steps, window=1)


def prepare(run, name, folder):
    """The call to interrupt."""
    if name == "forward":
        return lambda: run.model(7)
    if name == "backward":
        return run.model(7).backward
    if name == "save":
        return lambda: run.opt.save(folder / "interrupted")
    if name == "load":
        return lambda: run.opt.load(folder / "first")
    if name == "gathered":
        return lambda: scale_first_weight(run)
    run.model(7).backward()
    return getattr(run.opt, name)


def scale_first_weight(run):
    weight = next(run.model.parameters())
    with run.opt.gathered():
        weight.detach().mul_(0.5 if weight.dtype == torch.float32 else 1)


def go_on(run):
    run.opt.zero_grad()
    run.dealt = 10
    return run.train(1, window=1).outcome()


@cache
def outcomes_of_plain_torch(setup, name):
    """Without the call and with it: at once, and after one more step."""
    skipped = trained(PLAIN, setup, 2)
    done = trained(PLAIN, setup, 1 if name == "load" else 2)
    if name in ("step", "gathered"):
        prepare(done, name, None)()
    return [(run.outcome(), go_on(run)) for run in (skipped, done)]


def is_close(outcome, expected):
    assert_in_step([outcome])
    return distance(outcome.masters, expected.masters, expected.start) < TOLERANCE


def trial(setup, stage, name, line, kind, folder):
    with Rank() as ctx:
        run = trained(ctx, setup, 1, stage=stage)
        if name == "load":
            run.opt.save(folder / "first")
        run.train(1, window=1)
        lines = signal_at_line(prepare(run, name, folder), line, kind)
        run.opt.save(folder / "last")
        at_once, later = run.outcome(), go_on(run)
        assert any(
            is_close(at_once, first) and is_close(later, second)
            for first, second in outcomes_of_plain_torch(setup, name)
        ), f"line {line}"
        run.opt.load(folder / "last")
        assert_same_bits(go_on(run).masters, later.masters)
    return lines


@pytest.mark.parametrize(
    "name", ["forward", "backward", "step", "zero_grad", "gathered", "save", "load"]
)
@pytest.mark.parametrize(
    ("setup", "stage"), [("built in", 0), ("built in", 3), ("own, bf16", 2), ("own, bf16", 3)]
)
def test_training_goes_on_from_before_or_after_the_call(setup, stage, name, tmp_path):
    trial(setup, stage, name, -1, KeyboardInterrupt, tmp_path)  # Fills the caches.
    lines = trial(setup, stage, name, -1, KeyboardInterrupt, tmp_path)
    kinds = itertools.cycle([KeyboardInterrupt, PreemptedError])
    for line, kind in zip(range(1, lines, lines // TRIALS + 1), kinds, strict=False):
        trial(setup, stage, name, line, kind, tmp_path)


def test_a_forward_that_catches_ctrl_c_from_a_block_goes_on():
    class Retrying(Tower):
        def body(self, x, batch):
            with suppress(KeyboardInterrupt), self.blocks[1].up.register_forward_hook(ctrl_c):
                self.blocks[1](x)
            return super().body(x, batch)

    def ctrl_c(*_):
        raise KeyboardInterrupt

    with Rank() as ctx:
        outcome = Run(ctx, Retrying(), stage=3).train(2).outcome()
    assert is_close(outcome, Run(PLAIN, Tower()).train(2).outcome())


def stopped_in_backward(ctx, block, then, stage):
    def ctrl_c(_gradient):
        raise KeyboardInterrupt

    def arm(_module, _inputs, output):
        output.register_hook(ctrl_c)

    run = Run(ctx, Tower(), stage=stage).train(1, window=1)
    run.model(5).backward()
    with run.model.blocks[block].up.register_forward_hook(arm):
        message_of(KeyboardInterrupt, run.model(6).backward)
    if then == "zero_grad":
        run.model.zero_grad()
    if then == "step":
        run.opt.step()
        run.opt.zero_grad()
    return run.train(1, window=1).outcome()


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("then", ["zero_grad", "step", "backward"])
def test_half_a_backward_pass_leaves_the_gradients_that_it_does_in_torch(then, stage):
    for block in range(3):
        with Rank() as ctx:
            outcome = stopped_in_backward(ctx, block, then, stage)
        assert is_close(outcome, stopped_in_backward(PLAIN, block, then, stage))


def test_a_closure_is_interrupted_at_once_and_handlers_stay_as_they_were():
    seen = []

    def closure():
        signal.raise_signal(signal.SIGTERM)
        seen.append("went on")

    with Rank() as ctx, handling(signal.SIGTERM, PreemptedError):
        handler, run = signal.getsignal(signal.SIGTERM), Run(ctx)
        message_of(PreemptedError, run.opt.step, closure)
        run.train()
        assert signal.getsignal(signal.SIGTERM) is handler
        message_of(PreemptedError, closure)
    assert not seen


def line_search(ctx, is_signalled):
    model = Tower(depth=1)
    opt = ctx.shard(model, torch.optim.LBFGS(model.parameters(), max_iter=3), stage=3)
    calls = itertools.count(1)

    def closure():
        if next(calls) == 2 and is_signalled:
            signal.raise_signal(signal.SIGTERM)
        opt.zero_grad()
        (loss := model(0)).backward()
        return loss

    with pytest.raises(PreemptedError) if is_signalled else nullcontext():
        opt.step(closure)
    return opt.full_parameters()


def test_a_step_that_tries_several_points_is_finished_first():
    with Rank() as ctx, handling(signal.SIGTERM, PreemptedError):
        assert_same_bits(line_search(ctx, True), line_search(ctx, False))


def test_a_handler_may_save(tmp_path):
    with Rank() as ctx:
        run = trained(ctx, "own, bf16", 2, stage=3)
        run.model(7).backward()
        step = run.opt.unwrapped.step
        run.opt.unwrapped.step = lambda: (signal.raise_signal(signal.SIGUSR1), step())
        before = signal.signal(signal.SIGUSR1, lambda *_: run.opt.save(tmp_path))
        ctx.callback(signal.signal, signal.SIGUSR1, before)
        run.opt.step()
        resumed = trained(ctx, "own, bf16", 0)
        resumed.opt.load(tmp_path)
        assert is_close(go_on(resumed), outcomes_of_plain_torch("own, bf16", "step")[1][1])


def one_rank_stops_to_save(ctx, line, folder):
    run = Run(ctx, Tower(depth=2), stage=3).train()
    if ctx.rank == 0:
        signal_at_line(run.backward, line)
        call = lambda: run.opt.save(folder)  # noqa: E731
    else:
        call = run.train
    message = message_of(sw.InvalidInput, call)
    dist.barrier(ctx.group)
    run.opt.save(folder)
    return message


@pytest.mark.parametrize("line", [30, 150, 400, 900])
def test_on_several_ranks_all_get_a_clear_error_and_can_still_save(ranks, line, tmp_path):
    for message in ranks.run(2, one_rank_stops_to_save, line, tmp_path):
        assert "rank 0 called save while rank 1 called step" in message
