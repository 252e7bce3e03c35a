"""The manual: its links resolve, its references match the code, and its snippets run."""

import argparse
import inspect
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import cli, deepspeed
from shardwise._base.native import core

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MARKDOWN = [*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("examples/*/*.md")]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def path_of(name):
    [path] = DOCS.rglob(f"{name}.md")
    return path


def page(*names):
    return "\n".join(read(path_of(name)) for name in names)


def links(path):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", read(path)))


def code_spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def left_out(names, text):
    words = {word for span in code_spans(text) for word in re.findall(r"[\w-]+", span)}
    return sorted(set(names) - words)


def public(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardwise")]
    return {name: getattr(kind, name) for base in ours for name in vars(base) if name[0] != "_"}


def exported(*modules):
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for path in MARKDOWN:
        for link in links(path):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {link}")
    assert broken == []


def test_the_index_lists_every_page():
    pages = {str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md")}
    assert pages - set(links(DOCS / "index.md")) == {"index.md"}


def test_cited_source_paths_exist():
    folders = "benchmarks|bindings|docs|examples|include|python|scripts|src|tests"
    cited = {
        span
        for path in MARKDOWN
        for span in code_spans(read(path))
        if re.fullmatch(rf"({folders})/[\w./-]+", span)
    }
    assert "src/engine/step.cpp" in cited
    assert sorted(span for span in cited if not (ROOT / span).exists()) == []


def test_the_quick_tests_cover_every_source_folder():
    listed = re.findall(r"^\w\S*", read(ROOT / "tests/quick.txt"), re.MULTILINE)
    files = [*ROOT.glob("src/*/*.h"), *ROOT.glob("src/engine/*/*.h"), *ROOT.glob("python/*/*/*.py")]
    folders = {f"{path.parent.relative_to(ROOT)}/" for path in files}
    assert [f for f in folders if not any(f"{name}/".startswith(f) for name in listed)] == []


def sources():
    for folder in ("benchmarks", "bindings", "include", "python", "scripts", "src"):
        yield from (p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".h", ".cpp"))


def test_pages_that_the_source_cites_exist():
    cited = {name for path in sources() for name in re.findall(r"docs/[\w/-]+\.\w+", read(path))}
    assert sorted(name for name in cited if not (ROOT / name).exists()) == []


def test_quoted_errors_are_in_the_source():
    # Joins the string literals of a message that is written over several lines.
    texts = [re.sub(r'",?\s+f?"', "", read(path)) for path in sources()]

    def is_in_one_file(quote):
        fragments = [fragment.strip() for fragment in quote.split("…")]
        return any(all(fragment in text for fragment in fragments) for text in texts)

    quotes = re.findall(r"^> (.*)", page("troubleshooting"), re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if not is_in_one_file(quote)] == []


def test_public_python_names_are_documented():
    def field_names(*kinds):
        return [field.name for kind in kinds for field in fields(kind)]

    names = [*sw.__all__, *public(sw.ShardedOptimizer), *field_names(sw.StepReport, sw.MemoryUse)]
    assert left_out(names, page("python")) == []
    assert left_out(field_names(sw.CheckReport), page("custom-optimizers")) == []
    names = {*deepspeed.__all__, *public(deepspeed.DeepSpeedEngine)} - {"forward"}
    assert left_out(names, page("deepspeed-api")) == []


def test_the_keywords_of_shard_stand_in_order_with_their_defaults():
    rows = re.findall(r"^\| (`.*?`) \| `(.*?)` \|", page("python"), re.MULTILINE)
    documented = {name: eval(default) for names, default in rows for name in code_spans(names)}
    assert list(documented.items()) == list(sw.shard.__kwdefaults__.items())


SIGNATURES = {
    "python": public(sw.ShardedOptimizer) | {"DynamicLossScale": sw.DynamicLossScale},
    "custom-optimizers": {"sw.check": sw.check},
    "optimizers compression": exported(sw.optim),
    "deepspeed-api": exported(deepspeed, deepspeed.zero, deepspeed.utils)
    | exported(*exported(deepspeed.ops).values(), deepspeed.checkpointing, deepspeed.moe.utils)
    | exported(deepspeed.runtime.lr_schedules, deepspeed.utils.zero_to_fp32)
    | public(deepspeed.DeepSpeedEngine)
    | {"DeepSpeedEngine": None, "ZeroParamStatus": None, "forward": None},
}


@pytest.mark.parametrize("pages", SIGNATURES)
def test_signatures_are_those_of_the_code(pages):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name != "self"]

    spans = code_spans(page(*pages.split()))
    for name, function in SIGNATURES[pages].items():
        if callable(function):
            first = next((span for span in spans if span.startswith(f"{name}(")), None)
            assert first, f"{name} has no signature in {pages}"
            documented = eval(f"lambda {first[len(name) + 1 : -1]}: 0", {"timedelta": timedelta})
            assert parameters(documented) == parameters(function), name


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_a_command_has_its_flags_in_the_synopsis_and_on_its_page(name):
    parser = argparse.ArgumentParser(add_help=False)
    cli.COMMANDS[name].add_arguments(parser)
    flags = set(re.findall(r"--[\w-]+", parser.format_usage()))
    row = re.search(rf"^\| `{name} (.*)` \| .*?\]\(([^#)]*)", page("cli"), re.MULTILINE)
    assert row, f"cli.md has no row for {name}"
    assert set(re.findall(r"--[\w-]+", row[1])) == flags
    assert flags <= set(re.findall(r"--[\w-]+", read(path_of("cli").parent / (row[2] or "cli.md"))))


def test_public_cpp_names_and_cmake_options_are_documented():
    headers = "".join(map(read, ROOT.glob("include/shardwise/*.h")))
    code = re.sub(r"//.*|#.*|private:[^}]*|class EngineCore;|return .*", "", headers)
    types = re.findall(r"(?:class|struct|using) (\w+)", code)
    members = re.findall(r"[\w>&*] (\w+)(?:\(| =|;)", code)
    enumerators = re.findall(r"\bk[A-Z]\w+", code)
    options = re.findall(r"(?:option|set)\((SHARDWISE_\w+)", read(ROOT / "CMakeLists.txt"))
    assert left_out([*types, *members, *enumerators, *options], page("cpp")) == []


def test_every_rule_stands_with_its_settings():
    rows = re.findall(r"^\| `(\w+)` \| (`lr=.*) \|$", page("cpp"), re.MULTILINE)
    documented = {rule: set(re.findall(r"`(\w+)=", settings)) for rule, settings in rows}
    with pytest.raises(sw.InvalidInput) as refusal:
        core.Rule.named("")
    names = str(refusal.value).partition("there are ")[2].split(", ")
    rules = [core.Rule.named(name) for name in names if "+" not in name and name != "muon"]
    rules += map(core.CompressedRule.named, ["onebitadam", "zerooneadam", "onebitlamb"])
    assert documented == {rule.name: set(rule.settings) for rule in rules}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, batch):
        return SimpleNamespace(loss=self.head(batch).square().mean())


# The snippets of the other pages need a GPU, a pipeline, a process group or a download.
RUNNABLE = [
    ROOT / "README.md",
    *map(path_of, ["choosing-a-stage", "training", "mixed-precision", "checkpoints", "speed"]),
    *map(path_of, ["optimizers", "muon", "custom-optimizers", "compression"]),
]


@pytest.mark.parametrize("path", RUNNABLE, ids=lambda path: path.stem)
def test_snippets_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = torch.ones(3, 2, 4)
    scope = {"torch": torch, "sw": sw, "dataset": data, "loader": data, "windows": [data]}
    scope |= {"step": 1, "steps": 2, "rank": 0}
    for language, snippet in FENCE.findall(read(path)):
        if language == "python":
            # A snippet that calls shard starts afresh, unless it goes on from the last optimizer.
            if "sw.shard(" in snippet and "opt.close()" not in snippet:
                scope["model"] = Model()
            exec(snippet, scope)
    scope["opt"].close()


PROGRAMS = {
    "python": [sys.executable],
    "shardwise": [sys.executable, "-m", "shardwise"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"],
}


def follow(name, folder):
    """Saves each script under the name on its first line, and returns each command's output."""
    outputs = []
    for language, block in FENCE.findall(page(name)):
        if language == "python":
            (folder / block.partition("\n")[0].removeprefix("# ")).write_text(block)
        elif language == "sh":
            for program, *arguments in map(shlex.split, block.splitlines()):
                done = subprocess.run(
                    [*PROGRAMS[program], *arguments],
                    cwd=folder,
                    env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                    capture_output=True,
                    text=True,
                    timeout=300,
                )
                assert done.returncode == 0, done.stderr
                outputs.append(done.stdout)
    return outputs


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


@pytest.mark.slow
def test_the_tutorial_ends_with_one_loss_on_any_number_of_ranks(tmp_path):
    alone, on_two, halfway, _, resumed, _ = follow("tutorial", tmp_path)
    assert alone == on_two == resumed != halfway
    [shown] = re.findall(r"^step 200: .*", page("tutorial"), re.MULTILINE)
    assert numbers(alone) == pytest.approx(numbers(shown), rel=0.05)
    assert (tmp_path / "weights/model.safetensors").exists()
