"""What each tensor costs its owner, counted on a copy of the optimizer.

The copy has the true shapes on the meta device, so it takes no memory and does no arithmetic.
Unlike a time, a count is the same in every run, on a busy machine too. It is taken in a child
process, since code that expects values may crash on such tensors, or keep one in a cache.
"""

import inspect
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import parameters_of, state_bytes
from shardwise._probe.isolation import in_child_process, quiet_and_eager
from shardwise._probe.probe import switches_of
from shardwise._probe.stand_in import make_stand_in
from shardwise._probe.trial import start_training

Costs = dict[tuple[int, Sequence[int]], core.TensorCost]

# These follow the step that makes the state. Ten is the usual period of a preconditioner.
_STEPS = 10
# Work is counted in bytes moved. A call and an arithmetic operation are worth about this much.
_CALL, _FLOP = 1 << 15, 1 / 16
# These bound the time that `shard` takes, and end a loop that waits for values to converge.
_MOST_CALLS, _MOST_SECONDS = 20_000, 30
_PRODUCTS = frozenset(["mm", "bmm", "mv", "addmm", "baddbmm", "addbmm", "addmv"])
# A factorization of an m by n matrix takes about this many times m * n * min(m, n) operations.
_FACTORIZATIONS = {"eig": 10, "svd": 14, "qr": 4, "inv": 2, "solve": 2, "lu_": 1, "cholesky": 1}


class _TooLong(BaseException):
    """This is no Exception, so that no handler in an optimizer goes on after it."""


def measure_costs(optimizer: torch.optim.Optimizer) -> Costs | None:
    """Returns them by group and shape, or None if the optimizer cannot run without values."""

    def count() -> dict[Any, tuple[int, int]]:
        with quiet_and_eager():
            return _measure(make_stand_in(optimizer, keep_state=True, on_meta=True))

    if (counts := in_child_process(count, _MOST_SECONDS)) is None:
        return None
    return {key: core.TensorCost(*cost) for key, cost in counts.items()}


def _measure(optimizer: torch.optim.Optimizer) -> dict[Any, tuple[int, int]]:
    """Returns the work and the bytes."""
    start_training(optimizer)
    meter = _Meter()
    known: dict[Hashable, tuple[int, int]] = {}
    costs = {}
    # State that is there already cannot be told apart by tensor, so it counts by size.
    elements = sum(parameter.numel() for parameter in parameters_of(optimizer))
    initial = state_bytes(optimizer) / max(elements, 1)
    # A step changes these, where a group counts its steps.
    switches = [switches_of(group) for group in optimizer.param_groups]
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if not parameter.requires_grad:
                continue
            if (kind := (switches[number], parameter.shape)) not in known:
                before = state_bytes(optimizer)
                work = _work_of(optimizer, parameter, meter)
                state = max(state_bytes(optimizer) - before, 0) + initial * parameter.numel()
                # Its owner also holds its gradient and its master.
                known[kind] = work, int(state) + 2 * parameter.nbytes
            costs[number, tuple(parameter.shape)] = known[kind]
    return costs


def _work_of(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, meter: "_Meter") -> int:
    takes_closure = bool(inspect.signature(optimizer.step).parameters)
    arguments: list[Any] = [lambda: torch.ones((), device="cpu")] if takes_closure else []
    for step in range(1 + _STEPS):
        if step == 1:
            meter.work = 0
        parameter.grad = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        with meter:
            optimizer.step(*arguments)
    parameter.grad = None
    return int(meter.work / _STEPS)


class _Meter(torch_compat.TorchDispatchMode):
    """Scalars such as step counts keep their values. All else is on the meta device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work, self._calls = 0.0, 0
        self._results: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS or "c10d" in func.namespace:
            raise _TooLong
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = _tensors_in([*args, *kwargs.values()])
        if func.is_view or (inputs and not any(tensor.is_meta for tensor in inputs)):
            return func(*args, **kwargs)
        if name == torch_compat.ITEM:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        result = self._result_of(func, name, args, kwargs)
        outputs = _tensors_in([result])
        if not inputs and all(tensor.numel() <= 1 for tensor in outputs):
            return func(*args, **kwargs)
        moved = sum(tensor.nbytes for tensor in inputs + outputs)
        self.work += _CALL + moved + _FLOP * _flops(name, inputs, outputs)
        return result

    def _result_of(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Working out a shape takes PyTorch long, so it is asked once for each kind of call."""
        if name.endswith("_") and torch.Tag.inplace_view not in func.tags:
            return args[0] if isinstance(args[0], torch.Tensor) else None
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        if name.endswith("_") or "out" in kwargs:
            return func(*args, **kwargs)
        key = func, _outline_of(args), _outline_of(tuple(kwargs.items()))
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return _like(self._results[key])


def _tensors_in(values: Any) -> list[torch.Tensor]:
    flat = (i for value in values for i in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _outline_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_outline_of, value))
    outline: Hashable = float if isinstance(value, float) else value
    return outline


def _like(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
    return type(result)(map(_like, result)) if isinstance(result, list | tuple) else result


def _flops(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """Other operators take as long as it takes to move their bytes."""
    if name in _PRODUCTS:
        return 2 * outputs[0].numel() * inputs[-2].shape[-1]
    if "linalg" in name and inputs and inputs[0].dim() >= 2:
        factor = next((times for part, times in _FACTORIZATIONS.items() if part in name), 0)
        return factor * math.prod(inputs[0].shape) * min(inputs[0].shape[-2:])
    return 0
