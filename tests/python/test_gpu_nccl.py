"""Real NCCL calls, on two GPUs or on one that the ranks share. Without a GPU, Gloo stands in."""

import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu.nccl import take_gpu
from shardwise._base.native import core
from shardwise._distributed.transport import Transport
from support.checks import assert_matches, assert_same_bits, message_of
from support.gpu import DEVICE, masters_of, start, train, train_language_model
from support.optimizers import Layerwise, Own
from support.pool import Pool
from support.training import Rule

LIBRARY = "NCCL" if DEVICE == "cuda" else "Gloo"
# On a shared card each collective waits for the other rank's turn, so these send few.
OPTIONS = {"bucket_size": 8192, "shared_memory": False, "timeout": 60}


@pytest.fixture(scope="module")
def pool():
    """Of its own, since NCCL's settings last as long as a process."""
    with Pool(2, timeout=90) as ranks:
        yield ranks


def prepare(ctx):
    if DEVICE == "cuda":
        take_gpu(ctx.rank, 2)


def on_nccl(ctx, scenario, *args, **options):
    prepare(ctx)
    return scenario(ctx, *args, **options)


@pytest.fixture
def ranks(pool):
    class Prepared:
        @staticmethod
        def run(n, scenario, *args, **options):
            return pool.run(n, on_nccl, scenario, *args, **options)

    return Prepared


class CopyBack:
    def __init__(self, buffers, copies):
        self.pairs = list(zip(buffers, copies, strict=True))

    def wait(self):
        for buffer, copy in self.pairs:
            buffer.copy_(copy)


class OnDevice(Transport):
    """Moves every buffer to the device, since the transports' suite has them in host memory."""

    def split(self, members):
        part = super().split(members)
        part.__class__ = OnDevice
        return part

    def _through_device(self, collective, buffers, *arguments):
        copies = [buffer.to(DEVICE, copy=True) for buffer in buffers]
        return [*collective(*copies, *arguments), CopyBack(buffers, copies)]

    def all_to_all(self, send, receive, *counts):
        return self._through_device(super().all_to_all, [send, receive], *counts)

    def all_gather(self, data):
        return self._through_device(super().all_gather, [data])

    def reduce_scatter(self, send, receive):
        return self._through_device(super().reduce_scatter, [send, receive])

    def broadcast(self, data, root):
        return self._through_device(super().broadcast, [data], root)


def conformance(ctx):
    ranks = core.Communicator.over(OnDevice(range(ctx.size), timedelta(seconds=60)))
    return ranks.check_conformance(), ranks.name


@pytest.mark.parametrize("n", [1, 2], ids=["one_rank", "two_ranks"])
def test_conformance(ranks, n):
    for passed, name in ranks.run(n, conformance):
        assert name.startswith(LIBRARY)
        assert {"uneven_all_to_all", "transfers_overlap", "subgroups_are_separate"} <= set(passed)


def every_dtype(ctx):
    transport, expected = Transport(range(ctx.size), timedelta(seconds=60)), []
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.uint8):
        sent = torch.arange(100, device=DEVICE).to(dtype)
        received = torch.zeros_like(sent)
        for work in transport.all_to_all(sent, received, [100], [100]):
            work.wait()
        expected.append(received.tolist())
    return expected, transport.name


def test_one_rank_sends_itself_every_dtype(ranks):
    [(received, name)] = ranks.run(1, every_dtype)
    assert name.startswith(LIBRARY)
    assert received == [list(range(100))] * 4


def trained_and_described(ctx, *args, **options):
    run = start(ctx, DEVICE, *args, **OPTIONS, **options).train(4)
    return masters_of(run), run.opt.describe()


def assert_cpus_bits(ranks, expected, *args, **options):
    for masters, description in ranks.run(2, trained_and_described, *args, **options):
        assert LIBRARY in description
        assert "through host memory" not in description
        assert_same_bits(masters, expected)


@pytest.mark.parametrize(
    ("stage", "offload"), [(0, None), (1, None), (2, None), (3, None), (2, "cpu"), (3, "disk")]
)
def test_sharded(ranks, tmp_path, stage, offload):
    [expected] = ranks.run(1, train, "cpu")
    folder = tmp_path if offload == "disk" else None
    assert_cpus_bits(ranks, expected, stage=stage, offload=offload, offload_dir=folder)


def test_compressed(ranks):
    options = {"rule": Rule("OneBitLamb", freeze_step=2, betas=(0.9, 0.5)), "stage": 0}
    expected = ranks.run(2, train, "cpu", **OPTIONS, **options)[0]
    assert_cpus_bits(ranks, expected, **options)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (Own(torch.optim.SGD, lr=0.5, momentum=0.9), {"stage": 3}),
        (Own(torch.optim.SGD, lr=0.5), {"reduce": "native"}),
        (Own(Layerwise, lr=0.02), {}),
    ],
    ids=["stage3", "reduce_scatter", "own_optimizer"],
)
def test_training_matches_plain_pytorch(ranks, rule, options):
    assert_matches(ranks, 2, train_language_model, rule, **OPTIONS, **options)


def wait_for_an_absent_root(ctx):
    # Connecting has the same limit, and takes NCCL some seconds.
    seconds = 15 if DEVICE == "cuda" else 2
    tensor = torch.ones(1000, device=DEVICE)
    dist.barrier(ctx.group)
    transport = Transport(range(2), timedelta(seconds=seconds))

    def broadcast():
        for work in transport.broadcast(tensor, 0):
            work.wait()
        tensor.sum().item()

    def broadcast_twice():
        """On a GPU, the failure shows at the next call."""
        broadcast()
        broadcast()

    broadcast()
    message = message_of(RuntimeError, broadcast_twice) if ctx.rank == 1 else None
    dist.barrier(ctx.group)
    return message


def test_a_time_out_raises_and_the_process_lives(pool):
    answers = pool.wreck(2, on_nccl, wait_for_an_absent_root)
    assert [type(answer) for answer in answers] == [type(None), str], answers
    assert re.search("timed? ?out", answers[1], re.IGNORECASE)


OWN_COLLECTIVES = f"""
import os, torch, torch.distributed as dist, shardwise as sw
from benchmarks.gpu.nccl import take_gpu
if "{DEVICE}" == "cuda":
    take_gpu(int(os.environ["RANK"]), 2)
opt = sw.shard(torch.nn.Linear(4, 4, device="{DEVICE}"), sw.optim.SGD, timeout=60, verbose=False)
dist.new_group([0], backend="gloo")
total = torch.ones(1, device="{DEVICE}")
dist.all_reduce(total)
os.write(1, (dist.get_backend_config() + " " + str(total.item())).encode())
"""


@pytest.mark.slow
def test_the_default_group_that_shard_starts_serves_the_user_and_ends(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(OWN_COLLECTIVES)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", "")])
    job = subprocess.run(
        [*launcher, "--standalone", "--nproc-per-node=2", script],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count(f"cuda:{LIBRARY.lower()} 2.0") == 2
