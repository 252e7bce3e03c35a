"""The types of optimizer and scheduler, and the `params` of each."""

import inspect
import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._config.keys import (
    AMOUNT,
    AMOUNTS,
    ANY,
    BETAS,
    COUNT,
    FLAG,
    REQUIRED,
    Key,
    honoured,
    no_effect,
    one_of,
    shown,
    unsupported,
    whole,
)


@dataclass(frozen=True)
class Type:
    name: str
    home: str
    """Of its class, as `module:name`. That takes torch, so it is imported only when needed."""
    keys: list[Key]
    note: str = ""
    rule: str = ""
    """The core's name for it, unless it runs as a custom optimizer."""
    wants_cpu: bool = False

    def load(self) -> Any:
        return resolve_name(self.home)


def _built_in(name: str, keys: list[Key], note: str = "") -> Type:
    return Type(name, f"shardwise.optim:{name}", keys, note, rule=name.lower())


def _schedule(name: str, keys: list[Key], note: str) -> Type:
    return Type(name, f"shardwise.deepspeed.runtime.lr_schedules:{name}", keys, note)


def _amounts(**defaults: Any) -> list[Key]:
    return [honoured(name, AMOUNT, default) for name, default in defaults.items()]


def _counts(**defaults: Any) -> list[Key]:
    return [honoured(name, COUNT, default) for name, default in defaults.items()]


def _flags(**defaults: bool) -> list[Key]:
    return [honoured(name, FLAG, default) for name, default in defaults.items()]


_BETAS = honoured("betas", BETAS, (0.9, 0.999))
_MOMENTS = [*_amounts(lr=1e-3), _BETAS, *_amounts(eps=1e-8, weight_decay=0)]
_ADAM = [
    *_MOMENTS,
    *_flags(bias_correction=True, amsgrad=False),
    honoured("torch_adam", FLAG, False, "Only makes the default of decoupled decay 0.01"),
]
_RATIO_BOUNDS = _amounts(max_coeff=10, min_coeff=0.01)
_NO_AMSGRAD = unsupported("AMSGrad with this optimizer", "amsgrad")
_COMPRESSED = [
    *_MOMENTS,
    *no_effect("the algorithm has no such option", "bias_correction", "eps_inside_sqrt"),
    *no_effect("signs travel over the job's transport", "comm_backend_name", "cuda_aware"),
    *_NO_AMSGRAD,
]
_MOMENTUM = [*_amounts(momentum=0, dampening=0, weight_decay=0), *_flags(nesterov=False)]

COMMON_OPTIMIZER_KEYS = [
    *no_effect("there is one kernel", "foreach", "fused", "set_grad_none"),
    *no_effect("only `bf16.bf16_optimizer_states` narrows the state", "fp32_optimizer_states"),
    *unsupported("clipping in the optimizer: use `gradient_clipping`", "max_grad_norm"),
]

_OPS = "shardwise.deepspeed.ops"

OPTIMIZERS = [
    Type(
        "Adam",
        f"{_OPS}.adam:FusedAdam",
        [*_ADAM, honoured("adam_w_mode", FLAG, True, "If false, L2 decay")],
        "AdamW, unless `adam_w_mode` is false.",
        "adamw",
    ),
    Type(
        "AdamW",
        f"{_OPS}.adam:FusedAdam",
        [*_ADAM, *no_effect("AdamW's decay is always decoupled", "adam_w_mode")],
        "Adam with decoupled decay.",
        "adamw",
    ),
    _built_in(
        "Adagrad",
        [
            *_amounts(lr=1e-2, eps=1e-10, weight_decay=0, lr_decay=0, initial_accumulator_value=0),
            *_NO_AMSGRAD,
        ],
        "torch's formula.",
    ),
    _built_in(
        "Lion",
        [*_amounts(lr=1e-3), _BETAS, *_amounts(weight_decay=0)],
        "With DeepSpeed's defaults, which are not the paper's.",
    ),
    Type(
        "Lamb",
        f"{_OPS}.lamb:FusedLamb",
        [
            *_MOMENTS,
            *_RATIO_BOUNDS,
            *_flags(bias_correction=True, eps_inside_sqrt=False),
            *_NO_AMSGRAD,
        ],
        "FusedLamb's formula, not that of `shardwise.optim.Lamb`.",
        "clampedlamb",
    ),
    Type(
        "Muon",
        "shardwise.deepspeed._muon:Muon",
        [
            honoured("lr", AMOUNT, note="For both halves"),
            honoured("muon_lr", AMOUNT, note="By default `lr`, or 0.02"),
            honoured("adam_lr", AMOUNT, note="By default `lr`, or 0.0003"),
            honoured("betas", BETAS, (0.9, 0.95)),
            *_amounts(momentum=0.95, eps=1e-10, weight_decay=0),
            *no_effect("both methods are one polynomial", "ns_method"),
            *no_effect("there is one AdamW", "torch_adam"),
            *unsupported("L2 decay beside Muon", "adam_w_mode", is_on=lambda value: not value),
            *unsupported("orthogonalising each head", "per_head_muon"),
        ],
        "Muon for matrices, unless their name has `embed` or `lm_head`, and AdamW for the rest.",
        "muon",
    ),
    _built_in("OneBitAdam", [*_COMPRESSED, *_counts(freeze_step=100_000)]),
    _built_in(
        "ZeroOneAdam",
        [
            *_COMPRESSED,
            *_counts(var_freeze_step=100_000, var_update_scaler=16),
            *_counts(local_step_scaler=32_678, local_step_clipper=16),
        ],
    ),
    _built_in(
        "OneBitLamb",
        [
            *_COMPRESSED,
            *_counts(freeze_step=100_000),
            *_RATIO_BOUNDS,
            *_amounts(coeff_beta=0.9, factor_max=4, factor_min=0.5, factor_threshold=0.1),
        ],
    ),
    _built_in("SGD", [*_amounts(lr=1e-3), *_MOMENTUM, *_flags(maximize=False)]),
    _built_in(
        "Lars",
        [
            *_amounts(lr=1),
            *_MOMENTUM,
            *_amounts(trust_coeff=1e-3, eps=1e-8),
            *_flags(trust_clip=False, always_adapt=False),
        ],
    ),
    _built_in("RAdam", [*_MOMENTS, *_flags(decoupled_weight_decay=False, maximize=False)]),
    _built_in("Ralamb", _MOMENTS),
    Type(
        "RangerLars",
        "shardwise.optim:RangerLars",
        [*_MOMENTS, *_amounts(alpha=0.5), *_counts(k=6)],
        rule="lookahead+ralamb",
    ),
]

_START = honoured("last_batch_iteration", whole(-1), -1, "Updates made so far, less one")
_WARMUP = [
    honoured("warmup_num_steps", whole(0), 1000, "Below 2 it counts as 2"),
    honoured("warmup_type", one_of("log", "linear"), "log"),
    _START,
]
_LOW_RATE = honoured("warmup_min_lr", AMOUNTS, 0)
_TOTAL = honoured("total_num_steps", COUNT, REQUIRED)

SCHEDULERS = [
    _schedule(
        "WarmupLR",
        [
            _LOW_RATE,
            honoured("warmup_max_lr", AMOUNTS, note="By default the optimizer's rate"),
            *_WARMUP,
        ],
        "Rises, then stays.",
    ),
    _schedule(
        "WarmupDecayLR",
        [
            _TOTAL,
            _LOW_RATE,
            honoured("warmup_max_lr", AMOUNTS, 1e-3, "Whatever the optimizer's rate"),
            *_WARMUP,
        ],
        "Rises, then falls in a straight line.",
    ),
    _schedule(
        "WarmupCosineLR",
        [_TOTAL, *_amounts(warmup_min_ratio=0, cos_min_ratio=1e-4), *_WARMUP],
        "Rises to the optimizer's rate, then falls along a cosine.",
    ),
    _schedule(
        "LRRangeTest",
        [
            honoured("lr_range_test_min_lr", AMOUNTS, 1e-3),
            *_counts(lr_range_test_step_size=2000),
            *_amounts(lr_range_test_step_rate=1),
            *_flags(lr_range_test_staircase=False),
            _START,
        ],
        "Rises without end.",
    ),
    _schedule(
        "OneCycle",
        [
            honoured("cycle_min_lr", AMOUNTS, REQUIRED),
            honoured("cycle_max_lr", AMOUNTS, REQUIRED),
            *_counts(cycle_first_step_size=2000),
            honoured("cycle_second_step_size", whole(0), note="By default the first"),
            honoured("cycle_first_stair_count", whole(0), 0),
            honoured("cycle_second_stair_count", whole(0), note="By default the first"),
            *_amounts(decay_step_size=0, decay_lr_rate=0, decay_mom_rate=0),
            honoured("cycle_momentum", FLAG, True, "Moves the first of `betas`, if there are any"),
            honoured("cycle_min_mom", AMOUNTS, 0.8),
            honoured("cycle_max_mom", AMOUNTS, 0.9),
            _START,
        ],
        "Rises, falls, then decays, while momentum does the opposite.",
    ),
]

TORCH_OPTIMIZERS = ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop")
TORCH_SCHEDULERS = (
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "StepLR",
)


def optimizer_type(name: str) -> Type:
    """A prefix that names one of DeepSpeed's kernels changes no maths."""
    prefix = re.match("(deepspeed)?(cpu|fused)?", _plain(name))
    assert prefix is not None
    bare = _plain(name)[prefix.end() :]
    found = _find("optimizer", name, bare, OPTIMIZERS, "torch.optim", TORCH_OPTIMIZERS)
    own = {key.name for key in COMMON_OPTIMIZER_KEYS}
    keys = [key for key in found.keys if key.name not in own] + COMMON_OPTIMIZER_KEYS
    return replace(found, keys=keys, wants_cpu=prefix[2] == "cpu")


def scheduler_type(name: str) -> Type:
    home = "torch.optim.lr_scheduler"
    return _find("scheduler", name, _plain(name), SCHEDULERS, home, TORCH_SCHEDULERS)


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name).lower()


def _find(
    section: str, name: str, bare: str, ours: list[Type], module: str, torchs: tuple[str, ...]
) -> Type:
    known = {candidate.name.lower(): candidate for candidate in ours}
    if bare in known:
        return known[bare]
    names = {name.lower(): name for name in (*(candidate.name for candidate in ours), *torchs)}
    if bare in names:
        home = f"{module}:{names[bare]}"
        return Type(names[bare], home, _keys_of(resolve_name(home)), f"`{module}.{names[bare]}`.")
    (nearest,) = get_close_matches(bare[:80], names, n=1, cutoff=0)
    raise InvalidInput(
        f"{section}.type {shown(name)} is unknown; the nearest is '{names[nearest]}'. "
        f"For any other, pass your own {section} to initialize()"
    )


def _keys_of(kind: type) -> list[Key]:
    """The class checks the values itself, but would take any text, "false" too, for true."""
    _subject, *options = inspect.signature(kind).parameters.values()
    defaults = {p.name: REQUIRED if p.default is p.empty else p.default for p in options}
    return [honoured(name, FLAG if isinstance(d, bool) else ANY, d) for name, d in defaults.items()]
