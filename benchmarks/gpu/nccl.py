"""Lets the ranks of one host use NCCL, even where there are fewer GPUs than ranks."""

import os

import torch


def take_gpu(rank: int, ranks: int) -> None:
    """Call before the process first uses NCCL, which reads its settings once."""
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if gpus < ranks:
        # NCCL refuses two ranks on one GPU of one host, so each poses as a host. They then talk
        # through sockets, and their kernels take turns on the card.
        os.environ["NCCL_HOSTID"] = f"shardwise-rank-{rank}"
        os.environ.update(NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
