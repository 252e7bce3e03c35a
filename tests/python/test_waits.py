"""A rank that waits says where and for whom, and its error keeps the cause."""

import os
import re
import signal
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._distributed import transport
from shardwise.deepspeed._job import from_all_ranks
from support.checks import assert_matches, message_of
from support.models import Net, Tower
from support.pool import Failure
from support.training import ADAMW, Run

TIMEOUT = 2

each_transport = pytest.mark.parametrize("shared_memory", [True, False], ids=["shared", "gloo"])


@contextmanager
def lines_of_stderr():
    lines, stderr = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            file.seek(0)
            lines += [line for line in file if line.startswith("shardwise")]


def waiting_in(call, ctx, absent):
    """`absent` is in a collective of the user's own for all that time."""
    report = None
    if ctx.rank != absent:
        with lines_of_stderr() as lines, pytest.raises(sw.CommunicationError) as caught:
            call()
        report = lines, str(caught.value)
    dist.barrier(ctx.group)
    return report


def assert_reported(reports, where, absent):
    for rank, (lines, error) in reports.items():
        place = rf"in {re.escape(where)} \(test_waits.py:\d+\)"
        [line] = lines
        assert re.search(rf"rank {rank} has waited 1 s {place} for rank {absent},", line)
        assert re.search(rf"rank {rank} could not reach the other ranks {place}", error)
        assert f"the wait for rank {absent} timed out after 2 s" in error
        assert "died" not in error


def absent_from(ctx, call, shared_memory, folder):
    model = Tower()
    optimizer = sw.optim.SGD(model.parameters())
    stage = 3 if "blocks" in call else 2
    options = {"stage": stage, "timeout": TIMEOUT, "shared_memory": shared_memory}
    dist.barrier(ctx.group)
    if call == "shard":
        return waiting_in(lambda: sw.shard(model, optimizer, **options), ctx, 1)
    opt = sw.shard(model, optimizer, verbose=False, **options)
    ctx.callback(opt.close, keep_weights=False)
    output = model.blocks[1](torch.ones(model.width)).sum()
    calls = {
        "step": lambda: opt.step(),
        "save": lambda: opt.save(folder),
        "backward": lambda: output.backward(),
        "the backward of 'blocks.1'": lambda: output.backward(),
        "the forward of 'blocks.2'": lambda: model.blocks[2](torch.ones(model.width)),
    }
    return waiting_in(calls[call], ctx, 1)


@pytest.mark.parametrize(
    ("call", "shared_memory"),
    [
        ("shard", True),
        ("step", True),
        ("step", False),
        ("save", True),
        ("backward", False),
        ("the forward of 'blocks.2'", True),
        ("the backward of 'blocks.1'", False),
    ],
)
def test_each_rank_says_where_it_waits_and_for_whom(ranks, call, shared_memory, tmp_path):
    first, _, last = ranks.wreck(3, absent_from, call, shared_memory, tmp_path)
    assert not isinstance(first, Failure), first.report
    assert_reported({0: first, 2: last}, call, absent=1)


def absent_from_subgroup(ctx, shared_memory):
    group = dist.new_group([1, 2])
    if ctx.rank == 0:
        return dist.barrier(ctx.group)
    run = Run(ctx, group=group, timeout=TIMEOUT, shared_memory=shared_memory)
    return waiting_in(lambda: run.opt.step(), ctx, 2)


@each_transport
def test_ranks_have_their_numbers_in_the_job(ranks, shared_memory):
    assert_reported({1: ranks.run(3, absent_from_subgroup, shared_memory)[1]}, "step", absent=2)


def absent_from_pipeline(ctx):
    group = dist.new_group([ctx.rank], use_local_synchronization=True)
    options = {"group": group, "model_group": ctx.group, "timeout": TIMEOUT}
    dist.barrier(ctx.group)
    return waiting_in(lambda: sw.shard(Net(), sw.optim.SGD, **options), ctx, 1)


def test_the_set_up_of_a_pipeline(ranks):
    assert_reported({0: ranks.wreck(2, absent_from_pipeline)[0]}, "shard", absent=1)


def absent_from_launch(ctx):
    """As under torchrun, whose agent holds the store."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    os.environ.update(RANK="0", WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    dist.destroy_process_group()
    with lines_of_stderr() as lines, pytest.raises(sw.CommunicationError) as caught:
        sw.shard(Net(), sw.optim.SGD, timeout=TIMEOUT)
    return lines, str(caught.value)


def test_a_rank_that_was_never_started(ranks):
    assert_reported({0: ranks.wreck(1, absent_from_launch)[0]}, "shard", absent=1)


def absent_from_deepspeed_call(ctx):
    dist.barrier(ctx.group)
    dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout = timedelta(seconds=TIMEOUT)
    assert from_all_ranks(ctx.rank) == [0, 1, 2]
    return waiting_in(lambda: from_all_ranks(None), ctx, 1)


def test_a_collective_of_the_deepspeed_layer(ranks):
    first, _, last = ranks.wreck(3, absent_from_deepspeed_call)
    assert_reported({0: first, 2: last}, "from_all_ranks", absent=1)


def absent_from_large_gather(ctx):
    dist.barrier(ctx.group)
    among = transport.Transport([0, 1, 2], timedelta(seconds=TIMEOUT))
    data = torch.zeros(3 << 16)
    return waiting_in(lambda: [work.wait() for work in among.all_gather(data)], ctx, 1)


def test_weights_on_their_way_through_gloo(ranks):
    first, _, last = ranks.run(3, absent_from_large_gather)
    assert_reported({0: first, 2: last}, "wait", absent=1)


def killed(ctx):
    run = Run(ctx, timeout=600, shared_memory=False).train()
    dist.barrier(ctx.group)
    if ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sw.CommunicationError) as caught:
        run.opt.step()
    time.sleep(1)  # The other must not find this one gone too.
    return str(caught.value)


def test_gloo_names_a_dead_rank(ranks):
    first, _, last = ranks.wreck(3, killed)
    for message in (first, last):
        assert "rank 1 is gone" in message
        assert "time" not in message


class PreemptedError(RuntimeError):
    pass


def on_timer(handler):
    signal.signal(signal.SIGUSR1, lambda *_: handler())
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()


def raise_on_timer(kind):
    def handler():
        raise kind("from the handler")

    on_timer(handler)


def interrupted_wait(ctx, kind, shared_memory):
    run = Run(ctx, timeout=20, shared_memory=shared_memory).train()
    if ctx.rank == 0:
        raise_on_timer(kind)
        with pytest.raises(kind, match=r"^from the handler$"):
            run.opt.step()
    dist.barrier(ctx.group)
    message = message_of(sw.Error, run.opt.step)
    dist.barrier(ctx.group)
    return message


@pytest.mark.parametrize(
    ("kind", "shared_memory"),
    [(PreemptedError, True), (PreemptedError, False), (SystemExit, False)],
)
def test_a_handlers_exception_ends_a_wait_as_itself_and_the_others_learn_of_it(
    ranks, kind, shared_memory
):
    first, second = ranks.run(2, interrupted_wait, kind, shared_memory)
    assert "cannot go on" in first
    assert f"interrupted by {kind.__name__}('from the handler')" in first
    assert f"rank 0 gave up after {kind.__name__}: from the handler" in second


def interrupted_shard(ctx):
    if ctx.rank == 0:
        raise_on_timer(PreemptedError)
        with pytest.raises(PreemptedError):
            Run(ctx, timeout=20)
    dist.barrier(ctx.group)


def test_a_handlers_exception_ends_the_wait_in_shard(ranks):
    assert ranks.wreck(2, interrupted_shard) == [None, None]


def handled_in_a_long_wait(ctx, shared_memory):
    run = Run(ctx, shared_memory=shared_memory)
    refusals = []

    def handler():
        refusals.append(message_of(sw.Error, run.opt.zero_grad))
        dist.barrier(ctx.group)

    count = run.backward()
    if ctx.size > 1:
        on_timer(handler) if ctx.rank == 0 else dist.barrier(ctx.group)
    run.opt.step(micro_batches=count)
    return run.outcome(refusals)


@each_transport
def test_a_handler_that_returns_lets_the_wait_go_on_but_cannot_use_the_optimizer(
    ranks, shared_memory
):
    [refusal] = assert_matches(ranks, 2, handled_in_a_long_wait, shared_memory)[0].notes
    assert "set a flag" in refusal


def read_alone(ctx, read, shared_memory):
    run = Run(ctx, rule=ADAMW, timeout=2 * TIMEOUT, shared_memory=shared_memory).train()
    run.backward()
    calls = {"a read of p.grad": run.model.head.bias.grad.norm, "full": run.opt.full_state_dict}
    return waiting_in(calls[read], ctx, absent=1)


@each_transport
@pytest.mark.parametrize("read", ["a read of p.grad", "full"])
def test_a_read_that_cannot_be_served_names_both_places(ranks, read, shared_memory):
    ([notice], error), _ = ranks.wreck(2, read_alone, read, shared_memory)
    for text in (notice, error):
        assert re.search(rf"in {read}.* \(test_waits.py:\d+\)", text)
        assert re.search(r"Rank 1 is in barrier \(test_waits.py:\d+\)", text)
