"""DeepSpeed's tags, `latest` and client state, around shardwise's checkpoints."""

import os
import warnings
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from shardwise._api.sharded import ShardedOptimizer
from shardwise._base.errors import InvalidInput
from shardwise._base.files import as_folder, replacing
from shardwise._base.text import printable
from shardwise.deepspeed._job import from_all_ranks, on_first_rank

Folder = str | os.PathLike[str]

LATEST = "latest"
_LONGEST_TAG = 4096


@dataclass
class Progress:
    """A checkpoint's `extra`, as a dict."""

    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    lr_scheduler: Any = None
    client_state: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(extra: Any) -> "Progress":
        """Any checkpoint will do, even one whose `extra` is a script's own."""
        known = extra if isinstance(extra, dict) else {}
        return Progress(**{f.name: known[f.name] for f in fields(Progress) if f.name in known})


def save(
    optimizer: ShardedOptimizer,
    root: Folder,
    tag: object,
    progress: Progress,
    *,
    save_latest: bool,
    frozen: bool,
) -> None:
    name = f"global_step{progress.global_steps}" if tag is None else str(tag)
    if len(tags := set(from_all_ranks(name))) > 1:
        raise InvalidInput(f"the ranks must save under one tag, but have {sorted(tags)}")
    optimizer.save(as_folder(root) / name, vars(progress), frozen=frozen)
    if save_latest:
        on_first_rank(lambda: write_latest(Path(root), name))


def write_latest(root: Path, tag: str) -> None:
    with replacing(root / LATEST) as file:
        file.write(os.fsencode(tag))


def read_latest(root: Path) -> str | None:
    if not (root / LATEST).is_file():
        return None
    with (root / LATEST).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        tag = file.read(_LONGEST_TAG).strip()
    if not tag or not printable(tag).isprintable():
        raise InvalidInput(f"'{root / LATEST}' does not hold a tag")
    return tag


def require_ours(root: Path, tag: str) -> Path:
    folder = root / tag
    if not (folder / "manifest.json").exists() and any(folder.glob("*model_states.pt")):
        raise InvalidInput(
            f"DeepSpeed wrote '{folder}'. Convert it once, in place: "
            f"shardwise import {root} {root} --tag {tag}"
        )
    return folder


def find(root: Folder, tag: object) -> Path | None:
    """Collective. Rank 0 reads `latest`, so that all load the same."""
    root = as_folder(root)
    name = from_all_ranks(read_latest(root))[0] if tag is None else str(tag)
    if name is None:
        warnings.warn(f"'{root / LATEST}' does not exist, so nothing was loaded", stacklevel=3)
        return None
    return require_ours(root, name)
