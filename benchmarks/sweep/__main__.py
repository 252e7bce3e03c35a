"""Compare every optimizer of torch.optim, timm and pytorch-optimizer, sharded, with one process."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.sweep.catalogue import catalogue
from benchmarks.sweep.page import page, summary
from benchmarks.sweep.run import sweep

PAGE = Path(__file__).parents[2] / "docs" / "results" / "optimizer-sweep.md"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        help="such as 'timm:*muon': print these results only (default: rewrite the docs' page)",
    )
    patterns = parser.parse_args().patterns
    entries = [e for e in catalogue() if any(fnmatch(str(e), p) for p in patterns or ["*"])]
    if not entries:
        parser.error("no optimizer matches; names look like torch:Adam or timm:lamb")

    results = sweep(entries)
    if patterns:
        print(page(results))
    else:
        PAGE.write_text(page(results), encoding="utf-8")
        print(f"{summary(results)}\nThe table is in {PAGE}")
    wrong = [*results.failed, *(e for e, report in results.reports.items() if not report.matches)]
    for entry in wrong:
        print(f"{entry} does not match one process", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
