"""Whatever goes wrong, all ranks are told, and both the run and the last checkpoint survive.

The C++ tests go through every byte of a file and every system call of a save. These add real
processes. SHARDWISE_KILLS=100 runs the long version of the test that kills them.
"""

import fcntl
import os
import random
import resource
import signal
import threading
import time

import pytest
import torch

import shardwise as sw
from support.checks import assert_same_bits, message_of
from support.models import Bag, Net
from support.pool import Failure, Pool, Rank
from support.training import ADAMW, WINDOW, Run, train


def rmsprop(_optim, model):
    return torch.optim.RMSprop(model.parameters())


def save_step(ctx, path, rule=ADAMW):
    Run(ctx, Net(), rule).train(1).opt.save(path, {"noise": torch.ones(3)})


def refused_load(ctx, path, rule):
    """In the middle of a step, with a gradient that must survive."""
    run = Run(ctx, Net(), rule).train(2)
    count = run.backward()
    message = message_of(sw.InvalidInput, run.opt.load, path)
    run.opt.step(micro_batches=count)
    return run.outcome(notes=message)


def flip_a_late_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 0x10
    path.write_bytes(data)


def flip_an_attached_byte(path):
    """The first tensors of a part are those of a user's optimizer."""
    data = bytearray(path.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("rule", "name", "damage"),
    [
        (ADAMW, "manifest.json", flip_a_late_byte),
        (ADAMW, "save1-rank0.safetensors", lambda path: os.truncate(path, 100)),
        (ADAMW, "save1-rank1.safetensors", os.remove),
        (rmsprop, "save1-rank1.safetensors", flip_an_attached_byte),
    ],
    ids=["altered", "truncated", "missing", "custom"],
)
def test_a_damaged_file_is_named_on_all_ranks(ranks, tmp_path, rule, name, damage):
    ranks.run(2, save_step, tmp_path, rule)
    damage(tmp_path / name)
    [undisturbed] = ranks.run(1, train, Net(), rule, steps=3)
    for outcome in ranks.run(3, refused_load, tmp_path, rule):
        assert f"'{tmp_path / name}'" in outcome.notes
        assert_same_bits(outcome.masters, undisturbed.masters)


def test_a_users_optimizer_and_a_built_in_rule_refuse_each_other(ranks, tmp_path):
    for saving, loading in [(ADAMW, rmsprop), (rmsprop, ADAMW)]:
        ranks.run(1, save_step, tmp_path, saving)
        for outcome in ranks.run(2, refused_load, tmp_path, loading):
            assert "is of another optimizer: it was saved by" in outcome.notes


def save_with_little_room(ctx, path, short_rank, room):
    run = Run(ctx, Net(), ADAMW).train(1)
    run.opt.save(path, "old")
    run.train(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if ctx.rank == short_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        message = message_of(sw.InvalidInput, run.opt.save, path, "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    outcome = run.train(1).outcome(notes=message)
    assert run.opt.load(path) == "old"
    return outcome


@pytest.mark.parametrize(("short_rank", "room"), [(0, 0), (1, 5000)])
def test_a_full_disk_on_one_rank(ranks, tmp_path, short_rank, room):
    [undisturbed] = ranks.run(1, train, Net(), ADAMW, steps=3)
    for outcome in ranks.run(2, save_with_little_room, tmp_path, short_rank, room):
        assert outcome.notes.startswith(f"on rank {short_rank}: cannot write '{tmp_path}/save2-")
        assert_same_bits(outcome.masters, undisturbed.masters)
    assert len(list(tmp_path.iterdir())) == 3


def large_run(ctx):
    return Run(ctx, Bag([(700, 1000), (5,)]), ADAMW, bucket_size=None)


def save_until_killed(ctx, path, victims, fraction, wait):
    run = large_run(ctx).train(1, window=2)
    start = time.perf_counter()
    run.opt.save(path, 1)
    duration = time.perf_counter() - start
    run.train(1, window=2)
    if ctx.rank in victims:
        threading.Timer(fraction * duration, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        run.opt.save(path, 2, wait=wait)


@pytest.mark.parametrize("wait", [True, False])
def test_after_sigkill_the_old_or_the_new_checkpoint_loads(tmp_path, wait):
    with Rank() as ctx, Pool(2) as pool:
        run = large_run(ctx)
        expected = {step: run.train(1, window=2).outcome().masters for step in (1, 2, 3)}
        for seed in range(int(os.environ.get("SHARDWISE_KILLS", "2"))):
            victims = [(0,), (1,), (0, 1)][seed % 3]
            fraction = random.Random(seed).random()
            ends = pool.wreck(2, save_until_killed, tmp_path, victims, fraction, wait)
            assert Failure(f"died with code -{signal.SIGKILL:d}") in ends, ends

            step = run.opt.load(tmp_path)
            print(f"seed {seed}: step {step} among {len(list(tmp_path.iterdir()))} files")
            assert_same_bits(run.outcome().masters, expected[step])
            run.dealt = 2 * step
            assert_same_bits(run.train(1, window=2).outcome().masters, expected[step + 1])


def save_alone(ctx, path):
    run = Run(ctx, Net(), ADAMW, timeout=6).train(1)
    run.opt.save(path, "old")
    if ctx.rank == 1:
        return torch.distributed.barrier(ctx.group)
    message = message_of(sw.CommunicationError, run.opt.save, path, "new")
    torch.distributed.barrier(ctx.group)
    assert "cannot go on" in message_of(sw.Error, run.opt.load, path)
    return message


def test_only_rank_0_calls_save(tmp_path):
    with Pool(2) as pool, Rank() as ctx:
        assert "could not reach the other ranks in save" in pool.run(2, save_alone, tmp_path)[0]
        assert Run(ctx, Net(), ADAMW).opt.load(tmp_path) == "old"


def save_while_the_other_steps(ctx, path):
    run = Run(ctx)
    if ctx.rank == 0:
        return message_of(sw.InvalidInput, run.opt.save, path)
    return message_of(sw.InvalidInput, run.train, window=WINDOW)


def test_only_rank_0_calls_save_and_the_others_train_on(ranks, tmp_path):
    for message in ranks.run(2, save_while_the_other_steps, tmp_path):
        assert "rank 0 called save while rank 1 called step; every rank must call" in message


def save_apart(ctx, root):
    return message_of(sw.InvalidInput, Run(ctx).opt.save, root / str(ctx.rank))


@pytest.mark.parametrize("existing", [False, True])
def test_ranks_that_do_not_share_the_folder(ranks, tmp_path, existing):
    if existing:
        (tmp_path / "1").mkdir()
    for message in ranks.run(2, save_apart, tmp_path):
        assert "all ranks must save to one shared folder" in message
    assert not list(tmp_path.glob("*/*"))


def test_paths_that_cannot_be_saved_to(tmp_path):
    (tmp_path / "manifest.json").write_text("someone else's")
    (tmp_path / "busy").mkdir()
    with Rank() as ctx:
        lock = os.open(tmp_path / "busy" / "save.lock", os.O_WRONLY | os.O_CREAT)
        ctx.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        opt = Run(ctx).opt
        for path, why in [
            (tmp_path, "belongs to no checkpoint, and would be overwritten"),
            (tmp_path / "manifest.json" / "below", "exists, but is not a folder"),
            (tmp_path / "busy", "another job is saving to"),
            ("", "path must name a folder"),
            (None, "path must name a folder"),
        ]:
            assert why in message_of(sw.InvalidInput, opt.save, path)
        opt.save(f"{tmp_path}/fine/")
    assert (tmp_path / "manifest.json").read_text() == "someone else's"


def test_a_parameter_that_was_replaced_after_shard_is_refused(tmp_path):
    with Rank() as ctx:
        run = Run(ctx)
        run.model.first.bias = torch.nn.Parameter(torch.zeros(24))
        message = message_of(sw.InvalidInput, run.opt.save, tmp_path)
    assert "'first.bias' is no longer the parameter that was sharded" in message
