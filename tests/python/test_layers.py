import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"

# A folder may include from itself, and from the lines above its own.
LAYERS = [
    {"shardwise"},
    {"util"},
    {"layout", "rules", "comm"},
    {"backend"},
    {"store"},
    {"engine"},
    {"compress", "checkpoint"},
    {"api"},
]


def test_includes_point_one_way():
    depth = {folder: number for number, layer in enumerate(LAYERS) for folder in layer}
    files = [path for path in SOURCES.rglob("*") if path.is_file()]
    upward = [
        f"{path.relative_to(SOURCES)} includes from {used}"
        for path in files
        for own in [path.relative_to(SOURCES).parts[0]]
        for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
        if used != own and depth[used] >= depth[own]
    ]
    assert files
    assert not upward
