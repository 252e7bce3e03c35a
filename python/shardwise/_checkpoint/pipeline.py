"""A user's optimizer, saved by a pipeline that was cut otherwise than the one that loads it."""

from collections.abc import Collection
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._checkpoint.encoding.codec import Node
from shardwise._checkpoint.encoding.graph_codec import is_parameter

Members = list[list[str | None]]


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
