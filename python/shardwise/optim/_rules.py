"""How parameter groups and per-parameter state translate to the core's built-in rules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from shardwise._base.errors import InvalidInput
from shardwise._base.native import FLOATING, core, to_core
from shardwise._base.torch_compat import is_dtensor
from shardwise._grads.gradient import GradientPlaceholder
from shardwise.optim._newton_schulz import orthogonalize

MASTER = "master"
MUON = "muon"
_ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")

AnyRule = core.Rule | core.CompressedRule


def settings_of(rule: AnyRule, groups: Iterable[Mapping[str, Any]]) -> list[dict[str, float]]:
    """The groups' settings by the rule's names. Other keys belong to schedulers and users."""
    names = rule.settings
    settings = []
    for group in groups:
        given = dict(group)
        if "betas" in group:
            betas = group["betas"]
            paired = isinstance(betas, tuple | list) and len(betas) == 2
            given["beta1"], given["beta2"] = betas if paired else (None, None)
        if group.get("corrected_weight_decay"):
            given["decay_reference_lr"] = group["max_lr_snapshot"]
        chosen = {name: given[name] for name in names if name in given}
        if rule.name == MUON:
            chosen.pop("split", None)
            chosen |= _muon_settings(group)
        settings.append({name: _number(value) for name, value in chosen.items()})
    return settings


def _muon_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """The core's settings are numbers. Bad values become ones that it refuses, on every rank."""
    coefficients = group.get("ns_coefficients")
    if not isinstance(coefficients, Sequence) or len(coefficients) != 3:
        coefficients = (None, None, None)
    settings = {f"ns_coefficients[{i}]": value for i, value in enumerate(coefficients)}
    adjust = group.get("adjust_lr_fn") or "original"
    settings["adjust_lr_fn"] = _ADJUSTMENTS.index(adjust) if adjust in _ADJUSTMENTS else -1
    flatten = group.get("flatten")
    settings["flatten"] = -1 if flatten is None else flatten if flatten in (True, False) else 2
    split = group.get("split")
    parts = split if isinstance(split, Sequence) else () if split is None else [None]
    return settings | {f"split[{i}]": rows for i, rows in enumerate(parts)}


def updater_of(rule: AnyRule) -> core.Updater:
    if rule.name == MUON:
        return core.muon_updater(orthogonalize)
    return core.built_in_updater(rule.name)


def restore_group(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """In place, since schedulers hold the group. Members and mask belong to the running program,
    and the dtype of Muon's iteration to its hardware."""
    kept = ("params", "param_names", "exp_avg_mask", "ns_fp32")
    group.update({key: value for key, value in saved.items() if key not in kept})


def _number(value: Any) -> float:
    """What is not a number becomes NaN, which the core refuses by name, on every rank."""
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def step_counts_of(state: Mapping[str, Any], group: Mapping[str, Any]) -> core.StepCounts:
    return core.StepCounts(updates_of(state), int(group.get("lookahead_step", 0)), syncs_of(state))


def updates_of(state: Mapping[str, Any]) -> int:
    if "step" in state:
        return int(state["step"])
    # torch and timm count no steps for momentum: a buffer that exists has seen its first.
    return int(any(isinstance(v, torch.Tensor) for k, v in state.items() if k != MASTER))


def syncs_of(state: Mapping[str, Any]) -> int:
    return int(state.get("lookahead_syncs", "lookahead_slow" in state))


def full_state(
    rule: AnyRule, name: str, like: torch.Tensor, state: Mapping[str, Any], counts: core.StepCounts
) -> core.TensorState:
    """A parameter's state from a plain optimizer, for the engine to adopt."""
    arrays = {}
    for key in (MASTER, *rule.state):
        if (values := state.get(key)) is None:
            continue
        if values.shape != like.shape:
            raise InvalidInput(
                f"the state '{key}' of '{name}' has shape {list(values.shape)}, "
                f"but the parameter has {list(like.shape)}"
            )
        arrays[key] = {0: to_core(values.float().contiguous())}
    return core.TensorState(counts, arrays)


def require_unsplit(parameter: torch.Tensor) -> None:
    if is_dtensor(parameter):
        raise InvalidInput("a parameter is a DTensor, so pass this optimizer to shard() first")


def check_steppable(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    if type(gradient) is GradientPlaceholder:
        raise InvalidInput("this optimizer was sharded; call step() on what shard() returned")
    require_unsplit(parameter)
    if gradient.layout != torch.strided:
        raise InvalidInput(
            "a gradient is sparse, which this optimizer cannot use; use sparse=False"
        )
    if parameter.dtype not in FLOATING or not (parameter.is_cpu or parameter.is_cuda):
        raise InvalidInput(
            f"a parameter is {parameter.dtype} on {parameter.device.type}, but only float32, "
            "bfloat16 and float16 on the CPU or CUDA can be trained"
        )
