"""What compressed optimizers need from PyTorch: their masks, and their state in its form."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core, to_core
from shardwise._base.options import fixed_loss_scale
from shardwise._model.tensors import ModelTensor, note_overwritten, rebind
from shardwise.optim._rules import (
    check_steppable,
    full_state,
    require_unsplit,
    settings_of,
    step_counts_of,
)

# In an optimizer's `state`: the numbers of a parameter, and those that belong to none.
_SCALARS = "scalars"

Entries = Sequence[tuple[int, ModelTensor]]


def send_masks(engine: core.Engine, entries: Entries, groups: list[dict[str, Any]]) -> None:
    for index, entry in entries:
        mask = groups[entry.group].get("exp_avg_mask")
        try:
            core.set_momentum_mask(engine, index, None if mask is None else _full_mask(mask, entry))
        except InvalidInput as error:
            engine.defer_error(str(error))


def _full_mask(mask: Any, entry: ModelTensor) -> Any:
    if not isinstance(mask, torch.Tensor) or not ((mask == 0) | (mask == 1)).all():
        raise InvalidInput(f"exp_avg_mask of group {entry.group} must be a tensor of 1s and 0s")
    if mask.shape == (entry.tensor.numel(),):
        mask = mask.reshape(entry.tensor.shape)
    try:
        whole = mask.to(entry.tensor.device, torch.float32).expand(entry.tensor.shape)
    except RuntimeError:
        raise InvalidInput(
            f"exp_avg_mask of group {entry.group} has shape {list(mask.shape)}, which does not "
            f"broadcast to the shape {list(entry.tensor.shape)} of '{entry.name}'"
        ) from None
    return to_core(whole.contiguous())


def adopt_scalars(engine: core.Engine, entries: Entries, states: dict[Any, Any]) -> None:
    scalars = dict(states.get(_SCALARS, {}))
    for _, entry in entries:
        own = states.get(entry.tensor, {}).get(_SCALARS, {})
        scalars.update({f"{key}/{entry.name}": values for key, values in own.items()})
    core.set_scalars(engine, scalars)


class SingleRankEngine:
    """An engine of one rank, without hooks. It starts from `states`, and keeps them up to date."""

    def __init__(
        self, rule: core.CompressedRule, groups: list[dict[str, Any]], states: dict[Any, Any]
    ) -> None:
        self._rule, self._groups, self._states = rule, groups, states
        members = [(number, p) for number, group in enumerate(groups) for p in group["params"]]
        for _, parameter in members:
            require_unsplit(parameter)
        self._entries = [(i, ModelTensor(f"parameter {i}", p)) for i, (_, p) in enumerate(members)]
        known, parameters = {}, []
        for (_, entry), (number, parameter) in zip(self._entries, members, strict=True):
            entry.group = number
            if state := states.get(parameter):
                counts = step_counts_of(state, groups[number])
                known[entry.name] = full_state(rule, entry.name, parameter, state, counts)
            parameters.append(entry.describe(number, has_state=entry.name in known))

        options = core.Options()
        options.threads = torch.get_num_threads()
        options.bucket_size = 2**60  # So that each array of state is one run.
        options.loss_scale = fixed_loss_scale(1)
        self._engine = core.Engine(
            core.built_in_updater(rule.name),
            parameters,
            settings_of(rule, groups),
            options,
            core.Communicator.single(),
        )
        core.adopt_state(self._engine, known, keep_masters=False)
        adopt_scalars(self._engine, self._entries, states)

    def step(self) -> None:
        engine = self._engine
        gradients = [(i, e.tensor, g) for i, e in self._entries if (g := e.tensor.grad) is not None]
        for _, parameter, gradient in gradients:
            check_steppable(parameter, gradient)
        engine.grads.discard_all(keep_zeros=False)  # Those of a step that was refused.
        for index, _, _ in gradients:
            engine.grads.unfreeze(index)
        for index, _, gradient in gradients:
            engine.grads.add(index, to_core(gradient.contiguous()), exclusive=False)
        engine.set_groups(settings_of(self._rule, self._groups))
        send_masks(engine, self._entries, self._groups)
        rebind(engine, self._entries)
        if not engine.step(1).skipped:
            note_overwritten([entry for _, entry in self._entries])
        self._show_state()
        if warning := engine.last_step.warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=5)

    def _show_state(self) -> None:
        local = core.local_state(self._engine)
        scalars: dict[str, dict[str, list[float]]] = {}
        for key, values in local.scalars.items():
            name, _, owner = key.partition("/")
            scalars.setdefault(owner, {})[name] = values
        self._states[_SCALARS] = scalars.get("", {})
        tensors = local.tensors
        for _, entry in self._entries:
            if (state := tensors.get(entry.name)) is None or state.counts.updates == 0:
                continue
            self._states[entry.tensor] = {
                "step": state.counts.updates,
                _SCALARS: scalars.get(entry.name, {}),
                **{k: runs[0].view(entry.tensor.shape) for k, runs in state.arrays.items() if runs},
            }
