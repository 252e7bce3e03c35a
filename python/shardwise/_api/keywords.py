"""The keywords of `shard`, for the trainers that take them from a user and call it later."""

from collections.abc import Mapping
from typing import Any

from shardwise._api.shard import shard
from shardwise._base.errors import InvalidInput

FILLERS = ("weights", "init_fn")
"""These give a model its first values, so a second `shard` of it must go without them."""

FOR_ANY_MODEL = (
    "param_dtype",
    "shard_group_size",
    "units",
    "bucket_size",
    "shared_memory",
    "timeout",
)
"""These also apply to a model that has no optimizer."""


def require_data_parallel(keywords: Mapping[str, Any], caller: str) -> None:
    """Raises unless all are keywords of `shard` that leave every rank with the whole model."""
    for name in keywords:
        if name not in (shard.__kwdefaults__ or {}):
            raise InvalidInput(f"{caller} takes the keywords of shard, and '{name}' is not one")
        if name in ("group", "model_group", "tied"):
            raise InvalidInput(f"{caller} cannot take {name}: the data is dealt to all ranks")


def require_fit_for_several(keywords: Mapping[str, Any]) -> None:
    """Raises if optimizers that step on their own cannot each shard one model with these."""
    found = [name for name in ("param_dtype", "loss_scale", *FILLERS) if keywords.get(name)]
    if keywords.get("stage") == 3:
        found.insert(0, "stage 3")
    if found:
        raise InvalidInput(
            f"several optimizers of one model do not combine with {found[0]}; use one optimizer "
            "with several groups"
        )
