"""Starting under torchrun, and ranks that die or never come."""

import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import shardwise as sw
from support.checks import assert_close, message_of, reference
from support.pool import LOOPBACK, Failure, Rank
from support.training import LAMB, Run, train

TIMEOUT = 3
SLACK = 10  # for a busy machine; torch's own time-out is half an hour

SCRIPT = """
import os, pickle, sys
from support.pool import Rank
from support.training import LAMB, train

ctx = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
outcome = train(ctx, rule=LAMB, verbose=True)
with open(os.path.join(sys.argv[1], f"rank{ctx.rank}"), "wb") as file:
    pickle.dump(outcome, file)
"""


def test_torchrun_needs_no_set_up_or_tear_down(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launch = subprocess.run(
        [*torchrun, *options, tmp_path / "job.py", tmp_path],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert launch.returncode == 0, launch.stderr
    assert launch.stderr.lower().count("2 ranks") == 1, launch.stderr
    outcomes = [pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(2)]
    assert_close(outcomes, reference(train, rule=LAMB))


def seconds_to_fail(fn, *args, **kwargs):
    start = time.monotonic()
    message_of(sw.CommunicationError, fn, *args, **kwargs)
    return time.monotonic() - start


def die_midway(ctx, stage):
    run = Run(ctx, stage=stage, timeout=2 * TIMEOUT).train()
    dist.barrier(ctx.group)
    if ctx.rank == 2:
        os._exit(1)
    return seconds_to_fail(run.train)


@pytest.mark.parametrize("stage", [0, 2])
def test_dead_rank_is_an_error_on_the_others(ranks, stage):
    *others, dead = ranks.wreck(3, die_midway, stage)
    assert dead == Failure("died with code 1")
    for seconds in others:
        assert not isinstance(seconds, Failure), seconds.report
        assert seconds < 2 * TIMEOUT + SLACK


def stay_away(ctx, call, folder):
    run = Run(ctx, timeout=TIMEOUT).train() if call == "step" else None
    if ctx.rank == 2:
        # Stays alive and connected, so that only the time-out can free the others.
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.05)
        return None
    try:
        return seconds_to_fail(run.train) if run else seconds_to_fail(Run, ctx, timeout=TIMEOUT)
    finally:
        (folder / str(ctx.rank)).touch()


@pytest.mark.parametrize("call", ["shard", "step"])
def test_absent_rank_is_an_error_within_the_time_out(ranks, call, tmp_path):
    *others, _ = ranks.wreck(3, stay_away, call, tmp_path)
    for seconds in others:
        assert not isinstance(seconds, Failure), seconds.report
        assert seconds < TIMEOUT + SLACK
    assert max(others) > 0.8 * TIMEOUT


def launched_without_its_peer(ctx):
    dist.destroy_process_group()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    return seconds_to_fail(Run, Rank(0, 2), timeout=TIMEOUT)


def test_rank_that_was_never_started_is_an_error_within_the_time_out(ranks):
    [seconds] = ranks.wreck(1, launched_without_its_peer)
    assert not isinstance(seconds, Failure), seconds.report
    assert seconds < TIMEOUT + SLACK
