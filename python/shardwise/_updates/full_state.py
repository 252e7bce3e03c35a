"""An optimizer's `state_dict` as one process of plain PyTorch would have it."""

from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.optimizer_introspection import parameters_of
from shardwise._runtime.runtime import Runtime
from shardwise._updates.update import Update
from shardwise.optim._rules import MASTER

# The masters of 16-bit weights, by parameter number. torch passes over a key that it does not know.
_MASTERS = "masters"


def gather(update: Update, runtime: Runtime) -> dict[str, Any]:
    state_dict = update.full_state_dict(runtime)
    numbers = {
        parameter: number for number, parameter in enumerate(parameters_of(update.optimizer))
    }
    outline, masters = core.state_outline(runtime.engine), {}
    for index, entry in runtime.trained:
        if MASTER not in outline[index].arrays or entry.tensor not in numbers:
            continue
        number = numbers[entry.tensor]
        master = state_dict.get("state", {}).get(number, {}).get(MASTER)
        if master is None:
            master = runtime.engine.state_reader.gather(index, MASTER).cpu()
        masters[number] = master.view(entry.whole_shape)
    return state_dict | ({_MASTERS: masters} if masters else {})


def load(update: Update, runtime: Runtime, state_dict: dict[str, Any]) -> None:
    """Takes this rank's share, without communication."""
    if "param_groups" not in state_dict and not update.is_custom:
        raise InvalidInput("this is not an optimizer's state_dict: it has no 'param_groups'")
    saved = state_dict.pop(_MASTERS, {})
    parameters = parameters_of(update.optimizer)
    outline, masters = core.state_outline(runtime.engine), {}
    for number, master in saved.items():
        fits = number in range(len(parameters)) and isinstance(master, torch.Tensor)
        entry = runtime.tensors.entry_of(parameters[number]) if fits else None
        if entry is None or master.shape != entry.whole_shape:
            raise InvalidInput(f"this state is of another model: its master {number} does not fit")
        index = runtime.tensors.index_of(entry.tensor)
        # A master without bits beyond its weight's, as before its first step, is no loss.
        if not outline[index].is_placed and (master != master.to(entry.tensor.dtype)).any():
            raise InvalidInput(
                f"this state has a master for '{entry.name}', which was frozen here from the "
                "start and so has none. Have it trainable when shard() runs"
            )
        masters[index] = to_core(entry.own_part(master).float().contiguous())
    runtime.masters.send_loaded()
    states = update.state_in(runtime, state_dict)
    update.load_state_dict(runtime, state_dict, part={})
    core.adopt_state(runtime.engine, states, keep_masters=True)
    core.adopt_masters(runtime.engine, masters)
    for member in update.members:
        if not member.is_custom:
            member.follow_engine()
