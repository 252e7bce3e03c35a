"""What this install can do. Where it can be tried in one process, it is."""

import os
import platform
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise
from shardwise._base.native import core


def examine() -> dict[str, str]:
    return {
        "shardwise": f"{shardwise.__version__} in {Path(shardwise.__file__).parent}",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "cpu": f"{core.cpu_target()} kernels; {trial_step('cpu')}",
        "threads": _threads(),
        "cuda": _cuda(),
        "transports": _transports(),
        "trainer": _trainer(),
    }


def trial_step(device: str) -> str:
    weight = torch.ones(1000, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    try:
        shardwise.optim.Adam([weight], lr=0.25).step()
    except RuntimeError as error:
        return f"a trial step FAILED: {error}"
    is_right = torch.allclose(weight, torch.full_like(weight, 0.75))
    return "a trial step is " + ("right" if is_right else "WRONG")


def _threads() -> str:
    # Two runtimes would mean two pools of threads, which compete for the same cores.
    maps = Path("/proc/self/maps")
    mapped = {line.split()[-1] for line in maps.read_text().splitlines()} if maps.exists() else ()
    runtimes = sorted(
        p for p in mapped if Path(p).name.startswith(("libgomp", "libomp", "libiomp"))
    )
    sharing = f"; separate OpenMP runtimes: {', '.join(runtimes)}" if len(runtimes) > 1 else ""
    return (
        f"{core.usable_cores()} usable cores of {os.cpu_count()}, which a node's ranks divide; "
        f"{torch.get_num_threads()} threads without a launcher{sharing}"
    )


def _cuda() -> str:
    support = core.cuda_support()
    if not support.built:
        seen = f"sees {torch.cuda.device_count()} GPUs" if torch.version.cuda else "has no CUDA"
        return f"not in this build; torch {seen}"
    built = f"CUDA {support.runtime} kernels for {support.architectures}"
    if not support.devices:
        return f"{built}; no GPU: {support.problem}"
    trial = trial_step("cuda") if torch.cuda.is_available() else "torch cannot use them"
    return f"{built}; {', '.join(support.devices)}; {trial}"


def _transports() -> str:
    if not dist.is_available():
        return "none: this torch lacks torch.distributed, so there can be one rank only"
    found = {"Gloo": dist.is_gloo_available(), "NCCL": dist.is_nccl_available()}
    return ", ".join(f"{name} {'yes' if there else 'no'}" for name, there in found.items())


def _trainer() -> str:
    try:
        return ", ".join(
            f"{name} {metadata.version(name)}" for name in ("transformers", "accelerate")
        )
    except metadata.PackageNotFoundError as error:
        return f"needs {error.name}: pip install 'shardwise[trainer]'"
