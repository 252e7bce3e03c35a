"""Build an sdist, and from it a wheel that runs wherever PyTorch's own wheels do.

The compilers come from conda-forge, since a wheel needs the glibc of the one that built it.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GLIBC = "2.28"
TAG = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
SUBDIR = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"

# Each runs on the later GPUs of its generation too, and later generations compile the last's PTX.
CUDA_ARCHITECTURES = "80-real;90-real;100-real;120"
# CUDA 12 runs on older drivers than 13 does, and 12.8 is the first to know Blackwell.
COMPILERS = [f"sysroot_{SUBDIR}={GLIBC}", f"gxx_{SUBDIR}=14.3", "cuda-nvcc=12.8"]
# Highway is built from its source, since conda-forge's needs a newer system than the wheel may.
LIBRARIES = ["xxhash=0.8", "nlohmann_json=3.12"]
TOOLS = ["auditwheel", "cmake", "ninja", "patchelf", "pip", "python-build", "wheel"]
CARRIED = ["xxhash", "nlohmann_json", f"cuda-cudart-static_{SUBDIR}"]
OPENMP = "libgomp.so.1"


@dataclass(frozen=True)
class Toolchain:
    """A conda environment."""

    conda: str
    prefix: Path

    @classmethod
    def create(cls, prefix: Path, python: str) -> "Toolchain":
        conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
        if conda is None:
            sys.exit("A portable wheel needs micromamba, mamba or conda, to fetch its compilers")
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        packages = [f"python={python}", *COMPILERS, *LIBRARIES, *TOOLS]
        subprocess.run([conda, "create", "-qy", "-p", prefix, *channel, *packages], check=True)
        return cls(conda, prefix)

    def run(self, *command: str | Path) -> None:
        # The caller's flags could name this machine's CPU, and its CUDA is not the one wanted.
        unwanted = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDA_HOME", "CUDACXX", "PYTHONPATH")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        subprocess.run(
            [self.conda, "run", "-p", self.prefix, *command], check=True, env=environment
        )

    def licenses_of(self, package: str) -> Path:
        [record] = self.prefix.glob(f"conda-meta/{package}-[0-9]*.json")
        return Path(json.loads(record.read_bytes())["extracted_package_dir"], "info/licenses")


def compile_from_sdist(tools: Toolchain, folder: Path, highway: Path | None) -> None:
    settings = {
        "cmake.define.SHARDWISE_CUDA": "ON",
        "cmake.define.CMAKE_CUDA_ARCHITECTURES": CUDA_ARCHITECTURES,
        "cmake.define.CUDAToolkit_ROOT": tools.prefix,
        "cmake.define.SHARDWISE_PORTABLE": "ON",
        "cmake.define.CMAKE_DISABLE_FIND_PACKAGE_hwy": "ON",
    }
    if highway:
        settings["cmake.define.FETCHCONTENT_SOURCE_DIR_HWY"] = highway.resolve()
    options = [f"--config-setting={name}={value}" for name, value in settings.items()]
    tools.run("python", "-m", "build", ROOT, "--outdir", folder, *options)


def make_portable(tools: Toolchain, wheel: Path, output: Path) -> None:
    unpacked, packed = wheel.with_name("unpacked"), wheel.with_name("packed")
    tools.run("wheel", "unpack", wheel, "--dest", unpacked)
    [contents] = unpacked.iterdir()

    # auditwheel would copy it under a new name. Under its own, it yields to the one that PyTorch
    # has loaded, and the process has one pool of threads.
    [core] = contents.glob("shardwise/_core.*.so")
    shutil.copy(tools.prefix / "lib" / OPENMP, core.parent)
    tools.run("patchelf", "--set-rpath", "$ORIGIN", core)

    [licenses] = contents.glob("*.dist-info/licenses")
    for package in CARRIED:
        shutil.copytree(tools.licenses_of(package), licenses / package)
    shutil.copytree(tools.prefix / "share/licenses/gcc", licenses / "gcc")

    packed.mkdir()
    tools.run("wheel", "pack", contents, "--dest-dir", packed)
    # This fails if the wheel needs more of the system than the tag allows.
    tools.run("auditwheel", "repair", *packed.iterdir(), "--plat", TAG, "--only-plat", "-w", output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        choices=["3.10", "3.11", "3.12"],
        default="3.12",
        help="3.12's wheel serves all later versions too (default: %(default)s)",
    )
    parser.add_argument(
        "--highway",
        type=Path,
        metavar="DIR",
        help="Highway's source, for a machine that cannot clone it",
    )
    args = parser.parse_args()
    tools = Toolchain.create(ROOT / "build/wheel-tools", args.python)
    output = ROOT / "dist"
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        compile_from_sdist(tools, Path(scratch), args.highway)
        shutil.copy(*Path(scratch).glob("*.tar.gz"), output)
        make_portable(tools, *Path(scratch).glob("*.whl"), output)


if __name__ == "__main__":
    main()
