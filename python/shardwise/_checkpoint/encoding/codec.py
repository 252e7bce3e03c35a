"""Python data as JSON and tensors, exactly, and with no way for a file to run code.

None, booleans, integers, strings, finite floats and lists stand for themselves. Everything else
is an object with a "type". Only exact types count: a subclass would come back as something else.
"""

import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.encoding.attachments import Attachments, dtype_name, read_tensor

Node = Any

MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, deque, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_NUMPY_KINDS = "biufc"
_MAX_DEPTH = 64


def cannot_save(where: str, why: str) -> InvalidInput:
    return InvalidInput(f"{where} cannot be saved: {why}")


class Encoder:
    """Encodes one document. A tensor that occurs twice is stored once, and comes back as one."""

    def __init__(self, attachments: Attachments, document: str) -> None:
        self._attachments = attachments
        self._document = document
        self._tensors: dict[int, tuple[torch.Tensor, Node]] = {}
        self._depth = 0

    def encode(self, value: Any, where: str) -> Node:
        """`where` is the expression for `value`, by which an error names it."""
        if self._depth == _MAX_DEPTH:
            raise cannot_save(
                where[:100], f"it contains itself, or is nested over {_MAX_DEPTH} deep"
            )
        self._depth += 1
        try:
            return self._encode(value, where)
        finally:
            self._depth -= 1

    def _encode(self, value: Any, where: str) -> Node:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._items(value, where)
        if kind in SEQUENCES.values():
            limit = {"maxlen": value.maxlen} if kind is deque else {}
            return {"type": kind.__name__, "items": self._items(value, where), **limit}
        if kind in MAPPINGS.values():
            node: dict[str, Node] = {"type": kind.__name__}
            if kind is defaultdict:
                node["factory"] = self.encode(value.default_factory, f"{where}.default_factory")
            return node | {"items": self._pairs(value, where)}
        if kind in (torch.Tensor, torch.nn.Parameter):
            if id(value) not in self._tensors:
                self._tensors[id(value)] = value, self._tensor(value, where)
            return self._tensors[id(value)][1]
        if (leaf := _leaf(value)) is not None:
            return {"type": leaf[0], "value": leaf[1]}
        if (kind is np.ndarray or isinstance(value, np.generic)) and _is_numeric(value):
            tensor = self.encode(torch.from_numpy(np.array(value, order="C")), where)
            return {"type": "ndarray" if kind is np.ndarray else "numpy", "value": tensor}
        return self._other(value, where)

    def _items(self, values: Any, where: str) -> list[Node]:
        return [self.encode(item, f"{where}[{i}]") for i, item in enumerate(values)]

    def _pairs(self, mapping: Any, where: str) -> list[list[Node]]:
        return [self._pair(key, value, where) for key, value in mapping.items()]

    def _pair(self, key: Any, value: Any, where: str) -> list[Node]:
        label = "..." if isinstance(key, torch.Tensor) else repr(key)
        return [self.encode(key, f"a key of {where}"), self.encode(value, f"{where}[{label}]")]

    def _tensor(self, tensor: torch.Tensor, where: str) -> Node:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise cannot_save(where, "only dense tensors that have data can be")
        # Stored in the order of its memory, on which the rounding of a product can depend.
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous():
            order.sort(key=tensor.stride, reverse=True)
        try:
            name = self._attachments.add_tensor(self._document, tensor.permute(order))
        except InvalidInput as error:
            raise cannot_save(where, str(error)) from error
        return {
            "type": type(tensor).__name__,
            "name": name,
            "order": order,
            "on_cpu": tensor.is_cpu,
            "requires_grad": tensor.requires_grad,
        }

    def _other(self, value: Any, where: str) -> Node:
        raise cannot_save(
            where,
            f"it is a {type(value).__module__}.{type(value).__qualname__}, and checkpoints use no "
            "pickle. Convert it to tensors, numbers, strings, lists and dicts",
        )


def _is_numeric(array: Any) -> bool:
    return bool(array.dtype.kind in _NUMPY_KINDS and array.dtype.isnative and array.itemsize <= 16)


def _leaf(value: Any) -> tuple[str, str] | None:
    kind = type(value)
    if kind is float:
        return "float", struct.pack(">d", value).hex()
    if kind is complex:
        return "complex", struct.pack(">dd", value.real, value.imag).hex()
    if kind in (bytes, bytearray):
        return kind.__name__, value.hex()
    if kind is torch.dtype:
        return "dtype", dtype_name(value)
    if kind is torch.device:
        return "device", str(value)
    if kind is type and value in _FACTORIES.values():
        return "factory", value.__name__
    return None


def _dtype_named(name: str) -> torch.dtype:
    return {dtype_name(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}[name]


_LEAVES: dict[str, Any] = {
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda text: complex(*struct.unpack(">dd", bytes.fromhex(text))),
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "dtype": _dtype_named,
    "device": torch.device,
    "factory": _FACTORIES.__getitem__,
}


class Decoder:
    """Tensors that were not on the CPU go to `device`."""

    def __init__(self, checkpoint: core.Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._tensors: dict[str, torch.Tensor] = {}

    def decode(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind in SEQUENCES:
            return self._sequence(node, self.decode(node["items"]))
        if kind in MAPPINGS:
            mapping = self._empty_mapping(node)
            for key, value in self._entries(node["items"]):
                mapping[key] = value
            return mapping
        if kind in ("Tensor", "Parameter"):
            if node["name"] not in self._tensors:
                self._tensors[node["name"]] = self._tensor(node)
            return self._tensors[node["name"]]
        if kind in ("ndarray", "numpy"):
            key = core.attachment_key(node["value"]["name"])
            array = read_tensor(self._checkpoint, key).numpy()
            return array if kind == "ndarray" else array[()]
        if kind in _LEAVES:
            return _LEAVES[kind](node["value"])
        raise InvalidInput(f"it holds a value of the type {kind!r}, which cannot be restored here")

    def _entries(self, pairs: Node) -> Any:
        return self.decode(pairs)

    def _sequence(self, node: Node, items: list[Any]) -> Any:
        kind = SEQUENCES[node["type"]]
        return deque(items, node["maxlen"]) if kind is deque else kind(items)

    def _empty_mapping(self, node: Node) -> Any:
        mapping: dict[Any, Any] = MAPPINGS[node["type"]]()
        if isinstance(mapping, defaultdict):
            mapping.default_factory = self.decode(node["factory"])
        return mapping

    def _read(self, key: str) -> torch.Tensor:
        return read_tensor(self._checkpoint, key)

    def _leaves_cpu(self, node: Node) -> bool:
        return not node["on_cpu"]

    def _tensor(self, node: Node) -> torch.Tensor:
        tensor = self._read(core.attachment_key(node["name"]))
        if self._leaves_cpu(node) and not tensor.is_meta:
            tensor = tensor.to(self._device)
        order = node["order"]
        tensor = tensor.permute([order.index(axis) for axis in range(tensor.dim())]).detach()
        if node["type"] == "Parameter":
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        return tensor.requires_grad_(node["requires_grad"])
