"""The command line: quick help, and mistakes reported in one line."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from shardwise import cli


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "demo"),
        (["--help"], "demo"),
        (["demo", "--help"], "--optimizer"),
        (["--version"], f"shardwise {sw.__version__}"),
    ],
)
def test_help_and_version_do_not_import_torch(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert expected in result.stdout
    assert "shardwise.cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    "arguments",
    [
        ["train"],
        ["demo", "--ranks", "0"],
        ["demo", "--ranks", "1000"],
        ["demo", "--steps", "many"],
        ["demo", "--seed", "-1"],
        ["demo", "--stage", "7"],
        ["demo", "--dtype", "int8"],
        ["demo", "--optimizer", "newton"],
        ["doctor", "--timeout", "0"],
        ["doctor", "--timeout", "nan"],
    ],
    ids=" ".join,
)
def test_a_bad_argument_is_named_in_one_line(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert arguments[-1] in line


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text(" \n" * 1000), "is empty"),
        (lambda path: path.write_text("Brief."), "too short: it has 6 bytes"),
        (lambda path: path.write_bytes(bytes(range(256)) * 10), "not plain text"),
    ],
    ids=["missing", "folder", "empty", "blank", "short", "binary"],
)
def test_a_bad_text_file_is_named_in_one_line(prepare, cause, tmp_path, capsys):
    path = tmp_path / "input.txt"
    prepare(path)
    assert cli.main(["demo", "--text", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line
    assert cause in line


def test_an_unexpected_error_has_a_traceback_only_on_request(monkeypatch, capsys):
    def fail(args):
        raise RuntimeError("first\nsecond")

    monkeypatch.setattr(cli.demo, "run", fail)
    assert cli.main(["demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "RuntimeError: first second" in line
    with pytest.raises(RuntimeError):
        cli.main(["demo", "--traceback"])


def test_the_package_and_the_core_have_one_version():
    root = Path(__file__).parents[2]
    assert f'\nversion = "{sw.__version__}"\n' in (root / "pyproject.toml").read_text()
    assert f"(shardwise VERSION {sw.__version__} " in (root / "CMakeLists.txt").read_text()
