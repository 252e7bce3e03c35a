"""The tensors of a model, as the engine gets to see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._base.native import FLOATING, core, to_core
from shardwise._base.text import first_and_more
from shardwise._model.parallel.splits import has_split, split_of

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


@dataclass
class Names:
    """How the engine and checkpoints name the tensors of this rank's model."""

    drops_list_index: bool = False
    prefix: str = ""
    outside: str = ""
    """The prefix for parameters that are not in the model."""
    of_tied: dict[torch.Tensor, list[str]] = field(default_factory=dict)
    """Its names in all pipeline stages, of which the first counts."""

    def in_pp_stage(self, path: str) -> str:
        name = plain_name(path)
        return name.partition(".")[2] if self.drops_list_index else name

    def of(self, path: str, tensor: torch.Tensor | None = None) -> str:
        if tensor is not None and tensor in self.of_tied:
            return self.of_tied[tensor][0]
        return self.prefix + self.in_pp_stage(path)


class ModelTensor:
    """A parameter or buffer, and the contiguous memory through which the engine reaches it."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        _check_plain(name, torch_compat.local_of(tensor))
        self.name = name
        self.tensor = tensor
        self.is_dtensor = torch_compat.is_dtensor(tensor)
        self.on_mesh = split_of(name, tensor)
        """This says how it lies on its mesh, if it has one. It may be whole on each rank there."""
        self.split = self.on_mesh if self.on_mesh and self.on_mesh.cuts else None
        self.group: int = core.NO_GROUP
        self.is_sharded = False
        self._bound: tuple[int, torch.dtype, torch.Size] | None = None
        # For a tensor that is not laid out in logical order, such as a channels_last weight.
        self._stand_in: torch.Tensor | None = None

    @property
    def local(self) -> torch.Tensor:
        """The plain tensor that this rank has."""
        return torch_compat.local_of(self.tensor) if self.is_dtensor else self.tensor

    @property
    def whole_shape(self) -> torch.Size:
        return torch.Size(self.split.shape) if self.split else self.tensor.shape

    def own_part(self, values: Any) -> Any:
        """Returns this rank's slice of values for the whole tensor. Others stay as they are."""
        if torch_compat.is_dtensor(values):
            own: Any = self.tensor
            if self.is_dtensor and values.device_mesh == own.device_mesh:
                placed = values.detach().redistribute(placements=own.placements)
                return torch_compat.arrived(torch_compat.local_of(placed))
            values = values.full_tensor()
        is_whole = isinstance(values, torch.Tensor) and values.shape == self.whole_shape
        return self.split.slice_of(values) if self.split and is_whole else values

    def shown(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns the engine's values for the whole tensor in the shape that the user knows."""
        whole = whole.view(self.whole_shape)
        return whole if self.is_dtensor or not self.split else self.own_part(whole).contiguous()

    def describe(self, group: int, has_state: bool = False) -> core.Parameter:
        """For the engine, as a member of `group`."""
        tensor, local = self.tensor, self.local
        if group != core.NO_GROUP and tensor.dtype not in FLOATING:
            if tensor.requires_grad:
                raise InvalidInput(
                    f"parameter '{self.name}' is {tensor.dtype}, but only float32, bfloat16 and "
                    "float16 can be trained"
                )
            group = core.NO_GROUP
        self._bound = None
        memory = to_core(local.new_empty(0)) if self.is_sharded else self.moved_memory()
        described = core.Parameter(
            self.name, local.shape, memory, group, trainable=tensor.requires_grad or has_state
        )
        if self.is_sharded:
            described.lack_memory()
        return described

    def become_sharded(self) -> None:
        """From now on the engine has the values, and the tensor only borrows them."""
        self.is_sharded, self._stand_in = True, None

    def moved_memory(self) -> Any:
        """Brings the engine's copy up to date. Returns it, unless the engine knows where it is."""
        tensor = self.local
        if self.is_sharded:
            return None
        if tensor.is_contiguous():
            self._stand_in = None
        else:
            tensor = self._stand_in = tensor.detach().contiguous()
        # The engine keeps the old memory alive, so no other tensor can have its address.
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape)
        if place == self._bound:
            return None
        self._bound = place
        return to_core(tensor)

    def forget_memory(self) -> None:
        self._bound = None

    def write_back(self) -> None:
        # The comparison spares an expanded buffer, which cannot be written.
        if self._stand_in is not None and not torch.equal(self._stand_in, self.local):
            self.local.detach().copy_(self._stand_in)


class ModelTensors:
    """All parameters and buffers, in the engine's order."""

    def __init__(self, model: nn.Module, names: Names) -> None:
        self.model, self.names = model, names
        self.entries = [ModelTensor(names.of(n, p), p) for n, p in model.named_parameters()]
        self._buffers = range(len(self.entries), len(self.entries) + len(list(model.buffers())))
        self.entries += [ModelTensor(names.of(n), b) for n, b in model.named_buffers()]
        self._known = {id(entry.tensor): index for index, entry in enumerate(self.entries)}

    @property
    def device(self) -> torch.device:
        return self.entries[0].tensor.device if self.entries else torch.device("cpu")

    def index_of(self, tensor: torch.Tensor) -> int:
        return self._known[id(tensor)]

    def entry_of(self, tensor: torch.Tensor) -> ModelTensor:
        return self.entries[self.index_of(tensor)]

    def members(self, group: dict[str, Any], number: int) -> list[ModelTensor]:
        """The entries of a parameter group. Those from outside the model are new, until `add`."""
        entries: dict[int, ModelTensor] = {}
        for position, tensor in enumerate(group["params"]):
            if id(tensor) in self._known:
                entry = self.entry_of(tensor)
            else:
                entry = ModelTensor(f"{self.names.outside}group{number}.{position}", tensor)
                if has_split(tensor):
                    raise InvalidInput(
                        f"parameter '{entry.name}' is split over ranks, so it must be in the model "
                        "when shard() is called"
                    )
            if entry.group != core.NO_GROUP or id(tensor) in entries:
                first = number if entry.group == core.NO_GROUP else entry.group
                raise InvalidInput(
                    f"parameter '{entry.name}' is in group {first} and again in group {number}; "
                    "a parameter can be in one group only, and only once"
                )
            entries[id(tensor)] = entry
        return list(entries.values())

    def add(self, members: Sequence[ModelTensor], number: int) -> None:
        for entry in members:
            entry.group = number
            if id(entry.tensor) not in self._known:
                self._known[id(entry.tensor)] = len(self.entries)
                self.entries.append(entry)

    def parameters(self) -> list[tuple[int, ModelTensor]]:
        return [item for item in enumerate(self.entries) if item[0] not in self._buffers]

    def trained(self) -> list[tuple[int, ModelTensor]]:
        return [
            (index, entry)
            for index, entry in enumerate(self.entries)
            if entry.group != core.NO_GROUP and entry.tensor.dtype in FLOATING
        ]

    def notes_on_idle(self) -> list[str]:
        """For the plan: the parameters that would be trained, if they were in a group."""
        ungrouped = (entry for _, entry in self.parameters() if entry.group == core.NO_GROUP)
        if not (idle := [entry.name for entry in ungrouped if entry.tensor.requires_grad]):
            return []
        verb = "are" if len(idle) > 1 else "is"
        return [
            f"{first_and_more(idle)} {verb} trainable but in no group, so not kept in step here"
        ]


def rebind(engine: core.Engine, entries: Sequence[tuple[int, ModelTensor]]) -> None:
    """Lets the engine follow tensors that have moved, as they do in `p.data = ...`."""
    for index, entry in entries:
        if (memory := entry.moved_memory()) is None:
            continue
        try:
            engine.rebind(index, memory)
        except InvalidInput as error:
            entry.forget_memory()
            engine.defer_error(str(error))


def note_overwritten(entries: Sequence[ModelTensor]) -> None:
    """Tells PyTorch that the engine has written to `entries`, which it cannot see by itself."""
    for entry in entries:
        entry.write_back()
    torch.autograd.graph.increment_version([entry.tensor for entry in entries])
    torch.autograd.graph.increment_version([entry.local for entry in entries if entry.is_dtensor])


def as_one_module(model: nn.Module | Sequence[nn.Module]) -> nn.Module:
    """Raises InvalidInput for a model that cannot be sharded."""
    if isinstance(model, list | tuple) and all(isinstance(part, nn.Module) for part in model):
        model = nn.ModuleList(model)
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model must be a module or a list of them, not {type(model).__name__}")
    for name, module in model.named_modules():
        where = f"module '{name}'" if name else "the model"
        if wrapper := wrapper_of(module):
            raise InvalidInput(
                f"{where} is wrapped in {wrapper}; shard() takes the place of DDP and FSDP, "
                "so pass it the plain model"
            )
        weight = own_weight(module) if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None
        if weight is not None and weight.requires_grad and vars(module).get("sparse"):
            raise InvalidInput(
                f"{where} makes sparse gradients, which cannot be sharded; use sparse=False"
            )
    return model


def wrapper_of(module: nn.Module) -> str | None:
    """The name of its class, if that is one of torch's data-parallel wrappers."""
    return next(
        (base.__name__ for base in type(module).__mro__ if base.__name__ in _WRAPPERS), None
    )


def own_weight(module: nn.Module) -> torch.Tensor | None:
    """Reading `module.weight` may run a parametrization, or any property of a subclass."""
    return dict(torch_compat.own_parameters(module).items()).get("weight")


def persistent_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields what `state_dict()` lists, without its hooks, which may hand out copies."""
    yield from model.named_parameters(remove_duplicate=False)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in torch_compat.non_persistent(module):
                yield f"{prefix}.{name}" if prefix else name, buffer


def plain_name(name: str) -> str:
    """Without the wrappers that leave no trace in a model's weights."""
    *modules, leaf = name.split(".")
    return ".".join([*(name for name in modules if name not in torch_compat.WRAPPER_NAMES), leaf])


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidInput(f"'{name}' has no shape yet; run one forward pass before shard()")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidInput(
            f"'{name}' is on the {tensor.device.type} device, which is not supported"
        )
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or tensor.layout != torch.strided or tensor.is_quantized:
        raise InvalidInput(
            f"'{name}' is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout}), "
            "so it cannot be sharded"
        )
