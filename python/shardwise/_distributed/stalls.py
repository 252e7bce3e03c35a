"""Tells a rank that waits where another is stuck outside shardwise, as in a `barrier()`.

That rank cannot answer, so a thread of its own notices the standstill and tells the job's store.
"""

import sys
import threading
import weakref
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from shardwise._base.torch_compat import Store, default_store
from shardwise._distributed.caller import where_outside
from shardwise._distributed.peers import fresh_part_of, in_thread

_KEY = "shardwise/stalled"
_LONGEST_PAUSE = 10.0

_watches: "weakref.WeakSet[StallWatch]" = weakref.WeakSet()


class StallWatch:
    """Watches the thread that makes it, for as long as it lives."""

    def __init__(self, timeout: timedelta) -> None:
        self.store = fresh_part_of(default_store())
        self.subject = f"Rank {dist.get_rank()} is in "
        ended = threading.Event()
        pause = min(_LONGEST_PAUSE, timeout.total_seconds() / 8)
        arguments = self.store, self.subject, threading.get_ident(), pause, ended
        threading.Thread(target=_watch, args=arguments, name="shardwise-watch", daemon=True).start()
        weakref.finalize(self, ended.set)
        _watches.add(self)


def _watch(store: Store, subject: str, thread: int, pause: float, ended: threading.Event) -> None:
    before, told = None, ""
    with suppress(dist.DistError):  # The store may go first, and training does not need it.
        while not ended.wait(pause):
            now = _position_of(thread)
            text = subject + now[1] if now and now == before else ""
            if text and text != told:
                store.set(_KEY, text)
            elif told and not text:
                store.compare_set(_KEY, told, "")
            before, told = now, text
        if told:
            store.compare_set(_KEY, told, "")


def _position_of(thread: int) -> tuple[tuple[int, int], str] | None:
    frame = sys._current_frames().get(thread)
    place = frame and where_outside(frame)
    return ((id(frame), frame.f_lasti), place) if frame and place else None


def where_others_are() -> str:
    """Returns a sentence about a rank that is stuck, or an empty text."""
    if (watch := next(iter(_watches), None)) is None:
        return ""
    store = watch.store
    answer = in_thread(lambda: store.get(_KEY).decode() if store.check([_KEY]) else "")
    if not wait([answer], 1).done or answer.exception():
        return ""
    text = answer.result()
    is_news = text and not text.startswith(watch.subject)
    return f"{text}, where it cannot serve the others" if is_news else ""
