"""Makes every read of a freed storage raise, where PyTorch would follow a null pointer.

All supported versions have the check, but not all builds have its switches in Python: turning it
off came with 2.14, and builds without CUDA may not turn it on either. There the flags are written
in place.
"""

import ctypes
from functools import cache

import torch

from shardwise._base.errors import Error

_set_message = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_clear_message = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)

# Offsets of flags in c10::StorageImpl. Those that forbid writes, which every build can set, tell
# the layout, and so give those that forbid all access.
_LAYOUTS: dict[tuple[int, ...], tuple[int, ...]] = {
    (59, 60): (59, 61),  # 2.8 to 2.15
    (60, 61): (59, 60, 62),  # 2.16
}
_HEAD_BYTES = 64


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """A build that cannot take `message` speaks of a "Storage that is invalid"."""
    if _set_message:
        _set_message(storage._cdata, message)
    else:
        _write_flags(storage, True)


def allow_access(storage: torch.UntypedStorage) -> None:
    if _clear_message:
        _clear_message(storage._cdata)
    else:
        _write_flags(storage, False)


def _write_flags(storage: torch.UntypedStorage, value: bool) -> None:
    for offset in _flag_offsets():
        ctypes.c_bool.from_address(storage._cdata + offset).value = value


@cache
def _flag_offsets() -> tuple[int, ...]:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    before = ctypes.string_at(storage._cdata, _HEAD_BYTES)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    after = ctypes.string_at(storage._cdata, _HEAD_BYTES)
    changed = tuple(at for at in range(_HEAD_BYTES) if before[at] != after[at])
    if changed not in _LAYOUTS:
        raise Error(
            f"stage 3 cannot guard released weights in this build of PyTorch {torch.__version__}, "
            "so reading one could crash; use stage 2, or the PyTorch from PyPI"
        )
    return _LAYOUTS[changed]
