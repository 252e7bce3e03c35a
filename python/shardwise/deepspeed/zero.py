"""DeepSpeed's two contexts for stage 3: `Init` and `GatheredParameters`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._distributed.transport import wait_for_job
from shardwise._model.presharding.parameters import Presharding, can_be_sharded
from shardwise._model.stage3.unsharding import unsharding_of
from shardwise.deepspeed._build import DTYPES, made_folder
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._job import device, init_distributed
from shardwise.deepspeed._mpu import broadcast_group, data_parallel_size
from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.zero.partition_parameters import (
    OPEN_INITS,
    ZeroParamStatus,
    mark_as_sharded,
)

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
]
__getattr__ = refuse_others(__name__)


class Init:
    """A context in which each layer is sharded once it is built. Every rank must build the same.

    The parameters keep their shapes, and a use gathers them, so the model's own initialisation
    works as it is. Rank 0's values count. `initialize` takes the shards over.

    Args:
        module: A model that is already built, and is to be sharded now.
        data_parallel_group: Must be `None` or the group of all ranks.
        mem_efficient_linear: Has no effect.
        remote_device: With `"cpu"`, the shards wait for `initialize` in CPU memory rather than on
            the GPU. With `"nvme"` they wait on disk if the config keeps the weights there, and else
            in CPU memory. By default the config's `offload_param` decides.
        pin_memory: Has no effect.
        config_dict_or_path: A config, whose `fp16` or `bf16` section gives the dtype.
        config: Another name for `config_dict_or_path`.
        enabled: If false, the context does nothing.
        dtype: The default dtype inside the context, in place of the config's.
        mpu: Must be `None`, or have all ranks in its data-parallel group.
        **others: DeepSpeed's keywords for ZeRO++ and sequence parallelism, which must be off.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> with deepspeed.zero.Init(dtype=torch.bfloat16):
        ...     model = torch.nn.Linear(4, 2)
        >>> model.weight.dtype
        torch.bfloat16
    """

    def __init__(
        self,
        module: torch.nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Source | None = None,
        config: Source | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **others: Any,
    ) -> None:
        self._enabled, self._dtype = enabled, dtype
        self._entered: list[ExitStack] = []
        if not enabled:
            return
        if given := [name for name, value in others.items() if value]:
            raise InvalidInput(f"zero.Init does not support {given[0]}")
        init_distributed()
        sizes = data_parallel_size(mpu), dist.get_world_size(data_parallel_group)
        if min(sizes) < dist.get_world_size():
            raise InvalidInput(
                "zero.Init shards over all ranks, so its mpu or data_parallel_group must have them "
                "all; build a model that is split without it, and initialize() will shard that"
            )
        folder = None
        if source := config_dict_or_path or config:
            settings = Config(source)
            self._dtype = dtype or DTYPES.get(settings.precision or "")
            remote_device = remote_device or settings["zero_optimization.offload_param.device"]
            if remote_device == "nvme" and settings.offload_weights == "disk":
                folder = made_folder(settings)
        self._home = folder or (
            torch.device("cpu") if remote_device in ("cpu", "nvme") else device()
        )
        # One rank has nothing to divide, but may still have no room for the model.
        self._stores = dist.get_world_size() > 1 or folder is not None
        if module is not None:
            with self:
                _shard_child(module, "", module, stores=self._stores)

    def __enter__(self) -> None:
        self._entered.append(undo := ExitStack())
        if not self._enabled:
            return
        OPEN_INITS.append(self)
        undo.callback(OPEN_INITS.pop)
        if self._stores:
            presharding = Presharding.start(device())
            presharding.store.home = self._home
            undo.push(partial(_shard_last_layer, presharding))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self._dtype or torch.get_default_dtype())
        on_parameter = partial(_shard, stores=self._stores)
        on_child = partial(_shard_child, stores=self._stores)
        hooks = nn.modules.module
        undo.enter_context(hooks.register_module_parameter_registration_hook(on_parameter))
        undo.enter_context(hooks.register_module_module_registration_hook(on_child))

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def _shard(
    module: nn.Module, _name: str, parameter: torch.Tensor, *, stores: bool, is_built: bool = False
) -> None:
    if not can_be_sharded(parameter):
        return
    mark_as_sharded([parameter])
    if stores and parameter not in (presharding := Presharding.start(device())):
        # The module has yet to initialise those that it made before this one.
        presharding.add(parameter, in_use=() if is_built else module.parameters(recurse=False))


def _shard_child(_parent: nn.Module, name: str, child: nn.Module | None, *, stores: bool) -> None:
    """A module that was copied or unpickled has registered no parameter."""
    for parameter in child.parameters() if child is not None else ():
        _shard(_parent, name, parameter, stores=stores, is_built=True)


def _shard_last_layer(presharding: Presharding, error_kind: object, *_: object) -> None:
    if error_kind is None:
        presharding.meet("leaves zero.Init")


@contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: Any = None,
    enabled: bool = True,
) -> Iterator[None]:
    """A context in which parameters are whole, even at stage 3. Every rank must enter it.

    Args:
        params: A parameter, or several. With `None` the context does nothing.
        modifier_rank: The rank whose values all ranks get on leaving. Without it edits are kept
            too: at stage 3 rank 0's, and at other stages each rank's own. In a pipeline or with
            tensor parallelism, it counts among the data-parallel ranks.
        fwd_module: Has no effect.
        enabled: If false, the context does nothing.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> model = torch.nn.Linear(4, 2)
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> engine, *_ = deepspeed.initialize(model=model, config=config)
        >>> with deepspeed.zero.GatheredParameters(model.bias, modifier_rank=0):
        ...     torch.nn.init.zeros_(model.bias).tolist()
        [0.0, 0.0]
    """
    if params is None or not enabled:
        yield
        return
    chosen: list[torch.Tensor]
    chosen = [params] if isinstance(params, torch.Tensor) else [p for p in params if p is not None]
    # Transformers takes them from a set, buffers too, so each rank has an order of its own.
    if (presharding := Presharding.of(chosen)) and modifier_rank == 0:
        # `initialize` gives all ranks rank 0's buffers.
        chosen = [p for p in chosen if isinstance(p, nn.Parameter)]
    presharded = [p for p in chosen if presharding and p in presharding]
    others = [p for p in chosen if not (presharding and p in presharding)]
    others.sort(key=lambda p: (getattr(p, "ds_id", -1), p.shape, str(p.dtype)))
    with ExitStack() as stack:
        if presharding:
            stack.enter_context(presharding.opened(presharded, modifier_rank or 0))
        for unsharding in dict.fromkeys(filter(None, map(unsharding_of, others))):
            stack.enter_context(unsharding.opened(unsharding.units_of(others)))
        yield
        if others and modifier_rank is not None and dist.is_initialized():
            groups = [broadcast_group(parameter) for parameter in others]
            if None in groups:
                wait_for_job()
            for parameter, group in zip(others, groups, strict=True):
                if not parameter.is_meta:
                    _broadcast(parameter.detach(), modifier_rank, group)


def _broadcast(tensor: torch.Tensor, source: int, group: dist.ProcessGroup | None) -> None:
    message = tensor.to(device()).contiguous()
    dist.broadcast(message, group=group, group_src=source)
    tensor.copy_(message)


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Has no effect, since stage 3 gathers a weight wherever it is used.

    Args:
        module: A module whose forward uses the parameter.
        parameter: A parameter of another module.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        >>> deepspeed.zero.register_external_parameter(second, first.weight)
    """


def unregister_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Has no effect, like `register_external_parameter`.

    Args:
        module: A module whose forward no longer uses the parameter.
        parameter: A parameter of another module.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        >>> deepspeed.zero.unregister_external_parameter(second, first.weight)
    """
