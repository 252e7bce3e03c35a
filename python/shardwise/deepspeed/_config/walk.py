"""Gives every key of a document its fate."""

from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise.deepspeed._config.keys import AUTO, FLAG, TEXT, Fate, shown, under
from shardwise.deepspeed._config.schema import KEYS, SPELLINGS, SWITCHES
from shardwise.deepspeed._config.types import Type, optimizer_type, scheduler_type

_MOST_PROBLEMS = 5
# TRL writes these at the top of a reference model's config.
_STRAY_KEYS = {
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
}


def _type_in(document: dict[str, Any], name: str, find: Callable[[str], Type]) -> Type | None:
    section = document.get(name)
    if not section or not isinstance(section, dict):
        return None
    if "type" not in section:
        raise InvalidInput(f"{name} needs a 'type', but has only {shown(list(section))}")
    return find(TEXT.convert(f"{name}.type", section["type"]))


class Walk:
    """Checks every key of a document. Raises InvalidInput with the first few problems."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.optimizer = _type_in(document, "optimizer", optimizer_type)
        self.scheduler = _type_in(document, "scheduler", scheduler_type)
        # The keys that the document may have depend on those two types.
        self.keys = dict(KEYS)
        for section, chosen in (("optimizer", self.optimizer), ("scheduler", self.scheduler)):
            self.keys |= under(f"{section}.params", chosen.keys if chosen else [])
        # These map today's paths to the honoured keys' values, and to why the others do nothing.
        self.given: dict[str, Any] = {}
        self.no_effect: dict[str, str] = {}
        self._problems: list[str] = []
        self._sections = {path.rpartition(".")[0] for path in self.keys} - {""}
        self._visit_section("", document)
        if self._problems:
            raise InvalidInput(". ".join(self._problems))

    def _visit_section(self, prefix: str, section: dict[str, Any]) -> None:
        for name, value in section.items():
            if len(self._problems) == _MOST_PROBLEMS:
                return
            try:
                self._visit(prefix, name, value)
            except InvalidInput as problem:
                self._problems.append(str(problem))

    def _visit(self, prefix: str, name: str, value: Any) -> None:
        written = prefix + name
        path = SPELLINGS.get(written, written)
        if name.startswith(("_comment", "#", "//")):
            return
        if name in _STRAY_KEYS:
            self.no_effect[repr(name)] = "DeepSpeed does not read a key with a dot either"
            return
        if "." in name:
            raise InvalidInput(f"the key {shown(name)} has a dot; write one object inside another")
        if path in self._sections and (value is None or isinstance(value, dict)):
            self._visit_section(f"{path}.", value or {})
        elif path in SWITCHES and (path not in self._sections or isinstance(value, bool)):
            if value is not None and FLAG.convert(written, value):
                self._take(written, *SWITCHES[path])
        elif path in self._sections:
            raise InvalidInput(f"{written} must be an object of keys, but is {shown(value)}")
        elif path in self.keys:
            self._take(written, path, value)
        else:
            nearest = self._nearest(prefix, name)
            raise InvalidInput(f"the key {written[:120]!r} is unknown; the nearest is '{nearest}'")

    def _take(self, written: str, path: str, value: Any) -> None:
        key = self.keys[path]
        if key.fate is Fate.NO_EFFECT:
            self.no_effect[path] = key.note
        elif key.fate is Fate.UNSUPPORTED:
            if value is not None and key.is_on(value):
                raise InvalidInput(
                    f"{written} is switched on, but shardwise does not have {key.note}"
                )
            if value and key.when_off:
                self.no_effect[path] = key.when_off
        elif value is not None or key.default is not None:
            is_auto = isinstance(value, str) and value == AUTO
            value = AUTO if is_auto else key.kind.convert(written, value)
            if self.given.setdefault(path, value) != value:
                raise InvalidInput(f"{written} is given in two spellings that disagree; remove one")

    def _nearest(self, prefix: str, name: str) -> str:
        """In its own section, unless another has a much better match."""

        def likeness(path: str) -> float:
            section, dot, leaf = path.rpartition(".")
            bonus = 0.15 if section + dot == prefix else 0
            return SequenceMatcher(None, name[:80].lower(), leaf).ratio() + bonus

        return max([*self.keys, *sorted(self._sections)], key=likeness)
