"""`shard`: from a model and an optimizer to a ShardedOptimizer."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.setup import ModelSetup, attach
from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.native import FLOATING, core
from shardwise._base.options import make_options, make_timeout, require_one_of
from shardwise._distributed.transport import device_of, is_launched, raise_on_all_ranks
from shardwise._model.loading.matching import StoredWeights
from shardwise._model.meta import InitFn, MetaTensors
from shardwise._model.parallel.grid import Grid, connect_grid
from shardwise._model.parallel.pipeline import Pipeline, Tied
from shardwise._model.param_dtype import Cast
from shardwise._model.presharding.handover import Handover
from shardwise._model.stage3.units import BlockClasses, Units
from shardwise._model.stage3.unsharding import abandoned_in
from shardwise._model.tensors import as_one_module
from shardwise._probe.probe import Needs
from shardwise._runtime.step_overlap import obstacle_in
from shardwise._updates.choice import choose_update
from shardwise._updates.fused import CompressedUpdate, NoUpdate
from shardwise._updates.optimizer_list import OptimizerList
from shardwise._updates.update import Update
from shardwise.optim._muon import Muon

OptimizerFactory = Callable[[Any], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]]


def shard(
    model: nn.Module | Sequence[nn.Module],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | OptimizerFactory | None,
    *,
    # Sharding
    stage: int = 2,
    shard_group_size: int | None = None,
    units: BlockClasses | None = None,
    reshard_after: Literal["forward", "backward", "step"] | None = None,
    needs: Needs | None = None,
    # The step
    clip_norm: float | None = None,
    max_skipped_steps: int = 50,
    broadcast_buffers: bool = False,
    # Precision
    param_dtype: torch.dtype | None = None,
    loss_scale: Literal["dynamic"] | DynamicLossScale | float | None = None,
    state_bits: int = 32,
    master_bits: int = 32,
    # Offload
    offload: Literal["cpu", "disk"] | None = None,
    offload_weights: Literal["cpu", "disk"] | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    # Filling the model
    weights: str | os.PathLike[str] | None = None,
    init_fn: InitFn | None = None,
    # Model parallelism
    group: "dist.ProcessGroup | DeviceMesh | None" = None,
    model_group: "dist.ProcessGroup | DeviceMesh | None" = None,
    tied: Tied | None = None,
    # Communication
    overlap_step: bool | Literal["auto"] = False,
    bucket_size: int | None = None,
    reduce: Literal["auto", "ordered", "native"] = "auto",
    exchange_bits: Literal[32, 16, 8] = 32,
    shared_memory: bool = True,
    timeout: float | timedelta = 1800,
    # The process
    threads: int | None = None,
    verbose: bool = True,
) -> ShardedOptimizer:
    """Shards an optimizer over the data-parallel ranks, in place of DDP. Every rank must call it.

    Under `torchrun` this joins the default process group, or starts one on Gloo and, for a model
    on GPUs, NCCL. Under plain `python` there is one rank. Rank 0's weights and buffers are copied
    to all ranks once. Convert and move the model first, and do not wrap it in DDP or FSDP.

    Parameters are known by their names in `model.named_parameters()`, with `0.`, `1.` and so on in
    front for a list of modules. One that is in the optimizer but not in the model is named
    `group<g>.<position>`. One that is in the model but not in the optimizer is left alone.

    Args:
        model: A module, or a list of them.
        optimizer: Any `torch.optim.Optimizer`, or a function that makes one from a list of
            parameters. State that it already has is kept, and must be the same on every rank.
            A list of optimizers over disjoint parameters acts as one, with their groups in order.
            With `None`, stage 3 shards a model that is not trained, such as a reference model.

    Args: Sharding
        stage: The ZeRO stage. 0 shards nothing, 1 and 2 the optimizer's state and the gradients,
            and 3 the weights too. Only under `ShardedOptimizer.no_sync` does 1 differ from 2.
        shard_group_size: How many consecutive ranks share one copy of the state, as in hybrid
            sharding. By default all do. For a compressed optimizer, which compresses between
            such groups, the default is the ranks of one node.
        units: At stage 3, the module classes whose weights are gathered together. By default
            these are a Transformers model's own block classes, or else the children of module
            lists.
        reshard_after: At stage 3, when a unit's full weights are freed. `"backward"` saves the
            backward pass its all-gathers, and `"step"` gathers once for all micro-batches. With
            either, a rank needs memory for all weights at once. The default is `"forward"`, and
            in a pipeline `"step"`.
        needs: What an optimizer that is not built in must see in its step. `"tensor"` gives each
            whole tensor to one owning rank, and `"element"` runs in the same way. `"all"` gives
            every tensor to every rank, which is always right but shards no state. By default a
            probe decides, by stepping copies of the optimizer on small tensors.

    Args: The step
        clip_norm: The limit on the global norm of the mean gradient. It does what
            `clip_grad_norm_` does, inside the step, and across the stages of a pipeline too.
        max_skipped_steps: This many steps in a row with a non-finite gradient raise
            `NonFiniteError`.
        broadcast_buffers: Whether every step ends by copying rank 0's buffers, such as batch-norm
            statistics, to all ranks.

    Args: Precision
        param_dtype: The dtype to compute in. The model's parameters are converted in place, and
            so are the floating-point tensors that it is called with. The weights that it came with
            become the fp32 masters. Buffers and batch-norm layers stay as they are.
        loss_scale: `"dynamic"`, a `DynamicLossScale` or a fixed number. It replaces `GradScaler`,
            and is applied by `opt.scale(loss).backward()`. By default it is dynamic if one of the
            optimizer's weights is fp16, and off otherwise.
        state_bits: 32, 16 or 8 bits for each moment of a built-in uncompressed rule. Fewer than 32
            change the maths: each step rounds the moments, up or down at random.
        master_bits: 32, 24 or 16 bits for each master weight, of which 16 are the bf16 weight
            itself. Fewer than 32 change the maths in the same way, and need such a rule.

    Args: Offload
        offload: `"cpu"` keeps the fp32 master weights and the optimizer's state in CPU memory, and
            `"disk"` keeps them in scratch files.
        offload_weights: At stage 3, where this rank's shards of the weights are kept, trained or
            frozen: `"cpu"` or `"disk"`. By default they go where `offload` says.
        offload_dir: The folder for the files of whatever is on `"disk"`.

    Args: Filling the model
        weights: A safetensors file, or the folder of a Hugging Face model, that fills the model.
            At stage 3 a rank reads only its shards, so build the model on the meta device.
        init_fn: Fills a model that was built on the meta device. It is called on every module, as
            by `model.apply`, or beside `weights` on those with a tensor that the files lack.
            Without either, such a model must be filled by `ShardedOptimizer.load`.

    Args: Model parallelism
        group: The data-parallel ranks, as a process group or a mesh of one dimension. By default
            it is all ranks that hold this stage of the pipeline, which without `model_group` is
            all ranks. Ranks outside it are never waited for. A model with DTensors must pass it,
            and then all ranks of the job train that model together.
        model_group: In a pipeline, the process group of this rank and the ranks that hold the
            model's other pipeline stages.
        tied: In a pipeline, this stage's copies of the weights that it shares with other stages:
            a dict whose keys the stages agree on, or a list whose positions they agree on.

    Args: Communication
        overlap_step: Whether `step` may return while the new weights are still on their way. Each
            weight's first use then waits for it. With `True`, a custom optimizer also starts while
            its later gradients arrive. It is not for a compressed optimizer, and stage 3 has no
            need of it. `"auto"` turns it on where it is safe and gains time.
        bucket_size: Elements per message. By default it is 4,194,304, or 32,768 per rank if that
            is more. On GPUs it grows to a 32nd of the model, and at stage 3 to a whole unit. It
            changes speed and memory, never the result.
        reduce: How gradients are summed. `"ordered"` adds them in the order of the micro-batches,
            which gives the same bits on any number of ranks. `"native"` uses the backend's
            reduce-scatter, which can send less between nodes. `"auto"` is ordered unless there
            are several nodes, and one of them has several ranks.
        exchange_bits: Bits per element in which shard groups exchange their gradients, once per
            step. At stage 0 every rank is such a group. Fewer than 32 change the maths: 16 rounds
            to bf16, and 8 to integers with a scale per block and error feedback. For a compressed
            optimizer, this applies to the steps that it does not compress.
        shared_memory: Whether the ranks of one node exchange CPU tensors through shared memory.
        timeout: How long to wait for other ranks, in seconds or as a `timedelta`.

    Args: The process
        threads: CPU threads for the step. By default it is this rank's share of the cores, or
            without a launcher `torch.get_num_threads()`.
        verbose: Whether rank 0 prints the plan, `ShardedOptimizer.describe`, and its progress
            through `weights` to stderr.

    Returns:
        The optimizer to use from now on, in place of `optimizer`. The model is used as before.

    Raises:
        InvalidInput: An argument is bad, the optimizer cannot be sharded, or the ranks differ in
            their models or settings. All ranks raise it.
        CommunicationError: A rank did not arrive within `timeout`.

    Examples:
        >>> import torch
        >>> import shardwise as sw
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
        >>> opt = sw.shard(model, adamw, stage=2, clip_norm=1.0, verbose=False)
        >>> for batch in torch.randn(3, 8, 4):  # Each rank reads its own share of the data.
        ...     model(batch).square().mean().backward()
        ...     opt.step()
        ...     opt.zero_grad()
        >>> opt.last_step.skipped
        False
    """
    patience = make_timeout(timeout)
    presharded = Handover(model, stays_sharded=lambda p: stage == 3 and p.dtype in FLOATING)
    grid = connect_grid(model, group, model_group, patience)
    grid.ranks.require_agreement(
        [f"shared_memory={bool(shared_memory)}", f"broadcast_buffers={bool(broadcast_buffers)}"]
    )
    if shared_memory:
        grid = grid.with_shared_memory(patience)
    ranks = grid.ranks
    with raise_on_all_ranks(ranks):
        if threads is None and not is_launched():
            threads = torch.get_num_threads()
        if reshard_after is None:
            reshard_after = "step" if stage == 3 and grid.pp_size > 1 else "forward"
        bits = {
            "state_bits": state_bits,
            "master_bits": master_bits,
            "exchange_bits": exchange_bits,
        }
        options = make_options(
            stage=stage,
            clip_norm=clip_norm,
            loss_scale=loss_scale,
            offload=offload,
            offload_weights=offload_weights,
            offload_dir=offload_dir,
            reduce=reduce,
            reshard_after=reshard_after,
            shard_group_size=shard_group_size,
            bucket_size=bucket_size,
            threads=threads,
            max_skipped_steps=max_skipped_steps,
            **bits,
        )
        module = as_one_module(model)
        if units is not None and stage != 3:
            raise InvalidInput(f"units are for stage 3, but stage is {stage}")
        if optimizer is None:
            _require_no_training(
                stage,
                clip_norm=clip_norm,
                loss_scale=loss_scale,
                needs=needs,
                **{name: None if value == 32 else value for name, value in bits.items()},
            )
            if offload and offload_weights not in (None, offload):
                raise InvalidInput(
                    f"offload={offload!r} would move nothing: there is no optimizer, and "
                    f"offload_weights is {offload_weights!r}. Pass only one of them"
                )
        if weights is not None and model_group is not None:
            raise InvalidInput(
                "weights cannot fill a pipeline; load each stage's part before shard()"
            )
        stored = None if weights is None else StoredWeights(module, weights)
        blocks = Units(module, units) if stage == 3 else None
        meta = MetaTensors(module, init_fn)
        parts = [module] if module is model else list(module.children())
        converter = Cast(module, parts, param_dtype)
        abandoned = abandoned_in(module)
    for unsharding in abandoned:
        unsharding.restore_weights()
        unsharding.remove()

    with presharded.undone_on_error(), converter.undone_on_error(), meta.undone_on_error():
        with raise_on_all_ranks(ranks):
            converter.apply(
                [parameter for parameter in converter.dtypes_before if parameter in meta]
            )
            meta.fill_what_no_file_holds(stored.sources if stored else None)
            if stored:
                stored.require_complete(module, has_init_fn=init_fn is not None)
            meta.include(presharded.sources)
            converter.apply([p for p in converter.dtypes_before if p in presharded.sources])
            # Where it can, an optimizer that is yet to be made sees the values that it will train.
            is_filled_first = blocks is None and stored is None
            if is_filled_first:
                meta.allocate(blocks)
                meta.fill()
            if optimizer is None:
                update: Update = NoUpdate()
            else:
                if getattr(optimizer, "func", optimizer) is Muon:  # It sorts a model's parameters.
                    optimizer = cast(OptimizerFactory, optimizer)(module)
                instance = instance_of(optimizer, module.parameters())
                meta.require_no_state(instance)
                update = choose_update(instance, needs)
            if _wants_overlap(overlap_step, options, module, grid):
                options.overlap_step = _can_overlap(update, module, must=overlap_step != "auto")
            if grid.is_sharded(options):
                # No trial can show that a late step will not read a gradient unseen.
                update.prepare_owners(options.overlap_step and overlap_step != "auto")
            if not is_filled_first:
                meta.allocate(blocks)
                if blocks is None:
                    meta.fill()
        pipeline = Pipeline(ranks, grid.pp_size, module, tied)
        setup = ModelSetup(
            module, blocks, meta, converter, stored, presharded, bool(broadcast_buffers), verbose
        )
        runtime = attach(setup, update, options, grid, pipeline)
    converter.originals.clear()
    sharded = ShardedOptimizer(update, runtime, patience)
    if verbose and ranks.rank == 0:
        print(sharded.describe(), file=sys.stderr, flush=True)
    return sharded


def _require_no_training(stage: int, **options: object) -> None:
    if stage != 3:
        raise InvalidInput(f"without an optimizer, only stage 3 shards anything; stage is {stage}")
    for name, value in options.items():
        if value is not None:
            raise InvalidInput(f"{name} is for an optimizer, but there is none")


def _wants_overlap(wanted: object, options: core.Options, model: nn.Module, grid: Grid) -> bool:
    require_one_of("overlap_step", wanted, (True, False, "auto"))
    if options.stage == 3 or wanted != "auto":
        return options.stage < 3 and bool(wanted)
    gathers = grid.is_sharded(options)
    if device_of(model).type == "cuda":
        return gathers or options.offload == core.Offload.cpu
    # Over shared memory, the cores that would compute are the ones that copy.
    return gathers and not grid.ranks.name.endswith("and shared memory")


def _can_overlap(update: Update, model: nn.Module, *, must: bool) -> bool:
    obstacle = obstacle_in(model)
    if isinstance(update, CompressedUpdate):
        obstacle = "it needs an optimizer that does not compress"
    if obstacle and must:
        raise InvalidInput(f"overlap_step cannot be used here: {obstacle}; leave it off")
    return not obstacle


def instance_of(optimizer: object, parameters: Iterable[Any]) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer) and callable(optimizer):
        optimizer = optimizer(list(parameters))
    if isinstance(optimizer, list | tuple) and optimizer:
        for item in optimizer:
            if not isinstance(item, torch.optim.Optimizer):
                raise InvalidInput(f"a list of optimizers cannot hold a {type(item).__name__}")
        members = [instance_of(item, ()) for item in optimizer]
        return OptimizerList(members) if len(members) > 1 else members[0]
    if isinstance(optimizer, ShardedOptimizer):
        raise InvalidInput("this optimizer is already sharded")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidInput(
            "optimizer must be a torch.optim.Optimizer, a list of them, or a function that makes "
            f"one from parameters, not {type(optimizer).__name__}"
        )
    return optimizer
