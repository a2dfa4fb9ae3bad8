"""Raw tensor bytes to and from arrays, as both gRPC services and REST carry them.

Elements are little-endian and row-major. A type below 8 bits takes one byte for each element. A string is a 4-byte
length followed by that many bytes of UTF-8.
"""

import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from foxfire.dtypes import Array, describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size

MAX_RANK = 64  # NumPy's own limit.
_LENGTH = struct.Struct("<I")


def element_count(code: int, shape: Sequence[int]) -> int:
    """The number of elements in a tensor that a client describes; raises if no such tensor can be held."""
    itemsize = numpy_type(code).itemsize
    if len(shape) > MAX_RANK:
        raise FoxfireError(Status.INVALID_SHAPE, f"a tensor has at most {MAX_RANK} dimensions, got {len(shape)}")
    # NumPy refuses an overflowing shape even when another dimension makes the tensor empty.
    if math.prod(max(int(dim), 1) for dim in shape) * itemsize >= 1 << 63:
        raise FoxfireError(Status.INVALID_SHAPE, f"the size of shape {list(shape)} overflows 64 bits")
    check_tensor_size(shape, itemsize)
    return math.prod(shape)


def decode(code: int, shape: Sequence[int], data: bytes | bytearray | memoryview, as_text: bool = True) -> Array:
    """The array that `data` holds. A numeric result may be a view of `data`: pass a copy of memory that can change."""
    dims = tuple(shape)
    dtype, count = numpy_type(code), element_count(code, dims)
    if dtype.kind == "O":
        return decode_strings(dims, _split_strings(memoryview(data), count), as_text)
    if len(data) != count * dtype.itemsize:
        message = f"{describe_tensor(code, dims)} needs {count * dtype.itemsize} bytes, got {len(data)}"
        raise FoxfireError(Status.INVALID_SIZE, message)
    array = np.frombuffer(data, dtype).reshape(dims)
    if dtype.kind == "b" and count and array.view(np.uint8).max() > 1:
        raise FoxfireError(Status.INVALID_VALUE, "a bool must be the byte 0 or 1")
    return array if array.flags.aligned else array.copy()


def decode_strings(shape: Sequence[int], items: Iterable[bytes | memoryview], as_text: bool = True) -> Array:
    """A string tensor from one item for each element. Unless they are read `as_text`, from UTF-8, they stay bytes."""
    try:
        strings = [str(item, "utf-8") if as_text else bytes(item) for item in items]
    except UnicodeDecodeError as error:
        raise FoxfireError(Status.INVALID_VALUE, f"a string is not UTF-8: {error}") from None
    if len(strings) != math.prod(shape):
        message = f"shape {list(shape)} needs {math.prod(shape)} strings, got {len(strings)}"
        raise FoxfireError(Status.INVALID_SIZE, message)
    return np.array(strings, dtype=object).reshape(shape)


def encode(array: Array) -> bytes:
    if array.dtype.kind in "OUST":
        items = [_utf8(item) for item in array.ravel().tolist()]
        return b"".join(_LENGTH.pack(len(item)) + item for item in items)
    return (array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("<"))).tobytes()


def _utf8(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise FoxfireError(Status.INVALID_DATATYPE, f"a string tensor holds a {type(item).__name__}")
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise FoxfireError(Status.INVALID_VALUE, f"a string has no UTF-8 form: {error}") from None


def _split_strings(data: memoryview, count: int) -> list[memoryview]:
    items: list[memoryview] = []
    position = 0
    while len(items) < count and position + _LENGTH.size <= len(data):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(data, position)[0]
        items.append(data[start:position])
    if len(items) != count or position != len(data):
        message = f"{len(data)} bytes do not hold exactly {count} strings, each with its 4-byte length in front"
        raise FoxfireError(Status.INVALID_SIZE, message)
    return items
