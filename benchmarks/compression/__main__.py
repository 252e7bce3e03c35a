"""Measure the compressed optimizers. `wire`, `runs` and `link` make namespaces, so need root."""

import argparse

from benchmarks.compression import curves, link, runs, schedules, wire
from benchmarks.machine import describe_machine

STUDIES = {"wire": wire, "runs": runs, "schedules": schedules, "curves": curves, "link": link}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compression", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(STUDIES)} (default: all)")
    names = parser.parse_args().names or list(STUDIES)
    for name in names:
        if name not in STUDIES:
            parser.error(f"no study is named {name!r}; choose from {', '.join(STUDIES)}")
    print(describe_machine())
    for name in names:
        print(f"\n{STUDIES[name].__doc__}\n", flush=True)
        STUDIES[name].run()


if __name__ == "__main__":
    main()
