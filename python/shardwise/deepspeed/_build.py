"""Makes what a config describes: the model's dtypes, the optimizer and the scheduler."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.native import FLOATING
from shardwise._base.optimizer_introspection import parameters_of
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._leaves import units_with_leaves
from shardwise.deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from shardwise.deepspeed.ops.adam import DeepSpeedCPUAdam
from shardwise.deepspeed.ops.lion import DeepSpeedCPULion

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
NOTHING_TO_TRAIN = "there is no trainable parameter; was model_parameters used up before?"


def cast(model: nn.Module, config: Config) -> None:
    """In place, so that an optimizer that has the parameters already keeps them."""
    buffers = config.dtype("data_types.buffer_dtype")
    for tensors, name in ((model.parameters(), config.precision), (model.buffers(), buffers)):
        for tensor in tensors:
            if name and tensor.dtype in {*FLOATING, torch.float64} - {DTYPES[name]}:
                tensor.data = tensor.data.to(DTYPES[name])


def _trainable_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """From parameters, named parameters or groups. As in DeepSpeed, frozen ones are left out."""
    items = list(parameters)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    return [{**group, "params": _trainable(group["params"])} for group in groups]


def _trainable(members: Any) -> list[torch.Tensor]:
    members = [members] if isinstance(members, torch.Tensor) else members
    tensors = [member[1] if isinstance(member, tuple) else member for member in members]
    return [tensor for tensor in tensors if tensor.requires_grad]


def make_optimizer(
    config: Config, model: nn.Module, parameters: Iterable[Any] | None, *, is_part: bool = False
) -> torch.optim.Optimizer:
    """If the model `is_part` of a pipeline, it may have nothing to train."""
    assert config.optimizer is not None
    groups = _trainable_groups(model.parameters() if parameters is None else parameters)
    if not is_part and not any(group["params"] for group in groups):
        raise InvalidInput(NOTHING_TO_TRAIN)
    params = config.params("optimizer")
    if config.rule in ("adam", "adamw"):
        params["adam_w_mode"] = config.rule == "adamw"
    if config.optimizer.name == "Muon":
        params["names"] = {parameter: name for name, parameter in model.named_parameters()}
        params["keeps_empty"] = is_part
    with _as_config_problem(config, "optimizer"):
        optimizer: torch.optim.Optimizer = config.optimizer.load()(groups, **params)
    return optimizer


def make_scheduler(config: Config, optimizer: torch.optim.Optimizer) -> Any:
    assert config.scheduler is not None
    with _as_config_problem(config, "scheduler"):
        return config.scheduler.load()(optimizer, **config.params("scheduler"))


@contextmanager
def _as_config_problem(config: Config, section: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise InvalidInput(f"{config.title}: its {section} is refused: {error}") from error


def shard_keywords(
    config: Config,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    more: dict[str, Any] | None,
    *,
    trains_elsewhere: bool = False,
) -> dict[str, Any]:
    keywords = {"overlap_step": "auto", **config.sharding(more)}
    if not trains_elsewhere and not parameters_of(optimizer):
        # A reference model shares the trained one's config, but has nothing to round.
        keywords = {name: value for name, value in keywords.items() if name not in config.bits}
    if keywords["stage"] == 3:
        keywords["units"] = units_with_leaves(model, keywords.get("units"))
    steps_on_cpu = isinstance(optimizer, DeepSpeedCPUAdagrad | DeepSpeedCPUAdam | DeepSpeedCPULion)
    if steps_on_cpu and keywords["offload"] is None:
        keywords["offload"] = "cpu"
    made_folder(config)
    return keywords


def made_folder(config: Config) -> Path | None:
    """Returns the folder of whatever the config keeps on disk."""
    if (folder := config.offload_dir) is None:
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"{config.title}: nvme_path cannot be made: {error}") from None
    return Path(folder)


def print_notes(config: Config, keywords: dict[str, Any]) -> None:
    """Below the plan that `shard` has printed."""
    if keywords.get("verbose", True):
        for note in config.notes():
            print(f"  config      {note}", file=sys.stderr, flush=True)


def require_one_source(config: Config, section: str, from_script: object) -> None:
    if from_script is not None and getattr(config, section) is not None:
        raise InvalidInput(
            f"the script passes its own {section}, and {config.title} has one too; remove either"
        )
