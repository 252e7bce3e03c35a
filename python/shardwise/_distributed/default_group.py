"""torch.distributed's default group, for a program that has not started it."""

import atexit
import os
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from shardwise._base.native import core
from shardwise._base.torch_compat import PrefixStore, Store
from shardwise._distributed import nccl
from shardwise._distributed.peers import Peers, connecting, fresh_part_of


def start_default_group(
    device: torch.device,
    timeout: timedelta,
    *,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
    store: Store | None = None,
) -> None:
    """Collective. The user's own collectives get Gloo for host memory, and NCCL on `device` if
    every rank has a GPU to itself."""
    if store is None:
        attempts = rendezvous(init_method or "env://", rank, world_size, timeout=timeout)
        me = rank if rank >= 0 else int(os.environ.get("RANK", "0"))
        waiting = core.Wait(me, timeout.total_seconds(), core.run_signal_handlers)
        store, rank, world_size = connecting(partial(next, attempts), waiting)
        store.set_timeout(timeout)
        store = fresh_part_of(store)
    peers = Peers(PrefixStore("shardwise", store), range(world_size), rank, timeout)
    has_nccl = not nccl.obstacle(peers.exchange("gpu", nccl.gpu_identity(device)))
    nccl_device = device if has_nccl else None
    # A group that is bound to a device makes subgroups by splitting, which needs all ranks even
    # where the user's call does not. So it is bound only where torch would guess another device.
    is_guessed = str(device.index) == os.environ.get("LOCAL_RANK")
    start = partial(
        dist.init_process_group,
        "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
        timeout=timeout,
        store=PrefixStore("default_pg", store),  # As torch does with a store that it has opened.
        rank=rank,
        world_size=world_size,
        device_id=None if is_guessed else nccl_device,
    )
    peers.connect(start, nccl_device)
    atexit.unregister(_leave_job)
    atexit.register(_leave_job, nccl_device, timeout)


def _leave_job(nccl_device: torch.device | None, timeout: timedelta) -> None:
    if not dist.is_initialized():
        return
    if nccl_device is None:
        dist.destroy_process_group()
    else:
        nccl.abort_default_group(nccl_device, timeout)
