"""The ways to train a model on several ranks, each with AdamW and global clipping."""

import importlib
import logging
import os
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw

Step = Callable[[Tensor], Tensor]  # trains on one batch of tokens and returns its loss

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIP_NORM = 1.0


class Trainer(Protocol):
    def load(self) -> None:
        """Start the library, whose own size does not count as training memory."""

    def wrap(self, model: nn.Module) -> Step:
        """Prepare a Hugging Face language model for training."""


@dataclass(frozen=True)
class Shardwise:
    stage: int
    clips_in_loop: bool = False

    def load(self) -> None:
        _ = sw.optim, sw.shard  # imported on first use

    def wrap(self, model: nn.Module) -> Step:
        adamw = sw.optim.AdamW(model.parameters(), **ADAMW)
        clip_norm = None if self.clips_in_loop else CLIP_NORM
        optimizer = sw.shard(
            model, adamw, stage=self.stage, clip_norm=clip_norm, threads=1, verbose=False
        )
        if self.clips_in_loop:
            return _plain_step(model, optimizer)

        def step(tokens: Tensor) -> Tensor:
            loss = _loss(model, tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step


@dataclass(frozen=True)
class Ddp:
    def load(self) -> None:
        pass

    def wrap(self, model: nn.Module) -> Step:
        replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
        return _plain_step(replica, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))


@dataclass(frozen=True)
class Fsdp2:
    def load(self) -> None:
        importlib.import_module("torch.distributed.fsdp")

    def wrap(self, model: nn.Module) -> Step:
        from torch.distributed.fsdp import fully_shard

        for block in model.get_submodule("transformer.h").children():
            fully_shard(block)
        fully_shard(model)
        return _plain_step(model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW))


@dataclass(frozen=True)
class DeepSpeed:
    """ZeRO with torch's fused AdamW, DeepSpeed's FusedAdam, or its CPUAdam under offload."""

    stage: int
    adam: Literal["torch", "fused", "offload"]

    def load(self) -> None:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # It compiles kernels on first use, with the ninja that pip put beside this Python.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        logging.disable(logging.WARNING)
        importlib.import_module("deepspeed").init_distributed("gloo")

    def engine_for(self, model: nn.Module, **settings: Any) -> Any:
        zero: dict[str, Any] = {"stage": self.stage}
        if self.stage == 3:
            # With small weights kept whole, stage 3 on a CPU often computes wrong results.
            zero["stage3_param_persistence_threshold"] = 0
        if self.adam == "offload":
            zero["offload_optimizer"] = {"device": "cpu"}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": CLIP_NORM,
            "zero_optimization": zero,
            **settings,
        }
        optimizer = None
        if self.adam == "torch":
            optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        else:
            config["optimizer"] = {"type": "AdamW", "params": ADAMW}
        engine, *_ = importlib.import_module("deepspeed").initialize(
            model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config
        )
        return engine

    def wrap(self, model: nn.Module) -> Step:
        engine = self.engine_for(model)

        def step(tokens: Tensor) -> Tensor:
            loss = _loss(engine, tokens)
            engine.backward(loss)
            engine.step()
            return loss

        return step


def _plain_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss = _loss(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(tokens, labels=tokens).loss
    return loss


TRAINERS: dict[str, Trainer] = {
    "shardwise": Shardwise(stage=2),
    "shardwise-clip_grad_norm_": Shardwise(stage=2, clips_in_loop=True),
    "ddp": Ddp(),
    "shardwise-3": Shardwise(stage=3),
    "fsdp2": Fsdp2(),
    **{
        f"deepspeed-{stage}-{adam}": DeepSpeed(stage, adam)
        for stage in (1, 2, 3)
        for adam in ("torch", "fused", "offload")
    },
}
