"""Lightning's checkpoint dict, as the `extra` of a shardwise checkpoint or as its own plain file.

As `extra` it is replaced together with the weights and the first optimizer. Further optimizers are
saved before that, so a crash can leave a mixture of two saves, which `load` refuses.
"""

import io
import pickle
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._checkpoint.encoding import trust
from shardwise._checkpoint.encoding.attachments import read_document
from shardwise._checkpoint.encoding.codec import Decoder
from shardwise._checkpoint.encoding.object_codec import EXTRA
from shardwise._checkpoint.full_model import read_weights
from shardwise._model.tensors import persistent_tensors

_KEY = "lightning"
# All optimizers of one save have the same value there.
_STAMP = "save"


def with_plain_tensors(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Copies the weights in it to the CPU, one unit at a time. Tied ones stay tied."""

    @cache
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return tensor.detach().to("cpu", copy=True) if is_weight else tensor

    return {
        # The hyperparameters may be objects that cannot be rebuilt from their items.
        key: value if key.endswith("hyper_parameters") else _mapped(value, plain)
        for key, value in checkpoint.items()
    }


def _mapped(value: Any, function: Any) -> Any:
    result = apply_to_collection(value, torch.Tensor, function, allow_frozen=True)
    if hasattr(value, "_metadata"):  # A state dict has its modules' versions there.
        result._metadata = value._metadata
    return result


def as_extra(checkpoint: dict[str, Any], model: nn.Module) -> dict[str, bytes]:
    """Of the `state_dict`, this keeps only what a hook has added or replaced."""
    own = dict(persistent_tensors(model))
    rest = {
        name: value
        for name, value in checkpoint.get("state_dict", {}).items()
        if name not in own or own[name] is not value
    }
    file = io.BytesIO()
    torch.save(with_plain_tensors(checkpoint | {"state_dict": rest}), file)
    return {_KEY: file.getvalue()}


def place_to_write(path: Path, *, for_folder: bool) -> Path:
    """It is beside what is of the other kind, and beside a link, whose target must not change."""
    if path.is_symlink() or (for_folder and path.is_file()):
        return _beside(path, "new")
    if path.is_dir() and not for_folder:
        core.Checkpoint(path)  # This raises for any other folder, which must stay.
        return _beside(path, "new")
    return path


def swap(written: Path, path: Path) -> None:
    """A file and a folder cannot replace each other in one step, so the old one moves aside."""
    old = path.rename(_beside(path, "old"))
    try:
        written.rename(path)
    except OSError:
        old.rename(path)
        raise
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.{suffix}")


def save(optimizers: Sequence[ShardedOptimizer], folder: Path, extra: Any) -> None:
    """Collective. The first optimizer comes last, since its save makes the checkpoint whole."""
    stamp = {_STAMP: secrets.token_hex(8)}
    for number, optimizer in reversed(list(enumerate(optimizers))):
        optimizer.save(_folder_of(folder, number), extra and (stamp if number else extra | stamp))


@contextmanager
def unpickling(weights_only: bool | None) -> Iterator[bool | None]:
    """Yields the `weights_only` for `torch.load`, and says what to pass if that refuses."""
    try:
        yield False if weights_only is None and trust.trusts_all() else weights_only
    except pickle.UnpicklingError as error:
        if "weights_only" not in str(error):
            raise
        raise InvalidInput(
            "the checkpoint has objects, such as a Namespace of hyperparameters, whose restoring "
            "could run code. If you trust it, pass weights_only=False beside ckpt_path, or set "
            f"{trust.VARIABLE}=1"
        ) from error


def _extra_of(folder: Path) -> Any:
    saved = core.Checkpoint(folder)
    return Decoder(saved, torch.device("cpu")).decode(read_document(saved, EXTRA))


def read(folder: Path, weights_only: bool | None) -> dict[str, Any]:
    extra = _extra_of(folder)
    if not isinstance(extra, dict) or _KEY not in extra:
        raise InvalidInput(
            f"the checkpoint at '{folder}' was not written by Lightning; export it, and pass the "
            "result as weights="
        )
    checkpoint: dict[str, Any] = torch.load(
        io.BytesIO(extra[_KEY]), map_location="cpu", weights_only=weights_only
    )
    return checkpoint


def load(optimizers: Sequence[ShardedOptimizer], folder: Path) -> None:
    """Collective."""
    if _folder_of(folder, len(optimizers)).exists():
        raise InvalidInput(f"the checkpoint at '{folder}' has more optimizers than this run")
    extras = [_extra_of(_folder_of(folder, number)) or {} for number in range(len(optimizers))]
    if len({extra.get(_STAMP) for extra in extras}) > 1:
        raise InvalidInput(
            f"the optimizers at '{folder}' are from two saves, of which the later did not finish; "
            "resume from another checkpoint"
        )
    for number, optimizer in enumerate(optimizers):
        optimizer.load(_folder_of(folder, number))


def load_weights(model: nn.Module, folder: Path, *, strict: bool) -> None:
    """Collective."""
    read_weights(model, core.Checkpoint(folder), strict=strict)


def load_rest(model: nn.Module, rest: Mapping[str, Any], *, strict: bool) -> None:
    """Collective. Loads what `as_extra` has kept of the `state_dict`."""
    unexpected = model.load_state_dict(rest, strict=False).unexpected_keys if rest else []
    if strict and unexpected:
        raise InvalidInput(f"the model has no place for the checkpoint's '{unexpected[0]}'")


def _folder_of(folder: Path, number: int) -> Path:
    return folder / f"optimizer{number}" if number else folder
