"""Makes the engine for a model, and hooks it in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.optimizer_introspection import optimizers_in, parameters_of
from shardwise._distributed.transport import deferring_errors, raise_on_all_ranks
from shardwise._model import param_registry
from shardwise._model.aliasing import require_disjoint
from shardwise._model.loading.filling import fill
from shardwise._model.loading.matching import StoredWeights
from shardwise._model.loading.sources import Source
from shardwise._model.meta import MetaTensors
from shardwise._model.parallel.grid import Grid
from shardwise._model.parallel.pipeline import Pipeline
from shardwise._model.param_dtype import Cast
from shardwise._model.presharding.handover import Handover
from shardwise._model.stage3.units import Units
from shardwise._model.stage3.unsharding import Unsharding
from shardwise._model.tensors import ModelTensors, note_overwritten
from shardwise._runtime.buffers import Buffers, broadcast_buffers
from shardwise._runtime.masters import Masters
from shardwise._runtime.runtime import Runtime
from shardwise._runtime.step_overlap import StepOverlap
from shardwise._updates.update import Update
from shardwise.optim import _state_dict


@dataclass
class ModelSetup:
    """This is what `shard` has found out about the model, and has yet to do to it."""

    module: nn.Module
    units: Units | None
    meta: MetaTensors
    cast: Cast
    stored: StoredWeights | None
    presharded: Handover
    broadcast_buffers: bool
    verbose: bool

    @property
    def sources(self) -> dict[torch.Tensor, Source]:
        return self.presharded.sources | (self.stored.sources if self.stored else {})


def attach(
    setup: ModelSetup,
    update: Update,
    options: core.Options,
    grid: Grid,
    pipeline: Pipeline,
) -> Runtime:
    """Collective."""
    model, units, meta, cast = setup.module, setup.units, setup.meta, setup.cast
    groups, ranks, channel = update.optimizer.param_groups, grid.ranks, grid.channel()
    with raise_on_all_ranks(ranks):
        tensors = ModelTensors(model, pipeline.names)
        for number, group in enumerate(groups):
            tensors.add(tensors.members(group, number), number)
        trained = [entry for _, entry in tensors.trained()]
        sharded = [tensors.entry_of(parameter) for parameter in units.of] if units else []
        param_registry.require_unregistered([*trained, *sharded])
        for member in update.members:
            param_registry.require_not_dropped(member.optimizer)
        require_disjoint(trained, tensors.entries if units else trained)
        update.require_no_views_of([entry for entry in sharded if entry.tensor not in meta])
        converted = [p for p in cast.dtypes_before if p not in meta]
        param_registry.require_unregistered(map(tensors.entry_of, converted))
        update.require_no_views_of([tensors.entry_of(parameter) for parameter in converted])
        cast.apply(converted)
        for entry in sharded:
            if entry.tensor in meta:
                entry.become_sharded()
        part = _state_dict.loaded_part(optimizers_in(update.optimizer))
        loaded = None if part is None else _state_dict.unpack(part)
        state = update.existing_state(trained, part)
        has_state = {name for name, tensor in state.items() if tensor.counts.updates > 0}
        has_state |= loaded.trained if loaded else set()
        parameters = [e.describe(e.group, e.name in has_state) for e in tensors.entries]
        settings = update.settings(groups)
        signature = ["the state_dict of a sharded optimizer"]
        if loaded is None:
            signature = _state_signature(update.optimizer) + update.changed_options()
        signature.append(f"param_dtype={cast.dtype} for {len(converted)} weights")
        signature.append(setup.stored.signature if setup.stored else "no weights= to read")

    partition = core.Partition(
        [
            core.Unit(unit.name, unit.parent, [tensors.index_of(p) for p in unit.parameters])
            for unit in (units.all if units else ())
        ],
        pipeline.pp_size,
        pipeline.tied_weights(tensors),
        [member.first_group for member in update.members],
        grid.tp_size,
        {entry.name: entry.split.for_engine() for entry in tensors.entries if entry.split},
    )
    engine = core.Engine(
        update.updater(), parameters, settings, options, ranks, partition, signature, channel
    )
    note_overwritten(tensors.entries)
    del parameters  # They hold on to the whole weights.
    communicates = ranks.size > pipeline.pp_size
    shared_channel = channel if communicates else None
    param_registry.check_sharing(tensors.entries, shared_channel, scaled=engine.loss_scale != 1)

    with ExitStack() as on_error:
        unsharding = Unsharding(engine, tensors, units) if units else None
        if unsharding:
            on_error.push(
                partial(_undo, unsharding, [p for p in model.parameters() if p not in meta])
            )
            engine.allocate_state()
        if state:
            core.adopt_state(engine, state, keep_masters=False)
        if part is not None and loaded is not None:
            with raise_on_all_ranks(ranks), update.owners_of(engine, part):
                core.restore_local_state(engine, loaded)
        masters = Masters(engine, tensors, cast)
        masters.start(setup.sources)
        buffers = Buffers(tensors, setup.broadcast_buffers and communicates)
        runtime = Runtime(
            engine,
            tensors,
            unsharding,
            meta.awaiting_load(),
            shared_channel,
            stage_members=grid.stage_members,
            masters=masters,
            buffers=buffers,
            overlap=StepOverlap(engine, tensors) if options.overlap_step else None,
        )
        on_error.callback(runtime.close)
        # At stage 3 the model still runs once its optimizer is dropped.
        (unsharding.handles if unsharding else runtime.module_hooks).extend(cast.hook_inputs())
        _fill(setup, runtime, ranks)
        on_error.pop_all()
    return runtime


def _undo(
    unsharding: Unsharding, with_values: list[torch.Tensor], _kind: Any, error: Any, _trace: Any
) -> None:
    """Only an InvalidInput is sure to be on all ranks, which the gathering needs."""
    try:
        if with_values and isinstance(error, InvalidInput):
            unsharding.restore_weights(with_values)
    finally:
        unsharding.remove()


def _fill(setup: ModelSetup, runtime: Runtime, ranks: core.Communicator) -> None:
    unsharding = runtime.unsharding
    if setup.meta.needs_init_fn and setup.units and unsharding:
        # Within a pipeline stage, leaving a unit has told all ranks of an error.
        is_pipelined = core.place_of(runtime.engine).pp_size > 1
        with raise_on_all_ranks(ranks) if is_pipelined else nullcontext():
            _fill_by_units(setup.meta, setup.units, unsharding, runtime.engine)
        runtime.engine.broadcast_tied_weights()
        note_overwritten(broadcast_buffers(runtime.tensors, runtime.engine))
    if unsharding and setup.sources:
        unsharding.before_filling()
    with raise_on_all_ranks(ranks), setup.presharded.reading():
        if sources := setup.sources:
            fill(sources, shows_progress=bool(setup.stored) and setup.verbose and ranks.rank == 0)
            runtime.masters.read(sources)
    if unsharding and setup.sources:
        unsharding.after_filling()
    if setup.stored:
        setup.stored.finish()


def _fill_by_units(
    meta: MetaTensors, units: Units, unsharding: Unsharding, engine: core.Engine
) -> None:
    numbers = {unit.module: number for number, unit in enumerate(units.all)}

    @contextmanager
    def opened(module: nn.Module) -> Iterator[None]:
        if module not in numbers:
            yield
            return
        # Leaving the unit raises a pending error on every rank, and so on outwards.
        with unsharding.opened([numbers[module]]), deferring_errors(engine):
            yield

    meta.fill(opened)


def _state_signature(optimizer: torch.optim.Optimizer) -> list[str]:
    """Weights are copied from rank 0, but state is not: each rank must have loaded its own."""
    states = getattr(optimizer, "state", {})
    return [
        f"optimizer state for parameter {position}, at step {state.get('step', 'unknown')}"
        for position, parameter in enumerate(parameters_of(optimizer))
        if (state := states.get(parameter)) and isinstance(state, dict)
    ]
