"""From the documents of the ranks that saved a custom optimizer, to one for a rank that loads it.

What is keyed by a parameter, or lies in a list with one item per parameter, comes from that
parameter's owner. The rest, such as a group's step count, comes from the owners of the parameters
that this rank now has. It is expected to be the same on all of them. If a pipeline with other
stages saved the documents, `recut` first limits them to the parameters of this stage.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.encoding.codec import MAPPINGS, Node
from shardwise._checkpoint.encoding.graph_codec import KEPT, is_parameter

ByRank = dict[int, Node]
Members = list[list[str | None]]


@dataclass
class _Scope:
    """The parameters that a value is about, and the ranks whose word on it counts."""

    names: Sequence[str | None]
    sources: list[int]


class Merger:
    def __init__(
        self, checkpoint: core.Checkpoint, documents: list[Any], mine: Collection[str]
    ) -> None:
        self._checkpoint = checkpoint
        self._mine = mine
        self._owners = {name: r for r, saved in enumerate(documents) for name in saved["owns"]}
        self._documents = dict(enumerate(documents))
        # With the same parameters as a rank that saved, a rank gets just what that one had.
        wanted = self._owners.keys() & mine
        for rank, saved in enumerate(documents):
            if wanted and set(saved["owns"]) == wanted:
                self._documents = {rank: saved}
        first = documents[0]
        names = [name for group in first["members"][: first["outer_groups"]] for name in group]
        self._all = self._scope(names, [min(self._documents)])
        self._groups = [self._scope(group, self._all.sources) for group in first["members"]]
        self._outer_groups = self._groups[: first["outer_groups"]]
        self._classes = first["classes"]
        self.conflicts: list[str] = []

    def optimizers(self) -> list[Node]:
        return [
            self._merge(self._at("optimizers", i), self._all, name)
            for i, name in enumerate(self._classes)
        ]

    def groups(self) -> list[Node]:
        return [
            self._merge(self._at("groups", i), scope, f"param_groups[{i}]")
            for i, scope in enumerate(self._groups)
        ]

    def _at(self, field: str, index: int) -> ByRank:
        return {rank: saved[field][index] for rank, saved in self._documents.items()}

    def _scope(self, names: Sequence[str | None], fallback: list[int]) -> _Scope:
        owned = [n for n in names if n is not None and self._owners.get(n) in self._documents]
        chosen = [name for name in owned if name in self._mine] or owned[:1]
        return _Scope(names, list(dict.fromkeys(self._owners[n] for n in chosen)) or fallback)

    def _merge(self, nodes: ByRank, scope: _Scope, where: str) -> Node:
        sources = [nodes[rank] for rank in scope.sources if rank in nodes] or [nodes[min(nodes)]]
        first = sources[0]
        outline = _outline(first)
        if outline is not None and all(_outline(node) == outline for node in sources):
            alike = {rank: node for rank, node in nodes.items() if _outline(node) == outline}
            if isinstance(first, list):
                return self._merge_items(alike, scope, where)
            merge = self._merge_items if first["type"] == "tuple" else self._merge_pairs
            return first | {"items": merge({r: n["items"] for r, n in alike.items()}, scope, where)}
        if any(self._content(node) != self._content(first) for node in sources[1:]):
            self.conflicts.append(where)
        return first

    def _merge_items(self, lists: ByRank, scope: _Scope, where: str) -> list[Node]:
        length = len(next(iter(lists.values())))
        if length == len(scope.names):
            scopes = [self._scope([name], scope.sources) for name in scope.names]
        elif scope is self._all and length == len(self._outer_groups):
            scopes = self._outer_groups
        else:
            scopes = [scope] * length
        return [
            self._merge({rank: items[i] for rank, items in lists.items()}, inner, f"{where}[{i}]")
            for i, inner in enumerate(scopes)
        ]

    def _merge_pairs(self, mappings: ByRank, scope: _Scope, where: str) -> list[Node]:
        by_key: dict[str, tuple[Node, ByRank]] = {}
        for rank, pairs in mappings.items():
            for key, value in pairs:
                by_key.setdefault(json.dumps(key), (key, {}))[1][rank] = value

        merged = []
        for text, (key, values) in by_key.items():
            if is_parameter(key) and (owner := self._owners.get(key["name"])) is not None:
                if key["name"] not in self._mine:
                    merged.append([key, KEPT])
                elif owner in values:
                    merged.append([key, values[owner]])
            elif any(rank in values for rank in scope.sources):
                merged.append([key, self._merge(values, scope, f"{where}[{text}]")])
        return merged

    def _content(self, node: Node) -> Any:
        """With tensors known by their checksums, since each rank has its own names for them."""
        if isinstance(node, list):
            return [self._content(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node["type"] in ("Tensor", "Parameter"):
            key = core.attachment_key(node["name"])
            array = self._checkpoint.array(key)
            return array.dtype, array.shape, self._checkpoint.checksums(key)
        return {name: self._content(value) for name, value in node.items()}


def _outline(node: Node) -> object:
    """Equal for containers that can be merged item by item, and None for anything else."""
    if isinstance(node, list):
        return "list", len(node)
    kind = node["type"] if isinstance(node, dict) else None
    if kind == "tuple":
        return kind, len(node["items"])
    return (kind, node.get("class")) if kind in (*MAPPINGS, "object") else None


def all_members(documents: list[Any]) -> Members:
    """Each group's parameters, over all stages."""
    if all(saved["members"] == documents[0]["members"] for saved in documents):
        members: Members = documents[0]["members"]
        return members
    by_group = zip(*(saved["members"] for saved in documents), strict=True)
    return [list(dict.fromkeys(name for stage in group for name in stage)) for group in by_group]


def recut(documents: list[Any], members: Members) -> list[Any]:
    """The documents as an optimizer of `members` would have written them."""
    if alike := [saved for saved in documents if saved["members"] == members]:
        return alike
    names = {name for group in members for name in group}
    return [
        saved
        | {"members": members, "owns": [name for name in saved["owns"] if name in names]}
        | {
            field: [_only(node, names) for node in saved[field]]
            for field in ("optimizers", "groups")
        }
        for saved in documents
    ]


def _only(node: Node, names: Collection[str | None]) -> Node:
    """Without what is keyed by other parameters. What is kept by position cannot be told apart."""
    if isinstance(node, list):
        if any(_holds_tensors(item) for item in node):
            raise InvalidInput(
                "the optimizer keeps state by the position of its parameters, so it can resume "
                "only with the same parameters, in the same order and pipeline stages"
            )
        return node
    if not isinstance(node, dict) or "items" not in node:
        return node
    if node["type"] in ("tuple", "deque", "set", "frozenset"):
        return node | {"items": _only(node["items"], names)}
    items = [
        [key, value if is_parameter(key) else _only(value, names)]
        for key, value in node["items"]
        if not is_parameter(key) or key["name"] in names
    ]
    return node | {"items": items}


def _holds_tensors(node: Node) -> bool:
    if isinstance(node, list):
        return any(map(_holds_tensors, node))
    if not isinstance(node, dict):
        return False
    is_tensor = node["type"] in ("Tensor", "Parameter", "view") or is_parameter(node)
    return is_tensor or _holds_tensors(node.get("items"))
