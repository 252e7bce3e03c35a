"""The codec, extended to any object that pickle could take. It is for `extra`.

An object is stored as what its `__reduce_ex__` returns, so tensors inside it stay tensors, and all
that a load would call can be read from the document before anything is called.
"""

import copyreg
from collections.abc import Iterator
from enum import Enum
from itertools import chain
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np
import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.encoding import helpers, trust
from shardwise._checkpoint.encoding.attachments import Attachments, read_document
from shardwise._checkpoint.encoding.codec import MAPPINGS, Decoder, Encoder, Node, cannot_save
from shardwise._checkpoint.encoding.quarantine import Quarantine

EXTRA = "extra"

_PROTOCOL = 4
_NAMING = ("global", "member", "record", "reduced")


def attach_extra(extra: Any, into: Attachments) -> None:
    into.add_document(EXTRA, _ObjectEncoder(into, EXTRA).encode(extra, EXTRA))


def read_extra(checkpoint: core.Checkpoint, device: torch.device) -> Any:
    """Nothing is made unless all of it is allowed, and the error names all that is not."""
    document, allowed = read_document(checkpoint, EXTRA), trust.Trust()
    if refused := {name for name, use in _names_in(document) if not allowed.allows(name, use)}:
        raise trust.refusal(sorted(refused))
    return _ObjectDecoder(checkpoint, device, allowed).decode(document)


def _names_in(node: Node) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        if node.get("type") in _NAMING:
            yield node["name"], node["type"]
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _names_in(child)


def _is_only_bytes(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSUMm" and dtype.metadata is None


def _is_stored_by_fields(kind: type) -> bool:
    own = ("__reduce__", "__reduce_ex__", "__getstate__")
    has_own = any(name in vars(base) for base in kind.__mro__[:-1] for name in own)
    return trust.is_record(kind) and not has_own and kind not in copyreg.dispatch_table


class _ObjectEncoder(Encoder):
    """Objects, and the lists and dicts inside them, get numbers, since they may form cycles."""

    def __init__(self, attachments: Attachments, document: str) -> None:
        super().__init__(attachments, document)
        # Each value is kept too, or a temporary one would leave its id to the next.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._objects_open = 0

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(id(value), (len(self._numbers), value))[0]

    def _encode(self, value: Any, where: str) -> Node:
        if id(value) in self._numbers:
            return {"type": "again", "id": self._number(value)}
        if self._objects_open and type(value) in (list, dict):
            number = self._number(value)
            return {"type": "numbered", "id": number, "value": super()._encode(value, where)}
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_meta):
            return self._other(value, where)
        return super()._encode(value, where)

    def _other(self, value: Any, where: str) -> Node:
        kind = type(value)
        is_builtin = kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)
        if is_builtin or isinstance(value, type | FunctionType):
            return {"type": "global", "name": self._name(value, where)}
        if isinstance(value, Enum) and type(value).__members__.get(value.name) is value:
            return {"type": "member", "name": self._name(kind, where), "member": value.name}
        if isinstance(value, np.dtype) and _is_only_bytes(value):
            return {"type": "numpy_dtype", "value": value.str}
        is_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if is_numpy and _is_only_bytes(value.dtype):
            array = np.asarray(value)
            form = {"dtype": array.dtype.str, "shape": array.shape if kind is np.ndarray else None}
            return {"type": "numpy_bytes", **form, "value": array.tobytes().hex()}
        self._objects_open += 1
        try:
            return (self._record if _is_stored_by_fields(kind) else self._reduced)(value, where)
        finally:
            self._objects_open -= 1

    def _name(self, item: Any, where: str, path: str | None = None) -> str:
        if (name := trust.name_of(item, path)) is None:
            raise cannot_save(
                where, f"it needs {item!r}, which cannot be found by its name. Nor can pickle do so"
            )
        return name

    def _record(self, value: Any, where: str) -> Node:
        return {
            "type": "record",
            "name": self._name(type(value), where),
            "items": self._items(value, where) if isinstance(value, tuple) else None,
            "id": self._number(value),
            "fields": [
                [name, self.encode(field, f"{where}.{name}")]
                for name, field in helpers.fields_of(value).items()
            ],
        }

    def _reduced(self, value: Any, where: str) -> Node:
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
        except Exception as error:  # An object refuses with any error that it likes.
            why = f"it is a {kind.__module__}.{kind.__qualname__}, which cannot be pickled: {error}"
            raise cannot_save(where, why) from error
        if isinstance(parts, str):
            return {"type": "global", "name": self._name(value, where, parts)}
        parts = [*parts, *[None] * (6 - len(parts))]
        maker, arguments, state, items, pairs, setter = cast(list[Any], parts)
        keywords, how = None, getattr(maker, "__name__", None)
        if how == "__newobj__":
            maker, *arguments = arguments
        elif how == "__newobj_ex__":
            maker, arguments, keywords = arguments
        if not hasattr(maker, "__qualname__"):
            raise cannot_save(where, f"it is made by {maker!r}, which has no name")
        # The decoder takes these in the same order, so a number is known before it is used.
        return {
            "type": "reduced",
            "name": self._name(maker, where),
            "new": how in ("__newobj__", "__newobj_ex__"),
            "arguments": self._items(arguments, where),
            "keywords": self._pairs(keywords or {}, where),
            "id": self._number(value),
            "items": self._items(items or (), where),
            "pairs": [self._pair(key, item, where) for key, item in pairs or ()],
            "state": self.encode(state, f"{where}.__dict__"),
            "setter": self.encode(setter, where),
        }


class _ObjectDecoder(Decoder):
    def __init__(
        self, checkpoint: core.Checkpoint, device: torch.device, allowed: trust.Trust
    ) -> None:
        super().__init__(checkpoint, device)
        self._allowed = allowed
        self._quarantine = Quarantine(allowed)
        self._numbered: dict[int, Any] = {}

    def decode(self, node: Node) -> Any:
        if isinstance(node, dict) and not _is_well_formed(node):
            raise InvalidInput(f"its extra has a malformed {node['type']!r}")
        match node["type"] if isinstance(node, dict) else None:
            case "again":
                return self._numbered[node["id"]]
            case "numbered":
                return self._container(node["id"], node["value"])
            case "global":
                return self._quarantine.hold(self._named(node), node["name"])
            case "member":
                member = self._named(node).__members__[node["member"]]
                return self._quarantine.hold(member, node["name"])
            case "record":
                return self._record(node)
            case "reduced":
                return self._reduced(node)
            case "numpy_dtype":
                return _dtype(node["value"])
            case "numpy_bytes":
                return _array(bytes.fromhex(node["value"]), _dtype(node["dtype"]), node["shape"])
        return super().decode(node)

    def _named(self, node: Node) -> Any:
        return self._allowed.find(node["name"], node["type"])

    def _entries(self, pairs: Node) -> Any:
        entries = self.decode(pairs)
        self._quarantine.require_plain([key for key, _ in entries], only_hashed=True)
        return entries

    def _sequence(self, node: Node, items: list[Any]) -> Any:
        if node["type"] not in ("tuple", "deque"):
            self._quarantine.require_plain(items, only_hashed=node["type"] != "Size")
        return super()._sequence(node, items)

    def _empty_mapping(self, node: Node) -> Any:
        mapping = super()._empty_mapping(node)
        if not issubclass(type(factory := getattr(mapping, "default_factory", None)), type):
            self._quarantine.require_plain(factory)
        return mapping

    def _container(self, number: int, node: Node) -> Any:
        container: Any = [] if isinstance(node, list) else {}
        self._numbered[number] = container
        (container.extend if isinstance(node, list) else container.update)(self.decode(node))
        return container

    def _record(self, node: Node) -> Any:
        kind, items = self._named(node), self.decode(node["items"])
        made = object.__new__(kind) if items is None else tuple.__new__(kind, items)
        record = self._numbered.setdefault(node["id"], made)
        if type(record) is not kind:  # Another object has its number, and must not get its fields.
            raise InvalidInput("its extra has a malformed 'record'")
        self._quarantine.hold(record, node["name"])
        for name, value in self._attributes(record, dict(self._entries(node["fields"]))):
            helpers.set_field(record, name, value)
        return record

    def _reduced(self, node: Node) -> Any:
        name, maker, arguments = node["name"], self._named(node), self.decode(node["arguments"])
        keywords = dict(self._entries(node["keywords"]))
        may_run, is_holder = self._allowed.may_run(name), name in trust.HOLDERS
        if not may_run:
            self._quarantine.require_plain([arguments, keywords])
        made = maker.__new__(maker, *arguments, **keywords) if node["new"] else maker(*arguments)
        if is_holder:
            self._quarantine.hold(made, name)
        is_first = self._numbered.setdefault(node["id"], made) is made
        items, pairs = self.decode(node["items"]), self._entries(node["pairs"])
        state, setter = self.decode(node["state"]), node["setter"]
        if not is_first:  # Its arguments led back to it, and it was made and filled there.
            return self._numbered[node["id"]]
        if not may_run and not (is_holder and type(state) is dict):
            self._quarantine.require_plain(state)
        for item in items:
            type(made).append(made, item)
        for key, value in pairs:
            made[key] = value
        if setter is not None:
            # It is called, which takes more trust than being named does.
            if not self._allowed.may_run(setter["name"]):
                raise trust.refusal([setter["name"]])
            self._allowed.find(setter["name"], "reduced")(made, state)
        elif state is not None:
            self._set_state(made, state)
        return made

    def _set_state(self, item: Any, state: Any) -> None:
        if hasattr(type(item), "__setstate__"):
            type(item).__setstate__(item, state)
            return
        fields, slots = state if type(state) is tuple else (state, None)
        for name, value in self._attributes(item, fields):
            vars(item)[name] = value
        for name, value in self._attributes(item, slots):
            setattr(item, name, value)

    def _attributes(self, owner: Any, state: Any) -> list[tuple[Any, Any]]:
        if state is not None and not issubclass(type(state), dict):
            raise InvalidInput("its extra has an object whose state is not a dict")
        attributes = [] if state is None else list(dict.items(state))
        for name, value in attributes:
            if name == "__class__":  # That would make an object of a class that may only be named.
                raise InvalidInput("its extra changes the class of an object")
            if isinstance(name, str):
                self._quarantine.require_no_method(owner, name, value)
        return attributes


def _is_well_formed(node: Node) -> bool:
    """An object in the place of a list would be iterated, which runs its code."""
    if node["type"] == "numbered":
        value = node["value"]
        return isinstance(value, list) or (isinstance(value, dict) and value["type"] == "dict")
    paired = ["keywords", "pairs", "fields", *["items"] * (node["type"] in MAPPINGS)]
    lists = [node.get(key) or [] for key in ("arguments", "items", *paired)]
    pairs = (pair for key in paired for pair in node.get(key) or [])
    return all(isinstance(part, list) for part in chain(lists, pairs))


def _dtype(text: str) -> np.dtype[Any]:
    if not _is_only_bytes(dtype := np.dtype(text)):
        raise InvalidInput(f"it holds a NumPy dtype {text!r}, which cannot be restored here")
    return dtype


def _array(content: bytes, dtype: np.dtype[Any], shape: list[int] | None) -> Any:
    array = np.frombuffer(content, dtype).reshape(shape or ()).copy()
    return array[()] if shape is None else array
