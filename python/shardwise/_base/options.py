"""The keywords of `shard`, as the core's Options. The core checks their values."""

import os
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.native import core


def make_options(
    *,
    loss_scale: Any,
    reduce: Any,
    offload: Any,
    offload_weights: Any,
    offload_dir: Any,
    reshard_after: Any,
    **numbers: Any,
) -> core.Options:
    options = core.Options()
    for name, value in numbers.items():
        _set_number(options, name, value, name, refused=(bool, str))
    require_one_of("reduce", reduce, ("auto", "ordered", "native"))
    options.reduction = core.Reduction[reduce]
    options.loss_scale = _loss_scale(loss_scale)
    require_one_of("offload", offload, (None, "cpu", "disk"))
    options.offload = core.Offload[offload or "none"]
    require_one_of("offload_weights", offload_weights, (None, "cpu", "disk"))
    if offload_weights is not None:
        options.offload_weights = core.Offload[offload_weights]
    if offload_dir is not None:
        if not isinstance(offload_dir, str | os.PathLike):
            raise InvalidInput(f"offload_dir must be a path, but is {offload_dir!r}")
        options.offload_dir = offload_dir
    require_one_of("reshard_after", reshard_after, ("forward", "backward", "step"))
    options.reshard_after = core.ReshardAfter[reshard_after]
    return options


def require_one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        *others, last = map(repr, choices)
        raise InvalidInput(f"{name} must be {', '.join(others)} or {last}, but is {value!r}")


def _loss_scale(given: Any) -> core.LossScale | None:
    if given is None:
        return None
    if given == "dynamic":
        return core.LossScale()
    if isinstance(given, DynamicLossScale):
        scale = core.LossScale()
        for name, value in asdict(given).items():
            _set_number(scale, name, value, f"the {name} of loss_scale")
        return scale
    if not _is_number(given):
        raise InvalidInput(
            f"loss_scale must be 'dynamic', a DynamicLossScale or a number, but is {given!r}"
        )
    return fixed_loss_scale(given)


def _set_number(
    target: object, name: str, value: Any, label: str, refused: tuple[type, ...] = ()
) -> None:
    with suppress(TypeError):
        if not isinstance(value, refused):
            return setattr(target, name, value)
    kind = "a number" if name in ("clip_norm", "initial", "minimum") else "a whole number"
    raise InvalidInput(f"{label} must be {kind}, but is {value!r}")


def fixed_loss_scale(value: float) -> core.LossScale:
    scale = core.LossScale()
    scale.initial, scale.dynamic = value, False
    return scale


def make_timeout(given: Any) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not _is_number(seconds) or not 0.001 <= seconds < 1e9:
        raise InvalidInput(f"timeout must be a positive number of seconds, but is {given!r}")
    return timedelta(seconds=seconds)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
