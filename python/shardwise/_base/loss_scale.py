"""The settings of a dynamic loss scale."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """The settings of a loss scale that adapts, for `shard(loss_scale=...)`.

    A step whose gradient overflows is skipped. From overflow number `hysteresis` on, each one
    halves the scale. `window` clean steps in a row double it, and restart that count.
    `loss_scale="dynamic"` stands for the defaults.

    Args:
        initial: The first scale.
        window: Clean steps between doublings.
        hysteresis: Overflows that it takes to start halving.
        minimum: The lowest scale. An overflow there raises `NonFiniteError`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2).half()
        >>> scale = sw.DynamicLossScale(initial=1024, window=200)
        >>> opt = sw.shard(model, torch.optim.AdamW, loss_scale=scale, verbose=False)
        >>> opt.scale(model(torch.ones(4).half()).sum()).backward()
        >>> opt.step()
        >>> opt.loss_scale
        1024.0
    """

    __module__ = "shardwise"

    initial: float = 65536
    window: int = 1000
    hysteresis: int = 2
    minimum: float = 1
