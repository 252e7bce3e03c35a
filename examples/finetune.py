"""Fine-tune a pretrained language model on a text, without any rank holding the whole model.

    pip install 'transformers>=5,<6' matplotlib
    torchrun --standalone --nproc-per-node 2 examples/finetune.py run

It uses one GPU per rank if there are GPUs, and else the CPU. Stop it at any time: the same
command resumes, on any number of ranks. It writes

    run/checkpoint   the last save
    run/loss.png     the losses of the whole run
    run/model        the tuned model and its tokenizer, for from_pretrained
"""

import argparse
import math
import os
import subprocess
import sys
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import shardwise as sw

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALIDATION_SEQUENCES = 32  # These are the last of the text, and at most a tenth of it.

console = Console(quiet=RANK != 0, highlight=False, markup=False, soft_wrap=True)


class UsageError(Exception):
    """A mistake in the arguments, which needs no traceback."""


@dataclass
class History:
    """What the plot shows. It is saved with the checkpoint, so that it outlasts a restart."""

    training: dict[int, float] = field(default_factory=dict)  # The loss, by step.
    validation: dict[int, float] = field(default_factory=dict)
    resumed_after: list[int] = field(default_factory=list)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(
        description="Fine-tune a causal language model on a text.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("output", type=Path, help="the folder to write to, and to resume from")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file, in place of Python's language reference")
    add("--steps", type=count, default=40, help="optimizer steps")
    add("--lr", type=float, default=2e-4, help="the peak learning rate")
    add("--context", type=count, default=128, help="tokens per sequence")
    add("--micro-batch-size", type=count, default=1, help="sequences per forward pass")
    add("--micro-batches", type=count, default=4, help="forward passes per step, over all ranks")
    add("--save-every", type=count, default=10, help="steps between validations and saves")
    return parser.parse_args(argv)


def finetune(args: argparse.Namespace) -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if args.micro_batches < RANKS:
        console.print(f"Only {args.micro_batches} of {RANKS} ranks compute; see --micro-batches.")

    text = read_text(args.text)
    folder = model_folder(args.model)
    config = AutoConfig.from_pretrained(folder)
    if not 2 <= args.context <= (longest := getattr(config, "max_position_embeddings", math.inf)):
        raise UsageError(f"--context must be from 2 to {longest} for {args.model}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    training, validation = split_text(text, tokenizer, args.context)
    order = shuffled(len(training), (args.steps, args.micro_batches, args.micro_batch_size))
    console.print(f"{training.numel():,} tokens to train on, {validation.numel():,} held out")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {args.output}: {error.strerror}") from None

    # On the meta device the model has shapes but no memory. shard() then gives each rank its part.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    opt = sw.shard(
        model,
        torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0),
        stage=3,  # Shard the weights, as well as the gradients and the optimizer's state.
        weights=folder,  # Each rank reads only its shards from the files.
        master_bits=24,  # With these two, weights and state take 5 bytes per parameter, not 14.
        state_bits=8,
        clip_norm=1.0,
    )
    warm_up = math.ceil(args.steps / 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda done: min((done + 1) / warm_up, 1 - done / args.steps)
    )

    # A run resumes only under the flags that it began with. The number of ranks is not one.
    flags = {
        f"--{name}": getattr(args, name.replace("-", "_"))
        for name in ("model", "steps", "lr", "context", "micro-batch-size", "micro-batches")
    }
    flags["--text"] = f"with CRC {zlib.crc32(text.encode()):08x}"
    checkpoint = args.output / "checkpoint"
    if (checkpoint / "manifest.json").exists():
        extra = opt.load(checkpoint)
        for flag, value in flags.items():
            if (saved := extra["flags"][flag]) != value:
                raise UsageError(
                    f"the run in {args.output} had {flag} {saved}, not {value}; "
                    "give the same again, or another folder"
                )
        schedule.load_state_dict(extra["schedule"])
        history = History(**extra["history"])
        history.resumed_after.append(len(history.training))
        console.print(f"resuming after step {len(history.training)}")
    else:
        history = History(validation={0: validate(model, validation, args.micro_batch_size)})
        console.print(f"validation loss {history.validation[0]:.4f} before training")

    done = len(history.training)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_interactive) as progress:
        bar = progress.add_task("", total=args.steps, completed=done)
        for step in range(done + 1, args.steps + 1):
            loss = history.training[step] = train_step(model, opt, training[order[step - 1]], step)
            schedule.step()
            progress.update(bar, advance=1, description=f"loss {loss:.4f}")
            if not console.is_interactive:
                console.print(f"step {step}/{args.steps}  loss {loss:.4f}")

            if step % args.save_every == 0 or step == args.steps:
                loss = history.validation[step] = validate(model, validation, args.micro_batch_size)
                opt.save(
                    checkpoint,
                    {"flags": flags, "schedule": schedule.state_dict(), "history": asdict(history)},
                )
                if RANK == 0:
                    plot(history, args.model, args.output / "loss.png")
                console.print(f"step {step}/{args.steps}  validation loss {loss:.4f}, saved")

    opt.close(keep_weights=False)  # The checkpoint has them, so no rank need gather the model.
    if RANK == 0:
        plot(history, args.model, args.output / "loss.png")  # A stop may have come before the last.
        tuned = args.output / "model"
        subprocess.run([sys.executable, "-m", "shardwise", "export", checkpoint, tuned], check=True)
        tokenizer.save_pretrained(tuned)
        console.print(f"The tuned model is in {tuned}, and the plot in {args.output / 'loss.png'}")


def train_step(model: nn.Module, opt: sw.ShardedOptimizer, batches: Tensor, step: int) -> float:
    """Deals the micro-batches to the ranks in turn, so that the result is the same on any count."""
    model.train()
    total = torch.zeros((), device=DEVICE)
    mine = range(RANK, len(batches), RANKS)
    for index in mine:
        torch.manual_seed(step * len(batches) + index)  # Dropout must not depend on the rank.
        loss = loss_of(model, batches[index])
        loss.backward()
        total += loss.detach()
    opt.step(micro_batches=len(mine))  # This divides the gradients by the count over all ranks.
    opt.zero_grad()
    return sum_over_ranks(total) / len(batches)


@torch.no_grad()
def validate(model: nn.Module, sequences: Tensor, micro_batch_size: int) -> float:
    model.eval()
    total = torch.zeros((), device=DEVICE)
    batches = sequences.split(micro_batch_size)
    # At stage 3, all ranks must call the model equally often before a collective of our own.
    # So a rank that has run out of batches repeats one, and does not count it.
    for index in range(RANK, math.ceil(len(batches) / RANKS) * RANKS, RANKS):
        batch = batches[index % len(batches)]
        loss = loss_of(model, batch)
        if index < len(batches):
            total += loss * len(batch)
    return sum_over_ranks(total) / len(sequences)


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    tokens = batch.to(DEVICE)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def sum_over_ranks(value: Tensor) -> float:
    if RANKS > 1:
        dist.all_reduce(value)  # shard() has started the process group.
    return value.item()


def model_folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    try:
        patterns = ["config.json", "generation_config.json", "model*.safetensors*"]
        return snapshot_download(name, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} is no folder, and the Hub did not give it: {error}") from None


def read_text(path: Path | None) -> str:
    if path is None:
        # The topics of Python's help() quote each other, which would leak text into validation.
        return "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} has zero bytes, so it is not plain text; save it as UTF-8")
    return text


def split_text(
    text: str, tokenizer: PreTrainedTokenizerBase, context: int
) -> tuple[Tensor, Tensor]:
    """Returns the sequences to train on and those to validate on, each a row of tokens."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 10 * context:
        raise UsageError(
            f"the text has {len(tokens)} tokens, and --context {context} needs {10 * context}"
        )
    sequences = tokens.unfold(0, context, context)
    held_out = min(VALIDATION_SEQUENCES, len(sequences) // 10)
    return sequences[:-held_out], sequences[-held_out:]


def shuffled(count: int, shape: tuple[int, ...]) -> Tensor:
    """Fills a shape with indices below `count`, epoch by epoch, alike on every rank and restart."""
    generator, needed = torch.Generator().manual_seed(0), math.prod(shape)
    epochs = [torch.randperm(count, generator=generator) for _ in range(0, needed, count)]
    return torch.cat(epochs)[:needed].view(shape)


def plot(history: History, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*history.training.items(), strict=True), alpha=0.6, label="training")
    axes.plot(*zip(*history.validation.items(), strict=True), marker="o", label="validation")
    for number, step in enumerate(history.resumed_after):
        axes.axvline(step, color="gray", linestyle=":", label=None if number else "resumed")
    axes.set(title=title, xlabel="step", ylabel="loss (nats per token)")
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    try:
        finetune(parse_arguments())
    except (UsageError, sw.InvalidInput) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes from the last save.")
        sys.exit(130)
