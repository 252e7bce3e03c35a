"""The engine that `initialize` returns for a `PipelineModule`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardwise._base.errors import InvalidInput
from shardwise._base.torch_compat import tree_map_only
from shardwise.deepspeed import _job
from shardwise.deepspeed._engine.activations import as_activation, members
from shardwise.deepspeed._engine.engine import DeepSpeedEngine
from shardwise.deepspeed._engine.schedule import Runner
from shardwise.deepspeed._engine.settings import Parts
from shardwise.deepspeed.runtime.pipe.module import PipelineError, PipelineModule


class PipelineEngine(DeepSpeedEngine):
    """The engine of a `PipelineModule`. `initialize` returns one.

    `train_batch` takes the place of `forward`, `backward` and `step`, which raise `PipelineError`.
    A micro-batch is a pair. The first stage reads its inputs, and the last stage its labels.

    Attributes:
        grid: This rank's place and its process groups.
        num_stages: The number of pipeline stages.
        stage_id: This rank's pipeline stage.
        is_pipe_parallel: Whether there are several pipeline stages.
        is_data_parallel: Whether there are several data-parallel ranks.
        is_model_parallel: Whether there are several tensor-parallel ranks.
        data_iterator: What `train_batch` reads, or `None`.
        batch_fn: The function of `set_batch_fn`, or `None`.
        agg_train_loss: What the latest `train_batch` returned, or `None`.

    Examples:
        The examples of the methods go on from this one.

        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> layers = [torch.nn.Linear(4, 8), torch.tanh, torch.nn.Linear(8, 2)]
        >>> model = deepspeed.PipelineModule(layers, num_stages=1, loss_fn=torch.nn.MSELoss())
        >>> config = {
        ...     "train_batch_size": 8,
        ...     "train_micro_batch_size_per_gpu": 4,
        ...     "optimizer": {"type": "AdamW"},
        ... }
        >>> data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 2))
        >>> engine, *_ = deepspeed.initialize(model=model, config=config, training_data=data)
        >>> batches = [(torch.ones(4, 4), torch.ones(4, 2))] * 2
    """

    module: PipelineModule

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.grid = self.module.mpu()
        self.num_stages: int = self.module.num_stages
        self.stage_id: int = self.module.stage_id
        self.is_pipe_parallel, self.is_data_parallel = self.num_stages > 1, self.dp_world_size > 1
        self.is_model_parallel = self.grid.model_parallel_size > 1
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self.agg_train_loss: torch.Tensor | None = None
        self._additional_losses: dict[str, torch.Tensor] | None = None
        self._runner = Runner(self.module)
        if interval := self._settings["pipeline.activation_checkpoint_interval"]:
            self.module.set_checkpoint_interval(interval)
        if parts.loader is not None:
            self.set_dataloader(parts.loader)

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> torch.Tensor:
        """Runs the micro-batches of one update, and makes that update. Every rank must call it.

        Args:
            data_iter: The micro-batches to read from now on. Stages between the first and the last
                do not read it.

        Returns:
            The mean loss of the micro-batches and the data-parallel ranks, on every rank.

        Raises:
            StopIteration: The data of some rank has ended. All ranks raise it, and change nothing.

        Examples:
            >>> loss = engine.train_batch()
            >>> engine.global_steps, engine.global_samples
            (1, 8)
        """
        optimizer = self._trained("train_batch")
        if not torch.is_grad_enabled():
            raise InvalidInput("train_batch() needs gradients; under no_grad(), use eval_batch()")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        losses: list[torch.Tensor] = []
        others: dict[str, list[torch.Tensor]] = defaultdict(list)

        def finish(output: Any, labels: Any) -> torch.Tensor:
            loss = self._loss(output, labels)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise InvalidInput(
                    "the loss must be a tensor of one element. It comes from the PipelineModule's "
                    "loss_fn, or without one from its last layer"
                )
            losses.append(loss.detach().reshape(()))
            for name, value in (self.module.get_additional_losses() or {}).items():
                others[name].append(value.detach())
            return self.scale(loss)

        self.module.train()
        count = self.micro_batches
        self.tput_timer.begin_micro_batch()
        with optimizer.no_sync():
            read = self._reader(self.data_iterator)
            self._runner.run(read, count, super().forward, finish, trains=True)
        means = None
        if self.is_last_stage():
            means = self._mean(losses), {name: self._mean(parts) for name, parts in others.items()}
        loss, additional = self._from_last_stage(means)
        self.agg_train_loss, self._additional_losses = loss, additional or None

        self._update(optimizer, {})
        self.micro_steps += count
        assert isinstance(loss, torch.Tensor)
        return loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Runs micro-batches in eval mode, without gradients. Every rank must call it.

        Args:
            data_iter: The micro-batches. What `train_batch` reads stays as it is.
            return_logits: Whether to return the last micro-batch's output too.
            compute_loss: If false, the last layer's output takes the place of the loss.
            reduce_output: `"avg"` for the mean of the micro-batches and the data-parallel ranks,
                or `None` for a list with this pipeline's result for each micro-batch.
            bcast_loss: Whether all stages get the loss. If not, only the last does.
            num_micro_batches: How many to read. By default it is as many as an update has.

        Returns:
            The loss, or with `return_logits` the loss and the output. Outputs stay on the last
            stage, and the other stages get `None` for them.

        Examples:
            >>> engine.eval_batch(iter(batches)).shape
            torch.Size([])
        """
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        if count < 1:
            raise InvalidInput(f"num_micro_batches must be at least 1, but is {count}")
        if reduce_output is not None and reduce_output.lower() != "avg":
            raise InvalidInput(f"reduce_output must be 'avg' or None, but is {reduce_output!r}")
        results: list[Any] = []
        logits = None

        def finish(output: Any, labels: Any) -> None:
            nonlocal logits
            logits = output if return_logits else None
            result = self._loss(output, labels) if compute_loss else output
            results.append(as_activation(result, "the loss" if compute_loss else "the output"))

        self.module.eval()
        with torch.no_grad():
            self._runner.run(self._reader(data_iter), count, super().forward, finish, trains=False)
        result: Any = results or None
        if results and reduce_output is not None:
            means = [self._mean(parts) for parts in zip(*map(members, results), strict=True)]
            result = means if isinstance(results[0], tuple) else means[0]
        if compute_loss and bcast_loss:
            result = self._from_last_stage(result)
        return (result, logits) if return_logits else result

    def _reader(self, batches: Iterator[Any] | None) -> Callable[[], Any]:
        def read() -> Any:
            # Megatron's batch_fn sends the data of one tensor-parallel rank to the others.
            if batches is None and self.batch_fn is None:
                raise InvalidInput(
                    "the first and the last pipeline stage need data; pass an iterator, or "
                    "training_data to initialize()"
                )
            batch = None if batches is None else next(batches)
            return self.batch_fn(batch) if self.batch_fn else batch

        return read

    def _loss(self, output: Any, labels: Any) -> Any:
        return output if self.module.loss_fn is None else self.module.loss_fn(output, labels)

    def _mean(self, values: Iterable[torch.Tensor]) -> torch.Tensor:
        """Collective among the data-parallel ranks of the last stage."""
        mean = torch.stack(list(values)).float().mean(0)
        if self.is_data_parallel:
            dist.all_reduce(mean, group=self.data_parallel_group)
        return mean / self.dp_world_size

    def _from_last_stage(self, value: Any) -> Any:
        if not self.is_pipe_parallel:
            return value
        by_rank = _job.from_all_ranks(tree_map_only(torch.Tensor, torch.Tensor.cpu, value))
        value = by_rank[self.grid.pp_group[-1]]
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), value)

    def _progress(self) -> str:
        losses = {"loss": self.agg_train_loss, **(self._additional_losses or {})}
        figures = (f"{name}={loss.mean():.4f}" for name, loss in losses.items() if loss is not None)
        return ", ".join([super()._progress(), *figures])

    def get_additional_losses(self) -> dict[str, torch.Tensor] | None:
        """Returns the latest update's means of the model's `get_additional_losses`, or `None`.

        Examples:
            >>> engine.get_additional_losses() is None
            True
        """
        return self._additional_losses

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """Has `train_batch` read a loader from its start, once.

        Args:
            loader: The micro-batches of this data-parallel rank.

        Examples:
            >>> engine.set_dataloader(deepspeed.utils.RepeatingLoader(batches))
        """
        reads = self.is_first_stage() or self.is_last_stage()
        self.training_dataloader, self.data_iterator = loader, iter(loader) if reads else None

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        """Has `train_batch` read an iterator.

        Args:
            iterator: The micro-batches of this data-parallel rank.

        Examples:
            >>> engine.set_dataiterator(iter(batches))
        """
        self.training_dataloader, self.data_iterator = None, iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Sets a function that makes a pair of inputs and labels from each item of the data.

        Args:
            fn: The function. On a rank without an iterator it is called with `None`.

        Examples:
            >>> engine.set_batch_fn(lambda item: (item["x"], item["y"]))
        """
        self.batch_fn = fn

    def reset_activation_shape(self) -> None:
        """Has the next batch measure the tensors between the stages again.

        It is needed only if their shapes change while those of the inputs stay the same.

        Examples:
            >>> engine.reset_activation_shape()
        """
        self._runner.forget_shapes()

    def set_has_attention_mask(self, value: bool) -> None:
        """Does nothing, since boolean tensors always pass between stages.

        Args:
            value: Has no effect.

        Examples:
            >>> engine.set_has_attention_mask(True)
        """

    def is_first_stage(self) -> bool:
        """Returns whether this rank has the first pipeline stage.

        Examples:
            >>> engine.is_first_stage()
            True
        """
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        """Returns whether this rank has the last pipeline stage.

        Examples:
            >>> engine.is_last_stage()
            True
        """
        return self.stage_id == self.num_stages - 1

    def get_pipeline_parallel_rank(self) -> int:
        """Returns this rank's pipeline stage.

        Examples:
            >>> engine.get_pipeline_parallel_rank()
            0
        """
        return self.stage_id

    @property
    def micro_batches(self) -> int:
        """Another name for `gradient_accumulation_steps()`.

        Examples:
            >>> engine.micro_batches
            2
        """
        return self._batch.accumulation

    @property
    def micro_batch_size(self) -> int:
        """Another name for `train_micro_batch_size_per_gpu()`.

        Examples:
            >>> engine.micro_batch_size
            4
        """
        return self._batch.micro

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PipelineError(
            "a pipeline's engine has no forward(), backward(), step() or "
            "set_gradient_accumulation_boundary(); call train_batch() or eval_batch()"
        )

    forward = backward = step = set_gradient_accumulation_boundary = _refuse
