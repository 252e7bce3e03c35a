"""A custom optimizer's `state_dict`, put together from those of its tensors' owners."""

import io
import warnings
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._distributed.transport import describe_error
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update


def serialize(update: Update, runtime: Runtime) -> bytes:
    """Returns this rank's share, or why there is none, since an error here would strand the others.
    With it goes whether the state was cleared since the last step."""
    file = io.BytesIO()
    try:
        elsewhere = core.ownership(runtime.engine, update.number).elsewhere
        others = {entry.tensor for index, entry in update.trained(runtime) if elsewhere[index]}
        left_out = {n for n, p in enumerate(parameters_of(update.optimizer)) if p in others}
        share = dict(update.optimizer.state_dict())
        if "state" in share:
            share["state"] = {k: v for k, v in share["state"].items() if k not in left_out}
        torch.save((share, update.had_state and not update.optimizer.state), file)
        update.evict_state()
    except Exception as error:
        torch.save((describe_error(error), False), file := io.BytesIO())
    return file.getvalue()


def gather(update: Update, runtime: Runtime) -> dict[str, Any]:
    owners = core.ownership(runtime.engine, update.number).owners
    name = type(update.optimizer).__name__
    whole: dict[str, Any] = {}
    conflicts: set[str] = set()
    for owner in range(owners):
        if owners == 1:
            pickled = serialize(update, runtime)
        else:
            pickled = runtime.engine.state_reader.custom_state(update.number, owner)
        # It comes from a rank of this job, and may hold whatever the optimizer does.
        share, was_cleared = torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False)
        if isinstance(share, str):
            raise InvalidInput(f"the state_dict of {name} cannot be sent; use save(). {share}")
        if was_cleared and update.optimizer.state:
            raise InvalidInput(
                f"rank {owner} has cleared its part of the state of {name}, and this rank has not, "
                "so the state cannot be read. Before such a change, read it on every rank"
            )
        if owners > 1 and "param_groups" in share:
            # A rank that serves this one may have stepped its scheduler meanwhile.
            share["param_groups"] = update.optimizer.state_dict()["param_groups"]
        whole = _merged(whole, share, "", conflicts)
    if conflicts:
        warnings.warn(
            f"the ranks have different values for {', '.join(sorted(conflicts))} in the "
            f"state_dict of {name}, and this has the first one's. save() keeps them all",
            RuntimeWarning,
            stacklevel=1,
        )
    return whole


def _merged(ours: Any, theirs: Any, path: str, conflicts: set[str]) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = ours.keys() & theirs.keys()
        shared = {k: _merged(ours[k], theirs[k], f"{path}[{k!r}]", conflicts) for k in both}
        merged = ours | theirs | shared
        return dict(sorted(merged.items())) if all(type(k) is int for k in merged) else merged
    if type(ours) is list and type(theirs) is list and len(ours) == len(theirs):
        pairs = enumerate(zip(ours, theirs, strict=True))
        return [_merged(a, b, f"{path}[{i}]", conflicts) for i, (a, b) in pairs]
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        differ = not torch.equal(ours, theirs)
    else:
        differ = isinstance(ours, int | float | str) and ours != theirs
    if differ:
        conflicts.add(path)
    return theirs if ours is None else ours
