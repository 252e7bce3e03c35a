"""What a checkpoint needs of the model, beyond the tensors that the engine trains."""

from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._checkpoint.encoding.attachments import (
    Attachments,
    empty_tensor,
    frontend_array,
    read_document,
)
from shardwise._checkpoint.encoding.codec import Decoder, Encoder
from shardwise._model import libraries
from shardwise._model.tensors import ModelTensor, persistent_tensors
from shardwise._runtime.runtime import Runtime

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_NAMES = "adapter_config.json", "adapter_names"


def _modules_of(pp_stage: int) -> str:
    return f"modules{pp_stage or ''}"


class CurrentModel:
    """The model as it is now: it may have replaced, added or dropped buffers since `shard`."""

    def __init__(self, runtime: Runtime) -> None:
        tensors = runtime.tensors
        self._model, self._naming = tensors.model, tensors.names
        in_engine = [e for _, e in runtime.trained] + [e for e in tensors.entries if e.is_sharded]
        entries = {id(entry.tensor): entry for entry in in_engine}
        self._names: dict[str, list[str]] = {entry.name: [] for entry in entries.values()}
        self._in_engine = in_engine
        self.untrained: list[ModelTensor] = []
        self.passed_over: list[ModelTensor] = []
        for name, tensor in persistent_tensors(self._model):
            if id(tensor) not in entries:
                entries[id(tensor)] = ModelTensor(self._naming.of(name, tensor), tensor)
                self.untrained.append(entries[id(tensor)])
            self._names.setdefault(entries[id(tensor)].name, []).append(self._naming.of(name))
        self._names |= {names[0]: names for names in self._naming.of_tied.values()}

    def describe(self, left_out: set[str]) -> core.Model:
        arrays = [frontend_array(e.name, e.local, e.moved_memory()) for e in self.untrained]
        return core.Model(arrays, self._names, left_out)

    def describe_as_in(self, checkpoint: core.Checkpoint) -> core.Model:
        """For a load that passes over the untrained tensors which only one side has."""
        saved = {tensor.name: tensor.group for tensor in checkpoint.manifest.tensors}
        known = saved.keys() | checkpoint.manifest.left_out
        sharded = [e for e in self._in_engine if e.group == core.NO_GROUP and e.name not in known]
        self.passed_over = sharded + [e for e in self.untrained if e.name not in saved]
        self.untrained = [entry for entry in self.untrained if entry.name in saved]
        arrays = [frontend_array(e.name, e.local, e.moved_memory()) for e in self.untrained]
        surplus = {
            name: empty_tensor(checkpoint, f"weight/{name}", "meta")
            for name, group in saved.items()
            if group == core.NO_GROUP and name not in self._names
        }
        # The engine wants a place for every saved tensor, so these are read over one another.
        scratch = torch.empty(
            max((t.nbytes for t in surplus.values()), default=0), dtype=torch.uint8, device="cpu"
        )
        arrays += [
            frontend_array(name, t, to_core(scratch[: t.nbytes])) for name, t in surplus.items()
        ]
        return core.Model(arrays, self._names, {entry.name for entry in sharded})

    def attach(self, into: Attachments, pp_stage: int) -> None:
        if modules := self._modules_with_extra_state():
            states = {name: module.get_extra_state() for name, module in modules.items()}
            document = _modules_of(pp_stage)
            into.add_document(document, Encoder(into, document).encode(states, "get_extra_state"))
        if pp_stage > 0:
            return
        # With this beside it, an exported Transformers model needs nothing else.
        for file, attribute in ((CONFIG, "config"), (GENERATION_CONFIG, "generation_config")):
            if to_text := getattr(getattr(self._model, attribute, None), "to_json_string", None):
                into.add_text(file, to_text())
        if adapter := libraries.adapter_of(self._model):
            into.add_text(ADAPTER_CONFIG, adapter[0])
            into.add_document(ADAPTER_NAMES, list(adapter[1].items()))

    def read_extra_states(
        self, checkpoint: core.Checkpoint, device: torch.device, is_whole: bool, strict: bool
    ) -> list[tuple[nn.Module, Any]]:
        states: dict[str, Any] = {}
        for pp_stage in range(checkpoint.manifest.ranks):
            node = read_document(checkpoint, _modules_of(pp_stage))
            states |= Decoder(checkpoint, device).decode(node) or {}
        modules = self._modules_with_extra_state()
        missing = modules.keys() - states.keys()
        differing = sorted(states.keys() ^ modules.keys() if is_whole else missing)
        if strict and differing:
            raise InvalidInput(
                f"the checkpoint at '{checkpoint.folder}' is of another model: "
                f"only one of them has extra state in the module '{differing[0]}'"
            )
        return [(module, states[name]) for name, module in modules.items() if name in states]

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        return {
            self._naming.of(f"{name}.").removesuffix("."): module
            for name, module in self._model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
