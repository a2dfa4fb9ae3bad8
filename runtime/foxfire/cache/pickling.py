"""Writes objects to an entry: the bytes of their arrays as they lie in memory, and a pickle of the rest."""

import ctypes
import errno
import io
import marshal
import os
import pickle
import sys
from collections.abc import Hashable
from types import FunctionType
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from foxfire.cache import restoring
from foxfire.cache.graphs import reduce_graph_part
from foxfire.cache.restoring import MEMORY, REDUCTION, Later, Shared
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Expr

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# Smaller arrays are not searched for views of them.
_LARGE_BYTES = 1 << 10
# The cache leaves this much of a disk to others.
_SPARE_DISK_BYTES = 256 << 20


class _Spans:
    """The arrays' bytes in the file. A view of an array that is there already takes no more room."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file = file
        disk = os.fstatvfs(file.fileno())
        self._max_bytes, self._free_bytes = max_bytes, disk.f_bavail * disk.f_frsize
        # Each with its array, which keeps the addresses from being used again.
        self._large: list[tuple[int, int, int, Array]] = []

    def offset_of(self, array: Array) -> int:
        """Of its first element."""
        (low, high), first = byte_bounds(array), array.ctypes.data
        is_large = high - low >= _LARGE_BYTES
        for start, end, offset, _ in self._large if is_large else ():
            if start <= low and high <= end:
                return offset + first - start
        offset = self._file.tell()
        offset += -offset % (_HUGE_PAGE if high - low >= 8 * _HUGE_PAGE else ALIGNMENT)
        if offset + high - low > self._max_bytes:
            raise OSError(errno.EFBIG, f"it is larger than max_cache_bytes, which is {self._max_bytes}")
        if offset + high - low > max(self._free_bytes - _SPARE_DISK_BYTES, self._free_bytes // 2):
            raise OSError(errno.ENOSPC, "the disk has too little room")
        self._file.write(bytes(offset - self._file.tell()))
        self._file.write((ctypes.c_char * (high - low)).from_address(low))
        if is_large:
            self._large.append((low, high, offset, array))
        return offset + first - low


class _Pickler(pickle.Pickler):
    def __init__(self, spans: _Spans, shared: Shared, *, with_weights: bool) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._spans, self._shared, self._with_weights = spans, shared, with_weights
        self._names = {id(each): name for name, each in shared.items()}
        self._expressions: dict[Expr, Expr] = {}
        self.used: dict[Hashable, Any] = {}

    def pickled(self, value: object) -> Array:
        self.dump(value)
        return np.frombuffer(self._stream.getvalue(), np.uint8)

    def persistent_id(self, value: object) -> Hashable | None:
        if (name := self._names.get(id(value))) is not None:
            self.used[name] = value
        return name

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
            offset = self._spans.offset_of(value)
            return restoring.array, (self._shared[MEMORY], offset, value.dtype, value.shape, value.strides)
        if isinstance(value, Expr):  # The layers of a model have the same few again and again.
            first = self._expressions.setdefault(value, value)
            return NotImplemented if first is value else (restoring.same, (first,))
        if isinstance(value, Later):
            inner = _Pickler(self._spans, self._shared, with_weights=True)
            return restoring.later, (inner.pickled(value.get()), inner.used)
        if isinstance(value, FunctionType) and not _has_global_name(value):
            return vars(value).get(REDUCTION) or _reduce_closure(value)
        return reduce_graph_part(value, with_weights=self._with_weights)


def _has_global_name(function: FunctionType) -> bool:
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _reduce_closure(function: FunctionType) -> Any:
    """Its code can be kept, since an entry is read only by the same Foxfire on the same Python."""
    module = function.__globals__.get("__name__", "")
    if not module.startswith("foxfire."):
        raise pickle.PicklingError(f"{function.__qualname__} is not Foxfire's own")
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    code = marshal.dumps(function.__code__)
    return restoring.closure, (module, code, function.__defaults__, function.__kwdefaults__, captured)


def dump(value: object, file: BinaryIO, shared: Shared, max_bytes: int) -> int:
    """The offset of the pickle, which comes last."""
    spans = _Spans(file, max_bytes)
    pickled = _Pickler(spans, {**shared, MEMORY: object()}, with_weights=False).pickled(value)
    return spans.offset_of(pickled)
