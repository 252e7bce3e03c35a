"""What Python adds to a checkpoint: named tensors, and JSON documents that refer to them."""

import json
from collections import Counter
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def frontend_array(name: str, tensor: torch.Tensor, memory: Any) -> core.FrontendArray:
    return core.FrontendArray(name, dtype_name(tensor.dtype), tensor.shape, memory)


class Attachments:
    """Collects this rank's. Tensors are not copied unless they are strided."""

    def __init__(self) -> None:
        self.arrays: list[core.FrontendArray] = []
        self._counts: Counter[str] = Counter()

    def add_tensor(self, document: str, tensor: torch.Tensor) -> str:
        """Returns the name that it got."""
        core.check_dtype(dtype_name(tensor.dtype))
        name = f"{document}/{self._counts[document]}"
        self._counts[document] += 1
        plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        # The stride of a dimension of one element can be anything, but a view as bytes needs 1.
        flat = plain.as_strided((plain.numel(),), (1,))
        self.arrays.append(frontend_array(name, plain, to_core(flat)))
        return name

    def add_text(self, name: str, text: str) -> None:
        letters = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self.arrays.append(frontend_array(name, letters, to_core(letters)))

    def add_document(self, document: str, content: Any) -> None:
        text = json.dumps(content, allow_nan=False, separators=(",", ":"))
        self.add_text(f"{document}.json", text)


def empty_tensor(checkpoint: core.Checkpoint, key: str, device: str) -> torch.Tensor:
    array = checkpoint.array(key)
    if not hasattr(torch, array.dtype):
        raise InvalidInput(f"'{key}' is {array.dtype}, which this version of PyTorch lacks")
    return torch.empty(array.shape, dtype=getattr(torch, array.dtype), device=device)


def read_tensor(checkpoint: core.Checkpoint, key: str) -> torch.Tensor:
    tensor = empty_tensor(checkpoint, key, "cpu")
    if tensor.numel() > 0:
        checkpoint.read_into(key, to_core(tensor))
    return tensor


def read_bytes(checkpoint: core.Checkpoint, name: str) -> bytes:
    return read_tensor(checkpoint, core.attachment_key(name)).numpy().tobytes()


def has_attachment(checkpoint: core.Checkpoint, name: str) -> bool:
    return checkpoint.has(core.attachment_key(name))


def read_document(checkpoint: core.Checkpoint, document: str) -> Any:
    """None if the checkpoint has no such document."""
    name = f"{document}.json"
    if not has_attachment(checkpoint, name):
        return None
    return json.loads(read_bytes(checkpoint, name), object_hook=_require_known)


def _require_known(node: dict[str, Any]) -> dict[str, Any]:
    """While parsing, since an object takes far more memory than text."""
    if "type" not in node and "classes" not in node:
        raise InvalidInput("one of its documents holds an object without a type")
    return node
