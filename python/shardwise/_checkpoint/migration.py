"""Checkpoints of an optimizer that was a custom one when it saved them, and is built in now."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.custom import read_documents
from shardwise._checkpoint.encoding.codec import Decoder
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim._rules import restore_group


class Migration:
    """The engine reads its shards straight from the tensors that the old owners saved."""

    def __init__(self, checkpoint: core.Checkpoint, documents: list[Any], runtime: Runtime) -> None:
        self._groups = documents[0]["groups"]
        self.states: dict[str, core.AttachedState] = {}
        shapes = {entry.name: list(entry.tensor.shape) for entry in runtime.tensors.entries}
        for document in documents:
            for key, node in dict(document["optimizers"][0]["items"])["state"]["items"]:
                if (name := key["name"]) in document["owns"] and name in shapes:
                    self.states[name] = _state_of(checkpoint, dict(node["items"]), shapes[name])

    @staticmethod
    def find(update: Update, runtime: Runtime, folder: Path) -> "Migration | None":
        former_name = getattr(update.optimizer, "_name_as_custom", None)
        if former_name is None or update.is_custom:
            return None
        checkpoint = core.Checkpoint(folder)
        if checkpoint.manifest.optimizer != former_name:
            return None
        documents = read_documents(checkpoint)
        if not documents or any("use_muon" not in dict(g["items"]) for g in documents[0]["groups"]):
            return None  # It is another library's class of that name.
        return Migration(checkpoint, documents, runtime)

    def prepare_load(
        self, update: Update, runtime: Runtime, checkpoint: core.Checkpoint
    ) -> Callable[[], list[str]]:
        """Reads the groups, changes nothing, and returns the function that restores them."""
        decoder = Decoder(checkpoint, runtime.tensors.device)
        saved_groups = [
            {key: decoder.decode(value) for key, value in node["items"] if key != "params"}
            for node in self._groups
        ]

        def restore() -> list[str]:
            for group, saved in zip(update.optimizer.param_groups, saved_groups, strict=True):
                if saved["use_muon"]:
                    del saved["eps"]  # That was AdamW's alone.
                restore_group(group, saved)
            return []

        return restore


def _state_of(
    checkpoint: core.Checkpoint, state: dict[str, Any], shape: list[int]
) -> core.AttachedState:
    updates = state.pop("step", 1 if state else 0)
    keys = {array: core.attachment_key(node["name"]) for array, node in state.items()}
    for array, key in keys.items():
        saved = checkpoint.array(key)
        if (saved.dtype, saved.shape) != ("float32", shape):
            raise InvalidInput(
                f"the checkpoint at '{checkpoint.folder}' is of another model: it has a "
                f"'{array}' of {saved.dtype} {saved.shape} for a parameter of shape {shape}"
            )
    return core.AttachedState(updates, keys)
