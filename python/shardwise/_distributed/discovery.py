"""Ranks that srun or mpirun has started get the variables that torchrun would have set."""

import os
import re
from collections.abc import Mapping

from shardwise._base.errors import InvalidInput

# These hold the job's size, this rank, and its number on its host. mpirun comes first, since inside
# an allocation its processes have Slurm's variables too, which then describe its daemons.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def discover(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns nothing for a process that is alone."""
    for names in _LAUNCHERS:
        if all(name in environment for name in names):
            size, rank, local_rank = (environment[name] for name in names)
            if size == "1":
                return {}
            address = environment.get("MASTER_ADDR") or _first_host(environment, names[0])
            found = {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank}
            return found | {"MASTER_ADDR": address}
    if several := [size for size, *_ in _LAUNCHERS if environment.get(size, "1") != "1"]:
        raise InvalidInput(
            f"{several[0]} says that there are several ranks, but not which this is. Launch with "
            "torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR"
        )
    return {}


def _first_host(environment: Mapping[str, str], size: str) -> str:
    if environment[size] in map(environment.get, _LOCAL_SIZES):
        return "127.0.0.1"
    if size.startswith("SLURM") and (nodes := environment.get("SLURM_STEP_NODELIST")):
        # The first of `gpu[07-09,12],big1` is gpu07.
        return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", nodes).partition(",")[0]
    raise InvalidInput(
        "these ranks are on several hosts, so they need the address of rank 0's in MASTER_ADDR, "
        "as in `mpirun -x MASTER_ADDR=host ...`"
    )
