"""Accelerate's `Accelerator`, with `shard` in place of DDP. It needs `shardwise[accelerate]`."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from typing_extensions import override

from shardwise._api import keywords as shard_keywords
from shardwise._api.shard import shard
from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._checkpoint.full_model import full_state_dict
from shardwise._model.stage3.unsharding import unsharding_of

__all__ = ["Accelerator"]

_PLAIN = ("NO", "MULTI_CPU", "MULTI_GPU")
# Only the stock `save_state` writes this. A model's file may also come from `save_model`.
_STOCK_MARK = "optimizer.bin"
_STOCK_FILE = re.compile(r"model(_\d+)?\.safetensors|(pytorch_model|optimizer)(_\d+)?\.bin")


class _Optimizer(AcceleratedOptimizer):
    """Accelerate's wrapper, which steps only at the end of an accumulation window."""

    optimizer: ShardedOptimizer

    def __init__(self, optimizer: ShardedOptimizer, models: list[nn.Module], scaler: Any) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self.models = models

    @property
    def step_was_skipped(self) -> bool:
        report = self.optimizer._last_step
        return super().step_was_skipped or (report is not None and report.skipped)


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` whose `prepare` shards each optimizer over its models.

    The loop stays as it is, with `accumulate`, `backward` and `clip_grad_norm_`. Every rank must
    call `save_state`, `load_state`, `save_model` and `get_state_dict`. A saved state loads on any
    number of ranks and at any stage, and so does one of the stock class. A prepared optimizer has
    the `ShardedOptimizer` as its `optimizer`.

    Args:
        *args: The arguments of `accelerate.Accelerator`.
        sharding: Keywords of `shardwise.shard`, such as `{"stage": 3}`. It cannot have `group`,
            `model_group` or `tied`. As under DDP, `broadcast_buffers` is on by default.
        **kwargs: The keywords of `accelerate.Accelerator`.

    Raises:
        InvalidInput: DeepSpeed, FSDP, model parallelism, fp8 or `save_on_each_node` is in use.

    Examples:
        >>> import torch
        >>> from shardwise.accelerate import Accelerator
        >>> accelerator = Accelerator(cpu=True, sharding={"stage": 3, "verbose": False})
        >>> model = torch.nn.Linear(4, 2)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> accelerator.backward(model(torch.ones(8, 4)).mean())
        >>> norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        >>> optimizer.step()
        >>> folder = accelerator.save_state("out")
    """

    _models: list[nn.Module]
    _optimizers: list[_Optimizer]
    step: int

    def __init__(self, *args: Any, sharding: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._sharding = {"broadcast_buffers": True, **(sharding or {})}
        shard_keywords.require_data_parallel(self._sharding, "sharding")
        self._unprepared: dict[str, nn.Parameter] | None = None
        self._has_warned = False
        super().__init__(*args, **kwargs)
        self._require_plain_data_parallelism()

    def _require_plain_data_parallelism(self) -> None:
        if self.distributed_type.name not in _PLAIN or getattr(self, "parallelism_config", None):
            raise InvalidInput(
                f"the Accelerator is set up for {self.distributed_type.name} or a "
                "parallelism_config; shardwise needs plain processes, one per CPU rank or GPU"
            )
        if self.num_processes != int(os.environ.get("WORLD_SIZE") or self.num_processes):
            raise InvalidInput("the Accelerator sees no other ranks; without GPUs, pass cpu=True")
        if self.mixed_precision == "fp8":
            raise InvalidInput("mixed_precision='fp8' cannot be sharded; use 'bf16'")
        if self.scaler is not None and self._sharding.get("loss_scale") is not None:
            raise InvalidInput("mixed_precision='fp16' has a GradScaler; leave loss_scale out")
        if self.project_configuration.save_on_each_node:
            raise InvalidInput("all ranks save to one shared folder; turn save_on_each_node off")

    @override
    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        """An optimizer needs its models, so those go first."""
        places = device_placement or [None] * len(args)
        if len(places) != len(args):
            raise InvalidInput(f"device_placement must have {len(args)} items, one per object")
        order = sorted(range(len(args)), key=lambda n: not isinstance(args[n], nn.Module))
        results = super().prepare(
            *(args[n] for n in order), device_placement=[places[n] for n in order]
        )
        return results if len(args) == 1 else tuple(results[order.index(n)] for n in sorted(order))

    @override
    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Evaluation mode gives autocast and torch.compile, but no DDP."""
        self._unprepared = None
        stays = any(p.is_meta or unsharding_of(p) for p in model.parameters())
        return super().prepare_model(model, False if stays else device_placement, True)

    @override
    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, _Optimizer):
            return optimizer
        trained = set(parameters_of(optimizer))
        models = [model for model in self._models if not trained.isdisjoint(model.parameters())]
        if not models:
            raise InvalidInput("prepare the optimizer's model before it, or in the same call")
        if any(model in other.models for other in self._optimizers for model in models):
            shard_keywords.require_fit_for_several(self._sharding)
        sharded = shard(models[0] if len(models) == 1 else models, optimizer, **self._sharding)
        self._optimizers.append(_Optimizer(sharded, models, self.scaler))
        return self._optimizers[-1]

    @override
    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        weights = set(model.parameters())
        with ExitStack() as stack:
            for prepared in self._optimizers:
                if not weights.isdisjoint(parameters_of(prepared.optimizer)):
                    stack.enter_context(prepared.optimizer.no_sync())
            yield

    @override
    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if not self._optimizers:
            raise InvalidInput("prepare the optimizer too, or the ranks would train on their own")
        if len(self._optimizers) == 1:
            loss = self._optimizers[0].optimizer.scale(loss)
        elif any(prepared.optimizer.loss_scale != 1 for prepared in self._optimizers):
            raise InvalidInput("several optimizers cannot share a loss scale; use bfloat16")
        super().backward(loss, **kwargs)
        if self.num_processes > 1 and not self._has_warned:
            self._warn_of_unprepared()

    def _warn_of_unprepared(self) -> None:
        known = self._unprepared
        if known is not None and all(p.grad is None for p in known.values()):
            return
        # An optimizer may have got more parameters since the last look.
        trained = {p for prepared in self._optimizers for p in parameters_of(prepared.optimizer)}
        self._unprepared = {
            f"'{name}' of model {number}": parameter
            for number, model in enumerate(self._models)
            for name, parameter in model.named_parameters()
            if parameter not in trained
        }
        if names := [name for name, p in self._unprepared.items() if p.grad is not None]:
            self._has_warned = True
            warnings.warn(
                f"{names[0]} gets a gradient, but no prepared optimizer has it, so that gradient "
                "is not averaged over the ranks. Prepare its optimizer too, or freeze it",
                stacklevel=3,
            )

    @override
    def wait_for_everyone(self) -> None:
        """At stage 3 a rank that waits serves the weights that the others still read."""
        for prepared in self._optimizers:
            if prepared.optimizer._abandon.alive:
                with prepared.optimizer.gathered([]):
                    pass
        super().wait_for_everyone()

    @override
    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """At stage 3 the main process gets copies on the CPU, and the others an empty dict."""
        if not any(map(unsharding_of, model.parameters())):
            return super().get_state_dict(model, unwrap)
        return full_state_dict(self.unwrap_model(model) if unwrap else model, self.is_main_process)

    @override
    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Any:
        models, optimizers = self._models, self._optimizers
        others = _without_sharded(models, optimizers)

        def save(_models: Any, _weights: Any, folder: str) -> None:
            self._models = models  # The user's hooks see them all.
            # The next run may have windows of another length.
            extra = {"step": self.step % self.gradient_accumulation_steps}
            for number, prepared in enumerate(optimizers):
                prepared.optimizer.save(
                    _folder_of(folder, number), extra | {"ranks": self.num_processes}
                )

        # The stock method writes all else: schedulers, samplers and random-number state.
        self._models, self._optimizers = list(others), []
        try:
            with self.register_save_state_pre_hook(save) as handle:
                self._save_model_state_pre_hook.move_to_end(handle.id, last=False)
                folder = super().save_state(output_dir, safe_serialization, **kwargs)
        finally:
            self._models, self._optimizers = models, optimizers
        if optimizers and self.is_main_process:
            _remove_stock_state(Path(folder), len(others), safe_serialization)
        self.wait_for_everyone()
        return folder

    @override
    def load_state(self, *args: Any, **kwargs: Any) -> None:
        optimizers, extras = self._optimizers, []

        def load(models: list[nn.Module], folder: str) -> None:
            if _folder_of(folder, 0).is_dir():
                if Path(folder, _STOCK_MARK).exists():
                    raise InvalidInput(
                        f"'{folder}' has two states, and either may be stale: shardwise's in "
                        f"shardwise/, and the stock class's with {_STOCK_MARK}. Move shardwise/ "
                        f"or {_STOCK_MARK} away, and the other state is loaded"
                    )
                if _folder_of(folder, len(optimizers)).is_dir():
                    raise InvalidInput(f"'{folder}' has more optimizers than are prepared")
                for number, prepared in enumerate(optimizers):
                    extras.append(prepared.optimizer.load(_folder_of(folder, number)))
                # The stock method goes on to load what is left in these two lists.
                models[:] = _without_sharded(models, optimizers)
                self._optimizers.clear()

        self._optimizers = list(optimizers)
        try:
            with self.register_load_state_pre_hook(load) as handle:
                self._load_model_state_pre_hook.move_to_end(handle.id, last=False)
                super().load_state(*args, **kwargs)
        finally:
            self._optimizers = optimizers
        if extras:
            self.step = extras[0]["step"]
            self._warn_of_schedules(extras[0]["ranks"])

    def _warn_of_schedules(self, saved_ranks: int) -> None:
        per_rank = any(s.step_with_optimizer and not s.split_batches for s in self._schedulers)
        if per_rank and saved_ranks != self.num_processes:
            warnings.warn(
                f"a prepared scheduler advances once per rank, so its pace changes from "
                f"{saved_ranks} to {self.num_processes} per step. To keep a schedule across rank "
                "counts, give it to register_for_checkpointing in place of prepare",
                stacklevel=3,
            )


def _folder_of(folder: str, number: int) -> Path:
    return Path(folder, f"shardwise_{number}" if number else "shardwise")


def _remove_stock_state(folder: Path, models: int, is_safetensors: bool) -> None:
    """Keeps the files of the `models` that are not sharded, which have just been written."""
    if not (folder / _STOCK_MARK).exists():
        return
    name = "model{}.safetensors" if is_safetensors else "pytorch_model{}.bin"
    kept = {name.format(f"_{number}" if number else "") for number in range(models)}
    for file in list(folder.iterdir()):
        if _STOCK_FILE.fullmatch(file.name) and file.name not in (*kept, _STOCK_MARK):
            file.unlink()
    # It goes last, so that a crash leaves a folder that is refused.
    (folder / _STOCK_MARK).unlink()


def _without_sharded(models: list[nn.Module], optimizers: list[_Optimizer]) -> list[nn.Module]:
    return [model for model in models if not any(model in o.models for o in optimizers)]
