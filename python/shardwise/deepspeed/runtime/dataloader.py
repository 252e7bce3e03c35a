"""A loader that never ends."""

from collections.abc import Iterable
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["RepeatingLoader"]
__getattr__ = refuse_others(__name__)


class RepeatingLoader:
    """An iterator that starts a loader again whenever it ends.

    Args:
        loader: Anything that can be iterated over more than once.

    Examples:
        >>> from shardwise.deepspeed.utils import RepeatingLoader
        >>> batches = RepeatingLoader([1, 2])
        >>> [next(batches) for _ in range(3)]
        [1, 2, 1]
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.data_iter = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        for batch in self.data_iter:
            return batch
        self.data_iter = iter(self.loader)
        for batch in self.data_iter:
            return batch
        raise InvalidInput("the loader cannot repeat: it is empty, or can be read only once")
