"""Which slots of which hosts a job gets. A slot is a GPU's id, and runs one rank."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise._base.errors import InvalidInput
from shardwise._base.text import counted

Slots = dict[str, list[str]]

# A host is an argument of ssh, so it must not look like an option. As in DeepSpeed, the words
# after the slots are for other programs.
_HOST_LINE = re.compile(r"(\w[\w.@:-]*)\s+slots\s*=\s*([0-9]+)(\s.*)?")
_SELECTION = re.compile(r"([^:]+)(?::([0-9]+(?:,[0-9]+)*))?")


def lines_of(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line that is neither empty nor a comment, after its place for messages."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            yield f"{path}, line {number}", line


def read_hostfile(path: Path) -> Slots:
    hosts: Slots = {}
    for place, line in lines_of(path):
        found = _HOST_LINE.fullmatch(line.partition("#")[0].strip())
        if not found:
            raise InvalidInput(f"{place}: expected 'HOST slots=N', got {line[:80]!r}")
        if found[1] in hosts:
            raise InvalidInput(f"{place}: {found[1]} is listed twice")
        hosts[found[1]] = [str(slot) for slot in range(int(found[2]))]
    if not any(hosts.values()):
        raise InvalidInput(f"{path} lists no host with a slot")
    return {host: slots for host, slots in hosts.items() if slots}


def parse_selection(flag: str, text: str) -> Slots:
    """`a@b:0,2` is all of host a, for which the list is empty, and two slots of host b."""
    named: Slots = {}
    for part in text.split("@"):
        if not (found := _SELECTION.fullmatch(part)):
            raise InvalidInput(f"{flag} takes HOST[:SLOT,SLOT][@HOST...], but is {text!r}")
        named.setdefault(found[1], []).extend(found[2].split(",") if found[2] else [])
    return {host: list(dict.fromkeys(slots)) for host, slots in named.items()}


def include(hosts: Slots, named: Slots) -> Slots:
    _require_known(hosts, named, "--include")
    return {host: named[host] or slots for host, slots in hosts.items() if host in named}


def exclude(hosts: Slots, named: Slots) -> Slots:
    _require_known(hosts, named, "--exclude")
    dropped = {host: slots or hosts[host] for host, slots in named.items()}
    left = {host: [s for s in hosts[host] if s not in dropped.get(host, ())] for host in hosts}
    if not any(left.values()):
        raise InvalidInput("--exclude leaves no slot")
    return {host: slots for host, slots in left.items() if slots}


def first_hosts(hosts: Slots, count: int) -> Slots:
    if count > len(hosts):
        raise InvalidInput(f"--num_nodes is {count}, but the job has {counted(len(hosts), 'host')}")
    return dict(list(hosts.items())[:count])


def first_slots(hosts: Slots, count: int) -> Slots:
    for host, slots in hosts.items():
        if count > len(slots):
            has = counted(len(slots), "slot")
            raise InvalidInput(f"--num_gpus is {count}, but {host} has {has}")
    return {host: slots[:count] for host, slots in hosts.items()}


def _require_known(hosts: Slots, named: Slots, flag: str) -> None:
    for host, slots in named.items():
        if host not in hosts:
            raise InvalidInput(f"{flag} names {host}, but the hosts are {', '.join(hosts)}")
        if unknown := [slot for slot in slots if slot not in hosts[host]]:
            has = ", ".join(hosts[host])
            raise InvalidInput(f"{flag} names slot {unknown[0]} of {host}, which has {has}")
