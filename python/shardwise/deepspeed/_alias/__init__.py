"""Under `shardwise run`, this package also goes by the name `deepspeed`.

The folder `site` has what an installed DeepSpeed would have: a module, its metadata and a command.
It is on the search paths of that command's processes, and of no others. The metadata is in the
old form of one file, since a `.dist-info` folder would be left out of the wheel.
"""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_SITE = Path(__file__).parent / "site"


def with_alias(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a process in which `deepspeed` is ours."""

    def first(folder: Path, path: str) -> str:
        others = [entry for entry in path.split(os.pathsep) if entry != str(folder)] if path else []
        return os.pathsep.join([str(folder), *others])

    return {
        **environment,
        "PYTHONPATH": first(_SITE, environment.get("PYTHONPATH", "")),
        "PATH": first(_SITE / "bin", environment.get("PATH", os.defpath)),
        "SHARDWISE_INTERPRETER": sys.executable,
    }


def install() -> None:
    sys.meta_path.insert(0, _Alias())
    sys.modules["deepspeed"] = import_module("shardwise.deepspeed")


class _Alias(MetaPathFinder, Loader):
    """Both names give the same module. A second copy would have classes and engines of its own."""

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> ModuleSpec | None:
        ours = find_spec(f"shardwise.{fullname}") if fullname.startswith("deepspeed.") else None
        return ours and ModuleSpec(fullname, self, origin=ours.origin)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"shardwise.{module.__name__}")

    def get_code(self, fullname: str) -> Any:
        """This is for `python -m`."""
        ours: Any = find_spec(f"shardwise.{fullname}")
        return ours.loader.get_code(ours.name)
