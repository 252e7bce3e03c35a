"""A model whose parts lie on several ranks: who has which part, and what the parts share."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._distributed.peers import Peers
from shardwise._distributed.transport import raise_on_all_ranks
from shardwise._model.tensors import ModelTensors, Names, plain_name

Tied = Mapping[str, torch.Tensor] | Iterable[torch.Tensor] | torch.Tensor


def members_by_pp_stage(group: Any, model_group: Any, timeout: timedelta) -> list[list[int]]:
    """Collective. The data-parallel ranks of each stage, in the order of their pipelines."""
    if not isinstance(model_group, dist.ProcessGroup):
        raise InvalidInput(
            f"model_group must be a process group that this rank is in, but is {model_group!r}"
        )
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InvalidInput(f"group must be a process group that this rank is in, but is {group!r}")
    pipeline = dist.get_process_group_ranks(model_group)
    if group is None and len(pipeline) == dist.get_world_size():
        return [[rank] for rank in pipeline]

    pipelines = [
        list(chain) for chain in dict.fromkeys(map(tuple, from_each_rank(pipeline, group, timeout)))
    ]
    # Every stage learns what the others found, so that all refuse or none does.
    found = from_each_rank(pipelines, model_group, timeout)
    ranks = [rank for chain in pipelines for rank in chain]
    fits = len(ranks) == len(set(ranks)) == len(pipelines) * len(pipeline)
    crosses = group is None or len(pipelines) == group.size()
    if not (fits and crosses and all(other == pipelines for other in found)):
        raise InvalidInput(
            "group and model_group must form a grid: each model_group has one rank of every "
            f"stage, and each group one rank of every model_group. Here they give {pipelines}"
        )
    return [list(pp_stage) for pp_stage in zip(*pipelines, strict=True)]


def from_each_rank(mine: Any, group: "dist.ProcessGroup | None", timeout: timedelta) -> list[Any]:
    peers = Peers.in_job(dist.get_process_group_ranks(group or dist.group.WORLD), timeout)
    return [json.loads(text) for text in peers.exchange("pipeline", json.dumps(mine))]


class Pipeline:
    """Gives each tensor a name that holds in all stages: if possible, the unsplit model's."""

    def __init__(
        self, ranks: core.Communicator, pp_size: int, model: nn.Module, tied: Tied | None
    ) -> None:
        self.pp_size = pp_size
        self.pp_stage = ranks.rank * pp_size // ranks.size
        self.names = Names()
        self._ties: list[tuple[list[int], torch.Tensor | None]] = []
        with raise_on_all_ranks(ranks):
            if tied is not None and pp_size == 1:
                raise InvalidInput(
                    "tied is for weights that pipeline stages share, so it needs a model_group; "
                    "within one model, use the same parameter in both places"
                )
            mine = _by_key(tied, model)
        if pp_size > 1:
            self._agree_on_names(ranks, model, mine)

    def tied_weights(self, tensors: ModelTensors) -> list[core.TiedWeight]:
        return [
            core.TiedWeight(pp_stages, None if tensor is None else tensors.index_of(tensor))
            for pp_stages, tensor in self._ties
        ]

    def _agree_on_names(
        self, ranks: core.Communicator, model: nn.Module, mine: dict[str, torch.Tensor]
    ) -> None:
        self.names.drops_list_index = _are_chunks_of_one_model(model)
        paths: dict[torch.Tensor, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            paths.setdefault(parameter, []).append(self.names.in_pp_stage(name))
        shared = {key: paths.pop(tensor) for key, tensor in mine.items()}
        own = [name for names in paths.values() for name in names]
        texts = ranks.gather_texts(json.dumps([own, shared]))
        by_pp_stage = [json.loads(text) for text in texts[:: ranks.size // self.pp_size]]
        with raise_on_all_ranks(ranks):
            if list(shared) != list(by_pp_stage[self.pp_stage][1]):
                raise InvalidInput("the ranks of one pipeline stage must pass the same tied")

        keys = list(dict.fromkeys(key for _, theirs in by_pp_stage for key in theirs))
        uses = Counter(name for theirs, _ in by_pp_stage for name in theirs)
        for key in keys:
            uses.update({name for _, theirs in by_pp_stage for name in theirs.get(key, ())})
        clash = max(uses.values(), default=0) > 1
        prefixes = [f"stage{pp_stage}." if clash else "" for pp_stage in range(self.pp_size)]
        self.names.prefix, self.names.outside = prefixes[self.pp_stage], f"stage{self.pp_stage}."

        for key in keys:
            pp_stages = [
                pp_stage for pp_stage, (_, theirs) in enumerate(by_pp_stage) if key in theirs
            ]
            if len(pp_stages) < 2:
                raise InvalidInput(
                    f"only stage {pp_stages[0]} has the tied weight {key}; every stage with a copy "
                    "must pass it, under the same key or at the same position"
                )
            self._ties.append((pp_stages, mine.get(key)))
            if key in mine:
                names = (prefixes[s] + name for s in pp_stages for name in by_pp_stage[s][1][key])
                self.names.of_tied[mine[key]] = list(dict.fromkeys(names))


def _by_key(tied: Tied | None, model: nn.Module) -> dict[str, torch.Tensor]:
    if tied is None or isinstance(tied, torch.Tensor):
        tied = [] if tied is None else [tied]
    if not isinstance(tied, Iterable):
        raise InvalidInput(f"tied must be a list or a dict of parameters, but is {tied!r}")
    pairs = tied.items() if isinstance(tied, Mapping) else enumerate(tied)
    by_key = {repr(key): tensor for key, tensor in pairs}
    unused: set[torch.Tensor] = set(model.parameters())
    for key, tensor in by_key.items():
        if not isinstance(tensor, torch.Tensor) or tensor not in unused:
            raise InvalidInput(f"tied[{key}] must be a parameter of this model, and be listed once")
        unused.remove(tensor)
    return by_key


def _are_chunks_of_one_model(model: nn.Module) -> bool:
    """A rank of an interleaved schedule has a list of stages, whose names may already differ."""
    if type(model) is not nn.ModuleList or any(len(list(c.children())) == 0 for c in model):
        return False
    tensors = (*model.named_parameters(), *model.named_buffers())
    names = [plain_name(name).partition(".")[2] for name, _ in tensors]
    return len(names) == len(set(names))
