"""Small codes packed into a stream of bits, least significant first."""

import math

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice, invalid_value, mismatch, normalize_axis, scalar
from foxfire.operators.record import operator


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, Array, int]:
    """The radix, the worth of each digit of a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None:
        check_choice("bits", bits, range(1, 9))
        radix, group_size = 1 << bits, 1
    elif bits is not None or radix is None or group_size is None:
        raise FoxfireError(Status.INVALID_MODEL, "expected either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63):
        message = f"expected a radix from 2 to 256 and a group below 2**63, got {group_size} digits of radix {radix}"
        raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, message)
    holder = np.min_scalar_type(radix**group_size).newbyteorder("<")
    return radix, (radix ** np.arange(group_size)).astype(holder), (radix**group_size - 1).bit_length()


def _chunks(rows: Array, size: int) -> Array:
    """The last axis cut into chunks, of which the last is filled with zeros."""
    count = -(-rows.shape[-1] // size)
    filled = np.zeros((*rows.shape[:-1], count * size), rows.dtype)
    filled[..., : rows.shape[-1]] = rows
    return filled.reshape(*rows.shape[:-1], count, size)


def _joined(chunks: Array) -> Array:
    return chunks.reshape(*chunks.shape[:-2], math.prod(chunks.shape[-2:]))


def _to_bits(numbers: Array, width: int) -> Array:
    check_tensor_size(numbers.shape, width)
    octets = np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("<"))[..., None].view(np.uint8)
    return _joined(np.unpackbits(octets, -1, width, "little"))


def _from_bits(bits: Array, width: int, dtype: np.dtype) -> Array:
    octets = _chunks(np.packbits(_chunks(bits, width), -1, "little"), dtype.itemsize)
    return octets.view(dtype.newbyteorder("<"))[..., 0, 0].astype(dtype)


def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    check_choice("output_type", output_type, (2, 12))
    axis, word = normalize_axis(axis, x.ndim), numpy_type(output_type)
    radix, worths, width = _grouping(bits, radix, group_size)
    if int(x.max(initial=0)) >= radix:
        raise invalid_value(f"codes must be below {radix}, got {x.max()}")
    groups = _chunks(x.swapaxes(axis, -1), len(worths)) @ worths
    return _from_bits(_to_bits(groups, width), 8 * word.itemsize, word).swapaxes(axis, -1)


operator("Pack", kernels={29: pack})


def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    axis, length = normalize_axis(axis, x.ndim), scalar(count, "count")
    radix, worths, width = _grouping(bits, radix, group_size)
    if length < 0:
        raise invalid_value(f"count must not be negative, got {length}")
    used = -(-length // len(worths)) * width
    if x.shape[axis] != (words := -(-used // (8 * x.itemsize))):
        raise mismatch(f"{length} codes take {words} words, got {x.shape[axis]}")
    groups = _from_bits(_to_bits(x.swapaxes(axis, -1), 8 * x.itemsize)[..., :used], width, worths.dtype)
    if int(groups.max(initial=0)) >= radix ** len(worths):
        raise invalid_value(f"{groups.max()} is not a group of {len(worths)} digits of radix {radix}")
    check_tensor_size(groups.shape, worths.nbytes)
    return _joined((groups[..., None] // worths % radix).astype(np.uint8))[..., :length].swapaxes(axis, -1)


operator("Unpack", kernels={29: unpack})
