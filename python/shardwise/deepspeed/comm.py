"""`torch.distributed`'s calls, under the name that DeepSpeed gives them."""

from torch.distributed import (
    ReduceOp,
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    destroy_process_group,
    get_rank,
    get_world_size,
    is_initialized,
    new_group,
)

from shardwise.deepspeed._job import init_distributed
from shardwise.deepspeed._job import local_rank as get_local_rank
from shardwise.deepspeed._namespace import refuse_others

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_initialized",
    "new_group",
]
__getattr__ = refuse_others(__name__)
