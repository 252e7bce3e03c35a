"""Finds the safetensors files that `weights=` means, and lists their tensors."""

import json
import os
from pathlib import Path

from shardwise._base.errors import InvalidInput
from shardwise._base.native import core
from shardwise._base.text import printable
from shardwise._model.loading.sources import Source, Stored

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_CONVERT = "only safetensors can be read in parts. Load it once, and save it in that format"


def stored_tensors(weights: object) -> dict[str, Source]:
    if not isinstance(weights, str | os.PathLike) or not os.fspath(weights):
        raise InvalidInput(f"weights must name a file or a folder, but is {weights!r}")
    path = Path(weights)
    if not path.exists():
        raise InvalidInput(
            f"weights names '{printable(path)}', which does not exist. For a model on the Hub, "
            "pass the folder that huggingface_hub.snapshot_download returns"
        )
    if path.is_dir():
        path = _file_in(path)
    if path.suffix in _PICKLES:
        raise InvalidInput(f"'{printable(path)}' is a pickle, and {_CONVERT}")
    return _tensors_listed_in(path) if path.suffix == ".json" else _tensors_in(path)


def _file_in(folder: Path) -> Path:
    for pattern in (_SINGLE, _INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
    where = f"the folder '{printable(folder)}'"
    if found:
        raise InvalidInput(f"{where} has several safetensors files, but no {_INDEX}")
    if any(path.suffix in _PICKLES for path in folder.iterdir()):
        raise InvalidInput(f"{where} has its weights in pickles, and {_CONVERT}")
    raise InvalidInput(f"{where} has neither {_SINGLE} nor {_INDEX}")


def _tensors_listed_in(index: Path) -> dict[str, Source]:
    try:
        listed = json.loads(index.read_bytes())["weight_map"]
        paths = {name: index.parent / file for name, file in listed.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidInput(
            f"'{printable(index)}' is no index of safetensors files: {error!r}"
        ) from error
    files: dict[Path, dict[str, Source]] = {}
    for name, path in paths.items():
        if path not in files:
            if not path.is_file():
                raise InvalidInput(f"'{printable(path)}' is missing, and should hold '{name}'")
            files[path] = _tensors_in(path)
        if name not in files[path]:
            raise InvalidInput(f"'{printable(path)}' lacks '{name}', which {index.name} puts there")
    return {name: files[path][name] for name, path in paths.items()}


def _tensors_in(path: Path) -> dict[str, Source]:
    try:
        file = core.SafetensorsFile.open(path)
        entries = file.entries()
    except InvalidInput as error:
        with path.open("rb") as start:
            is_pointer = start.read(19) == b"version https://git"
        cause = "it is a Git LFS pointer; run `git lfs pull`" if is_pointer else error
        raise InvalidInput(f"'{printable(path)}' cannot be read as safetensors: {cause}") from error
    return {entry.name: Stored(path, file, entry) for entry in entries}
