"""DeepSpeed's two contexts for stage 3: `Init` and `GatheredParameters`."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from shardwise._base.errors import InvalidInput
from shardwise._distributed.transport import wait_for_job
from shardwise._model.stage3.unsharding import unsharding_of
from shardwise.deepspeed._build import DTYPES
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._job import device, init_distributed
from shardwise.deepspeed._namespace import refuse_others

__all__ = ["GatheredParameters", "Init"]
__getattr__ = refuse_others(__name__)


class Init:
    """A context that builds a model in a given dtype. Unlike DeepSpeed's, **it does not shard**.

    Every rank holds the whole model until `initialize` shards it, and a warning says so. If that
    does not fit, build the model under `torch.device("meta")`, and pass
    `weights` or `init_fn` in the `sharding` of `initialize`.

    Args:
        module: A model that is already built. It is left as it is.
        data_parallel_group: Must be `None` or the group of all ranks.
        mem_efficient_linear: Has no effect.
        remote_device: Has no effect.
        pin_memory: Has no effect.
        config_dict_or_path: A config, whose `fp16` or `bf16` section gives the dtype.
        config: Another name for `config_dict_or_path`.
        enabled: If false, the context does nothing.
        dtype: The default dtype inside the context, in place of the config's.
        mpu: Must be `None`.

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
    ) -> None:
        self._dtype: torch.dtype | None = None
        if not enabled:
            return
        init_distributed()
        if mpu is not None or data_parallel_group not in (None, dist.group.WORLD):
            raise InvalidInput("zero.Init is data-parallel over all ranks; use shardwise.shard")
        self._dtype = dtype
        if dtype is None and (source := config_dict_or_path or config):
            self._dtype = DTYPES.get(Config(source).precision or "")
        if module is None and dist.get_rank() == 0:
            warnings.warn(
                "zero.Init does not shard here: every rank holds the whole model until "
                "initialize(). If that does not fit, build it under torch.device('meta') and pass "
                "sharding={'weights': ...} or {'init_fn': ...}",
                stacklevel=2,
            )

    def __enter__(self) -> None:
        self._before = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype or self._before)

    def __exit__(self, *_: object) -> None:
        torch.set_default_dtype(self._before)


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
            too: at stage 3 rank 0's, and at other stages each rank's own.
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
    chosen = [params] if isinstance(params, torch.Tensor) else [p for p in params if p is not None]
    with ExitStack() as stack:
        for unsharding in dict.fromkeys(filter(None, map(unsharding_of, chosen))):
            stack.enter_context(unsharding.opened(unsharding.units_of(chosen)))
        yield
        if modifier_rank is not None and dist.is_initialized():
            wait_for_job()
            for parameter in chosen:
                if not parameter.is_meta:
                    _broadcast(parameter.detach(), modifier_rank)


def _broadcast(tensor: torch.Tensor, source: int) -> None:
    message = tensor.to(device()).contiguous()
    dist.broadcast(message, source)
    tensor.copy_(message)
