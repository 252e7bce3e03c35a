"""The demo: its parts in this process, and the whole of it as a user runs it."""

import io
import math
import re
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from rich.console import Console

from shardwise._distributed.launch import RankError, run_on_ranks
from shardwise.demo.curve import loss_curve
from shardwise.demo.model import ByteGPT
from shardwise.demo.reference import Opening, distance_from_one_process
from shardwise.demo.report import print_results
from shardwise.demo.settings import CONTEXT, RECIPES, Settings
from shardwise.demo.task import Task
from shardwise.demo.text import MIN_BYTES, Corpus
from shardwise.demo.training import Outcome

DEMO = [sys.executable, "-m", "shardwise", "demo"]
TEXT = "Ein Gruß aus Köln,\nund noch einer.\n" * 40


def make_task(**settings):
    return Task(Settings(**settings), Corpus.from_bytes("text", TEXT.encode()))


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\n")],
)
def test_a_text_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    path = tmp_path / "input.txt"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    corpus = Corpus.from_file(path)
    assert corpus.training.tobytes() + corpus.validation.tobytes() == TEXT.encode()


def test_the_shortest_text_fills_both_kinds_of_batch():
    corpus = Corpus.from_bytes("text", b"x" * MIN_BYTES)
    assert corpus.training_batch(8, seed=0, step=0).shape == (8, CONTEXT + 1)
    assert corpus.validation_batch(8).shape == (1, CONTEXT + 1)


def test_the_model_cannot_see_ahead():
    model = ByteGPT(context=8)
    first, second = model(torch.tensor([list(b"sharding"), list(b"sharpens")]))
    torch.testing.assert_close(first[:4], second[:4])
    assert not torch.allclose(first[4], second[4])


def test_uneven_parts_average_to_the_whole_batch():
    whole, split = make_task(ranks=1), make_task(ranks=5)
    model = whole.model()
    parts = [split.training_loss(model, step=0, rank=rank) for rank in range(5)]
    torch.testing.assert_close(sum(parts) / 5, whole.training_loss(model, step=0, rank=0))


@pytest.mark.parametrize("optimizer", RECIPES)
def test_a_run_that_never_moved_is_at_distance_one(optimizer):
    task = make_task(optimizer=optimizer)
    unmoved = Opening(task.model().state_dict(), [1.0], torch.get_num_threads(), ranks=2)
    assert distance_from_one_process(task, unmoved) == pytest.approx(1)


def printed(encoding, sample=b"", losses=(), width=80):
    output = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    outcome = Outcome(5, 2, sample, 1, 0, Opening({}, [1], 1, 1), 400, list(losses))
    print_results(Console(file=output, width=width), [outcome], 0)
    output.seek(0)
    return output.read()


def test_a_sample_cannot_control_the_terminal():
    assert "?[2J [/bold] ??" in printed("ascii", "\x1b[2J [/bold] é".encode() + b"\xff")


def test_a_column_of_the_curve_is_the_mean_of_its_steps():
    means = [16, 13, 9, 6, math.inf, 3, 2, 1, 1, 1]
    losses = [mean + offset for mean in means for offset in (-0.5, 0.5)]
    assert loss_curve(losses, 50, 16, ascii_only=True).splitlines() == [
        "16.00 :",
        "      :.",
        "      ::",
        "      ::.",
        "      :::",
        "      ::::",
        "      :::: .",
        " 1.00 :::: ::...",
        "      step 31 50",
    ]


@pytest.mark.parametrize(
    ("losses", "shown"),
    [([3.0], "3.00 ▁▁▁"), ([math.nan] * 3, "No finite loss"), ([], "has no losses")],
)
def test_a_curve_with_nothing_to_scale(losses, shown):
    assert shown in printed("utf-8", losses=losses)


@pytest.mark.parametrize(("encoding", "mark"), [("utf-8", "█"), ("ascii", ":"), ("latin-1", ":")])
@pytest.mark.parametrize("width", [30, 200])
def test_the_curve_fits_the_terminal_and_its_encoding(encoding, mark, width):
    lines = printed(encoding, losses=[5.0] * 200 + [2.0] * 200, width=width).splitlines()
    assert "Training loss" in lines[1]
    assert f" 5.00 {mark}" in lines[2]
    assert re.search(r"step 1 +400 .$", lines[10])
    assert {len(line) for line in lines[1:12]} == {min(width, 80)}


def test_the_demo_learns_and_matches_one_process():
    command = [*DEMO, "--steps", "20"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    before, after = re.search(r"Validation loss +(\S+) -> (\S+)", result.stdout).groups()
    assert float(after) < float(before) - 0.5
    assert float(re.search(r"Distance from one process +(\S+)", result.stdout)[1]) < 1e-5
    assert re.search(r"state per rank +[\d.]+ MiB, [\d.]+ MiB\n", result.stdout)
    assert "step 20/20" in result.stderr
    assert re.search(r"Training loss.*\n(.*\n){8}.*step 1 +20", result.stdout)
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.slow
def test_ctrl_c_leaves_no_rank_behind():
    command = [*DEMO, "--steps", "100000"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as demo:
        try:
            next(line for line in demo.stderr if "stage" in line)  # the plan: the ranks are up
            demo.send_signal(signal.SIGINT)
            # The ranks inherit the pipe, so it closes only when every one of them has gone.
            _, errors = demo.communicate(timeout=20)
        finally:
            demo.kill()
    assert demo.returncode == 128 + signal.SIGINT
    assert errors.endswith("shardwise demo: interrupted\n")
    assert "Traceback" not in errors


def test_an_error_on_a_rank_reaches_the_caller():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(RankError, match=r"rank 0: ValueError: .*'seven'") as caught:
        run_on_ranks(partial(int, "seven"), ranks=1)
    assert "Traceback" in str(caught.value.__cause__)
    assert signal.getsignal(signal.SIGINT) is handler
