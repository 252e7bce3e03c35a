"""`ShardedOptimizer.load`."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._checkpoint.custom import CustomLoad
from shardwise._checkpoint.encoding.attachments import has_attachment, read_bytes, read_document
from shardwise._checkpoint.encoding.codec import Decoder
from shardwise._checkpoint.groups import GroupsLoad
from shardwise._checkpoint.model import CONFIG, ModelNow
from shardwise._checkpoint.save import EXTRA
from shardwise._distributed.transport import describe_error
from shardwise._model.tensors import note_overwritten
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim._rates import tensor_rates_kept


def load(update: Update, runtime: Runtime, path: str | os.PathLike[str]) -> Any:
    engine = runtime.engine
    folder, model, steps = Path(), core.Model([], {}), _Load(update, runtime)
    try:
        folder = as_folder(path)
        model = steps.describe_model()
    except Exception as error:
        engine.defer_error(printable(describe_error(error)))
    core.load(
        engine,
        folder,
        model,
        partial(_error_text, steps.check),
        partial(_error_text, steps.restore),
    )
    if steps.conflicts:
        warnings.warn(
            f"the ranks that saved '{folder}' had different values for "
            f"{', '.join(steps.conflicts)}, and this rank takes over from several of them. It goes "
            "on with the first one's; the rank count that saved it would resume exactly",
            RuntimeWarning,
            stacklevel=3,
        )
    return steps.extra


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


class _Load:
    """Python's steps of a load, in their order. The core runs its own between them."""

    def __init__(self, update: Update, runtime: Runtime) -> None:
        self._update = update
        self._runtime = runtime
        self.extra: Any = None
        self.conflicts: list[str] = []

    def describe_model(self) -> core.Model:
        self._runtime.before_writing()
        self._model = ModelNow(self._runtime)
        return self._model.describe()

    def check(self, checkpoint: core.Checkpoint) -> None:
        optimizer, runtime = self._update.optimizer, self._runtime
        entries = runtime.tensors.entries
        device = entries[0].tensor.device if entries else torch.device("cpu")
        self._optimizer = (
            CustomLoad(optimizer, runtime, checkpoint)
            if self._update.is_custom
            else GroupsLoad(optimizer, checkpoint, device)
        )
        is_whole = core.place_of(runtime.engine).pp_size == 1
        self._module_states = self._model.read_extra_states(checkpoint, device, is_whole)
        if has_attachment(checkpoint, CONFIG):
            checkpoint.verify(core.attachment_key(CONFIG))
        if has_attachment(checkpoint, EXTRA):  # From a C++ program.
            self.extra = read_bytes(checkpoint, EXTRA)
        else:
            self.extra = Decoder(checkpoint, device).decode(read_document(checkpoint, EXTRA))

    def restore(self, _checkpoint: core.Checkpoint) -> None:
        self._runtime.hooks.clear()
        self._runtime.load_guard.lift()
        note_overwritten([entry for _, entry in self._runtime.trained] + self._model.untrained)
        for module, state in self._module_states:
            module.set_extra_state(state)
        with tensor_rates_kept(self._update.optimizer):
            self.conflicts = self._optimizer.restore()
