"""With `overlap_step`, an optimizer starts while its later gradients are still on their way."""

from collections.abc import Callable
from typing import Any, cast

import torch

from shardwise._base import torch_compat
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._model.interception import name_if_it_needs_values, set_class
from shardwise._probe.isolation import isolated
from shardwise._probe.probe import sample_of
from shardwise._probe.trial import Run, Trial

_UNSEEN = (
    "with overlap_step, the optimizer read a gradient that was still on its way by what is no "
    "operator, such as torch.tensor(p.grad) or an extension. Pass p.grad.detach(), or shard with "
    "overlap_step=False"
)

# The key is the id of a gradient that is in flight.
_waits: dict[int, Callable[[], None]] = {}


class Arriving:
    """A gradient has this class until its first use."""

    __slots__ = ()

    @classmethod
    @torch_compat.outside_compile
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_if_it_needs_values(func) is None:
            with torch_compat.no_subclass_hooks():
                return func(*args, **kwargs)
        used = [leaf for leaf in torch_compat.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        # If there is none to be found, it is in a container that cannot be looked into.
        for key in list(map(id, used) if used else _waits):
            if wait := _waits.get(key):
                wait()
        for gradient in cast(list[torch.Tensor], used):  # It may be a `type(gradient)(...)`.
            set_class(gradient, None)
        return func(*args, **kwargs)


class Arrivals:
    def __init__(self) -> None:
        self._guarded: dict[int, tuple[torch.Tensor, torch.UntypedStorage]] = {}

    def guard(self, gradient: torch.Tensor, wait: Callable[[], None]) -> None:
        def wait_and_let_go() -> None:
            wait()
            self._let_go(id(gradient))

        storage = gradient.untyped_storage()
        self._guarded[id(gradient)], _waits[id(gradient)] = (gradient, storage), wait_and_let_go
        set_class(gradient, Arriving)
        torch_compat.forbid_access(storage, _UNSEEN)

    def let_all_go(self) -> None:
        for key in list(self._guarded):
            self._let_go(key)

    def _let_go(self, key: int) -> None:
        gradient, storage = self._guarded.pop(key)
        del _waits[key]
        torch_compat.allow_access(storage)
        set_class(gradient, None)


def can_wait_at_first_use(optimizer: torch.optim.Optimizer) -> bool:
    """Steps a copy with guarded gradients, which an extension's kernel would trip over."""
    arrivals, sample = Arrivals(), sample_of(optimizer)
    try:
        with isolated():
            guarded, plain = (Run(optimizer, Trial(sample, steps=3), sample) for _ in range(2))
            guarded.before_step = lambda gradient: arrivals.guard(gradient, lambda: None)
            guarded.train()
            plain.train()
    except Exception:
        return False
    finally:
        arrivals.let_all_go()
    pairs = zip(parameters_of(guarded.optimizer), parameters_of(plain.optimizer), strict=True)
    return all(torch.equal(first, second) for first, second in pairs)
