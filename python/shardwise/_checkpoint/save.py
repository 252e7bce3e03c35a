"""`ShardedOptimizer.save`."""

import os
from pathlib import Path
from typing import Any

from shardwise._base.files import as_folder
from shardwise._base.native import core
from shardwise._checkpoint import custom, groups
from shardwise._checkpoint.background import Background, SaveHandle
from shardwise._checkpoint.encoding.attachments import Attachments
from shardwise._checkpoint.encoding.object_codec import attach_extra
from shardwise._checkpoint.model import CurrentModel
from shardwise._distributed.transport import deferring_errors
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update


def save(
    update: Update,
    runtime: Runtime,
    path: str | os.PathLike[str],
    extra: Any,
    frozen: bool,
    background: Background | None,
) -> SaveHandle | None:
    engine = runtime.engine
    folder, model, attachments = Path(), core.Model([], {}, set()), Attachments()
    with deferring_errors(engine):
        folder = as_folder(path)
        runtime.follow_weights()
        now = CurrentModel(runtime)
        model = now.describe(set() if frozen else _never_trained(runtime))
        for member in update.members:
            (custom if member.is_custom else groups).attach(member, runtime, attachments)
        place = core.place_of(engine)
        if place.rank == 0:
            now.attach(attachments, place.pp_stage)
        if place.is_first:
            attach_extra(extra, attachments)
    if background:
        return background.save(engine, folder, model, attachments.arrays)
    core.save(engine, folder, model, attachments.arrays)
    return None


def _never_trained(runtime: Runtime) -> set[str]:
    outline = core.state_outline(runtime.engine)
    return {
        entry.name
        for index, entry in runtime.tensors.parameters()
        if not entry.tensor.requires_grad and not outline[index].is_placed
    }
