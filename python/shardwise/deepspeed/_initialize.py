"""`initialize`: from a model and a config to an engine."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from shardwise._api.shard import OptimizerFactory, instance_of, shard
from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._model.stage3.unsharding import unsharding_of
from shardwise.deepspeed import _build, _job
from shardwise.deepspeed._config import Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._engine import DeepSpeedEngine, autocast_dtype
from shardwise.deepspeed.runtime.zero import _takeover


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | OptimizerFactory | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Source | None = None,
    mesh_param: Any = None,
    config_params: Source | None = None,
    *,
    sharding: dict[str, Any] | None = None,
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, DataLoader[Any] | None, Any]:
    """Makes an engine from a model and a DeepSpeed config. Every rank must call it.

    It casts the model as the config says, moves it to this rank's GPU if there is one, and shards
    it. `DS_ACCELERATOR=cpu` in the environment keeps it off the GPU. An earlier engine that trains
    the same parameters is closed, unless the new one has no optimizer.

    Args:
        args: Parsed flags, of which only `deepspeed_config` is read.
        model: The model to train.
        optimizer: For a config without one: an optimizer, or a function from `model_parameters`
            to one. With neither, the engine can only run forward passes.
        model_parameters: Parameters or groups of them. By default all trainable ones are used.
        training_data: A dataset with a length, for a loader that gives each rank its share. Call
            `loader.data_sampler.set_epoch` to change its order.
        lr_scheduler: For a config without one: a scheduler, or a function from the optimizer to
            one.
        distributed_port: As for `init_distributed`.
        mpu: Must be `None`. For a pipeline, use `shardwise.shard`.
        dist_init_required: As for `init_distributed`.
        collate_fn: Makes a batch from samples of `training_data`.
        config: The config, as a path or a dict. Give exactly one of `config`, `config_params` and
            `args.deepspeed_config`.
        mesh_param: Must be `None`.
        config_params: Another name for `config`.
        sharding: Keywords of `shardwise.shard` that no config has, such as `units` or `timeout`,
            but not `group` or `model_group`. DeepSpeed has no such argument.

    Returns:
        The engine, its optimizer, its loader and its scheduler, with `None` for any that is absent.

    Raises:
        InvalidInput: The config is bad or asks for something that is not supported, or both it
            and the script give an optimizer or a scheduler.

    Examples:
        >>> import torch
        >>> import shardwise.deepspeed as deepspeed
        >>> config = {
        ...     "train_batch_size": 8,
        ...     "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        ...     "zero_optimization": {"stage": 2},
        ... }
        >>> engine, optimizer, loader, scheduler = deepspeed.initialize(
        ...     model=torch.nn.Linear(4, 2), config=config, training_data=torch.randn(32, 4)
        ... )
        >>> for batch in loader:
        ...     loss = engine(batch.to(engine.device)).square().mean()
        ...     _ = engine.backward(loss)
        ...     engine.step()
        >>> engine.global_steps
        4
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if mpu is not None or mesh_param is not None or {"group", "model_group"} & set(sharding or ()):
        raise InvalidInput(
            "initialize() is data-parallel over all ranks, and takes no mpu, mesh_param, group or "
            "model_group; for anything else use shardwise.shard"
        )
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    if len(given := [source for source in sources if source is not None]) != 1:
        raise InvalidInput(
            "initialize() needs exactly one of config, config_params and args.deepspeed_config, "
            f"but got {len(given)}"
        )
    settings = Config(given[0])
    settings.require_filled("outside shardwise.deepspeed.trainer.Trainer; give the values")
    _build.require_one_source(settings, "optimizer", optimizer)
    _build.require_one_source(settings, "scheduler", lr_scheduler)

    _job.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    batch = settings.batch(dist.get_world_size())
    loader = None
    if training_data is not None:
        loader = _loader(training_data, batch.micro, collate_fn, settings["dataloader_drop_last"])

    has_optimizer = optimizer is not None or settings.optimizer is not None
    if not has_optimizer and (sharded := _takeover.stage3_optimizer_of(model)) is not None:
        _build.cast(model, settings)
        engine = DeepSpeedEngine(model, sharded, settings, trains=False)
        engine.training_dataloader = loader
        return engine, None, loader, _scheduler(settings, None, lr_scheduler)

    # An earlier engine stays open until the config has been accepted.
    if not (is_taken := any(map(unsharding_of, model.parameters()))):
        _convert(model, settings)
    plain = _optimizer(settings, model, optimizer, model_parameters)
    scheduler = _scheduler(settings, plain, lr_scheduler)

    # Stage 3 shards the weights of a model that is never trained, too.
    stepped = plain or torch.optim.SGD([{"params": []}])
    keywords = _build.shard_keywords(settings, model, stepped, sharding)
    if autocast_dtype(settings) == torch.float16 and keywords["loss_scale"] is None:
        keywords["loss_scale"] = "dynamic"
    if is_taken:
        stay_on_disk = settings.offload_weights == "disk"
        _takeover.end_stage3(model, _build.made_folder(settings) if stay_on_disk else None)
        _convert(model, settings)
    _takeover.end_training_of(
        model.parameters() if keywords["stage"] == 3 else parameters_of(stepped)
    )
    sharded = shard(model, stepped, **keywords)
    _takeover.remember(sharded)
    if unsharding := sharded._runtime.unsharding:
        # Trainers make state dicts for their keys, or for a few tensors.
        unsharding.make_state_dicts_lazy()
        vars(model)["ds_external_parameters"] = tuple
    if dist.get_rank() == 0:
        _build.print_notes(settings, keywords)
    engine = DeepSpeedEngine(model, sharded, settings, trains=plain is not None)
    engine.lr_scheduler, engine.training_dataloader = scheduler, loader
    return engine, engine.optimizer, loader, scheduler


def _convert(model: nn.Module, config: Config) -> None:
    _build.cast(model, config)
    if not any(parameter.is_meta for parameter in model.parameters()):
        model.to(_job.device())


def _optimizer(
    config: Config,
    model: nn.Module,
    given: torch.optim.Optimizer | OptimizerFactory | None,
    parameters: Iterable[Any] | None,
) -> torch.optim.Optimizer | None:
    if given is None:
        return _build.make_optimizer(config, model, parameters) if config.optimizer else None
    given = instance_of(given, model.parameters() if parameters is None else parameters)
    for group in given.param_groups:
        _drop_frozen(given, group)
    return given


def _drop_frozen(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """DeepSpeed does, so its checkpoints have no group for them."""
    kept = [parameter.requires_grad for parameter in group["params"]]
    for parameter in group["params"]:
        if not parameter.requires_grad:
            optimizer.state.pop(parameter, None)
    for members in (group["params"], group.get("param_names")):
        if members is not None:
            members[:] = [member for member, keep in zip(members, kept, strict=True) if keep]


def _scheduler(config: Config, optimizer: torch.optim.Optimizer | None, given: Any) -> Any:
    if given is None and config.scheduler is None:
        return None
    if optimizer is None:
        raise InvalidInput("there is a scheduler, but no optimizer in the script or the config")
    if given is None:
        return _build.make_scheduler(config, optimizer)
    scheduler = given(optimizer) if callable(given) and not hasattr(given, "step") else given
    if getattr(scheduler, "optimizer", optimizer).param_groups is not optimizer.param_groups:
        raise InvalidInput(
            "lr_scheduler belongs to another optimizer than the one that will run; pass that "
            "optimizer too, or a function that makes the scheduler from an optimizer"
        )
    return scheduler


def _loader(
    dataset: Dataset[Any], size: int, collate: Callable[[list[Any]], Any] | None, drop_last: bool
) -> DataLoader[Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InvalidInput(
            "training_data must be a dataset with a length, to be divided among the ranks; "
            "for a stream, make a DataLoader yourself"
        )
    sampler: DistributedSampler[Any] = DistributedSampler(dataset)
    on_gpu = _job.device().type == "cuda"
    loader = DataLoader(
        dataset, size, sampler=sampler, collate_fn=collate, drop_last=drop_last, pin_memory=on_gpu
    )
    vars(loader)["data_sampler"] = sampler
    return loader
