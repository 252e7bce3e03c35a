"""Gives back memory that is in no use, but would count towards a rank's peak."""

import ctypes
import mmap

import torch

# glibc maps a tensor of this size afresh, however much free heap it holds.
ALWAYS_MAPPED = 32 << 20
_LIBC = ctypes.CDLL(None)
_malloc_trim = getattr(_LIBC, "malloc_trim", None)
_MADV_PAGEOUT = 21


def return_free_heap(*_: object) -> None:
    """glibc keeps freed memory for later."""
    if _malloc_trim is not None:
        _malloc_trim(0)


def unmap_file_pages(tensor: torch.Tensor) -> None:
    """A tensor that maps a file keeps each page that was read. This advice changes no value."""
    if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
        begin = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - begin
        _LIBC.madvise(ctypes.c_void_p(begin), ctypes.c_size_t(size), _MADV_PAGEOUT)
