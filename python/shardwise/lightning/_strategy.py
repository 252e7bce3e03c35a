"""The strategy. `DDPStrategy` starts and connects the ranks, and `shard` does the rest."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from shardwise._api import keywords as shard_keywords
from shardwise._api.shard import shard
from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.options import make_timeout
from shardwise._checkpoint.full_model import serving_reads
from shardwise._distributed.transport import describe_error
from shardwise.lightning import _checkpoints, _precision

_PathLike = str | os.PathLike[str]


class _Optimizers(list[ShardedOptimizer]):
    """Those of a module, which keeps them for the next Trainer to find. A copy of it has none."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, ()


class ShardedStrategy(DDPStrategy):
    """A Lightning strategy that shards the optimizer. Launch the script as for `strategy="ddp"`.

    Clipping, accumulation, precision and schedulers are set in the `Trainer` and the module, as
    usual. A checkpoint is a folder, and resumes on any number of ranks and at any stage. One with
    only the weights is Lightning's plain file, for `load_from_checkpoint`.

    The module stays sharded and on its device after `fit`. `trainer.optimizers[0].close()`, on
    every rank, makes it a plain module again.

    Args:
        **keywords: Keywords of `shardwise.shard`, such as `stage=3`. They cannot have `group`,
            `model_group`, `tied` or `param_dtype`, which is the Trainer's `precision`. As under
            DDP, `broadcast_buffers` is on by default.

    Raises:
        InvalidInput: A keyword is not one of those. A setting of the Trainer that cannot be
            honoured raises it when a run starts.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from shardwise.lightning import ShardedStrategy
        >>> strategy = ShardedStrategy(stage=3)
        >>> trainer = Trainer(strategy=strategy, accelerator="cpu", devices=2, gradient_clip_val=1)
    """

    strategy_name = "shardwise"
    optimizers: list[torch.optim.Optimizer]

    def __init__(self, **keywords: Any) -> None:
        shard_keywords.require_data_parallel(keywords, "ShardedStrategy")
        if "param_dtype" in keywords:
            raise InvalidInput(
                "ShardedStrategy cannot take param_dtype; give the Trainer precision='bf16-true' "
                "or '16-true'"
            )
        super().__init__(timeout=make_timeout(keywords.get("timeout", 1800)))
        self._keywords = {"broadcast_buffers": True, **keywords}
        self._is_set_up = False
        self._folder_to_load: Path | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _sharded(self) -> list[ShardedOptimizer]:
        """The module's optimizers, from this Trainer or an earlier one, that are still open."""
        return [opt for opt in getattr(self._module, "_shardwise", ()) if opt._abandon.alive]

    @property
    def _at_stage_3(self) -> ShardedOptimizer | None:
        return next((opt for opt in self._sharded if opt._runtime.unsharding), None)

    @override
    def setup_environment(self) -> None:
        _precision.param_dtype_of(self.precision_plugin, self._keywords)
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise InvalidInput(
                f"ShardedStrategy writes its own checkpoints, and cannot use "
                f"{type(self.checkpoint_io).__name__}"
            )
        if self._keywords.get("clip_norm") and self._module.trainer.gradient_clip_val:
            raise InvalidInput("clip_norm and gradient_clip_val would both clip; give one of them")
        self._is_set_up = False
        super().setup_environment()

    @override
    def setup(self, trainer: Trainer) -> None:
        if self._is_set_up:
            return
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        else:
            self._setup_evaluation(trainer)
        self.setup_precision_plugin()
        self._is_set_up = True

    def _keywords_for_module(self) -> dict[str, Any]:
        keywords = dict(self._keywords)
        keywords["param_dtype"] = _precision.param_dtype_of(self.precision_plugin, keywords)
        if hasattr(self._module, "_shardwise"):
            keywords |= dict.fromkeys(shard_keywords.FILLERS)
        return keywords

    def _close(self) -> None:
        for optimizer in self._sharded:
            optimizer.close()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        self._close()
        module, keywords = self._module, self._keywords_for_module()
        if self._layer_sync:
            self._layer_sync.apply(module)
        _precision.place(module, self.root_device, keywords["param_dtype"])
        super().setup_optimizers(trainer)
        if not self.optimizers or isinstance(self.optimizers[0], _MockOptimizer):
            raise InvalidInput("ShardedStrategy needs an optimizer from configure_optimizers")
        if len(self.optimizers) > 1:
            shard_keywords.require_fit_for_several(keywords)
        sharded = _Optimizers(shard(module, opt, **keywords) for opt in self.optimizers)
        vars(module)["_shardwise"], self.optimizers = sharded, list(sharded)

    def _setup_evaluation(self, trainer: Trainer) -> None:
        module, keywords = self._module, self._keywords_for_module()
        dtype = keywords["param_dtype"]
        if self._sharded and module.device == self.root_device and dtype in (None, module.dtype):
            return
        self._close()
        # Only stage 3 takes a model without an optimizer, so it also serves to fill one.
        is_empty = keywords.get("weights") or any(p.is_meta for p in module.parameters())
        if keywords.get("stage") == 3 or is_empty:
            _precision.place(module, self.root_device, dtype)
            names = shard_keywords.FOR_ANY_MODEL + shard_keywords.FILLERS + ("verbose",)
            shared = {name: keywords[name] for name in names if name in keywords}
            vars(module)["_shardwise"] = _Optimizers([shard(module, None, stage=3, **shared)])
        else:
            super().setup(trainer)

    @override
    def teardown(self) -> None:
        self._is_set_up = False
        if self.lightning_module is None or not self._sharded:
            super().teardown()
            return
        # The stock method would also move the weights to the CPU, away from their optimizer.
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            assert part is not None
            part.teardown()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """At stage 3 a rank that waits serves the weights that the others still read."""
        if self.lightning_module is not None and (serving := self._at_stage_3):
            with serving.gathered([]):
                pass
        super().barrier(*args, **kwargs)

    @override
    def on_train_end(self) -> None:
        for optimizer in self._sharded:
            optimizer._runtime.wait_for_step()

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._sharded:
                stack.enter_context(optimizer.no_sync())
            yield

    @override
    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(sharded := self._sharded) == 1:
            closure_loss = sharded[0].scale(closure_loss)
        return super().backward(closure_loss, *args, **kwargs)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._module.automatic_optimization:  # It steps, so it is not one forward pass.
            return super().training_step(*args, **kwargs)
        return self._run("training_step", self.precision_plugin.train_step_context(), args, kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("validation_step", self.precision_plugin.val_step_context(), args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("test_step", self.precision_plugin.test_step_context(), args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("predict_step", self.precision_plugin.predict_step_context(), args, kwargs)

    def _run(
        self, method: str, context: AbstractContextManager[None], args: Any, kwargs: Any
    ) -> Any:
        """Stage 3 plans its gathers by forward pass, so there the method runs as `forward`."""
        module = self._module
        with context:
            if self._at_stage_3:
                return self._forward_redirection(module, module, method, *args, **kwargs)
            return getattr(module, method)(*args, **kwargs)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The parameters themselves, since detaching them would gather them at stage 3."""
        return self._module.state_dict(keep_vars=True)

    @override
    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """Each rank writes its own, in `save_checkpoint`."""
        return {}

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidInput("ShardedStrategy cannot take storage_options")
        filepath = self.broadcast(os.fspath(filepath))
        path = Path(filepath)
        is_url, has_state = "://" in filepath, bool(checkpoint.get("optimizer_states"))
        if has_state and is_url:
            raise InvalidInput(f"'{filepath}' is a URL; all ranks save to one shared folder")
        if has_state and self.optimizers != self._sharded:
            raise InvalidInput("this Trainer's optimizer was closed; save with weights_only=True")
        extra, problem, place = None, None, filepath
        with ExitStack() as stack:
            if serving := self._at_stage_3:
                stack.enter_context(serving_reads(serving._runtime))
            try:
                if self.is_global_zero:
                    if not is_url:
                        place = str(_checkpoints.place_to_write(path, for_folder=has_state))
                    if has_state:
                        extra = _checkpoints.as_extra(checkpoint, self._module)
                    else:
                        plain = _checkpoints.with_plain_tensors(checkpoint)
                        self.checkpoint_io.save_checkpoint(plain, place)
            except Exception as error:  # The other ranks must hear of it, or they would wait.
                problem = describe_error(error)
        place = self.broadcast(place)
        swaps = self.is_global_zero and Path(place) != path
        try:
            self._raise_on_all(problem, filepath)
            if has_state:
                _checkpoints.save(self._sharded, Path(place), extra)
        except Exception:
            if swaps:
                with suppress(OSError):
                    _checkpoints.remove(Path(place))
            raise
        try:
            if swaps:
                _checkpoints.swap(Path(place), path)
        except OSError as error:
            problem = describe_error(error)
        self._raise_on_all(problem, filepath)

    def _raise_on_all(self, problem: str | None, filepath: str) -> None:
        if problem := self.broadcast(problem):
            raise InvalidInput(f"'{filepath}' cannot be saved: {problem}")

    @override
    def load_checkpoint(
        self, checkpoint_path: _PathLike, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.barrier()  # Rank 0 may still be removing or linking checkpoints.
        path = Path(checkpoint_path)
        self._folder_to_load = path if path.is_dir() else None
        with _checkpoints.unpickling(weights_only) as restricted:
            if self._folder_to_load is None:
                return super().load_checkpoint(os.fspath(checkpoint_path), restricted)
            return _checkpoints.read(path, restricted)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # `restore_checkpoint_after_setup` gives this order too, but loses `weights_only`.
        module, folder = self._module, self._folder_to_load
        self.setup(module.trainer)
        if folder is None:
            super().load_model_state_dict(checkpoint, strict)
        elif module.trainer.state.fn == TrainerFn.FITTING:
            _checkpoints.load(self._sharded, folder)
        else:
            _checkpoints.load_weights(module, folder, strict=strict)
        if folder is not None:
            _checkpoints.load_rest(module, checkpoint["state_dict"], strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """That of a folder came with the weights."""
        if self._folder_to_load is None:
            for optimizer, state in zip(self._sharded, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
