"""glibc keeps freed memory for later, and that counts towards a rank's peak."""

import ctypes

# glibc maps a tensor of this size afresh, however much free heap it holds.
ALWAYS_MAPPED = 32 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_heap(*_: object) -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)
