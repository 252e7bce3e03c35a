"""Prints the hardware and the tools. It runs before shardwise is built, so it imports none."""

import os
import platform
import subprocess
from pathlib import Path

import torch


def output_of(*command: str) -> list[str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ["not found"]
    return done.stdout.splitlines()


def show(name: str, value: object) -> None:
    print(f"{name:<10}{value}")


def main() -> None:
    packed = Path("bundled/commit")
    commit = ("cat", str(packed)) if packed.exists() else ("git", "describe", "--always", "--dirty")
    show("Commit", output_of(*commit)[0])
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        show("GPU", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB")
    show("Driver", output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv")[-1])
    show("CPU", f"{len(os.sched_getaffinity(0))} cores, {torch.backends.cpu.get_cpu_capability()}")
    show("System", f"{platform.platform()}, Python {platform.python_version()}")
    show("PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda}")
    if torch.distributed.is_nccl_available():
        show("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    show("nvcc", output_of("nvcc", "--version")[-1])
    show("Compiler", output_of(*os.getenv("CXX", "c++").split(), "--version")[0])
    show("CMake", output_of("cmake", "--version")[0])


if __name__ == "__main__":
    main()
