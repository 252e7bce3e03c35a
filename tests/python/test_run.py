"""`shardwise run`: in one command's processes, and in no others, `deepspeed` is ours."""

import os
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "shardwise", "run"]


def run(*command, **options):
    return subprocess.run([*RUN, *command], capture_output=True, text=True, timeout=120, **options)


@pytest.fixture
def beside_another(tmp_path):
    """This environment has a DeepSpeed of its own."""
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("__version__ = '0.1'")
    (tmp_path / "deepspeed-0.1.dist-info").mkdir()
    (tmp_path / "deepspeed-0.1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    path = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def test_the_module_and_its_metadata_are_ours_for_that_command_alone(beside_another):
    code = "import deepspeed, importlib.metadata as m\n"
    code += "print(deepspeed.__version__, m.version('deepspeed'))"
    # The shell stands for a launcher between the command and the script.
    inside = run("sh", "-c", '"$0" -c "$1"', sys.executable, code, env=beside_another)
    assert inside.stdout.split() == ["0.19.9+shardwise"] * 2, inside.stderr
    outside = subprocess.check_output([sys.executable, "-c", code], env=beside_another, text=True)
    assert outside.split() == ["0.1"] * 2


def test_both_names_give_the_same_modules_and_a_missing_one_says_what_to_use():
    code = """
import deepspeed.ops.adam, importlib.util, shardwise.deepspeed.ops.adam as ours
from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME
from deepspeed.ops.adam import FusedAdam
assert deepspeed.ops.adam is ours and FusedAdam is ours.FusedAdam
assert ours.__spec__.name == ours.__name__ == "shardwise.deepspeed.ops.adam"
from deepspeed.ops.adam.cpu_adam import DeepSpeedCPUAdam
from deepspeed.ops.adam.fused_adam import FusedAdam
assert (DeepSpeedCPUAdam, FusedAdam) == (ours.DeepSpeedCPUAdam, ours.FusedAdam)
assert deepspeed.runtime.engine.DeepSpeedEngine is deepspeed.DeepSpeedEngine
from deepspeed.runtime.engine import DeepSpeedEngine
assert importlib.util.find_spec("deepspeed")
from deepspeed import PipelineEngine, PipelineModule
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from deepspeed.runtime.pipe import engine, module
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
assert (PipelineModule, PipelineEngine) == (module.PipelineModule, engine.PipelineEngine)
import deepspeed.runtime.pipe.schedule
"""
    assert "use torch.distributed.pipelining" in run(sys.executable, "-c", code).stderr


def test_the_launcher_also_runs_as_a_module():
    result = run(sys.executable, "-m", "deepspeed.launcher.runner", "--help")
    assert "--num_gpus" in result.stdout, result.stderr


def test_the_arguments_and_the_exit_status_pass_through():
    words = ["--help", "--traceback", "--tr", "--", "a b", ""]
    result = run("sh", "-c", 'printf "[%s]" "$@"; exit 7', "sh", *words)
    assert (result.stdout, result.returncode) == ("".join(f"[{word}]" for word in words), 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    command = [*RUN, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == -number


def test_a_command_that_cannot_run_is_one_line():
    result = run("no_such_script.py")
    assert result.returncode == 1
    assert result.stderr == (
        "shardwise run: error: cannot run no_such_script.py: No such file or directory; "
        "put python or deepspeed before it\n"
    )
