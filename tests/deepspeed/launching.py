"""Starts scripts on ranks. DeepSpeed builds its CPU kernels on first use, in about a minute."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

os.environ["DS_ACCELERATOR"] = "cpu"
# DeepSpeed needs the ninja that pip put beside this Python.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")

SCRIPT = Path(__file__).with_name("script.py")


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *loopback, *command], env=environment, check=True, timeout=900)


def run_script(folder, package, ranks, jobs, source=SCRIPT):
    """Runs jobs, given by name, under torchrun, and returns their results by name."""
    text = source.read_text()
    assert text.count("import deepspeed\n") == 1
    script = folder / "train.py"
    script.write_text(text.replace("import deepspeed\n", f"import {package} as deepspeed\n"))
    paths = {name: folder / f"{number}.pt" for number, name in enumerate(jobs)}
    listed = [job | {"result": paths[name]} for name, job in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(listed, default=str))
    torchrun(ranks, script, folder / "jobs.json")
    return {name: torch.load(path, weights_only=False) for name, path in paths.items()}
