"""What the demo prints before and after training."""

from collections.abc import Sequence

from rich.console import Console
from rich.panel import Panel
from rich.text import Text

from shardwise._base.text import counted
from shardwise.demo.curve import loss_curve
from shardwise.demo.settings import RECIPES
from shardwise.demo.task import Task
from shardwise.demo.training import Outcome


def print_introduction(console: Console, task: Task) -> None:
    settings, corpus = task.settings, task.corpus
    parameters = sum(parameter.numel() for parameter in task.model().parameters())
    size = len(corpus.training) + len(corpus.validation)
    _print_rows(
        console,
        {
            "Text": f"{corpus.name}, {size:,} bytes",
            "Model": f"byte-level GPT, {parameters:,} parameters in {settings.dtype}",
            "Training": f"{RECIPES[settings.optimizer].rule}, stage {settings.stage}, "
            f"{counted(settings.ranks, 'rank')}, {counted(settings.steps, 'step')}",
        },
    )
    console.print()


def print_results(console: Console, outcomes: Sequence[Outcome], distance: float) -> None:
    outcome = outcomes[0]  # ranks differ only in the state that they hold
    sample = Text(_printable(console, outcome.sample.decode(errors="replace").strip("\n")))
    width = min(console.width, 80)
    # A panel's border and padding take four columns.
    curve = loss_curve(
        outcome.losses, outcome.steps, width - 4, ascii_only=console.options.ascii_only
    )
    console.print()
    console.print(Panel(Text(curve), title="Training loss", title_align="left", width=width))
    console.print(Panel(sample, title="Sample", title_align="left", width=width))
    rows = {
        "Validation loss": f"{outcome.first_validation_loss:.3f} -> "
        f"{outcome.last_validation_loss:.3f} nats per byte",
        "Optimizer state per rank": ", ".join(f"{o.state_bytes / 2**20:.1f} MiB" for o in outcomes),
        "Distance from one process": f"{distance:.2g} after "
        f"{counted(len(outcome.opening.loss_scales), 'step')}, as |w - w_ref| / |w_ref - w_start|",
    }
    if outcome.skipped_steps:
        rows["Skipped after an overflow"] = counted(outcome.skipped_steps, "step")
    _print_rows(console, rows)


def _print_rows(console: Console, rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 2
    for label, value in rows.items():
        line = Text.assemble((label.ljust(width), "bold"), _printable(console, value))
        console.print(line, soft_wrap=True)


def _printable(console: Console, text: str) -> str:
    """A model can emit any byte, terminal control codes included."""
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)
    return text.encode(console.encoding, errors="replace").decode(console.encoding)
