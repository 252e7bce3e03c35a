"""A checkpoint's weights in fp32, in one process. It may be shardwise's or DeepSpeed's."""

import os
import tempfile
from pathlib import Path

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder, replacing
from shardwise._base.native import core
from shardwise._checkpoint.full_model import write_model_file
from shardwise._model.loading.files import stored_tensors
from shardwise.deepspeed._import import fp32_weights, tag_folder
from shardwise.deepspeed._namespace import refuse_others

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]
__getattr__ = refuse_others(__name__)

_Folder = str | os.PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, torch.Tensor]:
    """Returns a checkpoint's weights and buffers on the CPU, with fp32 masters for 16-bit weights.

    Args:
        checkpoint_dir: The `save_dir` of `save_checkpoint`.
        tag: The checkpoint's name. By default it is read from `checkpoint_dir/latest`.
        exclude_frozen_parameters: Whether to leave out parameters that were not trained. A
            shardwise checkpoint that has any must have been saved with this option.
        lazy_mode: Has no effect. For a model that does not fit in memory, use `shardwise export`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 2), config=config)
        >>> _ = engine.save_checkpoint("run")
        >>> sorted(deepspeed.utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint("run"))
        ['bias', 'weight']
    """
    folder = _find(as_folder(checkpoint_dir), tag)
    if not (folder / "manifest.json").exists():
        return fp32_weights(folder, frozen=not exclude_frozen_parameters)
    checkpoint = core.Checkpoint(folder)
    untrained = [t.name for t in checkpoint.manifest.tensors if t.group == core.NO_GROUP]
    if exclude_frozen_parameters and untrained and not checkpoint.manifest.left_out:
        raise InvalidInput(
            f"'{folder}' does not say whether '{untrained[0]}' is a buffer or a frozen parameter; "
            "pass exclude_frozen_parameters=True to save_checkpoint() instead"
        )
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.export_model(path := Path(scratch) / "model.safetensors", widen=True)
        return {name: stored.read_all() for name, stored in stored_tensors(path).items()}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Folder,
    output_dir: _Folder,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes what `get_fp32_state_dict_from_zero_checkpoint` returns to one file.

    Args:
        checkpoint_dir: The `save_dir` of `save_checkpoint`.
        output_dir: The folder of the file.
        max_shard_size: Has no effect.
        safe_serialization: Whether the file is `model.safetensors` or `pytorch_model.bin`.
        tag: The checkpoint's name. By default it is read from `checkpoint_dir/latest`.
        exclude_frozen_parameters: As for `get_fp32_state_dict_from_zero_checkpoint`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 2), config=config)
        >>> _ = engine.save_checkpoint("run")
        >>> deepspeed.utils.zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict("run", "fp32")
    """
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    folder = as_folder(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    if safe_serialization:
        write_model_file(folder / "model.safetensors", state)
    else:
        with replacing(folder / "pytorch_model.bin") as file:
            torch.save(state, file)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Folder, tag: str | None = None
) -> nn.Module:
    """Moves a model to the CPU, gives it the checkpoint's weights, and returns it.

    Args:
        model: A model that is not sharded. What the checkpoint lacks stays as it is.
        checkpoint_dir: The `save_dir` of `save_checkpoint`.
        tag: The checkpoint's name. By default it is read from `checkpoint_dir/latest`.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 2), config=config)
        >>> _ = engine.save_checkpoint("run")
        >>> model = torch.nn.Linear(4, 2)
        >>> _ = deepspeed.utils.zero_to_fp32.load_state_dict_from_zero_checkpoint(model, "run")
    """
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not state.keys() & model.state_dict().keys():
        raise InvalidInput(f"the model has none of the names in '{checkpoint_dir}'")
    model.cpu().load_state_dict(state, strict=False)
    return model


def _find(root: Path, tag: str | None) -> Path:
    return root if tag is None and (root / "manifest.json").exists() else tag_folder(root, tag)
