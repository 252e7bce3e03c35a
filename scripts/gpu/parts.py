"""Runs commands under time limits, goes on after failures, and keeps one report of them all."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

PASSED = "passed"
TAIL_LINES = 60
# The last lines of pytest and of GoogleTest, which say how many tests ran.
PYTEST_COUNTS = re.compile(r"^=+ (\d+ \w+.*) in [\d.]+s", re.MULTILINE)
GTEST_COUNTS = re.compile(r"^\[ +(PASSED|FAILED|SKIPPED) +\] (\d+) tests?\b", re.MULTILINE)


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[object]
    seconds: float
    needs: Sequence[str] = ()
    """The parts that must have passed before."""
    environment: Mapping[str, str] = field(default_factory=dict)
    is_tests: bool = False
    """Such a part fails unless a test has passed, so that skipping them all is no success."""
    is_quoted: bool = False
    """Whether the report has its output even if it passes."""


@dataclass(frozen=True)
class Result:
    part: Part
    verdict: str
    seconds: float = 0
    output: str = ""


def counts_in(output: str) -> str:
    found = [f"{number} {word.lower()}" for word, number in GTEST_COUNTS.findall(output)]
    return ", ".join(found or PYTEST_COUNTS.findall(output)[-1:])


class Running:
    """A part in a process group of its own, so that its ranks or compilers end with it."""

    def __init__(self, part: Part, seconds: float) -> None:
        self.part, self._seconds = part, seconds
        self._start = time.monotonic()
        # Not a pipe, which a surviving grandchild could hold open.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [str(word) for word in part.command],
            env={**os.environ, **part.environment},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def result(self) -> Result | None:
        """None while it still runs within its time."""
        seconds, status = time.monotonic() - self._start, self._process.poll()
        if status is None and seconds < self._seconds:
            return None
        output = self.stop()
        if status is None:
            verdict = "TIMED OUT"
        elif status < 0:
            verdict = f"FAILED: {signal.strsignal(-status)}"
        elif status > 0:
            verdict = "FAILED"
        elif self.part.is_tests and not re.search(r"\b[1-9]\d* passed", counts_in(output)):
            verdict = "FAILED: no test ran"
        else:
            verdict = PASSED
        return Result(self.part, verdict, seconds, output)

    def stop(self) -> str:
        """Returns its output."""
        # SIGTERM comes first, since Ninja and torchrun's agent must end groups of their own.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, number)
                self._process.wait(2)
        with self._output:
            self._output.seek(0)
            return self._output.read().decode(errors="replace")


class Check:
    """The report and the log are written anew after every part, so they outlast a kill."""

    def __init__(self, name: str, folder: Path, seconds: float, patience: float = 1) -> None:
        """`patience` multiplies `seconds`, which is for all parts together, and each part's own."""
        self.report_path, self.log_path = folder / f"{name}-report.md", folder / f"{name}-log.txt"
        self._name, self._patience = name, patience
        self._start = time.monotonic()
        self._deadline = self._start + seconds * patience
        self._results: dict[str, Result] = {}
        self._is_finished = False
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    def run(self, *parts: Part) -> None:
        """Runs them side by side, and returns when all have ended."""
        running: list[Running] = []
        try:
            for part in parts:
                if started := self._started(part):
                    running.append(started)
            while running:
                time.sleep(0.05)
                for one in list(running):
                    if result := one.result():
                        running.remove(one)
                        self._record(result)
        finally:
            for one in running:
                self._record(Result(one.part, "INTERRUPTED", output=one.stop()))

    def output_of(self, name: str) -> str:
        return self._results[name].output

    def finish(self) -> bool:
        """Whether all passed."""
        self._is_finished = True
        self._write()
        return all(result.verdict == PASSED for result in self._results.values())

    def _started(self, part: Part) -> Running | None:
        left = self._deadline - time.monotonic()
        if lacking := [name for name in part.needs if self._results[name].verdict != PASSED]:
            self._record(Result(part, f"NOT RUN: needs {' and '.join(lacking)}"))
        elif left <= 0:
            self._record(Result(part, "NOT RUN: no time was left"))
        else:
            try:
                return Running(part, min(part.seconds * self._patience, left))
            except OSError as error:
                self._record(Result(part, "FAILED", output=str(error)))
        return None

    def _record(self, result: Result) -> None:
        self._results[result.part.name] = result
        print(f"{result.part.name}: {result.verdict} ({result.seconds:.0f} s)", flush=True)
        self._write()

    def _write(self) -> None:
        log = (
            f"===== {name}: {result.verdict}\n"
            f"$ {' '.join(map(str, result.part.command))}\n{result.output}\n"
            for name, result in self._results.items()
        )
        self.log_path.write_text("".join(log), encoding="utf-8")
        self.report_path.write_text(self._report(), encoding="utf-8")

    def _report(self) -> str:
        results = self._results.values()
        passed = sum(result.verdict == PASSED for result in results)
        lines = [
            f"# shardwise GPU check: {self._name}",
            "",
            f"{passed} of {len(results)} parts passed in {time.monotonic() - self._start:.0f} s."
            + ("" if self._is_finished else " The check did NOT FINISH."),
            "",
            "| Part | Result | Tests | Seconds |",
            "|---|---|---|---|",
        ]
        for result in results:
            cells = (
                result.part.name,
                result.verdict,
                counts_in(result.output),
                round(result.seconds),
            )
            lines.append(f"| {' | '.join(map(str, cells))} |")
        for result in results:
            quoted = [line.rstrip() for line in result.output.strip().splitlines()]
            if quoted and (result.part.is_quoted or result.verdict != PASSED):
                if len(quoted) > TAIL_LINES and result.verdict != PASSED:
                    quoted = [f"(the rest is in {self.log_path.name})", *quoted[-TAIL_LINES:]]
                lines += ["", f"## {result.part.name}", "", "```text", *quoted, "```"]
        return "\n".join(lines) + "\n"
