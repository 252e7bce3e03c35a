"""`ShardedOptimizer.save`."""

import os
from pathlib import Path
from typing import Any

from shardwise._runtime.runtime import Attachment
from shardwise._checkpoint import custom
from shardwise._checkpoint import groups
from shardwise._checkpoint.encoding.attachments import Attachments
from shardwise._checkpoint.encoding.codec import Encoder
from shardwise._checkpoint.model import ModelNow
from shardwise._base.files import as_folder
from shardwise._updates.custom import HostedUpdate
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._distributed.transport import fault_text
from shardwise._updates.update import Update

EXTRA = "extra"


def save(update: Update, attachment: Attachment, path: str | os.PathLike[str], extra: Any) -> None:
    engine = attachment.engine
    folder, model, attachments = Path(), core.Model([], {}), Attachments()
    try:
        folder = as_folder(path)
        attachment.follow_weights()
        now = ModelNow(attachment)
        model = now.describe()
        attach = custom.attach if isinstance(update, HostedUpdate) else groups.attach
        attach(update.optimizer, attachment, attachments)
        place = core.place_of(engine)
        if place.rank == 0:
            now.attach(attachments, place.stage)
        if place.is_first:
            attachments.add_document(EXTRA, Encoder(attachments, EXTRA).encode(extra, EXTRA))
    except Exception as error:
        engine.refuse_next_call(printable(fault_text(error)))
    core.save(engine, folder, model, attachments.arrays)
