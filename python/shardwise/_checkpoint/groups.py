"""The parameter groups of a built-in rule, whose state the engine saves by itself."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import Attachments, read_document
from shardwise._checkpoint.encoding.codec import Decoder, Encoder
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim._rules import restore_group

_DOCUMENT = "groups"


def _document_of(update: Update) -> str:
    return f"{_DOCUMENT}{update.number or ''}"


def attach(update: Update, runtime: Runtime, into: Attachments) -> None:
    if not core.place_of(runtime.engine).is_first:
        return
    names = {id(entry.tensor): entry.name for entry in runtime.tensors.entries}
    groups = [
        {key: value for key, value in group.items() if not callable(value)}
        | {"params": [names[id(parameter)] for parameter in group["params"]]}
        for group in update.optimizer.param_groups
    ]
    document = _document_of(update)
    into.add_document(document, Encoder(into, document).encode(groups, "param_groups"))


def read_groups(checkpoint: core.Checkpoint, device: torch.device) -> list[dict[str, Any]]:
    """With parameters by name."""
    if (node := read_document(checkpoint, _DOCUMENT)) is not None:
        groups: list[dict[str, Any]] = Decoder(checkpoint, device).decode(node)
        # Those are the first pipeline stage's.
        listed = {name for group in groups for name in group["params"]}
        for tensor in checkpoint.manifest.tensors:
            if tensor.group != core.NO_GROUP and tensor.name not in listed:
                groups[tensor.group]["params"].append(tensor.name)
        return groups
    # A C++ program saved it, and knew only the rule's own settings.
    manifest = checkpoint.manifest
    tensors = manifest.tensors
    return [
        {**settings, "params": [tensor.name for tensor in tensors if tensor.group == number]}
        for number, settings in enumerate(manifest.groups)
    ]


def prepare_load(
    update: Update, runtime: Runtime, checkpoint: core.Checkpoint
) -> Callable[[], list[str]]:
    """Reads the groups, changes nothing, and returns the function that restores them."""
    device, node = runtime.tensors.device, read_document(checkpoint, _document_of(update))
    saved_groups = (
        read_groups(checkpoint, device)
        if node is None
        else Decoder(checkpoint, device).decode(node)
    )
    pairs = list(zip(update.optimizer.param_groups, saved_groups, strict=True))

    def restore() -> list[str]:
        for group, saved in pairs:
            if "betas" in group and "betas" not in saved:
                first, second = group["betas"]
                saved["betas"] = saved.pop("beta1", first), saved.pop("beta2", second)
            restore_group(group, saved)
        return []

    return restore
