"""Gives back memory that is in no use, but would count towards a rank's peak."""

import ctypes
import re
from pathlib import Path

# glibc maps a tensor of this size afresh, however much free heap it holds.
ALWAYS_MAPPED = 32 << 20
_LIBC = ctypes.CDLL(None)
_malloc_trim = getattr(_LIBC, "malloc_trim", None)
_MADV_PAGEOUT = 21


def return_free_heap(*_: object) -> None:
    """glibc keeps freed memory for later."""
    if _malloc_trim is not None:
        _malloc_trim(0)


def unmap_weight_files() -> None:
    """A process keeps each page that it has read of a mapped file. This advice changes no value."""
    mappings = Path("/proc/self/maps").read_bytes()
    for found in re.finditer(rb"^(\w+)-(\w+) rw-p .* /", mappings, re.MULTILINE):
        begin, end = int(found[1], 16), int(found[2], 16)
        # A Hugging Face cache has no file names to go by. No library has this much writable data.
        if end - begin > ALWAYS_MAPPED:
            _LIBC.madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), _MADV_PAGEOUT)
