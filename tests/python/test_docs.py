"""The manual: its links resolve, its references match the code, and its snippets run."""

import argparse
import inspect
import re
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
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def page(*names):
    return "\n".join(read(DOCS / f"{name}.md") for name in names)


def code_spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def left_out(names, text):
    words = {word for span in code_spans(text) for word in re.findall(r"[\w-]+", span)}
    return sorted(set(names) - words)


def public(kind):
    return {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}


def exported(*modules):
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for path in [ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("examples/*/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", read(path))):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = read(ROOT / "README.md")
    assert [path.name for path in DOCS.glob("*.md") if f"(docs/{path.name})" not in readme] == []


def test_public_python_names_are_documented():
    def field_names(*kinds):
        return [field.name for kind in kinds for field in fields(kind)]

    names = [*sw.__all__, *public(sw.ShardedOptimizer), *field_names(sw.StepReport, sw.MemoryUse)]
    assert left_out(names, page("python")) == []
    assert left_out(field_names(sw.CheckReport), page("your-own-optimizer")) == []
    names = {*deepspeed.__all__, *public(deepspeed.DeepSpeedEngine)} - {"forward"}
    assert left_out(names, page("deepspeed-api")) == []


def test_the_keywords_of_shard_stand_with_their_defaults():
    rows = re.findall(r"^\| (`.*?`) \| `(.*?)` \|", page("python"), re.MULTILINE)
    documented = {name: eval(default) for names, default in rows for name in code_spans(names)}
    assert documented == sw.shard.__kwdefaults__


SIGNATURES = {
    "python": public(sw.ShardedOptimizer) | {"DynamicLossScale": sw.DynamicLossScale},
    "your-own-optimizer": {"sw.check": sw.check},
    "optimizers compression": exported(sw.optim),
    "deepspeed-api": exported(deepspeed, deepspeed.zero, deepspeed.utils)
    | exported(deepspeed.ops.adam, deepspeed.ops.lamb)
    | public(deepspeed.DeepSpeedEngine)
    | {"DeepSpeedEngine": None, "forward": None},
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
    assert flags <= set(re.findall(r"--[\w-]+", read(DOCS / (row[2] or "cli.md"))))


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
    rules = [core.Rule.named(name) for name in names if "+" not in name]
    rules += map(core.CompressedRule.named, ["onebitadam", "zerooneadam", "onebitlamb"])
    assert documented == {rule.name: set(rule.settings) for rule in rules}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, batch):
        return SimpleNamespace(loss=self.head(batch).square().mean())


# The snippets of the other pages need a GPU, a pipeline, a process group or a download.
RUNNABLE = ["training", "checkpoints", "optimizers", "your-own-optimizer", "compression"]


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *(DOCS / f"{name}.md" for name in RUNNABLE)], ids=lambda p: p.stem
)
def test_snippets_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = torch.ones(3, 2, 4)
    scope = {"torch": torch, "sw": sw, "model": Model(), "dataset": data, "windows": [data]}
    scope |= {"step": 1, "steps": 2, "rank": 0}
    for language, snippet in FENCE.findall(read(path)):
        if language == "python":
            exec(snippet, scope)
    scope["opt"].close()
