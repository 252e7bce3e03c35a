"""Tensors of which each rank has a slice: DTensors, and plain ones that are declared to be."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import core

_DECLARED = "shardwise_split"


@dataclass(frozen=True)
class Axis:
    """This is one axis of a mesh, and this rank's place on it."""

    size: int
    coordinate: int
    dim: int | None
    """The tensor's dimension that is cut along it, or None if its ranks have the same."""
    split_factor: int = 1


@dataclass(frozen=True)
class Split:
    shape: tuple[int, ...]
    """This is the shape of the whole tensor."""
    axes: tuple[Axis, ...]
    ranks: tuple[int, ...]
    """These are the mesh's ranks in the job, with the last axis varying fastest."""

    @cached_property
    def cuts(self) -> list[int]:
        """The numbers of the axes along which ranks have different slices."""
        return [n for n, axis in enumerate(self.axes) if axis.dim is not None and axis.size > 1]

    def ranks_along(self, axes: Collection[int]) -> list[int]:
        """Returns the ranks that differ from this one along these axes only."""
        mesh = torch.tensor(self.ranks, device="cpu").view([axis.size for axis in self.axes])
        place = (slice(None) if n in axes else axis.coordinate for n, axis in enumerate(self.axes))
        return mesh[tuple(place)].flatten().tolist()

    def for_engine(self) -> core.LocalSplit:
        axes, number = [], 0
        for axis in (self.axes[n] for n in self.cuts):
            assert axis.dim is not None
            axes.append(core.SplitAxis(axis.dim, axis.size, axis.split_factor))
            number = number * axis.size + axis.coordinate
        return core.LocalSplit(self.shape, axes, number)

    @cached_property
    def runs(self) -> list[list[range]]:
        """The indices of each dimension that this rank has."""
        local = self.for_engine()
        kept = (local.indices(dim) for dim in range(len(self.shape)))
        return [[range(run.begin, run.begin + run.size) for run in runs] for runs in kept]

    def slice_of(self, whole: torch.Tensor, first_dim: int = 0) -> torch.Tensor:
        """Returns this rank's part, taking the dimensions before `first_dim` as they are."""
        for dim, runs in list(enumerate(self.runs))[first_dim:]:
            parts = [whole.narrow(dim, run.start, len(run)) for run in runs or [range(0)]]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return whole


def declare_split(
    parameter: torch.Tensor, ranks: Sequence[int], dim: int | None, stride: int = 1
) -> None:
    """Says that a plain parameter is one of equal slices along `dim`, as under Megatron. With None,
    each of the `ranks` has all of it. A `stride` is a `_StridedShard`'s split factor."""
    shape = list(parameter.shape)
    if dim is not None:
        if not -len(shape) <= dim < len(shape) or stride < 1 or shape[dim] % stride:
            raise InvalidInput(
                f"a parameter of shape {shape} cannot be a slice along dimension {dim}, "
                f"with a stride of {stride}"
            )
        dim %= len(shape)
        shape[dim] *= len(ranks)
    axis = Axis(len(ranks), list(ranks).index(dist.get_rank()), dim, stride)
    vars(parameter)[_DECLARED] = Split(tuple(shape), (axis,), tuple(ranks))


def has_split(tensor: torch.Tensor) -> bool:
    return torch_compat.is_dtensor(tensor) or _DECLARED in vars(tensor)


def split_of(name: str, tensor: Any) -> Split | None:
    """Raises InvalidInput for a placement that cannot be trained."""
    if not torch_compat.is_dtensor(tensor):
        declared: Split | None = vars(tensor).get(_DECLARED)
        return declared
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        raise InvalidInput(f"'{name}' is on a mesh that does not include rank {dist.get_rank()}")
    axes = []
    for size, coordinate, placement in zip(mesh.shape, coordinates, tensor.placements, strict=True):
        if placement.is_replicate():
            axes.append(Axis(size, coordinate, None))
        elif torch_compat.is_strided_shard(placement):
            axes.append(Axis(size, coordinate, placement.dim % tensor.ndim, placement.split_factor))
        elif placement.is_shard():
            axes.append(Axis(size, coordinate, placement.dim % tensor.ndim))
        else:
            raise InvalidInput(
                f"'{name}' is placed as {placement!r}, but a weight must be Shard or Replicate"
            )
    return Split(tuple(tensor.shape), tuple(axes), tuple(mesh.mesh.flatten().tolist()))


def with_local(like: Any, local: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor that is placed as `like` is, or `local` itself if that is a plain one."""
    if not torch_compat.is_dtensor(like):
        return local
    from torch.distributed.tensor import DTensor

    stride = tuple(math.prod(max(n, 1) for n in like.shape[d + 1 :]) for d in range(like.ndim))
    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=stride
    )


def layer_parameters(modules: Iterable[nn.Module], kinds: Any) -> dict[torch.Tensor, str]:
    """Returns those of the layers of these classes that have one matrix, and so no experts."""
    return {
        parameter: name
        for module in modules
        for path, layer in module.named_modules()
        if isinstance(layer, kinds) and all(p.ndim <= 2 for p in layer.parameters(recurse=False))
        for name, parameter in layer.named_parameters(path, recurse=False)
    }
