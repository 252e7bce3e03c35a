"""Measure shardwise side by side with its peers."""

import argparse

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
from benchmarks.arguments import add_names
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
    add_names(parser, BENCHMARKS)
    parser.add_argument("--draw", action="store_true", help="redraw the charts in docs/results")
    for name, benchmark in BENCHMARKS.items():
        group = parser.add_argument_group(name, benchmark.__doc__)
        if hasattr(benchmark, "add_arguments"):
            benchmark.add_arguments(group)
    args = parser.parse_args()

    print(describe_machine(), flush=True)
    for name in args.names:
        comparisons = []
        for comparison in BENCHMARKS[name].run(args):
            print_comparison(comparison)
            if comparison.is_charted:
                comparisons.append(comparison)
        if args.draw and name in CHARTED and comparisons:
            draw_comparisons(comparisons, name.replace("_", "-"))


if __name__ == "__main__":
    main()
