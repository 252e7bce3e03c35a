"""Stands in for PyTorch's NCCL backends and for GPUs, as far as starting and ending them goes."""

import os
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType


class Work:
    def __init__(self):
        self.done, self.polled = False, threading.Event()

    def is_completed(self):
        self.polled.set()
        return self.done

    def wait(self):
        """Holds up the stream, not the host."""


class Nccl211:
    """Binds the GPU that it is first told of."""

    Options = SimpleNamespace
    made: list

    def __init__(self, _store, _rank, _size, options):
        self.timeout, self.device = options._timeout, None
        self.error, self.works = ErrorType.SUCCESS, []
        # Only 2 frees the GPU and leaves the process alive.
        self.error_handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
        self.ended, self.ending = threading.Event(), None
        self.made.append(self)

    def eager_connect_single_device(self, device):
        self.device = device

    def _reduce_scatter_base(self, _receive, _send):
        self.works.append(Work())
        return self.works[-1]

    def get_error(self):
        return self.error

    def abort(self):
        self._end("abort")

    def shutdown(self):
        self._end("shutdown")

    def _end(self, how):
        self.ending = how
        print(f"NCCL: {how}", flush=True)
        self.ended.set()


class Nccl216(Nccl211):
    """Binds a GPU when it is made."""

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(store, rank, size, options)
        self.device = device_id or torch.device("cuda", rank)


def on_gpu(index):
    """A buffer, for the fake backends only."""
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", index), numel=lambda: 1)


@contextmanager
def fake_nccl(kind=Nccl216, available=True):
    """Gives the list of the backends that are made. Each index is another GPU."""
    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        patch(Nccl211, "made", [])
        patch(dist, "is_nccl_available", lambda: available)
        patch(dist, "ProcessGroupNCCL", kind)
        patch(dist, "ProcessGroupNCCL2", Nccl216)
        patch(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu.index))
        patch(torch.cuda, "set_device", str)
        yield Nccl211.made
