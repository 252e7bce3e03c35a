"""Whether a folder serves for checkpoints: each rank writes a new file there, which rank 0 must
see, and can delete it again. Like a save, this needs no rename."""

import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.cli._doctor.job import Job, within

BYTES_PER_RANK = 32 << 20
_SHARE = "All ranks must save to one shared folder, on a file system such as NFS or Lustre"


def examine(job: Job, folder: Path) -> tuple[dict[str, Any] | None, list[str | None]]:
    """Collective. Returns the figures, and each rank's problem, or None if it did not answer."""
    data = os.urandom(BYTES_PER_RANK)  # A file system may compress zeros away.
    token = job.gather("token", uuid.uuid4().hex)[0]
    files = [folder / f"shardwise-doctor-{token}-{rank}" for rank in range(job.size)]
    mine = files[job.rank]

    def attempt(verb: str, call: Callable[[], Any]) -> dict[str, Any]:
        try:
            # A mount whose server has gone blocks every call.
            return {"result": within(job.timeout, call), "problem": ""}
        except OSError as error:
            return {"problem": f"cannot {verb} {folder}: {error.strerror or error}"}

    def write() -> tuple[float, int]:
        start = time.perf_counter()
        with mine.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return BYTES_PER_RANK / (time.perf_counter() - start), shutil.disk_usage(folder).free

    def remove() -> None:
        if os.path.exists(mine):  # A read-only mount refuses to delete even what is not there.
            mine.unlink()

    def unseen() -> list[int]:
        return [n for n in range(job.size if job.rank == 0 else 1) if not _is_whole(files[n])]

    try:
        steps = [job.gather("written", attempt("write to", write), waits=1)]
        if figures := _figures(folder, steps[0]):
            steps.append(job.gather("read", attempt("read from", unseen), waits=1))
    finally:
        removed = attempt(f"delete shardwise-doctor-{token}-* from", remove)
    steps.append(job.gather("removed", removed, waits=1))

    problems = [
        None if None in own else "; ".join(step["problem"] for step in own if step["problem"])
        for own in zip(*steps, strict=True)
    ]
    if figures and all(problem == "" for problem in problems):
        missed = [step["result"] for step in steps[1]]
        for rank in range(job.size):
            if 0 in missed[rank] or rank in missed[0]:
                problems[rank] = f"{folder} is not the folder that rank 0 sees. {_SHARE}"
    if figures:
        figures["usable"] = all(problem == "" for problem in problems)
    return figures, problems


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(BYTES_PER_RANK - 1)
        return len(file.read()) == 1
    return False


def _figures(folder: Path, written: list[Any]) -> dict[str, Any] | None:
    if not all(step and "result" in step for step in written):
        return None
    speeds, free = zip(*(step["result"] for step in written), strict=True)
    return {"folder": str(folder), "bytes_per_second": list(speeds), "free_bytes": min(free)}
