"""From a checkpoint to files that need no shardwise."""

import warnings
from pathlib import Path
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.files import replacing
from shardwise._base.native import core
from shardwise._checkpoint.custom import read_documents
from shardwise._checkpoint.encoding.attachments import (
    has_attachment,
    read_bytes,
    read_document,
    read_tensor,
)
from shardwise._checkpoint.encoding.codec import Decoder, Node
from shardwise._checkpoint.encoding.graph_codec import KEPT
from shardwise._checkpoint.groups import read_groups
from shardwise._checkpoint.merge import Merger, all_members, recut
from shardwise._checkpoint.model import ADAPTER_CONFIG, ADAPTER_NAMES, CONFIG, GENERATION_CONFIG

_CPU = torch.device("cpu")


def export(source: Path, folder: Path, *, widen: bool, optimizer: bool) -> list[Path]:
    """Returns the files that it wrote."""
    checkpoint = core.Checkpoint(source)
    # First, since it can be refused.
    state_dict = _optimizer_state_dict(checkpoint) if optimizer else None
    left_out, adapter = checkpoint.manifest.left_out, read_document(checkpoint, ADAPTER_NAMES)
    written = []
    if not (adapter and left_out):
        written.append(folder / "model.safetensors")
        checkpoint.export_model(written[-1], widen=widen)
        written += _write_texts(checkpoint, folder, [CONFIG, GENERATION_CONFIG])
    if adapter:
        # Beside a model, from_pretrained would apply the adapter to it a second time.
        place = folder if left_out else folder / "adapter"
        written.append(place / "adapter_model.safetensors")
        checkpoint.export_model(written[-1], widen=widen, names=dict(adapter))
        written += _write_texts(checkpoint, place, [ADAPTER_CONFIG])
    elif left_out:
        warnings.warn(
            f"the checkpoint was saved with frozen=False, so the export lacks '{min(left_out)}' "
            "and the other frozen weights",
            stacklevel=2,
        )
    if state_dict is not None:
        written.append(folder / "optimizer.pt")
        with replacing(written[-1]) as file:
            torch.save(state_dict, file)
    return written


def _write_texts(checkpoint: core.Checkpoint, folder: Path, names: list[str]) -> list[Path]:
    """A file that the user has put there stays."""
    paths = [
        folder / n for n in names if has_attachment(checkpoint, n) and not (folder / n).exists()
    ]
    for path in paths:
        path.write_bytes(read_bytes(checkpoint, path.name))
    return paths


def _optimizer_state_dict(checkpoint: core.Checkpoint) -> dict[str, Any]:
    """As the optimizer's own `state_dict()` would be in one process."""
    if " + " in checkpoint.manifest.optimizer:
        raise InvalidInput(
            f"the state of a list of optimizers ({checkpoint.manifest.optimizer}) cannot be "
            "exported; load the checkpoint, and call full_state_dict()"
        )
    if documents := read_documents(checkpoint):
        groups, states = _of_custom_optimizer(checkpoint, documents)
    else:
        groups, states = _of_built_in_rule(checkpoint)
    numbers = {name: n for n, name in enumerate(p for group in groups for p in group["params"])}
    return {
        "state": {number: states[name] for name, number in numbers.items() if name in states},
        "param_groups": [g | {"params": [numbers[name] for name in g["params"]]} for g in groups],
    }


_GroupsAndStates = tuple[list[dict[str, Any]], dict[str, Any]]


def _of_built_in_rule(checkpoint: core.Checkpoint) -> _GroupsAndStates:
    groups, states = read_groups(checkpoint, _CPU), {}
    for tensor in checkpoint.manifest.tensors:
        if tensor.group == core.NO_GROUP:
            continue
        group, counts = groups[tensor.group], tensor.counts
        if "lookahead_k" in group:
            group["lookahead_step"] = counts.steps
        if counts.updates == 0:
            continue
        state: dict[str, Any] = {"step": torch.tensor(float(counts.updates))}
        if "lookahead_k" in group:
            state["lookahead_syncs"] = counts.syncs
        for array, copies in tensor.state.items():
            if core.is_exchange_error(array):
                continue
            keys = [core.state_key(tensor.name, array, copy) for copy in range(copies)]
            values = [read_tensor(checkpoint, key) for key in keys]
            state[array] = values[0] if copies == 1 else torch.stack(values).mean(0)
        states[tensor.name] = state
    return groups, states


def _of_custom_optimizer(checkpoint: core.Checkpoint, documents: list[Any]) -> _GroupsAndStates:
    documents = recut(documents, all_members(documents))
    first = documents[0]
    merger = Merger(checkpoint, documents, {name for d in documents for name in d["owns"]})
    decoder = _PlainDecoder(checkpoint, _CPU)
    tables: list[Node] = []
    for node in merger.optimizers():
        for name, table in node["items"]:
            if name == "state" and table["items"] and table["items"] not in tables:
                tables.append(table["items"])
    try:
        if len(tables) > 1:
            raise InvalidInput("it is spread over several optimizers")
        states = {key["name"]: decoder.decode(value) for table in tables for key, value in table}
        groups = [
            {key: decoder.decode(value) for key, value in node["items"] if value != KEPT}
            | {"params": names}
            for node, names in zip(merger.groups(), first["members"], strict=True)
        ]
    except InvalidInput as error:
        raise InvalidInput(
            f"the state of {first['classes'][0]} cannot be exported as a plain state_dict: {error}"
        ) from error
    return groups[: first["outer_groups"]], states


class _PlainDecoder(Decoder):
    def decode(self, node: Node) -> Any:
        if isinstance(node, dict) and "class" in node:
            raise InvalidInput(f"it holds a {node['class']}")
        if isinstance(node, dict) and node["type"] == "view":
            return self.decode(node["of"]).as_strided(node["shape"], node["stride"], node["offset"])
        return super().decode(node)
