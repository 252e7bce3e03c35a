"""A transformer's whole training step, beside plain PyTorch with its fused AdamW."""

import argparse
import gc
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from benchmarks.gpu.nccl import take_gpu
from benchmarks.report import Comparison
from benchmarks.timing import milliseconds
from benchmarks.trainers import ADAMW, CLIP_NORM
from shardwise._distributed.launch import run_on_ranks

VOCABULARY = 8192
CONTEXT = 1024
HEAD_WIDTH = 64
RANKS = 2
WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second.
# Of the fall in loss. Computing in bf16 explains a few per cent.
LOSS_TOLERANCE = 0.2


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss."""
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float()
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@dataclass(frozen=True)
class Contender:
    """All compute in bf16 and keep fp32 weights: under autocast, or as shardwise's masters."""

    sharded: bool = True
    autocast: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    milliseconds: list[float]
    peak_mib: float
    losses: list[float]


PLAIN = Contender(sharded=False, autocast=True)
STAGES = {f"shardwise, stage {n}": Contender(options={"stage": n}) for n in range(4)}


def compare_stages(args: argparse.Namespace) -> Iterator[Comparison]:
    contenders = {"PyTorch, autocast": PLAIN, "shardwise, autocast": Contender(autocast=True)}
    yield from _tables("one rank", args, _measure_all(contenders | STAGES, args))


def compare_offload(args: argparse.Namespace) -> Iterator[Comparison]:
    contenders = {"PyTorch, autocast": PLAIN} | _offloaded(offload="cpu")
    overlapping = Contender(options={"offload": "cpu", "overlap_step": True})
    contenders["shardwise, stage 2, overlap_step"] = overlapping
    yield from _tables("one rank, with state in host memory", args, _measure_all(contenders, args))


def compare_disk(args: argparse.Namespace) -> Iterator[Comparison]:
    args = _shallower(args)
    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(prefix="offload-", dir=".") as folder:
        contenders = {"PyTorch, autocast": PLAIN} | _offloaded(offload="disk", offload_dir=folder)
        measured = _measure_all(contenders, args)
    yield from _tables("one rank, with state on disk", args, measured)


def compare_on_ranks(args: argparse.Namespace) -> Iterator[Comparison]:
    where = "over NCCL"
    if args.device == "cpu":
        where = "on the CPU"
    elif torch.cuda.device_count() < RANKS:
        where = "that share one GPU, over NCCL's sockets, which is far slower than two GPUs"
        args = _shallower(args)
    measured = run_on_ranks(partial(_measure_on_rank, args), RANKS)[0]
    yield from _tables(f"the first of {RANKS} ranks {where}", args, measured)


def _offloaded(**options: Any) -> dict[str, Contender]:
    return {f"shardwise, stage {n}": Contender(options={"stage": n, **options}) for n in (2, 3)}


def _shallower(args: argparse.Namespace) -> argparse.Namespace:
    """For where bytes move slowly."""
    return argparse.Namespace(**vars(args) | {"depth": math.ceil(args.depth / 6)})


def _measure_on_rank(args: argparse.Namespace) -> dict[str, Measurement]:
    if args.device == "cuda":
        take_gpu(dist.get_rank(), RANKS)
    return _measure_all({"DDP, autocast": PLAIN} | STAGES, args)


def _measure_all(
    contenders: Mapping[str, Contender], args: argparse.Namespace
) -> dict[str, Measurement]:
    """One after the other, since a peak must not count the others' memory."""
    measured = {}
    for name, contender in contenders.items():
        gc.collect()
        with ExitStack() as cleanup:
            measured[name] = _measure(contender, args, cleanup)
    return measured


def _measure(contender: Contender, args: argparse.Namespace, cleanup: ExitStack) -> Measurement:
    on_gpu = args.device == "cuda"
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(0)
    with torch.device(args.device):
        model: nn.Module = Transformer(args.width, args.depth)
        torch.manual_seed(1 + rank)
        tokens = torch.randint(VOCABULARY, _batch_shape(args, extra=1))
    model.bfloat16()  # So that all start from the same weights.
    if contender.autocast:
        model.float()

    optimizer: torch.optim.Optimizer
    if contender.sharded:
        adamw = torch.optim.AdamW(model.parameters(), **ADAMW)
        optimizer = sw.shard(model, adamw, clip_norm=CLIP_NORM, verbose=False, **contender.options)
        cleanup.callback(optimizer.close)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        if dist.is_initialized():
            group = dist.new_group(backend="nccl" if on_gpu else "gloo")
            cleanup.callback(dist.destroy_process_group, group)
            model = DistributedDataParallel(
                model, process_group=group, gradient_as_bucket_view=True
            )

    losses = []

    def step() -> None:
        with torch.autocast(args.device, torch.bfloat16, enabled=contender.autocast):
            loss = model(tokens)
        loss.backward()
        if not contender.sharded:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        # With overlap_step, the next step pays for what this one has left on its own stream.
        if on_gpu:
            torch.cuda.current_stream().synchronize()

    for _ in range(WARM_UP_STEPS):
        step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = [milliseconds(step) for _ in range(args.repeats)]
    return Measurement(times, torch.cuda.max_memory_allocated() / 2**20 if on_gpu else 0, losses)


def _batch_shape(args: argparse.Namespace, extra: int = 0) -> tuple[int, int]:
    length = min(args.tokens, CONTEXT)
    return args.tokens // length, length + extra


def _tables(
    where: str, args: argparse.Namespace, measured: Mapping[str, Measurement]
) -> Iterator[Comparison]:
    with torch.device("meta"):
        count = sum(weight.numel() for weight in Transformer(args.width, args.depth).parameters())
    yield Comparison(
        f"Training step: {count / 1e6:.0f}M parameters, {math.prod(_batch_shape(args))} tokens, "
        f"bf16, AdamW with clipping, on {where}",
        "ms per step",
        {name: one.milliseconds for name, one in measured.items()},
    )
    if args.device == "cuda":
        peaks = {name: [one.peak_mib] for name, one in measured.items()}
        yield Comparison("Peak GPU memory in those steps", "MiB", peaks)
    falls = {name: 1000 * (one.losses[0] - one.losses[-1]) for name, one in measured.items()}
    yield Comparison(
        "How far the loss fell, from the same weights and on the same tokens",
        "thousandths",
        {name: [fall] for name, fall in falls.items()},
    )
    (first, expected), *others = falls.items()
    for name, fall in others:
        if not abs(fall - expected) <= LOSS_TOLERANCE * abs(expected):
            sys.exit(f"'{name}' did not train as '{first}' did, so its time means nothing")
