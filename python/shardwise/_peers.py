"""Some ranks of the job, which meet in its store before they have any connection."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

# The members of a group meet in one order, so a count names each meeting for all of them.
_made: Counter[tuple[int, ...]] = Counter()


class Peers:
    """`members` are ranks of the job, and `rank` is this one's position among them."""

    def __init__(self, store: Store, members: Sequence[int], rank: int, timeout: timedelta) -> None:
        self.store = store
        self.members = tuple(members)
        self.rank = rank
        self.size = len(members)
        self.timeout = timeout

    @classmethod
    def in_job(cls, members: Sequence[int], timeout: timedelta) -> "Peers":
        """With a part of the job's store that nothing else uses. All members must call."""
        members = tuple(members)
        _made[members] += 1
        # Hashes of integers are the same in every process.
        prefix = f"shardwise/{hash(members)}/{_made[members]}"
        store = PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        return cls(store, members, members.index(dist.get_rank()), timeout)

    def exchange(self, topic: str, text: str) -> list[str]:
        """Collective, once for each topic. Every member's text."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], text)
        self.store.wait(keys, self.timeout)
        return [value.decode() for value in self.store.multi_get(keys)]
