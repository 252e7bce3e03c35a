"""The interface and address on which this rank's Gloo listens, and what is wrong with them."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import torch.distributed as dist

from shardwise._base.torch_compat import HashStore

_SIOCGIFADDR = 0x8915


def identity() -> str:
    """Ranks that have the same reach each other over loopback, whatever their host names."""
    parts = []
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts) or socket.gethostname()


def interfaces() -> dict[str, str]:
    """Maps each interface's first IPv4 address, and its IPv6 ones, to its name."""
    found = {}
    with suppress(OSError), socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found[socket.inet_ntoa(reply[20:24])] = name
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            found[str(IPv6Address(int(digits, 16)))] = name
    return found


def gloo_addresses() -> tuple[dict[str, str], str]:
    """Returns the interface of each address, or else a problem. Gloo does not tell which it takes,
    so this starts it and looks at the sockets that it opens."""
    known, before = interfaces(), _listening()
    try:
        backend = dist.ProcessGroupGloo(HashStore(), 0, 1)
    except RuntimeError as error:
        for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(","):
            if name and name not in known.values():
                return {}, f"GLOO_SOCKET_IFNAME names {name!r}, but no such interface is up"
        return {}, f"Gloo cannot start: {error}"
    addresses = sorted({address for address, _ in _listening() - before})
    del backend
    return {a: known.get(a, "lo" if is_loopback(a) else "an alias") for a in addresses}, ""


def _listening() -> set[tuple[str, int]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # Another thread may have closed it since.
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(number))) as handle:
                is_listening = handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listening and handle.family in (socket.AF_INET, socket.AF_INET6):
                    found.add(handle.getsockname()[:2])
    return found


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def loopback_problem() -> str:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return "GLOO_SOCKET_IFNAME names the loopback interface, which other hosts cannot reach"
    return (
        "the host name resolves to a loopback address, or to none of this host's, so Gloo listens "
        "where other hosts cannot reach it"
    )


def remedy(variable: str = "GLOO_SOCKET_IFNAME") -> str:
    usable = {name for address, name in interfaces().items() if not is_loopback(address)}
    there = ", ".join(sorted(usable)) or "only loopback"
    return f"Set {variable} to the interface on which the hosts reach each other (found: {there})"


def nccl_problem() -> str:
    """NCCL takes a list of prefixes, or after `=` of whole names, and after `^` leaves them out."""
    value = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = value.removeprefix("^")
    words = tuple(word.partition(":")[0] for word in listed.removeprefix("=").split(","))

    def is_taken(name: str) -> bool:
        is_listed = name in words if listed.startswith("=") else name.startswith(words)
        return is_listed != value.startswith("^")

    if any(map(is_taken, interfaces().values())):
        return ""
    return f"NCCL_SOCKET_IFNAME={value} matches no interface. {remedy('NCCL_SOCKET_IFNAME')}"
