"""How NCCL is chosen, started and ended. The backend is a fake, so none of this needs a GPU."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

import shardwise as sw
from shardwise import deepspeed
from shardwise._base.native import core
from shardwise._distributed.transport import Transport
from support.checks import message_of
from support.fake_nccl import Nccl211, Nccl216, fake_nccl, on_gpu
from support.pool import LOOPBACK

TIMEOUT = timedelta(seconds=30)


def used_on_gpu(members, index):
    transport = Transport(members, TIMEOUT)
    transport.reduce_scatter(on_gpu(index), on_gpu(index))
    return transport


def name_of_line(ctx, gpus, hosts, available):
    with fake_nccl(available=available), mock.patch.dict(os.environ, NCCL_HOSTID=hosts[ctx.rank]):
        transport = Transport([0, 1], TIMEOUT)
        return transport._backend_for(on_gpu(gpus[ctx.rank])).name


@pytest.mark.parametrize(
    ("gpus", "hosts", "available", "name"),
    [
        ([0, 1], "aa", True, "NCCL, and Gloo"),
        ([0, 0], "aa", True, "share a GPU"),
        ([0, 0], "ab", True, "NCCL, and Gloo"),
        ([0, 1], "aa", False, "has no NCCL"),
    ],
)
def test_nccl_is_used_where_it_can_be_and_the_name_says_so(ranks, gpus, hosts, available, name):
    for found in ranks.run(2, name_of_line, gpus, hosts, available):
        assert name in found


def bound_gpu(ctx, kind):
    if ctx.rank == 0:
        return None
    with fake_nccl(kind) as made:
        used_on_gpu([1, 2], ctx.rank)
        return made[0].device


@pytest.mark.parametrize("kind", [Nccl211, Nccl216])
def test_a_subgroup_binds_its_own_gpus(ranks, kind):
    assert ranks.run(3, bound_gpu, kind)[1:] == [torch.device("cuda:1"), torch.device("cuda:2")]


@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="an older PyTorch, or no NCCL")
def test_the_fake_has_the_real_backends_calls():
    assert "device_id: torch.device" in dist.ProcessGroupNCCL2.__init__.__doc__
    assert {"abort", "get_error", "eager_connect_single_device"} <= set(dir(dist.ProcessGroupNCCL))


def collected_with_work_in_flight(ctx):
    with fake_nccl() as made:
        used_on_gpu([0, 1], ctx.rank)
    [backend] = made
    [work] = backend.works
    assert backend.ending is None
    assert work.polled.wait(10)
    assert backend.ending is None
    work.done = True
    assert backend.ended.wait(10)
    return backend.ending


def test_garbage_collection_aborts_once_the_work_is_done(ranks):
    assert ranks.run(2, collected_with_work_in_flight) == ["abort"] * 2


def after_a_failure(ctx, error):
    # torchrun sets this.
    with fake_nccl() as made, mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="1"):
        transport = used_on_gpu([0, 1], ctx.rank)
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    [backend] = made
    assert (backend.error_handling, backend.timeout) == ("2", TIMEOUT)
    backend.error = getattr(ErrorType, error)
    buffer = on_gpu(ctx.rank)
    return message_of(sw.CommunicationError, transport.reduce_scatter, buffer, buffer)


@pytest.mark.parametrize(
    ("error", "words"), [("TIMEOUT", "timed out after 30 s"), ("COMM_ERROR", "lost its connection")]
)
def test_the_watchdog_leaves_the_process_alive_and_its_finding_is_raised(ranks, error, words):
    for message in ranks.run(2, after_a_failure, error):
        assert words in message


def exchange_after_a_failure(ctx, shared_memory):
    transport = Transport([0, 1], TIMEOUT)
    everyone = core.Communicator.over(transport)
    if shared_memory:
        everyone = everyone.with_shared_memory(30)
    with fake_nccl() as made:
        part = transport.split([0, 1])
        part.reduce_scatter(on_gpu(ctx.rank), on_gpu(ctx.rank))
    everyone.gather_texts("")
    made[0].error = ErrorType.TIMEOUT
    return message_of(sw.CommunicationError, everyone.gather_texts, "")


@pytest.mark.parametrize("shared_memory", [False, True])
def test_no_norm_is_agreed_on_after_a_collective_on_the_gpu_has_failed(ranks, shared_memory):
    for message in ranks.run(2, exchange_after_a_failure, shared_memory):
        assert "NCCL collective timed out" in message


kept = []


class StartedError(Exception):
    pass


def default_group(ctx, entry, gpus, port):
    """What `init_process_group` is asked for."""
    dist.destroy_process_group()
    gpu = torch.device("cuda", gpus[ctx.rank])
    os.environ.update(RANK=str(ctx.rank), WORLD_SIZE="2", LOCAL_RANK=str(gpu.index))
    if entry == "shard":  # The DeepSpeed layer takes its GPU from there.
        os.environ["LOCAL_RANK"] = str(ctx.rank)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with torch.device("meta"):
        model = torch.nn.Linear(2, 2)
    with (
        fake_nccl(),
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, current_device=lambda: gpu.index, set_device=str
        ),
        mock.patch.object(dist, "init_process_group", side_effect=StartedError) as start,
        pytest.raises(StartedError),
    ):
        sw.shard(model, sw.optim.SGD) if entry == "shard" else deepspeed.init_distributed()
    kept.append(start)  # It holds the store, which the other rank may still need.
    return start.call_args.args[0], start.call_args.kwargs.get("device_id")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.parametrize("entry", ["shard", "deepspeed"])
def test_the_default_group_has_nccl_unless_ranks_share_a_gpu(ranks, entry):
    assert ranks.wreck(2, default_group, entry, [3, 1], free_port()) == [
        ("cpu:gloo,cuda:nccl", torch.device("cuda", 3) if entry == "shard" else None),
        ("cpu:gloo,cuda:nccl", None),  # LOCAL_RANK names its GPU.
    ]
    assert ranks.wreck(2, default_group, entry, [0, 0], free_port()) == [("gloo", None)] * 2


FAILING_RANK = """
from datetime import timedelta
from unittest import mock
import torch, torch.distributed as dist
from shardwise import deepspeed
from shardwise._distributed.transport import Transport
from support.fake_nccl import fake_nccl, on_gpu

def on_gloo(_backend, device_id=None, start=dist.init_process_group, **options):
    start("gloo", **options)

gpus = mock.patch.multiple(torch.cuda, is_available=lambda: True, set_device=str)
with fake_nccl(), gpus, mock.patch.object(dist, "init_process_group", on_gloo):
    deepspeed.init_distributed()
    transport = Transport([0], timedelta(hours=1))
    transport.reduce_scatter(on_gpu(0), on_gpu(0))  # It never finishes.
dist.destroy_process_group = lambda: print("group: shutdown")
dist.distributed_c10d._abort_process_group = lambda: print("group: abort")
raise KeyError
"""


def test_a_rank_that_fails_aborts_nccl_at_exit():
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    rank = subprocess.run(
        [sys.executable, "-c", FAILING_RANK],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    printed = [line for line in rank.stdout.splitlines() if not line.startswith("[Gloo]")]
    assert printed == ["NCCL: abort", "group: abort"], rank.stderr
