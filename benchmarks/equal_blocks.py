"""The peak memory of training a model of many equal blocks, at stages 2 and 3 and under FSDP2."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.machine import confine_to_one_core, peak_resident_bytes, reset_peak
from benchmarks.report import Comparison, Target
from benchmarks.trainers import TRAINERS, Job, Trainer
from shardwise._distributed.launch import run_on_ranks

STAGE_2, STAGE_3, FSDP2 = CONTENDERS = ("shardwise", "shardwise-3", "fsdp2")
MODELS = {"83 MiB": {"n_embd": 384, "n_layer": 12}, "434 MiB": {"n_embd": 768, "n_layer": 16}}
TOKENS, STEPS = 64, 4


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    for size, shape in MODELS.items():
        for ranks in (2, 4):
            peaks = {
                name: [max(run_on_ranks(partial(_peak, TRAINERS[name], shape), ranks))]
                for name in CONTENDERS
            }
            yield Comparison(
                f"Peak resident memory above the idle process, set-up included: a GPT of {size}, "
                f"fp32, AdamW, {ranks} ranks",
                "MiB",
                peaks,
                [
                    Target(
                        f"Stage 3 against {name}", peaks[STAGE_3][0] / peaks[name][0], 1, "x", True
                    )
                    for name in (STAGE_2, FSDP2)
                ],
            )


def _peak(trainer: Trainer, shape: dict[str, int]) -> float:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    trainer.load()
    confine_to_one_core(dist.get_rank())
    idle = reset_peak()
    config = GPT2Config(vocab_size=1024, n_positions=TOKENS, use_cache=False, **shape)
    step = trainer.wrap(GPT2LMHeadModel(config), Job())
    for _ in range(STEPS):
        step(torch.randint(config.vocab_size, (1, TOKENS)))
    return (peak_resident_bytes() - idle) / 2**20
