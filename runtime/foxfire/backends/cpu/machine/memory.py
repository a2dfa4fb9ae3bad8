"""Memory for generated code."""

import contextlib
import ctypes
import mmap

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_int64.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times as fast: read where C extensions do, just after the object's header."""
    return _word_at(id(array) + _OBJECT_HEADER).value


def aligned_bytes(size: int) -> Array:
    """Uninitialised bytes that start on a cache line."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def lasting_bytes(size: int) -> Array:
    """Uninitialised bytes for weights and arenas: on huge pages, and returned to the system when freed."""
    if size < _HUGE_PAGE:
        return aligned_bytes(size)
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise FoxfireError(Status.NO_SYSTEM_MEMORY, f"cannot allocate {size} bytes: {error.strerror}") from error
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and it may have them off.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


def own_bytes(size: int) -> Array:
    """Uninitialised bytes that can be handed to a caller."""
    return np.empty(size, np.uint8)
