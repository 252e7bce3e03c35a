"""A model as a list of layers, of which each rank keeps those of its pipeline stage."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed import _job
from shardwise.deepspeed._mpu import note_holders
from shardwise.deepspeed._namespace import refuse_others
from shardwise.deepspeed.runtime.activation_checkpointing.checkpointing import checkpoint
from shardwise.deepspeed.runtime.pipe._partition import partition
from shardwise.deepspeed.runtime.pipe._specs import LayerSpec, TiedLayerSpec
from shardwise.deepspeed.runtime.pipe.topology import (
    PipeDataParallelTopology,
    PipelineParallelGrid,
    ProcessTopology,
)
from shardwise.deepspeed.runtime.utils import set_random_seed
from shardwise.deepspeed.runtime.zero.partition_parameters import OPEN_INITS

__all__ = ["LayerSpec", "PipelineError", "PipelineModule", "TiedLayerSpec"]
__getattr__ = refuse_others(__name__)


class PipelineError(InvalidInput):
    """A call that a pipeline's engine does not have, such as `backward`.

    Examples:
        >>> import shardwise as sw
        >>> from shardwise.deepspeed.runtime.pipe.module import PipelineError
        >>> issubclass(PipelineError, sw.InvalidInput)
        True
    """


class PipelineModule(nn.Module):
    """This rank's pipeline stage of a chain of layers. Every rank must make it.

    Each layer takes one argument, which is what the layer before it returned. Between stages that
    must be a tensor or a tuple of tensors. A layer is named by its index in the whole chain, and a
    tied one is `tied_modules.<key>`.

    Args:
        layers: Modules, `LayerSpec`s and functions, or a `torch.nn.Sequential`.
        num_stages: The number of pipeline stages. It must divide the number of ranks.
        topology: The ranks' places, in place of `num_stages`.
        loss_fn: A function of the last layer's output and the labels. Without it that output is
            the loss.
        seed_layers: Whether the random generators are seeded before each layer is built, and
            before each call of it.
        seed_fn: A function that takes such a seed. By default it seeds Python, NumPy and torch.
        base_seed: The seed of the first layer.
        partition_method: What the stages get equal shares of: `"parameters"` for trainable
            elements, `"uniform"` for layers, or `"type:<regex>"` for layers whose class matches.
        activation_checkpoint_interval: The number of layers that are recomputed together in the
            backward pass. With 0, all activations are kept.
        activation_checkpoint_func: What does that. By default it is `checkpointing.checkpoint`.
            Any other gets only the intervals with an input that needs a gradient.
        checkpointable_layers: The names of the classes that may be recomputed. By default any
            interval with a parameter is.
        dynamic_shape: Has no effect, since the engine always follows the shapes of the inputs.

    Examples:
        The examples of the methods go on from this one.

        >>> import torch
        >>> from shardwise.deepspeed.pipe import LayerSpec, PipelineModule
        >>> layers = [LayerSpec(torch.nn.Linear, 4, 8), torch.tanh, torch.nn.Linear(8, 2)]
        >>> model = PipelineModule(layers, num_stages=1, loss_fn=torch.nn.MSELoss())
        >>> list(model.state_dict())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] | None = None,
        checkpointable_layers: list[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        self._layer_specs = list(layers)
        _check_layers(self._layer_specs)
        if isinstance(checkpointable_layers, str):
            raise InvalidInput("checkpointable_layers must be a list of class names, not one")
        _job.init_distributed()
        if OPEN_INITS and dist.get_world_size() > 1:
            raise InvalidInput(
                "a PipelineModule cannot be built under zero.Init, which needs the same layers on "
                "all ranks; use LayerSpec, with which a rank keeps only its own"
            )
        self._grid = PipelineParallelGrid(_topology(num_stages, topology))
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = _job.local_rank()
        self.num_stages, self.stage_id = self._grid.pipe_parallel_size, self._grid.stage_id
        self.loss_fn, self.dynamic_shape = loss_fn, dynamic_shape
        self.seed_layers, self.seed_fn, self.base_seed = seed_layers, seed_fn, base_seed
        self.micro_offset = 0
        self.set_checkpoint_interval(activation_checkpoint_interval)
        self.activation_checkpoint_func = activation_checkpoint_func or checkpoint
        self.checkpointable_layers = checkpointable_layers

        self.parts = partition(self._layer_specs, self.num_stages, partition_method)
        self._local_start, self._local_stop = self.parts[self.stage_id : self.stage_id + 2]
        self._require_declared_ties()
        self.tied_modules = nn.ModuleDict()
        self.tied_weight_attrs: dict[str, list[str]] = {}
        self.forward_funcs = [self._build(i) for i in range(self._local_start, self._local_stop)]
        if not any(parameter.is_meta for parameter in self.parameters()):
            self.to(_job.device())
        note_holders(self, self._grid.get_data_parallel_group())

    def _require_declared_ties(self) -> None:
        first_use: dict[torch.Tensor, int] = {}
        for index, layer in enumerate(self._layer_specs):
            for parameter in layer.parameters() if isinstance(layer, nn.Module) else ():
                first = first_use.setdefault(parameter, index)
                if parameter.requires_grad and self.stage_owner(first) != self.stage_owner(index):
                    raise InvalidInput(
                        f"layers {first} and {index} share a parameter, but lie in different "
                        "pipeline stages, whose copies would drift apart; use TiedLayerSpec"
                    )

    def _build(self, index: int) -> Callable[[Any], Any]:
        layer = self._layer_specs[index]
        self._seed(self.base_seed + index)
        if isinstance(layer, TiedLayerSpec):
            if layer.key not in self.tied_modules:
                self.tied_modules[layer.key] = layer.build()
                self.tied_weight_attrs[layer.key] = layer.tied_weight_attr
            tied = self.tied_modules[layer.key]
            return partial(layer.forward_fn, tied) if layer.forward_fn else tied
        built: Callable[[Any], Any] = layer.build() if isinstance(layer, LayerSpec) else layer
        if isinstance(built, nn.Module):
            self.add_module(str(index), built)
        return built

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or set_random_seed)(seed)

    def _tied_weights(self) -> dict[str, torch.Tensor]:
        """This stage's copies of the weights that another stage has too."""
        specs = ((i, s) for i, s in enumerate(self._layer_specs) if isinstance(s, TiedLayerSpec))
        elsewhere = {spec.key for index, spec in specs if self.stage_owner(index) != self.stage_id}
        weights = {}
        for key, module in self.tied_modules.items():
            for name in self.tied_weight_attrs[key] if key in elsewhere else ():
                try:
                    weights[f"{key}.{name}"] = attrgetter(name)(module)
                except AttributeError:
                    raise InvalidInput(
                        f"tied_weight_attr of '{key}' has '{name}', which "
                        f"{type(module).__name__} lacks; give the name of its tied parameter"
                    ) from None
        return weights

    def forward(self, forward_input: Any) -> Any:
        """Runs the layers of this stage.

        Args:
            forward_input: The argument of the first of them.

        Examples:
            >>> model.cpu()(torch.ones(3, 4)).shape
            torch.Size([3, 2])
        """
        self.micro_offset += 1
        seed = self.base_seed * (self.micro_offset + 1) + self._local_start
        if not (interval := self.activation_checkpoint_interval):
            return self._run(self.forward_funcs, seed, forward_input)
        x = forward_input
        for start in range(0, len(self.forward_funcs), interval):
            layers = self.forward_funcs[start : start + interval]
            run, inputs = partial(self._run, layers, seed), x if isinstance(x, tuple) else (x,)
            recomputes = self._is_checkpointable(layers) and self._keeps_gradients(inputs)
            x = self.activation_checkpoint_func(run, *inputs) if recomputes else run(*inputs)
        return x

    def _run(self, layers: list[Callable[[Any], Any]], seed: int, *inputs: Any) -> Any:
        x = inputs[0] if len(inputs) == 1 else inputs
        # As in DeepSpeed, each interval counts its seeds from the stage's first layer.
        for offset, layer in enumerate(layers):
            self._seed(seed + offset)
            x = layer(x)
        return x

    def _keeps_gradients(self, inputs: tuple[Any, ...]) -> bool:
        """A script's function may be reentrant, and then needs an input with a gradient."""
        return self.activation_checkpoint_func is checkpoint or any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in inputs
        )

    def _is_checkpointable(self, funcs: list[Callable[[Any], Any]]) -> bool:
        """Scripts override this, under DeepSpeed's name."""
        if self.checkpointable_layers is not None:
            return all(type(layer).__name__ in self.checkpointable_layers for layer in funcs)
        return any(isinstance(layer, nn.Module) and list(layer.parameters()) for layer in funcs)

    def set_checkpoint_interval(self, interval: int) -> None:
        """Changes `activation_checkpoint_interval`.

        Args:
            interval: The number of layers that are recomputed together, or 0.

        Examples:
            >>> model.set_checkpoint_interval(1)
        """
        if interval < 0:
            raise InvalidInput(f"activation_checkpoint_interval is {interval}, which is below 0")
        self.activation_checkpoint_interval = interval

    def partitions(self) -> list[int]:
        """Returns the index of each stage's first layer, and then the number of layers.

        Examples:
            >>> model.partitions()
            [0, 3]
        """
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        """Returns the pipeline stage that has a layer.

        Args:
            layer_idx: The layer's index in the whole chain.

        Examples:
            >>> model.stage_owner(2)
            0
        """
        if not 0 <= layer_idx < self.parts[-1]:
            raise InvalidInput(f"there are {self.parts[-1]} layers, so none is number {layer_idx}")
        return bisect_right(self.parts, layer_idx) - 1

    def num_pipeline_stages(self) -> int:
        """Returns the number of pipeline stages.

        Examples:
            >>> model.num_pipeline_stages()
            1
        """
        return self.num_stages

    def topology(self) -> ProcessTopology:
        """Returns the ranks' places.

        Examples:
            >>> model.topology().get_dim("data")
            1
        """
        return self._grid.topology()

    def mpu(self) -> PipelineParallelGrid:
        """Returns this rank's place and its process groups.

        Examples:
            >>> model.mpu().get_data_parallel_rank()
            0
        """
        return self._grid

    def get_additional_losses(self) -> dict[str, torch.Tensor] | None:
        """Returns `None`. A subclass may return the latest micro-batch's other losses, by name.

        The engine averages those of the last stage, and only reports them.

        Examples:
            >>> model.get_additional_losses() is None
            True
        """
        return None


def _check_layers(layers: list[Any]) -> None:
    for index, layer in enumerate(layers):
        if isinstance(layer, PipelineModule):
            raise InvalidInput(f"layer {index} is a PipelineModule; list its layers instead")
        if not (callable(layer) or isinstance(layer, LayerSpec)):
            raise InvalidInput(
                f"layer {index} must be a module, a LayerSpec or a function, "
                f"not {type(layer).__name__}"
            )


def _topology(stages: int | None, given: ProcessTopology | None) -> ProcessTopology:
    if given is not None:
        if stages not in (None, given.get_dim("pipe")):
            raise InvalidInput(f"num_stages is {stages}, but the topology is {given}; remove one")
        return given
    if stages is None:
        raise InvalidInput("a PipelineModule needs num_stages or a topology")
    ranks = dist.get_world_size()
    if stages < 1 or ranks % stages:
        raise InvalidInput(f"num_stages is {stages}, but must divide the number of ranks ({ranks})")
    return PipeDataParallelTopology(stages, ranks // stages)
