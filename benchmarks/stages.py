"""One loss curve at every stage, with and without a pipeline, and memory by rank count.

Draws docs/results/stages.svg.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardwise as sw
from benchmarks.charts import new_figure, save_figure
from shardwise._distributed.launch import run_on_ranks
from shardwise.demo.model import VOCABULARY, ByteGPT, distance_bias
from shardwise.demo.settings import CLIP_NORM, CONTEXT, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus

STEPS = 60
WIDTH = 2  # data-parallel ranks
MICRO_BATCHES, ROWS = 4, 2  # per data-parallel rank; sequences in each

Curves = dict[str, list[float]]


class Part(nn.Module):
    """Half of the demo's model, or all of it, with a head of its own."""

    def __init__(self, is_first: bool, is_last: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        whole = ByteGPT(CONTEXT, width=64, depth=4)
        head = nn.Sequential(whole.norm, nn.Linear(64, VOCABULARY, bias=False))
        self.heads = whole.heads
        self.embedding = whole.embedding if is_first else nn.Identity()
        self.blocks = whole.blocks[0 if is_first else 2 : 4 if is_last else 2]
        self.head = head if is_last else nn.Identity()
        self.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x, distance_bias(self.heads, CONTEXT).to(x))
        logits: Tensor = self.head(x)
        return logits


def run() -> None:
    curves = run_on_ranks(_unsplit, WIDTH)[0] | run_on_ranks(_pipelined, 2 * WIDTH)[WIDTH]
    first = next(iter(curves.values()))
    print(f"\nTraining loss over {STEPS} steps in bf16, and its largest difference from the first")
    for name, losses in curves.items():
        gap = max(abs(a - b) for a, b in zip(losses, first, strict=True))
        print(f"{name:20}{losses[0]:.4f} to {losses[-1]:.4f}   {gap:g}")
    _draw(curves)

    print("\nGPT-2 small, fp32, AdamW, stage 3: bytes per parameter on the fullest rank")
    for ranks in (1, 2, 4, 8):
        weights, state = map(max, zip(*run_on_ranks(_memory, ranks), strict=True))
        print(f"{ranks} ranks: weights {weights:.3f}, state {state:.3f}")


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _train(
    part: Part, backward: Callable[[Tensor], list[Tensor]], **options: object
) -> list[float]:
    task = Task(Settings(optimizer="adamw", steps=STEPS), Corpus.python_reference())
    optimizer = sw.shard(
        part, task.optimizer(part.parameters()), clip_norm=CLIP_NORM, verbose=False, **options
    )
    schedule, curve = task.schedule(optimizer), []
    for step in range(STEPS):
        batch = task.corpus.training_batch(WIDTH * MICRO_BATCHES * ROWS, seed=0, step=step)
        losses = backward(torch.from_numpy(batch).long().chunk(WIDTH)[dist.get_rank() % WIDTH])
        optimizer.step(micro_batches=MICRO_BATCHES)
        optimizer.zero_grad()
        schedule.step()
        curve.append(sum(loss.item() for loss in losses) / MICRO_BATCHES)
    optimizer.close()
    return curve


def _unsplit() -> Curves:
    def backward(model: Part, batch: Tensor) -> list[Tensor]:
        losses = []
        for rows in batch.chunk(MICRO_BATCHES):
            losses.append(_loss(model(rows[:, :-1]), rows[:, 1:]))
            losses[-1].backward()
        return losses

    models = {stage: Part(is_first=True, is_last=True) for stage in range(4)}
    return {f"stage {s}": _train(m, partial(backward, m), stage=s) for s, m in models.items()}


def _pipelined() -> Curves:
    index = dist.get_rank() // WIDTH
    line, _ = dist.new_subgroups_by_enumeration([[r, r + WIDTH] for r in range(WIDTH)])

    def backward(schedule: Schedule1F1B, batch: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        if index == 0:
            schedule.step(batch[:, :-1])
        else:
            schedule.step(target=batch[:, 1:], losses=losses)
        return losses

    curves = {}
    for stage in range(3):
        part = Part(is_first=index == 0, is_last=index == 1)
        piped = PipelineStage(part, index, 2, torch.device("cpu"), group=line)
        schedule = Schedule1F1B(piped, MICRO_BATCHES, _loss, scale_grads=False)
        curve = _train(part, partial(backward, schedule), stage=stage, model_group=line)
        curves[f"stage {stage}, pipeline"] = curve
    return curves


def _memory() -> tuple[float, float]:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    count = sum(parameter.numel() for parameter in model.parameters())
    memory = sw.shard(model, sw.optim.AdamW, stage=3, verbose=False).memory
    return memory.weights / count, memory.state / count


def _draw(curves: Curves) -> None:
    figure = new_figure(7, 3.4)
    panel = figure.subplots()
    # The lines cover each other, so each has its markers at steps of its own.
    for offset, ((name, losses), marker) in enumerate(zip(curves.items(), "osD^v<>", strict=True)):
        marks = (offset, len(curves))
        panel.plot(range(1, STEPS + 1), losses, marker=marker, markevery=marks, lw=1, label=name)
    panel.set(xlabel="step", ylabel="training loss, nats per byte")
    panel.legend(ncols=2)
    save_figure(figure, "stages")
