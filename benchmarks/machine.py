"""The hardware and software under a measurement, and this process's use of them. Linux only."""

import os
import platform
from importlib import metadata
from pathlib import Path

import torch

import shardwise as sw

_PACKAGES = ("torch", "timm", "transformers", "deepspeed")


def describe_machine() -> str:
    processor = _proc_field("cpuinfo", "model name") or platform.machine()
    memory = _proc_bytes("meminfo", "MemTotal")
    versions = ", ".join(f"{package} {_version(package)}" for package in _PACKAGES)
    return (
        f"Hardware  {processor}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GiB\n"
        f"Software  Python {platform.python_version()}, shardwise {sw.__version__}, {versions}\n"
        f"Load      {os.getloadavg()[0]:.2f} over the last minute (other work skews the figures)"
    )


def available_bytes() -> int:
    return _proc_bytes("meminfo", "MemAvailable")


def resident_bytes() -> int:
    return _proc_bytes("self/status", "VmRSS")


def peak_resident_bytes() -> int:
    # Not getrusage: its peak starts from that of the process that launched this one.
    return _proc_bytes("self/status", "VmHWM")


def reset_peak() -> int:
    """Returns the resident bytes, from which the peak starts again."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def import_optimizers() -> None:
    """The first optimizer has PyTorch import much of itself, which must not count as its memory."""
    torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]).step()


def confine_to_one_core(index: int) -> None:
    """Move all of this process's threads, and those it starts later, to its ``index``-th core."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[index % len(cores)]})
    torch.set_num_threads(1)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _proc_field(file: str, name: str) -> str:
    for line in Path("/proc", file).read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def _proc_bytes(file: str, name: str) -> int:
    return int(_proc_field(file, name).removesuffix("kB")) * 1024
