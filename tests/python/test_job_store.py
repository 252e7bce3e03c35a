"""The job's store may freeze, have a time-out of its own, or outlive a restart."""

import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from shardwise.deepspeed._job import on_first_rank

TRAIN = """
import os, signal, time, torch, shardwise as sw
model = torch.nn.Linear(4, 4)
opt = sw.shard(model, sw.optim.SGD, timeout=TIMEOUT, verbose=False)
def step():
    model(torch.ones(4)).sum().backward()
    opt.step()
step()
"""
FREEZE = """
if os.environ["RANK"] == "0":
    os.kill(os.getpid(), signal.SIGSTOP)
try:
    step()
except sw.CommunicationError as error:
    print(error, flush=True)
"""
CRASH_ONCE = """
if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", "1"):
    raise KeyError
step()
print("done", flush=True)
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.slow
def test_a_wait_times_out_though_the_rank_with_the_store_is_frozen():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_PORT": str(free.getsockname()[1])}
    command = [sys.executable, "-c", TRAIN.replace("TIMEOUT", "10") + FREEZE]
    pair = [
        subprocess.Popen(command, env=job | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        assert "timed out after 10 s" in pair[1].communicate(timeout=120)[0]
    finally:
        for process in pair:
            process.send_signal(signal.SIGKILL)
            process.wait()


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_connects_anew(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAIN.replace("TIMEOUT", "60") + CRASH_ONCE)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    options = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    job = subprocess.run(
        [*launcher, *options, script], env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert job.stdout.count("done") == 2, job.stderr


def slower_than_the_stores_timeout(ctx):
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=1))
    on_first_rank(lambda: time.sleep(2.5))
    return ctx.rank


def test_the_deepspeed_layer_waits_as_long_as_the_process_group(ranks):
    assert ranks.wreck(3, slower_than_the_stores_timeout) == [0, 1, 2]
