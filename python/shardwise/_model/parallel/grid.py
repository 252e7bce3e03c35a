"""Which ranks train a model together, and which of them read the same data."""

import json
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._distributed.transport import (
    connect,
    connect_members,
    control_channel,
    members_of,
    modules_in,
    raise_on_all_ranks,
)
from shardwise._model.parallel.pipeline import from_each_rank, members_by_pp_stage
from shardwise._model.parallel.splits import has_split, layer_parameters, split_of

_NO_SPLIT = "no split parameter"
_GROUP = "the ranks that read different data, such as mesh['dp']"


@dataclass(frozen=True)
class Grid:
    """The ranks come pipeline stage by stage, and those that read the same data are neighbours."""

    ranks: core.Communicator
    members: list[int]
    """These are their ranks in the job."""
    pp_size: int = 1
    tp_size: int = 1

    @property
    def stage_size(self) -> int:
        return self.ranks.size // self.pp_size

    @property
    def stage_members(self) -> list[int]:
        first = self.ranks.rank - self.ranks.rank % self.stage_size
        return self.members[first : first + self.stage_size]

    def is_sharded(self, options: core.Options) -> bool:
        """Returns whether the state is spread over several ranks."""
        is_replicated = options.shard_group_size == 1 and self.tp_size == 1
        return options.stage > 0 and self.stage_size > 1 and not is_replicated

    def with_shared_memory(self, timeout: timedelta) -> "Grid":
        """Collective."""
        return replace(self, ranks=self.ranks.with_shared_memory(timeout.total_seconds()))

    def channel(self) -> core.ControlChannel:
        is_alone = self.pp_size > 1 or self.ranks.size == 1
        return core.ControlChannel() if is_alone else control_channel(self.members)


def connect_grid(model: Any, group: Any, model_group: Any, timeout: timedelta) -> Grid:
    """Collective. With split tensors, all ranks of the job take part."""
    group, model_group = _process_group("group", group), _process_group("model_group", model_group)
    modules = modules_in(model)
    named = (item for m in modules for item in (*m.named_parameters(), *m.named_buffers()))
    split = {name: tensor for name, tensor in named if has_split(tensor)}
    if model_group is not None:
        pp_stages = members_by_pp_stage(group, model_group, timeout)
        if not any(from_each_rank(bool(split), model_group, timeout)):
            members = [rank for pp_stage in pp_stages for rank in pp_stage]
            return Grid(connect_members(members, timeout), members, len(pp_stages))
    elif not split:
        ranks = connect(group, timeout, model)
        ranks.require_agreement([_NO_SPLIT])
        return Grid(ranks, members_of(group) if ranks.size > 1 else [0])

    job = connect(None, timeout, model)
    if model_group is None:
        job.require_agreement([f"the split parameter '{next(iter(split))}'"])
    with raise_on_all_ranks(job):
        own = _describe(split, group, model_group)
    places = [_Place(**json.loads(text)) for text in job.gather_texts(json.dumps(vars(own)))]
    members, pp_size, tp_size = _arrange(places)
    with raise_on_all_ranks(job):
        _require_linears_on_same_data(modules, places)
    ranks = job if members == sorted(members) else connect_members(members, timeout)
    return Grid(ranks, members, pp_size, tp_size)


def _process_group(name: str, given: Any) -> Any:
    if not isinstance(given, DeviceMesh):
        return given
    if given.ndim != 1:
        raise InvalidInput(
            f"{name} must be a mesh of one dimension, such as mesh['dp'], but has {given.ndim}"
        )
    return given.get_group()


@dataclass
class _Place:
    """This is what one rank knows of the job."""

    group: list[int]
    pipeline: list[int]
    meshes: dict[str, list[int]]
    """Each mesh goes by the name of one tensor on it."""


def _describe(split: dict[str, torch.Tensor], group: Any, model_group: Any) -> _Place:
    names: dict[tuple[int, ...], str] = {}
    for name, tensor in split.items():
        found = split_of(name, tensor)
        assert found is not None
        names.setdefault(found.ranks, name)
    if group is None and split:
        raise InvalidInput(
            f"'{next(iter(split))}' is split over ranks, so pass group=, {_GROUP}. If all ranks "
            "read the same data, that is a mesh dimension of size 1"
        )
    pipeline = [dist.get_rank()] if model_group is None else members_of(model_group)
    return _Place(members_of(group), pipeline, {name: list(r) for r, name in names.items()})


def _arrange(places: list[_Place]) -> tuple[list[int], int, int]:
    """Returns the ranks in the grid's order, and the pipeline and tensor-parallel sizes."""
    first, pp_size = places[0], len(places[0].pipeline)
    for rank, place in enumerate(places):
        is_alike = len(place.group) == len(first.group) and len(place.pipeline) == pp_size
        if not is_alike or any(places[other].group != place.group for other in place.group):
            raise InvalidInput(
                f"group must divide the job into equal parts, but rank {rank} has {place.group}"
            )
    pp_stages = [place.pipeline.index(rank) for rank, place in enumerate(places)]
    for rank, place in enumerate(places):
        for name, mesh in place.meshes.items():
            if any(pp_stages[other] != pp_stages[rank] for other in mesh):
                raise InvalidInput(f"the mesh of '{name}' reaches into another pipeline stage")
    reached = _reached_from_first(places)
    if len(reached) < len(places):
        name = next(name for place in places for name in place.meshes)
        raise InvalidInput(
            f"the mesh of '{name}' does not cover the job: with group and model_group it leads "
            f"from rank 0 to {len(reached)} of {len(places)} ranks. group must have {_GROUP}"
        )

    def key(rank: int) -> tuple[int, int, int]:
        # Going by the first pipeline stage keeps each pipeline at one position in all stages.
        head = places[rank].pipeline[0]
        return pp_stages[rank], places[head].group.index(head), places[head].group[0]

    return sorted(range(len(places)), key=key), pp_size, len(places) // pp_size // len(first.group)


def _reached_from_first(places: list[_Place]) -> set[int]:
    reached, waiting = {0}, [0]
    while waiting:
        place = places[waiting.pop()]
        linked = set(place.group).union(place.pipeline, *place.meshes.values())
        waiting += linked - reached
        reached |= linked
    return reached


def _require_linears_on_same_data(modules: list[nn.Module], places: list[_Place]) -> None:
    """With the wrong mesh dimension as `group`, its slices would pass for experts."""
    for parameter, name in layer_parameters(modules, nn.Linear).items():
        split = split_of(name, parameter)
        ranks = split.ranks_along(split.cuts) if split else []
        if len({places[rank].group.index(rank) for rank in ranks}) > 1:
            raise InvalidInput(
                f"'{name}' is split over ranks {ranks}, which must then read the same data, but "
                f"group says that they do not. group must have {_GROUP}"
            )
