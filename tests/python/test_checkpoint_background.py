"""`save(wait=False)` writes what `save` would have, while training goes on, and loses no error."""

import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwise as sw
from shardwise._base.native import core
from support.checks import assert_close, assert_same_bits, message_of, reference
from support.models import Bag, Net, Tower, fill
from support.optimizers import Own, Shampoo
from support.pool import LOOPBACK, Failure, Pool, Rank
from support.training import ADAMW, LAMB, Rule, Run, train

FAILED = "with wait=False failed"


@contextmanager
def held_back():
    """A save that starts in this block writes nothing until the event is set, or the block ends."""
    go, run = threading.Event(), threading.Thread.run

    def late(thread):
        if thread.name == "shardwise-save":
            go.wait()
        run(thread)

    try:
        with mock.patch.object(threading.Thread, "run", late):
            yield go
    finally:
        go.set()


@contextmanager
def slowed():
    """Holds a save back for long enough that a call which did not wait for it would show."""
    with held_back() as go:
        threading.Timer(0.3, go.set).start()
        yield


def sleep_until_the_end(folder):
    """Calls nothing of shardwise, so the save gets no help from this thread."""
    while (folder / "save.lock").exists():
        time.sleep(0.01)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def extra_of(folder):
    with Rank() as ctx:
        return Run(ctx, Net(), ADAMW).opt.load(folder)


def tower(dtype):
    model = Tower(depth=2).to(dtype)
    model.blocks[0].up.requires_grad_(False)
    model.register_buffer("seen", torch.arange(3))
    model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    return model


def large():
    return Bag([(700, 1000), (5,)])


def two_optimizers(optim, model):
    first, *others = model.parameters()
    return [torch.optim.RMSprop([first]), optim.AdamW(others)]


def save_both_ways(ctx, root, rule, dtype, frozen=True, **options):
    run = Run(ctx, tower(dtype), rule, **options).train(3)
    extra = {"noise": torch.ones(3)}
    assert run.opt.save(root / "waited", extra, frozen=frozen) is None
    with held_back():
        handle = run.opt.save(root / "background", extra, wait=False, frozen=frozen)
        extra["noise"].zero_()
        run.model.seen += 1
        run.opt.param_groups[0]["lr"] /= 2
        run.train(2)
        assert os.listdir(root / "background") == ["save.lock"]
        torch.distributed.barrier(ctx.group)
    handle.wait()


CASES = {
    "stage 0": (ADAMW, torch.float32, {"stage": 0}),
    "stage 1, fp16": (LAMB, torch.float16, {"stage": 1, "loss_scale": 128}),
    "stage 2, cpu": (ADAMW, torch.bfloat16, {"offload": "cpu"}),
    "stage 3, disk": (ADAMW, torch.bfloat16, {"stage": 3, "offload": "disk"}),
    "param_dtype": (ADAMW, torch.float32, {"stage": 3, "param_dtype": torch.bfloat16}),
    "overlap_step": (ADAMW, torch.bfloat16, {"overlap_step": True}),
    "not frozen": (ADAMW, torch.float32, {"frozen": False, "shared_memory": False}),
    "custom": (Own(Shampoo, lr=0.02), torch.float32, {}),
    "compressed": (
        Rule("OneBitAdam", freeze_step=2, betas=(0.9, 0.5)),
        torch.float32,
        {"stage": 0},
    ),
    "list": (two_optimizers, torch.bfloat16, {"stage": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_those_of_the_moment_of_the_call(ranks, tmp_path, case):
    rule, dtype, options = CASES[case]
    if options.get("offload") == "disk":
        options = options | {"offload_dir": tmp_path}
    ranks.run(3, save_both_ways, tmp_path, rule, dtype, **options)
    assert "manifest.json" in files_in(tmp_path / "waited")
    assert files_in(tmp_path / "background") == files_in(tmp_path / "waited")


def test_a_tensor_of_several_pieces_has_the_same_bytes(tmp_path):
    with Rank() as ctx:
        opt = Run(ctx, large(), ADAMW, bucket_size=None).train(1, window=1).opt
        opt.save(tmp_path / "waited")
        opt.save(tmp_path / "background", wait=False).wait()
    assert files_in(tmp_path / "background") == files_in(tmp_path / "waited")


def save_and_train_on(ctx, path, stage):
    run = Run(ctx, Net(), ADAMW, stage=stage).train(2)
    quiet = run.train(1).opt.last_step.bytes_sent
    with held_back():
        run.opt.save(path, run.dealt, wait=False)
        run.train(1)
    sleep_until_the_end(path)
    core.Checkpoint(path).verify_all()
    assert run.train(1).opt.last_step.bytes_sent == quiet
    return run.outcome()


def resume(ctx, model, path, steps):
    run = Run(ctx, fill(model, seed=5), ADAMW, bucket_size=None)
    run.dealt = run.opt.load(path)
    return run.train(steps).outcome()


@pytest.mark.parametrize(("size", "stage"), [(1, 2), (2, 1), (3, 3)])
def test_the_run_and_its_resumption_both_match_plain_torch(ranks, tmp_path, size, stage):
    expected = reference(train, Net(), ADAMW, steps=5)
    assert_close(ranks.run(size, save_and_train_on, tmp_path, stage), expected)
    assert_close(ranks.run(2, resume, Net(), tmp_path, 2), expected)


def calls_that_wait(ctx, path):
    run = Run(ctx, Net(), ADAMW).train(1)
    with slowed():
        run.opt.save(path, 1, wait=False)
        assert run.opt.load(path) == 1
    with slowed():
        run.opt.save(path, 2, wait=False)
        run.opt.save(path, 3)
    with slowed():
        handle = run.opt.save(path, 4, wait=False)
        if ctx.rank == 1:
            handle.wait()
            assert "save4-rank0" in (path / "manifest.json").read_text()
        run.train(1)
    with slowed():
        run.opt.save(path, 5, wait=False)
        run.opt.close()
        assert "save5-rank0" in (path / "manifest.json").read_text()


def test_save_load_and_close_wait_and_one_rank_may_wait_alone(ranks, tmp_path):
    ranks.run(2, calls_that_wait, tmp_path)
    assert extra_of(tmp_path) == 5


def drop_and_load(ctx, path):
    with slowed():
        opt = sw.shard(Net(), sw.optim.AdamW, group=ctx.group, verbose=False)
        opt.save(path, "dropped", wait=False)
        del opt
        gc.collect()
        return Run(ctx, Net(), ADAMW).opt.load(path)


def test_the_save_of_a_dropped_optimizer_is_there_for_the_next(ranks, tmp_path):
    assert ranks.run(2, drop_and_load, tmp_path) == ["dropped"] * 2


def save_two_at_once(ctx, root):
    first, second = Run(ctx, Net(), ADAMW).opt, Run(ctx, Net(), ADAMW).opt
    with held_back():
        first.save(root / "first", 1, wait=False)
        second.save(root / "second", 2, wait=False)


def test_two_optimizers_do_not_wait_for_each_other(ranks, tmp_path):
    ranks.run(2, save_two_at_once, tmp_path)
    assert [extra_of(tmp_path / name) for name in ("first", "second")] == [1, 2]


def test_a_relative_path_is_that_of_the_moment_of_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Rank() as ctx, held_back():
        Run(ctx, Net(), ADAMW).opt.save("latest", "here", wait=False)
        monkeypatch.chdir(tmp_path / "latest")
    assert extra_of(tmp_path / "latest") == "here"


def fail_on_rank_1(ctx, path, call):
    run = Run(ctx, Net(), ADAMW, stage=3).train(1)
    opt = run.opt
    opt.save(path, "old")
    obstacle = path / "save2-rank1.safetensors"
    with held_back():
        handle = opt.save(path, "new", wait=False)
        if ctx.rank == 1:
            obstacle.mkdir()
    sleep_until_the_end(path)
    if ctx.rank == 1:
        obstacle.rmdir()
    outcome = run.train(1).outcome()
    if call == "wait on rank 0" and ctx.rank == 0:
        assert FAILED in message_of(sw.InvalidInput, handle.wait)
    calls = {"wait": handle.wait, "load": lambda: opt.load(path), "close": opt.close}
    outcome.notes = message_of(sw.InvalidInput, calls.get(call, lambda: opt.save(path, "next")))
    if call == "close":
        assert_same_bits(dict(run.model.named_parameters()), outcome.weights)
    else:
        assert opt.load(path) == "old"
        opt.save(path.parent / "other", wait=False).wait()
    assert FAILED in message_of(sw.InvalidInput, handle.wait)
    return outcome


@pytest.mark.parametrize("call", ["wait", "save", "load", "close", "wait on rank 0"])
def test_a_write_error_on_one_rank_is_raised_once_on_all(ranks, tmp_path, call):
    path = tmp_path / "latest"
    outcomes = ranks.run(3, fail_on_rank_1, path, call)
    assert_close(outcomes, reference(train, Net(), ADAMW, steps=2))
    for outcome in outcomes:
        assert f"the save to '{path}' {FAILED}: on rank 1: cannot create '{path}/" in outcome.notes
    assert extra_of(path) == "old"
    assert len(os.listdir(path)) == 4


def refusals(ctx, path):
    opt = Run(ctx, Net(), ADAMW).opt
    messages = [
        message_of(sw.InvalidInput, opt.save, path, wait=ctx.rank == 0),
        message_of(sw.InvalidInput, opt.save, path, lambda: 0, wait=False),
        message_of(sw.InvalidInput, opt.save, Path(__file__) / "below", wait=False),
    ]
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        messages.append(message_of(sw.InvalidInput, opt.save, path, wait=False))
    opt.save(path, "fine", wait=False)
    return messages


def test_bad_input_is_refused_by_the_call_itself(ranks, tmp_path):
    causes = ["differ in `wait`", "cannot be saved", "is not a folder", "has been destroyed"]
    for messages in ranks.run(2, refusals, tmp_path):
        for cause, message in zip(causes, messages, strict=True):
            assert cause in message
    assert extra_of(tmp_path) == "fine"


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def watch_memory(ctx, path):
    opt = Run(ctx, Bag([(4096, 4096)]), ADAMW, bucket_size=None).train(1, window=1).opt
    share = 3 * 4 * 4096**2
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes() + share // 2, limits[1]))
    try:
        assert "out of host memory" in message_of(sw.InvalidInput, opt.save, path, wait=False)
        opt.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    with held_back():
        handle = opt.save(path, wait=False)
        with_copy = mapped_bytes()
        if (child := os.fork()) == 0:
            os._exit(0 if mapped_bytes() < with_copy - 0.9 * share else 1)
        assert os.waitpid(child, 0)[1] == 0, "a forked process keeps the copy"
    handle.wait()
    assert mapped_bytes() < with_copy - share / 2


def test_the_copy_is_held_only_by_this_process_and_for_the_write(ranks, tmp_path):
    ranks.run(1, watch_memory, tmp_path)


def be_late(ctx, path):
    opt = Run(ctx, Net(), ADAMW, timeout=6).opt
    with held_back() as go:
        handle = opt.save(path, "late", wait=False)
        if ctx.rank == 0:
            go.set()
            message_of(sw.CommunicationError, handle.wait)
        torch.distributed.barrier(ctx.group)
    message = message_of(sw.CommunicationError, handle.wait)
    opt.save(path, "in time", wait=False).wait()
    return message


def test_after_a_time_out_the_next_save_connects_anew(ranks, tmp_path):
    assert "the wait for rank 1 timed out" in ranks.run(2, be_late, tmp_path)[0]
    assert extra_of(tmp_path) == "in time"
    assert len(os.listdir(tmp_path)) == 3


def die_while_writing(ctx, path, victim):
    run = Run(ctx, large(), ADAMW, bucket_size=None).train(2)
    run.opt.save(path, run.dealt)
    run.train(1)
    if ctx.rank == victim:
        # The kernel now kills this process at the write that passes the limit.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with held_back():
        handle = run.opt.save(path, run.dealt, wait=False)
        run.train(1)
        torch.distributed.barrier(ctx.group)
    return message_of(sw.CommunicationError, handle.wait)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_in_mid_write_leaves_the_old_checkpoint(ranks, tmp_path, victim):
    ends = Pool(2).wreck(2, die_while_writing, tmp_path, victim)
    assert ends[victim] == Failure(f"died with code -{signal.SIGXFSZ:d}")
    assert f"rank {victim} is gone" in ends[1 - victim]
    assert (tmp_path / f"save2-rank{victim}.safetensors").stat().st_size == 1 << 20
    expected = reference(train, large(), ADAMW, steps=3)
    assert_close(ranks.run(3, resume, large(), tmp_path, 1), expected)


SCRIPT = """
import atexit, os, resource, sys, threading, time
import torch
import shardwise as sw

path, ending = sys.argv[1:]
opt = sw.shard(torch.nn.Linear(64, 64), torch.optim.AdamW, verbose=False)
run = threading.Thread.run

def late(thread):
    if thread.name == "shardwise-save":
        threading.main_thread().join()
        time.sleep(0.5 * int(os.environ.get("RANK", 1)))
    run(thread)

threading.Thread.run = late
if ending == "full disk":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
if ending == "atexit":
    atexit.register(opt.save, path, wait=False)
else:
    opt.save(path, wait=False)
if ending == "destroy":
    torch.distributed.destroy_process_group()
if ending == "raise":
    raise SystemExit(3)
"""


def run_script(folder, ending, *launcher):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, *launcher, folder / "script.py", folder / "latest", ending]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("ending", "status"), [("raise", 3), ("atexit", 0)])
def test_a_script_that_ends_at_once_leaves_a_whole_checkpoint(tmp_path, ending, status):
    ended = run_script(tmp_path, ending)
    assert ended.returncode == status, ended.stderr
    core.Checkpoint(tmp_path / "latest").verify_all()


@pytest.mark.parametrize("ending", ["plain", "destroy"])
@pytest.mark.slow
def test_a_job_that_ends_at_once_leaves_a_whole_checkpoint(tmp_path, ending):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    ended = run_script(tmp_path, ending, "-m", "torch.distributed.run", *options)
    assert ended.returncode == 0, ended.stderr
    checkpoint = core.Checkpoint(tmp_path / "latest")
    checkpoint.verify_all()
    assert checkpoint.manifest.ranks == 2


def test_an_error_that_nothing_raised_fails_the_script(tmp_path):
    ended = run_script(tmp_path, "full disk")
    assert ended.returncode == 1
    assert f"exiting with status 1, as the save to '{tmp_path}/latest' {FAILED}" in ended.stderr
    assert not os.listdir(tmp_path / "latest")
