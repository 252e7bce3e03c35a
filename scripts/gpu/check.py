"""Build and run the GPU tests or benchmarks, and write one report. It needs no network.

In an unpacked bundle it builds everything. In a clone it takes the installed package and the
system's libraries, as `make test-gpu` and `make bench-gpu` arrange. Options that it does not know
go to pytest or to the benchmarks.
"""

import argparse
import os
import platform
import re
import signal
import sys
from pathlib import Path

from parts import Check, Part

ROOT = Path(__file__).resolve().parents[2]
BUNDLED = ROOT / "bundled"
IS_BUNDLE = BUNDLED.is_dir()
BUILD = ROOT / "build" / "gpu-check"
PYTHON = sys.executable
SECONDS = 465  # For all parts together, which leaves some of 8 minutes for stopping them.
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
# These wait for the device six million times, about ten times as often as all the rest.
MATRICES = "SameMaths/*:Rules/SameBits.AcrossRanks*:RandomSchedules.*:Checkpoint.EveryPlacement*"
MATRICES_SECONDS = 3600

MACHINE, CONFIGURE, DEVICE = "Machine", "Configure", "Device"
EXTENSION, CPP_TESTS = "Build the extension", "Build the C++ tests"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["test", "bench"])
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build" / "reports", help="folder for report and log"
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses the same checks on the CPU, the simulated GPU and Gloo",
    )
    parser.add_argument(
        "--patience", type=float, help="multiplies all time limits, which suit 16 cores"
    )
    parser.add_argument("--full", action="store_true", help="add the slow C++ tests")
    parser.add_argument("--sanitizer", action="store_true", help="test under compute-sanitizer")
    args, args.others = parser.parse_known_args()
    if args.patience is None:
        cores = len(os.sched_getaffinity(0))
        args.patience = max(1, 16 / cores) * (20 if args.sanitizer else 1)
    if not args.patience > 0:
        parser.error("--patience must be above 0")
    return args


def use_bundled_packages() -> None:
    """They come before the image's own, so that every machine runs the same versions."""
    packed_for = (BUNDLED / "python").read_text().strip()
    this = f"{sys.version_info.major}.{sys.version_info.minor} {platform.machine()}"
    if this != packed_for:
        sys.exit(
            f"This bundle is for Python {packed_for}, but {PYTHON} is {this}. "
            "Pack another, with `make gpu-bundle GPU_PYTHON=VERSION`."
        )
    for name, folders in {
        "PATH": [BUNDLED / "bin"],
        "PYTHONPATH": [ROOT / "python", BUNDLED / "packages"],
    }.items():
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))


def configure(machine: str) -> Part:
    options: dict[str, object] = {
        "CMAKE_BUILD_TYPE": "Release",
        "SHARDWISE_CUDA": "ON",
        "SHARDWISE_MPI": "OFF",
        "SHARDWISE_TESTS": "ON",
    }
    # Compiling for this machine's cards alone saves time.
    if cards := sorted(set(re.findall(r"^GPU .*\bsm_(\d+)", machine, re.MULTILINE))):
        options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(cards)
    if IS_BUNDLE:
        options |= {
            "SHARDWISE_PYTHON": "ON",
            "Python_EXECUTABLE": PYTHON,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "python" / "shardwise",
            "CMAKE_DISABLE_FIND_PACKAGE_hwy": "ON",
            "FETCHCONTENT_SOURCE_DIR_HWY": BUNDLED / "highway",
            "FETCHCONTENT_SOURCE_DIR_GTEST": BUNDLED / "googletest",
            "XXHASH_INCLUDE_DIR": BUNDLED / "xxhash",
            "JSON_INCLUDE_DIR": BUNDLED / "nlohmann-json3" / "include",
        }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    return Part(CONFIGURE, ["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *defines], 60)


def build(name: str, *targets: str) -> Part:
    command = ["cmake", "--build", BUILD, "--target", *targets, "--", "-k", 0]
    return Part(name, command, 240, [CONFIGURE])


def prepare(check: Check, args: argparse.Namespace) -> None:
    """Leaves the part DEVICE passed if the package works on the device."""
    check.run(Part(MACHINE, [PYTHON, "scripts/gpu/machine.py"], 90, is_quoted=True))
    if IS_BUNDLE or args.what == "test":
        check.run(configure(check.output_of(MACHINE)))
    if IS_BUNDLE:
        check.run(build(EXTENSION, "_core"))
    trial = [PYTHON, "scripts/gpu/trial.py", args.device]
    first_step = Part(DEVICE, trial, 60, [EXTENSION] if IS_BUNDLE else [], is_quoted=True)
    check.run(first_step, *([build(CPP_TESTS, "shardwise_tests")] if args.what == "test" else []))


def test(check: Check, args: argparse.Namespace) -> None:
    wrapper = SANITIZER if args.sanitizer else []
    device = "cuda" if args.device == "cuda" else "simulated"

    def cpp(name: str, chosen: str, seconds: float = 150) -> Part:
        command = [*wrapper, BUILD / "tests/cpp/shardwise_tests", f"--gtest_filter={chosen}"]
        environment = {"SHARDWISE_TEST_DEVICE": device}
        return Part(name, command, seconds, [CPP_TESTS, DEVICE], environment, is_tests=True)

    def python(name: str, file: str, chosen: str = "") -> Part:
        command = [*wrapper, PYTHON, "-m", "pytest", f"tests/python/{file}", "-k", chosen]
        options = ["--verbose", "--tb=short", "-p", "no:cacheprovider", *args.others]
        environment = {"SHARDWISE_TEST_DEVICE": args.device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return Part(name, [*command, *options], 150, [DEVICE], environment, is_tests=True)

    listed = BUILD / "tests/cpp/engine-suite.txt"
    engine = f"{listed.read_text() if listed.exists() else ''}:Cuda/*"
    # A failed kernel spoils its process, so each subject gets its own.
    check.run(
        cpp("Kernels against the CPU's bits", f"{device.title()}/GpuKernels.*"),
        cpp("Stages and offload in C++", f"{device.title()}/*-*/GpuKernels.*"),
        cpp("The engine's suite", f"{engine}:{MATRICES}"),
        cpp("AdamW and LAMB against fp64", "*/EveryOption.*/adamw:*/EveryOption.*/lamb"),
        python("Stages, offload and checkpoints from PyTorch", "test_gpu.py"),
        python("Training beside plain PyTorch", "test_gpu_training.py"),
    )
    # NCCL's kernels spin while they wait, and would take the card from all the others.
    check.run(
        python("NCCL on one rank", "test_gpu_nccl.py", "one_rank"),
        python("NCCL on two ranks", "test_gpu_nccl.py", "not one_rank"),
    )
    if args.full:
        check.run(cpp("The engine's large matrices", MATRICES, MATRICES_SECONDS))


def bench(check: Check, args: argparse.Namespace) -> None:
    for name, benchmark in {
        "Kernels": "kernels",
        "Training step at each stage": "stages",
        "Training step with state in host memory": "offload",
        "Training step on two ranks": "ranks",
        "Training step with state on disk": "disk",
    }.items():
        command = [PYTHON, "-m", "benchmarks.gpu", benchmark, "--device", args.device, *args.others]
        check.run(Part(name, command, 120, [DEVICE], is_quoted=True))


def main() -> None:
    args = parse_arguments()
    if IS_BUNDLE:
        use_bundled_packages()
    seconds = SECONDS + (MATRICES_SECONDS if args.full else 0)
    try:
        check = Check(args.what, args.out.resolve(), seconds, args.patience)
    except OSError as error:
        sys.exit(f"Cannot write the report: {error}")
    os.chdir(ROOT)
    os.environ |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "COLUMNS": "100"}
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    # As after Ctrl-C, the parts that run are stopped and reported.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prepare(check, args)
        {"test": test, "bench": bench}[args.what](check, args)
        passed = check.finish()
    except KeyboardInterrupt:
        passed = False
    print(f"\n{check.report_path.read_text(encoding='utf-8')}")
    print(f"This report is {check.report_path}, and all output is in {check.log_path}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
