"""The codec, extended to all that a custom optimizer holds.

Parameters, groups and inner optimizers become references. Functions and modules are the running
program's, and are "kept" as the loading optimizer has them.
"""

import logging
import random
from collections import Counter, deque
from collections.abc import Callable, Container
from enum import Enum
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from shardwise._base import optimizer_introspection, torch_compat
from shardwise._base.native import core
from shardwise._checkpoint.encoding import helpers
from shardwise._checkpoint.encoding.attachments import Attachments, empty_tensor
from shardwise._checkpoint.encoding.codec import MAPPINGS, Decoder, Encoder, Node, cannot_save

KEPT = {"type": "kept"}

_PROGRAM = (ModuleType, torch.nn.Module, logging.Logger, RemovableHandle, dist.ProcessGroup)
_ABSENT: Any = object()


def is_parameter(node: Node) -> bool:
    """Returns whether the node refers to a parameter, directly or by its `id()`."""
    return isinstance(node, dict) and node["type"] in ("parameter", "parameter_id")


class LiveObjects:
    """What exists in both the saving and the loading process, and is therefore never replaced."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor]):
        self.parameters = parameters
        self.names = {id(tensor): name for name, tensor in parameters.items()}
        optimizers = optimizer_introspection.optimizers_in(optimizer)
        # The sharded optimizer is within reach of a scheduler that this one holds.
        self.optimizers = [o for o in optimizers if not hasattr(type(o), "full_parameters")]
        groups = (group for item in self.optimizers for group in getattr(item, "param_groups", ()))
        self.groups = list({id(group): group for group in groups}.values())
        self.classes = helpers.HelperClasses(self.optimizers)

    def members(self) -> list[list[str | None]]:
        """Each group's parameters by name. An inner optimizer may have tensors of its own."""
        return [[self.names.get(id(p)) for p in group["params"]] for group in self.groups]


def _storage_of(tensor: torch.Tensor) -> tuple[int, torch.dtype] | None:
    storage = optimizer_introspection.storage_of(tensor)
    return None if storage is None else (storage, tensor.dtype)


class GraphEncoder(Encoder):
    """What is keyed by a parameter that another rank owns is for that rank to save."""

    def __init__(
        self,
        attachments: Attachments,
        document: str,
        objects: LiveObjects,
        elsewhere: Container[str],
    ) -> None:
        super().__init__(attachments, document)
        self._objects = objects
        self._elsewhere = elsewhere
        self._references = {
            **{
                id(item): {"type": "optimizer", "at": i}
                for i, item in enumerate(objects.optimizers)
            },
            **{id(group): {"type": "group", "at": i} for i, group in enumerate(objects.groups)},
            **{key: {"type": "parameter", "name": name} for key, name in objects.names.items()},
        }
        self._weights = {_storage_of(p): p for p in objects.parameters.values()}
        self._uses = Counter(
            map(_storage_of, optimizer_introspection.state_tensors(objects.optimizers[0]))
        )
        self._flats: dict[object, Node] = {}
        # State is made on demand, so a new process has nothing there to keep.
        self._in_state = False

    def fields(self, fields: dict[str, Any], where: str) -> list[list[Node]]:
        return [[name, self.encode(value, f"{where}.{name}")] for name, value in fields.items()]

    def _encode(self, value: Any, where: str) -> Node:
        if type(value) is int and value in self._objects.names:
            return {"type": "parameter_id", "name": self._objects.names[value]}
        return self._references.get(id(value)) or super()._encode(value, where)

    def _pairs(self, mapping: Any, where: str) -> list[list[Node]]:
        pairs = []
        for key, value in mapping.items():
            name = self._objects.names.get(key if type(key) is int else id(key))
            if name is None:
                pairs.append(self._pair(key, value, where))
            elif name in self._elsewhere:
                pairs.append([self.encode(key, where), KEPT])
            else:
                before, self._in_state = self._in_state, True
                pairs.append([self.encode(key, where), self.encode(value, f"{where}[{name}]")])
                self._in_state = before
        return pairs

    def _tensor(self, tensor: torch.Tensor, where: str) -> Node:
        """Tensors that share memory must do so again, or a write to one would miss the other."""
        storage = _storage_of(tensor)
        offset = tensor.storage_offset()
        if storage is not None and storage in self._weights:
            base = self.encode(self._weights[storage], where)
            offset -= self._weights[storage].storage_offset()
        elif storage is not None and self._uses[storage] > 1:
            if storage not in self._flats:
                flat = tensor.new_empty(0).set_(tensor.untyped_storage())
                self._flats[storage] = super()._tensor(flat, where)
            base = self._flats[storage]
        else:
            return super()._tensor(tensor, where)
        place = {"offset": offset, "shape": list(tensor.shape), "stride": list(tensor.stride())}
        return {"type": "view", "of": base, **place}

    def _wrapped(self, tensor: Any, where: str) -> dict[str, Node]:
        names, context = torch_compat.flatten_wrapper(tensor)
        return {
            "items": self.fields({name: getattr(tensor, name) for name in names}, where),
            "context": self.encode(context, f"{where}.__tensor_flatten__()[1]"),
            "shape": list(tensor.shape),
            "stride": list(tensor.stride()),
        }

    def _other(self, value: Any, where: str) -> Node:
        kind = type(value)
        if kind is torch.Generator:
            state = self.encode((value.device, value.get_state().numpy()), where)
            return {"type": "Generator", "value": state}
        if kind is random.Random:
            return {"type": "Random", "value": self.encode(value.getstate(), where)}
        is_program = isinstance(value, (*_PROGRAM, torch.optim.Optimizer))
        if not is_program and (name := self._objects.classes.name_of(kind)):
            if torch_compat.is_wrapper(value):
                return {"type": "wrapper", "class": name, **self._wrapped(value, where)}
            if isinstance(value, Enum):
                return {"type": "enum", "class": name, "value": self.encode(value.value, where)}
            if isinstance(value, tuple) and hasattr(kind, "_fields"):
                return {"type": "namedtuple", "class": name, "value": self._items(value, where)}
            if helpers.is_only_fields(kind):
                fields = self.fields(helpers.fields_of(value), where)
                return {"type": "object", "class": name, "items": fields}
        if (is_program or callable(value)) and not self._in_state:
            return KEPT
        raise cannot_save(
            where,
            f"it is a {kind.__module__}.{kind.__qualname__}, and checkpoints use no pickle. An "
            "optimizer may hold tensors, plain data, and objects of its own package's top-level "
            "classes",
        )


class GraphDecoder(Decoder):
    """Updates containers and helpers in place, since wrappers share them with what they wrap.

    A `dry_run` verifies tensors instead of reading them. Give it nothing live to update.
    Each tensor goes through `keep` before the next is read.
    """

    def __init__(
        self,
        checkpoint: core.Checkpoint,
        device: torch.device,
        objects: LiveObjects,
        ran_on_cpu: bool,
        dry_run: bool,
        keep: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        super().__init__(checkpoint, device)
        self._ran_on_cpu = ran_on_cpu
        self._objects = objects
        self._dry_run = dry_run
        self._keep = keep
        self._updated: dict[int, tuple[Any, Node]] = {}

    def decode(self, node: Node) -> Any:
        value = self._restore(node, _ABSENT)
        return None if value is _ABSENT else value

    def fill(self, mapping: Any, pairs: list[Node], spare: Callable[[Any], bool]) -> None:
        """Of the keys that were not saved, only those to `spare` stay."""
        restored = {}
        for key_node, node in pairs:
            key = self.decode(key_node)
            # Popping frees each old tensor before the next new one is read.
            if (value := self._restore(node, mapping.pop(key, _ABSENT))) is not _ABSENT:
                restored[key] = value
        for key in [key for key in mapping if not spare(key)]:
            del mapping[key]
        for key, value in restored.items():
            mapping[key] = value

    def _restore(self, node: Node, live: Any) -> Any:
        if node == KEPT:
            return live
        if id(live) in self._updated:
            if self._updated[id(live)][1] == node:
                return live
            live = _ABSENT  # Shared here, but not when it was saved.
        if isinstance(node, list):
            items = self._restore_items(node, live)
            if type(live) is not list:
                return items
            live[:] = items
            return self._mark_updated(live, node)
        kind = node["type"] if isinstance(node, dict) else None
        if kind in ("tuple", "deque"):
            return self._sequence(node, self._restore_items(node["items"], live))
        if kind in MAPPINGS:
            mapping = live if type(live) is MAPPINGS[kind] else self._empty_mapping(node)
            self.fill(mapping, node["items"], spare=lambda _: False)
            return self._mark_updated(mapping, node)
        if kind == "object":
            return self._mark_updated(self._restore_object(node, live), node)
        return self._restore_leaf(kind, node)

    def _mark_updated(self, item: Any, node: Node) -> Any:
        self._updated[id(item)] = item, node
        return item

    def _restore_items(self, nodes: list[Node], live: Any) -> list[Any]:
        fits = isinstance(live, list | tuple | deque) and len(live) == len(nodes)
        olds = live if fits else [_ABSENT] * len(nodes)
        items = (self._restore(node, old) for node, old in zip(nodes, olds, strict=True))
        return [None if item is _ABSENT else item for item in items]

    def _restore_object(self, node: Node, live: Any) -> Any:
        kind = self._objects.classes.named(node["class"])
        item = live if type(live) is kind else object.__new__(kind)
        fields = helpers.fields_of(item)
        self.fill(fields, node["items"], spare=lambda _: False)
        for name, value in fields.items():
            helpers.set_field(item, name, value)
        return item

    def _restore_leaf(self, kind: str | None, node: Node) -> Any:
        objects = self._objects
        match kind:
            case "optimizer":
                return objects.optimizers[node["at"]]
            case "group":
                return objects.groups[node["at"]]
            case "parameter":
                return objects.parameters[node["name"]]
            case "parameter_id":
                return id(objects.parameters[node["name"]])
            case "view":
                base = self.decode(node["of"]).data
                offset = base.storage_offset() + node["offset"]
                return base.as_strided(node["shape"], node["stride"], offset)
            case "wrapper":
                return torch_compat.unflatten_of(objects.classes.named(node["class"]))(
                    dict(self.decode(node["items"])),
                    self.decode(node["context"]),
                    torch.Size(node["shape"]),
                    tuple(node["stride"]),
                )
            case "enum":
                members = objects.classes.named(node["class"])
                return Enum.__new__(members, self.decode(node["value"]))
            case "namedtuple":
                return tuple.__new__(
                    objects.classes.named(node["class"]), self.decode(node["value"])
                )
            case "Generator":
                device, state = self.decode(node["value"])
                generator = torch.Generator(device if device.type == "cpu" else self._device)
                return generator.set_state(torch.from_numpy(state))
            case "Random":
                source = random.Random()
                source.setstate(self.decode(node["value"]))
                return source
        return super().decode(node)

    def _leaves_cpu(self, node: Node) -> bool:
        # State follows its optimizer to a GPU, but for scalars: torch counts steps on the CPU.
        return super()._leaves_cpu(node) or (self._ran_on_cpu and len(node["order"]) > 0)

    def _read(self, key: str) -> torch.Tensor:
        if not self._dry_run:
            return self._keep(super()._read(key))
        self._checkpoint.verify(key)
        return empty_tensor(self._checkpoint, key, "meta")
