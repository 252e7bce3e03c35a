"""Writes docs/reference/deepspeed-config.md. A test fails while that page is out of date."""

import json
from collections import defaultdict
from pathlib import Path

from shardwise.deepspeed._config import schema, source, types
from shardwise.deepspeed._config.keys import REQUIRED, Fate, Key, under

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "deepspeed-config.md"

INTRODUCTION = f"""\
# DeepSpeed config reference

`python scripts/config_reference.py` writes this page from the schema.
[Moving from DeepSpeed](../migrate/deepspeed.md) tells how to use a config.

A key is honoured, has no effect, or is refused when it is switched on. Any other is an error that
names the nearest one, unless it starts with `_comment`, `#` or `//`.

A file may have comments, trailing commas, a byte-order mark, UTF-16, any line ending, and `5e8` for
a whole number. A key that is given twice is an error, and so is a config with more than
{source.MAX_BYTES // 1024} KiB, {source.MAX_VALUES:,} values or {source.MAX_DEPTH} levels,
or with an unquoted value of over {source.MAX_UNQUOTED} characters.
Only [the Trainer](../migrate/trainer.md) fills in `"auto"`,
but a key without effect may always have it."""


def table(*rows: tuple[str, ...]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def listed(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def honoured(keys: dict[str, Key]) -> str:
    def default(key: Key) -> str:
        if key.default is REQUIRED:
            return "required"
        return "" if key.default is None else f"`{json.dumps(key.default)}`"

    rows = [
        (f"`{path}`", key.kind.text, default(key), key.note)
        for path, key in keys.items()
        if key.fate is Fate.HONOURED
    ]
    return table(("Key", "Takes", "Default", "Notes"), *rows)


def by_note(keys: dict[str, Key], fate: Fate) -> dict[str, list[str]]:
    paths = defaultdict(list)
    for path, key in keys.items():
        if key.fate is fate:
            paths[key.note].append(path)
    return paths


def grouped(fate: Fate, heading: str) -> str:
    """One row for each reason in each section."""
    rows = defaultdict(list)
    everywhere = schema.KEYS | under("optimizer.params", types.COMMON_OPTIMIZER_KEYS)
    for note, paths in by_note(everywhere, fate).items():
        for path in paths:
            section, _, name = path.rpartition(".")
            rows[section, note].append(name)
    cells = [(s and f"`{s}`", listed(names), note) for (s, note), names in sorted(rows.items())]
    return table(("Section", "Keys", heading), *cells)


def of_type(kind: types.Type) -> list[str]:
    keys = under("", kind.keys)
    others = [
        f"- {label}: {listed(names)} ({note})."
        for fate, label in ((Fate.NO_EFFECT, "No effect"), (Fate.UNSUPPORTED, "Refused"))
        for note, names in by_note(keys, fate).items()
    ]
    return [f"### {kind.name}", kind.note, honoured(keys), "\n".join(others)]


def page() -> str:
    spellings = [(f"`{old}`", f"`{new}`") for old, new in schema.SPELLINGS.items()]
    spellings += [
        (f"`{old}: true`", f"`{new}: {json.dumps(value)}`")
        for old, (new, value) in schema.SWITCHES.items()
    ]
    parts = [
        INTRODUCTION,
        "## Honoured",
        honoured(schema.KEYS),
        "## No effect",
        "`initialize` lists those that a config has, once. Their values are not checked.",
        grouped(Fate.NO_EFFECT, "Why"),
        "## Refused when switched on",
        grouped(Fate.UNSUPPORTED, "Feature"),
        "## Other spellings",
        table(("Written", "Read as"), *spellings),
        "## Optimizers",
        "`optimizer.type` is read in any letter case, and may start with `Fused`, `CPU` or\n"
        "`DeepSpeedCPU`. The last two also offload the state. It may be one of torch's, with that\n"
        f"class's arguments: {listed(types.TORCH_OPTIMIZERS)}.\n"
        "The keys below go into `optimizer.params`.",
        *(part for kind in types.OPTIMIZERS for part in of_type(kind)),
        "## Schedulers",
        "`scheduler.type` may also be one of torch's, with that class's arguments:\n"
        f"{listed(types.TORCH_SCHEDULERS)}.\n"
        "The keys below go into `scheduler.params`.",
        *(part for kind in types.SCHEDULERS for part in of_type(kind)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
