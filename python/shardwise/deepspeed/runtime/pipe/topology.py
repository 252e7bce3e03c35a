"""Ranks on a grid with named axes, such as pipeline, data and tensor parallelism."""

from collections import namedtuple
from collections.abc import Sequence
from itertools import product
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.pipe._grid import PipelineParallelGrid

__all__ = [
    "PipeDataParallelTopology",
    "PipeModelDataParallelTopology",
    "PipelineParallelGrid",
    "ProcessTopology",
]
__getattr__ = refuse_others(__name__)


class ProcessTopology:
    """Numbers the points of a grid as ranks. Neighbours on the last axis are consecutive.

    Args:
        axes: The axes' names. A `PipelineModule` knows `"pipe"`, `"data"` and `"model"`.
        dims: Their sizes.

    Examples:
        >>> from shardwise.deepspeed.runtime.pipe import ProcessTopology
        >>> topology = ProcessTopology(["pipe", "data"], [2, 3])
    """

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes, self.dims = list(axes), list(dims)
        if not len(set(axes)) == len(axes) == len(dims) or min(dims, default=0) < 1:
            raise InvalidInput(
                f"a topology needs a size of at least 1 for each axis, but has {self.dims} "
                f"for {self.axes}"
            )
        coordinate: Any = namedtuple("ProcessCoord", self.axes)  # type: ignore[misc]
        self._points = [coordinate(*point) for point in product(*map(range, dims))]
        self.mapping = {point: rank for rank, point in enumerate(self._points)}

    def __repr__(self) -> str:
        return f"ProcessTopology({self.axes}, {self.dims})"

    def world_size(self) -> int:
        """Returns the number of ranks.

        Examples:
            >>> topology.world_size()
            6
        """
        return len(self._points)

    def get_axis_names(self) -> list[str]:
        """Returns the axes' names, in order.

        Examples:
            >>> topology.get_axis_names()[:2]
            ['pipe', 'data']
        """
        return self.axes

    def get_dim(self, axis: str) -> int:
        """Returns the size of an axis, or 0 if there is no such axis.

        Args:
            axis: Its name.

        Examples:
            >>> topology.get_dim("data")
            3
        """
        return dict(zip(self.axes, self.dims, strict=True)).get(axis, 0)

    def get_coord(self, rank: int) -> Any:
        """Returns a rank's coordinates, as a named tuple.

        Args:
            rank: The rank.

        Examples:
            >>> topology.get_coord(4).pipe
            1
        """
        if not 0 <= rank < len(self._points):
            raise InvalidInput(f"{self} has no rank {rank}")
        return self._points[rank]

    def get_rank(self, **coord_kwargs: int) -> int:
        """Returns the rank at a point.

        Args:
            **coord_kwargs: Its coordinate on each axis.

        Examples:
            >>> topology.get_rank(pipe=1, data=2)
            5
        """
        if len(ranks := self.filter_match(**coord_kwargs)) != 1:
            raise InvalidInput(f"{coord_kwargs} is not one point of {self}")
        return ranks[0]

    def filter_match(self, **filter_kwargs: int) -> list[int]:
        """Returns the ranks that have these coordinates.

        Args:
            **filter_kwargs: Coordinates on some of the axes.

        Examples:
            >>> topology.filter_match(data=1)
            [1, 4]
        """
        if unknown := filter_kwargs.keys() - self.axes:
            raise InvalidInput(f"{self} has no axis {min(unknown)!r}")
        wanted = filter_kwargs.items()
        return [rank for point, rank in self.mapping.items() if wanted <= point._asdict().items()]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        """Returns the ranks that have one coordinate.

        Args:
            axis: The axis's name.
            idx: The coordinate on it.

        Examples:
            >>> topology.get_axis_list("pipe", 1)
            [3, 4, 5]
        """
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """Returns the groups of ranks that differ only on one axis, or none without that axis.

        Args:
            axis: Its name.

        Examples:
            >>> topology.get_axis_comm_lists("pipe")
            [[0, 3], [1, 4], [2, 5]]
        """
        lines: dict[Any, list[int]] = {}
        for point, rank in self.mapping.items() if axis in self.axes else ():
            lines.setdefault(point._replace(**{axis: 0}), []).append(rank)
        return list(lines.values())


class PipeDataParallelTopology(ProcessTopology):
    """Pipelines whose stages each lie on consecutive, data-parallel ranks.

    Args:
        num_pp: The number of pipeline stages.
        num_dp: The data-parallel size.

    Examples:
        >>> from shardwise.deepspeed.runtime.pipe.topology import PipeDataParallelTopology
        >>> topology = PipeDataParallelTopology(num_pp=2, num_dp=3)
    """

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """Pipelines with tensor parallelism, whose groups are consecutive ranks.

    Args:
        num_pp: The number of pipeline stages.
        num_mp: The tensor-parallel size.
        num_dp: The data-parallel size.

    Examples:
        >>> from shardwise.deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
        >>> topology = PipeModelDataParallelTopology(num_pp=2, num_mp=1, num_dp=3)
    """

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])
