"""Keeps the exception of a signal's handler, such as Ctrl-C's, out of the middle of a call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from functools import partial, update_wrapper, wraps
from typing import Any, ParamSpec, TypeVar, cast

from shardwise._base.native import core

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")


def uninterrupted(function: Function) -> Function:
    """Signal handlers run after the call, or during a long wait for other ranks in it."""
    return cast(Function, update_wrapper(core.Uninterrupted(function), function))


def interruptible(function: Function) -> Function:
    """For the user's code, where the `uninterrupted` call around it has nothing half done."""
    return cast(Function, core.Interruptible(function))


class _Block(ContextDecorator):
    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make = make
        self._entered: list[AbstractContextManager[None]] = []

    @uninterrupted
    def __enter__(self) -> None:
        block = self._make()
        block.__enter__()
        self._entered.append(block)

    @uninterrupted
    def __exit__(self, *raised: Any) -> bool | None:
        return self._entered.pop().__exit__(*raised)


def uninterrupted_context(
    generator: Callable[Arguments, Iterator[None]],
) -> Callable[Arguments, _Block]:
    """As `contextmanager`. Entering and leaving are `uninterrupted`, and the body is not."""
    make = contextmanager(generator)

    @wraps(generator)
    def block(*args: Arguments.args, **kwargs: Arguments.kwargs) -> _Block:
        return _Block(partial(make, *args, **kwargs))

    return block
