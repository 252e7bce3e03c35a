"""The ways to train a model on several ranks, each with AdamW and global clipping."""

import importlib
import logging
import os
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw

# A step trains on a row of tokens for each micro-batch, and returns the last one's loss.
Step = Callable[[Tensor], Tensor]
NoSync = Callable[[], AbstractContextManager[object]]

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIP_NORM = 1.0


@dataclass(frozen=True)
class Job:
    """What all contenders of one table have in common."""

    micro_batches: int = 1
    shared_memory: bool = True


class Trainer(Protocol):
    def load(self) -> None:
        """Start the library, whose own size does not count as training memory."""

    def wrap(self, model: nn.Module, job: Job) -> Step:
        """Prepare a Hugging Face language model for training."""


@dataclass(frozen=True)
class Shardwise:
    stage: int
    clips_in_loop: bool = False
    overlap_step: bool = False

    def load(self) -> None:
        _ = sw.optim, sw.shard  # imported on first use

    def wrap(self, model: nn.Module, job: Job) -> Step:
        adamw = sw.optim.AdamW(model.parameters(), **ADAMW)
        optimizer = sw.shard(
            model,
            adamw,
            stage=self.stage,
            clip_norm=None if self.clips_in_loop else CLIP_NORM,
            overlap_step=self.overlap_step,
            shared_memory=job.shared_memory,
            threads=1,
            verbose=False,
        )
        # A silent fallback to Gloo would make the table's title untrue.
        if job.shared_memory and "and shared memory" not in optimizer.describe():
            raise RuntimeError(f"the ranks got no shared memory:\n{optimizer.describe()}")
        return _plain_step(model, optimizer, clips=self.clips_in_loop)


@dataclass(frozen=True)
class ForwardAndBackward:
    """No rank talks to another and no weight changes, so no way to train can be faster."""

    def load(self) -> None:
        pass

    def wrap(self, model: nn.Module, job: Job) -> Step:
        def step(tokens: Tensor) -> Tensor:
            loss = _accumulate(model, tokens)
            model.zero_grad()
            return loss

        return step


@dataclass(frozen=True)
class Ddp:
    def load(self) -> None:
        pass

    def wrap(self, model: nn.Module, job: Job) -> Step:
        replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
        adamw = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        return _plain_step(replica, adamw, no_sync=replica.no_sync)


@dataclass(frozen=True)
class Fsdp2:
    def load(self) -> None:
        importlib.import_module("torch.distributed.fsdp")

    def wrap(self, model: nn.Module, job: Job) -> Step:
        from torch.distributed.fsdp import fully_shard

        blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
        for block in blocks:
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

    def wrap(self, model: nn.Module, job: Job) -> Step:
        engine = self.engine_for(model, gradient_accumulation_steps=job.micro_batches)

        def step(tokens: Tensor) -> Tensor:
            for row in tokens.split(1):
                loss = _loss(engine, row)
                engine.backward(loss)
                engine.step()
            return loss

        return step


def _plain_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    clips: bool = True,
    no_sync: NoSync = nullcontext,
) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss = _accumulate(model, tokens, no_sync)
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _accumulate(model: nn.Module, tokens: Tensor, no_sync: NoSync = nullcontext) -> Tensor:
    rows = tokens.split(1)
    for row in rows:
        with nullcontext() if row is rows[-1] else no_sync():
            loss = _loss(model, row)
            (loss / len(rows)).backward()
    return loss


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = model(tokens, labels=tokens).loss
    return loss


TRAINERS: dict[str, Trainer] = {
    "shardwise": Shardwise(stage=2),
    "shardwise-clip_grad_norm_": Shardwise(stage=2, clips_in_loop=True),
    "shardwise-overlap_step": Shardwise(stage=2, overlap_step=True),
    "ddp": Ddp(),
    "shardwise-3": Shardwise(stage=3),
    "fsdp2": Fsdp2(),
    **{
        f"deepspeed-{stage}-{adam}": DeepSpeed(stage, adam)
        for stage in (1, 2, 3)
        for adam in ("torch", "fused", "offload")
    },
    "forward-backward": ForwardAndBackward(),
}
