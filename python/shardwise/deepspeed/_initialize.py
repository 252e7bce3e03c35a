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
from shardwise._base.native import FLOATING
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._distributed.transport import job_communicator, raise_on_all_ranks
from shardwise._model.presharding.parameters import Presharding
from shardwise._model.stage3.unsharding import unsharding_of
from shardwise.deepspeed import _build, _job
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.source import Source
from shardwise.deepspeed._engine import DeepSpeedEngine, Parts, PipelineEngine, autocast_dtype
from shardwise.deepspeed._leaves import as_units
from shardwise.deepspeed._mpu import Groups, declare_splits, note_holders
from shardwise.deepspeed.runtime.dataloader import RepeatingLoader
from shardwise.deepspeed.runtime.pipe import PipelineModule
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
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, Iterable[Any] | None, Any]:
    """Makes an engine from a model and a DeepSpeed config. Every rank must call it.

    It casts the model as the config says, moves it to this rank's GPU if there is one, and shards
    it. `DS_ACCELERATOR=cpu` in the environment keeps it off the GPU. An earlier engine that trains
    the same parameters is closed, unless the new one has no optimizer.

    Args:
        args: Parsed flags, of which only `deepspeed_config` is read.
        model: The model to train. For a `PipelineModule`, the engine is a `PipelineEngine`.
        optimizer: For a config without one: an optimizer, or a function from `model_parameters`
            to one. With neither, the engine can only run forward passes.
        model_parameters: Parameters or groups of them. By default all trainable ones are used.
        training_data: A dataset with a length, for a loader that gives each data-parallel rank its
            share. Call `loader.data_sampler.set_epoch` to change its order. A pipeline's loader
            keeps the dataset's order, and repeats it without end.
        lr_scheduler: For a config without one: a scheduler, or a function from the optimizer to
            one.
        distributed_port: As for `init_distributed`.
        mpu: For tensor parallelism, an object with `get_data_parallel_group()`, and with
            `get_tensor_model_parallel_group()` or `get_model_parallel_group()`. Each parameter
            that is split must have Megatron's marks. A `PipelineModule` has its own.
        dist_init_required: As for `init_distributed`.
        collate_fn: Makes a batch from samples of `training_data`.
        config: The config, as a path or a dict. Give exactly one of `config`, `config_params` and
            `args.deepspeed_config`.
        mesh_param: Must be `None`.
        config_params: Another name for `config`.
        sharding: Keywords of `shardwise.shard` that no config has, such as `units` or `timeout`,
            but not `group`, `model_group` or `tied`. DeepSpeed has no such argument.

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
    if mesh_param is not None:
        raise InvalidInput("mesh_param is for sequence parallelism, which is not supported")
    if {"group", "model_group", "tied"} & set(sharding or ()):
        raise InvalidInput(
            "sharding takes no tied, group or model_group; pass an mpu or a PipelineModule, "
            "or use shardwise.shard"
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
    groups = _groups(model, mpu, settings)
    is_pipeline = isinstance(model, PipelineModule)
    kind = PipelineEngine if is_pipeline else DeepSpeedEngine
    settings.batch(groups.data_size)
    loader: Iterable[Any] | None = None
    if training_data is not None:
        loader = _loader(training_data, settings, groups, collate_fn, shuffle=not is_pipeline)
        loader = RepeatingLoader(loader) if is_pipeline else loader

    has_optimizer = optimizer is not None or settings.optimizer is not None
    if not has_optimizer and (sharded := _takeover.stage3_optimizer_of(model)) is not None:
        _build.cast(model, settings)
        scheduler = _scheduler(settings, None, lr_scheduler)
        engine = kind(Parts(model, sharded, settings, groups, loader, scheduler, trains=False))
        return engine, None, loader, scheduler

    # An earlier engine stays open until the config has been accepted.
    if not (is_taken := any(map(unsharding_of, model.parameters()))):
        _convert(model, settings)
    plain = _optimizer(settings, model, optimizer, model_parameters)
    if is_pipeline and plain is not None:
        _require_same_groups(plain)
    scheduler = _scheduler(settings, plain, lr_scheduler)

    # Stage 3 shards the weights of a model that is never trained, too.
    stepped = plain or torch.optim.SGD([{"params": []}])
    more = _split_keywords(model, groups, settings) | (sharding or {})
    keywords = _build.shard_keywords(
        settings, model, stepped, more, trains_elsewhere=is_pipeline and plain is not None
    )
    if autocast_dtype(settings) == torch.float16 and keywords["loss_scale"] is None:
        keywords["loss_scale"] = "dynamic"
    if is_taken:
        stay_on_disk = settings.offload_weights == "disk"
        folder = _build.made_folder(settings) if stay_on_disk else None
        _takeover.end_stage3(model, folder, is_split=groups.splits_model)
        _convert(model, settings)
    _takeover.end_training_of(
        model.parameters() if keywords["stage"] == 3 else parameters_of(stepped)
    )
    sharded = shard(model, stepped, **keywords)
    _takeover.remember(sharded)
    note_holders(model, groups.data)
    if unsharding := sharded._runtime.unsharding:
        # Trainers make state dicts for their keys, or for a few tensors.
        unsharding.make_state_dicts_lazy()
        vars(model)["ds_external_parameters"] = tuple
    if dist.get_rank() == 0:
        _build.print_notes(settings, keywords)
    engine = kind(Parts(model, sharded, settings, groups, loader, scheduler, trains=has_optimizer))
    return engine, engine.optimizer, loader, scheduler


def _groups(model: nn.Module, mpu: Any, config: Config) -> Groups:
    if not isinstance(model, PipelineModule):
        return Groups.of(mpu)
    if mpu not in (None, model.mpu()):
        raise InvalidInput(
            "a PipelineModule takes no mpu; for tensor parallelism, give it a topology with a "
            "'model' axis"
        )
    if not config["managed_gradient_accumulation"]:
        raise InvalidInput(
            "managed_gradient_accumulation cannot be false for a PipelineModule, since "
            "train_batch() runs all micro-batches of an update"
        )
    return Groups.of(model.mpu(), model.mpu().get_pipe_parallel_group())


def _split_keywords(model: nn.Module, groups: Groups, config: Config) -> dict[str, Any]:
    """Collective. The keywords of `shard` for pipeline stages and tensor parallelism."""
    keywords: dict[str, Any] = {}
    if isinstance(model, PipelineModule) and config[STAGE] == 3:
        # A tied module stays in the root, since its forward_fn reads weights without calling it.
        layers = {layer for layer in model.forward_funcs if isinstance(layer, nn.Module)}
        owners = {layer for layer in layers if any(p.dtype in FLOATING for p in layer.parameters())}
        keywords["units"] = as_units(owners - set(model.tied_modules.values()))
    if not groups.splits_model:
        return keywords
    with raise_on_all_ranks(job_communicator()):
        if Presharding.of(model.parameters()):
            raise InvalidInput(
                "zero.Init has given all ranks rank 0's weights, but they hold different parts of "
                "the model; build it without zero.Init"
            )
        if groups.tensor:
            declare_splits(model, groups.tensor)
        if isinstance(model, PipelineModule) and groups.pipeline:
            keywords |= {"model_group": groups.pipeline, "tied": model._tied_weights()}
    return keywords | {"group": groups.data}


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
    if given is None and config.optimizer is None:
        return None
    if given is None:
        is_part = isinstance(model, PipelineModule)
        made = _build.make_optimizer(config, model, parameters, is_part=is_part)
        if is_part and not any(_job.from_all_ranks(bool(parameters_of(made)))):
            raise InvalidInput(_build.NOTHING_TO_TRAIN)
        return made
    given = instance_of(given, model.parameters() if parameters is None else parameters)
    for group in given.param_groups:
        _drop_frozen(given, group)
    return given


def _require_same_groups(optimizer: torch.optim.Optimizer) -> None:
    """Collective. Scripts often drop the groups that are empty on their pipeline stage."""
    if len(set(counts := _job.from_all_ranks(len(optimizer.param_groups)))) > 1:
        raise InvalidInput(
            "all pipeline stages need the same parameter groups, since they share one optimizer, "
            f"but the ranks have {counts}; keep a group even where it is empty"
        )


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
    dataset: Dataset[Any],
    config: Config,
    groups: Groups,
    collate: Callable[[list[Any]], Any] | None,
    *,
    shuffle: bool,
) -> DataLoader[Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InvalidInput(
            "training_data must be a dataset with a length, to be divided among the ranks; "
            "for a stream, make a DataLoader yourself"
        )
    sampler: DistributedSampler[Any] = DistributedSampler(
        dataset, groups.data_size, groups.data_rank, shuffle
    )
    size, drop_last = config.batch(groups.data_size).micro, config["dataloader_drop_last"]
    on_gpu = _job.device().type == "cuda"
    loader = DataLoader(
        dataset, size, sampler=sampler, collate_fn=collate, drop_last=drop_last, pin_memory=on_gpu
    )
    vars(loader)["data_sampler"] = sampler
    return loader
