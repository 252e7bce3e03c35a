"""The thread and the connections that the core needs for a save with `wait=False`."""

import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from shardwise._base.native import core
from shardwise._distributed.transport import connect_members


class SaveHandle:
    """A checkpoint that is being written. `ShardedOptimizer.save` returns one with `wait=False`.

    The checkpoint becomes whole whether or not the handle is kept.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> opt = sw.shard(torch.nn.Linear(4, 2), torch.optim.AdamW, verbose=False)
        >>> handle = opt.save("runs/latest", wait=False)
    """

    def __init__(self, save: core.BackgroundSave) -> None:
        self._save = save

    def wait(self) -> None:
        """Returns once all ranks' files are on the disk. One rank may call it alone.

        Raises:
            InvalidInput: A rank could not write. The old checkpoint stays, and training can go on.
            CommunicationError: A rank died, or did not finish in time.

        Examples:
            >>> handle.wait()
        """
        self._save.wait()


class Background:
    """Runs one optimizer's saves, of which the core allows one at a time."""

    def __init__(self, timeout: timedelta) -> None:
        connect = partial(connect_members, timeout=timeout)
        self._groups = core.BackgroundGroups(dist.get_rank, connect)
        self._latest: core.BackgroundSave | None = None
        # This also runs at exit, since Gloo's threads must end before the interpreter does.
        self._disconnect = weakref.finalize(self, self._groups.disconnect)

    def save(
        self,
        engine: core.Engine,
        folder: Path,
        model: core.Model,
        attachments: list[core.FrontendArray],
    ) -> SaveHandle:
        """Collective."""
        place = core.place_of(engine)
        if place.dp_size * place.pp_size > 1 and not dist.is_initialized():
            engine.defer_error(
                "save() with wait=False connects the ranks again, but the default process group "
                "has been destroyed; save before destroy_process_group(), or with wait=True"
            )
        self._latest = core.start_save(engine, folder, model, attachments, self._groups)
        _run_in_thread(self._latest)
        return SaveHandle(self._latest)

    def close(self) -> None:
        self._disconnect()
        if self._latest:
            self._latest.close()


def _run_in_thread(pending: core.BackgroundSave) -> None:
    """The transport calls Python, so this is a thread that the interpreter waits for at exit."""

    def save() -> None:  # A rank that waits for others names this function.
        pending.run()

    # A program that is already ending would not wait for a new thread, or cannot start one.
    if threading.main_thread().is_alive():
        with suppress(RuntimeError):
            threading.Thread(target=save, name="shardwise-save", daemon=False).start()
            return
    save()
