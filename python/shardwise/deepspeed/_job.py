"""The job that this process is a rank of."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.errors import CommunicationError, InvalidInput
from shardwise._base.torch_compat import HashStore
from shardwise._distributed.default_group import start_default_group
from shardwise._distributed.discovery import discover
from shardwise._distributed.transport import wait_for_job


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def device() -> torch.device:
    on_gpu = os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", local_rank()) if on_gpu else torch.device("cpu")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=10),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed unless it runs already, and selects this rank's GPU.

    `initialize` calls this itself. Without a launcher, such as `torchrun`, `srun` or `mpirun`,
    there is one rank.

    Args:
        dist_backend: The backend for `init_process_group`. By default it is Gloo for CPU tensors
            and, if there is a GPU, NCCL for GPU tensors.
        auto_mpi_discovery: Has no effect. Ranks of `srun` and `mpirun` always find each other.
        distributed_port: The port of rank 0, if `MASTER_PORT` is not set.
        verbose: Has no effect.
        timeout: How long the process group's collectives wait for other ranks.
        init_method: As for `init_process_group`. By default the environment is read.
        dist_init_required: `False` demands that torch.distributed runs already.
        rank: This rank, as for `init_process_group`. By default it is `RANK`.
        world_size: The number of ranks. By default it is `WORLD_SIZE`.

    Raises:
        InvalidInput: `mpirun` started ranks on several hosts but `MASTER_ADDR` is not set, or
            `dist_init_required` is `False` and torch.distributed does not run.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.init_distributed()
        >>> torch.distributed.get_world_size()
        1
    """
    reads_environment = init_method is None and world_size < 0 and not dist.is_initialized()
    if reads_environment and "WORLD_SIZE" not in os.environ:
        os.environ.update(discover())
    if device().type == "cuda":
        torch.cuda.set_device(device())
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise InvalidInput("dist_init_required is False, but torch.distributed was not started")
    options: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    if reads_environment and "WORLD_SIZE" not in os.environ:
        options = {"store": HashStore(), "rank": 0, "world_size": 1}
    elif init_method is None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if dist_backend:
        dist.init_process_group(dist_backend, timeout=timeout, **options)
    else:
        start_default_group(device(), timeout, **options)


def from_all_ranks(value: Any) -> list[Any]:
    wait_for_job()
    values = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        raise CommunicationError(
            f"every rank must make this call, but one did not: {error}"
        ) from error
    return values


def on_first_rank(work: Callable[[], object]) -> None:
    """Collective. When this returns the work is done; if it failed, every rank raises."""
    failure = None
    try:
        if dist.get_rank() == 0:
            work()
    except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk.
        failure = str(error)
    if failure := from_all_ranks(failure)[0]:
        raise InvalidInput(f"rank 0 could not write: {failure}")
