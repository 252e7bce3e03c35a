"""`ShardedOptimizer.save`."""

import os
from pathlib import Path
from typing import Any

from shardwise._attachment import Attachment
from shardwise._checkpoint import groups, hosted
from shardwise._checkpoint.attachments import Attachments
from shardwise._checkpoint.codec import Encoder
from shardwise._checkpoint.model import ModelNow
from shardwise._files import as_folder
from shardwise._hosted.update import HostedUpdate
from shardwise._native import core
from shardwise._text import printable
from shardwise._transport import fault_text
from shardwise._update import Update

EXTRA = "extra"


def save(update: Update, attachment: Attachment, path: str | os.PathLike[str], extra: Any) -> None:
    engine = attachment.engine
    folder, model, attachments = Path(), core.Model([], {}), Attachments()
    try:
        folder = as_folder(path)
        attachment.follow_weights()
        now = ModelNow(attachment)
        model = now.describe()
        attach = hosted.attach if isinstance(update, HostedUpdate) else groups.attach
        attach(update.optimizer, attachment, attachments)
        place = core.place_of(engine)
        if place.rank == 0:
            now.attach(attachments, place.stage)
        if place.is_first:
            attachments.add_document(EXTRA, Encoder(attachments, EXTRA).encode(extra, EXTRA))
    except Exception as error:
        engine.refuse_next_call(printable(fault_text(error)))
    core.save(engine, folder, model, attachments.arrays)
