"""Measure shardwise side by side with its peers."""

import argparse

from rich.console import Console

from benchmarks import (
    checkpoint,
    compact_loss,
    compact_step,
    equal_blocks,
    loading,
    mixed_step,
    muon_step,
    optimizer_step,
    scaling,
    tensor_parallel,
    training_step,
)
from benchmarks.charts import draw_comparisons
from benchmarks.machine import describe_machine
from benchmarks.report import print_comparison

BENCHMARKS = {
    "scaling": scaling,  # First, while this process leaves the machine its memory.
    "optimizer_step": optimizer_step,
    "mixed_step": mixed_step,
    "compact_step": compact_step,
    "muon_step": muon_step,
    "training_step": training_step,
    "tensor_parallel": tensor_parallel,
    "equal_blocks": equal_blocks,
    "checkpoint": checkpoint,
    "loading": loading,
    "compact_loss": compact_loss,
}
CHARTED = ("optimizer_step", "mixed_step", "training_step")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--draw", action="store_true", help="redraw the charts in docs/results")
    for name, benchmark in BENCHMARKS.items():
        group = parser.add_argument_group(name, benchmark.__doc__)
        if hasattr(benchmark, "add_arguments"):
            benchmark.add_arguments(group)
    args = parser.parse_args()
    for name in args.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is named {name!r}; choose from {', '.join(BENCHMARKS)}")

    console = Console(highlight=False, markup=False)
    console.print(describe_machine(), soft_wrap=True)
    for name in args.names or BENCHMARKS:
        comparisons = []
        for comparison in BENCHMARKS[name].run(args):
            print_comparison(console, comparison)
            if comparison.is_charted:
                comparisons.append(comparison)
        if args.draw and name in CHARTED and comparisons:
            draw_comparisons(comparisons, name.replace("_", "-"))


if __name__ == "__main__":
    main()
