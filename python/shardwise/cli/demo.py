"""Train a small byte-level GPT on several ranks, and compare the run with one process."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from shardwise.cli.arguments import whole_number
from shardwise.demo.settings import DTYPES, MAX_RANKS, RECIPES, STAGES, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_setting(name: str, meaning: str, **options: Any) -> None:
        default = getattr(Settings, name)
        parser.add_argument(
            f"--{name}", default=default, help=f"{meaning} (default: {default})", **options
        )

    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to learn from (default: Python's reference topics)",
    )
    add_setting(
        "ranks", "processes that share the work", type=whole_number(1, MAX_RANKS), metavar="N"
    )
    add_setting("optimizer", "the update rule", type=str.lower, choices=RECIPES)
    add_setting(
        "stage",
        "1 and 2 shard optimizer state and gradients, 3 weights too",
        type=int,
        choices=STAGES,
    )
    add_setting("dtype", "precision of the model's weights", type=str.lower, choices=DTYPES)
    add_setting("steps", "optimizer steps", type=whole_number(1), metavar="N")
    add_setting(
        "seed",
        "fixes the first weights, the batches and the sample",
        type=whole_number(0, 2**63 - 1),
        metavar="N",
    )
    parser.add_argument(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="save there as training goes, and resume from there, on any ranks and stage",
    )


def run(args: argparse.Namespace) -> None:
    from shardwise.demo.text import Corpus

    # Read first: a bad file is reported without the wait for torch.
    corpus = Corpus.python_reference() if args.text is None else Corpus.from_file(args.text)

    from shardwise.demo.run import run_demo

    run_demo(Settings(**{f.name: getattr(args, f.name) for f in fields(Settings)}), corpus)
