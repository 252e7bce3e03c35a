"""The keywords of `shard`, as the core's Options. The core checks their values."""

import os
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.native import core


def make_options(
    *, loss_scale: Any, reduce: Any, offload: Any, offload_dir: Any, **numbers: Any
) -> core.Options:
    options = core.Options()
    for name, value in numbers.items():
        try:
            if isinstance(value, bool | str):
                raise TypeError
            setattr(options, name, value)
        except TypeError:
            kind = "a number" if name == "clip_norm" else "a whole number"
            raise InvalidInput(f"{name} must be {kind}, but is {value!r}") from None
    if reduce not in ("auto", "ordered", "native"):
        raise InvalidInput(f"reduce must be 'auto', 'ordered' or 'native', but is {reduce!r}")
    options.reduction = core.Reduction[reduce]
    options.loss_scale = _loss_scale(loss_scale)
    if offload not in (None, "cpu", "disk"):
        raise InvalidInput(f"offload must be None, 'cpu' or 'disk', but is {offload!r}")
    options.offload = core.Offload[offload or "none"]
    if offload_dir is not None:
        if not isinstance(offload_dir, str | os.PathLike):
            raise InvalidInput(f"offload_dir must be a path, but is {offload_dir!r}")
        options.offload_dir = offload_dir
    return options


def _loss_scale(given: Any) -> core.LossScale | None:
    if given is None:
        return None
    if given == "dynamic":
        return core.LossScale()
    if isinstance(given, DynamicLossScale):
        return _dynamic_loss_scale(given)
    if not _is_number(given):
        raise InvalidInput(
            f"loss_scale must be 'dynamic', a DynamicLossScale or a number, but is {given!r}"
        )
    return fixed_loss_scale(given)


def _dynamic_loss_scale(given: DynamicLossScale) -> core.LossScale:
    scale = core.LossScale()
    for name, value in asdict(given).items():
        try:
            setattr(scale, name, value)
        except TypeError:
            kind = "a number" if name in ("initial", "minimum") else "a whole number"
            raise InvalidInput(
                f"the {name} of loss_scale must be {kind}, but is {value!r}"
            ) from None
    return scale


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
