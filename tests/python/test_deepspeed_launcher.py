"""The `deepspeed` command starts the ranks that its flags choose, and ends them together."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.hosts import INTERFACE, two_hosts
from shardwise import InvalidInput
from shardwise._distributed.discovery import discover
from shardwise.deepspeed.launcher import _node, runner
from shardwise.deepspeed.launcher._ssh import Ssh

DEEPSPEED = [sys.executable, "-m", "shardwise", "run", "deepspeed"]
HOSTFILE = "a slots=4 port=22\n# b is being repaired\nc slots=2  # the old one\n"

TRAIN = """
import argparse, json, os, pathlib
import deepspeed, torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
args, rest = parser.parse_known_args()
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(args=args, model=model)
rank = torch.distributed.get_rank()
for batch in torch.randn(3, 2, 5, 4):
    engine.backward(engine(batch[rank]).square().mean())
    engine.step()
seen = [args.local_rank, rest, os.environ.get("GREETING"), model.weight.tolist()]
pathlib.Path(f"rank-{rank}").write_text(json.dumps(seen))
"""
CONFIG = {
    "train_batch_size": 10,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.01}},
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 2},
}
# No rank here would notice by itself that another has gone.
IDLE = 'echo $$ > "pid-$RANK.new"; mv "pid-$RANK.new" "pid-$RANK"; exec sleep 600'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    Path("hostfile").write_text(HOSTFILE)


@pytest.fixture
def plan(monkeypatch):
    """Returns what each host would be given, by its name or under None for this one."""
    nodes = {}
    monkeypatch.setattr(_node, "run", lambda node: nodes.update({None: node}))
    monkeypatch.setattr(Ssh, "run", lambda _, given: nodes.update(given))
    monkeypatch.setattr(Ssh, "address_of", lambda _, host: f"address-of-{host}")

    def plan(flags):
        assert runner.main([*flags.split(), "train.py"]) is None
        return nodes

    return plan


def slots_in(nodes):
    return {host: node.environment["CUDA_VISIBLE_DEVICES"] for host, node in nodes.items()}


@pytest.mark.parametrize(
    ("flags", "slots"),
    [
        ("", {None: "0"}),
        ("--hostfile=", {None: "0"}),
        ("--hostfile /dev/null --num_gpus 2", {None: "0,1"}),
        ("--num_gpus 3", {None: "0,1,2"}),
        ("--include localhost:5,2", {None: "5,2"}),
        ("-H hostfile", {"a": "0,1,2,3", "c": "0,1"}),
        ("-H hostfile --num_gpus=1", {"a": "0", "c": "0"}),
        ("-H hostfile --num_nodes 1", {None: "0,1,2,3"}),
        ("-H hostfile --include c@a:1,3", {"a": "1,3", "c": "0,1"}),
        ("-H hostfile --exclude a:0,1@c:1", {"a": "2,3", "c": "0"}),
        ("-H hostfile --exclude a --force_multi", {"c": "0,1"}),
        ("-H hostfile --no_ssh --node_rank 1", {None: "0,1"}),
    ],
)
def test_the_flags_choose_the_slots(plan, flags, slots):
    assert slots_in(plan(flags)) == slots


@pytest.mark.parametrize(
    ("flags", "slots"), [("", "4,6,7"), ("--num_gpus 2", "4,6"), ("-e localhost:6", "4,7")]
)
def test_a_job_stays_on_the_visible_gpus(plan, monkeypatch, flags, slots):
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert slots_in(plan(flags)) == {None: slots}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(plan, encoding):
    Path("hostfile").write_text(HOSTFILE, encoding, newline="\r\n")
    Path(".deepspeed_env").write_text("A=x=1\na.b=2\n\nexport B='é f'\n", encoding, newline="\r\n")
    nodes = plan("-H hostfile")
    assert slots_in(nodes) == {"a": "0,1,2,3", "c": "0,1"}
    assert nodes["c"].environment.items() >= {("A", "x=1"), ("a.b", "2"), ("B", "é f")}


@pytest.mark.parametrize(
    ("flags", "hostfile", "message"),
    [
        ("-H nowhere", HOSTFILE, "cannot read nowhere"),
        ("-H hostfile", "a slots=1\nb\n", "hostfile, line 2: expected 'HOST slots=N', got 'b'"),
        ("-H hostfile", "-v slots=1\n", "line 1: expected 'HOST slots=N'"),
        ("-H hostfile", "a slots=1\na slots=2\n", "line 2: a is listed twice"),
        ("-H hostfile", "\n", "lists no host"),
        ("-H hostfile -i b", HOSTFILE, "--include names b, but the hosts are a, c"),
        ("-H hostfile -e c:2", HOSTFILE, "--exclude names slot 2 of c, which has 0, 1"),
        ("-H hostfile -e a@c", HOSTFILE, "--exclude leaves no slot"),
        ("-H hostfile -i a:x", HOSTFILE, "--include takes HOST"),
        ("-H hostfile --num_gpus 4", HOSTFILE, "--num_gpus is 4, but c has 2 slots"),
        ("-H hostfile --num_nodes 3", HOSTFILE, "--num_nodes is 3, but the job has 2 hosts"),
        ("--num_nodes 2", HOSTFILE, "needs a --hostfile"),
        ("--no_ssh --node_rank 1", HOSTFILE, "needs a --hostfile"),
        ("--launcher slurm", HOSTFILE, "--node_rank and a --hostfile"),
        ("-H hostfile --no_ssh --node_rank 2", HOSTFILE, "--node_rank is 2"),
        ("--no_ssh", HOSTFILE, "--no_ssh needs --node_rank"),
        ("-i localhost:0 --num_gpus 1", HOSTFILE, "do not go with"),
        ("--autotuning tune", HOSTFILE, "shardwise has no --autotuning"),
        ("--bind_cores_to_rank", HOSTFILE, "shardwise has no --bind_cores_to_rank"),
        ("--launcher openmpi", HOSTFILE, "shardwise has no --launcher openmpi"),
    ],
)
def test_a_mistake_starts_nothing(plan, capsys, flags, hostfile, message):
    Path("hostfile").write_text(hostfile)
    with pytest.raises(SystemExit) as stop:
        sys.exit(runner.main([*flags.split(), "train.py"]))
    assert stop.value.code in (1, 2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--", "x"], ["--"], ["--", "--", "x"], ["x", "--", "y"], []])
@pytest.mark.parametrize("before", [[], ["--"]])
def test_the_script_keeps_its_double_dashes(monkeypatch, before, words):
    from torch.distributed.run import parse_args

    monkeypatch.setattr(_node, "run", lambda node: parse_args(node.torchrun_arguments))
    assert runner.main(["--no_local_rank", *before, "t.py", *words]).training_script_args == words


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def train(command, *arguments):
    """Returns what each rank saw, once its weights have been compared with one plain process's."""
    Path("train.py").write_text(TRAIN)
    Path("ds.json").write_text(json.dumps(CONFIG))
    subprocess.run([*command, "--deepspeed_config", "ds.json", *arguments], check=True, timeout=300)

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), **CONFIG["optimizer"]["params"])
    for batch in torch.randn(3, 2, 5, 4):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    seen = [json.loads(Path(f"rank-{rank}").read_text()) for rank in range(2)]
    for *_, weight in seen:
        torch.testing.assert_close(torch.tensor(weight), model.weight.detach())
    return [tuple(rest) for *rest, _ in seen]


def test_an_unchanged_script_trains_and_gets_its_arguments_as_typed():
    words = ["--r", "--num_gpus=9", "$$", "${local_rank}"]
    command = [*DEEPSPEED, "--num_gpus", "2", "--master_port", free_port(), "--module", "train"]
    assert train(command, *words) == [(0, words, None), (1, words, None)]


@pytest.mark.slow
def test_ranks_of_mpirun_find_each_other(monkeypatch):
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")
    monkeypatch.setenv("MASTER_PORT", free_port())
    command = [*DEEPSPEED[:-1], "mpirun", "-n", "2", sys.executable, "train.py"]
    assert train(command) == [(None, [], None)] * 2


SLURM = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],big1", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1,3]-n[04-05]", "r1-n04")],
)
def test_ranks_of_srun_meet_on_the_first_node(nodes, first):
    expected = {"WORLD_SIZE": "16", "RANK": "9", "LOCAL_RANK": "1", "MASTER_ADDR": first}
    assert discover({**SLURM, "SLURM_STEP_NODELIST": nodes}) == expected


def test_mpirun_on_several_hosts_needs_an_address():
    sizes = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    environment = {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()} | SLURM
    with pytest.raises(InvalidInput, match="MASTER_ADDR"):
        discover(environment)
    assert discover(environment | {"MASTER_ADDR": "a"})["RANK"] == "3"


def has_ended(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def status_after(command, target, number):
    """Signals rank 1 or the launcher of an idle job, and waits until no rank is left."""
    command = [*command, "--no_python", "--no_local_rank", "sh", "-c", IDLE]
    files = [Path(f"pid-{rank}") for rank in range(2)]
    with subprocess.Popen(command) as launcher:
        try:
            wait_until(lambda: all(map(Path.exists, files)))
            pids = [int(file.read_text()) for file in files]
            os.kill(pids[1] if target == "rank" else launcher.pid, number)
            wait_until(lambda: all(map(has_ended, pids)))
            return launcher.wait(120)
        finally:
            launcher.terminate()


@pytest.mark.parametrize(
    ("target", "number"), [("rank", signal.SIGKILL), ("launcher", signal.SIGTERM)]
)
def test_all_ranks_end_together(target, number):
    command = [*DEEPSPEED, "--num_gpus", "2", "--master_port", free_port()]
    assert status_after(command, target, number) == 128 + number


@pytest.fixture
def on_two_hosts(tmp_path, monkeypatch):
    """Like the real one, this `ssh` passes on the streams, but no variable and no signal."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces take root and iproute2")
    ssh = tmp_path / "ssh"
    ssh.write_text(
        '#!/bin/sh\nshift $(($# - 2)); cd /\nexec setsid -fw ip netns exec "$1" '
        'env -i PATH=/usr/bin:/bin sh -c "$2"\n'
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", INTERFACE)
    with two_hosts() as hosts:
        Path("hostfile").write_text("".join(f"{host} slots=1\n" for host in hosts))
        yield [*DEEPSPEED, "--hostfile", "hostfile"]


@pytest.mark.slow
def test_a_hostfile_starts_two_hosts(on_two_hosts):
    Path(".deepspeed_env").write_text("GREETING=it's $HOME\n")
    assert train([*on_two_hosts, "train.py"]) == [(0, [], "it's $HOME")] * 2


@pytest.mark.parametrize(("target", "status"), [("rank", 137), ("launcher", -signal.SIGKILL)])
def test_both_hosts_end_when_one_process_is_killed(on_two_hosts, target, status):
    assert status_after(on_two_hosts, target, signal.SIGKILL) == status
