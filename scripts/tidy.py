"""Runs clang-tidy in parallel, skipping files that have passed before exactly as they are now."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE_PATH = [ROOT / "include", ROOT / "src", ROOT / "tests/cpp", ROOT / "benchmarks"]
# Keyed by content and kept outside the checkout, so that a fresh clone gains from it too.
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise/tidy"


def with_headers(source: Path) -> list[Path]:
    """The file, and all of this project's headers that it reaches."""
    files = [source]
    for file in files:
        for name in re.findall(r'^#include ["<](.+?)[">]', file.read_text(), re.MULTILINE):
            candidates = (folder / name for folder in [file.parent, *INCLUDE_PATH])
            header = next((path.resolve() for path in candidates if path.is_file()), None)
            if header is not None and header not in files:
                files.append(header)
    return files


def fingerprint(source: Path, version: bytes) -> str:
    digest = hashlib.sha256(version)
    settings = [ROOT / "cmake/targets.cmake", *(f / ".clang-tidy" for f in source.parents)]
    for file in [*filter(Path.exists, settings), *with_headers(source)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def passes(source: Path, build: Path, version: bytes) -> bool:
    mark = PASSED / fingerprint(source.resolve(), version)
    if mark.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", build, source], capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
        return False
    mark.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    # A build without CUDA has not found the headers that its run-time layer needs.
    if "cuda/runtime.cpp" not in (args.build / "compile_commands.json").read_text():
        args.sources = [source for source in args.sources if not source.match("cuda/runtime.cpp")]
    PASSED.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output(["clang-tidy", "--version"])
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(lambda source: passes(source, args.build, version), args.sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
