"""A topology's process groups, under the names that DeepSpeed and Megatron use."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardwise._base.errors import InvalidInput
from shardwise._base.torch_compat import timeout_of
from shardwise.deepspeed._job import init_distributed

if TYPE_CHECKING:
    from shardwise.deepspeed.runtime.pipe.topology import ProcessTopology

_AXES = ("pipe", "data", "model")
# torch keeps a group until its job ends, so a second model uses those of the first.
_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _own_group(division: list[list[int]]) -> dist.ProcessGroup:
    """Collective. A new group would have torch's default timeout, rather than the job's."""
    job = dist.group.WORLD
    made = _groups.setdefault(job, {})
    if (key := repr(division)) not in made:
        made[key], _ = dist.new_subgroups_by_enumeration(division, timeout=timeout_of(job))
    group: dist.ProcessGroup = made[key]
    return group


class PipelineParallelGrid:
    """This rank's place in a topology, and its process groups. Every rank must make it.

    A `PipelineModule` makes one, which is also its engine's `grid` and `mpu`. It has `stage_id`,
    `data_parallel_id`, `is_first_stage`, `is_last_stage`, `pipe_parallel_size`,
    `data_parallel_size` and `model_parallel_size`, and the lists of ranks `pp_group`, `dp_group`
    and `slice_group`.

    Args:
        topology: Of all ranks, with the axes `"pipe"` and `"data"`, and perhaps `"model"`.
        process_group: Must be `None` or a group of all ranks.

    Examples:
        >>> from shardwise.deepspeed.runtime.pipe import topology
        >>> grid = topology.PipelineParallelGrid(topology.PipeDataParallelTopology(1, 1))
    """

    def __init__(self, topology: "ProcessTopology", process_group: Any = None) -> None:
        init_distributed()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if process_group is not None and process_group.size() != self.world_size:
            raise InvalidInput("a grid spans all ranks, so process_group must have them all")
        if not {"pipe", "data"} <= set(topology.axes) <= set(_AXES):
            raise InvalidInput(
                "a topology must have the axes 'pipe' and 'data', and may have 'model', "
                f"but has {topology.axes}"
            )
        if topology.world_size() != self.world_size:
            raise InvalidInput(
                f"the topology has {topology.world_size()} ranks, but the job has {self.world_size}"
            )
        self._topo, self._point = topology, topology.get_coord(self.global_rank)
        self.stage_id: int = self._point.pipe
        self.data_parallel_id: int = self._point.data

        alone = [[rank] for rank in range(self.world_size)]
        groups = [_own_group(topology.get_axis_comm_lists(axis) or alone) for axis in _AXES]
        self.pp_proc_group, self.dp_proc_group, self.slice_proc_group = groups
        self.pp_group, self.dp_group, self.slice_group = map(dist.get_process_group_ranks, groups)
        self.pipe_parallel_size, self.data_parallel_size = len(self.pp_group), len(self.dp_group)
        self.model_parallel_size = self.slice_parallel_size = len(self.slice_group)
        replicas = [topology.get_axis_list("data", i) for i in range(self.data_parallel_size)]
        self._replica = _own_group(replicas)
        self.is_first_stage = self.stage_id == 0
        self.is_last_stage = self.stage_id == self.pipe_parallel_size - 1

    def stage_to_global(self, stage_id: int, **kwargs: int) -> int:
        """Returns the rank that has a stage of this rank's pipeline.

        Args:
            stage_id: The pipeline stage.
            **kwargs: Coordinates that choose another pipeline, such as `data=0`.

        Examples:
            >>> grid.stage_to_global(0)
            0
        """
        return self._topo.get_rank(**self._point._asdict() | {"pipe": stage_id} | kwargs)

    def topology(self) -> "ProcessTopology":
        """Returns the topology.

        Examples:
            >>> grid.topology().world_size()
            1
        """
        return self._topo

    def get_global_rank(self) -> int:
        """Returns this rank's number in the job.

        Examples:
            >>> grid.get_global_rank()
            0
        """
        return self.global_rank

    def get_pipe_parallel_rank(self) -> int:
        """Returns this rank's pipeline stage.

        Examples:
            >>> grid.get_pipe_parallel_rank()
            0
        """
        return self.stage_id

    get_stage_id = get_pipeline_model_parallel_rank = get_pipe_parallel_rank

    def get_pipe_parallel_world_size(self) -> int:
        """Returns the number of pipeline stages.

        Examples:
            >>> grid.get_pipe_parallel_world_size()
            1
        """
        return self.pipe_parallel_size

    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size

    def get_pipe_parallel_group(self) -> dist.ProcessGroup:
        """Returns the process group of this rank's pipeline.

        Examples:
            >>> grid.get_pipe_parallel_group().size()
            1
        """
        return self.pp_proc_group

    def get_data_parallel_rank(self) -> int:
        """Returns this rank's position among those that hold the same weights.

        Examples:
            >>> grid.get_data_parallel_rank()
            0
        """
        return self.data_parallel_id

    get_data_parallel_id = get_data_parallel_rank

    def get_data_parallel_world_size(self) -> int:
        """Returns the number of ranks that hold the same weights.

        Examples:
            >>> grid.get_data_parallel_world_size()
            1
        """
        return self.data_parallel_size

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        """Returns the process group of the ranks that hold the same weights.

        Examples:
            >>> grid.get_data_parallel_group().size()
            1
        """
        return self.dp_proc_group

    def get_slice_parallel_rank(self) -> int:
        """Returns this rank's position in its tensor-parallel group.

        Examples:
            >>> grid.get_slice_parallel_rank()
            0
        """
        return self.slice_group.index(self.global_rank)

    get_tensor_model_parallel_rank = get_slice_parallel_rank

    def get_slice_parallel_world_size(self) -> int:
        """Returns the tensor-parallel size.

        Examples:
            >>> grid.get_slice_parallel_world_size()
            1
        """
        return self.slice_parallel_size

    get_tensor_model_parallel_world_size = get_slice_parallel_world_size

    def get_slice_parallel_group(self) -> dist.ProcessGroup:
        """Returns this rank's tensor-parallel process group.

        Examples:
            >>> grid.get_slice_parallel_group().size()
            1
        """
        return self.slice_proc_group

    get_tensor_model_parallel_group = get_slice_parallel_group

    def get_model_parallel_rank(self) -> int:
        """Returns this rank's position among those that together hold one copy of the model.

        Examples:
            >>> grid.get_model_parallel_rank()
            0
        """
        return self._replica.rank()

    def get_model_parallel_world_size(self) -> int:
        """Returns the number of pipeline stages times the tensor-parallel size.

        Examples:
            >>> grid.get_model_parallel_world_size()
            1
        """
        return self._replica.size()

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        """Returns the process group of the ranks that together hold one copy of the model.

        Examples:
            >>> grid.get_model_parallel_group().size()
            1
        """
        return self._replica
