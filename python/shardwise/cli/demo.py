"""Train a small byte-level GPT on several ranks, and compare the run with one process."""

import argparse
from pathlib import Path

from shardwise.cli.arguments import whole_number
from shardwise.demo.settings import DTYPES, MAX_RANKS, RECIPES, STAGES, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Settings()
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to learn from (default: Python's reference topics)",
    )
    parser.add_argument(
        "--ranks",
        type=whole_number(1, MAX_RANKS),
        default=default.ranks,
        metavar="N",
        help="processes that share the work (default: %(default)s)",
    )
    parser.add_argument(
        "--optimizer",
        type=str.lower,
        choices=RECIPES,
        default=default.optimizer,
        help="the update rule (default: %(default)s)",
    )
    parser.add_argument(
        "--stage",
        type=int,
        choices=STAGES,
        default=default.stage,
        help="1 shards optimizer state, 2 gradients too, 3 weights too (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=DTYPES,
        default=default.dtype,
        help="precision of the model's weights (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=whole_number(1),
        default=default.steps,
        metavar="N",
        help="optimizer steps (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        default=default.seed,
        metavar="N",
        help="fixes the first weights, the batches and the sample (default: %(default)s)",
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

    settings = Settings(
        ranks=args.ranks,
        optimizer=args.optimizer,
        stage=args.stage,
        dtype=args.dtype,
        steps=args.steps,
        seed=args.seed,
        checkpoint=args.checkpoint,
    )
    run_demo(settings, corpus)
