"""Measure the compressed optimizers. `wire`, `runs` and `link` make namespaces, so need root."""

import argparse

from benchmarks.arguments import add_names
from benchmarks.compression import curves, link, runs, schedules, wire
from benchmarks.machine import describe_machine

STUDIES = {"wire": wire, "runs": runs, "schedules": schedules, "curves": curves, "link": link}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compression", description=__doc__)
    add_names(parser, STUDIES)
    names = parser.parse_args().names
    print(describe_machine())
    for name in names:
        print(f"\n{STUDIES[name].__doc__}\n", flush=True)
        STUDIES[name].run()


if __name__ == "__main__":
    main()
