"""What runs the GPU check goes on after any failure, and takes none for a success."""

import sys
from argparse import Namespace

import psutil
import pytest

import shardwise as sw
from benchmarks.gpu import training
from scripts.gpu.parts import Check, Part

HANG = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(child.pid, flush=True)
time.sleep(600)
"""


def python(name, code, seconds=60, **options):
    return Part(name, [sys.executable, "-c", code], seconds, **options)


def verdicts(check):
    rows = [line.split(" | ") for line in check.report_path.read_text().splitlines()]
    return {row[0][2:]: row[1] for row in rows if len(row) == 4 and row[1] != "Result"}


def test_it_goes_on_after_failures_and_reports_each(tmp_path):
    check = Check("test", tmp_path / "new", 120)
    check.run(
        python("raises", "raise ValueError('the cause')"),
        python("killed", "import os; os.kill(os.getpid(), 9)"),
        Part("missing", [tmp_path / "nothing"], 60),
    )
    assert "did NOT FINISH" in check.report_path.read_text()
    check.run(
        python("dependent", "pass", needs=["raises"]),
        python("figures", "print(6 * 7, 'ms')", is_quoted=True),
        python("quiet", "print('chat' + 'ter')"),
    )
    assert not check.finish()
    assert verdicts(check) == {
        "raises": "FAILED",
        "killed": "FAILED: Killed",
        "missing": "FAILED",
        "dependent": "NOT RUN: needs raises",
        "figures": "passed",
        "quiet": "passed",
    }
    report = check.report_path.read_text()
    assert all(text in report for text in ("2 of 6 parts", "ValueError: the cause", "42 ms"))
    assert "chatter" not in report
    assert "chatter" in check.log_path.read_text()


def test_a_hang_is_ended_with_its_children_when_the_time_for_all_is_up(tmp_path):
    check = Check("test", tmp_path, 2)
    check.run(python("hangs", HANG))
    check.run(python("late", "pass"))
    assert verdicts(check) == {"hangs": "TIMED OUT", "late": "NOT RUN: no time was left"}
    child = int(check.output_of("hangs"))
    alive = [p for p in psutil.process_iter(["status"]) if p.pid == child]
    assert all(p.info["status"] == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(alive, 2)[1])


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ("=== 3 passed, 2 skipped in 1.20s ===", True),
        ("=== 5 skipped in 0.10s ===", False),
        ("[  PASSED  ] 1 test.", True),
        ("[  PASSED  ] 0 tests.\n[  SKIPPED ] 8 tests, listed below:", False),
        ("", False),
    ],
)
def test_skipping_every_test_is_a_failure(tmp_path, output, passes):
    check = Check("test", tmp_path, 60)
    check.run(python("tests", f"print({output!r})", is_tests=True))
    assert check.finish() == passes


def test_the_benchmark_refuses_the_time_of_a_step_that_trains_otherwise(monkeypatch):
    args = Namespace(device="cpu", width=64, depth=1, tokens=4, repeats=1)
    monkeypatch.setattr(sw.ShardedOptimizer, "step", lambda self: None)
    monkeypatch.setattr(training, "STAGES", {})
    with pytest.raises(SystemExit, match="'shardwise, autocast' did not train as 'PyTorch"):
        list(training.compare_stages(args))
