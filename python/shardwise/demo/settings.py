"""What a demo run can vary, and what it keeps fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

CONTEXT = 64  # bytes that the model sees at once
BATCH_SIZE = 24  # sequences per step over all ranks, so every rank count trains on the same data
CLIP_NORM = 1.0
MAX_RANKS = BATCH_SIZE  # every rank needs a sequence

STAGES = (0, 1, 2, 3)
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Recipe:
    """A class in ``shardwise.optim``, with arguments that suit the demo's model."""

    rule: str
    lr: float
    weight_decay: float = 0.0
    options: Mapping[str, object] = field(default_factory=dict)
    # Few, because any two runs that round differently drift apart as training goes on.
    compared_steps: int = 5


RECIPES = {
    "lamb": Recipe("Lamb", lr=2e-2, weight_decay=0.01, options={"betas": (0.9, 0.95)}),
    "lars": Recipe("Lars", lr=5.0, weight_decay=1e-4, options={"momentum": 0.9}),
    # RAdam adapts from its sixth step on, and Lookahead first pulls back in the twelfth.
    "rangerlars": Recipe("RangerLars", 2e-2, 0.01, {"betas": (0.9, 0.95)}, compared_steps=12),
    "ralamb": Recipe("Ralamb", 1e-2, 0.01, {"betas": (0.9, 0.95)}, compared_steps=8),
    "radam": Recipe("RAdam", lr=5e-3, options={"betas": (0.9, 0.95)}, compared_steps=8),
    # Most CPUs multiply bf16 matrices far more slowly than fp32 ones.
    "muon": Recipe("Muon", 1e-2, 0.1, {"adjust_lr_fn": "match_rms_adamw", "ns_fp32": True}),
    "adamw": Recipe("AdamW", lr=3e-3, weight_decay=0.1, options={"betas": (0.9, 0.95)}),
    "adam": Recipe("Adam", lr=3e-3, options={"betas": (0.9, 0.95)}),
    "lion": Recipe("Lion", lr=5e-4, weight_decay=0.5),
    "adagrad": Recipe("Adagrad", lr=2e-2, options={"eps": 1e-6}),
    "sgd": Recipe("SGD", lr=0.3, options={"momentum": 0.9}),
}


@dataclass(frozen=True)
class Settings:
    ranks: int = 2
    optimizer: str = "lamb"
    stage: int = 2
    dtype: str = "fp32"
    steps: int = 400
    seed: int = 0
    checkpoint: Path | None = None
