"""A custom optimizer in a checkpoint.

Its state is taken from its attributes and groups, and from those of the optimizers inside it.
`state_dict()` is no help here: it knows parameters by position, and wrappers often get it wrong.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import Attachments, read_document
from shardwise._checkpoint.encoding.graph_codec import KEPT, GraphDecoder, GraphEncoder, LiveObjects
from shardwise._checkpoint.merge import Merger, all_members, recut
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update

# A scheduler that was made before the load needs these, whether or not the saved run had one.
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")


def _document_of(number: int, rank: int) -> str:
    return f"optimizer{number or ''}/{rank}"


def _is_state(attribute: str) -> bool:
    is_torchs = torch_compat.is_hook_table(attribute) or attribute in torch_compat.OPTIMIZER_NOTES
    return not is_torchs and attribute != "defaults"


def _live_objects(optimizer: torch.optim.Optimizer, runtime: Runtime) -> LiveObjects:
    return LiveObjects(optimizer, {e.name: e.tensor for _, e in runtime.tensors.parameters()})


def _names_where(runtime: Runtime, flags: list[bool]) -> list[str]:
    return [entry.name for index, entry in runtime.trained if flags[index]]


def _state_device(runtime: Runtime) -> torch.device:
    return torch.device("cpu") if core.offloads(runtime.engine) else runtime.tensors.device


def attach(update: Update, runtime: Runtime, into: Attachments) -> None:
    optimizer, ownership = update.optimizer, core.ownership(runtime.engine, update.number)
    if not ownership.is_first_copy:
        return
    document = _document_of(update.number, ownership.number)
    objects = _live_objects(optimizer, runtime)
    elsewhere = set(_names_where(runtime, ownership.elsewhere))
    encoder = GraphEncoder(into, document, objects, elsewhere)
    members = objects.members()

    def attributes(item: torch.optim.Optimizer) -> Any:
        fields = {name: value for name, value in vars(item).items() if _is_state(name)}
        return {"type": "dict", "items": encoder.fields(fields, type(item).__name__)}

    def settings(number: int, group: dict[str, Any]) -> Any:
        if None in members[number]:
            return encoder.encode(dict(group), f"param_groups[{number}]")
        own = {key: value for key, value in group.items() if key != "params"}
        node = encoder.encode(own, f"param_groups[{number}]")
        node["items"].append(["params", KEPT])
        return node

    content = {
        "classes": [type(item).__name__ for item in objects.optimizers],
        "members": members,
        "outer_groups": len(optimizer.param_groups),
        "ran_on_cpu": _state_device(runtime).type == "cpu",
        "owns": _names_where(runtime, ownership.owned),
        "optimizers": [attributes(item) for item in objects.optimizers],
        "groups": [settings(number, group) for number, group in enumerate(objects.groups)],
    }
    into.add_document(document, content)


def read_documents(checkpoint: core.Checkpoint, number: int = 0) -> list[Any]:
    """One for each rank that saved. None for a built-in rule."""
    documents: list[Any] = []
    for rank in count():
        if (document := read_document(checkpoint, _document_of(number, rank))) is None:
            break
        # Every rank lists every parameter, which is too much to keep once for each of them.
        if documents and document["members"] == documents[-1]["members"]:
            document["members"] = documents[-1]["members"]
        documents.append(document)
    return documents


def prepare_load(
    update: Update, runtime: Runtime, checkpoint: core.Checkpoint
) -> Callable[[], list[str]]:
    """Verifies all that will be read, changes nothing, and returns the function that restores.

    That function returns the names of the values on which the saving ranks disagreed.
    """
    objects = _live_objects(update.optimizer, runtime)
    documents = read_documents(checkpoint, update.number)
    _require_same_optimizer(objects, documents, runtime, checkpoint)
    ran_on_cpu = bool(documents[0].get("ran_on_cpu", True))
    documents = recut(documents, objects.members())

    def begin(dry_run: bool) -> tuple[Merger, GraphDecoder]:
        # The restore merges anew, since tensors that the load unfreezes have owners by then.
        elsewhere = core.ownership(runtime.engine, update.number).elsewhere
        mine = {entry.name for index, entry in update.trained(runtime) if not elsewhere[index]}
        decoder = GraphDecoder(
            checkpoint, _state_device(runtime), objects, ran_on_cpu, dry_run, update.place_state
        )
        return Merger(checkpoint, documents, mine), decoder

    def restore() -> list[str]:
        merger, decoder = begin(dry_run=False)
        for item, node in zip(objects.optimizers, merger.optimizers(), strict=True):
            decoder.fill(vars(item), node["items"], spare=lambda _: True)
        options = {key for item in objects.optimizers for key in getattr(item, "defaults", ())}
        options.update(_SCHEDULER_KEYS)
        for group, node in zip(objects.groups, merger.groups(), strict=True):
            decoder.fill(group, node["items"], spare=options.__contains__)
        update.evict_state()
        return merger.conflicts

    merger, decoder = begin(dry_run=True)
    decoder.decode(merger.optimizers() + merger.groups())
    return restore


def _require_same_optimizer(
    objects: LiveObjects, documents: list[Any], runtime: Runtime, checkpoint: core.Checkpoint
) -> None:
    other = f"the checkpoint at '{checkpoint.folder}' is of another optimizer"
    ours = [type(item).__name__ for item in objects.optimizers]
    theirs = documents[0]["classes"] if documents else ["a built-in rule"]
    if ours != theirs:
        saved, running = " around ".join(theirs), " around ".join(ours)
        raise InvalidInput(f"{other}: it was saved by {saved}, but this is {running}")
    members, saved_members = objects.members(), all_members(documents)
    if saved_members == documents[0]["members"] and core.place_of(runtime.engine).pp_size == 1:
        if members != saved_members:
            raise InvalidInput(f"{other}: its groups list their parameters in another order")
    elif len(members) != len(saved_members):
        raise InvalidInput(f"{other}: the optimizers inside it have other groups")
