"""`shardwise doctor` as the ranks of a job. Hosts are played by ranks that give other names."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import cli
from shardwise.cli._doctor import job, network, speed, storage


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def doctor(ctx, port, arguments, prepare=None, size=None):
    """Runs the command as srun would, and returns its status, stdout and stderr."""
    place = {"SLURM_STEP_NUM_TASKS": size or ctx.size, "SLURM_PROCID": ctx.rank}
    place |= {"SLURM_LOCALID": ctx.rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {k: str(v) for k, v in place.items()}))
        stack.enter_context(mock.patch.object(speed, "_SECONDS_PER_FIGURE", 0.01))
        stack.enter_context(mock.patch("torch.cuda.is_available", lambda: False))
        for patch in prepare(ctx.rank) if prepare else ():
            stack.enter_context(patch)
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        try:
            status = cli.main(["doctor", *(word.format(rank=ctx.rank) for word in arguments)])
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


@pytest.fixture
def run(ranks):
    def run(*arguments, status, prepare=None, size=None):
        results = ranks.run(3, doctor, free_port(), list(map(str, arguments)), prepare, size)
        statuses, outputs, errors = zip(*results, strict=True)
        assert statuses == (status,) * 3, (outputs[0], errors)
        assert outputs[1:] == ("", "")
        return json.loads(outputs[0]) if "--json" in arguments else outputs[0]

    return run


def two_names(rank):
    yield mock.patch("socket.gethostname", lambda: "aab"[rank])


def test_a_healthy_job_has_figures_within_and_between_hosts(run, tmp_path):
    (tmp_path / "mine").touch()
    report = run("--json", "--storage", tmp_path, status=0, prepare=two_names)
    assert report["problems"] == []
    assert [rank["host"] for rank in report["ranks"]] == ["a", "a", "b"]
    for rank in report["ranks"]:
        assert rank["addresses"] == {"127.0.0.1": "lo"}
        assert rank["versions"]["torch"] == torch.__version__
        assert rank["cpu"].endswith("a trial step is right")
    assert [(link["name"], link["ranks"]) for link in report["links"]] == [
        ("all ranks", [0, 1, 2]),
        ("within a", [0, 1]),
        ("a to b", [0, 2]),
        ("b to a", [2, 0]),
    ]
    for link in report["links"]:
        assert 1e-7 < link["latency_seconds"] < 1
        assert 1e6 < link["bytes_per_second"] < 1e12
    assert report["storage"]["usable"]
    assert len(report["storage"]["bytes_per_second"]) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def plan_of(ctx):
    return ctx.shard(torch.nn.Linear(2, 2), torch.optim.AdamW).describe()


def test_the_transport_is_the_one_in_the_plan(run, ranks):
    [link] = run("--json", status=0)["links"]
    assert link["transport"] == "Gloo and shared memory"
    assert link["transport"] in ranks.run(3, plan_of)[0]


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_host_sends_once_and_receives_once(count):
    links = speed.links_of({f"h{n}": [2 * n, 2 * n + 1] for n in range(count)})
    senders, receivers = zip(*(ranks for spans, _, ranks in links if spans == "pair"), strict=True)
    assert sorted(senders) == sorted(receivers) == list(range(0, 2 * count, 2))


def odd_host(rank):
    yield from two_names(rank)
    if rank == 2:
        yield mock.patch.object(torch, "__version__", "2.8.0")
        yield mock.patch.object(sw.optim.Adam, "step", lambda _: None)
        yield mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0")


def test_the_host_that_differs_is_named_with_all_its_faults(run):
    text = run(status=1, prepare=odd_host)
    version, trial, interface = (line for line in text.splitlines() if line.startswith("PROBLEM"))
    assert f"{torch.__version__} on a (ranks 0-1), but 2.8.0 on b (rank 2)" in version
    assert "on b (rank 2): cpu" in trial and "WRONG" in trial
    assert "on b (rank 2): GLOO_SOCKET_IFNAME names 'absent0'" in interface
    assert "transport   not measured" in text


def one_slow_sender(rank):
    figures = {"device": "cpu", "transport": "Gloo", "latency_seconds": 1e-4}
    figures["bytes_per_second"] = 1e8 if rank == 1 else 1e9
    yield mock.patch("socket.gethostname", lambda: "abc"[rank])
    yield mock.patch.object(speed, "_time_link", lambda *_: figures)


def test_a_slow_link_is_a_warning(run):
    [warning] = run("--json", status=0, prepare=one_slow_sender)["warnings"]
    assert warning.startswith("b to c, CPU tensors: less than half")


def two_machines(rank):
    yield mock.patch.object(network, "identity", lambda: "aab"[rank])


def test_loopback_is_a_problem_between_machines_even_of_one_name(run):
    report = run("--json", status=1, prepare=two_machines)
    [problem], [warning] = report["problems"], report["warnings"]
    assert problem.startswith("on all ranks: GLOO_SOCKET_IFNAME names the loopback interface")
    assert warning.startswith(f"2 hosts are named {socket.gethostname()}")
    assert [rank["host"][-2:] for rank in report["ranks"]] == ["#1", "#1", "#2"]


@pytest.mark.parametrize(
    ("value", "matches"),
    [(value, True) for value in ("", "ib,et", "=eth0", "^lo")]
    + [(value, False) for value in ("ib", "=eth", "^lo,eth", "^=lo,eth0")],
)
def test_nccls_interface_is_read_as_nccl_reads_it(monkeypatch, value, matches):
    monkeypatch.setattr(network, "interfaces", lambda: {"127.0.0.1": "lo", "192.0.2.1": "eth0"})
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", value)
    problem = network.nccl_problem()
    assert problem == "" if matches else "(found: eth0)" in problem


def test_ranks_that_never_arrive_are_named(run):
    report = run("--json", "--timeout", 8, status=1, size=5)
    [problem] = report["problems"]
    assert problem.startswith("ranks 3-4 did not arrive within 8 s")
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2]


def without_rank_0(rank):
    yield mock.patch.dict(os.environ, SLURM_PROCID="1")


def test_a_rank_says_where_it_looked_for_rank_0(ranks):
    port = free_port()
    [(status, out, err)] = ranks.wreck(1, doctor, port, ["--timeout", "0.5"], without_rank_0, 2)
    assert (status, out) == (1, "")
    assert f"rank 1 could not open the job's store at 127.0.0.1:{port}" in err


def test_a_folder_of_a_ranks_own_is_not_shared(run, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").symlink_to(tmp_path / "0")
    (tmp_path / "2").mkdir()
    report = run("--json", "--storage", tmp_path / "{rank}", status=1)
    [problem] = report["problems"]
    assert "(rank 2)" in problem and "is not the folder that rank 0 sees" in problem
    assert not report["storage"]["usable"]
    assert list(tmp_path.glob("*/*")) == []


def test_a_missing_folder_is_named_and_not_made(run, tmp_path):
    [problem] = run("--json", "--storage", tmp_path / "no", status=1)["problems"]
    assert problem == f"on all ranks: cannot write to {tmp_path / 'no'}: No such file or directory"
    assert list(tmp_path.iterdir()) == []


def test_a_mount_that_hangs_is_given_up(monkeypatch, tmp_path, capsys):
    released = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: released.wait())
    try:
        assert cli.main(["doctor", "--storage", str(tmp_path), "--timeout", "2"]) == 1
    finally:
        released.set()
    assert f"cannot write to {tmp_path}: no answer within 2 s" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_a_rank_that_is_ended_deletes_its_file(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "_figures", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli.main(["doctor", "--storage", str(tmp_path)])
    assert list(tmp_path.iterdir()) == []


def test_half_a_launchers_variables_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    # The `deepspeed` launcher passes the first argument.
    assert cli.main(["--local_rank=0", "doctor"]) == 1
    assert "WORLD_SIZE is set, but not RANK" in capsys.readouterr().err
    assert cli.main(["doctor", "--local", "--json"]) == 0
    assert "threads" in json.loads(capsys.readouterr().out)


def test_a_second_run_under_one_launcher_finds_no_answers_of_the_first(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(job, "rendezvous", lambda *_, **__: iter([(store, 0, 1)]))
    for name, value in {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))

    def join(rank):
        monkeypatch.setenv("RANK", str(rank))
        return job.Job.join(0.5)

    join(1).store.set("topic/1", '"there"')
    assert join(0).gather("topic", "here") == ["here", "there"]
    assert join(0).gather("topic", "here") == ["here", None]


@pytest.mark.slow
def test_under_torchrun_stdout_is_one_report():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*torchrun, "-m", "shardwise", "doctor", "--json"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["world_size"], report["links"][0]["ranks"]) == (2, [0, 1])
