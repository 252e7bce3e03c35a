"""Ranks of one host talk through memory that has no name, and is theirs alone."""

import contextlib
import os
import signal
import stat
from pathlib import Path

import pytest
import torch.distributed as dist

import shardwise as sw
from support.checks import assert_same_bits, message_of
from support.models import Tower
from support.pool import Failure, Pool
from support.training import LAMB, Run


def segments():
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            if "memfd:shardwise" in os.readlink(link):
                found.append(link.stat())
    return found


def train_and_describe(ctx, **options):
    run = Run(ctx, Tower(), LAMB, clip_norm=0.1, **options).train(3)
    return run.outcome(run.opt.describe())


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gloo_alone_gives_the_same_bits(ranks, stage):
    shared = ranks.run(3, train_and_describe, stage=stage)[0]
    plain = ranks.run(3, train_and_describe, stage=stage, shared_memory=False)[0]
    assert_same_bits(shared.masters, plain.masters)
    assert "over Gloo and shared memory" in shared.notes
    assert "shared memory" not in plain.notes


def inspect_segment(ctx):
    before = {status.st_ino for status in segments()}
    run = Run(ctx).train()
    [status] = [status for status in segments() if status.st_ino not in before]
    run.opt.close()
    remains = any(other.st_ino == status.st_ino for other in segments())
    return stat.S_IMODE(status.st_mode), status.st_nlink, remains


def test_only_its_user_can_read_it_and_it_has_no_name_to_leave_behind():
    with Pool(2) as ranks:  # An engine of another test would share its connections.
        assert ranks.run(2, inspect_segment) == [(0o600, 0, False)] * 2


def killed(ctx):
    run = Run(ctx, timeout=600).train()
    if ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return message_of(sw.CommunicationError, run.train)


def test_a_killed_rank_is_noticed_long_before_the_timeout(ranks):
    message, dead = ranks.wreck(2, killed)
    assert isinstance(dead, Failure)
    assert "rank 1 is gone" in message


def interrupted(ctx):
    run = Run(ctx, timeout=600).train()
    if ctx.rank == 1:
        return dist.barrier(ctx.group)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    message_of(KeyboardInterrupt, run.opt.step)
    dist.barrier(ctx.group)
    return message_of(sw.Error, run.opt.step)


def test_ctrl_c_ends_a_wait(ranks):
    assert "cannot go on" in ranks.wreck(2, interrupted)[0]
