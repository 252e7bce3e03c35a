"""The errors of shardwise. The C++ core raises these too."""


class Error(RuntimeError):
    """The base of every error that shardwise raises, and a `RuntimeError`.

    By itself it means that a call failed halfway: a custom optimizer's `step` raised, or a disk
    failed. The optimizer then refuses further work until a `ShardedOptimizer.load` succeeds.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> try:
        ...     sw.shard(torch.nn.Linear(4, 2), "adam")
        ... except sw.Error as error:
        ...     print(error)
        optimizer must be a torch.optim.Optimizer, a list of them, or a function ...
    """

    __module__ = "shardwise"


class InvalidInput(Error, ValueError):
    """A setting or a gradient is bad, or the ranks differ. It is also a `ValueError`.

    The weights and the state are unchanged. After a bad setting the gradient is kept, so you can
    correct the setting and step again.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> sw.shard(torch.nn.Linear(4, 2), torch.optim.AdamW, offload="tape")
        Traceback (most recent call last):
        shardwise.InvalidInput: offload must be None, 'cpu' or 'disk', but is 'tape'
    """

    __module__ = "shardwise"


class CommunicationError(Error):
    """A rank died, gave up, or did not arrive within the `timeout` of `shard`.

    The message names the rank and the call. The optimizer refuses all further work, so restart the
    job from a checkpoint.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.shard(model, torch.optim.AdamW, timeout=60, verbose=False)
        >>> try:
        ...     model(torch.ones(4)).sum().backward()
        ...     opt.step()
        ... except sw.CommunicationError as error:
        ...     raise SystemExit(f"restart from the last checkpoint: {error}")
    """

    __module__ = "shardwise"


class NonFiniteError(Error):
    """Gradients stayed infinite or NaN.

    A step raises it after `max_skipped_steps` skipped steps in a row, or on an overflow at the
    lowest loss scale. That step was skipped like the others, so the weights are still good.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Linear(4, 2)
        >>> opt = sw.shard(model, torch.optim.AdamW, max_skipped_steps=1, verbose=False)
        >>> model(torch.full((4,), torch.nan)).sum().backward()
        >>> opt.step()
        Traceback (most recent call last):
        shardwise.NonFiniteError: ...
    """

    __module__ = "shardwise"
