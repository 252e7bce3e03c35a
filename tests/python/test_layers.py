"""The shape of the source: which folder may use which, and how large each may grow."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES, PACKAGE = ROOT / "src", ROOT / "python/shardwise"

# A folder may use itself, and the folders on the lines above its own.
CPP_LAYERS = [
    {"shardwise"},
    {"util"},
    {"layout", "rules", "comm"},
    {"backend"},
    {"store"},
    {"engine/plan", "engine/control"},
    {"engine/context"},
    {"engine/grads", "engine/stage3"},
    {"engine/state"},
    {"engine/update", "checkpoint"},
    {"engine", "compress", "muon"},
    {"custom"},
    {"api"},
]
PYTHON_LAYERS = [
    {"_core"},
    {"_base"},
    {"_distributed", "_probe"},
    {"_model"},
    {"_grads"},
    {"optim", "_runtime"},
    {"_updates"},
    {"_checkpoint"},
    {"_api"},
    {"_check", "_sizing", "accelerate", "demo", "lightning", "trainer"},
    {"deepspeed"},
    {"cli"},
]
MOST_MODULES = 12


def depths(layers):
    return {folder: number for number, layer in enumerate(layers) for folder in layer}


def cpp_folder(path):
    first, second, *_ = Path(path).parts
    return f"engine/{second}" if first == "engine" and "." not in second else first


def test_includes_point_one_way():
    depth = depths(CPP_LAYERS)
    uses = {
        (path.relative_to(SOURCES), cpp_folder(used))
        for path in SOURCES.glob("*/**/*.*")
        for used in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    }
    assert uses
    assert not [
        f"{path} includes from {used}"
        for path, used in uses
        if used != cpp_folder(path) and depth[used] >= depth[cpp_folder(path)]
    ]


def modules():
    """Without the two at the top, which only lead to the others."""
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    return {p: ast.parse((PACKAGE / p).read_text()) for p in paths if p.parts[0][:2] != "__"}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    depth = depths(PYTHON_LAYERS)
    # Public names, such as `shardwise.shard`, come from the top and may lead to `_api`.
    uses = {
        (path, path.parts[0].removesuffix(".py"), name.split(".")[1])
        for path, tree in modules().items()
        for name in imported_by(tree)
        if name.startswith("shardwise.")
    }
    assert uses
    assert not [
        f"{path} imports from {used}"
        for path, own, used in uses
        if used != own and depth.get(used, depth["_api"]) >= depth[own]
    ]


def test_private_parts_of_torch_are_used_in_one_module():
    def is_private(name):
        return name.startswith(("torch.", "dist.", "nn.")) and re.search(r"\._[^_]", name)

    found = {
        str(path)
        for path, tree in modules().items()
        for name in (
            *imported_by(tree),
            *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
        )
        if is_private(name)
    }
    assert found == {"_base/torch_compat.py"}


@pytest.mark.parametrize(
    "top", [SOURCES, PACKAGE, ROOT / "bindings", ROOT / "include"], ids=lambda p: p.name
)
def test_no_folder_is_crowded(top):
    """A header and its source are one module."""
    stems = {}
    for path in top.rglob("*"):
        if path.suffix in (".py", ".h", ".cpp", ".cu") and path.stem != "__init__":
            stems.setdefault(path.parent, set()).add(path.stem)
    assert stems
    assert not [folder for folder, names in stems.items() if len(names) > MOST_MODULES]
