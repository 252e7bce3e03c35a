"""The kind of device that `initialize` uses."""

from typing import NoReturn

import torch

from shardwise.deepspeed import _job
from shardwise.deepspeed._namespace import missing, refuse_others

__all__ = ["get_accelerator"]
__getattr__ = refuse_others(__name__)


class _Accelerator:
    def __init__(self, kind: str) -> None:
        self._kind, self._on_gpu = kind, kind == "cuda"

    def device_name(self, device_index: int | None = None) -> str:
        return f"cuda:{device_index}" if self._on_gpu and device_index is not None else self._kind

    def current_device(self) -> int:
        return torch.cuda.current_device() if self._on_gpu else _job.local_rank()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def device_count(self) -> int:
        return torch.cuda.device_count() if self._on_gpu else 1

    def set_device(self, device_index: int | torch.device) -> None:
        if self._on_gpu:
            torch.cuda.set_device(device_index)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._on_gpu else torch.manual_seed)(seed)

    def synchronize(self, device_index: int | None = None) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(device_index)

    def empty_cache(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()

    def __getattr__(self, name: str) -> NoReturn:
        ours = [key for key in vars(_Accelerator) if not key.startswith("_")]
        raise AttributeError(missing(f"get_accelerator().{name}", ours))


def get_accelerator() -> _Accelerator:
    """Returns an object with a few calls of `torch.cuda` that also work on a CPU.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.get_accelerator().device_name() in ("cpu", "cuda")
        True
    """
    return _Accelerator(_job.device().type)
