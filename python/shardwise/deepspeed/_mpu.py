"""Which ranks are data-parallel, and which hold other parts of the model, as an `mpu` tells it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._base.errors import InvalidInput
from shardwise._model.parallel.splits import declare_split

# The last of these spans the pipeline stages too, in an mpu that has one of the others.
_TENSOR_GROUPS = (
    "get_tensor_model_parallel_group",
    "get_slice_parallel_group",
    "get_model_parallel_group",
)
_MARKS = ("tensor_model_parallel", "model_parallel")
_holders = WeakIdKeyDictionary()
_given_to_all = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Groups:
    """This rank's process groups. Without an mpu, all ranks are data-parallel."""

    mpu: Any = None
    data: dist.ProcessGroup | None = None
    tensor: dist.ProcessGroup | None = None
    pipeline: dist.ProcessGroup | None = None

    @staticmethod
    def of(mpu: Any, pipeline: dist.ProcessGroup | None = None) -> "Groups":
        if mpu is None:
            return Groups()
        data, tensor = _group(mpu, "get_data_parallel_group"), _group(mpu, *_TENSOR_GROUPS)
        stages = pipeline.size() if pipeline else 1
        if data.size() * tensor.size() * stages != dist.get_world_size():
            raise InvalidInput(
                f"mpu has {data.size()} data-parallel times {tensor.size()} tensor-parallel ranks, "
                f"but the job has {dist.get_world_size()}. Pipeline stages need a PipelineModule, "
                "and there is no sequence or expert parallelism"
            )
        return Groups(
            mpu, data, tensor if tensor.size() > 1 else None, pipeline if stages > 1 else None
        )

    @property
    def data_size(self) -> int:
        return dist.get_world_size(self.data)

    @property
    def data_rank(self) -> int:
        return dist.get_rank(self.data)

    @property
    def splits_model(self) -> bool:
        return self.tensor is not None or self.pipeline is not None


def _group(mpu: Any, *getters: str) -> dist.ProcessGroup:
    getter = next((name for name in getters if hasattr(mpu, name)), None)
    if getter is None:
        raise InvalidInput(f"mpu has no {' or '.join(f'{name}()' for name in getters)}")
    if not isinstance(group := getattr(mpu, getter)(), dist.ProcessGroup):
        raise InvalidInput(f"mpu.{getter}() must return a process group, not {group!r}")
    return group


def data_parallel_size(mpu: Any) -> int:
    if mpu is None:
        return dist.get_world_size() if dist.is_initialized() else 1
    if hasattr(mpu, "get_data_parallel_world_size"):
        return int(mpu.get_data_parallel_world_size())
    return _group(mpu, "get_data_parallel_group").size()


def note_holders(model: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Records the ranks that hold the same values for these parameters and buffers."""
    for tensor in (*model.parameters(), *model.buffers()):
        _holders[tensor] = group


def broadcast_group(tensor: torch.Tensor) -> dist.ProcessGroup | None:
    """Returns the ranks that an edit of `tensor` goes to. `None` stands for all ranks."""
    if tensor not in _holders:
        # Only `initialize` learns whether its marks mean that ranks hold different slices.
        _given_to_all[tensor] = True
    group: dist.ProcessGroup | None = _holders.get(tensor)
    return group


def declare_splits(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Tells `shard` what Megatron's marks on the parameters say."""
    ranks = dist.get_process_group_ranks(group)
    splits = {
        parameter: marked_split(name, parameter) for name, parameter in model.named_parameters()
    }
    for parameter, (dim, stride) in splits.items():
        declare_split(parameter, ranks, dim, stride=stride)


def joined(parts: list[Any], dim: int | None, stride: int) -> Any:
    """Returns a whole tensor. Each rank's part has one slice from each of its `stride` blocks."""
    if dim is None:
        return parts[0]
    by_block = zip(*(part.chunk(stride, dim) for part in parts), strict=True)
    return torch.cat([piece for block in by_block for piece in block], dim)


def marked_split(name: str, parameter: torch.Tensor) -> tuple[int | None, int]:
    """Returns the dimension that is split, if one is, and the stride."""
    if getattr(parameter, "sequence_parallel", False):
        raise InvalidInput(
            f"'{name}' is marked sequence_parallel, but nothing here would sum its gradient over "
            "the tensor-parallel ranks; turn sequence parallelism off"
        )
    if not any(getattr(parameter, mark, False) for mark in _MARKS):
        return None, 1
    if parameter in _given_to_all:
        raise InvalidInput(
            f"'{name}' is split among the tensor-parallel ranks, but GatheredParameters gave one "
            "rank's slice to all before initialize(); leave modifier_rank out there"
        )
    # Megatron writes -1 where no dimension has been set.
    dim = getattr(parameter, "partition_dim", None)
    if not isinstance(dim, int) or not 0 <= dim < parameter.ndim:
        raise InvalidInput(
            f"'{name}' is marked as split among the tensor-parallel ranks, but its partition_dim "
            f"is {dim}; set that to the dimension that is split, counted from 0"
        )
    return dim, getattr(parameter, "partition_stride", 1)
