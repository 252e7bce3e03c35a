"""Show the CPU target, threads, CUDA and transports that this install has."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> None:
    from shardwise.cli._doctor import examine

    findings = examine()
    lines = (f"{name:12}{text}" for name, text in findings.items())
    print(json.dumps(findings, indent=2) if args.json else "\n".join(lines))
