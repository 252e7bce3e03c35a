"""The script that each rank runs, and the files through which it talks to the launcher.

Only the standard library is imported up here, so Ctrl-C is quiet from the first moment on.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_call(folder: Path, function: Callable[[], object]) -> None:
    with (folder / "call").open("wb") as file:
        pickle.dump(sys.path, file)  # ranks import what the launcher would
        pickle.dump(function, file)


def result_path(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}"


def read_failure(folder: Path) -> tuple[str, str] | None:
    """The message and traceback of the first rank that raised."""
    try:
        message, _, details = (folder / "failure").read_text(encoding="utf-8").partition("\n")
    except FileNotFoundError:
        return None
    return message, details


def _write_failure(folder: Path, rank: int, error: Exception) -> None:
    message = " ".join(f"rank {rank}: {type(error).__name__}: {error}".split())
    draft = folder / f"failure-{rank}"
    draft.write_text(f"{message}\n{traceback.format_exc()}", encoding="utf-8", errors="replace")
    # Only the first link succeeds. Later ranks merely found that a peer had gone.
    with suppress(FileExistsError):
        os.link(draft, folder / "failure")


def _exit_with(launcher: int) -> None:
    """The agent ends the ranks when it is told to stop, but it cannot after SIGKILL."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def _call(folder: Path, rank: int) -> None:
    with (folder / "call").open("rb") as file:
        sys.path[:] = pickle.load(file)
        function = pickle.load(file)

    import torch
    import torch.distributed as dist

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // int(os.environ["WORLD_SIZE"])))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo")
    result_path(folder, rank).write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()


def _main(folder: Path, launcher: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # stop at once, even inside a collective
    threading.Thread(target=_exit_with, args=(launcher,), daemon=True).start()
    rank = int(os.environ["RANK"])
    try:
        _call(folder, rank)
    except Exception as error:
        _write_failure(folder, rank, error)
        os._exit(1)  # a broken process group can hang an orderly exit


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
