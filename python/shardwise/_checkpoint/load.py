"""`ShardedOptimizer.load`."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._checkpoint import custom, groups
from shardwise._checkpoint.encoding.attachments import has_attachment, read_bytes
from shardwise._checkpoint.encoding.object_codec import EXTRA, read_extra
from shardwise._checkpoint.migration import Migration
from shardwise._checkpoint.model import CONFIG, CurrentModel
from shardwise._distributed.transport import deferring_errors, describe_error
from shardwise._model.tensors import note_overwritten
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim._rates import tensor_rates_kept


def load(update: Update, runtime: Runtime, path: str | os.PathLike[str], strict: bool) -> Any:
    engine = runtime.engine
    folder, model, migration = Path(), core.Model([], {}, set()), None
    with deferring_errors(engine):
        folder = as_folder(path)
        runtime.before_writing()
        now = CurrentModel(runtime)
        model = now.describe(set()) if strict else now.describe_as_in(core.Checkpoint(folder))
        migration = Migration.find(update, runtime, folder)
    extra: Any = None
    conflicts: list[str] = []
    restorers: list[Callable[[], list[str]]] = []
    module_states: list[tuple[nn.Module, Any]] = []

    # The core calls these two in this order, and runs its own steps between them.
    def check(checkpoint: core.Checkpoint) -> None:
        nonlocal extra, module_states
        left_out, unfilled = checkpoint.manifest.left_out, runtime.load_guard.unfilled()
        for entry in runtime.tensors.entries:
            if entry.name in left_out and entry.tensor in unfilled:
                raise InvalidInput(
                    f"it leaves the frozen '{entry.name}' out, and the model has no values for "
                    "that; pass weights= to shard()"
                )
        for entry in now.passed_over:
            if entry.tensor in unfilled:
                raise InvalidInput(
                    f"it has no '{entry.name}', and the model has no values for that"
                )
        for member in update.members:
            prepare = custom.prepare_load if member.is_custom else groups.prepare_load
            prepare = migration.prepare_load if migration else prepare
            restorers.append(prepare(member, runtime, checkpoint))
        device, is_whole = runtime.tensors.device, core.place_of(engine).pp_size == 1
        module_states = now.read_extra_states(checkpoint, device, is_whole, strict)
        if has_attachment(checkpoint, CONFIG):
            checkpoint.verify(core.attachment_key(CONFIG))
        if has_attachment(checkpoint, EXTRA):  # A C++ program saved it.
            extra = read_bytes(checkpoint, EXTRA)
        else:
            extra = read_extra(checkpoint, device)

    def restore(_checkpoint: core.Checkpoint) -> None:
        runtime.hooks.clear()
        runtime.load_guard.disable()
        note_overwritten([entry for _, entry in runtime.trained] + now.untrained)
        for module, state in module_states:
            module.set_extra_state(state)
        with tensor_rates_kept(update.optimizer):
            for restore_optimizer in restorers:
                conflicts.extend(restore_optimizer())

    steps = partial(_error_text, check), partial(_error_text, restore)
    core.load(engine, folder, model, *steps, migration.states if migration else None)
    runtime.after_writing()
    if conflicts:
        warnings.warn(
            f"the ranks that saved '{folder}' had different values for "
            f"{', '.join(conflicts)}, and this rank takes over from several of them. It goes "
            "on with the first one's; the rank count that saved it would resume exactly",
            RuntimeWarning,
            stacklevel=3,
        )
    return extra


def _error_text(step: Callable[[core.Checkpoint], None], checkpoint: core.Checkpoint) -> str:
    folder = printable(checkpoint.folder)
    try:
        step(checkpoint)
    except Exception as error:
        text = printable(describe_error(error))
        if isinstance(error, InvalidInput) and folder in text:
            return text
        return f"the checkpoint at '{folder}' cannot be loaded: {text}"
    return ""
