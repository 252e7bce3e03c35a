"""Where a DeepSpeed checkpoint has each tensor.

Trainable parameters are joined into *flats*, one per group or, at stage 3, per sub-group. Stages 1
and 2 cut each flat into one run per rank. Stage 3 cuts each parameter, padded to equal shares.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._import.unpickle import read

MASTER = "master"


@dataclass(frozen=True)
class Place:
    flat: int
    begin: int
    """In the whole flat; at stage 3, in each rank's share of it."""
    shape: tuple[int, ...]


class Shards:
    def __init__(self, folder: Path) -> None:
        _require_plain_zero(folder)
        self._ranks = [read(path)["optimizer_state_dict"] for path in _by_rank(folder, "optim")]
        self._models = [read(path) for path in _by_rank(folder, "model")]
        self.model, self.first = self._models[0], self._ranks[0]
        self.ranks = len(self._ranks)
        self.cuts_parameters = "fp32_flat_groups" in self.first

        counts = self.first["partition_count"]
        counts = set(counts) if isinstance(counts, list) else {counts}
        files = {len(self._ranks), len(self._models)} if self.cuts_parameters else {self.ranks}
        if counts != files:
            raise InvalidInput(
                f"{max(counts)} ranks wrote it, but it has the files of {min(files)}"
            )
        if not isinstance(self._optimizer(self.first), dict):
            raise InvalidInput("it was saved with elastic_checkpoint, which cannot be imported")
        self.places = self._find_places()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's, with the numbers of flats for parameters."""
        return list(self._optimizer(self.first)["param_groups"])

    def state_of(self, flat: int) -> dict[str, Any]:
        """Rank 0's."""
        return dict(self._optimizer(self.first)["state"].get(flat, {}))

    def copy(self, name: str, array: str, into: torch.Tensor) -> None:
        """A trainable parameter's MASTER, or one of its state arrays."""
        place = self.places[name]
        shares = [self._share(rank, place.flat, array) for rank in self._ranks]
        if self.cuts_parameters:
            size = math.ceil(into.numel() / self.ranks)
            _join(name, [share[place.begin : place.begin + size] for share in shares], 0, into)
        else:
            _join(name, shares, place.begin, into)

    def frozen_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of those that are cut up. All others are whole in the model's state."""
        shapes = self.model.get("frozen_param_shapes") if self.cuts_parameters else None
        return {name: tuple(shape) for name, shape in (shapes or {}).items()}

    def copy_frozen(self, name: str, into: torch.Tensor) -> None:
        _join(name, [model["frozen_param_fragments"][name] for model in self._models], 0, into)

    def _optimizer(self, rank: dict[str, Any]) -> Any:
        return rank["optimizer_state_dict" if self.cuts_parameters else "base_optimizer_state"]

    def _share(self, rank: dict[str, Any], flat: int, array: str) -> Any:
        if array != MASTER:
            return self._optimizer(rank)["state"][flat][array]
        key = "fp32_flat_groups" if self.cuts_parameters else "single_partition_of_fp32_groups"
        return rank[key][flat]

    def _find_places(self) -> dict[str, Place]:
        places = {}
        paddings = self.first.get("param_alignment_paddings")
        for flat, shapes in enumerate(self.model["param_shapes"]):
            at = 0
            for position, (name, shape) in enumerate(shapes.items()):
                places[name] = Place(flat, at, tuple(shape))
                size = math.prod(shape)
                at += math.ceil(size / self.ranks) if self.cuts_parameters else size
                at += paddings[flat][position] if paddings else 0
            # Before anything of that size is allocated.
            sizes = [self._share(rank, flat, MASTER).numel() for rank in self._ranks]
            present = min(sizes) if self.cuts_parameters else sum(sizes)
            if abs(present - at) > (0 if self.cuts_parameters else 2 * self.ranks):
                raise InvalidInput(
                    f"its shapes need {at} elements in flat {flat}, but it has {present}"
                )
        return places


def _join(name: str, runs: list[torch.Tensor], skip: int, into: torch.Tensor) -> None:
    """Fills `into` from `runs` laid end to end, after their first `skip` elements."""
    rest = into.view(-1)
    for run in runs:
        piece = run.detach().view(-1)[skip : skip + rest.numel()]
        skip = max(0, skip - run.numel())
        rest[: piece.numel()] = piece
        rest = rest[piece.numel() :]
    if rest.numel():
        raise InvalidInput(f"it lacks the last {rest.numel()} elements of '{name}'")


def _by_rank(folder: Path, kind: str) -> list[Path]:
    def rank(path: Path) -> int:
        found = re.search(r"zero_pp_rank_(\d+)_", path.name)
        return int(found[1]) if found else 0

    paths = sorted(folder.glob(f"*mp_rank_00_{kind}_states.pt"), key=rank)
    for expected, path in enumerate(paths):
        if rank(path) != expected:
            raise InvalidInput(
                f"it does not have exactly one {kind}_states file of rank {expected}"
            )
    return paths


def _require_plain_zero(folder: Path) -> None:
    names = [path.name for path in folder.iterdir()]
    if not any(name.endswith("mp_rank_00_model_states.pt") for name in names):
        raise InvalidInput("it has no model_states file, so it is not one of DeepSpeed's")
    refused = {
        r"mp_rank_(?!00_)": "tensor parallelism",
        r"^layer_|^expp_rank": "a pipeline or experts",
        r"^offloaded_tensors$": "NVMe offload",
    }
    for pattern, feature in refused.items():
        if any(re.search(pattern, name) for name in names):
            raise InvalidInput(f"it was saved with {feature}, which cannot be imported")
    if not any(name.endswith("_optim_states.pt") for name in names):
        raise InvalidInput(
            "it has no optim_states files. If it is of stage 0, load its 'module' into the model "
            "and its 'optimizer' into the optimizer, and then call initialize()"
        )
