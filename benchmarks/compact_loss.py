"""What fewer bits do to validation loss: on the demo's model, and in a fine-tune of distilgpt2."""

import argparse
from collections.abc import Callable, Iterator
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import shardwise as sw
from benchmarks.report import Comparison, Target
from shardwise.demo.settings import CLIP_NORM, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus

BITS = [(master, state) for state in (32, 16, 8) for master in (32, 24, 16)]
SEEDS = range(3)
TUNING_STEPS, TUNING_TOKENS, TUNING_RATE = 50, 128, 1e-5


def run(_args: argparse.Namespace) -> Iterator[Comparison]:
    yield _compare("The demo's model, 3 seeds", _demo, SEEDS, 1)
    yield _compare(f"distilgpt2 after {TUNING_STEPS} steps at {TUNING_RATE}", _tuned, [0], 0.5)
    whole = {"32 and 32 bits": [_tuned(0, param_dtype=torch.bfloat16)]}
    yield Comparison("The same, with masters that start from fp32", "validation loss", whole)


def _compare(
    title: str, train: Callable[..., float], seeds: range | list[int], most: float
) -> Comparison:
    losses = {
        f"{master} and {state} bits": [
            train(seed, master_bits=master, state_bits=state) for seed in seeds
        ]
        for master, state in BITS
    }
    plain, *others = losses
    changes = {name: 100 * (mean(losses[name]) / mean(losses[plain]) - 1) for name in others}
    targets = [
        Target(f"{name}, {change:+.3f}%", abs(change), most, "%", at_most=True)
        for name, change in changes.items()
    ]
    return Comparison(title, "validation loss", losses, targets)


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _with_fp32_products(model: nn.Module) -> nn.Module:
    """Most CPUs do those far faster. Weights and gradients keep their dtype."""
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return model


def _demo(seed: int, **bits: int) -> float:
    task = Task(Settings(ranks=1, optimizer="adamw", seed=seed), Corpus.python_reference())
    model = _with_fp32_products(task.model().bfloat16())
    adamw = task.optimizer(model.parameters())
    optimizer = sw.shard(model, adamw, clip_norm=CLIP_NORM, verbose=False, **bits)
    schedule = task.schedule(optimizer)
    for step in range(task.settings.steps):
        task.training_loss(model, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return task.validation_loss(model)


def _tuned(seed: int, **bits: object) -> float:
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, TUNING_TOKENS, TUNING_TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    model = AutoModelForCausalLM.from_pretrained(name)
    model = _with_fp32_products(model if "param_dtype" in bits else model.bfloat16())
    adamw = sw.optim.AdamW(model.parameters(), lr=TUNING_RATE)
    optimizer = sw.shard(model, adamw, clip_norm=CLIP_NORM, verbose=False, **bits)
    for row in rows[:TUNING_STEPS, None]:
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model(rows[-16:], labels=rows[-16:]).loss)
