"""The kind of device that `initialize` uses."""

from pathlib import Path
from typing import NoReturn

import torch

from shardwise.deepspeed import _job
from shardwise.deepspeed._namespace import missing, refuse_others

__all__ = ["get_accelerator"]
__getattr__ = refuse_others(__name__)


def _bytes_in(file: str, field: str) -> int:
    return 1024 * int(Path(file).read_text().partition(f"{field}:")[2].split()[0])


class _Accelerator:
    """Without a GPU, memory is the resident size, and its peak the most that was read."""

    _host_peak = 0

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

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return not self._on_gpu or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._kind

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._on_gpu else tensor

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        if self._on_gpu:
            return torch.cuda.get_rng_state(self.device_name(device_index))
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        if self._on_gpu:
            torch.cuda.set_rng_state(new_state, self.device_name(device_index))
        else:
            torch.set_rng_state(new_state)

    def manual_seed(self, seed: int) -> None:
        (torch.cuda.manual_seed if self._on_gpu else torch.manual_seed)(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._on_gpu else torch.manual_seed)(seed)

    def synchronize(self, device_index: int | None = None) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(device_index)

    def empty_cache(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()

    def memory_allocated(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.memory_allocated(device_index)
        resident = _bytes_in("/proc/self/status", "VmRSS")
        _Accelerator._host_peak = max(_Accelerator._host_peak, resident)
        return resident

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated(device_index)
        return max(self.memory_allocated(), self._host_peak)

    def memory_reserved(self, device_index: int | None = None) -> int:
        return (torch.cuda.memory_reserved if self._on_gpu else self.memory_allocated)(device_index)

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_reserved(device_index)
        return self.max_memory_allocated()

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        _Accelerator._host_peak = 0
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(device_index)

    def total_memory(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.mem_get_info(device_index)[1]
        return _bytes_in("/proc/meminfo", "MemTotal")

    def available_memory(self, device_index: int | None = None) -> int:
        if self._on_gpu:
            return torch.cuda.mem_get_info(device_index)[0]
        return _bytes_in("/proc/meminfo", "MemAvailable")

    def __getattr__(self, name: str) -> NoReturn:
        ours = [key for key in vars(_Accelerator) if not key.startswith("_")]
        raise AttributeError(missing(f"get_accelerator().{name}", ours))


def get_accelerator() -> _Accelerator:
    """Returns an object with the common calls of `torch.cuda` that also work on a CPU.

    Examples:
        >>> import shardwise.deepspeed as deepspeed
        >>> deepspeed.get_accelerator().device_name() in ("cpu", "cuda")
        True
    """
    return _Accelerator(_job.device().type)
